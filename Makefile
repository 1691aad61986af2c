PYTHON ?= python3
BIN = .venv/bin
DEMO_MODEL = facebook/dinov2-small

.PHONY: demo test lint

# Train and evaluate on a generated store.
demo: .venv/installed
	test -f demo/store/catalog.csv || $(BIN)/python prepare.py demo --out demo/store
	$(BIN)/python stage1.py --data demo/store --out demo --exclude-products demo/store/unseen.txt \
		--backbone $(DEMO_MODEL) --size 112 --batch 16 --base-rate 8e-4
	$(BIN)/python stage2.py --ckpt demo/enc1.pt --epochs 1
	$(BIN)/python stage3.py --ckpt demo/enc2.pt
	@echo; echo "Results on the generated store:"
	@$(BIN)/python evaluate.py --ckpt demo/enc3.pt --compare $(DEMO_MODEL) demo/enc1.pt demo/enc2.pt \
		--brief --report demo/report.html

test: .venv/installed
	$(BIN)/python -m pytest -q

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(filter-out test_common.py,$(wildcard *.py experiments/*.py))

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet ".[plots,heic,dev]"
	touch $@

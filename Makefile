PYTHON ?= python3
BIN = .venv/bin
DEMO_MODEL = facebook/dinov2-small

.PHONY: demo test lint

# On a generated store: train the three stages and a detector, evaluate, read a shelf, and audit it.
demo: .venv/installed
	test -f demo/store/plan.csv || $(BIN)/python prepare.py demo --out demo/store --overwrite
	$(BIN)/python stage1.py --data demo/store --out demo --exclude-products demo/store/unseen.txt \
		--backbone $(DEMO_MODEL) --size 112 --batch 16 --base-rate 8e-4 --overwrite
	$(BIN)/python stage2.py --ckpt demo/enc1.pt --epochs 1 --overwrite
	$(BIN)/python stage3.py --ckpt demo/enc2.pt --overwrite
	$(BIN)/python recognize.py train-detector --data demo/store --out demo/detector.pt --steps 200
	$(BIN)/python recognize.py index --ckpt demo/enc3.pt --data demo/store --index demo/catalog.sqlite --rebuild
	@echo; echo "Results on the generated store:"
	@$(BIN)/python evaluate.py --ckpt demo/enc3.pt --compare $(DEMO_MODEL) demo/enc1.pt demo/enc2.pt \
		--brief --report demo/report.html
	@echo
	$(BIN)/python recognize.py predict --index demo/catalog.sqlite --detector demo/detector.pt demo/store/shelf.jpg \
		--out demo/shelf.csv --counts demo/counts.csv --report demo/shelf.html --pictures demo
	@cat demo/counts.csv; echo "The labelled shelf: demo/shelf.jpg.labelled.jpg"; echo
	$(BIN)/python recognize.py audit --index demo/catalog.sqlite --detector demo/detector.pt demo/store/shelf.jpg \
		--plan demo/store/plan.csv --out demo/audit
	@cut -d, -f3-5,7,9 demo/audit/products.csv | head -4

test: .venv/installed
	$(BIN)/python -m pytest -q -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(filter-out test_common.py,$(wildcard *.py)) cat2real examples experiments

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[fast,plots,heic,serve,export,dev]"
	touch $@

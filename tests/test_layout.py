"""The top level is the paper, and the package's folders import only downwards."""

import ast
import os
import re
import shutil
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from kit import ROOT, shell
from PIL import Image

PAPER = ["common", "stage1", "stage2", "stage3", "evaluate"]
SIX = {"torch", "torchvision", "transformers", "numpy", "sklearn", "PIL"}
DOWNWARDS = [
    "commands",
    "service",
    "reports",
    "audit",
    "recognition",
    "shelves",
    "zeroshot",
    "training",
    "evaluation",
    "model",
    "data",
]


def imports(path, outermost=False):
    tree = ast.parse(path.read_bytes())
    for node in tree.body if outermost else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def roots(names):
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def test_the_top_level_is_ten_files_and_the_paper_830_lines():
    assert {path.stem for path in ROOT.glob("*.py")} == {*PAPER, "test_common", "recognize", "zeroshot", "prepare"}
    assert sum(len((ROOT / f"{name}.py").read_bytes().splitlines()) for name in PAPER) <= 830


def test_the_paper_needs_the_package_only_for_its_mains():
    assert roots(imports(ROOT / "common.py")) <= SIX
    for name in PAPER:
        assert roots(imports(ROOT / f"{name}.py", outermost=True)) <= SIX | {"common"}


@pytest.mark.parametrize("folder", DOWNWARDS)
def test_imports_go_downwards_and_only_commands_print(folder):
    for path in (ROOT / "cat2real" / folder).rglob("*.py"):
        names = list(imports(path))
        assert not roots(names) & {script.stem for script in ROOT.glob("*.py")}, path
        used = {name.split(".")[1] for name in names if name.startswith("cat2real.")}
        assert not used & set(DOWNWARDS[: DOWNWARDS.index(folder)]), path
        if folder != "commands":
            assert not re.search(r"\bprint\(|argparse|tqdm|sys\.std", path.read_text(encoding="utf-8")), path


def test_every_folder_has_its_place_and_the_fullest_stay_small():
    counts = {path.name: len(list(path.glob("*.py"))) for path in (ROOT / "cat2real").glob("[a-z]*/")}
    assert {name for name, count in counts.items() if count} == set(DOWNWARDS)
    assert counts["training"] <= 13 and counts["commands"] <= 20


def test_stage2_loads_at_most_65_modules_of_the_package(trained, tmp_path):
    run = "import runpy, sys; runpy.run_path('stage2.py', run_name='__main__')"
    count = "print(sum(name.partition('.')[0] == 'cat2real' for name in sys.modules))"
    result = shell(sys.executable, "-c", f"{run}; {count}", "--ckpt", trained / "enc1.pt", "--out", tmp_path, cwd=ROOT)
    assert int(result.stdout.split()[-1]) <= 65, result.stderr


def test_whatever_is_imported_is_declared():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    lines = (ROOT / "requirements.txt").read_text().splitlines() + [line for extra in extras.values() for line in extra]
    declared, providers = {re.split("[<>=]", line)[0].casefold() for line in lines}, packages_distributions()
    for module in roots(name for path in (ROOT / "cat2real").rglob("*.py") for name in imports(path)) - {"cat2real"}:
        assert declared & {name.casefold().replace("_", "-") for name in providers[module]}, module


def test_the_example_runs_on_the_paper_alone(models, data, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    for name in ("common.py", "stage1.py", "stage2.py", "stage3.py", "examples/by_hand.py"):
        shutil.copy(ROOT / name, folder)
    program = "import sys; sys.modules['cat2real'] = None; exec(open('by_hand.py', encoding='utf-8').read())"
    result = shell(
        sys.executable,
        "-c",
        program,
        cwd=folder,
        env=os.environ | {"DATA": str(data), "BACKBONE": str(models["dinov2"])},
    )
    assert result.returncode == 0, result.stderr
    assert re.search(r"^stage 3 .*top-1 100.0%, top-5 100.0%", result.stdout, re.MULTILINE)
    assert [Image.open(folder / f"{name}.png").width // 160 for name in ("triplet", "ps", "is")] == [3, 4, 3]

"""Help and mistakes are answered without torch."""

import sys

import pytest
from kit import ROOT, call, edit_csv, shell, stage1_flags, write_csv

from cat2real import UserError
from cat2real.commands.early import check_tables
from cat2real.data.tables.reading import PLAINLY
from cat2real.model.files import plain_values


def without_torch(script, *args):
    program = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path('{script}.py', run_name='__main__')"
    return shell(sys.executable, "-c", program, *args, cwd=ROOT)


@pytest.mark.parametrize("script", ["stage1", "stage2", "stage3", "evaluate", "recognize", "zeroshot", "prepare"])
def test_help(script):
    assert "usage:" in without_torch(script, "--help").stdout


@pytest.mark.parametrize(
    "line, cause",
    [
        ("stage1 --data DATA --epochs 0", "must be at least 1"),
        ("stage1 --data DATA --out OUT", "split is 'tset'"),
        ("stage1 --data DATA --unlabelled nowhere", "nowhere: there is no such file or folder"),
        ("stage2 --ckpt nothing.pt", "no such checkpoint"),
        ("stage3 --ckpt CKPT --data DATA", "split is 'tset'"),
        ("evaluate --ckpt CKPT --data DATA --split val", "split is 'tset'"),
        ("recognize index --index OUT --ckpt CKPT --data DATA --photos 5", "split is 'tset'"),
        ("recognize index --index OUT", "is new, so give it --data"),
        ("recognize predict --index OUT DATA", "no such index"),
        ("recognize train-detector --data nowhere --out OUT", "not a folder or a table"),
        ("zeroshot knn --data DATA", "split is 'tset'"),
    ],
)
def test_mistakes(trained, data, tmp_path, line, cause):
    edit_csv(data / "queries.csv", lambda rows: [*rows, rows[0] | {"split": "tset"}])
    places = {"DATA": data, "CKPT": trained / "enc2.pt", "OUT": tmp_path / "out"}
    result = without_torch(*(places.get(word, word) for word in line.split()))
    assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr


def test_a_mistake_at_the_end_of_a_large_catalog(tmp_path):
    rows = [[f"p{i}", f"packshots/of/the/whole/range/p{i}-front.jpg"] for i in range(45_000)]
    write_csv(tmp_path / "catalog.csv", [["product_id", "image"], *rows, ["", "a.jpg"]])
    assert "row 45002: product_id is empty" in without_torch("stage1", "--data", tmp_path).stderr


def test_a_very_large_table_is_read_once_and_its_mistake_is_still_named(tmp_path, models):
    rows = [[f"p{i}", f"packshots/of/the/whole/range/p{i}-front.jpg"] for i in range(100_000)]
    write_csv(tmp_path / "catalog.csv", [["product_id", "image"], ["", "a.jpg"], *rows])
    check_tables(tmp_path, PLAINLY, catalog=True, crops=True)
    with pytest.raises(UserError, match="row 2: product_id is empty"):
        call("stage1", *stage1_flags(models["dinov2"], tmp_path, tmp_path / "out"))


def test_a_mistake_in_a_table_beside_a_folder_of_packshots(tmp_path):
    (tmp_path / "catalog/p0").mkdir(parents=True)
    write_csv(tmp_path / "queries.csv", [["image", "product_id", "split"], ["a.jpg", "p0", "tset"]])
    assert "split is 'tset'" in without_torch("stage1", "--data", tmp_path).stderr


def test_a_checkpoints_plain_values_are_read_without_its_tensors(trained):
    record = plain_values(trained / "enc3.pt")
    assert record["excluded"] == ["p5"] and record["settings"]["batch"] == 8 and record["photos"] is None
    assert plain_values(trained / "ps1.npz") is None

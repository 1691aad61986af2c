"""The lines that docs/export.md shows get the answers of `predict`, without torch."""

import re
import sys

import pytest
from kit import ROOT, call, make_data, pattern, read_csv, shell, stage1_flags
from PIL import ImageOps

from cat2real.data.annotations.reviews import PRODUCT
from cat2real.service import labels


@pytest.mark.parametrize("recipe", ["--preset best", "--preset fast --patches 13"])
def test_the_documented_lines_give_the_answers_of_predict(models, tmp_path, recipe):
    data = make_data(tmp_path / "data", 12, ["train"] * 10 + ["test"])
    call("stage1", *stage1_flags(models["siglip"], data, tmp_path), *recipe.split(), "--epochs", 1)
    call("stage3", "--ckpt", tmp_path / "enc1.pt")
    (tmp_path / "crops").mkdir()
    for i in range(40):  # hard ones, of many shapes, some with a margin
        crop = pattern(i, 90, i).resize((20 + 9 * i, 300 - 5 * i))
        ImageOps.expand(crop, 30 * (i % 4 == 1), "white").save(tmp_path / f"crops/{i:02}.{'png' if i % 2 else 'jpg'}")
    labels.add_upload(data, (tmp_path / "crops/39.png").read_bytes(), 1, "", [None], None)
    labels.decide(data, "me", {1: 0}, PRODUCT, "p7")
    index = ["--index", tmp_path / "index"]
    call("recognize", "index", *index, "--ckpt", tmp_path / "enc3.pt", "--data", data, "--photos", 2)
    call("recognize", "predict", *index, tmp_path / "crops", "--out", tmp_path / "out.csv")
    call("recognize", "export", *index, "--out", tmp_path / "exported")

    (lines,) = re.findall(
        "```python\n(import csv.*?)```", (ROOT / "docs/export.md").read_text(encoding="utf-8"), re.DOTALL
    )
    result = shell(
        sys.executable, "-c", f"import sys; sys.modules.update(torch=None, cat2real=None)\n{lines}", cwd=tmp_path
    )
    answers, expected = [line.split() for line in result.stdout.splitlines()], read_csv(tmp_path / "out.csv")
    assert [product for _, product, _ in answers] == [row["product_id"] for row in expected], result.stderr
    assert [float(score) for *_, score in answers] == pytest.approx([float(row["score"]) for row in expected], abs=0.01)
    assert (
        expected[39]["product_id"] == "p7" and str(ROOT).encode() not in (tmp_path / "exported/model.onnx").read_bytes()
    )

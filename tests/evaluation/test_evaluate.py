import json
import re
import shutil

import numpy as np
import pytest
from kit import call, edit_csv, hits_of
from PIL import Image

from cat2real.evaluation.scores import interval, summarise


def evaluate(tmp_path, *flags):
    call("evaluate", *flags, "--json", tmp_path / "result.json")
    return json.loads((tmp_path / "result.json").read_text())


def test_figures_by_hand():
    ranked = np.array([[0, 1], [0, 1], [1, 0], [0, 1], [0, 1]])
    place, products = hits_of(ranked, np.array([0, 0, 0, 1, 2])), ["a", "a", "a", "b", "c"]
    figures = summarise(place, products, {"a": "x", "b": "y", "c": "y"}, seen=["a", "b"])
    assert (figures["top1"], figures["top5"], figures["macro_top5"]) == (40, 80, 75)
    assert figures["macro_top1"] == pytest.approx(100 / 3)
    only_b_to_only_a = pytest.approx([0, 200 / 3])  # each is a quarter of the draws
    assert figures["seen"] == {"top1": 50, "top5": 100, "queries": 4, "top1_interval": only_b_to_only_a}
    assert figures["unseen"]["top5"] == 0
    by_product = summarise(place, products, {})
    assert by_product["macro_over"] == "products" and by_product["macro_top1"] == pytest.approx(200 / 9)


def test_interval_resamples_products_not_crops():
    products = np.arange(100).repeat(30)  # 50 ± 1.96 * 5
    assert interval(products < 50, products.astype(str)) == pytest.approx([40.2, 59.8], abs=1.3)


def test_checkpoint_knows_its_data_and_products(trained, tmp_path):
    result = evaluate(tmp_path, "--ckpt", trained / "enc3.pt")
    assert (result["top1"], result["queries"], result["products"], result["leaked"]) == (100, 12, 6, 0)
    assert (result["seen"]["queries"], result["unseen"]["queries"], list(result["per_category"])) == (10, 2, ["x", "y"])


def test_unusable_crops_are_listed_and_count_as_misses(models, data, tmp_path, capsys):
    (data / "images/p0-8.png").write_bytes((data / "images/p0-8.png").read_bytes()[:200])
    (data / "images/p1-8.png").unlink()
    edit_csv(data / "queries.csv", lambda rows: rows[:-1] + [rows[-1] | {"product_id": "ghost"}])
    result = evaluate(tmp_path, "--backbone", models["clip"], "--data", data, "--report", tmp_path / "r.html")
    assert (result["top1"], result["top5"], result["queries"]) == (75, 75, 12)
    assert re.findall(r"queries.csv, row (\d+)", capsys.readouterr().err) == ["10", "20", "61"]


def test_leakage_under_another_name(trained, data, tmp_path, capsys):
    shutil.copy(data / "images/p0-0.png", data / "images/p0-8.png")
    shutil.copy(data / "images/p1-side.png", data / "images/p1-9.png")
    assert evaluate(tmp_path, "--ckpt", trained / "enc3.pt", "--data", data)["leaked"] == 2
    assert "leakage: 2 crops" in capsys.readouterr().out
    edit_csv(data / "queries.csv", lambda rows: [row for row in rows if row["split"] == "test"])
    assert evaluate(tmp_path, "--ckpt", trained / "enc3.pt", "--data", data)["leaked"] == 2  # the checkpoint remembers


@pytest.mark.parametrize("size, format", [(32, "JPEG"), (32, "WEBP"), (80, "PNG"), (64, "JPEG")])
def test_a_resized_or_resaved_copy_is_leakage_for_each_model(trained, models, data, tmp_path, capsys, size, format):
    Image.open(data / "images/p0-0.png").resize((size, size)).save(data / "images/p0-8.png", format, quality=90)
    assert evaluate(tmp_path, "--backbone", models["clip"], "--data", data)["leaked"] == 1
    edit_csv(data / "queries.csv", lambda rows: [row for row in rows if row["split"] == "test"])
    capsys.readouterr()
    result = evaluate(tmp_path, "--backbone", models["clip"], "--data", data, "--compare", trained / "enc3.pt")
    assert (result["leaked"], result["compared"][0]["leaked"]) == (0, 1)
    assert f"flatters the score of {trained / 'enc3.pt'}" in capsys.readouterr().out

import json
import re
import shutil

import numpy as np
import pytest
from kit import call, edit_csv

from checks import load_data
from common import Ranking
from metrics import Scored, interval, places, summarise
from report import evaluation_report


def evaluate(tmp_path, *flags):
    call("evaluate", *flags, "--json", tmp_path / "result.json")
    return json.loads((tmp_path / "result.json").read_text())


def test_figures_by_hand():
    ranked = np.array([[0, 1], [0, 1], [1, 0], [0, 1], [0, 1]])
    place, products = places(ranked, np.array([0, 0, 0, 1, 2])), ["a", "a", "a", "b", "c"]
    figures = summarise(place, products, {"a": "x", "b": "y", "c": "y"}, seen=["a", "b"])
    assert (figures["top1"], figures["top5"], figures["macro_top5"]) == (40, 80, 75)
    assert figures["macro_top1"] == pytest.approx(100 / 3)
    assert figures["seen"] == {"top1": 50, "top5": 100, "queries": 4} and figures["unseen"]["top5"] == 0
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


def test_report_size_is_bounded(data, tmp_path):
    catalog, rng, sizes = load_data(data).catalog, np.random.default_rng(0), []
    for count in (1000, 100_000):
        crops = [catalog.images[i % 12]._replace(product=f"q{i // 2}") for i in range(count)]
        images, place = rng.integers(12, size=(count, 5)), rng.integers(3, size=count)
        figures = summarise(place[:4], ["a"] * 4, {}) | dict(model="m", split="test", products=6, leaked=0, unusable=0)
        figures["per_category"] = {crop.product: figures["per_category"]["a"] for crop in crops}
        model = Scored(figures, Ranking(catalog.owner[images], rng.random((count, 5)), images), place, {})
        evaluation_report(tmp_path / "r.html", catalog, crops, model, model)
        sizes.append((tmp_path / "r.html").stat().st_size)
    assert sizes[1] < 1.2 * sizes[0]


def test_report_is_self_contained_and_names_stay_text(trained, data, tmp_path):
    edit_csv(
        data / "catalog.csv",
        lambda rows: [row | {"name": "<script>x</script>", "category": '"><b id=x>'} for row in rows],
    )
    edit_csv(data / "queries.csv", lambda rows: rows[:-1] + [rows[-1] | {"product_id": "p0"}])
    shutil.copy(data / "images/p2-side.png", data / "images/p3-side.png")
    evaluate(
        tmp_path,
        "--ckpt",
        trained / "enc3.pt",
        "--data",
        data,
        "--compare",
        trained / "enc1.pt",
        "--report",
        tmp_path / "r.html",
    )
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page and "<b id" not in page and "&lt;script&gt;" in page
    assert set(re.findall(r'(?:src|href)="(\w*)', page)) == {"data"}
    for title in ("Worst errors", "Most confused", "Precision against", "Training", "filter dropped", "shared between"):
        assert title in page

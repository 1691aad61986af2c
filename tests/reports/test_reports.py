import re
import shutil

import numpy as np
from kit import call, edit_csv, hits_of

import common
from cat2real.data.loading import load_data
from cat2real.data.pictures import Picture
from cat2real.evaluation.models import Scored
from cat2real.evaluation.scores import summarise
from cat2real.recognition.decisions import Prediction
from cat2real.recognition.gallery import Match
from cat2real.reports.evaluation import write_evaluation_report
from cat2real.reports.predictions import PredictionReport


def test_report_is_self_contained_and_names_stay_text(trained, data, tmp_path):
    edit_csv(
        data / "catalog.csv",
        lambda rows: [row | {"name": "<script>x</script>", "category": '"><b id=x>'} for row in rows],
    )
    edit_csv(data / "queries.csv", lambda rows: rows[:-1] + [rows[-1] | {"product_id": "p0"}])
    shutil.copy(data / "images/p2-side.png", data / "images/p3-side.png")
    call(
        "evaluate",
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


def test_report_size_is_bounded(data, tmp_path):
    catalog, rng, sizes = load_data(data).catalog, np.random.default_rng(0), []
    for count in (1000, 100_000):
        crops = [catalog.images[i % 12]._replace(product=f"q{i // 2}") for i in range(count)]
        shown = rng.integers(12, size=(count, 5))
        ranking = common.Ranking(catalog.owner[shown], rng.random((count, 5)), shown)
        hits = hits_of(ranking.products, rng.integers(6, size=count))
        figures = summarise(hits[:4], ["a"] * 4, {}) | dict(model="m", split="test", products=6, leaked=0, unusable=0)
        figures["per_category"] = {crop.product: figures["per_category"]["a"] for crop in crops}
        model = Scored(figures, catalog, crops, ranking, hits, {})
        write_evaluation_report(tmp_path / "r.html", model, model)
        sizes.append((tmp_path / "r.html").stat().st_size)
    assert sizes[1] < 1.2 * sizes[0]


def test_the_doubtful_crops_come_first_with_their_photo_and_place(data, tmp_path):
    report, photo = PredictionReport({"007": "Milk"}), str(data / "images/p0-0.png")
    matches = [Match("007", "Milk", 0.9, Picture(photo), 0)]
    for i in range(300):
        report.add(Picture(photo, (0, 0, 32, 32)), Prediction("ok", matches, 0.1))
        if i == 250:
            report.add(Picture(photo, (1, 2, 30, 31)), Prediction("unknown", matches, 0.2))
    report.write(tmp_path / "r.html", "")
    captions = re.findall("<figcaption><b>(.*)</b>(.*)</fig", (tmp_path / "r.html").read_text())
    assert (
        captions[:2] == [("unknown", "p0-0.png at 1, 2, 30, 31"), ("#1 0.900", "Milk (007)")] and len(captions) == 200
    )

"""Counting a shelf on which not everything is in the catalog, with no labels."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from kit import call, edit_csv, make_data, pattern, read_csv, shelf_of, write_csv
from PIL import Image
from torch.nn.functional import normalize

from cat2real import Recognizer, UserError
from cat2real.model.embedding import Embedded, Embedder

LISTED, UNLISTED = [0, 0, 2, 4, 6, 8], list(range(300, 330))  # the patterns of p0, p0, p1, ...; and of no product


@pytest.fixture
def index(models, tmp_path):
    data = make_data(tmp_path / "data", 12, [])
    (data / "queries.csv").unlink()
    call("recognize", "index", "--backbone", models["dinov2"], "--size", 32, "--data", data, "--index", tmp_path / "i")
    return tmp_path / "i"


def truth_of(tmp_path, seeds, ids):
    shelf, boxes = shelf_of(seeds, 6)
    shelf.save(tmp_path / "shelf.png")
    rows = [["shelf.png", *box, product] for box, product in zip(boxes, ids, strict=True)]
    return write_csv(tmp_path / "truth.csv", [["image", "x1", "y1", "x2", "y2", "product_id"], *rows])


def test_listed_packs_are_counted_with_no_labels(index):
    shelf, boxes = shelf_of(LISTED, 6)
    counts = Recognizer(index).predict_shelf(shelf, boxes=boxes).counts
    assert [(c.product_id, c.facings, c.sure) for c in counts] == [
        ("p0", 2, 0),
        *((f"p{p}", 1, 0) for p in range(1, 5)),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_unlisted_packs_are_rejected_with_no_labels(tmp_path, models, monkeypatch, seed):
    """A tiny network tells too few things apart, so generated vectors stand in: a product's own, and a store's look."""
    rng, data = np.random.default_rng(seed), make_data(tmp_path / "data", 40, [])
    (data / "queries.csv").unlink()
    products, look = rng.normal(size=(80, 256)) + 2 * rng.normal(size=256), rng.normal(size=256)

    def in_store(product):
        return products[product] + 2 * look + rng.normal(size=256)

    def vectors(_, sources, catalog=False):
        own = [products[int(source.product[1:])] for source in sources] if catalog else list(map(in_store, sources))
        return Embedded(normalize(torch.tensor(np.array(own)).float()), {})

    monkeypatch.setattr("cat2real.recognition.sync.draw_scene", lambda entry, *_: int(entry.product[1:]))
    monkeypatch.setattr(Embedder, "embed", vectors)
    call("recognize", "index", "--backbone", models["dinov2"], "--size", 32, "--data", data, "--index", tmp_path / "i")
    answers = Recognizer(tmp_path / "i").predict(range(80))
    assert [(a.status, a.matches[0].product_id) for a in answers[:40]] == [("guess", f"p{p}") for p in range(40)]
    assert {answer.status for answer in answers[40:]} == {"unknown"} and all(answer.matches for answer in answers)


def test_a_catalog_of_one_product_counts_it(index, tmp_path):
    edit_csv(tmp_path / "data/catalog.csv", lambda rows: rows[:1])
    call("recognize", "index", "--index", index, "--allow-removal")
    assert Recognizer(index).predict(pattern(0, 12))[0].status == "guess"


@pytest.mark.parametrize("colour", ["black", "white", "grey"])
def test_a_blank_box_is_no_product(index, colour):
    (answer,) = Recognizer(index).predict(Image.new("RGB", (40, 60), colour))
    assert answer.status == "unknown" and answer.matches


def test_an_answer_depends_on_its_own_photo_alone(index, tmp_path):
    boxes = truth_of(tmp_path, LISTED + UNLISTED[:6], [""] * 12)
    other, corners = shelf_of(UNLISTED, 6)
    other.save(tmp_path / "other.png")
    rows = [list(row.values()) for row in read_csv(boxes)] + [["other.png", *box, ""] for box in corners]
    write_csv(tmp_path / "both.csv", [["image", "x1", "y1", "x2", "y2", "product_id"], *rows])
    call("recognize", "predict", "--index", index, "--boxes", tmp_path / "both.csv", "--out", tmp_path / "out.csv")
    alone = Recognizer(index).predict_shelf(tmp_path / "shelf.png", boxes=shelf_of(range(12), 6)[1]).facings
    assert [(row["status"], row["shelf_row"], row["position"]) for row in read_csv(tmp_path / "out.csv")[:12]] == [
        (facing.prediction.status, str(1 + i // 6), str(1 + i % 6)) for i, facing in enumerate(alone)
    ]


def test_the_facings_f1_by_hand(index, tmp_path, capsys):
    """Of five listed boxes, three are right, one is counted as another product, and one is blank. One is unlisted."""
    truth = truth_of(tmp_path, [0, 2, 4, 6, 8, 10], ["p0", "p1", "p2", "p9", "", "p5"])
    with Image.open(tmp_path / "shelf.png") as shelf:
        shelf.paste("black", shelf_of(range(6), 6)[1][5])
        shelf.save(tmp_path / "shelf.png")
    call("evaluate", "--index", index, "--boxes", truth, "--json", tmp_path / "e.json", "--report", tmp_path / "e.html")
    figures = json.loads((tmp_path / "e.json").read_text())
    assert (figures["queries"], figures["unlisted"], figures["facings_f1"]) == (5, 1, 100 * 2 * 3 / (5 + 5))
    assert "facings:  F1 60.0" in capsys.readouterr().out
    report = (tmp_path / "e.html").read_text()
    assert "2 crops are counted under a product that they do not show" in report and "1 crops of the catalog" in report


def test_boxes_of_other_products_alone_cannot_be_scored(index, tmp_path):
    with pytest.raises(UserError, match="none of these 3 crops shows a product"):
        call("evaluate", "--index", index, "--boxes", truth_of(tmp_path, [0, 2, 4], ["x", "y", ""]))


def test_scenes_follow_the_catalog_and_are_made_once(index, tmp_path):
    def scenes():
        with closing(sqlite3.connect(index)) as db:
            return set(db.execute("SELECT product, vector FROM images WHERE is_photo = -1"))

    before = scenes()
    edit_csv(tmp_path / "data/catalog.csv", lambda rows: rows[:-2])
    pattern(90).save(tmp_path / "data/images/p0-front.png")
    call("recognize", "index", "--index", index)
    assert len(before) == 12 * 8 and {product for product, _ in before ^ scenes()} == {"p0", "p11"}

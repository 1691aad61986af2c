"""Sizes and runs on a shelf, and the answer when two sizes cannot be told apart."""

import json
import math

import numpy as np
import pytest
from kit import call, pattern, read_csv, stage1_flags, write_csv
from PIL import Image

from cat2real import Recognizer
from cat2real.data.pictures import Picture
from cat2real.model.context import fit_heights, in_context, with_stated_sizes
from cat2real.recognition.siblings import without_quantity
from cat2real.service.live import Batcher, Live
from cat2real.service.naming import Namer
from cat2real.service.review_queue import queue_predictions

HEIGHTS = {"small": math.log(1), "large": math.log(2), "a": math.log(1.5), "b": math.log(1.5)}


def row_of(heights):
    return [("photo", (100 * i, 400 - height, 100 * i + 90, 400)) for i, height in enumerate(heights)]


def test_heights_carry_across_photos_of_any_scale():
    seen = [(1, "can", 50), (1, "bottle", 100), (2, "bottle", 400), (2, "crate", 600), (3, "alone", 70)]
    heights = fit_heights(Picture("", (0, 0, 9, height), product, digest=photo) for photo, product, height in seen)
    assert heights.keys() == {"can", "bottle", "crate"}
    assert math.exp(heights["crate"] - heights["can"]) == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("spread, is_used", [(1.1, True), (1.4, False)])
def test_heights_are_used_only_if_a_products_boxes_agree(spread, is_used):
    seen = [("can", 50), ("can", 50 * spread), ("bottle", 100), ("bottle", 100 * spread)]
    assert bool(fit_heights(Picture("", (0, 0, 9, height), product) for product, height in seen)) == is_used


def test_stated_sizes_give_heights_only_where_they_fit():
    names = {f"d{i}": f"Cola {25 * i}cl" for i in range(1, 13)} | {f"b{i}": f"Box {100 * i} g" for i in range(1, 13)}
    heights = {f"d{i}": math.log(250 * i) / 3 for i in range(1, 13)} | {f"b{i}": i % 2 for i in range(1, 13)}
    names |= {"new": "Lemonade 6x1,5 L", "box": "Box 1 kg", "plain": "Lemons"}
    found = with_stated_sizes(heights, [Picture("", product=product) for product in heights], names)
    assert found == pytest.approx(heights | {"new": math.log(1500) / 3})


@pytest.mark.parametrize("scale", [0.3, 1, 5])
@pytest.mark.parametrize("height, expected", [(100, "small"), (200, "large")])
def test_a_box_is_measured_against_its_neighbours(scale, height, expected):
    places = [(photo, tuple(scale * x for x in box)) for photo, box in row_of([150, height, 150])]
    products, scores = (
        np.array([["a", "b"], ["large", "small"], ["b", "a"]]),
        np.array([[0.9, 0.1], [0.6, 0.59], [0.9, 0.1]]),
    )
    new = in_context(places, np.eye(3), products, scores, HEIGHTS)
    assert products[1, new[1].argmax()] == expected
    assert (scores - new)[1].max() == pytest.approx(0.03 * math.log(1 + (math.log(2) / 0.2) ** 2))


def test_a_new_product_and_a_lone_crop_lose_nothing():
    products, scores = (
        np.array([["a", "b"], ["new", "small"], ["b", "a"]]),
        np.array([[0.9, 0.1], [0.6, 0.59], [0.9, 0.1]]),
    )
    assert np.array_equal(in_context(row_of([150, 100, 150]), np.eye(3), products, scores, HEIGHTS), scores)
    assert np.array_equal(in_context([None] * 3, np.ones((3, 1)), products, scores, HEIGHTS), scores)


def test_a_run_corrects_a_like_facing_and_not_an_unlike_one():
    products, scores = np.array([["a", "b"], ["b", "a"], ["a", "b"]]), np.array([[0.7, 0.5], [0.6, 0.58], [0.7, 0.5]])
    alike = in_context(row_of([150] * 3), np.ones((3, 1)), products, scores, {})
    assert alike[1].tolist() == pytest.approx([(0.6 + 0.5) / 2, (0.58 + 0.7) / 2])
    assert np.array_equal(in_context(row_of([150] * 3), np.eye(3), products, scores, {}), scores)


@pytest.mark.parametrize(
    "one, other, same",
    [
        ("Cola Zero 330 ml", "Cola zero 1,5L", True),
        ("MayTeaCitron4x33cl", "MayTeaCitron1L", True),
        ("Crisps, 12-pack", "Crisps 6.5 oz", True),
        ("Молоко 0,5 л", "Молоко 1 л", True),
        ("Milk 3% 1 l", "Milk 1.5% 1 l", False),
        ("7 Lemons", "5 Lemons", False),
        ("0123", "0124", False),
    ],
)
def test_names_that_differ_only_in_quantity(one, other, same):
    assert (without_quantity(one) == without_quantity(other)) == same


@pytest.fixture
def shelves(tmp_path):
    """Cola comes in two sizes, with nearly one artwork. Each photo has its own scale."""
    root, sides = tmp_path / "shelves", {"small": 32, "large": 64, "a": 48, "b": 48}
    art = {"small": pattern(1), "large": pattern(1, 1), "a": pattern(2), "b": pattern(3)}
    root.mkdir()
    for product, image in art.items():
        image.save(root / f"{product}.png")
    names = {"small": "Cola 33 cl", "large": "Cola 1.5 l"}
    write_csv(root / "catalog.csv", [["product_id", "image", "name"], *([p, f"{p}.png", names.get(p, p)] for p in art)])
    rows = []
    for photo, (split, scale) in enumerate([("train", 1), ("train", 2), ("test", 1.5), ("test", 3)]):
        shelf = Image.new("RGB", (900, 200), (40 + 40 * photo, 30, 90))
        for i, product in enumerate(np.random.default_rng(photo).permutation(list(art))):
            side = round(sides[product] * scale)
            shelf.paste(pattern({"a": 2, "b": 3}.get(product, 1), 8, i).resize((side, side)), (220 * i, 200 - side))
            rows.append([f"{photo}.png", 220 * i, 200 - side, 220 * i + side, 200, product, split])
        shelf.save(root / f"{photo}.png")
    rows.sort(key=lambda row: row[1])  # the photos' rows are interleaved
    write_csv(root / "queries.csv", [["image", "x1", "y1", "x2", "y2", "product_id", "split"], *rows])
    return root


@pytest.fixture
def index(models, shelves, tmp_path):
    flags = ["--shelf-context", "on", "--epochs", 1, "--base-rate", 0]
    call("stage1", *stage1_flags(models["dinov2"], shelves, tmp_path), *flags)
    call("recognize", "index", "--index", tmp_path / "index", "--ckpt", tmp_path / "enc1.pt", "--data", shelves)
    return ["--index", tmp_path / "index"]


def test_a_reviewers_first_candidate_has_the_right_size(index, shelves, tmp_path):
    call("recognize", "predict", *index, "--boxes", shelves / "queries.csv", "--out", tmp_path / "out.csv")
    queue_predictions(shelves, tmp_path / "out.csv")
    batcher, truth = Batcher(Live(Recognizer(tmp_path / "index"))), read_csv(shelves / "queries.csv")
    answered = (Namer(shelves, batcher).answered(photo) for photo in range(1, len({row["image"] for row in truth}) + 1))
    first = {row["id"]: prediction.matches[0].product_id for photo in answered for row, prediction in photo}
    assert [first[crop] for crop in sorted(first)] == [row["product_id"] for row in truth]


def test_every_way_of_asking_tells_the_sizes_on_a_shelf_and_names_both_for_a_crop(
    index, shelves, tmp_path, monkeypatch
):
    for model in (index, ["--ckpt", tmp_path / "enc1.pt"]):
        call("evaluate", *model, "--json", tmp_path / "e.json")
        assert json.loads((tmp_path / "e.json").read_text())["top1"] == 100
    monkeypatch.setattr("cat2real.commands.predict.BATCH", 2)
    call("recognize", "predict", *index, "--boxes", shelves / "queries.csv", "--out", tmp_path / "out.csv")
    rows, truth = read_csv(tmp_path / "out.csv"), read_csv(shelves / "queries.csv")
    assert [(row["product_id"], row["status"]) for row in rows] == [(row["product_id"], "guess") for row in truth]

    recognizer, own = Recognizer(tmp_path / "index"), [row for row in rows if row["image"] == "3.png"]
    boxes = [tuple(float(row[corner]) for corner in ("x1", "y1", "x2", "y2")) for row in own]
    facings = recognizer.predict_shelf(shelves / "3.png", boxes=boxes).facings
    assert [f.prediction.matches[0].score for f in facings] == pytest.approx([float(r["score"]) for r in own], abs=1e-4)
    cola, other = recognizer.predict([pattern(1, 8), pattern(2, 8)])
    assert (cola.status, other.status) == ("ambiguous", "guess") and "33 cl" in cola.note and "1.5 l" in cola.note

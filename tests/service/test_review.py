"""Labels from the review page: the queue, two reviewers, kills, and who reads them."""

import itertools
import random
import sqlite3
import threading
from contextlib import suppress

import httpx
import pytest
from bays import barcode, draw, pack
from kit import call, pattern, png, shelf_of, write_csv

from cat2real import Recognizer
from cat2real.data.annotations.reviews import PRODUCT, SCHEMAS, reviewed_crops
from cat2real.data.loading import load_data
from cat2real.data.tables.reading import Reading
from cat2real.shelves.photos import boxed_photos


def tell(client, path, reviewer="me", **values):
    return client.post(f"/review/{path}", json={"reviewer": reviewer, **values})


def upload(client, image, shelf=False):
    return client.post("/review/photos", files={"image": ("../a.png", png(image))}, data={"shelf": shelf}).json()["id"]


def look(client, crop, reviewer="me"):
    return tell(client, f"crops/{crop}/look", reviewer).raise_for_status().json()


def decide(client, crops, verdict, product="", reviewer="me"):
    versions = {crop: look(client, crop, reviewer)["crop"]["version"] for crop in crops}
    return tell(client, "decisions", reviewer, versions=versions, verdict=verdict, product=product)


def test_two_reviewers_get_other_crops_and_never_overwrite_each_other(shop, serve):
    shop.calibrate()
    _, client = serve()
    for image in (pattern(0, 5), pattern(77, 2, 1), pattern(77, 2, 2), pattern(2)):
        upload(client, image)
    mine, theirs = (tell(client, "next", reviewer).json()["crop"] for reviewer in ("me", "you"))
    seen = look(client, mine)
    assert (
        {mine, theirs} == {2, 3} and [crop["id"] for crop in seen["alike"]] == [theirs] and len(seen["candidates"]) == 5
    )
    assert decide(client, [2, 3], "product", "p9").status_code == 404
    assert decide(client, [2, 3], "product", "p4").status_code == 200
    assert tell(client, "decisions", "you", versions={2: 0}, verdict="not a product").status_code == 409
    assert decide(client, [2], "skipped").status_code == 409  # it would take the label off
    decide(client, [2], "not in the catalog", reviewer="you").raise_for_status()
    assert tell(client, "undo").json() == {"crops": [3], "kept": 1, "photo": 3}
    assert (
        client.get("/review/progress").json().items() >= {"waiting": 3, "labelled": 0, "calibration_needs": 19}.items()
    )


def test_a_kill_loses_no_confirmed_decision(shop, serve):
    process, client = serve()
    photo, confirmed = upload(client, shelf_of([0], columns=200)[0], shelf=True), []
    with suppress(httpx.TransportError):
        for i in itertools.count():
            crop = tell(client, f"photos/{photo}/boxes", box=[8 * i, 0, 8 * i + 8, 40]).json()["id"]
            decide(client, [crop], "product", "p1").raise_for_status()
            confirmed.append((8 * i, 0, 8 * i + 8, 40))
            if i == 3:
                threading.Timer(0.1, process.kill).start()
    assert [item.picture.box for item in reviewed_crops(shop.data)][: len(confirmed)] == confirmed


def test_queued_predictions_become_labels_that_everything_reads(shop, serve, tmp_path):
    shelf, boxes = shelf_of([77, 77, 2, 55])
    shelf.save(tmp_path / "shelf.png")
    write_csv(
        tmp_path / "boxes.csv", [["image", "x1", "y1", "x2", "y2"], *([tmp_path / "shelf.png", *box] for box in boxes)]
    )
    shop.predict("--boxes", tmp_path / "boxes.csv")
    before = [path.read_bytes() for path in sorted(shop.data.glob("*.csv"))]
    _, client = serve("--queue", shop.folder / "out.csv")
    assert [crop["id"] for crop in look(client, 1)["alike"]] == [2]
    for crops, verdict in (([1, 2], "product"), ([4], "not a product")):
        decide(client, crops, verdict, "p4").raise_for_status()
    (tmp_path / "shelf.png").unlink()

    assert [(item.verdict, item.picture.box) for item in reviewed_crops(shop.data)] == [
        (PRODUCT, boxes[0]),
        (PRODUCT, boxes[1]),
        ("not a product", boxes[3]),
    ]
    assert [path.read_bytes() for path in sorted(shop.data.glob("*.csv"))] == before
    crops = load_data(shop.data).crops
    assert [(crop.product, crop.problem) for crop in crops["train"] + crops["val"] if crop.box] == [("p4", "")] * 2
    (photo,) = boxed_photos(shop.data, [], None, Reading())
    assert (len(photo.boxes), len(photo.known)) == (2, 3)
    others = [pattern(2 * p, 12, p) for p in range(6)]
    shop.index()
    found = Recognizer(shop.file).predict([*others, pattern(77), pattern(77, 8, 5)])
    assert [p.matches[0].product_id for p in found] == [*(f"p{p}" for p in range(6)), "p4", "p4"]


@pytest.mark.parametrize("verdict", ["not in the catalog", "not a product"])
def test_a_rejected_crop_is_unknown_after_the_next_sync_and_the_page_follows(bay_service, verdict):
    client, folder = bay_service
    photo, copy = draw([[1, 1, 2]]), draw([[1, 1, 2, 3]])
    upload(client, photo, shelf=True), upload(client, copy, shelf=True)

    def states():
        call("recognize", "index", "--index", folder / "index")
        shown = [crop["state"] for crop in client.get("/review/photos/2").json()["crops"]]
        assert shown == [
            f.prediction.status for f in Recognizer(folder / "index", detector="exact").predict_shelf(copy).facings
        ]
        return shown

    decide(client, [3], verdict).raise_for_status()
    assert states() == ["guess", "guess", "unknown", "guess"]
    assert [cause["id"] for cause in look(client, 6)["causes"]] == [3]
    tell(client, "undo")
    assert states() == ["guess"] * 4


def test_copies_with_different_labels_are_remarked(bay_service, capsys):
    client, folder = bay_service
    upload(client, pack(100)), upload(client, pack(100).resize((64, 64), 0))
    assert not decide(client, [1], "product", "p1").json()["conflicts"]
    assert [crop["id"] for crop in decide(client, [2], "product", "p2").json()["conflicts"]] == [1]
    assert [[crop["id"] for crop in pair] for pair in client.get("/review/conflicts").json()] == [[1, 2]]
    assert [crop["id"] for crop in client.get("/review/labels", params={"q": barcode(2)}).json()] == [2]
    call("recognize", "index", "--index", folder / "index")
    assert "two copies of one crop have different labels: p1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text, first",
    [
        ("fÄrsk 12", "p12"),
        ("молоко 5", "p5"),
        ("牛肉 22", "p22"),
        (barcode(7)[1:], "p7"),
        (f"0{barcode(9)}", "p9"),
        ("%", None),
    ],
)
def test_a_product_is_found_by_its_words_or_its_barcode(bay_service, text, first):
    assert [found["product_id"] for found in bay_service[0].get("/review/products", params={"q": text}).json()[:1]] == [
        first
    ] * bool(first)


def test_an_answer_that_rests_on_a_reviewed_crop_is_not_vouched_for(shop, serve):
    _, client = serve()
    upload(client, pattern(77))
    decide(client, [1], "product", "p4").raise_for_status()
    shop.index()
    shop.calibrate()
    itself, *others = Recognizer(shop.file).predict([pattern(77, noise, noise) for noise in range(60)])
    resting = [p.status for p in others if p.label and p.matches[0].score < 0.98]
    assert itself.status == "ok" and resting and "ok" not in resting


@pytest.mark.parametrize("seed", range(3))
def test_any_history_of_labels_and_syncs_ends_as_a_fresh_index(shop, serve, tmp_path, seed):
    rng, (_, client) = random.Random(seed), serve()
    crops = [pattern(2 * (i % 6) if i < 34 else 50 + i, 14, i) for i in range(38)]
    for i, crop in enumerate(crops):
        upload(client, crop)
        decide(client, [i + 1], *(("product", f"p{i % 6}") if i < 30 else ("skipped",))).raise_for_status()
    shop.index()
    assert "calibrated on" in shop.messages
    for _ in range(20):
        crop, action = rng.randint(1, len(crops)), rng.random()
        if action < 0.25:
            shop.index()
        elif action < 0.45:
            tell(client, "undo")
        else:
            verdict = rng.choice(["product", "product", "", "not in the catalog", "not a product"])
            decide(client, [crop], verdict, f"p{(crop - 1 + (rng.random() < 0.2)) % 6}").raise_for_status()
    shop.index()
    call("recognize", "index", "--ckpt", shop.folder / "enc.pt", "--data", shop.data, "--index", tmp_path / "fresh")
    asked = crops + [pattern(i % 14, 10 * (i % 7), 500 + i) for i in range(60)]
    synced, fresh = (
        [(p.status, p.matches[0].product_id, p.matches[0].score) for p in Recognizer(index).predict(asked)]
        for index in (shop.file, tmp_path / "fresh")
    )
    assert synced == [(*answer, pytest.approx(score, abs=1e-3)) for *answer, score in fresh]


def test_labels_of_format_1_open_whole(bay_service):
    client, folder = bay_service
    (folder / "cat2real-review/photos").mkdir(parents=True)
    draw([[1, 2]]).save(folder / "cat2real-review/photos/a.png")
    with sqlite3.connect(folder / "cat2real-review/labels.sqlite") as db:
        db.executescript(f"""{SCHEMAS[1]} PRAGMA user_version = 1;
            INSERT INTO photos VALUES (1, 7, 'photos/a.png', 'old.png', 92, 92);
            INSERT INTO crops (photo, box, verdict, product, version, status, suggested, certainty) VALUES
                (1, '[12.0, 46.0, 44.0, 78.0]', 'product', 'p5', 1, 'guess', 'p1', 0.5),
                (1, '[48.0, 46.0, 80.0, 78.0]', '', '', 0, 'unknown', 'p9', 0.1);
            INSERT INTO changes VALUES (1, 'me', '{{"1": {{"box": "[12.0, 46.0, 44.0, 78.0]", "verdict": "",
                "product": "", "version": 0}}}}');""")
    before = reviewed_crops(folder)
    assert [(c["state"], c["product_id"]) for c in client.get("/review/photos/1").json()["crops"]] == [
        ("labelled", "p5"),
        ("guess", "p2"),
    ]
    assert reviewed_crops(folder) == before != [] and tell(client, "undo").json()["crops"] == [1]

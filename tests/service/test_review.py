"""Labels from the review page: the queue, two reviewers, kills, and who reads them."""

import itertools
import threading
from contextlib import suppress

import httpx
from kit import pattern, png, shelf_of, write_csv

from cat2real import Recognizer
from cat2real.data.annotations.reviews import PRODUCT, reviewed_crops
from cat2real.data.loading import load_data
from cat2real.data.tables.reading import Reading
from cat2real.shelves.photos import boxed_photos


def tell(client, path, reviewer="me", **values):
    return client.post(f"/review/{path}", json={"reviewer": reviewer, **values})


def upload(client, image, shelf=False):
    return client.post("/review/photos", files={"image": ("../a.png", png(image))}, data={"shelf": shelf}).json()["id"]


def versions(group):
    return {crop["id"]: crop["version"] for crop in group["crops"]}


def test_two_reviewers_get_other_crops_and_never_overwrite_each_other(shop, serve):
    shop.calibrate()
    _, client = serve()
    for image in (pattern(0, 5), pattern(77, 2, 1), pattern(77, 2, 2), pattern(2)):
        upload(client, image)
    mine, theirs = (tell(client, "next", reviewer).json() for reviewer in ("me", "you"))
    assert versions(mine).keys() == {2, 3} and len(mine["candidates"]) == 5  # the doubtful ones, and they look alike
    assert not versions(theirs).keys() & {2, 3}
    assert tell(client, "decisions", versions=versions(mine), verdict="product", product="p9").status_code == 404
    assert tell(client, "decisions", versions=versions(mine), verdict="product", product="p4").status_code == 200
    assert tell(client, "decisions", "you", versions={2: 0}, verdict="not a product").status_code == 409
    seen = tell(client, "next", "you", crop=2).json()
    tell(client, "decisions", "you", versions=versions(seen), verdict="not in the catalog").raise_for_status()
    assert tell(client, "undo").json() == {"crops": [3]}  # the other has been changed since
    assert (
        client.get("/review/progress").json().items() >= {"waiting": 3, "labelled": 0, "calibration_needs": 19}.items()
    )
    assert [found["product_id"] for found in client.get("/review/products?q=PRÖDUCT 3").json()] == ["p3"]


def test_a_kill_loses_no_confirmed_decision(shop, serve):
    process, client = serve()
    photo, confirmed = upload(client, shelf_of([0])[0], shelf=True), []
    with suppress(httpx.TransportError):
        for i in itertools.count():
            crop = tell(client, f"photos/{photo}/boxes", box=[i / 100, 0, 40, 40]).json()["id"]
            group = tell(client, "next", crop=crop).json()
            tell(client, "decisions", versions=versions(group), verdict="product", product="p1").raise_for_status()
            confirmed.append((i / 100, 0, 40, 40))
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
    for crop, verdict in ((1, "product"), (4, "not a product")):
        group = tell(client, "next", crop=crop).json()
        tell(client, "decisions", versions=versions(group), verdict=verdict, product="p4").raise_for_status()
    (tmp_path / "shelf.png").unlink()
    client.delete("/review/photos/1").raise_for_status()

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

"""An export that has gone wrong leaves yesterday's index."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from kit import pattern

from cat2real import Recognizer, UserError
from cat2real.recognition.checks import without_reviews
from cat2real.recognition.index_file import PACKSHOT, REVIEWED, Entry


def placeholder(shop):
    for product in range(4):
        pattern(50).save(shop.data / f"images/p{product}-front.png")


def shifted_images(shop):
    shop.edit(lambda rows: [row | {"image": rows[i - 1]["image"]} for i, row in enumerate(rows)])


def shifted_ids(shop):
    shop.edit(lambda rows: [row | {"product_id": rows[i - 2]["product_id"]} for i, row in enumerate(rows)])


def cut_within_the_id(shop):
    shop.edit(lambda rows: [{"image": r["image"], "product_id": r["product_id"]} for r in rows])
    (shop.data / "catalog.csv").write_bytes((shop.data / "catalog.csv").read_bytes().strip()[:-1])


def reused_id(shop):
    pattern(50).save(shop.data / "new.png")
    shop.edit(lambda rows: [rows[0] | {"name": "Cabbage", "image": "new.png"}, *rows[2:]])


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (placeholder, "4 products would get one and the same picture"),
        (shifted_images, "6 products would get other products' packshots"),
        (shifted_ids, "6 products would get other products' packshots"),
        (cut_within_the_id, "the id p5 would become p"),
        (reused_id, "the id p0 was product 0, and would be Cabbage"),
    ],
)
def test_a_bad_export_is_refused_until_it_is_confirmed(shop, spoil, cause):
    shop.index("--photos", 1)
    before = shop.file.read_bytes()
    spoil(shop)
    with pytest.raises(UserError, match=f"{cause}.*--allow-changes"):
        shop.index()
    assert shop.file.read_bytes() == before
    shop.index("--allow-changes")


def test_an_ordinary_night_needs_no_flag(shop):
    shop.index("--photos", 1)
    for i, name in enumerate(("p0-front", "p0-side", "p1-front")):
        pattern(50 + i).save(shop.data / f"images/{name}.png")
    swapped = {"images/p2-front.png": "images/p3-front.png", "images/p3-front.png": "images/p2-front.png"}
    shop.edit(
        lambda rows: [r | {"image": swapped.get(r["image"], r["image"]), "name": r["name"] + " new"} for r in rows]
    )
    assert shop.index()["embedded"] == 3


def test_a_table_that_ends_within_a_row_is_refused(shop):
    (shop.data / "catalog.csv").write_bytes((shop.data / "catalog.csv").read_bytes()[:-20])
    with pytest.raises(UserError, match="ends within row 13"):
        shop.index()


def test_a_new_folder_must_not_lose_the_review_pages_labels(tmp_path):
    packshot, label = (Entry("p", "", "a.png", "", kind, "", "1") for kind in (PACKSHOT, REVIEWED))
    assert "1 labels of the review page" in without_reviews([packshot, label], [packshot], tmp_path)
    assert without_reviews([packshot, label], [packshot, label], tmp_path) is None


def test_an_image_that_fails_under_a_new_address_keeps_its_vector(shop):
    shutil.copytree(shop.data / "images", shop.data / "signed", ignore=shutil.ignore_patterns("p1-*"))
    shop.edit(lambda rows: [row | {"image": row["image"].replace("images", "signed")} for row in rows])
    counts = shop.index()
    assert (counts["products"], counts["images"], counts["unreadable"]) == (6, 12, 2) and shop.answers("p1-8") == ["p1"]


@pytest.mark.parametrize("value", [0, np.nan, 1e30])
def test_a_damaged_vector_is_refused_and_mended(shop, value):
    with closing(sqlite3.connect(shop.file)) as db, db:
        db.execute("UPDATE vectors SET vector = ? WHERE id = 1", [np.full(32, value, "<f4").tobytes()])
    with pytest.raises(UserError, match="damaged vector of p0"):
        Recognizer(shop.file)
    assert shop.index()["embedded"] == 1 and shop.answers("p0-8", "p3-8") == ["p0", "p3"]


def test_an_empty_or_missing_folder_among_the_inputs_stops_predict(shop, tmp_path):
    (tmp_path / "empty").mkdir()
    for folder in ("empty", "store.2027-01-01"):
        with pytest.raises(UserError, match=folder):
            shop.predict("p0-8", tmp_path / folder)


def test_the_note_on_a_shared_packshot_gives_the_total(shop):
    shop.edit(lambda rows: rows + [rows[0] | {"product_id": f"twin{i}"} for i in range(11)])
    shop.index()
    (row,) = shop.predict("p0-front")
    assert row["note"].endswith("and 4 more of the 12 products that have it")

"""Drawn bays against their plans: statuses, gaps, joined photos, bad photos, changes, and what is written."""

import json

import numpy as np
import openpyxl
import pytest
from bays import STEP, barcode, draw, pack
from kit import call, png, read_csv, write_csv
from PIL import Image, ImageEnhance, ImageFilter

from cat2real import Auditor, Recognizer, UserError, write_audit

FULL = [[0, 0, 1, 1, 2, 3, 3, 4], [5, 5, 6, 7, 7, 8, 9, 9], [10, 11, 11, 12, 12, 13, 14, 14]]


def plan_of(shelves, from_floor=False):
    return [["product_id", "shelf", "facings"]] + [
        [f"p{number}", len(shelves) + 1 - row if from_floor else row, shelf.count(number)]
        for row, shelf in enumerate(shelves, 1)
        for number in dict.fromkeys(shelf)
    ]


def changed(*changes):
    shelves = [list(shelf) for shelf in FULL]
    for row, place, item in changes:
        shelves[row][place] = item
    return shelves


@pytest.fixture
def recognizer(store, exact):
    return Recognizer(store, detector="exact")


@pytest.fixture
def audit(recognizer, tmp_path):
    def audit(*photos, plan=None, bay="bay", **options):
        file = plan and write_csv(tmp_path / "plan.csv", plan)
        return Auditor(recognizer, file, **options).audit(bay, {f"{i}.png": photo for i, photo in enumerate(photos)})

    return audit


def faults(result):
    return {row["product_id"]: row["status"] for row in result.products if row["status"] != "ok"}


@pytest.mark.parametrize("from_floor", [False, True])
def test_each_status(audit, from_floor):
    shelves = changed((0, 2, None), (0, 3, None), (1, 3, None), (1, 5, 20), (2, 0, 4), (0, 7, None), (2, 5, 100))
    result = audit(draw(shelves), plan=[*plan_of(FULL, from_floor), ["p99", 1, 1]])
    expected = dict(p1="missing", p7="low", p8="missing", p20="unplanned", p4="misplaced", p10="missing")
    assert faults(result) == expected | dict(p13="check", p99="unseen") and len(result.products) == 17
    top = 3 if from_floor else 1
    assert result.shelves_from == ("floor" if from_floor else "top")
    assert [(gap["x1"], gap["shelf_row"], gap["product_id"]) for gap in result.gaps] == [
        (12 + 2 * STEP, top, "p1"),
        (12 + 3 * STEP, top, "p1"),
        (12 + 7 * STEP, top, "p4"),
        (12 + 3 * STEP, 2, "p7"),
    ]


def test_a_flag_settles_where_the_shelves_count_from(audit):
    assert "misplaced" in faults(audit(draw(FULL), plan=plan_of(FULL), shelves_from="floor")).values()


def test_what_is_outside_the_photo_is_never_missing(audit):
    photo = draw(FULL)
    result = faults(audit(photo.crop((0, 84, 10 + 5 * STEP, photo.height)), plan=plan_of(FULL)))
    assert result == {f"p{i}": "unseen" for i in (0, 1, 2, 3, 4, 8, 9, 13, 14)}


def test_a_pack_that_the_detector_overlooks_is_not_missing(audit, recognizer, monkeypatch):
    seen = recognizer.survey(draw(FULL))
    others = [found for found in seen.products if found.box[:2] != (12 + 4 * STEP, 46)]
    monkeypatch.setattr(recognizer.detector, "survey", lambda *_: seen._replace(products=others))
    assert faults(audit(draw(FULL), plan=plan_of(FULL))) == {"p2": "check"}


@pytest.mark.parametrize("seed", range(8))
def test_overlapping_photos_count_each_pack_once(audit, seed):
    rng = np.random.default_rng(seed)
    runs = rng.permutation(24).reshape(3, 8)
    shelves = [np.repeat(row, rng.integers(2, 5, 8))[:16].tolist() for row in runs]
    whole, photos = draw(shelves), []
    for left, right in ((0, 8 * STEP), (rng.integers(4, 6) * STEP - 9, 12 * STEP), (8 * STEP + 5, whole.width)):
        part = whole.crop((left, 0, right, whole.height))
        photos.append(part.resize(np.array(part.size) * rng.integers(1, 3), Image.Resampling.NEAREST))
    result = audit(*(photos[i] for i in rng.permutation(3)), plan=plan_of(shelves))
    assert {row["product_id"]: row["facings"] for row in result.products} == {p: n for p, _, n in plan_of(shelves)[1:]}


def test_photos_that_only_share_a_product_are_not_joined(audit):
    left, right = [[0, 1, 2, 2, 2, 2], [5, 6, 7, 8, 9, 10]], [[2, 2, 2, 2, 3, 4], [11, 12, 13, 14, 15, 16]]
    assert {r["product_id"]: r["facings"] for r in audit(draw(left), draw(right)).products}["p2"] == 8


def test_a_stack_is_one_facing_and_is_compared_with_its_height(audit):
    plan = [["product_id", "shelf", "facings wide", "facings high"], ["p0", 1, 2, 2], ["p1", 1, 2, 2], ["p2", 1, 1, 1]]
    rows = audit(draw([[(0, 0), (0, 0), 1, 1, (2, 2)]]), plan=plan).products
    found = {r["product_id"]: (r["status"], r["facings"], r["packs"], r["planned_packs"]) for r in rows}
    assert found == dict(p0=("ok", 2, 4, 4), p1=("low", 2, 2, 4), p2=("ok", 1, 2, 1))


def test_a_bad_photo_is_to_be_retaken_and_makes_nothing_missing(audit):
    good = draw(FULL)
    bad = {
        "blurred": good.filter(ImageFilter.GaussianBlur(4)),
        "dark": ImageEnhance.Brightness(good).enhance(0.2),
        "too dark": Image.new("RGB", good.size),
        "another bay": draw([[100, 101, 102, 20], [21, 22, 103, 104]]),
        "cannot be read": b"torn",
    }
    for plan in (plan_of(FULL), [row[:1] for row in plan_of(FULL)[1:]]):
        for reason, photo in bad.items():
            result = audit(photo, plan=plan)
            assert result.photos[0]["status"] == "retake" and reason in result.photos[0]["note"]
            assert {row["status"] for row in result.products} == {"unseen"} and not result.gaps
    assert not faults(audit(bad["another bay"], good, plan=plan_of(FULL)))


def test_a_bare_list_is_a_plan(audit):
    assert faults(audit(draw(changed((1, 2, 20))), plan=[[f"p{i}"] for i in range(15)])) == dict(
        p6="missing", p20="unplanned"
    )


@pytest.mark.parametrize("plan", [plan_of(FULL), None])
def test_what_has_changed_and_what_is_only_another_framing(audit, recognizer, tmp_path, plan):
    def day(number, *photos):
        since = tmp_path / f"{number - 1}" if number else None
        result = audit(*photos, plan=plan, bay=f"day{number}/bay 7", since=since)
        write_audit(tmp_path / f"{number}", Auditor(recognizer), [result])
        return {row["product_id"]: row["change"] for row in result.products if row["change"]}, result.photos

    day(0, draw(FULL))
    gone = draw(changed((1, 2, None)))
    assert day(1, gone)[0] == {"p6": "newly missing"}
    changes, (again, _) = day(2, gone.copy(), draw(FULL).crop((5 * STEP + 10, 0, gone.width, gone.height)))
    assert not changes and again["status"] == "repeated" and "0.png of the earlier audit" in again["note"]
    assert day(3, draw([[*shelf, 100] for shelf in FULL]))[0] == {"p6": "refilled"}


def test_shares_by_facings_and_by_width(audit):
    shares = audit(draw([[0, 0, 2, 1, 100], [4, 6, 3, 3, 101]]), share_by="brand").shares
    assert [(r["group"], r["facings"], r["facings_share"], r["width_share"]) for r in shares] == [
        ("A", 5, 50, 50),
        ("B", 3, 30, 30),
        ("unidentified", 2, 20, 20),
    ]


def test_a_close_up_of_a_multipack_is_one_product(models, exact, tmp_path):
    multipack = draw([[100, 100, 100]]).crop((4, 40, 128, 80))
    for name, image in {"six": multipack, **{f"p{i}": pack(i) for i in range(12)}}.items():
        image.save(tmp_path / f"{name}.png")
    call(
        "recognize",
        "index",
        "--backbone",
        models["dinov2"],
        "--size",
        32,
        "--data",
        tmp_path,
        "--index",
        tmp_path / "i",
    )
    recognizer = Recognizer(tmp_path / "i", detector="exact")
    for numbers, expected in (([100] * 3, [("six", 1)]), ([1, 1, 2], [("p1", 2), ("p2", 1)])):
        counts = recognizer.predict_shelf(draw([numbers]).crop((4, 40, 128, 80))).counts
        assert [(count.product_id, count.facings) for count in counts] == expected


def test_the_command_python_and_http_agree(bay_service, recognizer, tmp_path, capsys, monkeypatch):
    client, folder = bay_service
    monkeypatch.chdir(tmp_path)
    for bay, shelves in (("=A", changed((1, 2, None))), ("b", FULL)):
        (tmp_path / "monday" / bay).mkdir(parents=True)
        draw(shelves).save(f"monday/{bay}/1.png")
    plan = write_csv(
        tmp_path / "plan.csv",
        [["EAN", "Shelf", "Facings"], *([barcode(int(p[1:])), *r] for p, *r in plan_of(FULL)[1:])],
    )
    flags = ["--index", folder / "index", "--detector", plan, "monday/=A", "monday/b", "--plan", plan, "--out", "out"]
    for _ in range(2):
        call("recognize", "audit", *flags, "--share-by", "brand")
    assert "1 missing, 29 ok" in capsys.readouterr().out
    rows = read_csv("out/products.csv")
    assert (rows[0]["bay"], rows[0]["product_id"], rows[0]["status"]) == ("monday/=A", "p6", "missing")
    assert (
        list(read_csv("out/shares.csv")[0])[:2] == ["bay", "brand"]
        and read_csv("out/gaps.csv")[0]["product_id"] == "p6"
    )
    book, page = openpyxl.load_workbook("out/audit.xlsx"), (tmp_path / "out/audit.html").read_text(encoding="utf-8")
    assert book.sheetnames == ["products", "gaps", "photos", "shares"] and book["products"].max_row == 31
    assert "<b>Crème" not in page and "&lt;b&gt;Crème" in page and "http" not in page.replace("xmlns", "")[:2000]

    in_python = Auditor(recognizer, plan).audit("monday/=A").products
    files = [("image", ("1.png", png(draw(changed((1, 2, None)))))), ("plan", ("plan.csv", plan.read_bytes()))]
    answer = client.post("/audit", files=files, data={"bay": "monday/=A"}).raise_for_status().json()
    assert answer["products"] == in_python and [r["status"] for r in in_python] == [r["status"] for r in rows[:15]]
    files = [("image", ("2.png", png(draw(FULL)))), files[1], ("since", ("a.json", json.dumps(answer)))]
    later = client.post("/audit", files=files, data={"bay": "=A"}).json()["products"]
    assert [row["product_id"] for row in later if row["change"] == "refilled"] == ["p6"]
    assert client.post("/audit", files=files, data={"format": "html"}).text.startswith("<!doctype html>")

    book.save("out/audit.xlsx")
    with pytest.raises(UserError, match="audit.xlsx exists"):
        call("recognize", "audit", *flags)


@pytest.mark.parametrize("seed", range(6))
def test_a_plans_rows_may_be_in_any_order(audit, seed):
    header, *rows = plan_of(FULL)
    plan = [header, *(rows[i] for i in np.random.default_rng(seed).permutation(len(rows)))]
    assert faults(audit(draw(changed((1, 2, None))), plan=plan)) == {"p6": "missing"}


def test_packs_on_another_shelf_do_not_hide_a_short_place(audit):
    result = audit(draw(changed((0, 1, None), (2, 0, 0))), plan=plan_of(FULL))
    assert faults(result) == {"p0": "misplaced", "p10": "missing"}

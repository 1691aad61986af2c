import json
import os
import shutil
import sqlite3
import sys

import numpy as np
import pytest
from kit import ROOT, call, edit_csv, make_data, pattern, read_csv, shell, write_csv
from PIL import Image

import sync
from calibration import fit_rule
from cli import UserError
from recognizer import Recognizer


class Shop:
    """A data folder, a checkpoint and an index, side by side."""

    def __init__(self, folder, data, capsys):
        self.folder, self.data, self.capsys, self.file = folder, data, capsys, folder / "index.sqlite"

    def index(self, *flags):
        self.capsys.readouterr()
        call("recognize", "index", "--ckpt", self.folder / "enc.pt", "--data", self.data, "--index", self.file, *flags)
        out, self.messages = self.capsys.readouterr()
        return {name: int(count) for name, count in (line.split(": ") for line in out.splitlines()) if count != "0"}

    def predict(self, *flags):
        flags = [self.data / f"images/{f}.png" if isinstance(f, str) and f[0] == "p" else f for f in flags]
        call("recognize", "predict", "--index", self.file, *flags, "--out", self.folder / "out.csv")
        self.messages = self.capsys.readouterr().err
        return read_csv(self.folder / "out.csv")

    def answers(self, *flags):
        return [row["product_id"] for row in self.predict(*flags)]

    def edit(self, change):
        edit_csv(self.data / "catalog.csv", change)


@pytest.fixture
def shop(trained, data, tmp_path, capsys):
    (tmp_path / "shop").mkdir()
    shutil.copy(trained / "enc3.pt", tmp_path / "shop/enc.pt")
    shop = Shop(tmp_path / "shop", data, capsys)
    assert shop.index()["embedded"] == 12
    return shop


SAME = {"products": 6, "images": 12}


def test_second_sync_embeds_nothing_even_if_touched_or_moved(shop):
    assert shop.index() == SAME
    for path in (shop.data / "images").iterdir():
        os.utime(path, (1, 1))
    assert shop.index() == SAME
    shop.data = shutil.move(shop.data, shop.data.with_name("tuesday"))
    assert shop.index() == SAME


def test_add_change_rename_remove_and_add_again(shop):
    before = read_csv(shop.data / "catalog.csv")
    pattern(99).save(shop.data / "images/p9.png")
    shop.edit(lambda rows: [*rows, dict(rows[0], product_id="0099", image="images/p9.png")])
    assert shop.index() == {"products": 7, "images": 13, "products added": 1, "images added": 1, "embedded": 1}
    assert shop.answers("p9") == ["0099"]

    shop.edit(lambda rows: [row | {"name": "Mjölk"} if row["product_id"] == "p1" else row for row in rows[2:-1]])
    assert shop.index("--allow-removal") == {
        "products": 5,
        "images": 10,
        "products removed": 2,
        "images removed": 3,
        "products renamed": 1,
    }
    assert shop.answers("p0-8") != ["p0"] and shop.predict("p1-8")[0]["name"] == "Mjölk"

    shop.edit(lambda _: before)
    assert shop.index()["embedded"] == 2 and shop.answers("p0-8") == ["p0"]


def test_a_changed_image_is_noticed_with_the_same_size_and_time(shop):
    path = shop.data / "images/p0-front.png"
    for seed in (50, 99):
        pattern(seed).save(path, "BMP")
        os.utime(path, (1, 1))
        assert shop.index() == SAME | {"images changed": 1, "embedded": 1}
    assert Recognizer(shop.file).predict([pattern(99)])[0].matches[0][:3] == ("p0", "product 0", pytest.approx(1))


def test_removing_over_a_fifth_needs_the_flag(shop):
    shop.edit(lambda rows: rows[4:])
    with pytest.raises(UserError, match="2 of 6 products.*--allow-removal"):
        shop.index()
    assert shop.answers("p0-8") == ["p0"]
    assert shop.index("--allow-removal")["products"] == 4


def test_an_unreadable_image_keeps_its_vector(shop):
    (shop.data / "images/p0-front.png").write_bytes(b"<html>")
    (shop.data / "images/p0-side.png").unlink()
    for _ in range(2):
        assert shop.index() == SAME | {"unreadable": 2} and shop.messages.count("keeps its old vector") == 2
    assert shop.answers("p0-8", "p0-9") == ["p0", "p0"]


KILLED_SYNC = """
import os, sys, recognize, sync
sync.write_facts = lambda *args, **facts: os._exit(9)  # inside the last transaction, after the swap
recognize.main(sys.argv[1:])
"""


def test_a_killed_sync_leaves_the_old_catalog_and_its_new_vectors(shop, tmp_path):
    shop.data = make_data(tmp_path / "larger", 9)
    flags = ["index", "--ckpt", shop.folder / "enc.pt", "--data", shop.data, "--index", shop.file]
    assert shell(sys.executable, "-c", KILLED_SYNC, *flags, cwd=ROOT).returncode == 9
    assert len(Recognizer(shop.file).number) == 6
    assert shop.index() == {"products": 9, "images": 18, "products added": 3, "images added": 6}


def test_a_reader_during_a_sync_sees_the_old_catalog(shop, tmp_path, monkeypatch):
    shop.data, seen = make_data(tmp_path / "larger", 9), []
    monkeypatch.setattr(sync, "write_facts", lambda *_, **facts: seen.append(len(Recognizer(shop.file).entries)))
    shop.index()
    assert seen == [12] and len(Recognizer(shop.file).entries) == 18


def test_a_full_disk_leaves_the_old_catalog(shop, tmp_path, monkeypatch):
    def cramped(*args, connect=sqlite3.connect, **options):
        db = connect(*args, **options)
        db.execute("PRAGMA max_page_count = 1")  # no more than it has
        return db

    shop.data = make_data(tmp_path / "larger", 150, splits=())
    monkeypatch.setattr(sqlite3, "connect", cramped)
    with pytest.raises(UserError, match="disk is full"):
        shop.index()
    assert len(Recognizer(shop.file).number) == 6


def test_other_weights_under_the_same_name_are_refused(shop, trained):
    call("recognize", "calibrate", "--index", shop.file, "--data", shop.data, "--precision", 0.7)
    shutil.copy(trained / "enc1.pt", shop.folder / "enc.pt")
    for action in (shop.index, lambda: shop.predict("p0-8")):
        with pytest.raises(UserError, match="other weights"):
            action()
    assert shop.answers("p0-8", "--model", trained / "enc3.pt") == ["p0"] and "rejects nothing" not in shop.messages
    assert shop.index("--rebuild")["embedded"] == 12
    assert shop.answers("p0-8") == ["p0"] and "rejects nothing" in shop.messages
    with pytest.raises(UserError, match="other weights or preprocessing"):
        shop.index("--size", 48)


def test_index_and_checkpoint_move_together(shop, tmp_path):
    shutil.move(shop.folder, tmp_path / "elsewhere")
    assert Recognizer(tmp_path / "elsewhere/index.sqlite").predict([pattern(4)])[0].matches[0].product_id == "p2"


@pytest.mark.parametrize(
    "fault, message", [("text", "damaged"), ("cut", "damaged"), ("foreign", "not a cat2real"), ("newer", "upgrade")]
)
def test_bad_indexes_are_refused_and_left_alone(shop, fault, message):
    if fault in ("text", "cut"):
        shop.file.write_bytes(b"hello" * 99 if fault == "text" else shop.file.read_bytes()[:40_000])
    else:
        sqlite3.connect(shop.file).execute(
            f"PRAGMA {'user_version' if fault == 'newer' else 'application_id'} = 7"
        ).close()
    before = shop.file.read_bytes()
    for action in (shop.index, lambda: shop.predict("p0-8")):
        with pytest.raises(UserError, match=message):
            action()
    assert shop.file.read_bytes() == before


def test_one_row_for_each_input_in_order(shop, tmp_path):
    (tmp_path / "in").mkdir()
    for name, seed in (("10.png", 2), ("2.png", 4)):
        pattern(seed).save(tmp_path / "in" / name)
    (tmp_path / "in/3.jpg").write_bytes(b"")
    (tmp_path / "in/.DS_Store").write_bytes(b"x")
    rows = shop.predict(tmp_path / "in", "p404", "p5-8", "--top", 2)
    assert [(r["status"], r["product_id"]) for r in rows] == [
        ("ok", "p2"),
        ("error", ""),
        ("ok", "p1"),
        ("error", ""),
        ("ok", "p5"),
    ]
    assert rows[1]["note"] == "the file is empty" and rows[0]["matched_image"].endswith("p2-front.png")
    assert float(rows[0]["gap"]) == pytest.approx(1 - float(rows[0]["score_2"]), abs=2e-4) and "score_3" not in rows[0]


def test_boxes_and_assortment(shop, tmp_path):
    shelf = Image.new("RGB", (64, 32))
    shelf.paste(pattern(6), (0, 0))
    shelf.paste(pattern(2), (32, 0))
    shelf.save(tmp_path / "shelf.png")
    rows = [["shelf.png", *box] for box in ((32, 0, 65, 32), (70, 0, 99, 9), (0, 0, 32, 32))]
    boxes = write_csv(tmp_path / "boxes.csv", [["image", "x1", "y1", "x2", "y2"], *rows])
    found = shop.predict("--boxes", boxes, "--report", tmp_path / "r.html")
    assert [(row["x1"], row["product_id"]) for row in found] == [("32", "p1"), ("70", ""), ("0", "p3")]
    assert (tmp_path / "r.html").read_text().count('class="box ok"') == 2
    assert (
        shop.answers(tmp_path / "shelf.png", "--boxes", boxes)
        == shop.answers(tmp_path, "--boxes", boxes)
        == ["p1", "", "p3"]
    )
    (tmp_path / "only.txt").write_text("p3\n")
    assert shop.answers("--boxes", boxes, "--only", tmp_path / "only.txt") == ["p3", "", "p3"]
    with pytest.raises(UserError, match="one of the inputs"):
        call("recognize", "predict", "--index", shop.file, "--boxes", boxes, "--out", boxes)


def test_a_shared_packshot_is_ambiguous(shop):
    shop.edit(lambda rows: [*rows, dict(rows[0], product_id="twin")])
    shop.index()
    front, side = shop.predict("p0-8", "p0-9", "--top", 1)
    assert (
        (front["status"], side["status"]) == ("ambiguous", "ok") and "p0" in front["note"] and "twin" in front["note"]
    )


def test_names_stay_text(shop, tmp_path):
    shop.edit(
        lambda rows: [row | {"name": {"p0": "=1+1", "p1": "<script>"}.get(row["product_id"], "@x")} for row in rows]
    )
    shop.index()
    rows = shop.predict("p0-8", "p1-8", "p2-8", "--report", tmp_path / "r.html")
    assert [row["name"] for row in rows] == ["'=1+1", "<script>", "'@x"]
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "=1+1" in page


def test_predict_agrees_with_evaluate_on_hard_crops(shop, tmp_path):
    for p in range(6):
        for i in (8, 9):
            pattern(2 * p, 700, p + i).save(shop.data / f"images/p{p}-{i}.png")
    names = [f"p{p}-{i}" for p in range(6) for i in (8, 9)]
    answers = shop.answers(*names)
    assert answers != [name[:2] for name in names]
    write_csv(
        shop.data / "queries.csv",
        [
            ["image", "product_id", "split"],
            *([f"images/{n}.png", a, "test"] for n, a in zip(names, answers, strict=True)),
        ],
    )
    call("evaluate", "--ckpt", shop.folder / "enc.pt", "--data", shop.data, "--json", tmp_path / "e.json")
    assert json.loads((tmp_path / "e.json").read_text())["top1"] == 100


def test_calibration_rejects_strangers_and_is_outgrown(shop, tmp_path):
    with pytest.raises(UserError, match="cannot support"):
        call("recognize", "calibrate", "--index", shop.file, "--data", shop.data)
    more = make_data(tmp_path / "more", splits=["test"] * 10 + ["val"] * 10)
    call("recognize", "calibrate", "--index", shop.file, "--data", more, "--precision", 0.97)
    assert "coverage 100.0%" in shop.capsys.readouterr().out
    pattern(77).save(shop.data / "images/p77.png")
    assert [row["status"] for row in shop.predict("p0-8", "p77")] == [
        "ok",
        "unknown",
    ] and "calibrat" not in shop.messages
    shop.data = make_data(tmp_path / "larger", 8)
    shop.index()
    assert shop.answers("p7-8") == ["p7"] and "outgrown" in shop.messages


@pytest.mark.parametrize("seed", range(5))
def test_the_rule_keeps_its_precision_on_fresh_cases(seed):
    rng = np.random.default_rng(seed)

    def cases(count, share_right):
        right = rng.random(count) < share_right
        return np.column_stack([rng.normal(0.6 + 0.15 * right, 0.08), rng.normal(0.04 + 0.06 * right, 0.03), right])

    rule, _, coverage = fit_rule(cases(2000, 0.85), cases(2000, 0), 0.95, 0.3)
    present, missing = cases(14_000, 0.85), cases(6000, 0)
    fresh = np.concatenate([present, missing])
    assert fresh[rule.accepts(fresh[:, 0], fresh[:, 1]), 2].mean() == pytest.approx(0.95, abs=0.012)
    assert rule.accepts(present[:, 0], present[:, 1]).mean() == pytest.approx(coverage, abs=0.03)


def test_calibration_charges_for_the_noise_in_its_count_of_errors():
    cases = [(0.9, 0.1, True)] * 96 + [(0.9, 0.1, False)] * 4  # 96 / (100 + √4 + 1) = 0.932
    assert fit_rule(cases, [], 0.93, 0)[1] == pytest.approx(0.96)
    with pytest.raises(UserError, match="the most is 0.932"):
        fit_rule(cases, [], 0.94, 0)

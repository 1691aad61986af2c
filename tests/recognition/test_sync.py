import json
import os
import shutil
import sqlite3
import sys

import pytest
from kit import ROOT, call, make_data, pattern, read_csv, shell
from PIL import Image

from cat2real import Recognizer, UserError
from cat2real.recognition import sync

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
import os, sys, recognize
from cat2real.recognition import sync
sync.write_metadata = lambda *args, **metadata: os._exit(9)  # inside the last transaction, after the swap
recognize.main(sys.argv[1:])
"""


def test_a_killed_sync_leaves_the_old_catalog_and_its_new_vectors(shop, tmp_path):
    shop.data = make_data(tmp_path / "larger", 9)
    flags = ["index", "--ckpt", shop.folder / "enc.pt", "--data", shop.data, "--index", shop.file]
    assert shell(sys.executable, "-c", KILLED_SYNC, *flags, cwd=ROOT).returncode == 9
    assert len(Recognizer(shop.file).gallery.names) == 6
    assert shop.index() == {"products": 9, "images": 18, "products added": 3, "images added": 6}


def test_a_reader_during_a_sync_sees_the_old_catalog(shop, tmp_path, monkeypatch):
    shop.data, seen = make_data(tmp_path / "larger", 9), []
    monkeypatch.setattr(
        sync, "write_metadata", lambda *_, **metadata: seen.append(len(Recognizer(shop.file).gallery.entries))
    )
    shop.index()
    assert seen == [12] and len(Recognizer(shop.file).gallery.entries) == 18


def test_a_full_disk_leaves_the_old_catalog(shop, tmp_path, monkeypatch):
    def cramped(*args, connect=sqlite3.connect, **options):
        db = connect(*args, **options)
        db.execute("PRAGMA max_page_count = 1")  # no more than it has
        return db

    shop.data = make_data(tmp_path / "larger", 150, splits=())
    monkeypatch.setattr(sqlite3, "connect", cramped)
    with pytest.raises(UserError, match="disk is full"):
        shop.index()
    assert len(Recognizer(shop.file).gallery.names) == 6


def test_other_weights_under_the_same_name_are_refused(shop, trained):
    call("recognize", "calibrate", "--index", shop.file, "--data", shop.data, "--precision", 0.7)
    shutil.copy(trained / "enc1.pt", shop.folder / "enc.pt")
    for action in (shop.index, lambda: shop.predict("p0-8")):
        with pytest.raises(UserError, match="other weights"):
            action()
    assert shop.answers("p0-8", "--model", trained / "enc3.pt") == ["p0"] and "is a guess" not in shop.messages
    assert shop.index("--rebuild")["embedded"] == 12 and "calibrated on 12" in shop.messages
    assert shop.answers("p0-8") == ["p0"]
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


def test_a_second_index_needs_only_the_index(shop):
    pattern(99).save(shop.data / "images/p9.png")
    shop.edit(lambda rows: [*rows, dict(rows[0], product_id="new", image="images/p9.png")])
    call("recognize", "index", "--index", shop.file)
    assert shop.answers("p9") == ["new"]
    with pytest.raises(UserError, match="is new, so give it --data"):
        call("recognize", "index", "--index", shop.folder / "other.sqlite")


def test_a_first_index_of_mostly_missing_images_is_refused(shop):
    shop.file = shop.folder / "first.sqlite"
    for row in read_csv(shop.data / "catalog.csv")[2:]:
        (shop.data / row["image"]).unlink()
    with pytest.raises(UserError, match="lose 5 of 6 products"):
        shop.index()
    with pytest.raises(UserError, match="no catalog yet"):
        Recognizer(shop.file)


@pytest.mark.parametrize("content", [None, b"<html>"])
def test_products_lost_to_unreadable_images_count_as_removed(shop, content):
    if content:
        (shop.data / "bad.png").write_bytes(content)
    shop.edit(lambda rows: [*rows[2:], dict(rows[0], product_id="new", image="bad.png")])
    with pytest.raises(UserError, match="lose 2 of 7 products"):
        shop.index()
    assert shop.answers("p0-8") == ["p0"]


def test_a_night_with_no_readable_image_is_a_failure(shop):
    shutil.rmtree(shop.data / "images")
    with pytest.raises(UserError, match="no readable image"):
        shop.index()
    assert Recognizer(shop.file).predict([pattern(0)])[0].matches[0].product_id == "p0"


@pytest.mark.parametrize(
    "blank", [Image.new("RGB", (40, 40), c) for c in ("white", "black", "#f4f4f2")] + [Image.new("RGBA", (9, 9))]
)
def test_a_blank_packshot_is_left_out(shop, blank):
    blank.save(shop.data / "blank.png")
    shop.edit(lambda rows: [*rows, dict(rows[0], product_id="nothing", image="blank.png")])
    assert shop.index() == SAME | {"unreadable": 1} and "the image is blank; left out" in shop.messages
    assert shop.answers(shop.data / "blank.png") != ["nothing"]


def test_a_changed_configuration_is_another_model(models, data, tmp_path):
    model = shutil.copytree(models["dinov2"], tmp_path / "model")
    flags = ["index", "--backbone", model, "--size", 32, "--data", data, "--index", tmp_path / "index"]
    call("recognize", *flags)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 0.5}))
    with pytest.raises(UserError, match="other weights"):
        Recognizer(tmp_path / "index")
    call("recognize", *flags, "--rebuild")
    assert Recognizer(tmp_path / "index").predict([pattern(0)])[0].matches[0].score == pytest.approx(1)


def test_a_model_on_another_drive(shop, monkeypatch):
    def across_drives(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    with monkeypatch.context() as patched:
        patched.setattr("cat2real.recognition.index_model.os.path.relpath", across_drives)
        assert shop.index() == SAME
    assert shop.answers("p0-8") == ["p0"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_file_names_that_are_not_utf8(shop, tmp_path):
    (folder := tmp_path / "folders/catalog/milk").mkdir(parents=True)
    pattern(0).save(photo := folder / os.fsdecode(b"mj\xf6lk.png"))
    shop.data, shop.file = folder.parent.parent, tmp_path / "other.sqlite"
    assert shop.index()["embedded"] == 1 and shop.index() == {"products": 1, "images": 1}
    (row,) = shop.predict(photo, "--report", tmp_path / "r.html")
    assert row["product_id"] == "milk" and row["image"].endswith("mj\\udcf6lk.png")

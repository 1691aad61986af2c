"""recognize.py setup, on tiny models."""

import json
import shutil

import pytest
from kit import call, edit_csv, make_data, pattern, read_csv, shelf_of, write_csv

from cat2real import Recognizer, UserError
from cat2real.commands import setup as command
from cat2real.model.checkpoints import read_record


@pytest.fixture
def store(tmp_path):
    data = make_data(tmp_path / "data", 12, [])
    (data / "queries.csv").unlink()
    return data


@pytest.fixture
def run(store, models, detector, tmp_path, capsys):
    def run(*flags, with_detector=True):
        given = ["--detector", detector] if with_detector else []
        model = ["--backbone", models["siglip"], "--size", 32]
        call("recognize", "setup", "--data", store, "--out", tmp_path / "out", *given, *model, *flags)
        return capsys.readouterr()

    return run


def boxes_of(tmp_path, name, seeds, split="train"):
    shelf, boxes = shelf_of(seeds, 6)
    shelf.save(tmp_path / f"{name}.png")
    rows = [[f"{name}.png", *box, split] for box in boxes]
    return write_csv(tmp_path / f"{name}.csv", [["image", "x1", "y1", "x2", "y2", "split"], *rows])


def test_packshots_alone_give_a_detector_an_index_and_a_summary(run, store, models, tmp_path):
    (store / "images/p3-front.png").write_bytes(b"")
    (store / "images/p3-side.png").unlink()
    shutil.copy(store / "images/p1-front.png", store / "images/p2-front.png")
    printed = run("--detector-backbone", models["dinov2"], "--detector-steps", 2, with_detector=False)
    assert "setup will take roughly" in printed.err and not list((tmp_path / "out").glob("enc*"))
    assert "no usable packshot: 1\n  p3 product 3" in printed.out
    assert printed.out.partition("confused")[2].splitlines()[1] == "  p1 product 1  and  p2 product 2"

    words = printed.out.splitlines()[-1].replace("SHELF.jpg", str(store / "images/p0-front.png")).split()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        call("recognize", *words[2:])
    assert read_csv(tmp_path / "counts.csv")


def test_it_trains_on_new_photos_and_only_indexes_new_products(run, store, tmp_path):
    assert run("--boxes", boxes_of(tmp_path, "monday", list(range(24)))).err.count("settings of stage") == 3
    assert len(read_record(tmp_path / "out/enc3.pt")["unlabelled"]) == 24

    pattern(99).save(store / "new.png")
    edit_csv(store / "catalog.csv", lambda rows: [*rows, rows[0] | {"product_id": "new", "image": "new.png"}])
    printed = run()
    assert "settings of stage" not in printed.err and "embedded: 1\n" in printed.out
    assert Recognizer(tmp_path / "out/catalog.sqlite").predict(pattern(99))[0].matches[0].product_id == "new"

    run("--boxes", boxes_of(tmp_path, "tuesday", list(range(6))))
    assert len(read_record(tmp_path / "out/enc3.pt")["unlabelled"]) == 24 + 6
    assert len(list((tmp_path / "out").glob("model-*.pt"))) == 1


def test_after_a_kill_it_goes_on_and_the_old_index_answers_meanwhile(run, tmp_path, monkeypatch):
    def killed_in_stage2(path, argv, run_script=command.run_script):
        if path.stem == "stage2":
            raise KeyboardInterrupt
        run_script(path, argv)

    run()
    flags = ["--boxes", boxes_of(tmp_path, "monday", list(range(24)))]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(command, "run_script", killed_in_stage2)
        run(*flags)
    assert Recognizer(tmp_path / "out/catalog.sqlite").predict(pattern(2))[0].matches[0].product_id == "p1"
    messages = run(*flags).err.rpartition("setup will take")[2]
    assert "settings of stage 1" not in messages and messages.count("settings of stage") == 2


def test_products_are_found_in_each_photo_once(run, tmp_path):
    (tmp_path / "shelves").mkdir()
    shelf_of(range(9))[0].save(tmp_path / "shelves/a.png")
    run(tmp_path / "shelves")
    (photo,) = json.loads((tmp_path / "out/setup.json").read_text())["photos"].values()
    assert photo["boxes"] is not None and "are up to date" in run(tmp_path / "shelves").err


def test_test_photos_are_not_learnt_from(run, tmp_path):
    printed = run("--boxes", boxes_of(tmp_path, "monday", list(range(24)), "test"))
    assert "leaving out 24 boxes" in printed.err and "settings of stage" not in printed.err


@pytest.mark.parametrize("name", ["enc2.pt", "catalog.sqlite", "detector.pt", "setup.json"])
def test_a_file_that_setup_did_not_make_is_never_replaced(run, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(UserError, match="another --out|another file"):
        run()
    assert (tmp_path / "out" / name).read_text() == "mine"

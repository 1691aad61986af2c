"""The Python interface."""

import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kit import ROOT, pattern, shelf_of, shell
from PIL import Image

from cat2real import Recognizer, UserError


def test_paths_bytes_arrays_and_images_take_the_same_way(shop, tmp_path):
    pattern(4, 30).resize((400, 400)).save(path := tmp_path / "a.jpg")
    pattern(4, 30).save(lossless := tmp_path / "a.png")
    recognizer, content = Recognizer(shop.file), path.read_bytes()
    for sources in (
        [path, str(path), content, Image.open(path), Image.open(io.BytesIO(content))],
        [lossless, pattern(4, 30), np.array(pattern(4, 30))],
    ):
        first, *others = (recognizer.embed([source]) for source in sources)
        assert all(np.array_equal(first, other) for other in others)
    assert recognizer.predict(path) == recognizer.predict([path]) and recognizer.predict([]) == []


def test_a_bad_image_costs_only_its_own_prediction(shop, tmp_path):
    pattern(0, 40).resize((300, 300)).save(file := io.BytesIO(), "JPEG")
    cut = file.getvalue()[:-2000]
    bad = [cut, Image.open(io.BytesIO(cut)), Image.new("RGB", (0, 50)), np.zeros((5, 5)), tmp_path / "gone", b"", None]
    *errors, good = Recognizer(shop.file).predict([*bad, pattern(2)])
    assert [(error.status, error.matches) for error in errors] == [("error", [])] * 7 and good.matches[
        0
    ].product_id == "p1"
    causes = ["damaged", "damaged", "no pixels", "must be uint8", "No such file", "is empty", "not an image"]
    assert all(cause in error.note for cause, error in zip(causes, errors, strict=True))


def test_results_and_errors_can_be_pickled(shop):
    recognizer, (shelf, boxes) = Recognizer(shop.file), shelf_of([0, 2])
    for result in (recognizer.predict([pattern(0), b""]), recognizer.predict_shelf(shelf, boxes=boxes)):
        assert pickle.loads(pickle.dumps(result)) == result
    with pytest.raises(UserError, match="image 1: the file is empty") as error:
        recognizer.embed([pattern(0), b""])
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


def test_many_threads_get_the_answers_that_one_gets(shop):
    recognizer = Recognizer(shop.file)

    def ask(i):
        images = [pattern(i % 12, 20, i), b"bad" * (i % 2), shop.data / f"images/p{i % 6}-8.png"]
        return recognizer.predict(images[i % 3 :], top=1 + i % 3, only=[f"p{i % 6}", "p0"] if i % 4 else None)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(96))) == list(map(ask, range(96)))


def test_a_second_restriction_replaces_the_first(shop):
    recognizer = Recognizer(shop.file)
    for products, expected in ((["p1", "p2"], {"p1", "p2"}), ([" p3 "], {"p3"}), (None, {f"p{p}" for p in range(6)})):
        recognizer.restrict(products)
        assert {match.product_id for match in recognizer.predict([pattern(0)], top=6)[0].matches} == expected


def test_ids_are_matched_as_in_a_file(shop):
    ids = {"p0": "\u00c5-1", "p1": "007", "p2": "12"}
    shop.edit(lambda rows: [row | {"product_id": ids.get(row["product_id"], row["product_id"])} for row in rows])
    shop.index("--allow-removal")
    recognizer = Recognizer(shop.file)
    assert recognizer.scope(["A\u030a-1", 12, "gone"]) == {"\u00c5-1", "12"} and recognizer.scope("12") == {"12"}
    for wrong, cause in (([7], "the id 7 is 007"), ([], "names no product")):
        with pytest.raises(UserError, match=cause):
            recognizer.restrict(wrong)


def test_opening_one_prints_nothing_and_leaves_the_allocator_alone(shop):
    program = (
        "import sys; from cat2real import Recognizer; Recognizer(sys.argv[1]).predict([b'']);"
        "assert not [name for name in sys.modules if name.startswith('cat2real.commands')]"
    )
    result = shell(sys.executable, "-c", program, shop.file, cwd=ROOT)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

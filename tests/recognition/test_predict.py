import json
import shutil
import subprocess
import sys

import pytest
from kit import ROOT, call, pattern, read_csv, shelf_of, write_csv
from PIL import Image
from pycocotools.coco import COCO

from cat2real import UserError
from cat2real.commands import predict
from cat2real.model.embedding import Embedder


def test_one_row_for_each_input_in_order(shop, tmp_path):
    (tmp_path / "in").mkdir()
    for name, seed in (("10.png", 2), ("2.png", 4)):
        pattern(seed).save(tmp_path / "in" / name)
    (tmp_path / "in/3.jpg").write_bytes(b"")
    (tmp_path / "in/.DS_Store").write_bytes(b"x")
    rows = shop.predict(tmp_path / "in", "p404", "p5-8", "--top", 2)
    assert [(r["status"], r["product_id"]) for r in rows] == [
        ("guess", "p2"),
        ("error", ""),
        ("guess", "p1"),
        ("error", ""),
        ("guess", "p5"),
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
    assert (tmp_path / "r.html").read_text().count('class="box guess"') == 2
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
        (front["status"], side["status"]) == ("ambiguous", "guess")
        and "p0" in front["note"]
        and "twin" in front["note"]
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


@pytest.mark.parametrize(
    "inputs", [["no-such-folder"], ["empty"], ["bad.jpg"], ["bad.jpg", "gone.jpg"], ["good.png", "gone"]]
)
def test_a_failed_run_leaves_the_last_output(shop, tmp_path, inputs):
    shop.predict("p0-8")
    before = (shop.folder / "out.csv").read_bytes()
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.jpg").write_text("<html>")
    pattern(0).save(tmp_path / "good.png")
    with pytest.raises(UserError, match="no such file or folder|no images|none of the"):
        shop.predict(*(tmp_path / name for name in inputs))
    assert (shop.folder / "out.csv").read_bytes() == before and not list(shop.folder.glob(".*"))


def test_a_killed_run_goes_on_where_it_was(shop, monkeypatch):
    names, embedded, embed = [f"p{p}-8" for p in range(6)], [], Embedder.embed
    expected = shop.predict(*names)

    def counted(self, sources, *args, **options):
        if len(embedded) == 4 and not shop.messages:
            raise KeyboardInterrupt
        embedded.extend(source.path[-8:-4] for source in sources)
        return embed(self, sources, *args, **options)

    monkeypatch.setattr(predict, "BATCH", 2)
    monkeypatch.setattr(Embedder, "embed", counted)
    shop.messages = ""
    with pytest.raises(KeyboardInterrupt):
        shop.predict(*names)
    shop.messages = "killed once"
    shutil.copy(shop.data / "images/p5-8.png", shop.data / "images/p0-8.png")
    assert shop.predict(*names)[1:] == expected[1:] and embedded[4:] == ["p0-8", "p4-8", "p5-8"]
    assert read_csv(shop.folder / "out.csv")[0]["product_id"] == "p5" and not list(shop.folder.glob(".*"))


@pytest.fixture
def boxes(tmp_path):
    shelf, corners = shelf_of([0, 0, 2, 77])
    shelf.save(tmp_path / "shelf.png")
    rows = [["shelf.png", *box, "=Oslo", f"old {i}"] for i, box in enumerate(corners)]
    return write_csv(tmp_path / "boxes.csv", [["image", "x1", "y1", "x2", "y2", "store", "Product ID"], *rows])


def test_unknown_boxes_are_counted_apart_and_unseen_products_listed(shop, boxes, tmp_path):
    shop.calibrate()
    (tmp_path / "only.txt").write_text("p0\np1\np5\n")
    flags = ["--only", tmp_path / "only.txt", "--counts", tmp_path / "counts.csv", "--pictures", tmp_path / "drawn"]
    shop.predict("--boxes", boxes, *flags)
    assert [list(row.values()) for row in read_csv(tmp_path / "counts.csv")] == [
        ["shelf.png", "p0", "product 0", "2", "2"],
        ["shelf.png", "p1", "product 1", "1", "1"],
        ["shelf.png", "p5", "product 5", "0", "0"],
        ["shelf.png", "", "unknown", "1", "0"],
    ]
    assert Image.open(tmp_path / "drawn/shelf.png.labelled.jpg").size == (1400 + 620, 625)  # enlarged, with its key
    shop.predict("--boxes", boxes, *flags)  # each output may replace its own kind


def test_columns_of_the_input_and_of_the_catalog_pass_through(shop, boxes):
    shop.edit(lambda rows: [row | {"Brand": f"brand of {row['product_id']}"} for row in rows])
    row = shop.predict("--boxes", boxes, "--catalog-columns", "brand,category")[2]
    assert list(row.items())[-4:] == [
        ("brand", "brand of p1"),
        ("category", "y"),
        ("store", "'=Oslo"),
        ("input_Product ID", "old 2"),
    ]
    with pytest.raises(UserError, match="no column size. Columns found"):
        shop.predict("--boxes", boxes, "--catalog-columns", "size")


def test_json_lines_keep_ids_as_they_are_and_pycocotools_reads_coco(shop, boxes, tmp_path):
    shop.edit(
        lambda rows: [row | {"product_id": {"p0": "=007"}.get(row["product_id"], row["product_id"])} for row in rows]
    )
    shop.index()
    for name in ("a.jsonl", "a.json") * 2:
        call("recognize", "predict", "--index", shop.file, "--boxes", boxes, "--out", tmp_path / name)
    first = json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0])
    assert (first["product_id"], first["store"], first["x2"], first["score"]) == ("=007", "=Oslo", 40, 1)
    coco = COCO(tmp_path / "a.json")
    assert coco.loadImgs(1) == [{"id": 1, "file_name": "shelf.png", "width": 224, "height": 100}]
    assert [box["bbox"] for box in coco.loadAnns(coco.getAnnIds(catIds=coco.getCatIds(["=007"])))] == [
        [8, 8, 32, 32],
        [80, 8, 32, 32],
    ]


def test_csv_on_standard_output_has_its_own_line_ends(shop):
    """On Windows, standard output would turn each \\n into \\r\\n once more."""
    program = "import runpy, sys; sys.stdout.reconfigure(newline='\\r\\n');"
    program += "runpy.run_path('recognize.py', run_name='__main__')"
    flags = ["predict", "--index", shop.file, shop.data / "images/p0-8.png"]
    output = subprocess.run([sys.executable, "-c", program, *flags], cwd=ROOT, capture_output=True, check=True).stdout
    assert output.count(b"\r") == output.count(b"\r\n") == 2

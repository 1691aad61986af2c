"""Boxes under other names and units, and in the files of labelling tools."""

import json

import globox
import pytest
from kit import pattern, write_csv
from PIL import Image

from cat2real import UserError
from cat2real.data.annotations import read_boxes
from cat2real.data.loading import load_data
from cat2real.data.tables.reading import Reading

BOXES = {"milk": (100, 50, 300, 250), "007": (20, 30, 60, 90)}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    pattern(0).resize((400, 500)).save(tmp_path / "images/a.jpg")
    return tmp_path


def read(path, reading=None):
    rows = read_boxes(path, None, reading or Reading())
    assert not any(row.picture.problem for row in rows), rows
    return {row.picture.product: row.picture.box for row in rows}


def table(folder, header, *boxes):
    rows = [["images/a.jpg", name, *box.split()] for name, box in zip(BOXES, boxes, strict=False)]
    return write_csv(folder / "boxes.csv", [["filename", "product_id", *header.split(",")], *rows])


@pytest.mark.parametrize(
    "header, cells",
    [
        ("xmin,ymin,xmax,ymax", "100 50 300 250"),
        ("width,height,X_min,X_max,Y_min,Y_max", "400 500 100 300 50 250"),
        ("left,top,right,bottom", "100 50 300 250"),
        ("x0,y0,x1,y1", "100 50 300 250"),
        ("x,y,w,h", "100 50 200 200"),
        ("Left,Top,Width,Height", "100 50 200 200"),
        ("bbox_x,bbox_y,bbox_width,bbox_height,width,height", "100 50 200 200 400 500"),
        ("x_center,y_center,width,height", "200 150 200 200"),
    ],
)
def test_usual_box_columns(folder, header, cells):
    assert read(table(folder, header, cells)) == {"milk": BOXES["milk"]}


@pytest.mark.parametrize("units, cells", [("fractions", "0.25 0.1 0.75 0.5"), ("percent", "25 10 75 50")])
def test_boxes_that_are_not_in_pixels(folder, units, cells):
    path = table(folder, "x1,y1,x2,y2", cells)
    with pytest.raises(UserError, match=f"Pass --box-units {units}"):
        read(path)
    assert read(path, Reading(box_units=units)) == {"milk": BOXES["milk"]}
    assert read(path, Reading(box_units="pixels")) == {"milk": tuple(map(float, cells.split()))}


def test_sizes_under_the_names_of_corners_stop_the_whole_table(folder):
    with pytest.raises(UserError, match="2 of 2 boxes .*width and height"):
        read(table(folder, "x1,y1,x2,y2", "200 350 50 50", "20 300 40 60"))
    with pytest.raises(UserError, match="has no box columns"):
        read(table(folder, "store", "Oslo"))


@pytest.mark.parametrize("kind", ["coco", "yolo", "yaml"])
def test_files_written_by_a_public_library(folder, kind):
    boxes = [
        globox.BoundingBox(label=name, xmin=x1, ymin=y1, xmax=x2, ymax=y2) for name, (x1, y1, x2, y2) in BOXES.items()
    ]
    labels = globox.AnnotationSet([globox.Annotation("a.jpg", (400, 500), boxes)])
    if kind == "coco":
        labels.save_coco(path := folder / "coco.json", auto_ids=True)
    else:
        labels.save_yolo_v5(path := folder / "labels", label_to_id={"milk": 0, "007": 1})
        (folder / ("classes.txt" if kind == "yolo" else "data.yaml")).write_text(
            "milk\n007" if kind == "yolo" else "names: [milk, 007]"
        )
    assert read(path) == BOXES


def voc(folder, *corners):
    sides = "".join(
        f"<{name}>{value}</{name}>" for name, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    (folder / "Annotations").mkdir(exist_ok=True)
    (folder / "Annotations/a.xml").write_text(
        "<annotation><filename>C:\\photos\\a.jpg</filename><size><width>400</width><height>500</height></size>"
        f"<object><name>milk</name><bndbox>{sides}</bndbox></object></annotation>"
    )
    return folder / "Annotations"


def test_pascal_voc_counts_from_one_unless_it_has_a_zero(folder):
    assert read(voc(folder, 101, 51, 300, 250)) == {"milk": BOXES["milk"]}
    assert read(voc(folder, 0, 50, 300, 250).parent) == {"milk": (0, 50, 300, 250)}


@pytest.mark.parametrize(
    "photo", ["/data/upload/3/1a2b3c4d-a.jpg", "/data/local-files/?d=images%2Fa.jpg", "images/a.jpg"]
)
def test_label_studio_in_percent_and_rotated(folder, photo):
    values = [
        dict(x=25, y=10, width=50, height=40, rotation=0, rectanglelabels=["milk"]),
        dict(x=15, y=6, width=15, height=8, rotation=90, rectanglelabels=["007"]),  # 60 x 40, turned about (60, 30)
    ]
    results = [dict(type="rectanglelabels", original_width=400, original_height=500, value=value) for value in values]
    task = {"data": {"image": photo}, "annotations": [{"result": results}, {"result": [], "was_cancelled": True}]}
    (folder / "tasks.json").write_text(json.dumps([task]))
    assert read(folder / "tasks.json") == BOXES


@pytest.mark.parametrize("orientation, stored", [(5, 5), (6, 2), (7, 6), (8, 4)])
def test_boxes_drawn_on_the_unrotated_photo_are_turned_upright(folder, orientation, stored):
    mask, exif = Image.new("L", (400, 500)), Image.Exif()
    mask.paste(255, BOXES["milk"])
    exif[274] = orientation
    mask.transpose(stored).save(folder / "images/a.jpg", exif=exif)
    for image in (mask, mask.transpose(stored)):
        x1, y1, x2, y2 = image.getbbox()
        content = dict(
            images=[dict(id=7, file_name="a.jpg", width=image.width, height=image.height)],
            categories=[dict(id=0, name="milk")],
            annotations=[dict(image_id=7, category_id=0, bbox=[x1, y1, x2 - x1, y2 - y1])],
        )
        (folder / "coco.json").write_text(json.dumps(content))
        assert read(folder / "coco.json") == {"milk": BOXES["milk"]}


@pytest.mark.parametrize("text", ["{", "[1]", '{"images": [{}]}', '{"shapes": []}'])
def test_other_json_is_refused(folder, text):
    (folder / "a.json").write_text(text)
    with pytest.raises(UserError, match="is not COCO, YOLO"):
        read(folder / "a.json")


def test_labelled_crops_can_be_a_yolo_folder(data):
    (data / "queries.csv").unlink()
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (data / "queries" / kind / split).mkdir(parents=True)
        pattern(len(split)).save(data / f"queries/images/{split}/a.png")
        (data / f"queries/labels/{split}/a.txt").write_text("1 0.5 0.25 1 0.5\n")
    (data / "queries/data.yaml").write_text("names:\n  0: p0\n  1: p3\n")
    crops = load_data(data).crops
    assert [(c.product, c.box, f"/{s}/" in c.path) for s in ("train", "val") for c in crops[s]] == [
        ("p3", (0, 0, 32, 16), True)
    ] * 2


def test_a_label_studio_polygon_gives_the_box_around_it(tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
    polygon = {"value": {"points": [[10, 20], [50, 10], [30, 80]], "polygonlabels": ["milk"]}}
    (tmp_path / "tasks.json").write_text(
        json.dumps([{"data": {"image": "a.png"}, "annotations": [{"result": [polygon]}]}])
    )
    ((picture, *_),) = read_boxes(tmp_path / "tasks.json")
    assert picture.product == "milk" and picture.box == pytest.approx((20, 10, 100, 80))


def test_a_table_with_no_header(tmp_path):
    Image.new("RGB", (400, 300)).save(tmp_path / "a.jpg")
    (tmp_path / "boxes.csv").write_text("a.jpg,10,20,110,220,object,400,300\na.jpg,120,20,200,220,object,400,300\n")
    assert [row.picture.box for row in read_boxes(tmp_path / "boxes.csv")] == [(10, 20, 110, 220), (120, 20, 200, 220)]
    (tmp_path / "boxes.csv").write_text("a.jpg,10,20,110,220\n")
    with pytest.raises(UserError, match="has no header: add a first line"):
        read_boxes(tmp_path / "boxes.csv")


@pytest.mark.parametrize("source", ["coco.json", "labels", "voc", "studio.json"])
def test_a_photo_with_no_products_is_part_of_the_truth(tmp_path, source):
    box = dict(x=25, y=25, width=25, height=25)
    files = {
        "labels/a.txt": "0 0.375 0.375 0.25 0.25",
        "voc/a.xml": "<annotation><filename>a.jpg</filename><object><bndbox><xmin>51</xmin><ymin>51</ymin>"
        "<xmax>100</xmax><ymax>100</ymax></bndbox></object></annotation>",
        "voc/b.xml": "<annotation><filename>b.jpg</filename></annotation>",
        "coco.json": json.dumps(
            dict(
                images=[dict(id=1, file_name="a.jpg"), dict(id=2, file_name="b.jpg")],
                annotations=[dict(image_id=1, bbox=[50] * 4)],
            )
        ),
        "studio.json": json.dumps(
            [
                dict(data={"image": name}, annotations=done)
                for name, done in (
                    ("a.jpg", [{"result": [{"value": box}]}]),
                    ("b.jpg", [{"result": []}]),
                    ("c.jpg", []),
                )
            ]
        ),
    }
    for name, text in (files | {"images/a.jpg": "", "images/b.jpg": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text) if text else Image.new("RGB", (200, 200)).save(tmp_path / name)
    found = {row.picture.path[-5:]: row.picture.box for row in read_boxes(tmp_path / source, with_empty=True)}
    assert found == {"a.jpg": (50, 50, 100, 100), "b.jpg": None} and len(read_boxes(tmp_path / source)) == 1

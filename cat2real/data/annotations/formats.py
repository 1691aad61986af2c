"""COCO, Label Studio, Pascal VOC and YOLO, each read as its own specification has it."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import yaml

from cat2real.data.annotations.boxes import to_corners
from cat2real.data.images.folders import image_files
from cat2real.data.pictures import Box
from cat2real.data.tables.reading import read_text
from cat2real.errors import UserError
from cat2real.feedback import note

SPLIT_FOLDERS = ("train", "val", "valid", "test")


class Mark(NamedTuple):
    photo: str
    box: Box | None = None  # None says only that the photo has been gone through
    label: str = ""
    frame: tuple[float, float] | None = None  # the size that the tool took the photo to have
    in_fractions: bool = False
    split: str = ""


def frame_of(width: Any, height: Any) -> tuple[float, float] | None:
    return (float(width), float(height)) if float(width or 0) > 0 and float(height or 0) > 0 else None


def coco_marks(content: dict[str, Any]) -> Iterator[Mark]:
    """Left, top, width and height in pixels, from 0. A crowd is not one product."""
    images = {image["id"]: image for image in content["images"]}
    labels = {category["id"]: str(category["name"]) for category in content.get("categories", [])}
    yield from (Mark(image["file_name"]) for image in images.values())
    if crowds := sum(bool(item.get("iscrowd")) for item in content["annotations"]):
        note(f"leaving out {crowds} boxes that are marked as crowds")
    for item in content["annotations"]:
        if not item.get("iscrowd"):
            image, box = images[item["image_id"]], to_corners(map(float, item["bbox"]), "corner and size")
            frame = frame_of(image.get("width"), image.get("height"))
            yield Mark(image["file_name"], box, labels.get(item.get("category_id"), ""), frame)


def label_studio_marks(content: Any) -> Iterator[Mark]:
    """Percentages, and a clockwise rotation about the top left corner. A task's last annotation counts."""
    for task in content if isinstance(content, list) else [content]:
        data = task.get("data", task)
        photo = data.get("image") or [value for value in data.values() if isinstance(value, str)][0]
        if "data" in task:
            done = [a for a in task.get("annotations", []) if not a.get("was_cancelled")]
            results = done[-1]["result"] if done else []
            regions: dict[object, dict[str, Any]] = {}
            for i, result in enumerate(results):  # a rectangle and its label can be two results of one id
                regions.setdefault(result.get("id", i), {}).update(result | result.get("value", {}))
            shapes, is_done = list(regions.values()), bool(done)
        else:  # the JSON-MIN export
            shapes = [shape for value in task.values() if isinstance(value, list) for shape in value]
            is_done = "annotation_id" in task
        yield from [Mark(photo)] * is_done
        for shape in shapes:
            if isinstance(shape, dict) and shape.keys() & {"radiusX", "rle", "keypointlabels"}:
                note(f"{photo}: leaving out an ellipse, a mask or a keypoint; only rectangles and polygons are read")
            if not (isinstance(shape, dict) and ("points" in shape or shape.keys() >= {"x", "y", "width", "height"})):
                continue
            frame = frame_of(shape.get("original_width"), shape.get("original_height"))
            label = (shape.get("rectanglelabels") or shape.get("polygonlabels") or shape.get("labels") or [""])[0]
            box = around_polygon(shape["points"]) if "points" in shape else around_rectangle(shape, frame or (1, 1))
            yield Mark(photo, box, str(label), frame, in_fractions=True)


def around_polygon(points: Sequence[Sequence[float]]) -> Box:
    xs, ys = zip(*points, strict=True)
    return min(xs) / 100, min(ys) / 100, max(xs) / 100, max(ys) / 100


def around_rectangle(shape: dict[str, Any], frame: tuple[float, float]) -> Box:
    angle = math.radians(shape.get("rotation") or 0)
    width, height = shape["width"] * frame[0], shape["height"] * frame[1]
    corners = [(0, 0), (width, 0), (0, height), (width, height)]
    xs = [shape["x"] + (x * math.cos(angle) - y * math.sin(angle)) / frame[0] for x, y in corners]
    ys = [shape["y"] + (x * math.sin(angle) + y * math.cos(angle)) / frame[1] for x, y in corners]
    return around_polygon(list(zip(xs, ys, strict=True)))


def voc_marks(files: Sequence[Path]) -> list[Mark]:
    """The first pixel is 1, and both corners are inside the box. Some tools count from 0: a 0 gives them away."""
    marks = []
    for file in files:
        page = ElementTree.parse(file).getroot()
        if page.tag != "annotation":
            raise ValueError(f"{file.name} has no <annotation>")
        photo = (page.findtext("filename") or file.stem).strip()
        frame = frame_of(page.findtext("size/width"), page.findtext("size/height"))
        marks.append(Mark(photo))
        for item in page.findall("object"):
            corners = (float(item.findtext(f"bndbox/{name}", "")) for name in ("xmin", "ymin", "xmax", "ymax"))
            marks.append(Mark(photo, to_corners(corners, "corners"), item.findtext("name", ""), frame))
    if any(min(mark.box) < 1 for mark in marks if mark.box):
        note("these Pascal VOC boxes reach pixel 0, so they are read as counting from 0 and not from 1")
        return marks
    return [m._replace(box=(m.box[0] - 1, m.box[1] - 1, *m.box[2:])) if m.box else m for m in marks]


def yolo_marks(path: Path, code_page: str | None) -> Iterator[Mark]:
    """For each photo a text file of `class cx cy w h` in fractions; or of a class and a polygon's corners."""
    folder = path if path.is_dir() else path.parent
    base = folder.parent if folder.name == "labels" else folder
    names, names_file = class_names(path, base, code_page)
    photos = {photo.with_suffix(""): photo for photo in image_files(base)}
    files = [file for file in sorted(folder.rglob("[!.]*.txt")) if file != names_file and is_label_file(file)]
    if not files:
        raise UserError(f"{path} holds neither YOLO's .txt files nor Pascal VOC's .xml files")
    # A photo with no file of labels shows no product, if it lies beside photos that have one.
    folders = {base.joinpath(*in_images(file.relative_to(base).parts[:-1])) for file in files} | {
        f.parent for f in files
    }
    for image in (image for image in photos.values() if image.parent in folders):
        yield Mark(str(image.absolute()), split=split_of(image.relative_to(base).parts))
    for file in files:
        parts = file.relative_to(base).with_suffix("").parts
        photo, split = photos.get(base.joinpath(*in_images(parts))) or photos.get(file.with_suffix("")), split_of(parts)
        for line, cells in enumerate(map(str.split, read_text(file).splitlines()), 1):
            if cells:
                numbers, number = [float(cell) for cell in cells[1:]], int(float(cells[0]))
                if len(numbers) < 4 or max(numbers) > 1.5 or (names and number not in names):
                    raise UserError(f"{file}, line {line}: write a listed class and four fractions of the photo")
                xs, ys = numbers[::2], numbers[1::2]
                is_polygon = len(numbers) > 5
                box = (min(xs), min(ys), max(xs), max(ys)) if is_polygon else to_corners(numbers[:4], "centre and size")
                yield Mark(str(photo.absolute()) if photo else file.stem, box, names.get(number, ""), None, True, split)


def in_images(parts: Sequence[str]) -> list[str]:
    return ["images" if part == "labels" else part for part in parts]


def split_of(parts: Sequence[str]) -> str:
    return next((part for part in parts[:-1] if part.casefold() in SPLIT_FOLDERS), "")


def is_label_file(file: Path) -> bool:
    """Not a list of classes or of a split's photos, nor a read-me."""
    return file.stem.casefold().partition(".")[0] not in ("classes", "labels", "readme", *SPLIT_FOLDERS)


def class_names(path: Path, base: Path, code_page: str | None) -> tuple[dict[int, str], Path | None]:
    """From a data.yaml or a list with one on each line. They are read as text: YAML would take 007 for a number."""
    patterns = ("*.yaml", "*.yml", "classes.txt", "*.names", "labels.txt", "labels/classes.txt")
    file = path if path.is_file() else next((f for pattern in patterns for f in sorted(base.glob(pattern))), None)
    if not file:
        return {}, None
    text = read_text(file, code_page)
    try:
        names = yaml.load(text, yaml.BaseLoader)["names"] if file.suffix in (".yaml", ".yml") else text.splitlines()
    except yaml.YAMLError as error:
        raise ValueError(error) from None
    return {int(k): str(name) for k, name in (names.items() if isinstance(names, dict) else enumerate(names))}, file

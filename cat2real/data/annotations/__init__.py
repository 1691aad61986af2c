"""Boxes from any source: a table, or the files of labelling tools. All end in pixels of the upright photo."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree.ElementTree import ParseError

from cat2real.data.annotations.boxes import Named, read_box_table, scaled
from cat2real.data.annotations.formats import Mark, coco_marks, label_studio_marks, voc_marks, yolo_marks
from cat2real.data.images.decoding import Header, read_header
from cat2real.data.images.folders import image_files, locate
from cat2real.data.pictures import BadImage, Box, Picture
from cat2real.data.tables.reading import PLAINLY, Reading, check_size
from cat2real.errors import UserError


def read_boxes(
    path: Path, root: Path | None = None, reading: Reading = PLAINLY, labelled: bool = False, with_empty: bool = False
) -> list[Named]:
    """Photos are looked for in `root`, or else beside the file. Labelled crops may also be whole photos.

    `with_empty` adds a row with no box for each photo in which a labelling tool has no product.
    """
    if not path.exists():
        raise UserError(f"{path}: there is no such file or folder")
    if path.is_file() and path.suffix.casefold() not in (".json", ".xml", ".yaml", ".yml"):
        required = ["image", "product_id"] if labelled else ["image"]
        return read_box_table(path, root or path.parent, required, reading, need_boxes=not labelled)
    try:
        marks = list(read_marks(path, reading.encoding))
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, ParseError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged, or is not COCO, YOLO, Pascal VOC or Label Studio ({error!r:.200})"
        ) from None
    boxed = {mark.photo for mark in marks if mark.box}
    marks = [mark for mark in marks if mark.box or (with_empty and mark.photo not in boxed)]
    return list(place_marks(marks, Path(os.path.abspath(root or (path if path.is_dir() else path.parent))), path))


def read_marks(path: Path, code_page: str | None) -> Iterable[Mark]:
    if path.suffix.casefold() == ".json" and path.is_file():
        check_size(path)
        content: Any = json.loads(path.read_bytes())
        return coco_marks(content) if isinstance(content, dict) and "images" in content else label_studio_marks(content)
    if files := [path] if path.suffix.casefold() == ".xml" else sorted(path.rglob("[!.]*.xml")):
        return voc_marks(files)
    return yolo_marks(path, code_page)


def place_marks(marks: Sequence[Mark], root: Path, source: Path) -> Iterator[Named]:
    finder, header_of = PhotoFinder(root, source), cache(read_header)
    for i, mark in enumerate(marks):
        product = unicodedata.normalize("NFC", mark.label.strip())
        picture = Picture(mark.photo, None, product, i, i + 1, str(source))
        try:
            picture = picture._replace(path=finder.find(mark.photo))
            picture = picture._replace(box=mark.box and upright_box(mark, mark.box, header_of(picture.path)))
        except BadImage as error:
            picture = picture._replace(problem=str(error))
        name = picture.path.removeprefix(f"{root}{os.sep}")
        yield Named(picture, name, {"product_id": product} | ({"split": mark.split} if mark.split else {}), {})


def upright_box(mark: Mark, box: Box, header: Header) -> Box:
    """A tool that ignores rotation tags gives itself away by the size that it states."""
    width, height = mark.frame or header.size
    x1, y1, x2, y2 = box if mark.in_fractions else (v / s for v, s in zip(box, (width, height) * 2, strict=True))
    shape = width / height / (header.size[0] / header.size[1])
    if abs(shape - 1) > 0.02:
        if header.orientation < 5 or abs(width / height / (header.size[1] / header.size[0]) - 1) > 0.02:
            actual = "x".join(map(str, header.size))
            raise BadImage(f"the boxes were drawn on {width:g}x{height:g} pixels, and the photo is {actual}")
        x1, y1, x2, y2 = y1, x1, y2, x2
        if header.orientation in (6, 7):
            x1, x2 = 1 - x2, 1 - x1
        if header.orientation in (7, 8):
            y1, y2 = 1 - y2, 1 - y1
    return scaled((x1, y1, x2, y2), *header.size)


class PhotoFinder:
    """Tools store a photo's path as it was on their machine, so its name may have to do."""

    def __init__(self, root: Path, source: Path) -> None:
        self.root, self.source = root, source
        usual = (root / "images", root.parent / "images", root.parent / "JPEGImages")
        self.image_folders = [folder for folder in usual if folder.is_dir()]
        self.found: dict[str, str] = {}
        self.by_name: dict[str, list[Path]] = {}

    def find(self, name: str) -> str:
        if name not in self.found:
            self.found[name] = self.search(name)
        return self.found[name]

    def search(self, name: str) -> str:
        if name.startswith("/data/") or "://" in name:  # Label Studio's addresses
            address = urlsplit(name)
            name = parse_qs(address.query).get("d", [unquote(address.path)])[0]
        for folder in (self.root, self.root.parent, *self.image_folders):
            if Path(path := locate(folder, name)).is_file():
                return path
        if not self.by_name:
            for file in sorted({file for folder in (self.root, *self.image_folders) for file in image_files(folder)}):
                for key in {file.name, file.stem}:
                    self.by_name.setdefault(unicodedata.normalize("NFC", key), []).append(file)
        last = unicodedata.normalize("NFC", re.split(r"[\\/]", name)[-1])
        fits = self.by_name.get(last) or self.by_name.get(re.sub(r"^[0-9a-f]{8}-", "", last), [])  # an upload's prefix
        if len(fits) > 1:
            raise UserError(
                f"{self.source}: {name} could be {fits[0]} or {fits[1]}. Keep one of them below {self.root}"
            )
        if not fits:
            raise BadImage(f"there is no such photo below {self.root}")
        return str(fits[0])

"""A data folder, as two tables or as folders, read into a catalog and crops."""

import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cli import UserError
from images import Box, Picture
from sheets import BOX, Row, read_table, refuse_altered_ids

SPLITS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
}
YES, NO = ("1", "1.0", "true", "yes", "y", "x"), ("", "0", "0.0", "false", "no", "n")
LITTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")
NOT_IMAGES = (".txt", ".csv", ".json", ".xml", ".md", ".html", ".xlsx")


class Catalog:
    """Products numbered from 0. Their images lie side by side, the primary one first."""

    def __init__(self, pictures: Iterable[Picture], names: dict[str, str], categories: dict[str, str]) -> None:
        groups = defaultdict(list)
        for picture in pictures:
            groups[picture.product].append(picture)
        self.ids = list(groups)
        self.number = {product: i for i, product in enumerate(self.ids)}
        self.names, self.categories = names, categories  # by id; may lack some
        self.images = [picture for group in groups.values() for picture in group]
        self.counts = np.array([len(group) for group in groups.values()], dtype=np.int64)
        self.primary = self.counts.cumsum() - self.counts  # product -> image
        self.owner = np.repeat(np.arange(len(self.ids)), self.counts)  # image -> product
        first: dict[int, int] = {}
        self.shared: dict[int, set[int]] = {}  # digest -> the products, if several have that file
        for picture, product in zip(self.images, self.owner.tolist(), strict=True):
            if picture.digest and first.setdefault(picture.digest, product) != product:
                self.shared.setdefault(picture.digest, {first[picture.digest]}).add(product)

    def views(self, product: int) -> range:
        return range(self.primary[product], self.primary[product] + self.counts[product])

    def shows(self, image: int, product: int) -> bool:
        """Whether the image is one of the product's, even if listed here under another."""
        return self.owner[image] == product or product in self.shared.get(self.images[image].digest, ())

    def labels(self, pictures: Sequence[Picture]) -> np.ndarray:
        """Product numbers; -1 for a product that is not here."""
        return np.array([self.number.get(picture.product, -1) for picture in pictures], dtype=np.int64)

    def keep(self, wanted: Callable[[Picture], bool]) -> "Catalog":
        return Catalog(filter(wanted, self.images), self.names, self.categories)


class Crops(NamedTuple):
    pictures: list[Picture]
    splits: list[str]  # "" throughout if the table has no split column
    groups: list[str]


def read_catalog(root: Path, columns: Sequence[str] | None = None) -> Catalog:
    path = root / "catalog.csv"
    if not path.exists():
        if not (root / "catalog").is_dir():
            raise UserError(f"{root} has neither catalog.csv nor a catalog/ folder: check --data")
        return Catalog(read_folders(root / "catalog"), {}, {})
    pictures, marked = [], set()
    details: dict[str, dict[str, str]] = {"name": {}, "category": {}}
    for i, (line, row) in enumerate(read_table(path, ["product_id", "image"], columns)):
        product, primary = row["product_id"], row.get("primary", "").casefold()
        if not product:
            raise UserError(f"{path}, row {line}: product_id is empty")
        if primary not in YES + NO:
            raise UserError(f"{path}, row {line}: primary is {row['primary']!r}; write yes or no")
        if primary in YES:
            marked.add(i)
        for column, values in details.items():
            if row.get(column):
                values.setdefault(product, row[column])
        pictures.append(picture_at(root, row, i, line))
    order = {product: i for i, product in enumerate(dict.fromkeys(p.product for p in pictures))}
    pictures.sort(key=lambda picture: (order[picture.product], picture.row not in marked))
    return Catalog(pictures, details["name"], details["category"])


def read_crops(root: Path, known: Sequence[str], columns: Sequence[str] | None = None) -> Crops:
    crops, path = Crops([], [], []), root / "queries.csv"
    if path.exists():
        for picture, row in read_boxes(path, root, ["image", "product_id"], columns):
            if "split" in row and row["split"].casefold() not in SPLITS:
                raise UserError(f"{path}, row {picture.line}: split is {row['split']!r}; write train, val or test")
            crops.pictures.append(picture)
            crops.splits.append(SPLITS.get(row.get("split", "").casefold(), ""))
            crops.groups.append(" ".join(row.get("group", "").casefold().split()))
        refuse_altered_ids(((p.line, p.product) for p in crops.pictures), known, path)
    else:
        for folder in listing(root):
            if folder.is_dir() and folder.name.casefold() in SPLITS:
                for picture in read_folders(folder):
                    crops.pictures.append(picture._replace(row=len(crops.pictures)))
                    crops.splits.append(SPLITS[folder.name.casefold()])
                    crops.groups.append("")
    return crops


def read_boxes(
    path: Path, root: Path, required: Sequence[str], columns: Sequence[str] | None
) -> Iterator[tuple[Picture, Row]]:
    """Rows that name a photo, and perhaps a box in it."""
    for i, (line, row) in enumerate(read_table(path, required, columns)):
        if 0 < len(missing := [name for name in BOX if name not in row]) < 4:
            raise UserError(f"{path} has no column {', '.join(missing)}: a box needs x1, y1, x2 and y2")
        picture = picture_at(root, row, i, line)
        try:
            yield picture._replace(box=parse_box([row.get(name, "") for name in BOX])), row
        except ValueError as error:
            yield picture._replace(problem=f"the box is not four numbers ({error})"), row


def parse_box(cells: list[str]) -> Box | None:
    if not any(cells):
        return None
    with_comma = [cell for cell in cells if "," in cell]
    if with_comma and all(re.fullmatch(r"[1-9]\d?,\d{3}", cell) for cell in with_comma):
        raise ValueError(f"the comma in {with_comma[0]} may mark thousands or decimals")
    x1, y1, x2, y2 = (float(cell.replace(",", ".")) for cell in cells)
    if not math.isfinite(x1 + y1 + x2 + y2):
        raise ValueError(" ".join(cells))
    return x1, y1, x2, y2


def picture_at(root: Path, row: Row, i: int, line: int) -> Picture:
    name, problem = row["image"].replace("\\", "/"), ""
    if re.match(r"\w+://", name):
        problem = "this is a URL: download the images first, and list their paths"
    elif not name:
        problem = "no image is named"
    path = name if problem else os.path.join(root, name)
    return Picture(path, None, row.get("product_id", ""), i, line, problem=problem)


def read_folders(root: Path) -> list[Picture]:
    """root/<product_id>/<images>"""
    pictures: list[Picture] = []
    for folder in listing(root):
        if not folder.is_dir():
            raise UserError(f"{folder} belongs to no product: move it into {root}/<product_id>/")
        product = unicodedata.normalize("NFC", folder.name)
        for path in image_files(folder):
            pictures.append(Picture(str(path), None, product, len(pictures)))
    return pictures


def image_files(path: Path) -> Iterator[Path]:
    """A file itself, or all that is below a folder. The content tells the format, not the name."""
    if path.is_dir():
        for child in listing(path):
            yield from image_files(child)
    else:
        yield path


def listing(folder: Path) -> list[Path]:
    """In natural order (2.jpg before 10.jpg), without hidden files, system litter and notes."""

    def natural(path: Path) -> tuple[list[int | str], str]:
        parts = re.split(r"(\d+)", (path.name if path.is_dir() else path.stem).casefold())
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.name

    def wanted(path: Path) -> bool:
        name = path.name.casefold()
        return not (name.startswith(".") or name in LITTER or (name.endswith(NOT_IMAGES) and path.is_file()))

    return sorted(filter(wanted, folder.iterdir()), key=natural)

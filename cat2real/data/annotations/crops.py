"""Labelled crops: from a table, a labelling tool's files or folders, and from the review page."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cat2real.data.annotations import read_boxes
from cat2real.data.annotations.boxes import Named
from cat2real.data.catalogs import TABLES, data_folder
from cat2real.data.images.folders import find_file, listing, read_product_folders
from cat2real.data.pictures import Picture
from cat2real.data.tables.ids import catalog_spellings
from cat2real.data.tables.reading import PLAINLY, Reading
from cat2real.errors import UserError
from cat2real.feedback import note

SPLITS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
}


class Crop(NamedTuple):
    picture: Picture
    split: str = ""  # "" throughout if the user has given none
    group: str = ""


def read_crops(data: Path, known: Sequence[str], reading: Reading = PLAINLY) -> list[Crop]:
    root = data_folder(data)
    if not (source := find_crop_table(root) or find_annotation_folder(root)):
        return read_split_folders(root)
    crops = []
    for picture, _, values, _ in labelled_boxes(source, root, reading, known):
        if "split" in values and values["split"].casefold() not in SPLITS:
            raise UserError(f"{source}, row {picture.line}: split is {values['split']!r}; write train, val or test")
        group = " ".join(values.get("group", "").casefold().split())
        crops.append(Crop(picture, SPLITS.get(values.get("split", "").casefold(), ""), group))
    return crops


def labelled_boxes(source: Path, root: Path | None, reading: Reading, known: Sequence[str]) -> list[Named]:
    """With their ids as the catalog spells them."""
    rows = read_boxes(source, root, reading, labelled=True)
    spelt = catalog_spellings(((row.picture.line, row.picture.product) for row in rows), known, source)
    return [
        row._replace(picture=row.picture._replace(product=product))
        if (product := spelt.get(row.picture.product))
        else row
        for row in rows
    ]


def for_training(rows: list[Named], path: Path) -> list[Picture]:
    training = [row.picture for row in rows if SPLITS.get(row.values.get("split", "").casefold(), "train") == "train"]
    if len(training) < len(rows):
        note(f"{path}: leaving out {len(rows) - len(training)} boxes of the val and test splits")
    return training


def find_crop_table(root: Path) -> Path | None:
    return find_file(root, "queries", (*TABLES, ".json"))


def find_annotation_folder(root: Path) -> Path | None:
    folder = find_file(root, "queries", ("",))
    return folder if folder and (any(folder.rglob("*.xml")) or any(folder.rglob("*.txt"))) else None


def read_split_folders(root: Path) -> list[Crop]:
    """train/<product_id>/, val/... and test/..."""
    folders = [folder for folder in listing(root) if folder.is_dir() and folder.name.casefold() in SPLITS]
    if not folders:
        refuse_unread_labels(root)
    found = [(p, SPLITS[folder.name.casefold()]) for folder in folders for p in read_product_folders(folder)]
    for picture, _ in found:
        if picture.problem:
            note(f"{picture.path}: {picture.problem}")
    usable = [(picture, split) for picture, split in found if not picture.problem]
    return [Crop(picture._replace(row=i), split) for i, (picture, split) in enumerate(usable)]


def refuse_unread_labels(root: Path) -> None:
    """Labels under a name that is nearly ours must not pass for no labels."""
    for path in sorted(root.iterdir()):
        if re.match(r"quer(y|ies|ys)\b|queries_", path.name, re.I) and not path.name.endswith((".jpg", ".png", ".py")):
            raise UserError(f"{path} would not be read: call the table of labelled crops queries.csv, or move it away")


def draw_splits(crops: list[Crop]) -> list[str]:
    """With no split column: about 70/15/15, the same for every command and any order of rows."""
    if all(crop.split for crop in crops):
        return [crop.split for crop in crops]
    parent: dict[str, str] = {}  # union-find over photos and groups

    def find(key: str) -> str:
        while parent.setdefault(key, key) != key:
            parent[key] = parent[parent[key]]
            key = parent[key]
        return key

    photos = [f"photo {crop.picture.digest or crop.picture.row}" for crop in crops]
    for photo, crop in zip(photos, crops, strict=True):
        if crop.group:
            low, high = sorted((find(photo), find(f"group {crop.group}")))
            parent[high] = low
    units = defaultdict(list)
    for i, photo in enumerate(photos):
        units[find(photo)].append(i)
    splits, sizes = ["train"] * len(photos), {"test": 0, "val": 0}
    largest = max(units, key=lambda key: (len(units[key]), key))
    for key in sorted(units.keys() - {largest}, key=lambda key: hashlib.sha256(key.encode()).digest()):
        if split := next((name for name, size in sizes.items() if size < 0.15 * len(photos)), None):
            sizes[split] += len(units[key])
            for i in units[key]:
                splits[i] = split
    note(
        f"the labelled crops have no split column: a seeded split that keeps each photo and group together gives "
        f"{splits.count('train')} train, {sizes['val']} val and {sizes['test']} test crops"
    )
    return splits

"""What is settled before any long work: which images are usable, the splits, and leakage."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from cli import UserError, note, progress
from images import BadImage, Picture, cut, decode, file_digest, shelf_photo
from inputs import Catalog, Crops, read_catalog, read_crops
from streams import batches, in_threads


class Data(NamedTuple):
    catalog: Catalog  # usable images only
    lost: list[Picture]  # the catalog's other images
    crops: dict[str, list[Picture]]  # by split; the unusable ones carry a `problem`


def load_data(
    root: Path,
    columns: Sequence[str] | None = None,
    splits: Sequence[str] = ("train", "val", "test"),
    need_catalog: bool = True,
) -> Data:
    """Read a data folder and list every problem in the catalog and in `splits`."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder: give the data folder with --data")
    has_catalog = need_catalog or (root / "catalog.csv").exists() or (root / "catalog").is_dir()
    listed = read_catalog(root, columns) if has_catalog else Catalog([], {}, {})
    crops = read_crops(root, listed.ids, columns)
    images = inspect(listed.images, set(listed.images))
    lost = [picture for picture in images if picture.problem]
    list_problems(lost, root / "catalog.csv")
    catalog = Catalog((p for p in images if not p.problem), listed.names, listed.categories)
    if has_catalog and not catalog.ids:
        raise UserError(f"the catalog in {root} has no usable image")
    wanted = {p for p, split in zip(crops.pictures, crops.splits, strict=True) if split in (*splits, "")}
    crops = crops._replace(pictures=inspect(crops.pictures, wanted))
    by_split: dict[str, list[Picture]] = {"train": [], "val": [], "test": []}
    for picture, split in zip(crops.pictures, draw_splits(crops), strict=True):
        if has_catalog and not picture.problem and picture.product not in catalog.number:
            picture = picture._replace(problem=f"the product {picture.product!r} is not in the catalog")
        by_split[split].append(picture)
    list_problems((p for split in splits for p in by_split[split] if p.problem), root / "queries.csv")
    if catalog.shared:
        groups = [" = ".join(catalog.ids[p] for p in sorted(owners)) for owners in catalog.shared.values()]
        note(f"{len(groups)} images are shared between products: {'; '.join(groups[:10])}")
    return Data(catalog, lost, by_split)


def load_crops(root: Path, known: Sequence[str], columns: Sequence[str] | None, split: str) -> list[Picture]:
    """One split's crops, not yet inspected, for a command that has its catalog from elsewhere."""
    crops = read_crops(root, known, columns)
    if not all(crops.splits):
        crops = crops._replace(pictures=inspect(crops.pictures, set()))
    return [picture for picture, name in zip(crops.pictures, draw_splits(crops), strict=True) if name == split]


def inspect(pictures: list[Picture], decoded: set[Picture]) -> list[Picture]:
    """Fill in each picture's digest or problem. Each file is read once, however many boxes it has."""

    def inspect_file(rows: list[int]) -> list[tuple[int, Picture]]:
        results, digest = [], 0
        for i in rows:
            picture = pictures[i]
            try:
                if not picture.problem:
                    digest = digest or file_digest(picture.path)
                    if picture in decoded and picture.box:
                        cut(shelf_photo(picture.path), picture.box)
                    elif picture in decoded:
                        decode(picture.path, 32)
                results.append((i, picture._replace(digest=digest)))
            except BadImage as error:
                results.append((i, picture._replace(digest=digest, problem=str(error))))
        return results

    order = sorted(range(len(pictures)), key=lambda i: pictures[i].path)
    files = [list(rows) for _, rows in groupby(order, lambda i: pictures[i].path)]
    inspected = list(pictures)
    chunks = batches(progress(files, "checking", unit="file"), 16)
    for results in in_threads(lambda chunk: [result for rows in chunk for result in inspect_file(rows)], chunks, 4):
        for i, picture in results:
            inspected[i] = picture
    return inspected


def list_problems(pictures: Iterable[Picture], table: Path) -> None:
    for picture in pictures:
        where = f"{table}, row {picture.line}: " if picture.line else ""
        note(f"{where}{picture.path}: {picture.problem}")


def draw_splits(crops: Crops) -> list[str]:
    """With no split column: about 70/15/15, the same for every command and any order of rows."""
    if all(crops.splits):
        return crops.splits
    parent: dict[str, str] = {}  # union-find over photos and groups

    def find(key: str) -> str:
        while parent.setdefault(key, key) != key:
            parent[key] = parent[parent[key]]
            key = parent[key]
        return key

    photos = [f"photo {picture.digest or picture.row}" for picture in crops.pictures]
    for photo, group in zip(photos, crops.groups, strict=True):
        if group:
            low, high = sorted((find(photo), find(f"group {group}")))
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
        f"queries.csv has no split column: a seeded split that keeps each photo and group together gives "
        f"{splits.count('train')} train, {sizes['val']} val and {sizes['test']} test crops"
    )
    return splits


def leakage(data: Data, split: str, trained_on: Iterable[int] = ()) -> list[Picture]:
    """Crops of `split` whose photo is also a training photo or a catalog image, under any name."""
    others = data.catalog.images + (data.crops["train"] if split != "train" else [])
    known = {picture.digest for picture in others}.union(trained_on)
    return [picture for picture in data.crops[split] if picture.digest and picture.digest in known]

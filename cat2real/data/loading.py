"""A data folder, read and inspected: what is settled before any long work."""

from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from cat2real.data.annotations.crops import draw_splits, read_crops
from cat2real.data.annotations.reviews import reviewed_crops
from cat2real.data.catalogs import Catalog, find_catalog, read_catalog
from cat2real.data.images import copies, cut, shelf_photo
from cat2real.data.images.decoding import decode, file_digest
from cat2real.data.images.margins import refuse_blank
from cat2real.data.pictures import BadImage, Picture, list_problems
from cat2real.data.tables.reading import PLAINLY, Reading
from cat2real.errors import UserError
from cat2real.feedback import note, progress
from cat2real.streams import batches, in_threads

ALL_SPLITS = ("train", "val", "test")


class Data(NamedTuple):
    catalog: Catalog  # usable images only
    lost: list[Picture]  # the catalog's other images
    crops: dict[str, list[Picture]]  # by split; the unusable ones carry a `problem`


def load_data(
    data: Path, reading: Reading = PLAINLY, splits: Sequence[str] = ALL_SPLITS, need_catalog: bool = True
) -> Data:
    """List every problem in the catalog and in `splits`. Training crops are inspected too, to find their copies."""
    has_catalog = need_catalog or find_catalog(data) is not None
    listed = read_catalog(data, reading) if has_catalog else Catalog([], {}, {})
    crops = with_reviewed(load_crops(data, listed.ids, reading), data, listed.number)
    images = inspect(listed.images, packshots=True)
    list_problems(images)
    catalog = Catalog((image for image in images if not image.problem), listed.names, listed.categories)
    if has_catalog and not catalog.ids:
        raise UserError(f"the catalog in {data} has no usable image")
    for split in dict.fromkeys([*splits, "train"]):
        crops[split] = inspect(crops[split])
        if has_catalog:
            crops[split] = [with_known_product(crop, catalog.number) for crop in crops[split]]
        list_problems(crops[split] if split in splits else [])
    if shared := catalog.shared():
        groups = (" = ".join(picture.product for picture in group) for group in shared[:10])
        note(f"{len(shared)} images are shared between products: {'; '.join(groups)}")
    return Data(catalog, [image for image in images if image.problem], crops)


def with_known_product(crop: Picture, known: Collection[str]) -> Picture:
    if crop.problem or crop.product in known:
        return crop
    return crop._replace(problem=f"the product {crop.product!r} is not in the catalog")


def load_crops(data: Path, known: Sequence[str], reading: Reading = PLAINLY) -> dict[str, list[Picture]]:
    """The user's labelled crops by split, not yet inspected."""
    crops = read_crops(data, known, reading)
    if not all(crop.split for crop in crops):  # the split follows the files' content
        pictures = inspect([crop.picture for crop in crops], pixels=False)
        crops = [crop._replace(picture=picture) for crop, picture in zip(crops, pictures, strict=True)]
    by_split: dict[str, list[Picture]] = {split: [] for split in ALL_SPLITS}
    for crop, split in zip(crops, draw_splits(crops), strict=True):
        by_split[split].append(crop.picture)
    return by_split


def with_reviewed(crops: dict[str, list[Picture]], data: Path, known: Collection[str]) -> dict[str, list[Picture]]:
    """Add the review page's labels, of products that the catalog still has."""
    reviewed = [item for item in reviewed_crops(data) if item.picture.product in known]
    return {split: own + [item.picture for item in reviewed if item.split == split] for split, own in crops.items()}


def inspect(pictures: list[Picture], pixels: bool = True, packshots: bool = False) -> list[Picture]:
    """Fill in each picture's digest and phash, or its problem. A file is read once, however many boxes it has."""

    def inspect_file(rows: list[int]) -> list[Picture]:
        path, boxed = pictures[rows[0]].path, any(pictures[i].box for i in rows)
        if all(pictures[i].problem for i in rows):
            return [pictures[i] for i in rows]
        digest, phash = 0, b""
        try:
            digest = pictures[rows[0]].digest or file_digest(path)
            if pixels:
                image = shelf_photo(path) if boxed else decode(path, copies.DECODED_AT)
                phash = copies.perceptual_hash(image)
                if packshots:
                    refuse_blank(image)
        except BadImage as error:
            return [pictures[i]._replace(digest=digest, problem=pictures[i].problem or str(error)) for i in rows]
        found = [pictures[i]._replace(digest=digest, phash=phash) for i in rows]
        return list(map(with_usable_box, found)) if pixels else found

    order = sorted(range(len(pictures)), key=lambda i: pictures[i].path)
    files = [list(rows) for _, rows in groupby(order, lambda i: pictures[i].path)]
    chunks = batches(progress(files, "checking", "file"), 16)
    results = in_threads(lambda chunk: [picture for rows in chunk for picture in inspect_file(rows)], chunks, 4)
    inspected = list(pictures)
    for i, picture in zip(order, (picture for result in results for picture in result), strict=True):
        inspected[i] = picture
    return inspected


def with_usable_box(picture: Picture) -> Picture:
    try:
        if picture.box and not picture.problem:
            cut(shelf_photo(picture.path), picture.box)
    except BadImage as error:
        return picture._replace(problem=str(error))
    return picture

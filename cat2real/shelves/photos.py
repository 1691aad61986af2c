"""Real photos with boxes, for the detector to learn from. No validation or test photo is among them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cat2real.data.annotations import read_boxes
from cat2real.data.annotations.crops import for_training
from cat2real.data.annotations.reviews import NOT_A_PRODUCT, reviewed_crops
from cat2real.data.loading import inspect, load_crops
from cat2real.data.pictures import Picture, list_problems
from cat2real.data.tables.reading import Reading
from cat2real.errors import UserError


class Photo(NamedTuple):
    path: str
    boxes: np.ndarray
    known: np.ndarray | None = None  # if only some products are boxed: those boxes, and any that hold no product
    digest: int = 0


def boxed_photos(data: Path, products: Sequence[str], boxes: Path | None, reading: Reading) -> list[Photo]:
    """`boxes` has every product of its photos. Labelled crops and the review page may have only some."""
    complete = by_photo(for_training(read_boxes(boxes, None, reading), boxes)) if boxes else {}
    if boxes and not complete:
        raise UserError(f"{boxes} has no usable box of a training photo")
    reviewed = reviewed_crops(data)
    labelled = [item.picture for item in reviewed if item.verdict != NOT_A_PRODUCT]
    some = by_photo(load_crops(data, products, reading)["train"] + labelled)
    refuted = by_photo([item.picture for item in reviewed if item.verdict == NOT_A_PRODUCT])
    photos = [Photo(own[0].path, corners(own), None, digest) for digest, own in complete.items()]
    return photos + [
        Photo(own[0].path, corners(own), corners(own + refuted.get(digest, [])), digest)
        for digest, own in some.items()
        if digest not in complete
    ]


def by_photo(pictures: list[Picture]) -> dict[int, list[Picture]]:
    """The usable boxes, by their photo's digest."""
    inspected, photos = inspect([picture for picture in pictures if picture.box or picture.problem]), defaultdict(list)
    list_problems(inspected)
    for picture in inspected:
        if not picture.problem:
            photos[picture.digest].append(picture)
    return photos


def corners(pictures: list[Picture]) -> np.ndarray:
    return np.array([picture.box for picture in pictures], float)

"""What the detector is trained on: cut-out packshots to compose shelves from, and windows of real photos."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

from cat2real.data.images import load_image
from cat2real.data.images.decoding import decode, read_header
from cat2real.data.images.margins import cut_out, is_blank
from cat2real.data.pictures import BadImage, Picture
from cat2real.errors import UserError
from cat2real.feedback import note, progress
from cat2real.shelves.compose import PACK_SIZES, SIDE, Shelf, compose_shelf, in_view, photographed
from cat2real.shelves.layout import areas
from cat2real.shelves.photos import Photo
from cat2real.streams import in_threads

MOST_PACKSHOTS, PACKSHOT_SIZE = 4000, 224
REAL_SHARE = 0.5  # of the shelves, if there are boxed photos


def cut_outs(packshots: Sequence[Picture]) -> list[Image.Image]:
    """Up to MOST_PACKSHOTS of them, spread evenly over the catalog."""
    chosen = packshots[:: math.ceil(len(packshots) / MOST_PACKSHOTS)]
    packs = [pack for pack in in_threads(cut_out_pack, progress(chosen, "packshots", "image"), 4) if pack]
    if len(packs) < len(chosen) / 2 or not packs:
        raise UserError(f"only {len(packs)} of {len(chosen)} packshots can be read: check the catalog's paths")
    if len(packs) < len(chosen):
        note(f"skipping {len(chosen) - len(packs)} packshots that are blank or cannot be read")
    return packs


def cut_out_pack(packshot: Picture) -> Image.Image | None:
    try:
        image = load_image(packshot, PACKSHOT_SIZE)
    except BadImage:
        return None
    pack = cut_out(image)
    pack.putalpha(pack.getchannel("A").filter(ImageFilter.MinFilter(3)))  # the outermost pixels are half white
    box = pack.getbbox()
    return pack.crop(box) if box and not is_blank(image) else None


def draw_shelf(packs: Sequence[Image.Image], photos: Sequence[Photo], rng: Generator) -> Shelf:
    if photos and rng.random() < REAL_SHARE:
        weights = np.array([len(photo.boxes) for photo in photos])
        return window(photos[rng.choice(len(photos), p=weights / weights.sum())], rng)
    return compose_shelf(packs, rng)


def window(photo: Photo, rng: Generator) -> Shelf:
    """A square of a real photo, at a scale that gives its products one of the sizes of composed ones."""
    size = np.array(read_header(photo.path).size)
    wanted = np.exp(rng.triangular(np.log(1.6 * PACK_SIZES[0]), np.log(50), np.log(0.6 * PACK_SIZES[1])))
    scale = wanted / np.sqrt(np.median(areas(photo.boxes))) * np.exp(rng.normal(0, 0.08, 2))
    span = SIDE / scale
    corner = rng.random(2) * (size - span)
    if photo.known is not None:  # go where the boxes are
        box = photo.boxes[rng.integers(len(photo.boxes))]
        corner = (box[:2] + box[2:]) / 2 - span * rng.uniform(0.2, 0.8, 2)
    image = decode(photo.path, math.ceil(max(size * scale)))
    region = np.concatenate([corner, corner + span])
    image = image.crop(tuple(region * np.tile(image.size / size, 2))).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    if is_mirrored := rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)

    def moved(boxes: np.ndarray) -> np.ndarray:
        boxes = (boxes - np.tile(corner, 2)) * np.tile(scale, 2)
        return boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [SIDE, 0, SIDE, 0] if is_mirrored else boxes

    image = photographed(image, rng) if rng.random() < 0.6 else image
    return Shelf(image, in_view(moved(photo.boxes), image.size), None if photo.known is None else moved(photo.known))

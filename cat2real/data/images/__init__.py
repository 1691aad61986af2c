"""The one way from a file to pixels: upright, in sRGB, on white, with nothing cut off or stretched."""

import io
import math
import os
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps

from cat2real.data.images.decoding import WHITE, Encoded, decode, full_size, viewed
from cat2real.data.images.margins import BLANK, MOST_NOISE, Trim, is_blank, without_margin
from cat2real.data.pictures import BadImage, Box, Picture


class Loaded(NamedTuple):
    """What `load_image` has returned, and need not trim and scale again."""

    image: Image.Image


Source = Picture | Loaded | str | os.PathLike[str] | bytes | bytearray | Image.Image | np.ndarray


def load_image(source: Source, size: int, trim: Trim = "plain") -> Image.Image:
    """RGB, without its margin, and with the longer side at `size`."""
    if isinstance(source, Loaded):
        return source.image
    origin = origin_of(source)
    image = origin if isinstance(origin, Image.Image) else decode(origin, size)
    content = without_margin(image, trim)
    zoom = max(image.size) / max(content.size)
    if zoom > 1 and max(content.size) < size and not isinstance(origin, Image.Image):  # it was decoded too coarsely
        content = without_margin(decode(origin, math.ceil(size * zoom)), trim)
    scale = size / max(content.size)
    width, height = (max(1, round(side * scale)) for side in content.size)
    return content.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)


def pad_to_square(image: Image.Image, size: int) -> np.ndarray:
    return np.array(ImageOps.pad(image, (size, size), Image.Resampling.BICUBIC, WHITE))


def square_of(load: Callable[[], Image.Image], size: int, marks_blanks: bool) -> tuple[np.ndarray, str]:
    """What an encoder is given, and the image's error or ""."""
    try:
        image = load()
    except BadImage as error:
        return np.zeros((size, size, 3), np.uint8), str(error)
    return pad_to_square(image, size), BLANK if marks_blanks and is_blank(image, MOST_NOISE) else ""


def load_squares(sources: list[Source], size: int, trim: Trim, marks_blanks: bool) -> list[tuple[np.ndarray, str]]:
    """For a loader process, which need not import torch."""
    return [square_of(partial(load_image, source, size, trim), size, marks_blanks) for source in sources]


def whole_photo(source: Source) -> Image.Image:
    """As a viewer shows it; see `full_size`. Do not draw on it: a file's is shared."""
    origin = origin_of(source)
    if isinstance(origin, Image.Image):
        return origin
    return shelf_photo(origin) if isinstance(origin, str) else decode(origin)


def origin_of(source: Source) -> Encoded | Image.Image:
    """The file to decode, or else the pixels."""
    if isinstance(source, Picture):
        if source.problem:
            raise BadImage(source.problem)
        return cut(shelf_photo(source.path), source.box, source.turn) if source.box else source.path
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if isinstance(source, np.ndarray):
        return viewed(from_array(source))
    if isinstance(source, Image.Image):
        return unread_file(source) or viewed(source)
    raise BadImage(f"a {type(source).__name__} is not an image: give a path, bytes, an array or a PIL image")


def unread_file(image: Image.Image) -> Encoded | None:
    """What Image.open has not yet read is decoded by us, so that it gets the same pixels as its path."""
    if not (isinstance(image, ImageFile.ImageFile) and image.tile and image.format in ("JPEG", "MPO", "PNG")):
        return None
    if image.tell():  # a later frame
        return None
    if isinstance(image.fp, io.BytesIO) and not image.fp.closed:
        return image.fp.getvalue()
    return os.fsdecode(image.filename) if os.path.isfile(image.filename) else None


def from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise BadImage(f"an array must be uint8, height x width x RGB; this is {array.dtype}, {array.shape}")
    if not array.size:
        raise BadImage("the image has no pixels")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def cut(photo: Image.Image, box: Box, turn: int = 0) -> Image.Image:
    x1, y1, x2, y2 = map(round, box)
    if x2 < x1 or y2 < y1:
        raise BadImage(
            f"the box {x1},{y1},{x2},{y2} has its corners reversed, or ends with a width and height: "
            "give the top left corner and then the bottom right, or call the columns x, y, w and h"
        )
    if min(x2 - x1, y2 - y1) < 2:
        raise BadImage(f"the box {x1},{y1},{x2},{y2} is empty: give x1,y1,x2,y2 in pixels")
    width, height = full_size(photo)
    left, top, right, bottom = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
    if max(right - left, 0) * max(bottom - top, 0) < (x2 - x1) * (y2 - y1) / 2:
        raise BadImage(f"the box {x1},{y1},{x2},{y2} lies outside the {width}x{height} photo")
    scale = photo.width / width
    crop = photo.crop((int(left * scale), int(top * scale), math.ceil(right * scale), math.ceil(bottom * scale)))
    crop.info = {}
    return crop.rotate(turn, expand=True) if turn else crop


def shelf_photo(path: str) -> Image.Image:
    """Decode a photo once for all of its boxes, though several threads ask for it."""
    lock, slot = photo_slot(path, file_stamp(path))
    with lock:
        if not slot:
            slot.append(decode(path))
    return slot[0]


@lru_cache(maxsize=2)
def photo_slot(path: str, stamp: str) -> tuple[threading.Lock, list[Image.Image]]:
    return threading.Lock(), []


def file_stamp(path: str) -> str:
    """Size and times. The last of them moves even when a copy restores the modification time."""
    try:
        stat = os.stat(path)
    except (OSError, ValueError) as error:
        raise BadImage(getattr(error, "strerror", str(error))) from None
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"

"""From a file to pixels: upright, in sRGB, on white, with nothing cut off or stretched."""

import hashlib
import io
import math
import threading
import warnings
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from cli import UserError

MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses twice this, from the header alone
warnings.simplefilter("ignore", Image.DecompressionBombWarning)

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"]  # no EPS: it starts a program
with suppress(ImportError):
    from pillow_heif import register_heif_opener

    register_heif_opener()
    FORMATS.append("HEIF")

WHITE = (255, 255, 255)
Box = tuple[float, float, float, float]


class Picture(NamedTuple):
    """A catalog image or a crop, as one row of a table names it."""

    path: str
    box: Box | None = None
    product: str = ""
    row: int = 0  # place among the table's data rows, from 0
    line: int = 0  # the row's number as a spreadsheet shows it; 0 if there is no table
    digest: int = 0  # of the file's bytes, once it has been read
    problem: str = ""  # why it cannot be used


class BadImage(UserError):
    """One image or box cannot be used. The others can."""


def load_image(source: Picture | Image.Image, size: int, trim: bool = True) -> Image.Image:
    """The one way from a file to pixels: RGB, with the longer side at `size`."""
    if isinstance(source, Image.Image):
        image = as_viewed(source)
    elif source.problem:
        raise BadImage(source.problem)
    elif source.box:
        image = cut(shelf_photo(source.path), source.box)
    else:
        image = decode(source.path, size)
    if trim:
        content = without_margin(image)
        zoom = max(image.size) / max(content.size)
        if zoom > 1 and max(content.size) < size and isinstance(source, Picture) and not source.box:
            content = without_margin(decode(source.path, math.ceil(size * zoom)))
        image = content
    scale = size / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)


def pad_to_square(image: Image.Image, size: int) -> np.ndarray:
    return np.array(ImageOps.pad(image, (size, size), Image.Resampling.BICUBIC, WHITE))


def decode(path: str, size: int | None = None) -> Image.Image:
    """Read a file. A JPEG is decoded only as finely as a longer side of `size` needs."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if size:
                scale = size / max(image.size)
                image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
            return as_viewed(image)
    except Image.DecompressionBombError:
        raise BadImage(f"more than {MAX_PIXELS // 10**6} megapixels: scale it down") from None
    except UnidentifiedImageError:
        if Path(path).stat().st_size == 0:
            raise BadImage("the file is empty") from None
        hint = "" if "HEIF" in FORMATS else ' (HEIC needs pip install ".[heic]" in the checkout)'
        raise BadImage(f"damaged, or not one of {', '.join(FORMATS)}{hint}") from None
    except Exception as error:  # decoders raise many kinds, and none may end a long run
        raise BadImage(getattr(error, "strerror", None) or f"damaged: {error}".strip()) from None


def file_digest(path: str) -> int:
    """64 bits that tell a file by its content."""
    try:
        with open(path, "rb") as file:
            return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8], signed=True)
    except OSError as error:
        raise BadImage(error.strerror) from None


def as_viewed(image: Image.Image) -> Image.Image:
    """What a viewer shows on a white page."""
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # deep grey, which convert() would clip
        values = np.asarray(image)
        grey = values * 255 if image.mode == "F" else values / 257
        grey[values == image.info.get("transparency")] = 255
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB")


@lru_cache(maxsize=16)
def to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with suppress(OSError, ImageCms.PyCMSError):  # viewers ignore a profile that does not fit
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in ImageCms.getProfileDescription(source):
            return ImageCms.buildTransform(
                source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
            )
    return None


def without_margin(image: Image.Image) -> Image.Image:
    """Drop a white border. The tolerance is small, so that a white pack keeps its edge."""
    return image.crop(image.point(([255] * 250 + [0] * 6) * 3).getbbox())


def cut(photo: Image.Image, box: Box) -> Image.Image:
    x1, y1, x2, y2 = map(round, box)
    if min(x2 - x1, y2 - y1) < 2:
        raise BadImage(f"the box {x1},{y1},{x2},{y2} is empty: give x1,y1,x2,y2 in pixels")
    left, top, right, bottom = max(x1, 0), max(y1, 0), min(x2, photo.width), min(y2, photo.height)
    if max(right - left, 0) * max(bottom - top, 0) < (x2 - x1) * (y2 - y1) / 2:
        raise BadImage(f"the box {x1},{y1},{x2},{y2} lies outside the {photo.width}x{photo.height} photo")
    return photo.crop((left, top, right, bottom))


def shelf_photo(path: str) -> Image.Image:
    """Decode a photo once for all of its boxes, though several threads ask for it."""
    try:
        changed = Path(path).stat().st_mtime_ns
    except OSError as error:
        raise BadImage(error.strerror) from None
    lock, slot = photo_slot(path, changed)
    with lock:
        if not slot:
            slot.append(decode(path))
    return slot[0]


@lru_cache(maxsize=4)
def photo_slot(path: str, changed: int) -> tuple[threading.Lock, list[Image.Image]]:
    return threading.Lock(), []

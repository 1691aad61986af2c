"""Opening image files: what a viewer shows is read, and what lacks pixels is an error."""

import hashlib
import io
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from cat2real.data.pictures import BadImage

MAX_PIXELS, MOST_HELD = 250_000_000, 52_000_000  # the second is a little more than a 50-megapixel phone takes
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses twice this, from the header alone
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave megabytes of XMP
warnings.simplefilter("ignore", Image.DecompressionBombWarning)

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"]  # no EPS: it starts a program
with suppress(ImportError):
    from pillow_heif import register_heif_opener

    register_heif_opener()
    FORMATS.append("HEIF")

Encoded = str | bytes  # a path, or a file's content
UPRIGHT = {  # what undoes each EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
JPEG_END = b"\xff\xd9"
WHITE = (255, 255, 255)


class Header(NamedTuple):
    size: tuple[int, int]  # of the upright photo
    orientation: int


class Allowance:
    """Bounds what all threads take at once. One that asks for more than there is waits until it is alone."""

    def __init__(self, total: int) -> None:
        self.total, self.taken, self.changed = total, 0, threading.Condition()

    @contextmanager
    def of(self, amount: int) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: not self.taken or self.taken + amount <= self.total)
            self.taken += amount
        try:
            yield
        finally:
            with self.changed:
                self.taken -= amount
                self.changed.notify_all()


DECODING = Allowance(MOST_HELD)  # pixels


def decode(file: Encoded, size: int | None = None) -> Image.Image:
    """Only as finely as a longer side of `size` needs. Without one, see `full_size`."""
    try:
        return read(file, size)
    except BadImage:
        if mended := with_end_marker(file):
            return read(mended, size)
        raise


def read(file: Encoded, size: int | None = None) -> Image.Image:
    with opened(file) as image:
        whole, pixels = image.size, math.prod(image.size)
        halvings = max(0, math.ceil(math.log(pixels / MOST_HELD, 4))) if pixels else 0
        scale = min(size / max(whole) if size else 1, 0.5**halvings)
        image.draft(None, (math.ceil(whole[0] * scale), math.ceil(whole[1] * scale)))  # only a JPEG can
        with DECODING.of(pixels if image.info.get("progressive") else math.prod(image.size)):
            shown = viewed(image)
            image.close()
            fine_enough = max(shown.size) // max(3 * size, 1024) if size else 1
            factor = max(fine_enough, math.ceil(math.sqrt(math.prod(shown.size) / MOST_HELD)))
            shown = shown.reduce(factor) if factor > 1 else shown
    if halvings and not size:
        shown.info = {"full size": whole if (whole[0] > whole[1]) == (shown.width > shown.height) else whole[::-1]}
    return shown


def full_size(photo: Image.Image) -> tuple[int, int]:
    """What a photo's boxes refer to. One of over MOST_HELD pixels is held at a smaller size."""
    return photo.info.get("full size", photo.size)


def viewed(image: Image.Image) -> Image.Image:
    """A copy that is what a viewer shows on a white page."""
    if not min(image.size):
        raise BadImage("the image has no pixels")
    try:
        image.load()
        turn = UPRIGHT.get(orientation(image))
        shown = to_rgb(image)
        shown = shown.transpose(turn) if turn is not None else shown.copy() if shown is image else shown
    except Exception as error:  # decoders raise many kinds, and none may end a long run
        raise BadImage(f"damaged: {error}") from None
    shown.info = {}  # or a crop of it would be turned and converted once more
    return shown


def orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers ignore metadata that they cannot read
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def read_header(file: Encoded) -> Header:
    with opened(file) as image:
        turned = orientation(image)
        sideways = turned in (5, 6, 7, 8) and image.format != "TIFF"  # Pillow gives a TIFF's size upright
        return Header((image.height, image.width) if sideways else image.size, turned)


@contextmanager
def opened(file: Encoded) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS)
    except Image.DecompressionBombError:
        raise BadImage(f"more than {MAX_PIXELS // 10**6} megapixels: scale it down") from None
    except UnidentifiedImageError:
        raise BadImage(why_unidentified(file)) from None
    except Exception as error:
        raise BadImage(getattr(error, "strerror", None) or f"damaged: {error}".strip()) from None
    with image:
        yield image


def why_unidentified(file: Encoded) -> str:
    with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        if not (start := stream.read(8)):
            return "the file is empty"
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            tags = TiffImagePlugin.ImageFileDirectory_v2(start)
            stream.seek(tags.next)
            tags.load(stream)
            kind = "CMYK " if tags[TiffImagePlugin.PHOTOMETRIC_INTERPRETATION] == 5 else ""
            extra = "transparency" if tags.get(TiffImagePlugin.EXTRASAMPLES) else "this kind of pixels"
            return f"a {kind}TIFF with {extra} cannot be read: save it in RGB, as PNG or JPEG"
    hint = "" if "HEIF" in FORMATS else ' (HEIC needs pip install ".[heic]" in the checkout)'
    return f"damaged, or not one of {', '.join(FORMATS)}{hint}"


def with_end_marker(file: Encoded) -> bytes | None:
    """A JPEG that lacks nothing but its end marker, mended. If filler changes its pixels, it lacks more."""
    with suppress(BadImage, OSError, ValueError):
        with opened(file) as image:
            if image.format not in ("JPEG", "MPO"):
                return None
        content = file if isinstance(file, bytes) else Path(file).read_bytes()
        content = content if content.endswith(b"\xff\x00") else content.removesuffix(b"\xff")
        if read(content + JPEG_END) == read(content + bytes(range(90, 190)) + JPEG_END):
            return content + JPEG_END
    return None


def file_digest(file: Encoded) -> int:
    """64 bits that tell a file by its content."""
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
            return int.from_bytes(hashlib.file_digest(stream, "sha256").digest()[:8], signed=True)
    except (OSError, ValueError) as error:
        raise BadImage(getattr(error, "strerror", str(error))) from None


def to_rgb(image: Image.Image) -> Image.Image:
    """The image itself, if it is in sRGB already."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = from_deep_grey(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, WHITE), image if image.mode == "RGBA" else image.convert("RGBA")
        )
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def from_deep_grey(image: Image.Image) -> Image.Image:
    """convert() would clip it. Floats and 32-bit integers do not say what white is: it is the first scale that fits."""
    values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    if image.mode == "I" and values.min() < -(2**16):
        values = values.view(np.uint32)  # Pillow reads unsigned samples as signed
    scales = {"F": [1, 255, 2**16 - 1], "I": [255, 2**16 - 1, 2**31 - 1, 2**32 - 1]}.get(image.mode, [2**16 - 1])
    overshoot = 1.5 if image.mode == "F" else 1  # as resampling and highlights leave it
    white = next((scale for scale in scales if values.max() <= overshoot * scale), scales[-1])
    grey = values * (255 / white)
    grey[values == image.info.get("transparency")] = 255
    return Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))


@lru_cache(maxsize=16)
def to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB already. That is told by what it does: its name may say anything."""
    with suppress(OSError, ImageCms.PyCMSError):  # viewers ignore a profile that does not fit
        source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
        samples = np.array([list(product((48, 128, 208), repeat=3))], np.uint8)
        if mode != "RGB" or np.abs(np.asarray(transform.apply(Image.fromarray(samples)), int) - samples).max() > 2:
            return transform
    return None

"""From any mode and colour profile to 8-bit sRGB on white."""

import io
from contextlib import suppress
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

WHITE = (255, 255, 255)


def to_rgb(image: Image.Image) -> Image.Image:
    """Always a new image."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = from_deep_grey(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB")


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

"""Trimming the plain margin around a product, and telling an image that is nothing but margin."""

from typing import Literal

import numpy as np
from PIL import Image, ImageFilter

from cat2real.data.pictures import BadImage

Trim = Literal["plain", "white", "none"]  # which margins are trimmed. A model keeps the way that it was made with
TOLERANCE = 5  # levels; it is small, so that a white pack keeps its edge
MOST_NOISE, MOST_TINT = 16, 24  # levels by which a plain margin's pixels, and its channels, may differ
BLANK = "the image is blank"


def without_margin(image: Image.Image, trim: Trim) -> Image.Image:
    if trim == "none":
        return image
    box = plain_margin(image) if trim == "plain" else None
    return image.crop(box or unlike(image, np.full(3, 255), TOLERANCE))


def plain_margin(image: Image.Image) -> tuple[int, int, int, int] | None:
    """What lies within an off-white, grey or black margin. A coloured one may be the pack itself, so it stays."""
    corners = corner_pixels(image)
    colour = np.median(corners, axis=0)
    noise = np.abs(corners - colour).max()
    if corners.min() >= 253 or np.ptp(colour) > MOST_TINT:
        return None
    if noise > (MOST_NOISE if colour.min() >= 180 else 1):  # a dark shelf is even too, but not perfectly
        return None
    blur = 0 if noise <= 1 else 2  # grain and gradients must not count as the product
    smooth = image.filter(ImageFilter.BoxBlur(blur)) if blur else image
    drift = np.abs(corner_pixels(smooth) - colour).max()
    if not (box := unlike(smooth, colour, max(TOLERANCE, drift + 3))):
        return None
    left, top, right, bottom = box
    if right - left > 0.95 * image.width and bottom - top > 0.95 * image.height:  # an outline, not a margin
        return None
    if min(right - left, bottom - top) > 4 * blur:  # take back what the blur has added
        return left + blur * (left > 0), top + blur * (top > 0), right - blur, bottom - blur
    return box


def corner_pixels(image: Image.Image) -> np.ndarray:
    side = min(max(2, min(image.size) // 32), *image.size)
    lefts, tops = (0, image.width - side), (0, image.height - side)
    patches = [image.crop((x, y, x + side, y + side)) for x in lefts for y in tops]
    return np.array(patches, int).reshape(-1, 3)


def unlike(image: Image.Image, colour: np.ndarray, tolerance: float) -> tuple[int, int, int, int] | None:
    """The box around every pixel that differs from `colour`."""
    differs = np.abs(np.arange(256) - colour[:, None]) > tolerance
    return image.point((255 * differs).ravel().tolist()).getbbox()


def is_blank(image: Image.Image, tolerance: int = TOLERANCE) -> bool:
    """Nothing but white, grey, black or transparency. As a packshot it would attract every empty crop."""
    pixels = np.asarray(image.resize((32, 32), Image.Resampling.BOX), int).reshape(-1, 3)
    return bool(np.ptp(pixels, axis=0).max() <= tolerance and np.ptp(pixels.mean(axis=0)) <= MOST_TINT)


def refuse_blank(packshot: Image.Image) -> None:
    if is_blank(packshot):
        raise BadImage(BLANK)


def cut_out(packshot: Image.Image) -> Image.Image:
    """Make the white around the product transparent. White between its inked parts stays."""
    ink = np.asarray(packshot).min(axis=2) < 240
    inside = np.zeros_like(ink)
    for axis in (0, 1):
        inside |= np.maximum.accumulate(ink, axis) & np.flip(np.maximum.accumulate(np.flip(ink, axis), axis), axis)
    cutout = packshot.convert("RGBA")
    cutout.putalpha(Image.fromarray(inside).convert("L"))
    return cutout

"""--catalog-queries scenes: a packshot pasted into a store-like scene, to stand in for a crop."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageFilter

from cat2real.data.images.margins import cut_out


def store_scene(packshot: Image.Image, rng: Generator) -> Image.Image:
    """The product among more of its kind, from close up or further off; then small, blurred and dark."""
    cutout, pack = cut_out(packshot), np.array(packshot.size)
    zoom = 0.9 + 1.8 * rng.random() ** 2  # how many packs fit across
    size = pack * zoom
    size += (size.max() - size) * rng.random() * min(1, max(0, zoom - 1))  # a wider view is squarer
    scene = Image.new("RGB", tuple(size.astype(int).clip(1)), tuple(rng.integers(20, 140) + rng.integers(0, 40, 3)))
    tilt = 8 if rng.random() < 0.5 else 30  # on a shelf, or in a heap
    others = [(x, y) for x in range(-2, 3) for y in (-1, 0, 1) if (x or y) and rng.random() < 0.7]
    for place in [*others, (0, 0)]:
        item = cutout.rotate(rng.uniform(-tilt, tilt), Image.Resampling.BILINEAR, expand=True)
        centre = size / 2 + (np.array(place) + rng.uniform(-0.12, 0.12, 2)) * pack
        scene.paste(item, tuple((centre - np.array(item.size) / 2).astype(int)), item)
    scale = rng.uniform(0.25, 1) / zoom
    scene = scene.resize(tuple((size * scale).astype(int).clip(1)), Image.Resampling.BILINEAR)
    scene = scene.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1)))
    scene = ImageEnhance.Contrast(scene).enhance(rng.uniform(0.6, 1.1))
    return ImageEnhance.Brightness(scene).enhance(rng.uniform(0.45, 1.05))

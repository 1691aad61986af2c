"""Finding copies of a photo, also when it has been resized or saved anew.

A perceptual hash (phash) is the photo's brightness on a 16 x 16 grid, and its colour on a 4 x 4 one. Resizing and
compression move a cell by a level or two. Two photos of one product differ by far more, since the
camera or the pack has moved.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from cat2real.data.pictures import Picture

SIDE, COLOUR_SIDE = 16, 4
LENGTH = SIDE**2 + 2 * COLOUR_SIDE**2
DECODED_AT = 128  # pixels; a coarser JPEG decode would blur across the cells
MEAN_DIFFERENCE, LARGEST_DIFFERENCE, COLOUR_DIFFERENCE = 2.0, 14, 12  # levels
CONTRAST = 12  # a photo must vary this many times as much as it differs from its copy


def perceptual_hash(image: Image.Image) -> bytes:
    brightness, *colours = (
        image.resize((SIDE * 8,) * 2, Image.Resampling.BICUBIC, reducing_gap=2).convert("YCbCr").split()
    )
    grids = [brightness.reduce(8), *(colour.reduce(8 * SIDE // COLOUR_SIDE) for colour in colours)]
    return b"".join(grid.tobytes() for grid in grids)


def as_rows(phashes: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(bytearray().join(dict.fromkeys(phashes)), np.uint8).reshape(-1, LENGTH)


def copies_among(
    pictures: Sequence[Picture], originals: Iterable[Picture], digests: Iterable[int] = (), phashes: bytes = b""
) -> list[Picture]:
    """The pictures whose photo is one of the originals, or one of those that `digests` and `phashes` describe."""
    originals = list(originals)
    same_bytes = {original.digest for original in originals}.union(digests) - {0}
    known = as_rows([phashes, *(original.phash for original in originals)])
    asked = as_rows(picture.phash for picture in pictures)
    same_pixels = {row.tobytes() for row in asked[resemble(asked, known)]}
    return [picture for picture in pictures if picture.digest in same_bytes or picture.phash in same_pixels]


def resemble(asked: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each asked phash, whether a known one is of the same photo."""
    found = np.zeros(len(asked), bool)
    if len(asked) and len(known):
        from sklearn.neighbors import KDTree  # slow to import

        tree = KDTree(coarse(known), metric="chebyshev")
        for i, candidates in enumerate(tree.query_radius(coarse(asked), COLOUR_DIFFERENCE)):
            brightness = asked[i, : SIDE**2].astype(int)
            differences = np.abs(known[candidates, : SIDE**2] - brightness)
            allowed = min(MEAN_DIFFERENCE, brightness.std() / CONTRAST)
            largest = allowed * LARGEST_DIFFERENCE / MEAN_DIFFERENCE
            found[i] = np.any((differences.mean(axis=1) < allowed) & (differences.max(axis=1) <= largest))
    return found


def coarse(phashes: np.ndarray) -> np.ndarray:
    """Brightness and colour on the 4 x 4 grid."""
    cell = SIDE // COLOUR_SIDE
    brightness = phashes[:, : SIDE**2].reshape(-1, COLOUR_SIDE, cell, COLOUR_SIDE, cell).mean(axis=(2, 4))
    return np.hstack([brightness.reshape(len(phashes), -1), phashes[:, SIDE**2 :]])

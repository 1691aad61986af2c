"""The shelves' front edges as straight lines, from the detector's map of them. It is a Hough transform."""

from collections.abc import Sequence

import numpy as np

from cat2real.data.pictures import Box

SLOPES = np.linspace(-0.6, 0.6, 61)
LEAST = 0.18  # share of the photo's width that a rail must span. The middle counts most, and the next bay least


def find_rails(chances: np.ndarray, boxes: Sequence[Box], size: tuple[int, int]) -> np.ndarray:
    """[rails, 2], from the top: each one's y at x = 0, and its slope. `chances` has a number for each cell."""
    rows, columns = chances.shape
    scale = np.array([columns / size[0], rows / size[1]])
    across = np.arange(columns) + 0.5 - columns / 2
    weights = np.exp(-((across / (0.35 * columns)) ** 2)) * (chances.max(axis=0) + 0.01)
    # [slopes, rows, columns]: the cell in which each line crosses each column.
    crossed = (np.arange(rows)[:, None] + SLOPES[:, None, None] * across).round().astype(int)
    support = (
        np.pad(chances, ((1, 1), (0, 0)))[crossed.clip(-1, rows) + 1, np.arange(columns)] @ weights / weights.sum()
    )

    pack = float(np.median([box[3] - box[1] for box in boxes])) * scale[1] if len(boxes) else rows / 10
    lines, free = [], support.copy()
    while free.max() > LEAST:
        slope, row = np.unravel_index(free.argmax(), free.shape)
        is_off = np.pad(support[slope] < 0.5 * support[slope, row], 1, constant_values=True)
        top, bottom = np.flatnonzero(is_off[: row + 1])[-1], row + np.flatnonzero(is_off[row + 1 :])[0]
        middle = (top + bottom) / 2
        lines.append([(middle - SLOPES[slope] * columns / 2) / scale[1], SLOPES[slope] * scale[0] / scale[1]])
        nearest = np.abs(np.arange(rows) + 0.5 - middle) - np.abs(SLOPES - SLOPES[slope])[:, None] * columns / 2
        free[nearest < (bottom - top) / 2 + 0.6 * pack] = 0
    return np.reshape(sorted(lines, key=lambda line: line[0] + line[1] * size[0] / 2), (-1, 2))


def rails_above(boxes: Sequence[Box] | np.ndarray, rails: np.ndarray) -> np.ndarray:
    """For each box, how many rails pass above its centre."""
    corners = np.reshape(boxes, (-1, 4))
    x, y = ((corners[:, :2] + corners[:, 2:]) / 2).T
    return (rails[:, 0] + rails[:, 1] * x[:, None] < y[:, None]).sum(axis=1)

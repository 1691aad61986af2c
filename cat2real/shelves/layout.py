"""Where on the shelves each box stands: its row from the top, and its position from the left."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cat2real.data.pictures import Box
from cat2real.shelves.rails import rails_above


class ShelfPosition(NamedTuple):
    """Both count from 1."""

    row: int
    position: int


def places(boxes: Sequence[Box], rails: np.ndarray | None = None) -> list[ShelfPosition]:
    """The shelves lie between the rails, if those are known. The first row is the highest that has a box."""
    if not boxes:
        return []
    rows = rows_of_boxes(boxes) if rails is None or not len(rails) else rails_above(boxes, rails)
    positions = np.empty_like(rows)
    for row in set(rows):
        from_left = sorted(np.flatnonzero(rows == row).tolist(), key=lambda i: boxes[i][0] + boxes[i][2])
        positions[from_left] = np.arange(len(from_left))
    return list(map(ShelfPosition, (rows - rows.min() + 1).tolist(), (positions + 1).tolist()))


def rows_of_boxes(boxes: Sequence[Box]) -> np.ndarray:
    """Products of one shelf differ in height, but stand on one line. A photo may be askew, so that line may slope."""
    left, top, right, bottom = np.array(boxes, float).T
    middle, height = (left + right) / 2, (bottom - top).clip(min=1)
    level = bottom - slope(middle, bottom, height) * middle
    rows: list[list[int]] = []
    for i in np.argsort(middle, kind="stable"):  # a row is followed from box to box, since perspective bends it
        steps = [abs(level[i] - np.median(level[row[-3:]])) / min(height[i], np.median(height[row])) for row in rows]
        if min(steps, default=1) < 0.6:
            rows[int(np.argmin(steps))].append(i)
        else:
            rows.append([i])

    def overlap(row: list[int], shelf: list[int]) -> float:
        """The share of its height that a box of `row` typically has in common with the shelf's nearest one."""
        nearest = np.array(shelf)[np.abs(middle[row, None] - middle[shelf]).argmin(axis=1)]
        common = np.minimum(level[row], level[nearest]) - np.maximum((level - height)[row], (level - height)[nearest])
        is_stack = len(row) < 0.7 * len(shelf) and all(rests_on(boxes[i], boxes, shelf) for i in row)
        return 1.0 if is_stack else float(np.median(common / np.minimum(height[row], height[nearest])))

    shelves: list[list[int]] = []
    for row in sorted(rows, key=len, reverse=True):  # stacked packs, and those that stand further back, join a shelf
        overlaps = [overlap(row, shelf) for shelf in shelves]
        if max(overlaps, default=0) > 0.2:
            shelves[int(np.argmax(overlaps))] += row
        else:
            shelves.append(row)
    shelves.sort(key=lambda shelf: np.median(level[shelf]))
    number = {i: row for row, shelf in enumerate(shelves) for i in shelf}
    return np.array([number[i] for i in range(len(boxes))])


def slope(middle: np.ndarray, bottom: np.ndarray, height: np.ndarray) -> float:
    """The typical slope from a box's foot to those of the boxes beside it."""
    across, down = middle - middle[:, None], bottom - bottom[:, None]
    beside = (across > 0.2 * height) & (across < 3 * height) & (np.abs(down) < np.minimum(0.5 * height, 0.4 * across))
    return float(np.median(down[beside] / across[beside])) if beside.any() else 0.0


def rests_on(box: Box, boxes: Sequence[Box], below: list[int]) -> bool:
    left, top, right, bottom = box
    under = (boxes[i] for i in below if boxes[i][0] < (left + right) / 2 < boxes[i][2])
    return any(abs(other[1] - bottom) < 0.12 * (bottom - top) for other in under)


def areas(boxes: np.ndarray) -> np.ndarray:
    """Of [..., 4]. None is quite 0, so that they can be divided by."""
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=1e-6).prod(axis=-1)

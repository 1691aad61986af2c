"""Where on its shelf each planned product should be, whether a photo shows that place, and what else is there."""

import io
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image

from cat2real.audit.aligning import Column
from cat2real.audit.joining import Sighting, View, shared
from cat2real.audit.photos import Photo
from cat2real.audit.plans import Slot
from cat2real.data.pictures import Box
from cat2real.shelves.layout import areas

PRINTED = 0.6  # a place with this share of its neighbours' detail holds a pack, though the detector has found none


class Spot(NamedTuple):
    photo: Photo
    box: Box


class Stretch(NamedTuple):
    """Where a slot should be."""

    frame: np.ndarray
    spot: Spot | None  # None if the photos do not show all of it
    unidentified: int  # packs there that could be its product


def stretches_of(
    view: View, columns: list[Column], gaps: list[Sighting], slots: list[Slot], taken: list[int | None]
) -> dict[int, Stretch]:
    """For the slots of one shelf. Without a product that is surely in its place, only an empty shelf can be placed."""
    anchors = [(i, column) for column, i in zip(columns, taken, strict=True) if i is not None]
    if not any(column.named == slots[i].product for i, column in anchors):
        return dict.fromkeys(range(len(slots)), empty_shelf(view, gaps)) if gaps and not columns else {}
    width, height = np.median([column.frame[2:] - column.frame[:2] for _, column in anchors], axis=0)
    # A shelf of which the photos show only the top or the bottom proves nothing.
    is_low = height < 0.8 * np.median([pack.frame[3] - pack.frame[1] for pack in view.packs])
    is_cut = is_low and np.mean([column.front.is_cut for column in columns]) > 0.6
    empty = np.reshape([gap.frame for gap in gaps], (-1, 4))
    spare = [c for c, i in zip(columns, taken, strict=True) if i is None and c.front.prediction.chance]
    spare = [c for c in spare if shared(c.frame[None], empty).sum() < 0.5 * areas(c.frame)]
    usual_detail = np.median([detail(Spot(column.front.photo, column.front.pack.box)) for _, column in anchors])

    stretches = {}
    for i, slot in enumerate(slots):
        frame = frame_of(i, slots, [(j, column.frame) for j, column in anchors], width)
        inside = [c for c in spare if frame[0] < (c.frame[0] + c.frame[2]) / 2 < frame[2] and c.named != slot.product]
        unknown = sum(not column.named or column.fit(slot.product) > 0 for column in inside)
        for hole in holes(frame, [*(column.frame for column in columns), *empty], width):
            unknown += bool((there := view.located(hole, width)) and detail(Spot(*there)) > PRINTED * usual_detail)
        found = None if is_cut else view.located(frame, width)
        stretches[i] = Stretch(frame, found and Spot(*found), unknown)
    return stretches


def in_any_order(columns: list[Column], gaps: list[Sighting], slots: list[Slot]) -> dict[int, Stretch]:
    """Where the order is not known, a product that is short is taken to belong in a gap between the shelf's packs."""
    inner = [gap for gap in gaps if columns[0].frame[0] < gap.frame[0] and gap.frame[2] < columns[-1].frame[2]]
    if not inner:
        return {}
    frame, spot = np.concatenate([inner[0].frame[:2], inner[-1].frame[2:]]), Spot(inner[0].photo, inner[0].pack.box)
    short = [slot for slot in slots if sum(column.named == slot.product for column in columns) < (slot.wide or 1)]
    return {
        i: Stretch(frame, spot, sum(not column.named and column.fit(slot.product) > 0 for column in columns))
        for i, slot in enumerate(slots)
        if slot not in short or len(short) <= len(inner)  # else some of them may lie outside the photo
    }


def empty_shelf(view: View, gaps: list[Sighting]) -> Stretch:
    """It is in view if its gaps are as wide as the other shelves' packs."""
    frame = np.array([gaps[0].frame[0], gaps[0].frame[1], gaps[-1].frame[2], gaps[0].frame[3]])
    is_all = bool(view.packs) and frame[2] - frame[0] > 0.8 * np.ptp([pack.frame[::2] for pack in view.packs])
    return Stretch(frame, Spot(gaps[0].photo, gaps[0].pack.box) if is_all else None, 0)


def frame_of(i: int, slots: list[Slot], anchors: list[tuple[int, np.ndarray]], width: float) -> np.ndarray:
    """A slot lies between its neighbours' packs. At the end of a row, it is as wide as its facings would be."""
    ends = width * np.cumsum([0, *(slot.wide or 1 for slot in slots)])
    own = [frame for j, frame in anchors if j == i]
    before, after = [a for a in anchors if a[0] < i][-1:], [a for a in anchors if a[0] > i][:1]
    if before:
        left = before[0][1][2]
    else:
        left = own[-1][2] - (ends[i + 1] - ends[i]) if own else after[0][1][0] - (ends[after[0][0]] - ends[i])
    if after:
        right = after[0][1][0]
    else:
        right = own[0][0] + (ends[i + 1] - ends[i]) if own else left + ends[i + 1] - ends[before[0][0] + 1]
    _, top, _, bottom = (own or [frame for _, frame in before + after])[0]
    return np.array([min(left, right - width / 4), top, max(right, left + width / 4), bottom])


def holes(frame: np.ndarray, filled: list[np.ndarray], width: float) -> Iterator[np.ndarray]:
    """The parts of the frame, as wide as a pack, in which neither a pack nor a gap has been found."""
    spans = np.array(sorted([(-np.inf, frame[0]), *((box[0], box[2]) for box in filled), (frame[2], np.inf)]))
    spans[:, 1] = np.maximum.accumulate(spans[:, 1])
    for (_, left), (right, _) in pairwise(spans):
        if right - left > 0.6 * width:
            yield np.array([left, frame[1], right, frame[3]])


def detail(spot: Spot) -> float:
    """How much the brightness changes within the middle of a place."""
    photo = grey(spot.photo.jpeg)
    box = np.array(spot.box) * photo.width / spot.photo.survey.size[0]
    middle = box + 0.15 * np.concatenate([box[2:] - box[:2], box[:2] - box[2:]])
    pixels = np.asarray(photo.crop(tuple(middle.round() + [0, 0, 1, 1])).resize((24, 24), Image.Resampling.BOX), float)
    return float(np.abs(np.diff(pixels, axis=0)).mean() + np.abs(np.diff(pixels, axis=1)).mean())


@lru_cache(maxsize=8)
def grey(jpeg: bytes) -> Image.Image:
    return Image.open(io.BytesIO(jpeg)).convert("L")

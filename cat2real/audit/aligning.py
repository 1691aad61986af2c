"""Laying a view over its plan: which shelf is which, and which pack stands in which planned place.

Each shelf's packs are aligned with its planned facings by Needleman-Wunsch, as in Yücel, Topaloğlu and Ünsalan (2024).
The plan is only a prior. It settles what the catalog leaves in doubt, and never renames a pack that is clearly another.
"""

from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from cat2real.audit.joining import Sighting, View
from cat2real.audit.plans import Slot

SLIVER = 0.45  # of its neighbours' height: an unrecognised box that is lower is a price tag, or the like
UNLIKELY = 0.1  # the chance below which a pack resembles nothing, so that its runners-up mean nothing
NEAR = 0.15  # the fit that a pack which is named as another product needs, to fill a slot alone
SURE = 0.75  # the chance from which one pack alone is believed against the plan
CLOSE, CLOSE_IF_CUT = 0.25, 0.35  # a product whose score is within this share of the best one could be the pack's


class Column(NamedTuple):
    """One facing: a pack, and those that are stacked on it or show behind it."""

    packs: list[Sighting]  # the surest first

    @property
    def front(self) -> Sighting:
        return self.packs[0]

    @property
    def frame(self) -> np.ndarray:
        frames = np.array([pack.frame for pack in self.packs])
        return np.concatenate([frames[:, :2].min(axis=0), frames[:, 2:].max(axis=0)])

    @property
    def nearest(self) -> str:
        return self.front.prediction.matches[0].product_id

    @property
    def named(self) -> str:
        """Its product, if the catalog alone settles that."""
        return self.nearest if self.front.prediction.is_named else ""

    def fit(self, product: str) -> float:
        """1 and more if it is named as this product; less if it could be; and 0 if it could not."""
        prediction = self.front.prediction
        scores = {match.product_id: match.score for match in prediction.matches}
        if product == self.nearest:
            return prediction.chance + (0.5 if prediction.is_named else 0.3) * bool(prediction.chance)
        if product not in scores or prediction.chance < UNLIKELY:
            return 0
        behind = 1 - scores[product] / max(scores[self.nearest], 0.02)
        return 0.3 * max(0, 1 - behind / (CLOSE_IF_CUT if self.front.is_cut else CLOSE))


def columns_by_row(view: View) -> dict[int, list[Column]]:
    """Each row from the left. Two products that are stacked on one another have a facing each."""
    rows: dict[int, list[Column]] = {}
    for pack in sorted(view.packs, key=lambda pack: -pack.prediction.chance):
        row = rows.setdefault(pack.row, [])
        heights = [column.front.frame[3] - column.front.frame[1] for column in row if column.named]
        if not pack.prediction.is_named and heights and pack.frame[3] - pack.frame[1] < SLIVER * min(heights):
            continue
        if below := next((column for column in row if is_stacked(pack, column)), None):
            below.packs.append(pack)
        else:
            row.append(Column([pack]))
    return {row: sorted(own, key=lambda column: column.frame[0] + column.frame[2]) for row, own in sorted(rows.items())}


def is_stacked(pack: Sighting, column: Column) -> bool:
    (left, _, right, _), (other_left, _, other_right, _) = pack.frame, column.front.frame
    common = min(right, other_right) - max(left, other_left)
    is_other = pack.prediction.is_named and Column([pack]).fit(column.nearest) == 0
    return common > 0.6 * min(right - left, other_right - other_left) and not is_other


def numbering(
    views: Sequence[dict[int, list[Column]]], slots: Sequence[Slot], step: int | None
) -> tuple[int, list[int]]:
    """A view's row r is the plan's shelf `offset + step * r`. Returns the step and each view's offset.

    The step is 1 if the plan counts from the top, and -1 if from the floor: the way in which more products agree.
    """

    def votes(rows: dict[int, list[Column]], step: int) -> Counter[int]:
        seen = dict.fromkeys((column.named, row) for row, columns in rows.items() for column in columns)
        planned = dict.fromkeys((slot.product, slot.shelf) for slot in slots)
        return Counter(shelf - step * row for p, row in seen for q, shelf in planned if p == q and shelf is not None)

    step = step or max((1, -1), key=lambda step: sum(max(votes(rows, step).values(), default=0) for rows in views))
    unplanned = [0 if step == 1 else max(rows, default=0) + 1 for rows in views]
    return step, [
        max(own := votes(rows, step), key=own.__getitem__, default=usual)
        for rows, usual in zip(views, unplanned, strict=True)
    ]


def align(columns: Sequence[Column], slots: Sequence[Slot], planned: Container[str]) -> list[int | None]:
    """For each column its slot, if it has one. They keep their order, and a slot takes its planned facings at most.

    `planned` has the products of the whole bay.
    """
    facings = [i for i, slot in enumerate(slots) for _ in range(slot.wide or 1)]
    fits = np.array([[column.fit(slot.product) for slot in slots] for column in columns])
    fits[[c.named not in planned and c.front.prediction.chance >= SURE and bool(c.named) for c in columns]] = 0
    best = np.zeros((len(columns) + 1, len(facings) + 1))
    for c in range(len(columns)):
        best[c + 1, 1:] = np.maximum.accumulate(np.maximum(best[c, 1:], best[c, :-1] + fits[c, facings]))
    taken: list[int | None] = [None] * len(columns)
    c, f = len(columns), len(facings)
    while c and f:
        if best[c, f] == best[c - 1, f]:
            c -= 1
        elif best[c, f] == best[c, f - 1]:
            f -= 1
        else:
            c, f = c - 1, f - 1
            taken[c] = facings[f]
    backed = {i for c, i in enumerate(taken) if i is not None and (fits[c, i] > NEAR or not columns[c].named)}
    return [i if i in backed else None for i in taken]

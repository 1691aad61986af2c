"""From a bay's views and its plan to a status for each product, and a product for each gap.

A false `missing` sends staff searching, so it needs proof: the product's place is in a photo, and nothing there could
be that product. Whatever falls short of proof is `check` or `unseen`.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cat2real.audit.aligning import NEAR, SURE, Column, align, columns_by_row, numbering
from cat2real.audit.joining import Sighting, View, areas, shared
from cat2real.audit.plans import Slot
from cat2real.audit.stretches import Spot, Stretch, stretches_of

STATUSES = ("missing", "low", "misplaced", "check", "unplanned", "unseen", "ok")  # what needs fixing comes first
POSSIBLE = 0.35  # the chance with which a pack anywhere in the bay keeps its product from being missing
BESIDE = "beside the planned shelves"


@dataclass
class Finding:
    product: str
    slots: list[Slot] = field(default_factory=list)
    columns: list[tuple[int, Column]] = field(default_factory=list)  # in its places, each with its shelf
    elsewhere: list[tuple[int, Column]] = field(default_factory=list)  # named as it, in other places
    stretches: dict[Slot, Stretch] = field(default_factory=dict)
    status: str = ""
    note: str = ""

    @property
    def seen(self) -> list[tuple[int, Column]]:
        return self.columns + self.elsewhere

    @property
    def packs(self) -> list[Sighting]:
        return [pack for _, column in self.seen for pack in column.packs]

    @property
    def planned(self) -> int | None:
        return sum(slot.wide or 0 for slot in self.slots) or None

    @property
    def planned_packs(self) -> int | None:
        has_heights = any(slot.high for slot in self.slots)
        return sum((slot.wide or 1) * (slot.high or 1) for slot in self.slots) if has_heights else None

    def spots(self) -> list[Spot]:
        """For the report: its packs, or else its empty place."""
        seen = [Spot(pack.photo, pack.pack.box) for pack in self.packs]
        return seen or [stretch.spot for stretch in self.stretches.values() if stretch.spot]


class Gap(NamedTuple):
    spot: Spot
    shelf: int
    product: str


class Findings:
    """All that is known of one bay. `slots` is empty if it has no plan."""

    def __init__(self, views: Sequence[View], slots: Sequence[Slot], step: int | None) -> None:
        self.products = {slot.product: Finding(slot.product) for slot in slots}
        self.gaps, self.unidentified, self.beside = list[Gap](), list[Column](), set[str]()
        self.planned = set(self.products)
        shelves = defaultdict(list)
        for slot in slots:
            self.products[slot.product].slots.append(slot)
            shelves[slot.shelf].append(slot)
        rows = [columns_by_row(view) for view in views]
        self.step, offsets = numbering(rows, slots, step)
        for view, own, offset in zip(views, rows, offsets, strict=True):
            for row in sorted({*own, *(gap.row for gap in view.gaps)}):
                shelf = offset + self.step * row
                gaps = sorted((gap for gap in view.gaps if gap.row == row), key=lambda gap: gap.frame[0])
                self.add_shelf(view, shelf, own.get(row, []), gaps, shelves.get(shelf, []))
            self.find_neighbours(own, offset, shelves.keys() - {None})

    def add_shelf(self, view: View, shelf: int, columns: list[Column], gaps: list[Sighting], slots: list[Slot]) -> None:
        taken = align(columns, slots, self.planned) if columns else []
        here = {slot.product for slot in slots}
        on_plan = [i is not None for column, i in zip(columns, taken, strict=True) if column.named in here]
        has_positions = all(slot.position is not None for slot in slots)
        is_ordered = has_positions or sum(on_plan) >= 0.6 * len(on_plan)  # a list may be in any order
        if not is_ordered:
            taken = [None] * len(columns)
        placed = {slots[i].product for i in taken if i is not None}
        for column, i in zip(columns, taken, strict=True):
            if i is not None:
                self.products[slots[i].product].columns.append((shelf, column))
            elif column.named:
                finding = self.products.setdefault(column.named, Finding(column.named))
                is_anywhere = all(slot.shelf is None for slot in finding.slots)
                is_here = column.named in (placed if has_positions else here)
                (finding.columns if is_here or is_anywhere else finding.elsewhere).append((shelf, column))
            else:
                self.unidentified.append(column)
        stretches = stretches_of(view, columns, gaps, slots, taken) if is_ordered else {}
        for i, stretch in stretches.items():
            known = self.products[slots[i].product].stretches
            known[slots[i]] = stretch if stretch.spot else known.get(slots[i], stretch)
        frames = {i: stretch.frame for i, stretch in stretches.items()}
        short = [i for i in stretches if taken.count(i) < (slots[i].wide or 1)]
        for gap in gaps:
            common = {i: shared(gap.frame[None], frames[i][None])[0, 0] / areas(frames[i]) for i in short}
            owner = max((i for i in short if common[i] > 0), key=lambda i: (i not in taken, common[i]), default=None)
            self.gaps.append(Gap(Spot(gap.photo, gap.pack.box), shelf, "" if owner is None else slots[owner].product))

    def find_neighbours(self, rows: dict[int, list[Column]], offset: int, shelves: Container[int | None]) -> None:
        """The products that stand outside the planned stretch, and so most likely belong to the next bay."""
        planned = [c.frame for own in rows.values() for c in own if (f := self.products.get(c.named)) and f.slots]
        if shelves and planned:
            left, right = min(frame[0] for frame in planned), max(frame[2] for frame in planned)
            self.beside |= {
                column.named
                for row, own in rows.items()
                for column in own
                if offset + self.step * row not in shelves or column.frame[2] < left or column.frame[0] > right
            }

    def everywhere(self, product: str) -> list[Spot]:
        """Its packs, in every photo that shows them."""
        return [Spot(photo, box) for pack in self.products[product].packs for photo, box in pack.copies]

    def judge(self, known: Container[str], is_whole: bool) -> None:
        """`known` has the products with a packshot. Unless the photos are whole, a list proves nothing missing."""
        listed = [finding for finding in self.products.values() if finding.slots and finding.product in known]
        is_whole &= sum(not finding.seen for finding in listed) <= max(3, len(listed) / 3) and any(
            f.seen for f in listed
        )
        for finding in self.products.values():
            if finding.product not in known:
                finding.status, finding.note = "unseen", "it has no packshot"
            elif not finding.slots:
                finding.status, finding.note = self.off_plan(finding)
            elif finding.columns:
                finding.status, finding.note = in_its_place(finding)
            elif finding.elsewhere:
                shelves = " and ".join(map(str, dict.fromkeys(shelf for shelf, _ in finding.elsewhere)))
                is_sure = are_sure(finding.elsewhere) and not any(s.unidentified for s in finding.stretches.values())
                finding.status, finding.note = "misplaced" if is_sure else "check", f"it is on shelf {shelves}"
            else:
                finding.status, finding.note = self.absent(finding, is_whole)

    def off_plan(self, finding: Finding) -> tuple[str, str]:
        if not are_sure(finding.seen):
            return "check", "one pack looks like it" + (f", {BESIDE}" if finding.product in self.beside else "")
        return ("unplanned", BESIDE if finding.product in self.beside else "") if self.planned else ("ok", "")

    def absent(self, finding: Finding, is_whole: bool) -> tuple[str, str]:
        shown = [stretch for stretch in finding.stretches.values() if stretch.spot]
        is_placeless = all(slot.shelf is None for slot in finding.slots)
        if not (is_whole if is_placeless else len(shown) == len(set(finding.slots))):
            return "unseen", "the photos do not show its place"
        if any(stretch.unidentified for stretch in shown):
            return "check", "a pack in its place is not recognised"
        if is_placeless:
            others = self.unidentified + [column for other in self.products.values() for _, column in other.seen]
            doubtful = [c for c in others if c.fit(finding.product) > NEAR and c.front.prediction.chance > POSSIBLE]
        else:
            doubtful = [
                c for c in self.unidentified if c.nearest == finding.product and c.front.prediction.chance > POSSIBLE
            ]
        if doubtful:
            return "check", "a pack that could be it is not recognised surely"
        return "missing", ""


def are_sure(columns: Sequence[tuple[int, Column]]) -> bool:
    chances = [column.front.prediction.chance for _, column in columns if not column.front.is_cut]
    return len(chances) > 1 or max(chances, default=0) >= SURE


def in_its_place(finding: Finding) -> tuple[str, str]:
    if not any(column.named == finding.product for _, column in finding.columns):
        return "check", "a pack in its place looks like it, but not surely"
    lacking, stretches = (finding.planned or 0) - len(finding.seen), finding.stretches.values()
    renamed = [c.front.prediction.matches[0] for _, c in finding.columns if c.named not in ("", finding.product)]
    if renamed and lacking + len(renamed) > 0:
        return "check", f"a pack in its place may be {renamed[0].name or renamed[0].product_id}"
    if lacking <= 0 and len(finding.packs) >= 0.75 * (finding.planned_packs or 0):
        return "ok", ""
    if any(stretch.unidentified for stretch in stretches):
        return "check", "a pack in its place is not recognised, so it may be low"
    if sum(bool(stretch.spot) for stretch in stretches) < len(
        {slot for slot in finding.slots if slot.shelf is not None}
    ):
        return "check", "the photos do not show all of its place, so it may be low"
    return "low", "" if lacking > 0 else f"{len(finding.packs)} of {finding.planned_packs} packs in its stacks"

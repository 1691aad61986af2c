"""From a bay's views and its plan to a status for each product, and a product for each gap.

A false `missing` sends staff searching, so it needs proof: the product's place is in a photo, and nothing there could
be that product. Whatever falls short of proof is `check` or `unseen`.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cat2real.audit.aligning import NEAR, SURE, Column, align, columns_by_row, numbering
from cat2real.audit.joining import Sighting, View, shared
from cat2real.audit.plans import Slot
from cat2real.audit.stretches import Spot, Stretch, in_any_order, stretches_of
from cat2real.shelves.layout import areas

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
    def is_placeless(self) -> bool:
        """Whether no plan gives it a shelf."""
        return all(slot.shelf is None for slot in self.slots)

    @property
    def is_in_view(self) -> bool:
        """Whether the photos show all of its planned places."""
        return all(slot in self.stretches and self.stretches[slot].spot for slot in self.slots)

    @property
    def has_unidentified(self) -> bool:
        return any(stretch.unidentified for stretch in self.stretches.values())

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
        here = {slot.product: i for i, slot in enumerate(slots)}
        placed = {slots[i].product for i in taken if i is not None}
        has_positions = all(slot.position is not None for slot in slots)
        if has_positions or all(column.named in placed for column in columns if column.named in here):
            stretches = stretches_of(view, columns, gaps, slots, taken)
        else:  # the plan's rows are not in the shelf's order
            taken, stretches = [here.get(column.named) for column in columns], in_any_order(columns, gaps, slots)
        for column, i in zip(columns, taken, strict=True):
            if i is not None:
                self.products[slots[i].product].columns.append((shelf, column))
            elif column.named:
                finding = self.products.setdefault(column.named, Finding(column.named))
                belongs = column.named in placed or finding.is_placeless
                (finding.columns if belongs else finding.elsewhere).append((shelf, column))
            else:
                self.unidentified.append(column)
        for i, stretch in stretches.items():
            known = self.products[slots[i].product].stretches
            known[slots[i]] = stretch if stretch.spot else known.get(slots[i], stretch)
        short = {i: stretch.frame for i, stretch in stretches.items() if taken.count(i) < (slots[i].wide or 1)}
        for gap in gaps:
            covered = {i: shared(gap.frame[None], frame[None])[0, 0] / areas(frame) for i, frame in short.items()}
            owner = max((i for i in short if covered[i] > 0), key=lambda i: (i not in taken, covered[i]), default=None)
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
        absent = sum(not finding.seen for finding in listed)
        is_whole = is_whole and absent < len(listed) and absent <= max(3, len(listed) / 3)
        for finding in self.products.values():
            if finding.product not in known:
                finding.status, finding.note = "unseen", "it has no packshot"
            elif not finding.slots:
                finding.status, finding.note = self.off_plan(finding)
            elif finding.columns:
                finding.status, finding.note = in_its_place(finding)
            elif finding.elsewhere:
                finding.status, finding.note = out_of_place(finding)
            else:
                finding.status, finding.note = self.absent(finding, is_whole)

    def drop_plan(self) -> None:
        """For a plan that was only an earlier audit's layout: it has told what has gone, and is no target."""
        for finding in self.products.values():
            if finding.seen and finding.status != "ok":
                is_sure = are_sure(
                    [(shelf, column) for shelf, column in finding.seen if column.named == finding.product]
                )
                finding.status, finding.note = ("ok", "") if is_sure else ("check", "a pack looks like it")
            finding.slots = []

    def off_plan(self, finding: Finding) -> tuple[str, str]:
        if not are_sure(finding.seen):
            return "check", "one pack looks like it" + (f", {BESIDE}" if finding.product in self.beside else "")
        return ("unplanned", BESIDE if finding.product in self.beside else "") if self.planned else ("ok", "")

    def absent(self, finding: Finding, is_whole: bool) -> tuple[str, str]:
        if not (is_whole if finding.is_placeless else finding.is_in_view):
            return "unseen", "the photos do not show its place"
        if finding.has_unidentified:
            return "check", "a pack in its place is not recognised"
        alike = [column for column in self.unidentified if column.nearest == finding.product]
        if finding.is_placeless:  # then a pack that is named as its sibling could be it, wherever it stands
            alike += [c for other in self.products.values() for _, c in other.seen if c.fit(finding.product) > NEAR]
        if any(column.front.prediction.chance > POSSIBLE for column in alike):
            return "check", "a pack that could be it is not recognised surely"
        return "missing", ""


def are_sure(columns: Sequence[tuple[int, Column]]) -> bool:
    chances = [column.front.prediction.chance for _, column in columns if not column.front.is_cut]
    return len(chances) > 1 or max(chances, default=0) >= SURE


def where_else(finding: Finding) -> str:
    shelves = " and ".join(map(str, dict.fromkeys(shelf for shelf, _ in finding.elsewhere)))
    return f"{len(finding.elsewhere)} of its facings are out of place, on shelf {shelves}" if shelves else ""


def out_of_place(finding: Finding) -> tuple[str, str]:
    is_sure = are_sure(finding.elsewhere) and not finding.has_unidentified
    return "misplaced" if is_sure else "check", where_else(finding)


def in_its_place(finding: Finding) -> tuple[str, str]:
    if not any(column.named == finding.product for _, column in finding.columns):
        return "check", "a pack in its place looks like it, but not surely"
    lacking = (finding.planned or 0) - len(finding.columns)
    renamed = [c.front.prediction.matches[0] for _, c in finding.columns if c.named not in ("", finding.product)]
    if renamed and lacking + len(renamed) > 0:
        return "check", f"a pack in its place may be {renamed[0].name or renamed[0].product_id}"
    if lacking <= 0 and len(finding.packs) >= 0.75 * (finding.planned_packs or 0):
        return "ok", where_else(finding)
    if finding.elsewhere:
        return out_of_place(finding)
    if finding.has_unidentified:
        return "check", "a pack in its place is not recognised, so it may be low"
    if not (finding.is_placeless or finding.is_in_view):
        return "check", "the photos do not show all of its place, so it may be low"
    return "low", "" if lacking > 0 else f"{len(finding.packs)} of {finding.planned_packs} packs in its stacks"

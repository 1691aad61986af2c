"""A plan, or planogram, from a retailer's spreadsheet: which product belongs where, and how many of it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

from cat2real.data.tables import HEADER_WITHIN, clean_id
from cat2real.data.tables.columns import USUAL, our_names, plain
from cat2real.data.tables.ids import barcode_key, bare_ids, catalog_spellings
from cat2real.data.tables.reading import PLAINLY, Reading
from cat2real.data.tables.sheets import Sheet, open_sheets
from cat2real.errors import UserError
from cat2real.feedback import note

NUMBER, FACINGS = "(no|nr|num|number|id)?", "(no|nr|number)?(of)?(planned)?(facings?|faces|fronts?|units?)"
COLUMNS = {  # as `plain` spells them
    "product_id": f"productid|(product|item|article|art)(no|nr|number|code)|{USUAL['product_id']}",
    "name": f"name|product|item|(product|item|article)?description|{USUAL['name']}",
    "bay": f"(bay|fixture|segment|module|section)(name|{NUMBER})",
    "shelf": f"(shelf|shelfrow|row|level|shelflevel){NUMBER}(from(the)?(top|floor|bottom))?",
    "position": f"(shelf)?(position|pos|location|sequence|seq|slot){NUMBER}(onshelf|fromleft)?",
    "wide": f"({FACINGS})?(wide|across|horizontal)({FACINGS})?|hfacings|facings?[wh]idth|facings?w",
    "high": f"({FACINGS})?(high|vertical|stack(ed)?)({FACINGS})?|vfacings|facings?h(eight)?",
    "facings": FACINGS,
}
HEADING = re.compile(r"(?:shelf|row|level)\W*(\d+)\W*(\(.*\))?", re.IGNORECASE)
TOTAL = re.compile(r"\b((sub|grand )?-?totals?|sum|summe|summa|totale?|totaal|totalt|gesamt)\b", re.IGNORECASE)


class Slot(NamedTuple):
    product: str
    shelf: int | None = None
    position: float | None = None
    wide: int | None = None
    high: int | None = None
    name: str = ""  # for a product that the catalog lacks


Plan = dict[str, list[Slot]]  # by the bay's name as `bay_key` spells it; under "" if it holds for every bay


def bay_key(name: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)", "", plain(name)) or name


def slots_for(plan: Plan, bay: str) -> list[Slot] | None:
    """A plan's bay 3 is also the folder bay-03, or the photo 3.jpg."""
    names = bay_key(bay), bay_key(Path(bay).stem)
    keys = [*names, names[1].removeprefix("bay"), f"bay{names[1]}", ""]
    return next((plan[key] for key in keys if key in plan), None)


def read_plan(path: Path, ids: Collection[str], barcodes: Mapping[str, str], reading: Reading = PLAINLY) -> Plan:
    """`barcodes` leads from `barcode_key` to the catalog's ids."""
    if not path.is_file():
        raise UserError(f"{path}: there is no such plan")
    sheets, reader = open_sheets(path, reading.encoding), PlanReader(path, ids, barcodes, reading)
    tables = [(sheet, *header) for sheet in sheets if (header := reader.header_of(sheet))]
    if not any(sheet.name for sheet in sheets):  # one text, under each delimiter
        tables = sorted(tables, key=lambda table: -len(table[2]))[:1]
    plan: Plan = defaultdict(list)
    for sheet, line, names in tables:
        for bay, slot in reader.slots(sheet, line, names):
            plan[bay_key(bay or (sheet.name if len(tables) > 1 else ""))].append(slot)
    if not tables:
        plan[""] = [Slot(reader.product([text], line)) for line, text in bare_ids(path, sheets, {*ids, *barcodes})]
    catalog_spellings(reader.lines, ids, path)  # which refuses an id that has lost its zeros
    listed = {slot.product for slots in plan.values() for slot in slots}
    if listed.isdisjoint(ids):
        raise UserError(f"{path} names no product of the catalog: give it a column product_id or barcode")
    if unknown := sorted(listed.difference(ids)):
        note(f"{path}: {len(unknown)} products have no packshot in the index: {', '.join(unknown[:20])}")
    return {bay: in_order(slots) for bay, slots in plan.items()}


def in_order(slots: list[Slot]) -> list[Slot]:
    """Shelf by shelf, from the left. A row that names the same place again is left out."""
    once = {slot if slot.position is not None or slot.wide is None else i: slot for i, slot in enumerate(slots)}
    return sorted(once.values(), key=lambda slot: (slot.shelf or 0, slot.position or 0))


class PlanReader:
    def __init__(self, path: Path, ids: Collection[str], barcodes: Mapping[str, str], reading: Reading) -> None:
        self.path, self.ids, self.barcodes, self.reading = path, ids, barcodes, reading
        self.lines: list[tuple[int, str]] = []  # each with its product

    def names_of(self, header: Sequence[str]) -> list[str]:
        usual = [
            next((n for n, form in COLUMNS.items() if re.fullmatch(form, plain(c))), "") if c else "" for c in header
        ]
        mapped = our_names(header, self.reading.columns)
        return [own if own in COLUMNS else other for own, other in zip(mapped, usual, strict=True)]

    def header_of(self, sheet: Sheet) -> tuple[int, list[str]] | None:
        """Its last line, and our name for each column. A second line may divide Facings into Wide, High and Deep."""
        rows = [cells for _, cells in zip(range(HEADER_WITHIN), sheet.loose_rows(), strict=False)]
        for line, (cells, below) in enumerate(pairwise([*rows, list[str]()]), 1):
            if any(cell in self.ids for cell in cells):
                return None
            if "product_id" in (names := self.names_of(cells)):
                if "wide" not in (lower := self.names_of(below)):
                    return line, names
                return line + 1, [low or up for up, low in zip_longest(names, lower, fillvalue="")]
        return None

    def slots(self, sheet: Sheet, header_line: int, names: list[str]) -> Iterator[tuple[str, Slot]]:
        """An empty bay or shelf is the one above, as in a merged cell. A row such as `Shelf 2` heads those below."""
        bay, shelf = "", None
        for line, cells in enumerate(sheet.rows(), 1):
            filled = [cell for cell in cells if cell]
            row = {name: cell for name, cell in reversed(list(zip(names, cells, strict=False))) if cell}
            codes = [cell for name, cell in zip(names, cells, strict=False) if name == "product_id" and cell]
            is_known = any(code in self.ids or barcode_key(code) in self.barcodes for code in codes)
            if len(filled) == 1 and (heading := HEADING.fullmatch(filled[0])):
                shelf = int(heading[1])
                continue
            is_header = line <= header_line or "product_id" in self.names_of(codes)
            is_remark = len(filled) == 1 and " " in filled[0] and "bay" not in row
            if is_header or (not is_known and (is_remark or any(map(TOTAL.search, filled)))):
                continue
            bay, shelf = row.get("bay", bay), self.shelf(row["shelf"], line) if "shelf" in row else shelf
            if codes and self.number(row, line, "wide", "facings") != 0:
                yield bay, self.slot(row, self.product(codes, line), shelf, line)
            elif "name" in row and not codes:
                note(f"{self.path}, row {line}: {row['name']} has no id, and is left out")

    def slot(self, row: dict[str, str], product: str, shelf: int | None, line: int) -> Slot:
        counts = self.number(row, line, "wide", "facings"), self.number(row, line, "high")
        wide, high = (round(count) if count else None for count in counts)
        return Slot(product, shelf, self.number(row, line, "position"), wide, high, row.get("name", ""))

    def product(self, codes: list[str], line: int) -> str:
        cleaned = [clean_id(code.removeprefix("'"), self.path, line) for code in codes]
        known = (code if code in self.ids else self.barcodes.get(barcode_key(code)) for code in cleaned)
        self.lines.append((line, product := next(filter(None, known), cleaned[0])))
        return product

    def shelf(self, cell: str, line: int) -> int:
        if not re.match("#[A-Z]", cell) and (digits := re.search(r"\d+", cell)):  # and not #DIV/0!
            return int(digits[0])
        if letter := re.fullmatch(r"(?:shelf\W*)?([a-z])", cell.casefold()):
            return ord(letter[1]) - ord("a") + 1
        raise UserError(f"{self.path}, row {line}: the shelf is {cell!r}; number the shelves from 1")

    def number(self, row: dict[str, str], line: int, *names: str) -> float | None:
        if not (cell := next((row[name] for name in names if name in row), "").strip("-– ")):
            return None
        if not re.fullmatch(r"\d{1,3}([.,]\d+)?", cell):
            raise UserError(f"{self.path}, row {line}: {names[-1]} is {cell!r}; write a number below 1,000")
        return float(cell.replace(",", "."))

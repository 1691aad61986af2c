"""Lists of product ids: --only, --exclude-products and --subset, and the same from Python."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from cat2real.data.tables import clean_id, find_table
from cat2real.data.tables.reading import PLAINLY, Reading
from cat2real.data.tables.sheets import Sheet, open_sheets
from cat2real.errors import UserError
from cat2real.feedback import note


def read_ids(path: Path, known: Iterable[str], reading: Reading = PLAINLY) -> set[str]:
    """Bare ids, or a table with a product_id column."""
    sheets, ids = open_sheets(path, reading.encoding), set(known)
    firsts = (next(filter(any, sheet.loose_rows()), []) for sheet in sheets)
    starts_with_ids = any(cells and ids.issuperset(filter(None, cells)) for cells in firsts)  # one may be called SKU-8
    if table := None if starts_with_ids else find_table(path, sheets, ["product_id"], reading):
        rows = [(row.line, row.values["product_id"]) for row in table.rows()]
    else:
        rows = bare_ids(path, sheets, ids)
    return match_ids(rows, ids, path)


def bare_ids(path: Path, sheets: list[Sheet], known: set[str]) -> list[tuple[int, str]]:
    """One id on each line, or all of them on one line. Anything else has columns, and we cannot tell which is meant."""
    readings = [
        [(line, [c for c in cells if c]) for line, cells in enumerate(s.loose_rows(), 1) if any(cells)] for s in sheets
    ]
    rows = max(readings, key=lambda rows: sum(cell in known for _, cells in rows for cell in cells), default=[])
    if len(rows) > 1 and (wide := [line for line, cells in rows if len(cells) > 1]):
        raise UserError(
            f"{path}, row {wide[0]}: this has several columns, and none is called product_id. "
            "List one id on each line, or name their column with --columns product_id=YOURS"
        )
    return [(line, cell) for line, cells in rows for cell in cells]


def match_ids(rows: Iterable[tuple[int, object]], known: Collection[str], source: Path | str) -> set[str]:
    """The ids as the catalog spells them. Those that it lacks are kept, and named."""
    cleaned = [(line, clean_id(str(text).strip(), source, line)) for line, text in rows]
    spelt = catalog_spellings(cleaned, known, source)
    listed = {spelt.get(text, text) for _, text in cleaned if text}
    if listed.isdisjoint(known):
        raise UserError(f"{source} names no product of the catalog: list one product id on each line")
    if unknown := sorted(listed.difference(known)):
        note(f"{source}: {len(unknown)} ids are not in the catalog: {', '.join(unknown[:20])}")
    return listed


def catalog_spellings(rows: Iterable[tuple[int, str]], known: Iterable[str], source: Path | str) -> dict[str, str]:
    """For the barcodes that the catalog has in another length. Any other id that has changed its zeros stops us."""

    def as_number(text: str) -> str:
        return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", text)

    ids = set(known)
    strangers = [(line, text) for line, text in rows if text not in ids]
    numbers = {as_number(text): text for text in sorted(ids)} if strangers else {}
    spelt = {text: numbers[as_number(text)] for _, text in strangers if as_number(text) in numbers}
    for line, text in strangers:
        if text in spelt and not (is_gtin(text) and is_gtin(spelt[text])):
            raise UserError(
                f"{source}, row {line}: the id {text} is {spelt[text]} in the catalog. "
                "A spreadsheet has most likely changed the zeros in one of them. "
                "Export again with that column formatted as text"
            )
    return spelt


def is_gtin(text: str) -> bool:
    """EAN-8, UPC-A, EAN-13 or GTIN-14, with the right check digit."""
    if not re.fullmatch(r"[0-9]{8}|[0-9]{12,14}", text):
        return False
    return sum(int(digit) * (3 if i % 2 else 1) for i, digit in enumerate(reversed(text))) % 10 == 0


def barcode_key(text: str) -> str:
    """A barcode is the same with any number of leading zeros. Other text gives nothing."""
    digits = re.sub(r"[\s'-]", "", text)
    return digits.lstrip("0") if re.fullmatch(r"[0-9]{6,14}", digits) else ""

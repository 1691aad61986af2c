"""Tables as spreadsheets and databases save them: find the header, and give each row under our column names."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cat2real.data.images.folders import IMAGE_NAME
from cat2real.data.tables.columns import BOX, COLUMNS, candidates, our_names
from cat2real.data.tables.reading import PLAINLY, Reading
from cat2real.data.tables.sheets import Sheet, open_sheets
from cat2real.data.tables.workbooks import WORKBOOKS
from cat2real.errors import UserError
from cat2real.feedback import note

HEADER_WITHIN = 50  # rows
Known = Callable[[Sequence[str]], Sequence[str] | None]  # gives the --columns of a header that it recognises


class Row(NamedTuple):
    line: int  # its number, as a spreadsheet shows it
    values: dict[str, str]  # under our names
    cells: list[str]  # under the table's header


class Table(NamedTuple):
    path: Path
    sheet: Sheet
    header_line: int
    header: list[str]
    names: list[str]  # ours for each column, or ""

    def rows(self) -> Iterator[Row]:
        width = len(self.header)
        for line, cells in islice(enumerate(self.sheet.rows(), 1), self.header_line, None):
            if any(cells[width:]):
                raise UserError(
                    f"{self.path}, row {line}: more cells than the header has columns. "
                    "Put quotes around values that contain the delimiter"
                )
            if any(cells) and cells != self.header:
                cells = cells[:width] + [""] * (width - len(cells))
                values = {name: cell for name, cell in zip(self.names, cells, strict=True) if name}
                if "product_id" in values:
                    values["product_id"] = clean_id(values["product_id"], self.path, line)
                yield Row(line, values, cells)


def read_table(path: Path, required: Sequence[str], reading: Reading = PLAINLY) -> Iterator[Row]:
    return open_table(path, required, reading).rows()


def open_table(
    path: Path,
    required: Sequence[str],
    reading: Reading = PLAINLY,
    optional: Sequence[str] = (),
    known: Known | None = None,
) -> Table:
    """The `required` and `optional` columns are also looked for under their usual names."""
    sheets = open_sheets(path, reading.encoding)
    if table := find_table(path, sheets, required, reading, optional, known):
        return table
    for sheet in sheets:
        first = next(filter(any, sheet.loose_rows()), [])
        if len(first) > 1 and any(map(IMAGE_NAME.search, first)):
            return without_header(path, sheet, first, required)
    lines = (cells for sheet in sheets for cells in islice(sheet.loose_rows(), HEADER_WITHIN))
    header = max(lines, key=lambda cells: sum(map(bool, cells)), default=[])
    names = our_names(header, reading.columns)
    missing = [name for name in required if name not in names and not candidates(name, header, names)] or required
    found = ", ".join(filter(None, header))[:2000] or "none"
    raise UserError(
        f"{path} has no column {' or '.join(missing)}. Columns found: {found}. "
        f"Rename yours, or map it with --columns {missing[0]}=YOURS"
    )


def without_header(path: Path, sheet: Sheet, first: list[str], required: Sequence[str]) -> Table:
    """Only SKU-110K's layout is known, in which the photo's size shows that the numbers are corners."""
    numbers = [float(cell) for cell in first[1:5] + first[6:] if re.fullmatch(r"\d+(\.\d+)?", cell)]
    if (
        len(first) == 8
        and len(numbers) == 6
        and numbers[0] < numbers[2] <= numbers[4]
        and numbers[1] < numbers[3] <= numbers[5]
    ):
        header = ["image", *BOX, "class", "image_width", "image_height"]
        note(f"{path} has no header, and is read as {','.join(header)}")
        return Table(path, sheet, 0, header, ["image", *BOX, "product_id" if "product_id" in required else "", "", ""])
    raise UserError(
        f"{path} has no header: add a first line that names its {len(first)} columns, with {', '.join(required)} "
        "among them, and x1, y1, x2, y2 or x, y, w, h for a box"
    )


def find_table(
    path: Path,
    sheets: list[Sheet],
    required: Sequence[str],
    reading: Reading,
    optional: Sequence[str] = (),
    known: Known | None = None,
) -> Table | None:
    """The header is the first row that names the required columns; one with our own names goes before others."""
    fits = []
    for sheet in sheets:
        for line, header in enumerate(islice(sheet.loose_rows(), HEADER_WITHIN), 1):
            names = our_names(header, reading.columns)
            if known and (usual := known(header)):
                usual_names = our_names(header, usual)
                names = [
                    name or ("" if other in names else other) for name, other in zip(names, usual_names, strict=True)
                ]
            if all(name in names or candidates(name, header, names) for name in required):
                fits.append(Table(path, sheet, line, header, names))
    if not fits:
        return None
    table = min(fits, key=lambda fit: (not set(required) <= set(fit.names), fit.header_line, -len(fit.header)))
    if path.suffix.casefold() in WORKBOOKS and len({fit.sheet for fit in fits}) > 1:
        raise UserError(f"{path}: several worksheets have the columns {' and '.join(required)}. Keep only one of them")
    if twice := [name for name in COLUMNS if table.names.count(name) > 1]:
        raise UserError(f"{path}, row {table.header_line}: two columns are called {twice[0]}; remove one")
    return with_usual_names(table, required, optional)


def with_usual_names(table: Table, required: Sequence[str], optional: Sequence[str]) -> Table:
    names, chosen = list(table.names), []
    for name in (*required, *optional):
        fits = [] if name in names else candidates(name, table.header, names)
        if len(fits) > 1 and name in required:
            found = [table.header[i] for i in fits]
            raise UserError(
                f"{table.path}: {name} could be the column {' or '.join(found)}. "
                f"Choose with --columns {name}={found[0]}"
            )
        if len(fits) == 1:
            names[fits[0]] = name
            chosen.append(f"{table.header[fits[0]]} as {name}")
    if chosen:
        note(f"{table.path}: reading the column {', '.join(chosen)}")
    return table._replace(names=names)


def clean_id(text: str, path: Path | str, line: int) -> str:
    if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+|\d[.,]\d+[eE]\d+", text):
        raise UserError(
            f"{path}, row {line}: the id {text} has lost its digits, most likely to a "
            "spreadsheet. Export again with that column formatted as text"
        )
    return unicodedata.normalize("NFC", text)

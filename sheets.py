"""Tables as spreadsheets and databases save them, and tables that spreadsheets can open safely."""

import argparse
import csv
import io
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from cli import UserError, note, whole_file

BOX = ("x1", "y1", "x2", "y2")
COLUMNS = ("product_id", "image", "category", "name", "primary", "split", "group", *BOX, "caption")
DELIMITERS = ",;\t"
Row = dict[str, str]


def add_columns_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        action="append",
        metavar="OURS=YOURS[,...]",
        help="what your tables call a column, as in product_id=GTIN,image=File",
    )


def read_text(path: Path) -> str:
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10).best()
    if text is None or "\0" in str(text):
        raise UserError(f"{path} is not a text table: save it as CSV in UTF-8")
    return str(text)


def read_table(path: Path, required: Sequence[str], columns: Sequence[str] | None = None) -> Iterator[tuple[int, Row]]:
    """Yield each data row's number, as a spreadsheet shows it, and its cells under our column names."""
    text = read_text(path)
    found = find_header(text, required, columns)
    if found is None:
        lines = (cells for delimiter in DELIMITERS for cells in first_rows(text, delimiter))
        names = max(lines, key=lambda cells: sum(map(bool, cells)), default=[])
        missing = [name for name in required if name not in our_names(names, columns)]
        raise UserError(
            f"{path} has no column {' or '.join(missing or required)}. Columns found: "
            f"{', '.join(filter(None, names)) or 'none'}. Rename yours, or map it with "
            f"--columns {(missing or required)[0]}=YOURS"
        )
    delimiter, number, header = found
    names = our_names(header, columns)
    if twice := [name for name in COLUMNS if names.count(name) > 1]:
        raise UserError(f"{path}, row {number}: two columns are called {twice[0]}; remove one")
    try:
        for cells in islice(split_rows(text, delimiter, strict=True), number, None):
            number += 1
            if any(cells[len(names) :]):
                raise UserError(
                    f"{path}, row {number}: more cells than the header has columns. "
                    f"Put quotes around values that contain {delimiter!r}"
                )
            if any(cells) and cells != header:
                cells += [""] * (len(names) - len(cells))
                row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
                if "product_id" in row:
                    row["product_id"] = clean_id(row["product_id"], path, number)
                yield number, row
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: a quote is out of place ({error})") from None


def find_header(text: str, required: Sequence[str], columns: Sequence[str] | None) -> tuple[str, int, list[str]] | None:
    """The header is the first row that, under some delimiter, names the required columns."""
    fits = [
        (delimiter, number, cells)
        for delimiter in DELIMITERS
        for number, cells in enumerate(first_rows(text, delimiter), 1)
        if set(required) <= set(our_names(cells, columns))
    ]
    return min(fits, key=lambda fit: fit[1], default=None)


def first_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    return islice(split_rows(text[:65536], delimiter), 50)


def split_rows(text: str, delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    for cells in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict):
        yield [cell.strip() for cell in cells]


def our_names(header: list[str], columns: Sequence[str] | None) -> list[str]:
    """Our name for each column, or "" for the others. A mapped column wins over one of our name."""
    ours = {plain(name): name for name in COLUMNS}
    mapped = {}
    for pair in ",".join(columns).split(",") if columns else ():
        name, _, yours = pair.partition("=")
        if plain(name) not in ours or not plain(yours):
            raise UserError(f"--columns {pair}: write OURS=YOURS, where OURS is one of {', '.join(COLUMNS)}")
        mapped[plain(yours)] = ours[plain(name)]
    keys = [plain(cell) for cell in header]
    taken = {mapped[key] for key in keys if key in mapped}
    return [mapped.get(key) or ("" if ours.get(key) in taken else ours.get(key, "")) for key in keys]


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def clean_id(text: str, path: Path, number: int) -> str:
    if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+|\d[.,]\d+[eE]\d+", text):
        raise UserError(
            f"{path}, row {number}: the id {text} has lost its digits, most likely to a "
            "spreadsheet. Export again with that column formatted as text"
        )
    return unicodedata.normalize("NFC", text)


def refuse_altered_ids(rows: Iterable[tuple[int, str]], known: Iterable[str], path: Path | str) -> None:
    """Stop at an id that is unknown as written, but equals a known one when read as a number."""

    def as_number(text: str) -> str:
        return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", text)

    ids = set(known)
    numbers = {as_number(text): text for text in sorted(ids)}
    for number, text in rows:
        if text not in ids and as_number(text) in numbers:
            raise UserError(
                f"{path}, row {number}: the id {text} is {numbers[as_number(text)]} in the catalog. "
                "A spreadsheet has most likely changed the zeros in one of them. "
                "Export again with that column formatted as text"
            )


def read_ids(path: Path, known: Iterable[str], columns: Sequence[str] | None = None) -> set[str]:
    """A list of products: bare ids, or a table with a product_id column."""
    text, ids = read_text(path), set(known)
    if find_header(text, ["product_id"], columns):
        rows = [(number, row["product_id"]) for number, row in read_table(path, ["product_id"], columns)]
    else:
        rows = []
        for number, line in enumerate(text.splitlines(), 1):
            whole = clean_id(line.strip().strip('"'), path, number)
            cells = [whole] if whole in ids else re.split(f"[{DELIMITERS}]", line)
            rows += [(number, clean_id(cell.strip().strip('"'), path, number)) for cell in cells]
    refuse_altered_ids(rows, ids, path)
    listed = {text for _, text in rows if text}
    if not listed & ids:
        raise UserError(f"{path} names no product of the catalog: list one product id on each line")
    if unknown := sorted(listed - ids):
        note(f"{path}: {len(unknown)} ids are not in the catalog: {', '.join(unknown[:20])}")
    return listed


@contextmanager
def write_table(path: Path | None, header: Sequence[str]) -> Iterator[Callable[[Iterable[object]], object]]:
    """Yield a function that writes a row, to `path` or to standard output."""
    if path is None:
        yield row_writer(sys.stdout, header)
    else:
        with whole_file(path) as scratch, scratch.open("w", newline="", encoding="utf-8", errors="replace") as file:
            yield row_writer(file, header)


def row_writer(file: TextIO, header: Sequence[str]) -> Callable[[Iterable[object]], object]:
    writer = csv.writer(file)
    writer.writerow(header)
    return lambda cells: writer.writerow(map(as_text, cells))


def as_text(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from running the text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

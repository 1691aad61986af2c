"""From a file to rows of cells: delimited text, a workbook, or a product feed in XML."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from cat2real.data.images.folders import IMAGE_NAME
from cat2real.data.tables.reading import check_size, read_text
from cat2real.data.tables.workbooks import WORKBOOKS, worksheets
from cat2real.errors import UserError

DELIMITERS = ",;\t"
GOOGLE = "base.google.com/ns/"  # its g:id and g:title win over an entry's own
MAX_LINE = 10_000_000  # characters
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))


class Sheet(NamedTuple):
    """One way to read a file: a worksheet, or the text under one delimiter."""

    rows: Callable[[], Iterator[list[str]]]
    loose_rows: Callable[[], Iterator[list[str]]]  # forgiving, since this may be the wrong way
    name: str = ""  # of a worksheet


def open_sheets(path: Path, code_page: str | None = None) -> list[Sheet]:
    check_size(path)
    if path.suffix.casefold() in WORKBOOKS:
        return [Sheet(rows, rows, name) for name, rows in worksheets(path).items()]
    if path.suffix.casefold() == ".xml":
        items = feed_rows(path)
        return [Sheet(items.__iter__, items.__iter__)]
    text = read_text(path, code_page)
    if any(line.end() - line.start() > MAX_LINE for line in lines_of(text)):
        raise UserError(f"{path} has a line of over {MAX_LINE // 10**6} million characters, so it is not a table")
    return [
        Sheet(partial(checked_rows, path, text, delimiter), partial(split_rows, text, delimiter))
        for delimiter in DELIMITERS
    ]


def lines_of(text: str) -> Iterator[re.Match[str]]:
    return re.finditer(r"[^\r\n]+(?:\r\n|\r|\n)?|\r\n|\r|\n", text)


def split_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    with suppress(csv.Error):  # under the wrong delimiter, a quote may never be closed
        for cells in csv.reader((line[0] for line in lines_of(text)), delimiter=delimiter, skipinitialspace=True):
            yield [cell.strip() for cell in cells]


def checked_rows(path: Path, text: str, delimiter: str) -> Iterator[list[str]]:
    """Stop at a quote that is out of place, even where a later one happens to close it."""
    taken: list[str] = []  # the lines of the current row

    def lines() -> Iterator[str]:
        for line in lines_of(text):
            taken.append(line[0])
            yield line[0]

    number, width = 1, 0
    try:
        for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if len(taken) > 1 and swallows_rows(taken, cells, delimiter):
                raise csv.Error(f"it joins {len(taken)} lines that look like rows")
            if len(cells) < width and any(cells) and not taken[-1].endswith(("\n", "\r")):
                raise UserError(f"{path} ends within row {number}, so it has been cut off: export it again")
            yield [cell.strip() for cell in cells]
            width = len(cells) if number > 1 else 0  # of a row of data: some writers leave out empty last cells
            taken.clear()
            number += 1
    except csv.Error as error:
        raise UserError(
            f'{path}, row {number}: a quote is out of place ({error}). Remove it, or write the cell as "12"" pizza"'
        ) from None


def swallows_rows(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Whether a cell of several lines is really several rows: each is as wide as the table, or one names an image."""
    pieces = [line.rstrip("\r\n").split(delimiter) for line in lines if line.strip()]
    if len(cells) > 1 and all(len(piece) == len(cells) for piece in pieces):
        return True
    inside = (line.split(delimiter) for cell in cells if "\n" in cell or "\r" in cell for line in cell.splitlines())
    beside_other_text = (names for names in inside if not all(IMAGE_NAME.search(name) for name in names if name))
    return any(IMAGE_NAME.search(name.strip()) for names in beside_other_text for name in names if len(names) > 1)


def feed_rows(path: Path) -> list[list[str]]:
    """The items of an RSS or Atom feed, as Google Merchant Center takes it. A repeated element is joined by |."""
    items = []
    try:
        for _, element in ElementTree.iterparse(path):
            if element.tag.rpartition("}")[2] in ("item", "entry"):
                item: dict[str, list[str]] = {}
                googles = {child.tag.rpartition("}")[2] for child in element if GOOGLE in child.tag}
                for child in element:
                    if (name := child.tag.rpartition("}")[2]) not in googles or GOOGLE in child.tag:
                        item.setdefault(name, []).append((child.text or "").strip())
                items.append(item)
                element.clear()
    except ElementTree.ParseError as error:
        raise UserError(f"{path} is not well-formed XML ({error}): export it again") from None
    names = list(dict.fromkeys(name for item in items for name in item))
    return [names, *(["|".join(dict.fromkeys(item.get(name, []))) for name in names] for item in items)]

"""Excel and OpenDocument workbooks, as rows of text; and writing one."""

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from cat2real.data.writing import whole_file
from cat2real.errors import UserError

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_UNPACKED, MAX_RATIO, MAX_CELLS = 1_000_000_000, 200, 30_000_000
PADDING_IN_ODS = rb'<number:number [^>]*min-integer-digits="([4-9]|\d\d)"'
PADDING_IN_XLS = rb"(?s)\x1e\x04.{4}[\x04-\x14]\0(\0(00)+0{2,}|\x01(0\0){4,})"  # a FORMAT record
MOST_ROWS = 1_048_576  # of a worksheet
Widths = dict[int, dict[int, int]]  # by row and column, from 0


def worksheets(path: Path) -> dict[str, Callable[[], Iterator[list[str]]]]:
    """For each visible worksheet that has cells, a function that gives its rows."""
    from python_calamine import CalamineWorkbook, PasswordError, SheetVisibleEnum

    try:
        if zipfile.is_zipfile(path):
            check_unpacked_size(path)
        workbook = CalamineWorkbook.from_path(path)
        visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in visible]
        padded = zero_padded_cells(path)
    except UserError:
        raise
    except PasswordError:
        raise UserError(f"{path} is protected by a password: save a copy without one") from None
    except Exception as error:
        raise UserError(
            f"{path} is damaged, protected by a password, or not a workbook ({error}): save it again"
        ) from None
    return {sheet.name: partial(worksheet_rows, sheet, padded.get(sheet.name, {})) for sheet in sheets if sheet.height}


def check_unpacked_size(path: Path) -> None:
    """A small file can unpack to gigabytes, or put one cell so far out that its grid fills the memory."""
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(part.file_size for part in archive.infolist())
        if unpacked > min(MAX_UNPACKED, max(MAX_RATIO * path.stat().st_size, 10**7)):
            raise UserError(f"{path} would unpack to {unpacked // 10**6} MB, which is over the limit: export it as CSV")
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") and name.endswith(".xml"):
                columns, rows = 0, 0
                with archive.open(name) as part:
                    while block := part.read(1 << 22):
                        places = re.findall(rb'<c [^>]*?r="([A-Z]+)(\d+)"[^>/]*>', block) or [(b"A", b"1")]
                        columns = max(columns, *map(column_number, {letters for letters, _ in places}))
                        rows = max(rows, int(places[-1][1]))
                if columns * rows > MAX_CELLS:
                    raise UserError(
                        f"{path} spans {rows} rows and {columns} columns, which is over the limit of "
                        f"{MAX_CELLS // 10**6} million cells: delete what lies outside the table, or export it as CSV"
                    )


def column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def zero_padded_cells(path: Path) -> dict[str, Widths]:
    """For each worksheet, the numbers that a format such as 0000000 shows with leading zeros."""
    archive = zipfile.ZipFile(path) if zipfile.is_zipfile(path) else None
    with archive or nullcontext():
        names = archive.namelist() if archive else []
        if archive and "xl/workbook.xml" in names:
            return padded_in_xlsx(archive) if "xl/styles.xml" in names else {}
        parts = (archive.read(name) for name in ("styles.xml", "content.xml") if archive and name in names)
        if (
            any(re.search(PADDING_IN_ODS, part) for part in parts)
            if archive
            else re.search(PADDING_IN_XLS, path.read_bytes())
        ):
            raise UserError(f"{path} shows numbers with leading zeros, which would be lost: save it as .xlsx or CSV")
    return {}


def padded_in_xlsx(archive: zipfile.ZipFile) -> dict[str, Widths]:
    styles, book, links = (
        ElementTree.fromstring(archive.read(f"xl/{name}"))
        for name in ("styles.xml", "workbook.xml", "_rels/workbook.xml.rels")
    )
    codes = {code.get("numFmtId"): code.get("formatCode", "") for code in styles.iterfind("{*}numFmts/{*}numFmt")}
    formats = (codes.get(style.get("numFmtId"), "") for style in styles.iterfind("{*}cellXfs/{*}xf"))
    widths = {
        str(i): len(zeros[1]) for i, code in enumerate(formats) if (zeros := re.fullmatch(r"(00+)(;.*|_.|\\? )?", code))
    }
    files = {link.get("Id"): "xl/" + link.get("Target", "").removeprefix("/xl/") for link in links}
    padded: dict[str, Widths] = {}
    for sheet in book.iterfind("{*}sheets/{*}sheet") if widths else ():
        (link,) = (value for name, value in sheet.items() if name.endswith("}id"))
        own = padded[sheet.get("name", "")] = {}
        for _, element in ElementTree.iterparse(archive.open(files[link])):
            if element.get("s") in widths and (place := re.fullmatch(r"([A-Z]+)(\d+)", element.get("r", ""))):
                own.setdefault(int(place[2]) - 1, {})[column_number(place[1].encode()) - 1] = widths[
                    element.attrib["s"]
                ]
            element.clear()
    return padded


def worksheet_rows(sheet: Any, padded: Widths) -> Iterator[list[str]]:
    """calamine gives the rows from the first, and the columns from the first that is used."""
    for row, cells in enumerate(sheet.iter_rows()):
        texts = [cell_text(cell) for cell in cells]
        for column, width in padded.get(row, {}).items():
            if (
                0 <= (i := column - sheet.start[1]) < len(cells)
                and not isinstance(cells[i], str)
                and texts[i].isdecimal()
            ):
                texts[i] = texts[i].zfill(width)
        yield texts


def cell_text(cell: object) -> str:
    """A barcode stored as a number is written whole. Past 15 digits some are lost, and that stays visible."""
    if isinstance(cell, float | int) and not isinstance(cell, bool) and cell == int(cell):
        return str(int(cell)) if abs(cell) < 1e15 else f"{cell:E}"
    return str(cell).strip()


def write_workbook(path: Path, tables: Mapping[str, Sequence[Sequence[Any]]]) -> None:
    """A worksheet for each table. Text stays text, so a barcode keeps its zeros and a name is never a formula."""
    import xlsxwriter

    if max(map(len, tables.values())) > MOST_ROWS:
        raise UserError(f"{path} would have over {MOST_ROWS} rows, which a worksheet cannot hold: write a .csv")
    with whole_file(path) as scratch:
        with xlsxwriter.Workbook(scratch) as book:
            bold, text = book.add_format({"bold": True}), book.add_format({"num_format": "@"})
            for name, rows in tables.items():
                sheet = book.add_worksheet(name)
                for line, row in enumerate(rows):
                    for column, cell in enumerate(row):
                        if isinstance(cell, str):
                            readable = cell.encode(errors="backslashreplace").decode()
                            sheet.write_string(line, column, readable, text if line else bold)
                        else:
                            sheet.write(line, column, cell)
                sheet.freeze_panes(1, 0)
                sheet.autofilter(0, 0, len(rows) - 1, len(rows[0]) - 1)
                sheet.autofit()
        with zipfile.ZipFile(scratch, "a") as archive:  # a spreadsheet drops this when the user saves changes
            archive.comment = f"cat2real workbook of {next(iter(tables))}".encode()

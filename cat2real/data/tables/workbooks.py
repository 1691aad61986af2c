"""Excel and OpenDocument workbooks, as rows of text."""

import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from cat2real.errors import UserError

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_UNPACKED, MAX_RATIO, MAX_CELLS = 1_000_000_000, 200, 30_000_000


def worksheets(path: Path) -> list[Callable[[], Iterator[list[str]]]]:
    """For each visible worksheet that has cells, a function that gives its rows."""
    from python_calamine import CalamineWorkbook, PasswordError, SheetVisibleEnum

    try:
        if zipfile.is_zipfile(path):
            check_unpacked_size(path)
        workbook = CalamineWorkbook.from_path(path)
        visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in visible]
    except UserError:
        raise
    except PasswordError:
        raise UserError(f"{path} is protected by a password: save a copy without one") from None
    except Exception as error:
        raise UserError(
            f"{path} is damaged, protected by a password, or not a workbook ({error}): save it again"
        ) from None
    return [partial(worksheet_rows, sheet) for sheet in sheets if sheet.height]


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


def worksheet_rows(sheet: Any) -> Iterator[list[str]]:
    for cells in sheet.iter_rows():
        yield [cell_text(cell) for cell in cells]


def cell_text(cell: object) -> str:
    """A barcode stored as a number is written whole. Past 15 digits some are lost, and that stays visible."""
    if isinstance(cell, float | int) and not isinstance(cell, bool) and cell == int(cell):
        return str(int(cell)) if abs(cell) < 1e15 else f"{cell:E}"
    return str(cell).strip()

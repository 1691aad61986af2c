"""A picture as the user's files name it, before any pixel is read."""

from collections.abc import Iterable
from typing import NamedTuple

from cat2real.errors import UserError
from cat2real.feedback import note

Box = tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels of the upright photo


class Picture(NamedTuple):
    """A catalog image or a crop."""

    path: str
    box: Box | None = None
    product: str = ""
    row: int = 0  # place among the table's data rows, from 0
    line: int = 0  # the row's number as a spreadsheet shows it; 0 if there is no table
    table: str = ""  # the file that names it
    digest: int = 0  # of the file's bytes, once it has been read
    phash: bytes = b""  # of the file's pixels, once they have been read: see copies.py
    problem: str = ""  # why it cannot be used
    turn: int = 0  # degrees anticlockwise that set the box's content upright, in a photo that lies on its side


class BadImage(UserError):
    """One image or box cannot be used. The others can."""


def list_problems(pictures: Iterable[Picture]) -> None:
    for picture in pictures:
        if picture.problem:
            where = f"{picture.table}, row {picture.line}: " if picture.line else ""
            note(f"{where}{picture.path}: {picture.problem}")


def turned(box: Box, turn: int, size: tuple[float, float] = (0, 0)) -> Box:
    """Where the box is, once its photo of this size has been turned anticlockwise."""
    (x1, y1, x2, y2), (width, height) = box, size
    for _ in range(turn // 90 % 4):
        x1, y1, x2, y2, width, height = y1, width - x2, y2, width - x1, height, width
    return x1, y1, x2, y2


def box_cells(box: Box | None) -> list[float | str]:
    """A box as four cells of a table, with whole numbers written as such."""
    return [int(x) if x == int(x) else x for x in box] if box else [""] * 4

"""Tables whose rows name a photo, and perhaps a box in it."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cat2real.data.downloads import URL, with_local_copies
from cat2real.data.images.decoding import read_header
from cat2real.data.images.folders import locate
from cat2real.data.pictures import BadImage, Box, Picture
from cat2real.data.tables import Row, Table, open_table
from cat2real.data.tables.columns import BOX, plain
from cat2real.data.tables.reading import Reading
from cat2real.errors import UserError

LAYOUTS = {  # the columns as `plain` spells them, in the order in which they are looked for
    "corners": ["x1 y1 x2 y2", "xmin ymin xmax ymax", "minx miny maxx maxy", "left top right bottom", "x0 y0 x1 y1"],
    "centre and size": ["cx cy w h", "xc yc w h", "xcenter ycenter w h", "centerx centery w h", "xcentre ycentre w h"],
    "corner and size": ["x y w h", "left top w h", "xmin ymin w h", "x1 y1 w h"],
}
BOX_WORDS = {name for layouts in LAYOUTS.values() for layout in layouts for name in layout.split()} - {"w", "h"}
NUMBER = r"-?\d+(?:[.,]\d+)?"
FOUR_NUMBERS = re.compile(r"[\[({]?\s*(-?\d+(\.\d+)?[\s,;]+){3}-?\d+(\.\d+)?\s*[\])}]?")


class Named(NamedTuple):
    """A picture, and what else its row says."""

    picture: Picture
    name: str  # of the photo, as the user wrote it
    values: dict[str, str]  # such as the split
    extras: dict[str, str]  # the columns that mean nothing to us


def read_box_table(path: Path, root: Path, required: Sequence[str], reading: Reading, need_boxes: bool) -> list[Named]:
    table = open_table(path, required, reading)
    rows = list(table.rows())
    kind, places = find_layout(table)
    if not places:
        refuse_unread_boxes(table, rows, need_boxes)
    used = {i for i, name in enumerate(table.names) if name == "image" or name in required} | set(places)
    extra = [i for i, cell in enumerate(table.header) if cell and i not in used]
    pictures, turns = [], [i for i, cell in enumerate(table.header) if cell == "turn"]  # as `detect` writes it
    for i, (line, values, cells) in enumerate(rows):
        name = values["image"]
        file = name if not name or URL.match(name) else locate(root, name)
        picture = Picture(file, None, values.get("product_id", ""), i, line, str(path))
        if turns and cells[turns[0]] in ("90", "180", "270"):
            picture = picture._replace(turn=int(cells[turns[0]]))
        try:
            picture = picture._replace(box=parse_box([cells[place] for place in places], kind))
        except ValueError as error:
            picture = picture._replace(problem=f"the box is not four numbers ({error})")
        pictures.append(picture if name else picture._replace(problem="no image is named"))
    pictures = in_pixels(with_local_copies(pictures, reading.allow_host), reading.box_units, path)
    refuse_sizes_as_corners(pictures, path)
    return [
        Named(picture, row.values["image"], row.values, {table.header[i]: row.cells[i] for i in extra})
        for picture, row in zip(pictures, rows, strict=True)
    ]


def box_word(cell: str) -> str:
    word = re.sub(r"^(bbox|box|boundingbox)|(px|pixels)$", "", plain(cell))
    return {"width": "w", "height": "h"}.get(word, word)


def find_layout(table: Table) -> tuple[str, list[int]]:
    """How the boxes are written, and in which four columns. `w` and `bbox_width` go before a photo's `width`."""
    words = {box_word(cell): i for i, cell in enumerate(table.header) if plain(cell) in ("width", "height")}
    words |= {box_word(cell): i for i, cell in enumerate(table.header) if plain(cell) not in ("width", "height")}
    words |= {name: i for i, name in enumerate(table.names) if name}
    for kind, layouts in LAYOUTS.items():
        for layout in map(str.split, layouts):
            if words.keys() >= set(layout):
                return kind, [words[name] for name in layout]
    if words.keys() & BOX:
        missing = [name for name in BOX if name not in words]
        raise UserError(f"{table.path} has no column {', '.join(missing)}: a box needs x1, y1, x2 and y2")
    return "", []


def refuse_unread_boxes(table: Table, rows: list[Row], need_boxes: bool) -> None:
    """Rows that look like boxes are never taken as whole photos."""
    columns = {
        i: [row.cells[i] for row in rows if row.cells[i]] for i, name in enumerate(table.names) if name != "image"
    }
    columns = {i: cells for i, cells in columns.items() if cells and table.names[i] != "product_id"}
    numeric = [i for i, cells in columns.items() if all(re.fullmatch(NUMBER, cell) for cell in cells)]
    suspects = [i for i in numeric if box_word(table.header[i]) in BOX_WORDS]
    suspects += [i for i, cells in columns.items() if all(map(FOUR_NUMBERS.fullmatch, cells))]
    suspects += [i for i in columns if re.search(r"bbox|boundingbox|polygon|regionshape", plain(table.header[i]))]
    has_repeats = len({row.values["image"] for row in rows}) < len(rows)
    if len(numeric) >= 4 and (has_repeats or any(i + 3 in numeric and are_corners(rows, i) for i in numeric)):
        suspects += numeric
    if suspects or need_boxes:
        found = ", ".join(table.header[i] for i in sorted(set(suspects)))
        reason = f"seems to hold boxes, in {found}, but not under names that we know" if found else "has no box columns"
        raise UserError(
            f"{table.path} {reason}. Give four columns x1, y1, x2, y2 or x, y, w, h, or map yours with "
            "--columns x1=YOURS,y1=..." + ("" if need_boxes else " If they are not boxes, remove them")
        )


def are_corners(rows: list[Row], first: int) -> bool:
    try:
        boxes = [parse_box(row.cells[first : first + 4], "corners") for row in rows]
    except ValueError:
        return False
    return all(box[0] < box[2] and box[1] < box[3] for box in boxes if box)


def parse_box(cells: list[str], kind: str) -> Box | None:
    if not any(cells):
        return None
    for mark, like_thousands in ((",", r"[1-9]\d?,\d{3}"), (".", r"[1-9]\.\d{3}")):
        marked = [cell for cell in cells if mark in cell]
        if marked and all(re.fullmatch(like_thousands, cell) for cell in marked):
            raise ValueError(f"the {mark!r} in {marked[0]} may mark thousands or decimals")
    return to_corners([float(cell.replace(",", ".")) for cell in cells], kind)


def to_corners(numbers: Iterable[float], kind: str) -> Box:
    a, b, c, d = numbers
    if not math.isfinite(a + b + c + d):
        raise ValueError(f"{a} {b} {c} {d}")
    if kind == "centre and size":
        a, b = a - c / 2, b - d / 2
    return (a, b, c, d) if kind == "corners" else (a, b, a + c, b + d)


def scaled(box: Box, width: float, height: float) -> Box:
    """Rounded to a hundredth of a pixel, so that fractions written with few digits give whole pixels again."""
    x1, y1, x2, y2 = (round(value * side, 2) for value, side in zip(box, (width, height) * 2, strict=True))
    return x1, y1, x2, y2


def in_pixels(pictures: list[Picture], units: str | None, path: Path) -> list[Picture]:
    """Fractions and percentages need --box-units. A table that only could hold them stops us."""
    boxes = [picture.box for picture in pictures if picture.box]
    largest = max(map(max, boxes), default=math.inf)
    if units == "pixels" or (not units and largest > 102):
        return pictures
    sizes, problems = {}, {}
    for photo in {picture.path for picture in pictures if picture.box and not picture.problem}:
        try:
            sizes[photo] = read_header(photo).size
        except BadImage as error:
            problems[photo] = str(error)
    if not units:
        if largest <= 1.5 or any(max(size) >= 200 for size in sizes.values()):
            guess = "fractions" if largest <= 1.5 else "percent"
            raise UserError(
                f"{path}: no number of any box is above {largest:g}, so they may be in {guess} of the photo and not in "
                f"pixels. Pass --box-units {guess}, or --box-units pixels"
            )
        return pictures
    whole = 100 if units == "percent" else 1
    if largest > 1.5 * whole:
        raise UserError(f"{path}: a box has the number {largest:g}, so they are not {units}. Pass --box-units pixels")
    return [
        p._replace(box=scaled(p.box, *(side / whole for side in sizes[p.path])))
        if p.box and p.path in sizes
        else p._replace(problem=p.problem or problems.get(p.path, ""))
        for p in pictures
    ]


def refuse_sizes_as_corners(pictures: list[Picture], path: Path) -> None:
    """If x2 and y2 hold a width and height, the rows that happen to look right are wrong too."""
    boxes = [(picture.line, picture.box) for picture in pictures if picture.box]
    reversed_at = [line for line, (x1, y1, x2, y2) in boxes if x2 < x1 or y2 < y1]
    if len(reversed_at) > max(1, len(boxes) / 5):
        raise UserError(
            f"{path}, row {reversed_at[0]}: {len(reversed_at)} of {len(boxes)} boxes have their corners reversed, "
            "or end with a width and height. If it is the latter, call the columns x, y, w and h"
        )

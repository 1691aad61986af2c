"""Rows of results: their columns, and the format that their file's name asks for, such as CSV or COCO."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cat2real.commands.flags import Flags
from cat2real.data.annotations.boxes import Named
from cat2real.data.catalogs import read_details
from cat2real.data.images.decoding import read_header
from cat2real.data.overwriting import refuse_added_columns
from cat2real.data.pictures import box_cells
from cat2real.data.tables.columns import BOX, plain
from cat2real.data.tables.reading import Reading
from cat2real.data.tables.workbooks import write_workbook
from cat2real.data.writing import row_writer, text_file
from cat2real.recognition.decisions import Prediction
from cat2real.recognition.index_file import Metadata

Row = dict[str, Any]
Write = Callable[[Row, str], object]  # a row, and the path of its photo
ANSWER = ("status", "product_id", "name", "score", "gap", "matched_image", "note")
PLACE = ("confidence", "shelf_row", "position")


@contextmanager
def open_results(path: Path | None, header: Sequence[str], what: str) -> Iterator[Write]:
    """A column that a row lacks is empty. With no path, CSV goes to standard output."""
    if path is None:
        yield csv_writer(sys.stdout, header)
        return
    refuse_added_columns(path, [*map(re.escape, header), *BOX, *PLACE, "turn", r"(product_id|name|score)_\d+"])
    if path.suffix.casefold() == ".xlsx":
        rows: list[Sequence[Any]] = [header]
        yield lambda row, _: rows.append([row.get(name) for name in header])
        write_workbook(path, {what: rows})
        return
    with text_file(path) as file:
        if path.suffix.casefold() in (".jsonl", ".ndjson"):
            yield lambda row, _: file.write(
                json.dumps({name: row.get(name) for name in header}, ensure_ascii=False) + "\n"
            )
        elif path.suffix.casefold() == ".json":
            coco = Coco(what)
            yield coco.add
            json.dump(coco.content(), file)
        else:
            yield csv_writer(file, header, "\t" if path.suffix.casefold() == ".tsv" else ",")


def csv_writer(file: Any, header: Sequence[str], delimiter: str = ",") -> Write:
    write = row_writer(file, header, delimiter)
    return lambda row, _: write(row.get(name, "") for name in header)


class Coco:
    """A box's category is its product's id; or its status, if it has not been named. Errors have no box."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.images: dict[str, Row] = {}
        self.categories: dict[str, Row] = {}
        self.annotations: list[Row] = []

    def add(self, row: Row, photo: str) -> None:
        if row.get("status") == "error":
            return
        if photo not in self.images:
            width, height = read_header(photo).size
            self.images[photo] = {
                "id": len(self.images) + 1,
                "file_name": row["image"],
                "width": width,
                "height": height,
            }
        image, is_named = self.images[photo], row.get("status") in ("ok", "guess")
        x1, y1, x2, y2 = (row[name] for name in BOX) if "x1" in row else (0, 0, image["width"], image["height"])
        label = row["product_id"] if is_named else row.get("status", "product")
        category = {"id": len(self.categories) + 1, "name": label, "supercategory": row["name"] if is_named else ""}
        self.annotations.append(
            {
                "id": len(self.annotations) + 1,
                "image_id": image["id"],
                "category_id": self.categories.setdefault(label, category)["id"],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
                "segmentation": [],
                "score": row.get("score", row.get("confidence")),
                "attributes": {name: value for name, value in row.items() if name not in ("image", *BOX)},
            }
        )

    def content(self) -> Row:
        return {
            "info": {"description": f"cat2real {self.what}"},
            "licenses": [],
            "images": list(self.images.values()),
            "categories": list(self.categories.values()),
            "annotations": self.annotations,
        }


class Columns:
    """The output's columns: ours, then those of the catalog that were asked for, then the input table's own."""

    def __init__(self, flags: Flags, extras: Sequence[str], reading: Reading, metadata: Metadata) -> None:
        further = [f"{column}_{rank}" for rank in range(2, flags.top + 1) for column in ("product_id", "name", "score")]
        self.place = PLACE if flags.detector else PLACE[1:] if flags.boxes else ()
        self.header = ["image", *(BOX if flags.boxes or flags.detector else ()), *self.place, *ANSWER, *further]
        self.header += ["turn"] if flags.detector else []
        wanted = [name.strip() for name in flags.catalog_columns.split(",")] if flags.catalog_columns else []
        self.details = read_details(Path(metadata["data"]), reading, wanted) if wanted else {}
        self.from_catalog = [self.add(name, "catalog") for name in wanted]
        self.from_input = {name: self.add(name, "input") for name in extras}

    def add(self, name: str, origin: str) -> str:
        """A name that is taken, such as the input's own product_id, gets a prefix."""
        while plain(name) in map(plain, self.header):
            name = f"{origin}_{name}"
        self.header.append(name)
        return name

    def row(self, item: Named, prediction: Prediction) -> Row:
        row: Row = {"image": item.name, "status": prediction.status, "note": prediction.note}
        row |= dict(zip(BOX, box_cells(item.picture.box), strict=True)) if item.picture.box else {}
        row |= {name: item.values[name] for name in self.place if name in item.values}
        row |= {"turn": item.picture.turn}
        for rank, match in enumerate(prediction.matches, 1):
            suffix = f"_{rank}" if rank > 1 else ""
            row |= {
                f"product_id{suffix}": match.product_id,
                f"name{suffix}": match.name,
                f"score{suffix}": round(match.score, 4),
            }
        if prediction.matches:
            best = prediction.matches[0]
            row |= {"gap": round(prediction.gap, 4), "matched_image": best.image.path}
            row |= dict(zip(self.from_catalog, self.details.get(best.product_id, []), strict=False))
        return row | {column: item.extras[name] for name, column in self.from_input.items()}

"""Rows of results, in the format that their file's name asks for: CSV, JSON Lines or COCO."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cat2real.data.columns import BOX
from cat2real.data.decoding import read_header
from cat2real.data.writing import row_writer, text_file

Row = dict[str, Any]
Write = Callable[[Row, str], object]  # a row, and the path of its photo


@contextmanager
def open_results(path: Path | None, header: Sequence[str], what: str) -> Iterator[Write]:
    """A column that a row lacks is empty. With no path, CSV goes to standard output."""
    if path is None:
        yield csv_writer(sys.stdout, header)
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
            yield csv_writer(file, header)


def csv_writer(file: Any, header: Sequence[str]) -> Write:
    write = row_writer(file, header)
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

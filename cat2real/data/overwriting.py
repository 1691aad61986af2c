"""What an output flag may replace: an earlier output of its own kind, and nothing else."""

import csv
import json
import os
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from cat2real.data.writing import is_stream
from cat2real.errors import UserError

TABLES, PICTURES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".json"), (".png", ".jpg", ".jpeg", ".svg", ".pdf")
FORMATS = (
    *TABLES,
    *PICTURES,
    ".html",
    ".htm",
    ".xls",
    ".xlsm",
    ".ods",
    ".xml",
    ".parquet",
    ".zip",
    ".gz",
    ".sqlite",
    ".docx",
)


class Kind(NamedTuple):
    name: str
    pattern: bytes  # found in the first 64 kB of every such file
    suffixes: Sequence[str] = FORMATS  # those of FORMATS in which it can be written


def header(first: str, later: str) -> bytes:
    """A first line that has these columns, also as a spreadsheet saves it again."""
    return rb'\A(\xef\xbb\xbf)?"?' + first.encode() + rb"\b.*\b" + rb"\W+".join(later.encode().split()) + rb"\b"


def table_kind(name: str, in_csv: bytes, in_json: bytes, suffixes: Sequence[str] = TABLES) -> Kind:
    coco, workbook = rb'\A\{\s*"info": \{\s*"description": "cat2real ', b"cat2real workbook of "
    forms = in_csv, rb'\A\{"image": .*' + in_json, coco + name.encode(), workbook + name.encode()
    return Kind(name, b"|".join(forms), suffixes)


FIGURES = Kind("figures", rb'\A\{\s*"(top1|method|AP50)":', [".json"])
REPORT = Kind("a report", rb"(?s)\A<!doctype html>.{0,500}<title>cat2real ", [".html", ".htm"])
PLOT = Kind("a plot", rb"Software\0Matplotlib|matplotlib\.org|cat2real plot|\A%PDF-1\.4\n%\xac\xdc \xab\xba", PICTURES)
PROBABILITIES = Kind("probabilities", header("image", "product_id probability") + rb'"?\r?\n', [".csv"])
PREDICTIONS = table_kind("predictions", header("image", "status product_id name score gap"), b'"status": ')
DETECTIONS = table_kind(
    "detections", header("image", "y2 confidence") + rb'(\W+turn)?"?\r?\n', rb'"confidence": [\d.]+(, "turn": \d+)?\}'
)
COUNTS = table_kind("counts", header("image", "product_id name facings"), b'"facings": ', TABLES[:-1])
SHELF_PICTURE = Kind("a labelled shelf", rb"(?s)\A\xff\xd8.{0,100}cat2real shelf")
DETECTOR = Kind("a detector", rb"(?s)\APK.*cat2real detector", [])
EXPORT = {
    "model.onnx": Kind("an exported model", rb"(?s)\A.{0,20}cat2real export"),
    "vectors.npy": Kind("exported vectors", rb"\A\x93NUMPY"),
    "images.csv": Kind("the table of an export", rb"\Arow,product_id,name,kind,image,"),
}


def check_outputs(outputs: Iterable[tuple[Path | None, Kind]], inputs: Iterable[Path | str | None] = ()) -> None:
    """Call it before the long work, so that a refusal costs nothing."""
    taken = {os.path.realpath(path): "one of the inputs" for path in inputs if path}
    for path, kind in outputs:
        if path and path.is_dir():
            raise UserError(f"{path} is a folder: name a file to write")
        if not path or is_stream(path):
            continue
        if use := taken.get(os.path.realpath(path)):
            raise UserError(f"{path} is {use}: write to another file")
        taken[os.path.realpath(path)] = "named for two outputs"
        if path.exists() and not is_of_kind(path, kind):
            raise UserError(
                f"{path} exists, and does not hold {kind.name} from an earlier run: write to another file, or delete it"
            )
        if path.suffix.casefold() in FORMATS and path.suffix.casefold() not in kind.suffixes:
            ending = " or ".join(kind.suffixes or [".pt"])
            raise UserError(
                f"{kind.name} cannot be written as {path.suffix}: write to another file, ending in {ending}"
            )


def refuse_added_columns(path: Path, ours: Sequence[str], free: int | None = None) -> None:
    """An earlier table may hold the user's work. `ours` are patterns, and the column `free` may have any name."""
    if is_stream(path) or not path.exists() or path.suffix.casefold() in (".json", ".xlsx"):
        return
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        first = file.readline()
        if first.startswith("{"):
            names = [name for line in chain([first], file) if line.strip() for name in keys_of(line, path)]
        else:
            rows = csv.reader(chain([first], file), delimiter=max(",;\t", key=first.count))
            names = [name.removeprefix("'") for name in next(rows, [])]
            names += ["that has no name"] * any(any(cells[len(names) :]) for cells in rows)
    for i, name in enumerate(dict.fromkeys(names)):
        if i != free and not any(re.fullmatch(pattern, name) for pattern in ours):
            raise UserError(f"{path} has the column {name}, which would be lost: write to another file, or delete it")


def keys_of(line: str, path: Path) -> list[str]:
    try:
        return list(json.loads(line))
    except (ValueError, TypeError):
        raise UserError(f"{path} has been edited: write to another file, or delete it") from None


def is_of_kind(path: Path, kind: Kind) -> bool:
    with path.open("rb") as file:
        start = file.read(65536)
        if start.startswith(b"PK") and path.suffix.casefold() == ".xlsx":  # a zip file's comment is at its end
            start += file.read()[-100:]
    return not start.strip() or bool(re.search(kind.pattern, start))

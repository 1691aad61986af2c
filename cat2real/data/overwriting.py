"""What an output flag may replace: an earlier output of its own kind, and nothing else."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cat2real.data.writing import is_stream
from cat2real.errors import UserError


class Kind(NamedTuple):
    name: str
    pattern: bytes  # found in the first 64 kB of every such file


def header(columns: str) -> bytes:
    """A first line that starts with `image` and has these columns, also as a spreadsheet saves it again."""
    return rb'\A(\xef\xbb\xbf)?"?image\b.*\b' + rb"\W+".join(columns.encode().split()) + rb"\b"


OUR_COCO = rb'\A\{\s*"info": \{\s*"description": "cat2real '
FIGURES = Kind("figures", rb'\A\{\s*"(top1|method|AP50)":')
REPORT = Kind("a report", rb"(?s)\A<!doctype html>.{0,500}<title>cat2real ")
PLOT = Kind("a plot", rb"Software\0Matplotlib|matplotlib\.org|cat2real plot|\A%PDF-1\.4\n%\xac\xdc \xab\xba")
PROBABILITIES = Kind("probabilities", header("product_id probability"))
PREDICTIONS = Kind(
    "predictions",
    b"|".join([header("status product_id name score gap"), rb'\A\{"image": .*"status": ', OUR_COCO + b"predictions"]),
)
DETECTIONS = Kind(
    "detections",
    b"|".join(
        [header("y2 confidence") + rb'"?\r?\n', rb'\A\{"image": .*"confidence": [\d.]+\}', OUR_COCO + b"detections"]
    ),
)
COUNTS = Kind("counts", header("product_id name facings") + rb'|\A\{"image": .*"facings": ')
SHELF_PICTURE = Kind("a labelled shelf", rb"(?s)\A\xff\xd8.{0,100}cat2real shelf")
DETECTOR = Kind("a detector", rb"(?s)\APK.*cat2real detector")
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


def is_of_kind(path: Path, kind: Kind) -> bool:
    with path.open("rb") as file:
        start = file.read(65536)
    return not start.strip() or bool(re.search(kind.pattern, start))

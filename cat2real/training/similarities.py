"""The files ps*.npz and is*.npz, which one stage leaves for the next."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cat2real.data.writing import whole_file
from cat2real.training.selection import Selection

VERSION = 1
# Files that do not say which code made them are from a release, and this is the fingerprint of its PS and IS.
RELEASED_METHOD = "5c2e4da033e54acfc9f72c247b3666d1"

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # the fields of common.py's Similarities


class Tie(NamedTuple):
    """What the files must have been made from."""

    fingerprint: str  # the weights, the data and N
    method: str  # common.py's code for them
    encoder: str  # the package's code from a file to a vector


def read_matrices(folder: Path, stage: int, tie: Tie) -> Arrays | None:
    """None if they are missing, damaged or stale."""
    with suppress(Exception), np.load(folder / f"ps{stage}.npz") as ps, np.load(folder / f"is{stage}.npz") as own:
        stored = [Tie(str(f["fingerprint"]), *f.get("code", [RELEASED_METHOD, tie.encoder])) for f in (ps, own)]
        if stored == [tie, tie] and ps["version"] == own["version"] == VERSION:
            return ps["neighbors"], ps["scores"], own["scores"]
    return None


def write_matrices(folder: Path, stage: int, tie: Tie, arrays: Arrays, selection: Selection) -> None:
    (neighbors, neighbor_scores, scores), catalog = arrays, selection.catalog
    table_rows = np.array([image.row for image in catalog.images], np.int32)
    views = catalog.primary[catalog.labels(selection.crops), None] + np.arange(scores.shape[1])
    catalog_rows = np.where(np.isinf(scores), np.int32(-1), table_rows.take(views, mode="clip"))
    query_rows = np.array([crop.row for crop in selection.crops], np.int32)
    marks: dict[str, Any] = dict(version=VERSION, fingerprint=tie.fingerprint, code=[tie.method, tie.encoder])
    files: dict[str, dict[str, Any]] = {
        "ps": dict(product_ids=catalog.ids, neighbors=neighbors, scores=neighbor_scores),
        "is": dict(query_rows=query_rows, catalog_rows=catalog_rows, scores=scores),
    }
    for name, content in files.items():
        with whole_file(folder / f"{name}{stage}.npz") as path:
            np.savez(path, **marks, **content)

"""Which crop a reviewer sees next, and which others beside it."""

import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from cat2real.data.annotations.boxes import parse_box
from cat2real.data.annotations.reviews import NOT_A_PRODUCT, NOT_IN_CATALOG, OPEN, PRODUCT, SKIPPED, open_labels
from cat2real.data.images.decoding import file_digest, read_header
from cat2real.data.images.folders import locate
from cat2real.data.pictures import BadImage
from cat2real.data.tables import open_table
from cat2real.data.tables.columns import BOX
from cat2real.data.tables.reading import read_text
from cat2real.errors import UserError
from cat2real.feedback import note, progress
from cat2real.recognition.gallery import COPY
from cat2real.recognition.recognizer import Recognizer
from cat2real.service.labels import CROPS, add_crop, add_photo, box_text
from cat2real.service.naming import vectors_of

HELD_FOR = 120  # seconds for which the crop on one reviewer's screen is not offered to another
GROUP, COMPARED = 24, 100  # the most crops that are offered beside one; and of each kind, that are compared with it
LIKENESS = 0.6  # a crop is offered if it is within this share of the first one's distance to its best packshot
FREE = "(held_until < :now OR reviewer = :reviewer)"


def first_in_line(data: Path, reviewer: str, surest_first: bool) -> sqlite3.Row | None:
    """The least certain crop that nobody else is looking at. Skipped ones come round when no other is left."""
    with open_labels(data) as db:
        for verdict, order in ((OPEN, "certainty DESC" if surest_first else "certainty"), (SKIPPED, "version")):
            query = f"{CROPS} WHERE verdict = :verdict AND {FREE} ORDER BY {order} LIMIT 1"
            if row := db.execute(query, {"now": time.time(), "reviewer": reviewer, "verdict": verdict}).fetchone():
                return row
    return None


def hold(data: Path, reviewer: str, crop: int) -> None:
    with open_labels(data, write=True) as db:
        db.execute("UPDATE crops SET reviewer = '', held_until = 0 WHERE reviewer = ?", [reviewer])
        query = f"UPDATE crops SET reviewer = :reviewer, held_until = :now + {HELD_FOR} WHERE id = :id AND {FREE}"
        db.execute(query, {"id": crop, "reviewer": reviewer, "now": time.time()})


def alike(data: Path, recognizer: Recognizer, crop: sqlite3.Row, score: float) -> list[sqlite3.Row]:
    """What could get one label with it: open crops that look like it, or else those that were labelled with it."""
    with open_labels(data) as db:
        if crop["verdict"] not in (OPEN, SKIPPED):
            query = (
                f"{CROPS} WHERE verdict = :verdict AND product = :product AND version = :version AND crops.id != :id"
            )
            return db.execute(f"{query} LIMIT {GROUP}", dict(crop)).fetchall()
        kinds = "photo = :photo", f"suggested = :suggested AND photo != :photo LIMIT {COMPARED}"
        query = f"{CROPS} WHERE verdict = '' AND crops.id != :id AND "
        others = [row for kind in kinds for row in db.execute(query + kind, dict(crop))]
    return like(recognizer, crop, others, min(COPY, 1 - LIKENESS * (1 - score)))[:GROUP]


def contradicting(data: Path, recognizer: Recognizer, crop: sqlite3.Row) -> list[sqlite3.Row]:
    """Copies of a labelled crop that have another label. A copy has had the same suggestion, or has caused it."""
    if crop["verdict"] not in (PRODUCT, NOT_IN_CATALOG, NOT_A_PRODUCT):
        return []
    kinds = [(verdict, "suggested") for verdict in (PRODUCT, NOT_IN_CATALOG, NOT_A_PRODUCT)] + [(PRODUCT, "product")]
    with open_labels(data) as db:
        query = f"{CROPS} WHERE verdict = ? AND %s = ? ORDER BY crops.id DESC LIMIT {COMPARED}"
        found = {
            row["id"]: row for verdict, by in kinds for row in db.execute(query % by, [verdict, crop["suggested"]])
        }
    others = [row for row in found.values() if (row["verdict"], row["product"]) != (crop["verdict"], crop["product"])]
    return like(recognizer, crop, others, COPY)


def like(recognizer: Recognizer, crop: sqlite3.Row, others: Sequence[sqlite3.Row], least: float) -> list[sqlite3.Row]:
    """Those whose cosine with the crop is at least so much, the nearest first."""
    others = [row for row in others if row["model"] == crop["model"]]
    if not others or crop["model"] != recognizer.metadata["model"]["fingerprint"]:
        return []
    first, *_ = vectors = recognizer.gallery.queries(vectors_of([crop, *others]))
    cosines = torch.mv(vectors[1:], first).numpy()
    return [others[i] for i in np.argsort(-cosines, kind="stable") if cosines[i] >= least]


def queue_predictions(data: Path, path: Path) -> int:
    """Add the crops of an output of `predict`. They are embedded only when their photo is opened."""
    photos: dict[str, int | None] = {}
    with open_labels(data, write=True) as db:
        before = db.execute("SELECT count(*) FROM crops").fetchone()[0]
        for row in progress(prediction_rows(path), "queueing", "row"):
            if row["status"] == "error":
                continue
            if (name := row["image"]) not in photos:
                photos[name] = queue_photo(db, name, [Path.cwd(), path.parent, data])
            if photo := photos[name]:
                box = parse_box([str(row[corner]) if row.get(corner) is not None else "" for corner in BOX], "corners")
                certainty = float(str(row["gap"]).replace(",", ".")) + (row["status"] == "ok")
                if not db.execute("SELECT 1 FROM crops WHERE photo = ? AND box = ?", [photo, box_text(box)]).fetchone():
                    add_crop(db, photo, box, OPEN, row["product_id"], certainty)
        if not any(photos.values()):
            raise UserError(f"none of the photos of {path} can be found: run this in the folder where predict ran")
        return db.execute("SELECT count(*) FROM crops").fetchone()[0] - before


def prediction_rows(path: Path) -> Iterator[dict[str, str]]:
    needed = ("image", "status", "product_id", "gap")
    try:
        if path.suffix.casefold() in (".jsonl", ".ndjson"):
            rows = [json.loads(line) for line in read_text(path).split("\n") if line.strip()]
        else:
            table = open_table(path, ["image", "product_id"])
            rows = [dict(zip(table.header, row.cells, strict=True)) for row in table.rows()]
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if not all(name in row for row in rows for name in needed):
        raise UserError(f"{path} is not an output of predict, which has the columns {', '.join(needed)}")
    return iter(rows)


def queue_photo(db: sqlite3.Connection, name: str, folders: list[Path]) -> int | None:
    places = [Path(locate(folder, name)).absolute() for folder in folders]
    file = str(next(filter(Path.is_file, places), places[0]))
    try:
        return add_photo(db, file_digest(file), file, name, read_header(file).size)
    except BadImage as error:
        note(f"{name}: {error}")
        return None

"""Which crops a reviewer sees next."""

import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cat2real.data.annotations.boxes import parse_box
from cat2real.data.annotations.reviews import NOT_A_PRODUCT, OPEN, REMOVED, SKIPPED, open_labels, stored_box
from cat2real.data.images import Source
from cat2real.data.images.decoding import file_digest, read_header
from cat2real.data.images.folders import locate
from cat2real.data.pictures import BadImage
from cat2real.data.tables import open_table
from cat2real.data.tables.columns import BOX
from cat2real.data.tables.reading import read_text
from cat2real.errors import UserError
from cat2real.feedback import note, progress
from cat2real.model.context import Place
from cat2real.model.embedding import Embedded
from cat2real.recognition.decisions import Prediction
from cat2real.recognition.recognizer import Recognizer
from cat2real.service.labels import Suggestion, add_crop, add_photo, one, picture_of
from cat2real.service.live import Batcher

HELD_FOR = 120  # seconds for which the crops on one reviewer's screen are not offered to another
GROUP, NEW_VECTORS = 12, 8  # the most crops under one keystroke, and the most that are embedded to find them
LIKENESS = 0.6  # a crop joins a group if it is within this share of the first one's distance to its best packshot
CROPS = "SELECT crops.*, file, name FROM crops JOIN photos ON photo = photos.id"
FREE = "(held_until < :now OR reviewer = :reviewer)"


class Group(NamedTuple):
    crops: list[sqlite3.Row]  # the one that the candidates are for comes first
    prediction: Prediction


def suggest(batcher: Batcher, sources: Sequence[Source], places: Sequence[Place] = ()) -> list[Suggestion]:
    recognizer, embedded = batcher.submit(sources).result()
    model = recognizer.metadata["model"]["fingerprint"]
    return [
        Suggestion(p.status, p.matches[0].product_id, p.certainty, model, vector.numpy().tobytes())
        if p.matches
        else Suggestion(p.status, "", p.certainty)
        for p, vector in zip(recognizer.answer(embedded, 1, None, places), embedded.vectors, strict=True)
    ]


def next_group(data: Path, batcher: Batcher, reviewer: str, crop: int | None, surest_first: bool) -> Group | None:
    """The least certain crop that nobody else is looking at, or else `crop`; with the open ones that look like it."""
    asking = {"now": time.time(), "reviewer": reviewer}
    with open_labels(data, write=True) as db:
        db.execute("UPDATE crops SET reviewer = '', held_until = 0 WHERE reviewer = ?", [reviewer])
        first = one(db, f"{CROPS} WHERE crops.id = ?", crop) if crop else first_in_line(db, asking, surest_first)
        if not first:
            return None
        hold(db, [first], reviewer)
        query = f"{CROPS} WHERE verdict = '' AND {FREE} AND crops.id != :id AND %s LIMIT 200"
        values = asking | {name: first[name] for name in ("id", "photo", "suggested")}
        beside = db.execute(query % "photo = :photo", values).fetchall()
        beside.sort(key=lambda row: row["suggested"] != first["suggested"])
        elsewhere = db.execute(query % "suggested = :suggested AND photo != :photo", values).fetchall()

    vectors, recognizer = current_vectors(data, batcher, [first, *beside, *elsewhere]), batcher.live.recognizer
    if first["id"] not in vectors:
        return Group([first], Prediction("error", [], note="the photo cannot be read"))
    prediction = on_its_shelf(data, recognizer, first, vectors[first["id"]])
    least = 1 - LIKENESS * (1 - prediction.matches[0].score)
    searched = dict(
        zip(vectors, recognizer.gallery.queries(torch.tensor(np.array(list(vectors.values())))), strict=True)
    )
    alike = [
        row
        for row in beside + elsewhere
        if row["id"] in searched and searched[row["id"]] @ searched[first["id"]] >= least
    ]
    with open_labels(data, write=True) as db:
        return Group([first, *hold(db, alike[: GROUP - 1], reviewer)], prediction)


def on_its_shelf(data: Path, recognizer: Recognizer, crop: sqlite3.Row, vector: np.ndarray) -> Prediction:
    """As `predict` would answer, with those of the photo's other products that have a vector by now."""
    others = []
    if recognizer.model.uses_shelves and stored_box(crop["box"]):
        query = "SELECT * FROM crops WHERE photo = ? AND id != ? AND model = ? AND verdict NOT IN (?, ?) LIMIT 200"
        values = [crop["photo"], crop["id"], recognizer.metadata["model"]["fingerprint"], REMOVED, NOT_A_PRODUCT]
        with open_labels(data) as db:
            others = db.execute(query, values).fetchall()
    vectors = np.array([vector, *(np.frombuffer(row["vector"], np.float32) for row in others)])
    places = [("", box) if (box := stored_box(row["box"])) else None for row in (crop, *others)]
    return recognizer.answer(Embedded(torch.from_numpy(vectors), {}), 5, None, places)[0]


def first_in_line(db: sqlite3.Connection, asking: dict[str, object], surest_first: bool) -> sqlite3.Row | None:
    """Skipped crops come round again when no other is left, the one that was skipped longest ago first."""
    for verdict, order in ((OPEN, "certainty DESC" if surest_first else "certainty"), (SKIPPED, "version")):
        query = f"{CROPS} WHERE verdict = :verdict AND {FREE} ORDER BY {order} LIMIT 1"
        if row := db.execute(query, asking | {"verdict": verdict}).fetchone():
            return row
    return None


def hold(db: sqlite3.Connection, crops: list[sqlite3.Row], reviewer: str) -> list[sqlite3.Row]:
    """Returns those that nobody else has taken meanwhile."""
    query = f"UPDATE crops SET reviewer = :reviewer, held_until = :now + {HELD_FOR} WHERE id = :id AND {FREE}"
    return [
        row for row in crops if db.execute(query, {"id": row["id"], "reviewer": reviewer, "now": time.time()}).rowcount
    ]


def current_vectors(data: Path, batcher: Batcher, crops: list[sqlite3.Row]) -> dict[int, np.ndarray]:
    """By crop. The first few that have none under the model of today are embedded now."""
    model = batcher.live.current().metadata["model"]["fingerprint"]
    blobs = {row["id"]: row["vector"] for row in crops if row["model"] == model}
    if stale := [row for row in crops if row["model"] != model][:NEW_VECTORS]:
        fresh = list(zip(stale, suggest(batcher, [picture_of(data, row) for row in stale]), strict=True))
        with open_labels(data, write=True) as db:
            query = "UPDATE crops SET status=?, suggested=?, certainty=?, model=?, vector=? WHERE id=? AND box=?"
            db.executemany(query, [(*suggestion, row["id"], row["box"]) for row, suggestion in fresh])
        blobs |= {row["id"]: suggestion.vector for row, suggestion in fresh if suggestion.vector}
    return {crop: np.frombuffer(blob, np.float32) for crop, blob in blobs.items()}


def queue_predictions(data: Path, path: Path) -> int:
    """Add the crops of an output of `predict`. They are embedded only when their turn comes."""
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
                add_crop(db, photo, box, Suggestion(row["status"], row["product_id"], certainty))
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

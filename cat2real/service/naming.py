"""The answers for a stored photo's boxes. They come from today's index, so they are those that `predict` gives."""

import sqlite3
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cat2real.data.annotations.reviews import REMOVED, open_labels, stored_box
from cat2real.data.images.margins import BLANK
from cat2real.model.embedding import Embedded
from cat2real.recognition.decisions import LOOK_AT, Prediction
from cat2real.recognition.recognizer import Recognizer
from cat2real.service.labels import CROPS, picture_of
from cat2real.service.live import Batcher

UNREADABLE = Prediction("error", [], note="the photo cannot be read")


class Answered(NamedTuple):
    row: sqlite3.Row
    prediction: Prediction


class Namer:
    def __init__(self, data: Path, batcher: Batcher) -> None:
        self.data, self.batcher, self.recognizer = data, batcher, batcher.live.recognizer
        self.remembered = lru_cache(maxsize=64)(self.predictions)

    def current(self) -> Recognizer:
        if (recognizer := self.batcher.live.current()) is not self.recognizer:
            self.recognizer = recognizer
            self.remembered.cache_clear()  # or it would keep the last catalog in memory
        return recognizer

    def answered(self, photo: int) -> list[Answered]:
        """A label changes no answer until the next sync, so the catalog is not searched again after each."""
        rows = self.crops(photo)
        known = self.remembered(self.current(), photo, tuple((row["id"], row["box"]) for row in rows))
        return [Answered(row, known[row["id"]]) for row in self.crops(photo) if row["id"] in known]

    def crops(self, photo: int) -> list[sqlite3.Row]:
        with open_labels(self.data) as db:
            return db.execute(
                f"{CROPS} WHERE photo = ? AND +verdict != ? ORDER BY crops.id", [photo, REMOVED]
            ).fetchall()

    def predictions(self, recognizer: Recognizer, photo: int, boxes: object) -> dict[int, Prediction]:
        """By crop. `boxes` only tells the cache that they have changed."""
        model = recognizer.metadata["model"]["fingerprint"]
        self.embed([row for row in self.crops(photo) if row["model"] != model])
        every = self.crops(photo)
        rows = [row for row in every if row["model"] == model]
        embedded = Embedded(vectors_of(rows), {i: BLANK for i, row in enumerate(rows) if row["is_blank"]})
        places = [("", box) if (box := stored_box(row["box"])) else None for row in rows]
        found = dict(zip((row["id"] for row in rows), recognizer.answer(embedded, LOOK_AT, None, places), strict=True))
        with open_labels(self.data, write=True) as db:  # for the order of the queue
            query = "UPDATE crops SET status = ?, suggested = ?, certainty = ? WHERE id = ?"
            db.executemany(query, [(p.status, p.matches[0].product_id, p.certainty, i) for i, p in found.items()])
        return {row["id"]: found.get(row["id"], UNREADABLE) for row in every}

    def embed(self, rows: list[sqlite3.Row]) -> None:
        if not rows:
            return
        recognizer, (vectors, errors) = self.batcher.submit([picture_of(self.data, row) for row in rows]).result()
        model = recognizer.metadata["model"]["fingerprint"]
        values = [
            (model, vector.tobytes(), i in errors, row["id"], row["box"])
            for i, (row, vector) in enumerate(zip(rows, vectors.numpy(), strict=True))
            if errors.get(i, BLANK) == BLANK
        ]
        with open_labels(self.data, write=True) as db:
            db.executemany("UPDATE crops SET model = ?, vector = ?, is_blank = ? WHERE id = ? AND box = ?", values)


def vectors_of(rows: Sequence[sqlite3.Row]) -> Tensor:
    return torch.from_numpy(np.array([np.frombuffer(row["vector"], np.float32) for row in rows]))

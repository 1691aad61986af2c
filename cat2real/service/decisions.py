"""The page's requests about one crop: what it could be, the decision on it, and taking that back."""

import os
import sqlite3
from typing import Literal

from fastapi import APIRouter
from pydantic import Field

from cat2real.data.annotations import reviews
from cat2real.data.annotations.reviews import open_labels
from cat2real.data.pictures import Picture
from cat2real.service import labels, review_queue
from cat2real.service.api import candidates
from cat2real.service.labels import CROPS, Missing, box_text, one
from cat2real.service.naming import Namer
from cat2real.service.shown import FromReviewer, Id, Json, shown_crop


class Next(FromReviewer):
    surest_first: bool = False


class Decision(FromReviewer):
    versions: dict[Id, Id] = Field(min_length=1, max_length=100, description="of each crop, as it was shown")
    verdict: Literal["", "product", "not in the catalog", "not a product", "skipped", "removed"]
    product: str = ""


def decision_routes(namer: Namer) -> APIRouter:
    router, data = APIRouter(prefix="/review"), namer.data

    def shown(rows: list[sqlite3.Row]) -> list[Json]:
        return [shown_crop(row, namer.recognizer.gallery.names) for row in rows]

    def stored(crop: int) -> sqlite3.Row:
        with open_labels(data) as db:
            return one(db, f"{CROPS} WHERE crops.id = ?", crop)

    def crops_at(label: Picture | None) -> list[sqlite3.Row]:
        """The crop that an index has made this picture of, unless its box has been changed since."""
        if not label:
            return []
        with open_labels(data) as db:
            values = f"photos/{os.path.basename(label.path)}", box_text(label.box), reviews.REMOVED
            return db.execute(f"{CROPS} WHERE file = ? AND box = ? AND +verdict != ?", values).fetchall()

    @router.post("/next")
    def next_crop(asked: Next) -> Json | None:
        if not (row := review_queue.first_in_line(data, asked.reviewer, asked.surest_first)):
            return None
        review_queue.hold(data, asked.reviewer, row["id"])
        return {"photo": row["photo"], "crop": row["id"]}

    @router.post("/crops/{crop}/look")
    def look(crop: Id, asked: FromReviewer) -> Json:
        answered = {item.row["id"]: item for item in namer.answered(stored(crop)["photo"])}
        if crop not in answered:
            raise Missing("this box is no longer there")
        (row, prediction), recognizer = answered[crop], namer.recognizer
        review_queue.hold(data, asked.reviewer, crop)
        score = prediction.matches[0].score if prediction.matches else 1
        return {
            "crop": shown_crop(row, recognizer.gallery.names, prediction),
            "note": prediction.note,
            "candidates": candidates(prediction)[:5],
            "alike": shown(review_queue.alike(data, recognizer, row, score)),
            "causes": shown([other for other in crops_at(prediction.label) if other["id"] != crop]),
            "conflicts": shown(review_queue.contradicting(data, recognizer, row)),
        }

    @router.post("/decisions")
    def decide(decision: Decision) -> Json:
        """When this has answered, the decision is on the disk."""
        recognizer, product = namer.current(), decision.product if decision.verdict == reviews.PRODUCT else ""
        if decision.verdict == reviews.PRODUCT and product not in recognizer.gallery.names:
            raise Missing("the catalog has no such product")
        labels.decide(data, decision.reviewer, decision.versions, decision.verdict, product)
        return {"conflicts": shown(review_queue.contradicting(data, recognizer, stored(next(iter(decision.versions)))))}

    @router.post("/undo")
    def undo(asked: FromReviewer) -> Json:
        return labels.undo(data, asked.reviewer)._asdict()

    return router

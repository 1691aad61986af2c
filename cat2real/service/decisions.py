"""The review page's requests about labels: the queue, the catalog, decisions, and what they are good for."""

import shlex
import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import Literal

from fastapi import APIRouter, Response
from pydantic import Field

from cat2real.data.annotations import reviews
from cat2real.data.annotations.reviews import open_labels
from cat2real.data.images import load_image
from cat2real.recognition.gallery import Gallery
from cat2real.recognition.recognizer import Recognizer
from cat2real.recognition.rule import PRECISION, fewest_crops
from cat2real.service import labels
from cat2real.service.api import candidates
from cat2real.service.labels import Missing
from cat2real.service.live import Batcher
from cat2real.service.review_queue import next_group
from cat2real.service.shown import FromReviewer, Id, Json, jpeg, shown_crop


class Next(FromReviewer):
    crop: Id | None = None
    surest_first: bool = False


class Decision(FromReviewer):
    versions: dict[Id, Id] = Field(min_length=1, max_length=100, description="of each crop, as it was shown")
    verdict: Literal["product", "not in the catalog", "not a product", "skipped", "removed"]
    product: str = ""


def decision_routes(data: Path, batcher: Batcher) -> APIRouter:
    router = APIRouter(prefix="/review")

    @router.post("/next")
    def next_crops(asked: Next) -> Json | None:
        if not (group := next_group(data, batcher, asked.reviewer, asked.crop, asked.surest_first)):
            return None
        crops = [shown_crop(row, batcher.live.recognizer.gallery.names) for row in group.crops]
        return {"crops": crops, "status": group.prediction.status, "candidates": candidates(group.prediction)}

    @router.post("/decisions")
    def decide(decision: Decision) -> None:
        """When this has answered, the decision is on the disk."""
        product = decision.product if decision.verdict == reviews.PRODUCT else ""
        if decision.verdict == reviews.PRODUCT and product not in batcher.live.current().gallery.names:
            raise Missing("the catalog has no such product")
        labels.change(data, decision.reviewer, decision.versions, verdict=decision.verdict, product=product)

    @router.post("/undo")
    def undo(asked: FromReviewer) -> Json:
        return {"crops": labels.undo(data, asked.reviewer)}

    @router.get("/products")
    def search(q: str) -> list[Json]:
        """Products whose id and name have every word; an id that is typed in full comes first."""
        gallery, words = batcher.live.current().gallery, folded(q).split()
        found = [product for product, text in search_texts(gallery).items() if all(word in text for word in words)]
        found.sort(key=lambda product: (product != q.strip(), len(gallery.names[product])))
        return [{"product_id": product, "name": gallery.names[product]} for product in found[:20]]

    @router.get("/packshot")
    def packshot(product: str) -> Response:
        gallery = batcher.live.current().gallery
        if product not in gallery.primaries:
            raise Missing("the catalog has no such product")
        return jpeg(load_image(gallery.primaries[product].picture(gallery.root), 320))

    @router.get("/progress")
    def progress() -> Json:
        return progress_of(data, batcher.live.current())

    return router


def progress_of(data: Path, recognizer: Recognizer) -> Json:
    with open_labels(data) as db:
        counts = dict(db.execute("SELECT verdict, count(*) FROM crops GROUP BY verdict").fetchall())
        query = "SELECT count(DISTINCT product), total(product = suggested) FROM crops WHERE verdict = ?"
        products, confirmed = db.execute(query, [reviews.PRODUCT]).fetchone()
    folder, index = shlex.quote(str(data)), shlex.quote(str(recognizer.index))
    return {
        "waiting": counts.get(reviews.OPEN, 0) + counts.get(reviews.SKIPPED, 0),
        "labelled": counts.get(reviews.PRODUCT, 0),
        "products": products,
        "calibrated": not recognizer.warning,
        "calibration_needs": max(0, fewest_crops(PRECISION) - int(confirmed)),
        "detector": bool(recognizer.detector),
        "commands": {
            "index": f"python recognize.py index --index {index} --data {folder}",
            "train": f"python stage1.py --data {folder} --out runs/reviewed --preset best",
            "detector": f"python recognize.py train-detector --data {folder} --out detector.pt",
        },
    }


@lru_cache(maxsize=1)
def search_texts(gallery: Gallery) -> dict[str, str]:
    return {product: folded(f"{product} {name}") for product, name in gallery.names.items()}


def folded(text: str) -> str:
    """Without case and accents."""
    return "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c))

"""What the review page's requests and answers have in common."""

import io
import sqlite3
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Response
from PIL import Image
from pydantic import BaseModel, Field

from cat2real.data.annotations import reviews
from cat2real.data.annotations.reviews import stored_box
from cat2real.recognition.decisions import Prediction, label_of

Json = dict[str, Any]
Id = Annotated[int, Field(ge=0, lt=2**63)]


class FromReviewer(BaseModel):
    reviewer: str = Field(min_length=1, max_length=64)


def shown_crop(row: sqlite3.Row, names: Mapping[str, str], prediction: Prediction | None = None) -> Json:
    """`product_id` is the label, or else an answer that is good enough to count the box by."""
    if prediction and row["verdict"] in (reviews.OPEN, reviews.SKIPPED):
        product, state = label_of(prediction)
    else:
        product, state = row["product"], "labelled" if row["product"] else row["verdict"]
    return {name: row[name] for name in ("id", "version", "photo", "verdict")} | {
        "photo_name": row["name"],
        "box": stored_box(row["box"]),
        "product_id": product,
        "state": state,
        "label": names.get(product) or product or state,
        "certainty": prediction.certainty if prediction else 0,
    }


def jpeg(image: Image.Image) -> Response:
    image.save(file := io.BytesIO(), "JPEG", quality=88)
    return Response(file.getvalue(), media_type="image/jpeg")

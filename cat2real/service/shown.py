"""What the review page's requests and answers have in common."""

import io
import sqlite3
from typing import Annotated, Any

from fastapi import Response
from PIL import Image
from pydantic import BaseModel, Field

from cat2real.data.annotations import reviews
from cat2real.data.annotations.reviews import stored_box

Json = dict[str, Any]
Id = Annotated[int, Field(ge=0, lt=2**63)]


class FromReviewer(BaseModel):
    reviewer: str = Field(min_length=1, max_length=64)


def shown_crop(row: sqlite3.Row, names: dict[str, str]) -> Json:
    """`product_id` is the label, or else a suggestion that is good enough to name the box by."""
    is_open = row["verdict"] in (reviews.OPEN, reviews.SKIPPED)
    product = row["suggested"] if is_open and row["status"] in ("ok", "guess") else row["product"]
    state = row["status"] if is_open else "labelled" if product else row["verdict"]
    shown = {name: row[name] for name in ("id", "version", "photo", "verdict", "certainty")}
    label = names.get(product) or product or state
    return shown | {
        "photo_name": row["name"],
        "box": stored_box(row["box"]),
        "product_id": product,
        "state": state,
        "label": label,
    }


def jpeg(image: Image.Image) -> Response:
    image.save(file := io.BytesIO(), "JPEG", quality=88)
    return Response(file.getvalue(), media_type="image/jpeg")

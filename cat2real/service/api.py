"""POST /predict and GET /health."""

import asyncio
import json
import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, File, Form, HTTPException, UploadFile
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError

from cat2real.data.images import Source
from cat2real.data.images.decoding import MOST_HELD, Allowance, Encoded, opened, read_header
from cat2real.data.pictures import BadImage, Box
from cat2real.recognition.decisions import Prediction
from cat2real.recognition.recognizer import Recognizer
from cat2real.service.live import Batcher
from cat2real.shelves.locating import Located

MAX_IMAGES, MAX_BOXES, MAX_TOP = 256, 2000, 100
Corners = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
WHOLE_PHOTOS = Allowance(MOST_HELD)  # pixels in memory at a time


class Candidate(BaseModel):
    product_id: str
    name: str
    score: float


class Answer(BaseModel):
    image: str = Field(description="the uploaded file's name")
    image_index: int = Field(description="its place among the uploads, from 0")
    status: str = Field(description="ok, guess, unknown, ambiguous or error")
    product_id: str | None = Field(None, description="the nearest product, whatever the status; null for an error")
    name: str | None = None
    score: float | None = None
    gap: float | None = None
    note: str = ""
    matches: list[Candidate] = []
    box: Corners | None = Field(None, description="x1, y1, x2, y2 in pixels of the upright photo")
    confidence: float | None = Field(None, description="the detector's")
    shelf_row: int | None = None
    position: int | None = None
    turn: int | None = Field(None, description="degrees anticlockwise by which a photo on its side was set upright")


class Facings(BaseModel):
    image: str
    image_index: int
    product_id: str = Field(description="empty for the boxes that have no name; `name` is then their status")
    name: str
    facings: int
    sure: int = Field(description="of the facings, those whose status is ok")


class Answers(BaseModel):
    predictions: list[Answer]
    counts: list[Facings] = Field(description="for each photo that has boxes, or was searched for them")


class Health(BaseModel):
    status: str = "ok"
    model: str
    model_fingerprint: str
    catalog: str = Field(description="the index's file name")
    products: int
    images: int
    syncs: int
    calibrated: bool
    detector: bool


class Part(NamedTuple):
    """A whole upload, or one box in it."""

    upload: int
    source: Source
    place: Located | None = None


def api_routes(batcher: Batcher) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    def health() -> Health:
        """Name the model and the catalog that answer now."""
        recognizer = batcher.live.current()
        model = recognizer.metadata["model"]
        return Health(
            model=Path(model["name"]).name if Path(model["name"]).is_absolute() else model["name"],
            model_fingerprint=model["fingerprint"],
            catalog=recognizer.index.name,
            products=len(recognizer.gallery.names),
            images=len(recognizer.gallery.stored),
            syncs=recognizer.metadata["syncs"],
            calibrated=not recognizer.warning,
            detector=bool(recognizer.detector),
        )

    @router.post("/predict")
    async def predict(
        image: Annotated[list[UploadFile], File(description="one or more photos")],
        boxes: Annotated[str, Form(description="JSON: [[x1, y1, x2, y2], ...]; or one such list for each photo")] = "",
        detect: Annotated[bool, Form(description="find the products in each photo")] = False,
        only: Annotated[list[str] | None, Form(description="a store's product ids: repeated, or as one list")] = None,
        top: Annotated[int, Form(ge=1, le=MAX_TOP)] = 5,
    ) -> Answers:
        """Name the product in each photo, or in each of its boxes. One that cannot be read gets an error row."""
        if len(image) > MAX_IMAGES:
            raise HTTPException(413, f"over the limit of {MAX_IMAGES} images in a request")
        if boxes and detect:
            raise HTTPException(422, "give boxes or detect, not both")
        names, contents = [upload.filename or "" for upload in image], await run_in_threadpool(contents_of, image)
        parts = [Part(i, content) for i, content in enumerate(contents)]
        if boxes or detect:
            parts = await run_in_threadpool(
                boxed_parts, batcher.live.recognizer, contents, read_boxes(boxes, len(image))
            )
        recognizer, embedded = await asyncio.wrap_future(batcher.submit([part.source for part in parts]))

        def respond() -> Answers:
            scope = recognizer.scope(read_ids(only, recognizer) if only else None)
            places = [part.place and part.place.on(part.upload) for part in parts]
            answers = list(zip(parts, recognizer.answer(embedded, top, scope, places), strict=True))
            counts = []
            for i, name in enumerate(names if boxes or detect else []):
                found = recognizer.count([prediction for part, prediction in answers if part.upload == i], scope)
                counts += [Facings(image=name, image_index=i, **count._asdict()) for count in found]
            return Answers(predictions=[as_answer(names, *answer) for answer in answers], counts=counts)

        return await run_in_threadpool(respond)

    return router


def contents_of(uploads: Sequence[UploadFile]) -> list[bytes]:
    """A JPEG can be decoded at a part of its size. Any other image takes all of its pixels in memory."""
    contents = [upload.file.read() for upload in uploads]
    for upload, content in zip(uploads, contents, strict=True):
        with suppress(BadImage), opened(content) as image:
            if image.width * image.height > MOST_HELD and image.format not in ("JPEG", "MPO"):
                limit = f"{MOST_HELD // 10**6} megapixels"
                raise HTTPException(
                    413, f"{upload.filename} is over the limit of {limit}: scale it down, or send a JPEG"
                )
    return contents


def holding(photo: Encoded) -> AbstractContextManager[None]:
    """Waits until there is room for the whole photo. At most two are read at a time, and a large one alone."""
    pixels = MOST_HELD // 2
    with suppress(BadImage):
        pixels = max(pixels, math.prod(read_header(photo).size))
    return WHOLE_PHOTOS.of(pixels)


def read_boxes(text: str, photos: int) -> Sequence[list[Box] | None]:
    if not text:
        return [None] * photos
    try:
        boxes = TypeAdapter(list[Corners] | list[list[Corners]]).validate_json(text)
    except ValidationError:
        raise HTTPException(
            422, "boxes must be JSON: [[x1, y1, x2, y2], ...], or one such list for each photo"
        ) from None
    each: list[Any] = boxes if boxes and isinstance(boxes[0], list) else [boxes]
    if len(each) != photos:
        raise HTTPException(422, f"there are {photos} photos, and boxes for {len(each)}: give one list for each photo")
    if sum(map(len, each)) > MAX_BOXES:
        raise HTTPException(413, f"over the limit of {MAX_BOXES} boxes in a request")
    if 0 < max((value for own in each for box in own for value in box), default=0) <= 1.5:
        raise HTTPException(422, "these boxes seem to be fractions of the photo: give them in pixels")
    return each


def read_ids(fields: list[str], recognizer: Recognizer) -> list[str]:
    """Each field is an id, a JSON list, or ids between commas or line ends."""
    ids = []
    for field in fields:
        if field in recognizer.gallery.names:
            ids.append(field)
        elif field.lstrip().startswith("["):
            try:
                ids += json.loads(field)
            except (ValueError, RecursionError):
                raise HTTPException(422, "only starts like a JSON list, and is not one") from None
        else:
            ids += re.split(r"[,\r\n]+", field)
    return ids


def boxed_parts(recognizer: Recognizer, contents: list[bytes], boxes: Sequence[list[Box] | None]) -> list[Part]:
    """Where no boxes are given, they are found."""
    parts = []
    for i, (content, given) in enumerate(zip(contents, boxes, strict=True)):
        with holding(content):
            parts += [Part(i, *crop) for crop in recognizer.cut_up(content, given)]
    return parts


def as_answer(names: list[str], part: Part, prediction: Prediction) -> Answer:
    matches = candidates(prediction)
    best: dict[str, Any] = matches[0].model_dump() | {"gap": round(prediction.gap, 4)} if matches else {}
    return Answer(
        image=names[part.upload],
        image_index=part.upload,
        status=prediction.status,
        note=prediction.note,
        matches=matches,
        **best,
        **(part.place._asdict() if part.place else {}),
    )


def candidates(prediction: Prediction) -> list[Candidate]:
    return [Candidate(product_id=m.product_id, name=m.name, score=round(m.score, 4)) for m in prediction.matches]

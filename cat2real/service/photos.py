"""The review page's requests about photos and boxes. It names them by their ids, and never names a file."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Form, Response, UploadFile

from cat2real.data.annotations import reviews
from cat2real.data.annotations.reviews import open_labels
from cat2real.data.images import load_image
from cat2real.data.images.decoding import file_digest
from cat2real.data.pictures import BadImage, Box, Picture
from cat2real.recognition.decisions import count_facings
from cat2real.service import labels
from cat2real.service.api import Corners, boxed_parts
from cat2real.service.labels import Suggestion, one, picture_of
from cat2real.service.live import Batcher
from cat2real.service.review_queue import CROPS, suggest
from cat2real.service.shown import FromReviewer, Id, Json, jpeg, shown_crop


class Drawn(FromReviewer):
    box: Corners
    version: Id = 0


def photo_routes(data: Path, batcher: Batcher) -> APIRouter:
    router = APIRouter(prefix="/review")

    def suggestion_for(photo: int, box: Box) -> Suggestion:
        with open_labels(data) as db:
            file = one(db, "SELECT file FROM photos WHERE id = ?", photo)["file"]
        (suggestion,) = suggest(batcher, [Picture(str(reviews.review_folder(data) / file), box)])
        if not suggestion.vector:
            raise BadImage("this box is empty, or lies outside the photo")
        return suggestion

    @router.post("/photos")
    def upload(image: UploadFile, shelf: Annotated[bool, Form()] = False) -> Json:
        content, recognizer = image.file.read(), batcher.live.current()
        load_image(content, 32)  # a bad image ends here
        parts = boxed_parts(recognizer, [content], [None]) if shelf and recognizer.detector else []
        boxes = [part.place and part.place.box for part in parts] if shelf else [None]
        places = [("", box) if box else None for box in boxes]
        suggestions = suggest(batcher, [part.source for part in parts] if shelf else [content], places)
        digest = file_digest(content)
        return {
            "id": labels.add_upload(data, content, digest, image.filename or "", zip(boxes, suggestions, strict=True))
        }

    @router.get("/photos")
    def recent_photos() -> list[Json]:
        with open_labels(data) as db:
            return [dict(row) for row in db.execute("SELECT id, name FROM photos ORDER BY id DESC LIMIT 200")]

    @router.get("/photos/{photo}")
    def photo_with_boxes(photo: Id) -> Json:
        names = batcher.live.current().gallery.names
        with open_labels(data) as db:
            about = dict(one(db, "SELECT id, name, width, height FROM photos WHERE id = ?", photo))
            rows = db.execute(f"{CROPS} WHERE photo = ? AND verdict != ?", [photo, reviews.REMOVED]).fetchall()
        crops = [shown_crop(row, names) for row in rows]
        counted = (crop for crop in crops if crop["verdict"] != reviews.NOT_A_PRODUCT)
        status = {"labelled": "ok", "ok": "ok", "guess": "guess"}
        counts = count_facings(((c["product_id"], status.get(c["state"], "unknown")) for c in counted), names)
        return about | {"crops": crops, "counts": [count._asdict() for count in counts]}

    @router.delete("/photos/{photo}")
    def discard(photo: Id) -> None:
        labels.discard_photo(data, photo)

    @router.get("/photos/{photo}/image")
    def photo_image(photo: Id) -> Response:
        with open_labels(data) as db:
            row = one(db, "SELECT file, 'null' AS box FROM photos WHERE id = ?", photo)
        return jpeg(load_image(picture_of(data, row), 1600, trim="none"))

    @router.get("/crops/{crop}/image")
    def crop_image(crop: Id) -> Response:
        with open_labels(data) as db:
            row = one(db, f"{CROPS} WHERE crops.id = ?", crop)
        return jpeg(load_image(picture_of(data, row), 480, trim="none"))

    @router.post("/photos/{photo}/boxes")
    def draw_box(photo: Id, drawn: Drawn) -> Json:
        return {"id": labels.draw_box(data, drawn.reviewer, photo, drawn.box, suggestion_for(photo, drawn.box))}

    @router.post("/crops/{crop}/box")
    def move_box(crop: Id, drawn: Drawn) -> None:
        with open_labels(data) as db:
            photo = one(db, "SELECT photo FROM crops WHERE id = ?", crop)["photo"]
        suggestion = suggestion_for(photo, drawn.box)._asdict()
        labels.change(data, drawn.reviewer, {crop: drawn.version}, box=labels.box_text(drawn.box), **suggestion)

    return router

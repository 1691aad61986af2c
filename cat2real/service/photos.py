"""The page's requests about photos and boxes. It names them by their ids, and never names a file."""

import io
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Form, Query, Response, UploadFile
from PIL import ImageDraw

from cat2real.audit.photos import fault_of
from cat2real.data.annotations import reviews
from cat2real.data.annotations.reviews import open_labels
from cat2real.data.images import load_image, whole_photo
from cat2real.data.images.decoding import file_digest
from cat2real.data.writing import row_writer
from cat2real.recognition.decisions import Count, count_facings
from cat2real.reports.audit import around
from cat2real.service import labels
from cat2real.service.api import Corners, contents_of, holding
from cat2real.service.labels import CROPS, one, picture_of
from cat2real.service.naming import Namer
from cat2real.service.shown import FromReviewer, Id, Json, jpeg, shown_crop
from cat2real.shelves.locating import locate_found

Side = Annotated[int, Query(ge=16, le=3000)]


class Drawn(FromReviewer):
    box: Corners
    version: Id = 0


def photo_routes(namer: Namer) -> APIRouter:
    router, data = APIRouter(prefix="/review"), namer.data

    @router.post("/photos")
    def upload(image: UploadFile, shelf: Annotated[bool, Form()] = False) -> Json:
        """A shelf that must be taken again is answered at once, without naming its packs."""
        (content,), recognizer, name = contents_of([image]), namer.current(), image.filename or ""
        digest, fault = file_digest(content), ""
        if not (shelf and recognizer.detector):
            load_image(content, 32)  # a bad image ends here
            photo, is_new = labels.add_upload(data, content, digest, name, [] if shelf else [None], None)
        else:
            with holding(content):
                seen, whole = recognizer.survey(content), whole_photo(content)
                fault = fault_of(whole, seen)
                if seen.turn:  # it is kept upright, so that nothing else need know
                    whole.rotate(seen.turn, expand=True).resize(seen.size).save(
                        file := io.BytesIO(), "JPEG", quality=95
                    )
                    content = file.getvalue()
                del whole
            boxes = [seen.upright(place.box) for place in locate_found(seen)]
            shelves = {"rails": seen.rails.tolist(), "gaps": [found.box for found in seen.gaps]}
            photo, is_new = labels.add_upload(data, content, digest, name, boxes, shelves)
        if not fault:
            namer.answered(photo)
        return {"id": photo, "is_new": is_new, "retake": fault}

    @router.get("/photos/{photo}")
    def photo_with_boxes(photo: Id) -> Json:
        with open_labels(data) as db:
            about = dict(
                one(db, "SELECT id, name, width, height, added FROM photos WHERE id = ? AND NOT removed", photo)
            )
        names = namer.current().gallery.names
        crops = [shown_crop(row, names, prediction) for row, prediction in namer.answered(photo)]
        packs = (crop for crop in crops if crop["verdict"] != reviews.NOT_A_PRODUCT)
        counts = count_facings(((c["product_id"], c["state"].replace("labelled", "ok")) for c in packs), names)
        return about | {"crops": crops, "counts": [count._asdict() for count in counts]}

    @router.get("/photos/{photo}/counts.csv")
    def counts_table(photo: Id) -> Response:
        shown, file = photo_with_boxes(photo), io.StringIO()
        write = row_writer(file, ["image", *Count._fields])
        for count in shown["counts"]:
            write([shown["name"], *count.values()])
        return Response(file.getvalue(), media_type="text/csv", headers={"Content-Disposition": "attachment"})

    @router.post("/photos/{photo}/removal")
    def remove(photo: Id, asked: FromReviewer) -> None:
        labels.remove_photo(data, asked.reviewer, photo)

    @router.get("/photos/{photo}/image")
    def photo_image(photo: Id, side: Side = 2400) -> Response:
        with open_labels(data) as db:
            row = one(db, "SELECT file, 'null' AS box, max(width, height) AS side FROM photos WHERE id = ?", photo)
        return jpeg(load_image(picture_of(data, row), min(side, row["side"]), trim="none"))

    @router.get("/photos/{photo}/place")
    def place_image(photo: Id, box: Annotated[Corners, Query()]) -> Response:
        """A place on the shelf, marked, with what is around it."""
        with open_labels(data) as db:
            row = one(db, "SELECT file, 'null' AS box, width, height FROM photos WHERE id = ?", photo)
        image = load_image(picture_of(data, row), 1200, trim="none")
        corners = np.sort(np.clip(box, 0, [row["width"], row["height"]] * 2).reshape(2, 2), axis=0).reshape(1, 4)
        corners = corners * image.width / row["width"]
        ImageDraw.Draw(image).rectangle(corners[0].tolist(), outline="#ffd500", width=6)
        corner, sides = around(corners, image.size)
        return jpeg(image.crop((*corner, *(corner + sides + 1))))

    @router.get("/crops/{crop}/image")
    def crop_image(crop: Id, side: Side = 480) -> Response:
        with open_labels(data) as db:
            row = one(db, f"{CROPS} WHERE crops.id = ?", crop)
        return jpeg(load_image(picture_of(data, row), side, trim="none"))

    @router.post("/photos/{photo}/boxes")
    def draw_box(photo: Id, drawn: Drawn) -> Json:
        return {"id": labels.draw_box(data, drawn.reviewer, photo, drawn.box)}

    @router.post("/crops/{crop}/box")
    def move_box(crop: Id, drawn: Drawn) -> None:
        labels.move_box(data, drawn.reviewer, crop, drawn.version, drawn.box)

    return router

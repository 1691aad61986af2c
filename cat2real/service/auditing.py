"""POST /audit; and the page's audit, which is of stored photos and heeds their labels."""

import json
import sqlite3
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, File, Form, HTTPException, Response, UploadFile
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from cat2real.audit import history
from cat2real.audit.auditor import TABLES, Audit, Auditor
from cat2real.audit.photos import Photo, inspected, read_photo, with_packs
from cat2real.data.annotations import reviews
from cat2real.data.annotations.reviews import open_labels, review_folder, stored_box
from cat2real.data.images import whole_photo
from cat2real.data.tables.workbooks import WORKBOOKS
from cat2real.errors import UserError
from cat2real.recognition.decisions import Prediction
from cat2real.recognition.gallery import Match
from cat2real.recognition.recognizer import Recognizer
from cat2real.reports.audit import needs_fixing, write_audit
from cat2real.service.api import contents_of, holding
from cat2real.service.labels import one
from cat2real.service.naming import Answered, Namer, vectors_of
from cat2real.service.shown import Id, Json
from cat2real.shelves.detector import Found, Survey
from cat2real.shelves.layout import places
from cat2real.shelves.locating import Located

MAX_PHOTOS = 40
MEDIA = {"html": "text/html", "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"}


class Options(BaseModel):
    bay: str = Field("bay", description="its name, by which the plan and an earlier audit find it")
    plan: UploadFile | None = None
    since: UploadFile | None = Field(None, description="an earlier answer in JSON, or an audit.json")
    share_by: str | None = Field(None, description="a column of the catalog, such as brand")
    shelves_from: Literal["top", "floor"] | None = None
    format: Literal["json", "html", "xlsx"] = "json"


class OfUploads(Options):
    image: list[UploadFile] = Field(description="the photos of one bay")


class OfStored(Options):
    photo: list[Id]


def audit_routes(namer: Namer) -> APIRouter:
    router = APIRouter()

    @router.post("/audit")
    def audit(asked: Annotated[OfUploads, File()]) -> Response:
        """The tables of `recognize.py audit` for one bay; or its report, or its workbook."""
        recognizer, contents = namer.current(), contents_of(asked.image)

        def read(i: int) -> Photo:
            name = asked.image[i].filename or ""
            is_taken = any(other.filename == name for other in asked.image[:i])  # phones call every photo image.jpg
            with holding(contents[i]):
                return read_photo(recognizer, f"{name} ({i + 1})" if is_taken else name, contents[i])

        return respond(recognizer, asked, read, len(contents), lambda _: None)

    @router.post("/review/audit", include_in_schema=False)
    def audit_stored(asked: Annotated[OfStored, Form()]) -> Response:
        recognizer, crops = namer.current(), dict[object, Json]()

        def read(i: int) -> Photo:
            answered = [a for a in namer.answered(asked.photo[i]) if a.row["verdict"] != reviews.NOT_A_PRODUCT]
            photo = stored_photo(namer, asked.photo[i], [a for a in answered if a.prediction.matches])
            for row, _ in answered:
                crops[photo.name, stored_box(row["box"])] = {"photo": row["photo"], "crop": row["id"]}
            return photo

        def link(result: Audit) -> None:
            """For each row of the tables, where the page shows it."""
            ids = {photo.name: number for photo, number in zip(result.read, asked.photo, strict=True)}
            for row in result.products:
                spots = result.findings.products[row["product_id"]].spots()
                row["places"] = [crops.get((p.name, box), {"photo": ids[p.name]}) | {"box": box} for p, box in spots]
                row["needs_fixing"] = needs_fixing(row)
            for row in result.gaps + result.photos:
                row["photo"] = ids[row["image"]]

        return respond(recognizer, asked, read, len(asked.photo), link)

    return router


def respond(
    recognizer: Recognizer, asked: Options, read: Callable[[int], Photo], count: int, link: Callable[[Audit], object]
) -> Response:
    if count > MAX_PHOTOS:
        raise HTTPException(413, f"over the limit of {MAX_PHOTOS} photos of a bay")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            plan, since = saved(asked.plan, folder / "plan"), saved(asked.since, folder / "since")
            auditor = Auditor(recognizer, plan, since, asked.share_by, asked.shelves_from)
        except UserError as error:
            raise UserError(str(error).replace(f"{folder}/", "the ")) from None
        result = auditor.audit_read(asked.bay, list(map(read, range(count))))
        if asked.format != "json":
            write_audit(folder / "out", auditor, [result])
            return Response((folder / f"out/audit.{asked.format}").read_bytes(), media_type=MEDIA[asked.format])
    link(result)
    tables = {name: getattr(result, name) for name in (*TABLES, "shelves_from", "notes")}
    return JSONResponse(tables | history.as_json([result.memory]))


def saved(upload: UploadFile | None, path: Path) -> Path | None:
    """Of the client's name for it, only an ending that we know is kept."""
    if not upload or not upload.size:
        return None
    suffix = Path(upload.filename or "").suffix.casefold()
    path = path.with_suffix(suffix if suffix in WORKBOOKS else "")
    path.write_bytes(upload.file.read())
    return path


def stored_photo(namer: Namer, photo: int, answered: list[Answered]) -> Photo:
    with open_labels(namer.data) as db:
        about = one(db, "SELECT * FROM photos WHERE id = ? AND NOT removed", photo)
    shelves, size = json.loads(about["shelves"]), (about["width"], about["height"])
    boxes, rails = (
        [stored_box(row["box"]) or (0, 0, *size) for row, _ in answered],
        np.reshape(shelves["rails"], (-1, 2)),
    )
    survey = Survey(0, size, [Found(box, 1) for box in boxes], [Found(tuple(box), 1) for box in shelves["gaps"]], rails)
    with holding(file := str(review_folder(namer.data) / about["file"])):
        read = inspected(f"{about['name']} ({photo})", whole_photo(file), survey)
    located = [Located(box, None, *place) for box, place in zip(boxes, places(boxes, rails), strict=True)]
    predictions = [as_labelled(namer.recognizer, *item) for item in answered]
    return with_packs(read, namer.recognizer, located, predictions, vectors_of([row for row, _ in answered]))


def as_labelled(recognizer: Recognizer, row: sqlite3.Row, prediction: Prediction) -> Prediction:
    if row["product"] in recognizer.gallery.names:
        match = Match(row["product"], recognizer.gallery.names[row["product"]], 1.0, prediction.matches[0].image, 0)
        return Prediction("ok", [match], 1.0, chance=1.0)
    return prediction._replace(status="unknown", chance=0.0) if row["verdict"] == reviews.NOT_IN_CATALOG else prediction

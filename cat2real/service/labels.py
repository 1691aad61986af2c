"""Every change that the review page makes to the labels. Each is one transaction, and can be undone."""

import json
import shutil
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from cat2real.data.annotations.reviews import OPEN, REMOVED, SKIPPED, open_labels, review_folder, stored_box
from cat2real.data.images.decoding import opened, read_header
from cat2real.data.pictures import Box, Picture
from cat2real.data.writing import whole_file
from cat2real.errors import UserError

NEW_CROP = (
    "INSERT INTO crops (photo, box, verdict, status, suggested, certainty, model, vector) VALUES (?,?,?,?,?,?,?,?)"
)


class Conflict(UserError):
    """Someone else has changed a crop meanwhile."""


class Missing(UserError):
    """There is no such photo, crop or product."""


class Suggestion(NamedTuple):
    """What the recognizer says about a crop."""

    status: str
    suggested: str
    certainty: float
    model: str = ""  # that has made the vector
    vector: bytes = b""


def one(db: sqlite3.Connection, query: str, *values: object) -> sqlite3.Row:
    if not (row := db.execute(query, values).fetchone()):
        raise Missing("this photo or box is no longer there")
    return row


def picture_of(data: Path, row: sqlite3.Row) -> Picture:
    """`row` has a crop's box and its photo's file."""
    return Picture(str(review_folder(data) / row["file"]), stored_box(row["box"]))


def box_text(box: Box | None) -> str:
    return json.dumps(box and [float(value) for value in box])


def own_file(file: str | bytes, digest: int) -> str:
    """A photo's name in the review folder. It comes from the content, never from a client."""
    with opened(file) as image:
        return f"photos/{digest % 2**64:016x}.{str(image.format).lower()}"


def add_photo(db: sqlite3.Connection, digest: int, file: str, name: str, size: tuple[int, int]) -> int:
    query = "INSERT OR IGNORE INTO photos (digest, file, name, width, height) VALUES (?, ?, ?, ?, ?)"
    db.execute(query, [digest, file, name.encode(errors="replace").decode()[:200], *size])
    return one(db, "SELECT id FROM photos WHERE digest = ?", digest)["id"]


def add_crop(db: sqlite3.Connection, photo: int, box: Box | None, suggestion: Suggestion) -> int:
    """A box that the photo has already is not added again."""
    if known := db.execute("SELECT id FROM crops WHERE photo = ? AND box = ?", [photo, box_text(box)]).fetchone():
        return known["id"]
    return db.execute(NEW_CROP, [photo, box_text(box), OPEN, *suggestion]).lastrowid or 0


def add_upload(
    data: Path, content: bytes, digest: int, name: str, crops: Iterable[tuple[Box | None, Suggestion]]
) -> int:
    """A photo that is here already keeps its boxes, which someone may have adjusted."""
    with open_labels(data, write=True) as db:
        file = own_file(content, digest)
        if not (review_folder(data) / file).exists():
            with whole_file(review_folder(data) / file) as scratch:
                scratch.write_bytes(content)
        photo = add_photo(db, digest, file, name, read_header(content).size)
        if not db.execute("SELECT 1 FROM crops WHERE photo = ? AND verdict != ?", [photo, REMOVED]).fetchone():
            for box, suggestion in crops:
                add_crop(db, photo, box, suggestion)
        return photo


def draw_box(data: Path, reviewer: str, photo: int, box: Box, suggestion: Suggestion) -> int:
    with open_labels(data, write=True) as db:
        one(db, "SELECT id FROM photos WHERE id = ?", photo)
        crop = db.execute(NEW_CROP, [photo, box_text(box), REMOVED, *suggestion]).lastrowid or 0
        apply_change(db, reviewer, {crop: 0}, {"verdict": OPEN})  # so that an undo removes it
        return crop


def change(data: Path, reviewer: str, versions: Mapping[int, int], **values: object) -> None:
    """Set these columns of the crops, if each still has the version that the reviewer saw."""
    with open_labels(data, write=True) as db:
        apply_change(db, reviewer, versions, values)
        if values.get("verdict") not in (None, SKIPPED, REMOVED):
            for crop in versions:
                keep_photo(
                    db,
                    data,
                    one(db, "SELECT photos.* FROM photos JOIN crops ON photo = photos.id WHERE crops.id = ?", crop),
                )


def apply_change(
    db: sqlite3.Connection, reviewer: str, versions: Mapping[int, int], values: Mapping[str, object]
) -> None:
    before = {
        crop: dict(one(db, "SELECT box, verdict, product, version FROM crops WHERE id = ?", crop)) for crop in versions
    }
    if any(before[crop]["version"] != version for crop, version in versions.items()):
        raise Conflict("someone else has just changed this crop, so your change was not saved")
    db.execute("INSERT INTO changes (reviewer, before) VALUES (?, ?)", [reviewer, "{}"])
    (number,) = db.execute("SELECT last_insert_rowid()").fetchone()  # never used twice, so it serves as the version
    db.execute("UPDATE changes SET before = ? WHERE id = ?", [json.dumps(before), number])
    assignments = "".join(f"{column} = :{column}, " for column in values)
    rows = [{**values, "id": crop, "version": number} for crop in versions]
    db.executemany(f"UPDATE crops SET {assignments}version = :version, held_until = 0 WHERE id = :id", rows)


def keep_photo(db: sqlite3.Connection, data: Path, photo: sqlite3.Row) -> None:
    """A photo that was queued from elsewhere is copied here once it has a label, lest it be cleared away."""
    if Path(photo["file"]).is_absolute():
        file = own_file(photo["file"], photo["digest"])
        with whole_file(review_folder(data) / file) as scratch:
            shutil.copyfile(photo["file"], scratch)
        db.execute("UPDATE photos SET file = ? WHERE id = ?", [file, photo["id"]])


def undo(data: Path, reviewer: str) -> list[int]:
    """Take back the reviewer's last change, but not where someone else has changed a crop since. Returns the crops."""
    with open_labels(data, write=True) as db:
        if not (last := db.execute("SELECT * FROM changes WHERE reviewer = ? ORDER BY id DESC", [reviewer]).fetchone()):
            raise Conflict("there is nothing to undo")
        db.execute("DELETE FROM changes WHERE id = ?", [last["id"]])
        query = (
            "UPDATE crops SET model = iif(box = :box, model, ''), box = :box, verdict = :verdict, product = :product, "
            "version = :version WHERE id = :id AND version = :change"
        )
        before = json.loads(last["before"]).items()
        return [
            int(crop)
            for crop, old in before
            if db.execute(query, old | {"id": int(crop), "change": last["id"]}).rowcount
        ]


def discard_photo(data: Path, photo: int) -> None:
    """Drop its crops that have no label; and the photo itself, if that leaves none."""
    with open_labels(data, write=True) as db:
        file = one(db, "SELECT file FROM photos WHERE id = ?", photo)["file"]
        db.execute("DELETE FROM crops WHERE photo = ? AND verdict IN (?, ?, ?)", [photo, OPEN, SKIPPED, REMOVED])
        query = "DELETE FROM photos WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM crops WHERE photo = ?1)"
        is_gone = db.execute(query, [photo]).rowcount
    if is_gone and not Path(file).is_absolute():  # one that was queued from elsewhere is the user's
        (review_folder(data) / file).unlink(missing_ok=True)

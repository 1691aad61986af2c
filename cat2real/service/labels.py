"""Every change that the review page makes to the labels. Each is one transaction, and can be undone."""

import json
import shutil
import sqlite3
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cat2real.data.annotations.reviews import OPEN, REMOVED, SKIPPED, open_labels, review_folder, stored_box
from cat2real.data.images.decoding import opened, read_header
from cat2real.data.pictures import Box, Picture
from cat2real.data.writing import whole_file
from cat2real.errors import UserError
from cat2real.evaluation.detection import match_boxes

CROPS = "SELECT crops.*, file, name FROM crops JOIN photos ON photo = photos.id"
SAME_BOX = 0.7  # the IoU from which two boxes are on one pack
KEPT_FOR = 30 * 24 * 3600  # seconds for which a removed photo can be brought back


class Conflict(UserError):
    """Someone else has changed a crop meanwhile."""


class Missing(UserError):
    """There is no such photo, crop or product."""


class Undone(NamedTuple):
    crops: list[int]
    kept: int  # crops that someone else has changed since
    photo: int | None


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
    query = "INSERT OR IGNORE INTO photos (digest, file, name, width, height, added) VALUES (?, ?, ?, ?, ?, ?)"
    db.execute(query, [digest, file, name.encode(errors="replace").decode()[:200], *size, time.time()])
    return one(db, "SELECT id FROM photos WHERE digest = ?", digest)["id"]


def add_crop(
    db: sqlite3.Connection, photo: int, box: Box | None, verdict: str = OPEN, suggested: str = "", certainty: float = 0
) -> int:
    query = "INSERT INTO crops (photo, box, verdict, status, suggested, certainty) VALUES (?, ?, ?, 'unknown', ?, ?)"
    return db.execute(query, [photo, box_text(box), verdict, suggested, certainty]).lastrowid or 0


def add_upload(
    data: Path, content: bytes, digest: int, name: str, boxes: Sequence[Box | None], shelves: object
) -> tuple[int, bool]:
    """The photo, and whether it is new. One that is here already keeps its boxes, which someone may have adjusted."""
    with open_labels(data, write=True) as db:
        is_new = not db.execute("SELECT 1 FROM photos WHERE digest = ? AND NOT removed", [digest]).fetchone()
        file = own_file(content, digest)
        if not (review_folder(data) / file).exists():
            with whole_file(review_folder(data) / file) as scratch:
                scratch.write_bytes(content)
        photo = add_photo(db, digest, file, name, read_header(content).size)
        db.execute(
            "UPDATE photos SET removed = 0, shelves = coalesce(?, shelves) WHERE id = ?",
            [shelves and json.dumps(shelves), photo],
        )
        if not db.execute("SELECT 1 FROM crops WHERE photo = ? AND verdict != ?", [photo, REMOVED]).fetchone():
            for box in boxes:
                add_crop(db, photo, box)
        return photo, is_new


def draw_box(data: Path, reviewer: str, photo: int, box: Box) -> int:
    with open_labels(data, write=True) as db:
        check_box(db, photo, box, 0)
        crop = add_crop(db, photo, box, REMOVED)
        apply_change(db, reviewer, {crop: 0}, {"verdict": OPEN})  # so that an undo removes it
        return crop


def move_box(data: Path, reviewer: str, crop: int, version: int, box: Box) -> None:
    with open_labels(data, write=True) as db:
        check_box(db, one(db, "SELECT photo FROM crops WHERE id = ?", crop)["photo"], box, crop)
        apply_change(db, reviewer, {crop: version}, {"box": box_text(box), "model": ""})


def check_box(db: sqlite3.Connection, photo: int, box: Box, besides: int) -> None:
    width, height = one(db, "SELECT width, height FROM photos WHERE id = ? AND NOT removed", photo)
    if not (0 <= box[0] <= box[2] - 2 <= width - 2 and 0 <= box[1] <= box[3] - 2 <= height - 2):
        raise UserError("this box is empty, or lies outside the photo")
    rows = db.execute("SELECT box FROM crops WHERE photo = ? AND id != ? AND verdict != ?", [photo, besides, REMOVED])
    if match_boxes([box], [other for (text,) in rows if (other := stored_box(text))], SAME_BOX)[0] >= 0:
        raise Conflict("this pack has a box already, and a second would count it twice")


def decide(data: Path, reviewer: str, versions: Mapping[int, int], verdict: str, product: str) -> None:
    """If each crop still has the version that the reviewer saw."""
    with open_labels(data, write=True) as db:
        crops = [one(db, f"{CROPS} WHERE crops.id = ?", crop) for crop in versions]
        if verdict == SKIPPED and any(crop["verdict"] not in (OPEN, SKIPPED) for crop in crops):
            raise Conflict("this crop has a label, so it cannot be skipped")
        apply_change(db, reviewer, versions, {"verdict": verdict, "product": product})
        for photo in {crop["photo"] for crop in crops} if verdict not in (OPEN, SKIPPED, REMOVED) else ():
            keep_photo(db, data, one(db, "SELECT * FROM photos WHERE id = ?", photo))


def remove_photo(data: Path, reviewer: str, photo: int) -> None:
    """With its boxes and labels."""
    with open_labels(data, write=True) as db:
        one(db, "SELECT id FROM photos WHERE id = ? AND NOT removed", photo)
        versions = dict(db.execute("SELECT id, version FROM crops WHERE photo = ?", [photo]).fetchall())
        number = apply_change(db, reviewer, versions, {"verdict": REMOVED, "product": ""})
        db.execute("UPDATE changes SET photo = ? WHERE id = ?", [photo, number])
        db.execute("UPDATE photos SET removed = ? WHERE id = ?", [time.time(), photo])


def apply_change(
    db: sqlite3.Connection, reviewer: str, versions: Mapping[int, int], values: Mapping[str, object]
) -> int:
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
    return number


def keep_photo(db: sqlite3.Connection, data: Path, photo: sqlite3.Row) -> None:
    """A photo that was queued from elsewhere is copied here once it has a label, lest it be cleared away."""
    if Path(photo["file"]).is_absolute():
        file = own_file(photo["file"], photo["digest"])
        with whole_file(review_folder(data) / file) as scratch:
            shutil.copyfile(photo["file"], scratch)
        db.execute("UPDATE photos SET file = ? WHERE id = ?", [file, photo["id"]])


def undo(data: Path, reviewer: str) -> Undone:
    """Take back the reviewer's last change, but not where someone else has changed a crop since."""
    with open_labels(data, write=True) as db:
        if not (last := db.execute("SELECT * FROM changes WHERE reviewer = ? ORDER BY id DESC", [reviewer]).fetchone()):
            raise Conflict("there is nothing to undo")
        db.execute("DELETE FROM changes WHERE id = ?", [last["id"]])
        query = (
            "UPDATE crops SET model = iif(box = :box, model, ''), box = :box, verdict = :verdict, product = :product, "
            "version = :version WHERE id = :id AND version = :change"
        )
        before = {int(crop): old for crop, old in json.loads(last["before"]).items()}
        crops = [
            crop for crop, old in before.items() if db.execute(query, old | {"id": crop, "change": last["id"]}).rowcount
        ]
        photo = last["photo"] or (one(db, "SELECT photo FROM crops WHERE id = ?", crops[0])[0] if crops else None)
        db.execute("UPDATE photos SET removed = 0 WHERE id = ?", [photo])
        return Undone(crops, len(before) - len(crops), photo)


def delete_removed(data: Path) -> None:
    """The photos that were removed long ago, for good. One that was queued from elsewhere is the user's, and stays."""
    if not (review_folder(data) / "labels.sqlite").exists():
        return
    with open_labels(data, write=True) as db:
        old = db.execute(
            "SELECT id, file FROM photos WHERE removed BETWEEN 1 AND ?", [time.time() - KEPT_FOR]
        ).fetchall()
        for table, column in (("changes", "photo"), ("crops", "photo"), ("photos", "id")):
            db.executemany(f"DELETE FROM {table} WHERE {column} = ?", [[photo] for photo, _ in old])
    for file in (file for _, file in old if not Path(file).is_absolute()):
        (review_folder(data) / file).unlink(missing_ok=True)

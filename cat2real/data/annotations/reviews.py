"""What people have decided on the review page. It lies in the data folder, beside the user's own tables."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from cat2real.data.catalogs import data_folder
from cat2real.data.pictures import Box, Picture
from cat2real.errors import UserError, refuse_newer

FOLDER, VERSION = "cat2real-review", 2
PRODUCT, NOT_IN_CATALOG, NOT_A_PRODUCT = "product", "not in the catalog", "not a product"
OPEN, SKIPPED, REMOVED = "", "skipped", "removed"  # these say nothing about a crop
ONE_IN = 5  # so many reviewed photos give one for validation
# Each makes the format of its number from the one before.
SCHEMAS = {}
SCHEMAS[1] = """
CREATE TABLE IF NOT EXISTS photos (
    id INTEGER PRIMARY KEY AUTOINCREMENT, digest INTEGER NOT NULL UNIQUE, file TEXT NOT NULL, name TEXT NOT NULL,
    width INTEGER NOT NULL, height INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS crops (
    id INTEGER PRIMARY KEY AUTOINCREMENT, photo INTEGER NOT NULL REFERENCES photos, box TEXT NOT NULL,
    verdict TEXT NOT NULL DEFAULT '', product TEXT NOT NULL DEFAULT '', version INTEGER NOT NULL DEFAULT 0,
    status TEXT NOT NULL, suggested TEXT NOT NULL, certainty REAL NOT NULL,
    model TEXT NOT NULL DEFAULT '', vector BLOB NOT NULL DEFAULT x'',
    reviewer TEXT NOT NULL DEFAULT '', held_until REAL NOT NULL DEFAULT 0);
CREATE INDEX IF NOT EXISTS crops_by_photo ON crops (photo);
CREATE INDEX IF NOT EXISTS crops_by_doubt ON crops (verdict, certainty);
CREATE INDEX IF NOT EXISTS crops_by_suggestion ON crops (verdict, suggested);
CREATE INDEX IF NOT EXISTS crops_by_reviewer ON crops (reviewer);
CREATE TABLE IF NOT EXISTS changes (id INTEGER PRIMARY KEY AUTOINCREMENT, reviewer TEXT NOT NULL, before TEXT NOT NULL);
"""
SCHEMAS[2] = """
ALTER TABLE photos ADD added REAL NOT NULL DEFAULT 0;
ALTER TABLE photos ADD removed REAL NOT NULL DEFAULT 0;
ALTER TABLE photos ADD shelves TEXT NOT NULL DEFAULT '{"rails": [], "gaps": []}';
ALTER TABLE crops ADD is_blank INTEGER NOT NULL DEFAULT 0;
ALTER TABLE changes ADD photo INTEGER;
CREATE INDEX crops_by_label ON crops (verdict, product);
CREATE INDEX labels_by_age ON crops (version) WHERE verdict NOT IN ('', 'skipped', 'removed');
CREATE INDEX photos_by_file ON photos (file);
CREATE INDEX changes_by_reviewer ON changes (reviewer);
"""


class Reviewed(NamedTuple):
    picture: Picture  # its product is "" unless that is the verdict
    verdict: str
    split: str


def review_folder(data: Path) -> Path:
    return data_folder(data) / FOLDER


@contextmanager
def open_labels(data: Path, write: bool = False, needs: int = VERSION) -> Iterator[sqlite3.Connection]:
    """One transaction. When a writing one has ended, it is on the disk. An older file is upgraded as it `needs`."""
    path = review_folder(data) / "labels.sqlite"
    path.parent.mkdir(exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as db:
            db.row_factory = sqlite3.Row
            db.executescript("PRAGMA trusted_schema = OFF; PRAGMA foreign_keys = ON; PRAGMA synchronous = EXTRA")
            refuse_newer(path, version := db.execute("PRAGMA user_version").fetchone()[0], VERSION)
            if version < needs:
                upgrade(db)
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with db:
                yield db
    except sqlite3.DatabaseError as error:
        raise UserError(f"{path} cannot be used: {error}") from None


def upgrade(db: sqlite3.Connection) -> None:
    db.execute("BEGIN IMMEDIATE")
    with db:
        for version in range(db.execute("PRAGMA user_version").fetchone()[0] + 1, VERSION + 1):
            for statement in SCHEMAS[version].split(";"):
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {VERSION}")


def stored_box(text: str) -> Box | None:
    box = json.loads(text)
    return tuple(box) if box else None


def reviewed_crops(data: Path) -> list[Reviewed]:
    """Every crop that has a verdict. A photo's crops share a split, which follows its content."""
    folder = review_folder(data)
    if not (folder / "labels.sqlite").exists():
        return []
    with open_labels(data, needs=1) as db:
        rows = db.execute(
            "SELECT file, box, product, verdict, digest FROM crops JOIN photos ON photo = photos.id "
            "WHERE verdict IN (?, ?, ?) ORDER BY crops.id",
            [PRODUCT, NOT_IN_CATALOG, NOT_A_PRODUCT],
        ).fetchall()
    return [
        Reviewed(
            Picture(str(folder / file), stored_box(box), product, -1), verdict, "train" if digest % ONE_IN else "val"
        )
        for file, box, product, verdict, digest in rows
    ]

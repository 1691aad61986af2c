"""The index: one SQLite file with the catalog's vectors, and the model that made them."""

import json
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cat2real.data.pictures import Picture
from cat2real.errors import UserError, refuse_newer

APPLICATION_ID, VERSION = 0x43325249, 5
# The last two are single crops. A rejected one has been marked as showing no product of the catalog, and has none.
REJECTED, SCENE, PACKSHOT, PROTOTYPE_PHOTO, REVIEWED, LABELLED = range(-2, 4)
SMALLEST_STUDIO = 10  # products; the mean of fewer says little about the look of a studio, or of a store
Metadata = dict[str, Any]
SCHEMA = f"""
PRAGMA page_size = 16384;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS vectors (
    id INTEGER PRIMARY KEY AUTOINCREMENT, model TEXT NOT NULL, content TEXT NOT NULL, vector BLOB NOT NULL,
    UNIQUE (model, content));
CREATE TABLE IF NOT EXISTS images (
    product TEXT NOT NULL, name TEXT NOT NULL, path TEXT NOT NULL, box TEXT NOT NULL, is_photo INTEGER NOT NULL,
    stamp TEXT NOT NULL, content TEXT NOT NULL, vector INTEGER NOT NULL REFERENCES vectors);
CREATE INDEX IF NOT EXISTS images_by_vector ON images (vector);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Entry(NamedTuple):
    """A row of `images`: a catalog image, a scene made of one, a store photo for a prototype, or a single crop."""

    product: str
    name: str
    path: str  # relative to the data folder, if it lies there
    box: str  # "x1,y1,x2,y2", or ""
    kind: int  # one of the six above, in the column is_photo
    stamp: str  # size and times: while they stay, the file is not read again
    content: str  # the file's digest, and what else decides its vector

    def picture(self, root: str) -> Picture:
        box: Any = tuple(map(float, self.box.split(","))) if self.box else None
        return Picture(os.path.join(root, self.path), box, self.product)


def no_such_index(path: Path) -> UserError:
    return UserError(f"{path}: there is no such index; make it with `recognize.py index`")


@contextmanager
def connect(path: Path, create: bool = False) -> Iterator[sqlite3.Connection]:
    """Readers and a writer wait for each other, so nobody sees half of a transaction."""
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.is_file():
        raise no_such_index(path)
    try:
        is_new = not path.exists() or not path.stat().st_size
        with closing(sqlite3.connect(path, timeout=600, isolation_level=None)) as db:
            db.executescript("PRAGMA trusted_schema = OFF; PRAGMA foreign_keys = ON")
            if create and is_new:
                db.executescript(SCHEMA)
            if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise UserError(f"{path} is not a cat2real index")
            refuse_newer(path, db.execute("PRAGMA user_version").fetchone()[0], VERSION)
            yield db
    except sqlite3.IntegrityError:
        raise UserError(f"another sync changed {path} meanwhile: run this one again") from None
    except sqlite3.OperationalError as error:
        raise UserError(f"{path}: {error}. The last complete catalog is unchanged") from None
    except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
        raise UserError(f"{path} is damaged, or is not a cat2real index ({error})") from None


@contextmanager
def transaction(db: sqlite3.Connection, write: bool = True) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    with db:
        yield


def read_metadata(db: sqlite3.Connection) -> Metadata:
    """Brought up to date. No other code knows of older formats, but for `read_entries`."""
    stored = {name: json.loads(value) for name, value in db.execute("SELECT name, json FROM facts")}
    if not stored:
        return {}
    model = {"architecture": {}} | stored["model"]
    if calibration := stored.get("calibration"):
        # One that was made under `store_look` is of other scores. A look of -1 makes it outgrown.
        look = -1 if calibration.get("store_look") else 0
        calibration = dict(floor=[], data=None, look=look, stricter=[], lowest=None, labels="") | calibration
        share = calibration["missing_share"]
        calibration.setdefault("asked_share", None if share == 0.2 else share)  # that was the default
    # An index that names no arithmetic keeps its exact scores. One that does not say whether its model is corrected
    # is taken to be, so that its vectors are searched as they are.
    older = dict(data=stored["root"], arithmetic="fp32", corrected=True, frozen=False)
    return older | stored | {"model": model, "calibration": calibration}


def write_metadata(db: sqlite3.Connection, **metadata: object) -> None:
    db.executemany("REPLACE INTO facts VALUES (?, ?)", [(name, json.dumps(value)) for name, value in metadata.items()])


def read_entries(db: sqlite3.Connection) -> list[Entry]:
    rows = db.execute("SELECT product, name, path, box, is_photo, stamp, content FROM images ORDER BY rowid")
    entries = [Entry(product, name, os.fsdecode(path), *rest) for product, name, path, *rest in rows]
    if db.execute("SELECT 1 FROM facts WHERE name = 'no_blanks'").fetchone():
        return entries
    return [entry._replace(stamp="") for entry in entries]  # so that the next sync looks for blank packshots


def write_entries(db: sqlite3.Connection, entries: list[Entry], vector_ids: dict[str, int]) -> None:
    """A path that is not valid UTF-8 is stored as its bytes."""
    paths = (os.fsencode(e.path) if re.search("[\ud800-\udfff]", e.path) else e.path for e in entries)
    rows = ((*e[:2], path, *e[3:], vector_ids[e.content]) for e, path in zip(entries, paths, strict=True))
    db.execute("DELETE FROM images")
    write_metadata(db, no_blanks=True)
    db.executemany("INSERT INTO images VALUES (?,?,?,?,?,?,?,?)", rows)
    db.execute(f"PRAGMA user_version = {VERSION}")


def metadata_of(path: Path) -> Metadata:
    """What the last sync has left; nothing, if there has been none."""
    if not path.is_file() or not path.stat().st_size:
        return {}
    with connect(path) as db:
        return read_metadata(db)


def are_sound(vectors: np.ndarray) -> np.ndarray:
    """Every vector is of unit length, or has been shortened by the correction. A damaged one would win or lose all."""
    squares = np.einsum("ij,ij->i", vectors, vectors)
    return (squares > 1e-6) & (squares < 4)


def read_index(path: Path) -> tuple[Metadata, list[Entry], np.ndarray]:
    """One state of the catalog, whole, even while a sync runs."""
    with connect(path) as db, transaction(db, write=False):
        metadata, entries = read_metadata(db), read_entries(db)
        if not entries:
            raise UserError(f"{path} holds no catalog yet: let `recognize.py index` finish")
        query = "SELECT vectors.vector FROM images LEFT JOIN vectors ON images.vector = id ORDER BY images.rowid"
        try:
            vectors = np.empty((len(entries), metadata["width"]), np.float32)
            for i, (blob,) in enumerate(db.execute(query)):
                vectors[i] = np.frombuffer(blob, "<f4")
        except (KeyError, TypeError, ValueError) as error:
            raise sqlite3.DatabaseError(error) from None
    if len(damaged := np.flatnonzero(~are_sound(vectors))):
        raise UserError(f"{path} has a damaged vector of {entries[damaged[0]].product}: `recognize.py index` mends it")
    return metadata, entries, vectors


def of_products(entries: list[Entry]) -> list[Entry]:
    """All but the rejected crops, which come last."""
    return [entry for entry in entries if entry.kind != REJECTED]


def showing_the_store(entries: list[Entry], metadata: Metadata) -> list[int]:
    """The rows from which the look of a store is learnt, for a model that has no correction of its own."""
    rows = [i for i, entry in enumerate(entries) if entry.kind == SCENE or entry.kind >= REVIEWED]
    has_scenes = any(entries[i].kind == SCENE for i in rows)
    are_enough = has_scenes or len({entries[i].product for i in rows}) >= SMALLEST_STUDIO
    return rows if are_enough and not metadata["corrected"] else []


def searches_without_look(entries: list[Entry], metadata: Metadata) -> bool:
    """Whether that look is removed from the vectors that are searched. If not, it only serves to judge the answers.

    A tuned model has learnt the store already, but labelled photos would take other products' crops.
    """
    is_needed = metadata["frozen"] or any(entry.kind >= REVIEWED for entry in entries)
    return is_needed and len({entry.product for entry in entries}) >= SMALLEST_STUDIO


def standing(entries: list[Entry], metadata: Metadata) -> Metadata:
    """What a calibration was made for."""
    entries = of_products(entries)
    return dict(
        products=list(dict.fromkeys(entry.product for entry in entries)),
        prototypes=len({entry.product for entry in entries if entry.kind == PROTOTYPE_PHOTO}),
        look=len(showing_the_store(entries, metadata)) * searches_without_look(entries, metadata),
    )

"""The index: one SQLite file with the catalog's vectors, and the model that made them."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from checkpoints import Record, load_model
from cli import UserError
from encoder import Encoder

APPLICATION_ID, VERSION = 0x43325249, 1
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
    """A row of `images`: a catalog image, or a store photo that goes into a prototype."""

    product: str
    name: str
    path: str  # relative to the data folder, if it lies there
    box: str  # "x1,y1,x2,y2", or ""
    is_photo: int
    stamp: str  # size and times: while they stay, the file is not read again
    content: str  # the file's digest, and what else decides its vector


@contextmanager
def connect(path: Path, create: bool = False) -> Iterator[sqlite3.Connection]:
    """Readers and a writer wait for each other, so nobody sees half of a transaction."""
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.is_file():
        raise UserError(f"{path}: there is no such index; make it with `recognize.py index`")
    try:
        with closing(sqlite3.connect(path, timeout=600, isolation_level=None)) as db:
            db.executescript("PRAGMA trusted_schema = OFF; PRAGMA foreign_keys = ON")
            if create and not db.execute("PRAGMA page_count").fetchone()[0]:
                db.executescript(SCHEMA)
            if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise UserError(f"{path} is not a cat2real index")
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise UserError(f"{path} has format {version}, and this cat2real reads up to {VERSION}: upgrade it")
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


def read_facts(db: sqlite3.Connection) -> dict[str, Any]:
    return {name: json.loads(value) for name, value in db.execute("SELECT name, json FROM facts")}


def write_facts(db: sqlite3.Connection, **facts: object) -> None:
    db.executemany("REPLACE INTO facts VALUES (?, ?)", [(name, json.dumps(value)) for name, value in facts.items()])


def read_entries(db: sqlite3.Connection) -> list[Entry]:
    return list(map(Entry._make, db.execute(f"SELECT {', '.join(Entry._fields)} FROM images ORDER BY rowid")))


def read_index(path: Path) -> tuple[dict[str, Any], list[Entry], torch.Tensor]:
    """One state of the catalog, whole, even while a sync runs."""
    with connect(path) as db, transaction(db, write=False):
        facts, entries = read_facts(db), read_entries(db)
        if not entries:
            raise UserError(f"{path} holds no catalog yet: let `recognize.py index` finish")
        query = "SELECT vectors.vector FROM images LEFT JOIN vectors ON images.vector = id ORDER BY images.rowid"
        try:
            vectors = np.empty((len(entries), facts["width"]), np.float32)
            for i, (blob,) in enumerate(db.execute(query)):
                vectors[i] = np.frombuffer(blob, "<f4")
        except (KeyError, TypeError, ValueError) as error:
            raise sqlite3.DatabaseError(error) from None
    return facts, entries, torch.from_numpy(vectors)


def describe_model(name: str | Path, encoder: Encoder, index: Path) -> dict[str, Any]:
    """Where the model is, also as seen from the index, so that the two can move together."""
    local = Path(name).resolve() if Path(name).exists() else None
    return {
        "name": str(local or name),
        "beside": local and os.path.relpath(local, index.resolve().parent),
        "preprocessing": encoder.preprocessing,
        "fingerprint": encoder.fingerprint(),
    }


def load_index_model(index: Path, model: dict[str, Any], name: str | Path | None = None) -> tuple[Encoder, Record]:
    """The model that made the index, and no other."""
    if not name:
        name = model["name"]
        if model["beside"] and (beside := index.resolve().parent / model["beside"]).exists():
            name = str(beside)
        elif model["beside"] and not Path(name).exists():
            raise UserError(f"{index} was made with {name}, which is gone: say where it is with --model")
    encoder, record = load_model(name, model["preprocessing"]["size"])
    if encoder.fingerprint() != model["fingerprint"]:
        raise UserError(
            f"{name} has other weights or preprocessing than the model that made {index}. "
            "Give that one with --model, or run `recognize.py index --rebuild`"
        )
    return encoder, record

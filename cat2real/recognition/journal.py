"""The vectors that a long `predict` has made so far, so that it need not start again after a kill.

A vector is filed under its model and its file's size and times. The search is cheap, and is done anew.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch

from cat2real.data.images import file_stamp
from cat2real.data.pictures import BadImage, Picture
from cat2real.feedback import note
from cat2real.model.embedding import Embedded
from cat2real.model.encoder import fingerprint
from cat2real.recognition.index_file import Metadata

Embed = Callable[[Sequence[Picture]], Embedded]


@contextmanager
def resumable(embed: Embed, model: Metadata, out: Path) -> Iterator[Embed]:
    """Yield a drop-in for `embed`. The journal lies beside `out` until the run has ended."""
    path = out.with_name(f".resume-{out.name}")
    with closing(open_journal(path)) as db:
        if count := db.execute("SELECT count(*) FROM vectors").fetchone()[0]:
            note(f"resuming: {count} images are already embedded")
        try:
            yield partial(embed_the_rest, db, embed, fingerprint([], model))
        except BaseException:
            if not db.execute("SELECT 1 FROM vectors").fetchone():
                db.close()
                path.unlink()
            raise
    path.unlink()


def open_journal(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path)
    try:
        db.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB NOT NULL)")
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError:  # damaged, which only costs time
        db.close()
        path.unlink()
        return open_journal(path)
    return db


def embed_the_rest(db: sqlite3.Connection, embed: Embed, model: str, pictures: Sequence[Picture]) -> Embedded:
    keys = [key_of(picture, model) for picture in pictures]
    rows = [db.execute("SELECT vector FROM vectors WHERE key = ?", [key]).fetchone() for key in keys]
    vectors = {i: np.frombuffer(row[0], np.float32) for i, row in enumerate(rows) if row}
    todo = [i for i in range(len(pictures)) if i not in vectors]
    new, errors = embed([pictures[i] for i in todo])
    vectors |= dict(zip(todo, new.numpy(), strict=True))
    with db:
        good = [i for place, i in enumerate(todo) if place not in errors and keys[i]]
        db.executemany("REPLACE INTO vectors VALUES (?, ?)", [(keys[i], vectors[i].tobytes()) for i in good])
    in_order = np.array([vectors[i] for i in range(len(pictures))])
    return Embedded(torch.from_numpy(in_order), {todo[place]: error for place, error in errors.items()})


def key_of(picture: Picture, model: str) -> bytes | None:
    with suppress(BadImage):
        if not picture.problem:
            where = picture.box, picture.turn, os.path.abspath(picture.path)
            return os.fsencode(f"{model} {file_stamp(picture.path)} {where}")
    return None

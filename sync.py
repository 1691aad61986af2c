"""Make an index agree with a catalog export.

Vectors are stored by content as they are made, and the list of images is swapped in one last
transaction. So a sync that dies leaves the old catalog, and the next one finds its vectors.
"""

import os
import sqlite3
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from cache import Embedder
from checks import list_problems, load_crops
from cli import UserError, note, progress
from images import BadImage, Picture, file_digest
from index_file import Entry, connect, read_entries, read_facts, transaction, write_facts
from inputs import read_catalog
from streams import batches


def sync(
    index: Path,
    embedder: Embedder,
    model: dict[str, Any],
    root: Path,
    columns: Sequence[str] | None = None,
    photos: int | None = None,
    rebuild: bool = False,
    allow_removal: bool = False,
) -> dict[str, int]:
    """Return the counts. `columns` and `photos`, if None, stay as in the last sync."""
    root, fingerprint = root.resolve(), model["fingerprint"]
    with connect(index, create=True) as db:
        with transaction(db, write=False):
            facts, old = read_facts(db), read_entries(db)
        same_model = facts.get("model", model)["fingerprint"] == fingerprint
        if not (same_model or rebuild):
            raise UserError(
                f"{index} was made with other weights or preprocessing ({facts['model']['name']}). "
                "Pass --rebuild to embed the whole catalog with this model"
            )
        columns, photos = columns or facts.get("columns"), facts.get("photos", 0) if photos is None else photos
        before = {(e.product, e.path, e.box, e.is_photo): e for e in old}
        pictures, entries = list_entries(root, columns, photos, before)
        check_removal(old, [e for e in entries if e.content or key(e) in before], allow_removal)

        stored = vector_ids(db, fingerprint)
        todo = {e.content: p for p, e in zip(pictures, entries, strict=True) if e.content and e.content not in stored}
        embedded = embed_and_store(db, embedder, fingerprint, todo, {e.content for e in entries if e.is_photo})
        stored = vector_ids(db, fingerprint) if todo else stored

        new, unreadable = [], []
        for picture, entry in zip(pictures, entries, strict=True):
            if entry.content not in stored:
                problem = picture.problem or embedder.failed.get(todo.get(entry.content, picture), "not embedded")
                entry = entry._replace(stamp="", content=before.get(key(entry), entry).content)
                outcome = "it keeps its old vector" if entry.content in stored else "left out"
                unreadable.append((entry, picture._replace(problem=f"{problem}; {outcome}")))
            if entry.content in stored:
                new.append(entry)
        for entry, picture in unreadable:
            list_problems([picture], root / ("queries.csv" if entry.is_photo else "catalog.csv"))
        searchable = {entry.product for entry in new if not entry.is_photo}
        new = [entry for entry in new if entry.product in searchable]
        check_removal(old, new, allow_removal)

        with transaction(db):
            if read_facts(db).get("syncs") != facts.get("syncs"):
                raise sqlite3.IntegrityError
            if new != old or not same_model:
                db.execute("DELETE FROM images")
                db.executemany("INSERT INTO images VALUES (?,?,?,?,?,?,?,?)", ((*e, stored[e.content]) for e in new))
            unused = "SELECT id FROM vectors EXCEPT SELECT vector FROM images"
            db.execute(f"DELETE FROM vectors WHERE id IN ({unused})")
            (width,) = db.execute("SELECT length(vector) / 4 FROM vectors LIMIT 1").fetchone()
            write_facts(
                db,
                model=model,
                width=width,
                root=str(root),
                columns=columns,
                photos=photos,
                syncs=facts.get("syncs", 0) + 1,
            )
            if not same_model:
                write_facts(db, calibration=None)
    return changes(old, new) | {"embedded": embedded, "unreadable": len(unreadable)}


def key(entry: Entry) -> tuple[str, str, str, int]:
    return entry.product, entry.path, entry.box, entry.is_photo


def list_entries(
    root: Path, columns: Sequence[str] | None, photos: int, before: dict[tuple[str, str, str, int], Entry]
) -> tuple[list[Picture], list[Entry]]:
    """Tonight's images. One that cannot be read has no `content`."""
    catalog = read_catalog(root, columns)
    pictures = catalog.images + (store_photos(root, catalog.ids, columns, photos) if photos else [])
    entries = []
    for i, picture in enumerate(progress(pictures, "checking", unit="file")):
        path, box = picture.path.removeprefix(f"{root}{os.sep}"), ",".join(map(str, picture.box or ()))
        place, stamp, content = (picture.product, path, box, int(i >= len(catalog.images))), "", ""
        if not picture.problem:
            try:
                stat = os.stat(picture.path)  # ctime moves even when a copy restores mtime
                stamp, known = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}", before.get(place)
                same = known and known.stamp == stamp
                content = known.content if known and same else f"{file_digest(picture.path)} {box} {place[3]}"
            except (OSError, BadImage) as error:
                pictures[i] = picture._replace(problem=getattr(error, "strerror", str(error)))
        entries.append(Entry(picture.product, catalog.names.get(picture.product, ""), *place[1:], stamp, content))
    return pictures, entries


def store_photos(root: Path, known: list[str], columns: Sequence[str] | None, most: int) -> list[Picture]:
    """Each product's first `most` training crops."""
    taken, chosen = Counter[str](), []
    for picture in load_crops(root, known, columns, "train"):
        if taken[picture.product] < most:
            taken[picture.product] += 1
            chosen.append(picture)
    if strangers := sorted(taken.keys() - set(known)):
        note(
            f"photos of {len(strangers)} products that are not in the catalog are left out: {', '.join(strangers[:20])}"
        )
    if not chosen:
        raise UserError(f"{root} has no training crops to make prototypes from: add some, or pass --photos 0")
    return chosen


def check_removal(old: list[Entry], new: list[Entry], allowed: bool) -> None:
    had, has = ({entry.product for entry in entries if not entry.is_photo} for entries in (old, new))
    if not has:
        raise UserError("the catalog has no readable image: check its paths, and download images given as URLs first")
    if len(had - has) > len(had) / 5 and not allowed:
        raise UserError(
            f"this export would remove {len(had - has)} of {len(had)} products, over a fifth. "
            "If that is meant, pass --allow-removal"
        )


def vector_ids(db: sqlite3.Connection, fingerprint: str) -> dict[str, int]:
    return dict(db.execute("SELECT content, id FROM vectors WHERE model = ?", [fingerprint]))


def embed_and_store(
    db: sqlite3.Connection, embedder: Embedder, fingerprint: str, todo: dict[str, Picture], photos: set[str]
) -> int:
    count = 0
    for is_photo, contents in groupby(progress(todo, "embedding", unit="image"), photos.__contains__):
        for batch in batches(contents, 8 * embedder.chunk):
            vectors = embedder.embed([todo[content] for content in batch], catalog=not is_photo).numpy()
            rows = [
                (fingerprint, content, vector.astype("<f4").tobytes())
                for content, vector in zip(batch, vectors, strict=True)
                if todo[content] not in embedder.failed
            ]
            with transaction(db):
                db.executemany("INSERT OR IGNORE INTO vectors (model, content, vector) VALUES (?, ?, ?)", rows)
            count += len(rows)
    return count


def changes(old: list[Entry], new: list[Entry]) -> dict[str, int]:
    was, now = ({entry.product: entry.name for entry in entries} for entries in (old, new))
    had, has = ({key(entry): entry.content for entry in entries} for entries in (old, new))
    return {
        "products": len(now),
        "products added": len(now.keys() - was.keys()),
        "products removed": len(was.keys() - now.keys()),
        "products renamed": sum(was.get(product, name) != name for product, name in now.items()),
        "images": len(has),
        "images added": len(has.keys() - had.keys()),
        "images changed": sum(had.get(place, content) != content for place, content in has.items()),
        "images removed": len(had.keys() - has.keys()),
    }

"""Make an index agree with a catalog export.

Vectors are stored by content as they are made, and the list of images is swapped in one last
transaction. So a sync that dies leaves the old catalog, and the next one finds its vectors.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Container, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cat2real.data.catalogs import data_folder
from cat2real.data.downloads import forget_copies
from cat2real.data.images.margins import BLANK
from cat2real.data.pictures import list_problems
from cat2real.data.tables.reading import PLAINLY, Reading
from cat2real.errors import UserError
from cat2real.feedback import progress
from cat2real.model.embedding import Embedded
from cat2real.model.encoder import Encoder
from cat2real.model.processes import ProcessGroup
from cat2real.recognition.checks import Allowed, check_sync
from cat2real.recognition.index_file import (
    PACKSHOT,
    PROTOTYPE_PHOTO,
    SCENE,
    Entry,
    Metadata,
    are_sound,
    connect,
    of_products,
    read_entries,
    read_metadata,
    transaction,
    write_entries,
    write_metadata,
)
from cat2real.recognition.index_model import same_model
from cat2real.recognition.listing import Key, Listed, draw_scene, key, list_images, list_rejected, scenes_of
from cat2real.streams import batches

BATCH = 256  # images for each process; what a kill can cost


class CatalogExport(NamedTuple):
    """What the index is to agree with."""

    data: Path
    reading: Reading = PLAINLY
    photos: int = 0  # of each product, for a prototype


class Synced(NamedTuple):
    counts: dict[str, int]  # of what has changed
    entries: list[Entry]


def sync(
    index: Path,
    group: ProcessGroup,
    encoder: Encoder,
    about: Metadata,
    export: CatalogExport,
    rebuild: bool,
    allowed: Allowed,
) -> Synced:
    """`about` describes the model that the group embeds with: `model`, `corrected`, `frozen`, `arithmetic`."""
    data = export.data.resolve()
    model: Metadata = about["model"]
    with connect(index, create=True) as db:
        with transaction(db, write=False):
            metadata, rows = read_metadata(db), read_entries(db)
        is_new_model = not same_model(metadata.get("model", model), model)
        if is_new_model and not rebuild:
            raise UserError(
                f"{index} was made with other weights or preprocessing ({metadata['model']['name']}). "
                "Pass --rebuild to embed the whole catalog with this model"
            )
        mark = vectors_mark(metadata, model, is_new_model)
        old, before = of_products(rows), {key(entry): entry for entry in rows}
        left = Path(metadata["root"]) if metadata and metadata["root"] != str(data_folder(data)) else None
        listed = list_images(data, export.reading, export.photos, before)
        try:  # before the long work, as if every file that can be opened could be embedded
            hoped = {item.entry.content for item in listed} | {entry.content for entry in old}
            check_sync(old, listed, settle(listed, before, hoped - {""}), allowed, left)
        except UserError:
            list_problems(item.picture for item in listed)
            raise

        damaged = set_aside_damaged(db)
        listed, embedded = embed_new(db, group, mark, listed)
        stored = vector_ids(db, mark)
        new = settle(listed, before, stored)
        unreadable = report_unreadable(listed, new)
        check_sync(old, listed, new, allowed, left)
        if not about["corrected"]:
            scenes = scenes_of(new)
            missing = {scene.content: scene for scene in scenes if scene.content not in stored}
            for batch in batches(progress(missing.values(), "composing scenes", "image"), BATCH // 4):
                store(db, mark, batch, group.embed([draw_scene(e, str(data_folder(data)), encoder) for e in batch]))
            stored = vector_ids(db, mark)
            new += [scene for scene in scenes if scene.content in stored]
        marked, more = embed_new(db, group, mark, list_rejected(data, before))
        stored, rejected = vector_ids(db, mark), [item.entry for item in marked if not item.picture.problem]

        with transaction(db):
            if read_metadata(db).get("syncs") != metadata.get("syncs"):
                raise sqlite3.IntegrityError
            if new + rejected != rows or is_new_model or damaged:
                write_entries(db, new + rejected, stored)
            db.execute("DELETE FROM vectors WHERE id IN (SELECT id FROM vectors EXCEPT SELECT vector FROM images)")
            (width,) = db.execute("SELECT length(vector) / 4 FROM vectors LIMIT 1").fetchone()
            places = dict(data=str(data), root=str(data_folder(data)), photos=export.photos, **export.reading._asdict())
            write_metadata(db, mark=mark, width=width, syncs=metadata.get("syncs", 0) + 1, **about, **places)
            if is_new_model:
                write_metadata(db, calibration=None)
    forget_copies({entry.path for entry in old} - {entry.path for entry in new})
    return Synced(changes(old, new) | {"embedded": embedded + more, "unreadable": unreadable}, new + rejected)


def vectors_mark(metadata: Metadata, model: Metadata, is_new_model: bool) -> str:
    """What a model's vectors are filed under: its fingerprint, unless another configuration has had that too."""
    if not is_new_model:
        return metadata.get("mark") or model["fingerprint"]
    is_taken = metadata["model"]["fingerprint"] == model["fingerprint"]
    return f"{model['fingerprint']} {metadata['syncs']}" if is_taken else model["fingerprint"]


def settle(listed: list[Listed], before: Mapping[Key, Entry], stored: Container[str]) -> list[Entry]:
    """The index's new rows. An image that fails tonight keeps its old vector, unless it is blank.

    It may have a new address too, as a signed URL has every night. Then a packshot of its product that has gone stays.
    """
    tonight, gone, entries = {item.entry.content for item in listed}, defaultdict(list), []
    for place in before.keys() - {key(item.entry) for item in listed}:
        if (entry := before[place]).kind == PACKSHOT and entry.content not in tonight:
            gone[entry.product].append(entry)
    for picture, entry in listed:
        if entry.content not in stored and picture.problem != BLANK:
            spare = gone[entry.product] if entry.kind == PACKSHOT and picture.path else []
            spare.sort(reverse=True)
            earlier = before.get(key(entry)) or (spare.pop() if spare else entry)
            entry = earlier._replace(name=entry.name, stamp="")
        if entry.content in stored:
            entries.append(entry)
    searchable = {entry.product for entry in entries if entry.kind == PACKSHOT}
    return [entry for entry in entries if entry.product in searchable]


def report_unreadable(listed: list[Listed], new: list[Entry]) -> int:
    kept = {(entry.product, entry.kind) for entry in new if not entry.stamp}
    unreadable = [item for item in listed if item.picture.problem and item.entry.kind != PROTOTYPE_PHOTO]
    for picture, entry in unreadable:
        outcome = "it keeps its old vector" if (entry.product, entry.kind) in kept else "left out"
        list_problems([picture._replace(problem=f"{picture.problem}; {outcome}")])
    return len(unreadable)


def set_aside_damaged(db: sqlite3.Connection) -> bool:
    """So that their images are embedded again. Returns whether there are any."""
    rows = db.execute("SELECT id, CAST(vector AS BLOB) FROM vectors")
    damaged = [(i,) for i, blob in rows if not are_sound(np.frombuffer(blob, "<f4", len(blob) // 4)[None])[0]]
    with transaction(db):
        db.executemany("UPDATE vectors SET model = 'damaged ' || id WHERE id = ?", damaged)
    return bool(damaged)


def vector_ids(db: sqlite3.Connection, mark: str) -> dict[str, int]:
    return dict(db.execute("SELECT content, id FROM vectors WHERE model = ?", [mark]))


def embed_new(db: sqlite3.Connection, group: ProcessGroup, mark: str, listed: list[Listed]) -> tuple[list[Listed], int]:
    """Store the vectors that the index lacks. Returns the list with any new problems, and the number embedded."""
    stored, failed = vector_ids(db, mark), dict[str, str]()
    todo = {item.entry.content: item for item in listed if item.entry.content and item.entry.content not in stored}
    for is_packshot, items in groupby(
        progress(todo.values(), "embedding", "image"), lambda item: item.entry.kind == PACKSHOT
    ):
        for batch in batches(items, BATCH * group.size):
            embedded = group.embed([item.picture for item in batch], catalog=is_packshot)
            failed |= {batch[i].entry.content: error for i, error in embedded.errors.items()}
            store(db, mark, [item.entry for item in batch], embedded)
    listed = [
        Listed(item.picture._replace(problem=failed[item.entry.content]), item.entry)
        if item.entry.content in failed
        else item
        for item in listed
    ]
    return listed, len(todo) - len(failed)


def store(db: sqlite3.Connection, mark: str, entries: list[Entry], embedded: Embedded) -> None:
    blobs = (vector.astype("<f4").tobytes() for vector in embedded.vectors.numpy())
    rows = [(mark, entry.content, blob) for entry, blob in zip(entries, blobs, strict=True)]
    with transaction(db):
        query = "INSERT OR IGNORE INTO vectors (model, content, vector) VALUES (?, ?, ?)"
        db.executemany(query, (row for i, row in enumerate(rows) if i not in embedded.errors))


def changes(old: list[Entry], new: list[Entry]) -> dict[str, int]:
    was, now = ({entry.product: entry.name for entry in entries} for entries in (old, new))
    # A prototype's photo is also among the labelled ones, and is counted there.
    had, has = (
        {key(e): e.content for e in entries if e.kind not in (PROTOTYPE_PHOTO, SCENE)} for entries in (old, new)
    )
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

"""Tonight's images, as the rows that an index would hold."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from cat2real.data.catalog import data_folder, read_catalog
from cat2real.data.decoding import decode, file_digest
from cat2real.data.images import file_stamp
from cat2real.data.loading import load_crops
from cat2real.data.margins import is_blank
from cat2real.data.pictures import BadImage, Picture
from cat2real.data.reading import Reading
from cat2real.data.reviews import reviewed_crops
from cat2real.errors import UserError
from cat2real.feedback import note, progress
from cat2real.recognition.index_file import CORRECTION, PACKSHOT, PROTOTYPE_PHOTO, Entry

Key = tuple[str, str, str, int]
BLANK = "the image is blank"


class Listed(NamedTuple):
    picture: Picture
    entry: Entry  # it has no `content` if the picture has a problem


def key(entry: Entry) -> Key:
    return entry.product, entry.path, entry.box, entry.kind


def list_images(data: Path, reading: Reading, photos: int, checked: Mapping[Key, Entry]) -> list[Listed]:
    """A file among the `checked` ones is not read again while its size and times stay."""
    catalog, prefix = read_catalog(data, reading, refresh=True), f"{data_folder(data)}{os.sep}"
    pictures = [(picture, PACKSHOT) for picture in catalog.images]
    pictures += [(picture, PROTOTYPE_PHOTO) for picture in store_photos(data, catalog.ids, reading, photos)]
    pictures += [(item.picture, CORRECTION) for item in reviewed_crops(data) if item.picture.product in catalog.number]
    listed = []
    for picture, kind in progress(pictures, "checking", "file"):
        name, box = catalog.names.get(picture.product, ""), ",".join(map(str, picture.box or ()))
        entry = Entry(picture.product, name, picture.path.removeprefix(prefix), box, kind, "", "")
        try:
            entry = entry if picture.problem else with_content(entry, picture.path, checked.get(key(entry)))
        except BadImage as error:
            picture = picture._replace(problem=str(error))
        listed.append(Listed(picture, entry))
    return listed


def with_content(entry: Entry, path: str, known: Entry | None) -> Entry:
    stamp = file_stamp(path)
    if known and known.stamp == stamp:
        return entry._replace(stamp=stamp, content=known.content)
    if entry.kind == PACKSHOT and is_blank(decode(path, 32)):
        raise BadImage(BLANK)
    return entry._replace(stamp=stamp, content=f"{file_digest(path)} {entry.box} {int(entry.kind != PACKSHOT)}")


def store_photos(data: Path, known: list[str], reading: Reading, most: int) -> list[Picture]:
    """Each product's first `most` training crops."""
    if not most:
        return []
    taken, chosen = Counter[str](), []
    for picture in load_crops(data, known, reading)["train"]:
        if taken[picture.product] < most:
            taken[picture.product] += 1
            chosen.append(picture)
    if strangers := sorted(taken.keys() - set(known)):
        note(
            f"photos of {len(strangers)} products that are not in the catalog are left out: {', '.join(strangers[:20])}"
        )
    if not chosen:
        raise UserError(f"{data} has no training crops to make prototypes from: add some, or pass --photos 0")
    return chosen

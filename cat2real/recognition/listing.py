"""Tonight's images, as the rows that an index would hold."""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cat2real.data.annotations.reviews import reviewed_crops
from cat2real.data.catalogs import data_folder, read_catalog
from cat2real.data.images import Loaded, Source, file_stamp, load_image
from cat2real.data.images.decoding import decode, file_digest
from cat2real.data.images.margins import refuse_blank
from cat2real.data.images.scenes import store_scene
from cat2real.data.loading import load_crops
from cat2real.data.pictures import BadImage, Picture
from cat2real.data.tables.reading import Reading
from cat2real.errors import UserError
from cat2real.feedback import note, progress
from cat2real.model.encoder import Encoder
from cat2real.recognition.index_file import LABELLED, PACKSHOT, PROTOTYPE_PHOTO, REJECTED, REVIEWED, SCENE, Entry

Key = tuple[str, str, str, int]
SCENES, FEWEST_EACH, MOST_EACH = 512, 2, 8  # in all, and of one product


class Listed(NamedTuple):
    picture: Picture
    entry: Entry  # it has no `content` if the picture has a problem


def key(entry: Entry) -> Key:
    return entry.product, entry.path, entry.box, entry.kind


def list_images(data: Path, reading: Reading, photos: int, checked: Mapping[Key, Entry]) -> list[Listed]:
    """A file among the `checked` ones is not read again while its size and times stay."""
    catalog, prefix = read_catalog(data, reading, refresh=True), f"{data_folder(data)}{os.sep}"
    pictures = [(picture, PACKSHOT) for picture in catalog.images]
    labelled = store_photos(data, catalog.ids, reading) if photos else []
    pictures += [(picture, PROTOTYPE_PHOTO) for picture in first_of_each(labelled, photos)]
    pictures += [(picture, LABELLED) for picture in labelled]
    pictures += [(item.picture, REVIEWED) for item in reviewed_crops(data) if item.picture.product in catalog.number]
    listed = []
    for picture, kind in progress(pictures, "checking", "file"):
        name, box = catalog.names.get(picture.product, ""), box_text(picture)
        entry = Entry(picture.product, name, picture.path.removeprefix(prefix), box, kind, "", "")
        try:
            entry = entry if picture.problem else with_content(entry, picture.path, checked.get(key(entry)))
        except BadImage as error:
            picture = picture._replace(problem=str(error))
        listed.append(Listed(picture, entry))
    return listed


def list_rejected(data: Path, checked: Mapping[Key, Entry]) -> list[Listed]:
    """The crops that the review page has marked as not in the catalog, or as no product. Their name says which."""
    listed, prefix = [], f"{data_folder(data)}{os.sep}"
    for picture, verdict, _ in reviewed_crops(data):
        entry = Entry("", verdict, picture.path.removeprefix(prefix), box_text(picture), REJECTED, "", "")
        if not picture.product:
            with suppress(BadImage):
                listed.append(Listed(picture, with_content(entry, picture.path, checked.get(key(entry)))))
    return listed


def box_text(picture: Picture) -> str:
    return ",".join(map(str, picture.box or ()))


def with_content(entry: Entry, path: str, known: Entry | None) -> Entry:
    stamp = file_stamp(path)
    if known and known.stamp == stamp:
        return entry._replace(stamp=stamp, content=known.content)
    if entry.kind == PACKSHOT:
        refuse_blank(decode(path, 32))
    return entry._replace(stamp=stamp, content=f"{file_digest(path)} {entry.box} {int(entry.kind != PACKSHOT)}")


def store_photos(data: Path, known: list[str], reading: Reading) -> list[Picture]:
    crops = load_crops(data, known, reading)["train"]
    if strangers := {crop.product for crop in crops}.difference(known):
        some = ", ".join(sorted(strangers)[:20])
        note(f"photos of {len(strangers)} products that are not in the catalog are left out: {some}")
    if not crops:
        raise UserError(f"{data} has no training crops to make prototypes from: add some, or pass --photos 0")
    return [crop for crop in crops if crop.product not in strangers]


def first_of_each(crops: list[Picture], most: int) -> list[Picture]:
    taken, chosen = Counter[str](), []
    for crop in crops:
        taken[crop.product] += 1
        if taken[crop.product] <= most:
            chosen.append(crop)
    return chosen


def scenes_of(entries: list[Entry]) -> list[Entry]:
    """Rows for scenes of some primary packshots. They are chosen by content, so that most stay from night to night."""
    primaries = {entry.product: entry for entry in reversed(entries) if entry.kind == PACKSHOT}
    chosen = sorted(primaries.values(), key=lambda entry: (entry.content, entry.product))[: SCENES // FEWEST_EACH]
    seeds = range(1, 1 + min(MOST_EACH, SCENES // len(chosen)))
    return [e._replace(kind=SCENE, stamp="", content=f"{e.content} scene {seed}") for e in chosen for seed in seeds]


def draw_scene(entry: Entry, root: str, encoder: Encoder) -> Source:
    digest, *_, seed = entry.content.split()
    try:
        packshot = load_image(entry.picture(root), encoder.size, encoder.trim)
    except BadImage as error:
        return Picture("", problem=str(error))
    return Loaded(store_scene(packshot, np.random.default_rng([int(seed), abs(int(digest))])))

"""From a shelf's boxes, found or given, to their places on it and the crops that are named."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from PIL import Image

from cat2real.data.images import Loaded, Source, cut, load_image, whole_photo
from cat2real.data.pictures import BadImage, Box, Picture, turned
from cat2real.model.context import Place
from cat2real.model.encoder import Encoder
from cat2real.shelves import layout
from cat2real.shelves.detector import Survey


class Located(NamedTuple):
    box: Box
    confidence: float | None  # the detector's; None for a box that was given
    shelf_row: int  # from the top, and from 1
    position: int  # from the left, and from 1
    turn: int = 0  # degrees anticlockwise that set it upright

    def on(self, photo: Hashable) -> Place:
        return photo, turned(self.box, self.turn)


class Crop(NamedTuple):
    """What the encoder is given for one box of a photo."""

    source: Source
    place: Located | None  # None where the photo cannot be read, or is not a shelf


def locate_given(boxes: Sequence[Box], turn: int = 0) -> list[Located]:
    """They stay in their order."""
    places = layout.places([turned(box, turn) for box in boxes])
    return [Located(box, None, *place, turn) for box, place in zip(boxes, places, strict=True)]


def locate_found(seen: Survey) -> list[Located]:
    """Row by row, from the left."""
    places = layout.places([found.box for found in seen.products], seen.rails)
    located = [
        Located(seen.in_file(found.box), found.confidence, *place, seen.turn)
        for found, place in zip(seen.products, places, strict=True)
    ]
    return sorted(located, key=lambda item: (item.shelf_row, item.position))


def crops_of(photo: Source, located: Sequence[Located], encoder: Encoder) -> list[Crop]:
    if isinstance(photo, Picture) and not photo.box:  # it is cut when it is embedded, by whichever process
        return [Crop(photo._replace(box=place.box, turn=place.turn), place) for place in located]
    image = whole_photo(photo)
    return [Crop(crop_of(image, place, encoder), place) for place in located]


def crop_of(photo: Image.Image, place: Located, encoder: Encoder) -> Source:
    """At the encoder's size, so that the whole photo need not be kept."""
    try:
        return Loaded(load_image(cut(photo, place.box, place.turn), encoder.size, encoder.trim))
    except BadImage as error:
        return Picture("", place.box, problem=str(error))

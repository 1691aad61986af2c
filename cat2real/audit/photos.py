"""One photo of a bay: what it shows, and whether it can be trusted."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from cat2real.data.images import Source, whole_photo
from cat2real.data.images.copies import perceptual_hash
from cat2real.data.pictures import BadImage, Box
from cat2real.recognition.decisions import LOOK_AT, Prediction
from cat2real.recognition.recognizer import Recognizer
from cat2real.shelves.detector import Survey
from cat2real.shelves.locating import Located, crops_of, locate_found
from cat2real.shelves.rails import rails_above

OK, RETAKE, REPEATED = "ok", "retake", "repeated"
DARKEST = 90  # the level that the brightest hundredth of a photo must reach
SHARPNESS, PACK = 0.315, 56  # see `sharpness`; and the size of a pack, in pixels, at which it is judged
SHOWN = 1200  # the longer side of a photo in the report


class Pack(NamedTuple):
    """A pack, or a gap, in one photo."""

    box: Box  # in the upright photo
    row: int
    prediction: Prediction | None = None  # None for a gap


class Photo(NamedTuple):
    name: str
    status: str
    note: str
    survey: Survey = Survey(0, (1, 1), [], [], np.empty((0, 2)))
    packs: Sequence[Pack] = ()
    gaps: Sequence[Pack] = ()
    vectors: np.ndarray = np.empty((0, 0))  # of the packs
    phash: bytes = b""
    jpeg: bytes = b""  # upright and small, for the report


def read_photo(recognizer: Recognizer, name: str, source: Source) -> Photo:
    try:
        photo = inspected(name, whole_photo(source), recognizer.survey(source))
    except BadImage as error:
        return Photo(name, RETAKE, f"it cannot be read: {error}")
    if photo.status != OK:
        return photo
    located = locate_found(photo.survey)
    embedded = recognizer.embedder.embed([crop.source for crop in crops_of(source, located, recognizer.model.encoder)])
    predictions = recognizer.answer(embedded, LOOK_AT, None, [place.on("") for place in located])
    return with_packs(photo, recognizer, located, predictions, embedded.vectors)


def inspected(name: str, image: Image.Image, survey: Survey) -> Photo:
    """With its status, and not yet with its packs."""
    scale = min(1, SHOWN / max(image.size))
    small = image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)), reducing_gap=2)
    small.rotate(survey.turn, expand=True).save(file := io.BytesIO(), "JPEG", quality=70)
    fault = fault_of(image, survey)
    note = fault or (f"it was turned upright, by {survey.turn} degrees" if survey.turn else "")
    return Photo(name, RETAKE if fault else OK, note, survey, phash=perceptual_hash(small), jpeg=file.getvalue())


def with_packs(
    photo: Photo, recognizer: Recognizer, located: Sequence[Located], predictions: Sequence[Prediction], vectors: Tensor
) -> Photo:
    kept = [i for i, prediction in enumerate(predictions) if prediction.matches]
    packs = [Pack(photo.survey.upright(located[i].box), located[i].shelf_row, predictions[i]) for i in kept]
    searched = recognizer.gallery.queries(vectors[kept]).numpy() if kept else photo.vectors
    return with_gaps(photo)._replace(packs=packs, vectors=searched)


def with_gaps(photo: Photo) -> Photo:
    """Their rows count as the packs' do. The floor and the wall above a bay are empty too, but are on no shelf."""
    survey, boxes = photo.survey, [found.box for found in photo.survey.gaps]
    stocked = set(rails_above([found.box for found in survey.products], survey.rails).tolist())
    bands = rails_above(boxes, survey.rails).tolist()
    highest = min(stocked or bands, default=0)
    on_shelves = {*stocked, *range(min(highest, 1), len(survey.rails))}
    return photo._replace(
        gaps=[Pack(b, band - highest + 1) for b, band in zip(boxes, bands, strict=True) if band in on_shelves]
    )


def fault_of(image: Image.Image, survey: Survey) -> str:
    """Why the photo must be taken again, if it must."""
    sizes = [math.sqrt((x2 - x1) * (y2 - y1)) for (x1, y1, x2, y2), _ in survey.products]
    scale = min(1, (PACK / np.median(sizes) * max(survey.size) if len(sizes) >= 5 else 640) / max(image.size))
    size = max(16, round(image.width * scale)), max(16, round(image.height * scale))
    grey = np.asarray(image.resize(size, Image.Resampling.BOX).convert("L"), np.float32)
    if np.percentile(grey, 99) < DARKEST:
        return "it is too dark"
    if grey.std() > 5 and sharpness(grey) < SHARPNESS:
        return "it is blurred"
    return "" if survey.products or (survey.gaps and len(survey.rails)) else "it shows no shelf"


def sharpness(grey: np.ndarray) -> float:
    """The change over one pixel against that over four, in the direction where it is least. Pure blur gives 0.25."""

    def change(down: int, across: int) -> float:
        return float(np.square(np.roll(grey, (down, across), (0, 1)) - grey)[4:-4, 4:-4].mean()) + 1e-6

    directions = (0, 1), (1, 0), (1, 1), (1, -1)
    return min(math.sqrt(change(down, across) / change(4 * down, 4 * across)) for down, across in directions)

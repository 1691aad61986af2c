"""From images to products, with an index. This is the Python interface, and what `predict` and `serve` use."""

import copy
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from cat2real.data.ids import match_ids
from cat2real.data.images import Loaded, Source, cut, load_image, whole_photo
from cat2real.data.pictures import BadImage, Box, Picture
from cat2real.errors import UserError
from cat2real.extensions.context import FEW, Place, in_context
from cat2real.model.devices import choose_device
from cat2real.model.embedding import Embedded
from cat2real.model.encoder import Encoder
from cat2real.recognition.decisions import LOOK_AT, Count, Prediction, count_facings, decide, label_of
from cat2real.recognition.gallery import Gallery, Match
from cat2real.recognition.index_file import arithmetic_of, read_index, standing
from cat2real.recognition.index_model import load_index_model, same_model
from cat2real.recognition.rule import Rule, is_outgrown
from cat2real.shelves import layout
from cat2real.shelves.detector import load_detector
from cat2real.streams import batches

Ids = Iterable[str | int]
BATCH = 256


class Located(NamedTuple):
    box: Box
    confidence: float | None  # the detector's; None for a box that was given
    shelf_row: int  # from the top, and from 1
    position: int  # from the left, and from 1


class Facing(NamedTuple):
    box: Box
    confidence: float | None
    shelf_row: int
    position: int
    prediction: Prediction


class ShelfReading(NamedTuple):
    facings: list[Facing]
    counts: list[Count]


class Recognizer:
    """It holds the model, and the catalog as it was when opened. It can be shared between threads."""

    def __init__(
        self,
        index: str | Path,
        model: str | Path | None = None,
        cache_gb: float = 0,
        workers: int | None = None,
        *,
        detector: str | Path | None = None,
        device: str | None = None,
        arithmetic: str | None = None,
    ) -> None:
        self.index, self.device, self.arithmetic = Path(index), choose_device(device), arithmetic
        self.read_catalog()
        self.model = load_index_model(self.index, self.facts["model"], model, device)
        self.embedder = self.model.embedder(cache_gb, workers, arithmetic or arithmetic_of(self.facts))
        self.detector = load_detector(Path(detector), device) if detector else None
        self.assortment: frozenset[str] | None = None

    def read_catalog(self) -> None:
        self.facts, entries, vectors = read_index(self.index)
        self.gallery = Gallery(entries, vectors, self.facts, self.device)
        self.rule: Rule | None = None
        self.warning = (
            "this index is not calibrated, so every answer is a guess: label some crops, and run `index` again"
        )
        if calibration := self.facts.get("calibration"):
            self.rule, self.warning = Rule(*calibration["rule"], *calibration.get("floor", [])), ""
            if is_outgrown(calibration, standing(entries, self.facts)):
                self.warning = (
                    "the catalog has outgrown its calibration, so no answer is ok: run `recognize.py calibrate`"
                )

    def reopened(self) -> "Recognizer":
        """A new one that sees the last sync. The model is loaded again only if it or its arithmetic has changed."""
        new = copy.copy(self)
        new.read_catalog()
        before, now = (self.arithmetic or arithmetic_of(facts) for facts in (self.facts, new.facts))
        if now != before or not same_model(new.facts["model"], self.facts["model"]):
            new.model = load_index_model(new.index, new.facts["model"], None, str(self.device))
            new.embedder = new.model.embedder(0, self.embedder.workers, now)
        return new

    def restrict(self, products: Ids | None) -> None:
        """Set the assortment for calls that give no `only`. It replaces any earlier one, and None lifts it."""
        self.assortment = None if products is None else self.scope(products)

    def scope(self, only: Ids | None) -> frozenset[str] | None:
        if only is None:
            return self.assortment
        listed = [only] if isinstance(only, str | int) else only
        return frozenset(
            match_ids(enumerate(listed, 1), self.gallery.names, "the assortment") & self.gallery.names.keys()
        )

    def predict(self, images: Iterable[Source] | Source, top: int = 5, only: Ids | None = None) -> list[Prediction]:
        """One prediction for each path, file's bytes, array or PIL image. One that cannot be read gets an error."""
        scope = self.scope(only)
        embedded = (self.embedder.embed(batch) for batch in batches(as_many(images), BATCH))
        return [prediction for batch in embedded for prediction in self.answer(batch, top, scope)]

    def embed(self, images: Iterable[Source] | Source) -> np.ndarray:
        """float32 [images, width]. A crop's score with a catalog image is the dot product of their vectors."""
        vectors, errors = self.embedder.embed(list(as_many(images)))
        if errors:
            raise BadImage(f"image {min(errors)}: {errors[min(errors)]}")
        return self.gallery.queries(vectors.reshape(-1, self.facts["width"])).numpy()

    def answer(
        self, embedded: Embedded, top: int, scope: frozenset[str] | None, places: Sequence[Place] = ()
    ) -> list[Prediction]:
        """If the crops are boxes, `places` says where each is. Give all those of a photo at once."""
        if top < 1:
            raise UserError("top must be at least 1")
        if not len(embedded.vectors):
            return []
        places = [None if i in embedded.errors else place for i, place in enumerate(places)]
        in_catalog = self.matches(embedded.vectors, max(top, LOOK_AT), None, places)
        in_scope = self.matches(embedded.vectors, max(top, LOOK_AT), scope, places) if scope else in_catalog
        return [
            Prediction("error", [], note=embedded.errors[i])
            if i in embedded.errors
            else decide(self.gallery, matches, in_catalog[i], self.rule, not self.warning, top)
            for i, matches in enumerate(in_scope)
        ]

    def matches(
        self, vectors: Tensor, top: int, scope: frozenset[str] | None, places: Sequence[Place], reviewed: bool = True
    ) -> list[list[Match]]:
        """Each crop's nearest products, `top` at least, in the order that its shelf suggests."""
        queries = self.gallery.queries(vectors)
        found = self.gallery.matches(queries, max(top, FEW), scope, reviewed)
        if not (self.model.uses_shelves and any(places)):
            return found
        products = np.array([[match.product_id for match in own] for own in found])
        scores = np.array([[match.score for match in own] for own in found])
        scores = in_context(places, queries.numpy(), products, scores, self.model.record["heights"])
        return [
            [own[i]._replace(score=float(new[i])) for i in np.argsort(-new, kind="stable")]
            for own, new in zip(found, scores, strict=True)
        ]

    def predict_shelf(
        self, photo: Source, top: int = 5, only: Ids | None = None, boxes: Sequence[Box] | None = None
    ) -> ShelfReading:
        """Find the products in a photo, or take the given `boxes`; name them, and count their facings."""
        scope, located = self.scope(only), self.locate(photo, boxes)
        crops = crops_of(photo, [place.box for place in located], self.model.encoder)
        predictions = self.answer(self.embedder.embed(crops), top, scope, [("", place.box) for place in located])
        facings = [Facing(*place, prediction) for place, prediction in zip(located, predictions, strict=True)]
        return ShelfReading(facings, count_facings(map(label_of, predictions), self.gallery.names, scope))

    def locate(
        self, photo: Source, boxes: Sequence[Box] | None = None, confidence: float | None = None
    ) -> list[Located]:
        """Given boxes stay in their order. Found ones come row by row, from the left."""
        if boxes is not None:
            return [Located(box, None, *place) for box, place in zip(boxes, layout.places(boxes), strict=True)]
        if not self.detector:
            raise UserError("finding the products needs a detector: make one with `recognize.py train-detector`")
        found = self.detector.detect(photo, confidence)
        located = [
            Located(*item, *place)
            for item, place in zip(found, layout.places([item.box for item in found]), strict=True)
        ]
        return sorted(located, key=lambda item: (item.shelf_row, item.position))


def crops_of(photo: Source, boxes: Sequence[Box], encoder: Encoder) -> list[Source]:
    """Each at the encoder's size. A box that cannot be cut out becomes a picture with a problem."""
    image, crops = whole_photo(photo), list[Source]()
    for box in boxes:
        try:
            crops.append(Loaded(load_image(cut(image, box), encoder.size, encoder.trim)))
        except BadImage as error:
            crops.append(Picture("", box, problem=str(error)))
    return crops


def as_many(images: Iterable[Source] | Source) -> Iterable[Source]:
    is_array = isinstance(images, np.ndarray) and images.ndim < 4
    if is_array or isinstance(images, str | bytes | bytearray | os.PathLike | Image.Image | Picture):
        return [images]  # type: ignore[list-item]
    return images

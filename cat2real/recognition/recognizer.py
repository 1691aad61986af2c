"""From images to products, with an index. This is the Python interface, and what `predict` and `serve` use."""

import copy
import math
import os
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from cat2real.data.catalogs import read_barcodes
from cat2real.data.images import Source, origin_of
from cat2real.data.images.margins import BLANK
from cat2real.data.pictures import BadImage, Box, Picture
from cat2real.data.tables.ids import match_ids
from cat2real.data.tables.reading import PLAINLY
from cat2real.errors import UserError
from cat2real.model.context import FEW, Place, rerank, rows_by_photo
from cat2real.model.devices import choose_device
from cat2real.model.embedding import Embedded
from cat2real.model.open_set import USUAL_SHARE, Chances, chances
from cat2real.model.search import Ranking
from cat2real.recognition.decisions import (
    LOOK_AT,
    Count,
    Prediction,
    count_facings,
    decide,
    evidence_of,
    label_of,
    lead,
)
from cat2real.recognition.gallery import SAME_CROP, Gallery, Match
from cat2real.recognition.index_file import read_index, standing
from cat2real.recognition.index_model import load_index_model, same_model
from cat2real.recognition.rule import Promise, Rule, is_outgrown
from cat2real.shelves.detector import Found, Survey, load_detector
from cat2real.shelves.layout import areas
from cat2real.shelves.locating import Crop, Located, crops_of, locate_found, locate_given
from cat2real.shelves.rails import rails_above
from cat2real.streams import batches

Ids = Iterable[str | int]
BATCH = 256
CLOSE_UP, MOST_PARTS = 0.1, 24  # the share of a close-up that the packs of a multipack fill at least; and their number
SURE_ALONE = 0.9  # the chance that a whole photo needs to be a product, if the detector has found none in it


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
        self.model = load_index_model(self.index, self.metadata["model"], model, device)
        self.embedder = self.model.embedder(cache_gb, workers, arithmetic or self.metadata["arithmetic"])
        self.embedder.marks_blanks = True
        self.detector = load_detector(Path(detector), device, arithmetic) if detector else None
        self.assortment: frozenset[str] | None = None

    def read_catalog(self) -> None:
        self.metadata, entries, vectors = read_index(self.index)
        self.gallery = Gallery(entries, vectors, self.metadata, self.device)
        self.standing = standing(entries, self.metadata)
        data, reading = Path(self.metadata["data"]), PLAINLY.over(self.metadata)
        self.barcodes = cache(partial(read_barcodes, data, reading, self.gallery.names))
        self.promise: Promise | None = None
        self.warning = "this index is not calibrated, so no answer is ok: label some crops"
        if not (calibration := self.metadata["calibration"]):
            return
        if is_outgrown(calibration, self.standing):
            self.warning = "the catalog has outgrown its calibration, so no answer is ok: run `recognize.py calibrate`"
            return
        stricter = [(share, rule and Rule(*rule)) for share, rule in calibration["stricter"]]
        rule = Rule(*calibration["rule"], *calibration["floor"])
        self.promise, self.warning = Promise(rule, calibration["missing_share"], stricter), ""

    def reopened(self) -> "Recognizer":
        """A new one that sees the last sync. The model is loaded again only if it or its arithmetic has changed."""
        new = copy.copy(self)
        new.read_catalog()
        before, now = (self.arithmetic or metadata["arithmetic"] for metadata in (self.metadata, new.metadata))
        if now != before or not same_model(new.metadata["model"], self.metadata["model"]):
            new.model = load_index_model(new.index, new.metadata["model"], None, str(self.device))
            new.embedder = new.model.embedder(0, self.embedder.workers, now)
            new.embedder.marks_blanks = True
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
        if unread := [i for i, error in errors.items() if error != BLANK]:
            raise BadImage(f"image {min(unread)}: {errors[min(unread)]}")
        return self.gallery.queries(vectors.reshape(-1, self.metadata["width"])).numpy()

    def answer(
        self, embedded: Embedded, top: int, scope: frozenset[str] | None, places: Sequence[Place] = ()
    ) -> list[Prediction]:
        """If the crops are boxes, `places` says where each is. Give all those of a photo at once."""
        if top < 1:
            raise UserError("top must be at least 1")
        if not len(embedded.vectors):
            return []
        places = [None if i in embedded.errors else place for i, place in enumerate(places)]
        queries = self.gallery.queries(embedded.vectors)
        errors = {i: error for i, error in embedded.errors.items() if error != BLANK}
        in_catalog = self.matches(queries, max(top, LOOK_AT), None, places)
        in_scope = self.matches(queries, max(top, LOOK_AT), scope, places) if scope else in_catalog
        right, _, shares = self.judge(queries, in_catalog, places)
        right[list(embedded.errors)] = 0  # a blank box shows no product, whatever is nearest to it
        rejections, predictions = self.gallery.rejections(queries, in_catalog), []
        vouched = self.without_reviewed(queries, in_catalog, places)
        for i, (matches, rejection) in enumerate(zip(in_scope, rejections, strict=True)):
            vouches = partial(self.vouches_through, vouched.get(i), matches[0], shares[i])
            prediction = decide(self.gallery, matches, in_catalog[i], 0 if rejection else right[i], vouches, top)
            if rejection:
                note = f"like a crop that is marked {rejection.name}"
                prediction = prediction._replace(note=note, label=rejection.picture(self.gallery.root))
            elif self.gallery.is_reviewed(matches[0]):
                prediction = prediction._replace(label=matches[0].image)
            predictions.append(Prediction("error", [], note=errors[i]) if i in errors else prediction)
        return predictions

    def without_reviewed(
        self, queries: Tensor, found: list[list[Match]], places: Sequence[Place]
    ) -> dict[int, list[Match]]:
        """The matches of the crops that a reviewed one has won, as they would be without such."""
        rows = [i for i, own in enumerate(found) if self.gallery.is_reviewed(own[0]) and own[0].score < SAME_CROP]
        plain = self.matches(queries, LOOK_AT, None, places, reviewed=False) if rows and self.promise else []
        return {i: plain[i] for i in rows if plain}

    def vouches_through(self, plain: list[Match] | None, best: Match, share: float, score: float, gap: float) -> bool:
        """The rule is fitted without the reviewed crops, so it cannot vouch for an answer that rests on one."""
        if plain is None:
            return self.vouches(score, gap, share)
        is_same = plain[0].product_id == best.product_id
        return is_same and self.vouches(plain[0].score, lead(self.gallery, plain[0], plain), share)

    def judge(self, queries: Tensor, found: list[list[Match]], places: Sequence[Place]) -> Chances:
        seen = evidence_of(self.gallery, found, queries, places)
        usual = self.promise.share if self.promise else self.model.record.get("unlisted_share", USUAL_SHARE)
        judged = chances(seen, [rows for rows, _ in rows_by_photo(places)], usual_share=usual)
        calibration, scores = self.metadata["calibration"], np.array([own[0].score for own in found])
        if self.gallery.can_judge and not self.promise:
            return judged
        if self.gallery.can_judge and calibration["lowest"] is not None:
            # A score far below that of every rightly named validation crop is no match.
            return judged._replace(right=judged.right * (scores >= calibration["lowest"]))
        # An index that has no scenes yet, or whose calibration has no lowest score yet, rejects by its rule alone.
        right = [not self.promise or self.vouches(own[0].score, lead(self.gallery, own[0], own), 0) for own in found]
        return judged._replace(right=np.array(right, float))

    def vouches(self, score: float, gap: float, share: float) -> bool:
        return bool(self.promise and self.promise.accepts(score, gap, share))

    def matches(
        self, queries: Tensor, top: int, scope: frozenset[str] | None, places: Sequence[Place], reviewed: bool = True
    ) -> list[list[Match]]:
        """Each crop's nearest products, `top` at least, in the order that its shelf suggests."""
        found = self.gallery.matches(queries, max(top, FEW), scope, reviewed)
        if not (self.model.uses_shelves and any(places)):
            return found
        rows, scores = (np.array([[getattr(m, field) for m in own] for own in found]) for field in ("row", "score"))
        ranking = Ranking(self.gallery.owner[rows], scores, rows)
        ranking = rerank(ranking, list(self.gallery.names), places, queries.numpy(), self.model.record["heights"])
        pairs = zip(ranking.images.tolist(), ranking.scores.tolist(), strict=True)
        return [list(map(self.gallery.match, rows, scores)) for rows, scores in pairs]

    def predict_shelf(
        self, photo: Source, top: int = 5, only: Ids | None = None, boxes: Sequence[Box] | None = None
    ) -> ShelfReading:
        """Find the products in a photo, or take the given `boxes`; name them, and count their facings."""
        scope, crops = self.scope(only), self.cut_up(photo, boxes)
        places = [crop.place for crop in crops if crop.place]
        if len(places) < len(crops):
            origin_of(crops[0].source)  # raises the photo's problem
        embedded = self.embedder.embed([crop.source for crop in crops])
        predictions = self.answer(embedded, top, scope, [place.on("") for place in places])
        facings = [Facing(*place[:4], prediction) for place, prediction in zip(places, predictions, strict=True)]
        return ShelfReading(facings, self.count(predictions, scope))

    def cut_up(self, photo: Source, boxes: Sequence[Box] | None = None, confidence: float | None = None) -> list[Crop]:
        """Reading a shelf is this, then `answer` for the crops' vectors, and then `count`.

        A photo or box that cannot be read becomes a picture with a problem, for which the answer is an error.
        """
        try:
            located = locate_given(boxes) if boxes is not None else locate_found(self.survey(photo, confidence))
            return crops_of(photo, located, self.model.encoder)
        except BadImage as error:
            whole = photo if isinstance(photo, Picture) else Picture("")
            return [Crop(whole._replace(problem=str(error)), None)]

    def count(self, predictions: Sequence[Prediction], scope: frozenset[str] | None) -> list[Count]:
        """One photo's facings. A photo that cannot be read says nothing about what is missing from its shelves."""
        is_read = not predictions or any(prediction.matches for prediction in predictions)
        return count_facings(map(label_of, predictions), self.gallery.names, scope if is_read else None)

    def survey(self, photo: Source, confidence: float | None = None) -> Survey:
        """What the detector finds. In a close-up, the packs of a multipack give way to the whole, if that matches."""
        if not self.detector:
            raise UserError("finding the products needs a detector: make one with `recognize.py train-detector`")
        seen = self.detector.survey(photo, confidence)
        parts = np.reshape([found.box for found in seen.products], (-1, 4))
        covered = areas(parts).sum() / math.prod(seen.size)
        if len(parts) > MOST_PARTS or len(set(rails_above(parts, seen.rails))) > 1 or 0 < covered < CLOSE_UP:
            return seen
        whole = Found((0, 0, *seen.size), self.detector.confidence)
        places = [Located(seen.in_file(box), None, 1, 1, seen.turn) for box, _ in (whole, *seen.products)]
        sources = [crop.source for crop in crops_of(photo, places, self.model.encoder)]
        first, *others = self.answer(self.embedder.embed(sources), 1, None)
        is_best = all(first.matches[0].score > m.score for other in others for m in other.matches if first.matches)
        return seen._replace(products=[whole]) if is_best and first.chance > (0.5 if others else SURE_ALONE) else seen


def as_many(images: Iterable[Source] | Source) -> Iterable[Source]:
    is_array = isinstance(images, np.ndarray) and images.ndim < 4
    if is_array or isinstance(images, str | bytes | bytearray | os.PathLike | Image.Image | Picture):
        return [images]  # type: ignore[list-item]
    return images

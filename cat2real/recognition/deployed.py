"""Scoring what is deployed: an index, with its calibration, prototypes and reviewed crops."""

from collections import Counter
from itertools import compress
from pathlib import Path

import numpy as np

from cat2real.data.annotations.crops import SPLITS, labelled_boxes
from cat2real.data.catalogs import Catalog
from cat2real.data.loading import inspect
from cat2real.data.pictures import Picture, list_problems
from cat2real.data.tables.reading import Reading
from cat2real.errors import UserError
from cat2real.evaluation.models import Answered, Scored, Scoring, crops_of, with_figures
from cat2real.evaluation.scores import accuracy, rows_by
from cat2real.model.context import place_of
from cat2real.model.search import Ranking
from cat2real.recognition.calibration import indexed_pictures
from cat2real.recognition.decisions import STATUSES, label_of
from cat2real.recognition.recognizer import Recognizer


def true_boxes(path: Path, known: list[str], reading: Reading, split: str) -> list[Picture]:
    """Those of the split, or all if there are no splits. An id that is empty or not `known` is an unlisted pack."""
    rows = labelled_boxes(path, None, reading, known)
    splits = [SPLITS.get(row.values.get("split", "").casefold()) for row in rows]
    has_splits = any(splits)
    crops = [row.picture for row, own in zip(rows, splits, strict=True) if own == split or not has_splits]
    return crops_of({split: crops}, split)


def score_index(recognizer: Recognizer, every: list[Picture], split: str, scoring: Scoring) -> Scored:
    """Top-1 and top-5 are of the crops of indexed products. The others count where they are given a product's name."""
    gallery, every = recognizer.gallery, inspect(every)
    list_problems(every)
    answers = recognizer.answer(recognizer.embedder.embed(every, split), 5, None, list(map(place_of, every)))
    is_listed = [crop.product in gallery.names for crop in every]
    crops, predictions = list(compress(every, is_listed)), list(compress(answers, is_listed))
    if not crops:
        raise UserError(f"none of these {len(every)} crops shows a product of {recognizer.index}: check their ids")

    catalog = Catalog((entry.picture(gallery.root) for entry in gallery.entries), gallery.names, {})
    place = {picture: i for i, picture in enumerate(catalog.images)}
    images, scores = np.zeros((2, len(crops), min(5, len(catalog.ids))))
    for i, prediction in enumerate(predictions):
        for rank, match in enumerate(prediction.matches):
            images[i, rank], scores[i, rank] = place[match.image], match.score
    ranking = Ranking(catalog.owner[images.astype(int)], scores, images.astype(int))
    labels = np.where([prediction.status == "error" for prediction in predictions], -1, catalog.labels(crops))

    scored = Scored({}, catalog, crops, ranking, scoring.hits(ranking, labels), recognizer.model.record)
    searched = indexed_pictures(recognizer, {crop.product for crop in crops}, reviewed=True)
    leaked = recognizer.model.familiar(crops, searched)
    scored = with_figures(scored, str(recognizer.index), split, int(np.sum(labels < 0)), leaked)

    truth, statuses = np.array([crop.product for crop in every]), np.array([answer.status for answer in answers])
    counted_as = np.array([label_of(answer)[0] for answer in answers])  # "" for a box that is not counted
    is_counted, is_ok = counted_as != "", statuses == "ok"
    is_right, listed_ok = is_counted & (counted_as == truth), is_ok[is_listed]
    answered_as = rows_by(np.where(is_ok, counted_as, "").tolist())
    per_product = {
        product: accuracy(scored.hits[rows])
        | {"precision": percent(is_right[answered_as.get(product, [])]), "coverage": percent(listed_ok[rows])}
        for product, rows in rows_by([crop.product for crop in crops]).items()
    }
    counts = Counter(statuses.tolist())
    scored.figures.update(
        facings_f1=float(200 * is_right.sum() / (is_counted.sum() + len(crops))),
        facings_precision=percent(is_right[is_counted]) or 0.0,
        facings_recall=percent(is_right[is_listed]),
        unlisted=len(every) - len(crops),
        precision=percent(is_right[is_ok]),
        coverage=percent(listed_ok),
        statuses={status: counts[status] for status in STATUSES if counts[status]},
        per_product=per_product,
    )
    answered = [
        Answered(crop, a.status, a.matches[0].product_id if a.matches else "")
        for crop, a in zip(every, answers, strict=True)
    ]
    miscounted, missed = is_counted & ~is_right, is_listed & ~is_counted
    return scored._replace(miscounted=list(compress(answered, miscounted)), missed=list(compress(answered, missed)))


def percent(flags: np.ndarray) -> float | None:
    return 100 * float(flags.mean()) if len(flags) else None

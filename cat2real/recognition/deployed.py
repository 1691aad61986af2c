"""Scoring what is deployed: an index, with its calibration, prototypes and reviewed crops."""

from collections import Counter
from pathlib import Path

import numpy as np

from cat2real.data.catalogs import Catalog
from cat2real.data.loading import inspect, load_crops
from cat2real.data.pictures import list_problems
from cat2real.data.tables.reading import Reading
from cat2real.evaluation.models import Scored, Scoring, crops_of, with_figures
from cat2real.evaluation.scores import accuracy, rows_by
from cat2real.model.context import place_of
from cat2real.model.search import Ranking
from cat2real.recognition.calibration import indexed_pictures
from cat2real.recognition.decisions import STATUSES
from cat2real.recognition.recognizer import Recognizer


def score_index(recognizer: Recognizer, data: Path, reading: Reading, split: str, scoring: Scoring) -> Scored:
    """A crop of a product that the index lacks is a miss; and if it is answered ok, it lowers the precision."""
    gallery = recognizer.gallery
    crops = inspect(crops_of(load_crops(data, list(gallery.names), reading), split))
    list_problems(crops)
    predictions = recognizer.answer(recognizer.embedder.embed(crops, split), 5, None, list(map(place_of, crops)))

    catalog = Catalog((entry.picture(gallery.root) for entry in gallery.entries), gallery.names, {})
    place = {picture: i for i, picture in enumerate(catalog.images)}
    images, scores = np.zeros((2, len(crops), min(5, len(catalog.ids))))
    for i, prediction in enumerate(predictions):
        for rank, match in enumerate(prediction.matches):
            images[i, rank], scores[i, rank] = place[match.image], match.score
    ranking = Ranking(catalog.owner[images.astype(int)], scores, images.astype(int))
    statuses, indexed = np.array([prediction.status for prediction in predictions]), catalog.labels(crops)
    labels = np.where(statuses == "error", -1, indexed)

    scored = Scored({}, catalog, crops, ranking, scoring.hits(ranking, labels), recognizer.model.record)
    searched = indexed_pictures(recognizer, {crop.product for crop in crops}, reviewed=True)
    leaked = recognizer.model.familiar(crops, searched)
    scored = with_figures(scored, str(recognizer.index), split, int(np.sum(labels < 0)), leaked)

    is_ok, is_right = statuses == "ok", scored.hits["top1"]
    answered_as = rows_by([catalog.ids[p] if ok else "" for p, ok in zip(ranking.products[:, 0], is_ok, strict=True)])
    per_product = {
        product: accuracy(scored.hits[rows])
        | {"precision": percent(is_right[answered_as.get(product, [])]), "coverage": percent(is_ok[rows])}
        for product, rows in rows_by([crop.product for crop in crops]).items()
    }
    counts = Counter(statuses.tolist())
    scored.figures.update(
        precision=percent(is_right[is_ok]),
        coverage=percent(is_ok[indexed >= 0]) or 0.0,
        statuses={status: counts[status] for status in STATUSES if counts[status]},
        per_product=per_product,
    )
    return scored


def percent(flags: np.ndarray) -> float | None:
    return 100 * float(flags.mean()) if len(flags) else None

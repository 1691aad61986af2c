"""One model on one split."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cat2real.data.catalog import Catalog
from cat2real.data.loading import Data
from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.evaluation.scores import as_hits, hits_of, summarise
from cat2real.extensions.context import FEW, Place, in_context, place_of
from cat2real.model.checkpoints import Model
from cat2real.model.files import Record
from cat2real.model.search import Ranking, search


class Scored(NamedTuple):
    figures: dict[str, Any]
    catalog: Catalog
    crops: list[Picture]
    ranking: Ranking
    hits: np.ndarray
    record: Record  # the checkpoint's; empty for a frozen backbone


def score_model(
    name: str,
    model: Model,
    data: Data,
    split: str,
    score: Callable[..., Any],
    cache_gb: float = 0,
    workers: int | None = None,
    arithmetic: str | None = None,
) -> Scored:
    """`score` is the function of that name in evaluate.py."""
    catalog, crops = data.catalog, crops_of(data.crops, split)
    embedder = model.embedder(cache_gb, workers, arithmetic)
    images = embedder.embed(catalog.images, "catalog", catalog=True).vectors
    labels, uses_shelves = catalog.labels(crops), model.uses_shelves and any(crop.box for crop in crops)
    # A box of a product that the catalog lacks is a miss, but it is on the shelf all the same.
    shown = [
        crop._replace(problem="") if uses_shelves and label < 0 else crop
        for crop, label in zip(crops, labels, strict=True)
    ]
    vectors, errors = embedder.embed(shown, split)
    labels[list(errors)] = -1  # a miss, so that the score is never flattered
    ranking, top1, top5 = score(vectors, labels, images, catalog.owner)
    hits = as_hits(top1, top5)
    if uses_shelves:
        places = [None if i in errors else place_of(crop) for i, crop in enumerate(crops)]
        ranking = on_the_shelves(places, vectors, images, catalog, model.record["heights"])
        hits = hits_of(ranking.products, labels)
    scored = Scored({}, catalog, crops, ranking, hits, model.record)
    leaked = model.familiar(crops, catalog.images + (data.crops["train"] if split != "train" else []))
    return with_figures(scored, name, split, int(np.sum(labels < 0)), leaked)


def on_the_shelves(places: list[Place], vectors: Tensor, images: Tensor, catalog: Catalog, heights: Record) -> Ranking:
    """The first five, as `predict` orders them for boxes."""
    products, scores, matched = search(vectors, images, catalog.owner, FEW)
    scores = in_context(places, vectors.numpy(), np.array(catalog.ids)[products], scores.astype(float), heights)
    order = np.argsort(-scores, kind="stable")[:, :5]
    return Ranking(*(np.take_along_axis(column, order, 1) for column in (products, scores, matched)))


def crops_of(crops: dict[str, list[Picture]], split: str) -> list[Picture]:
    if not crops[split]:
        raise UserError(f"the data has no {split} crops: add some, or choose another --split")
    return crops[split]


def with_figures(scored: Scored, name: str, split: str, unusable: int, leaked: Sequence[Picture]) -> Scored:
    products, catalog = [crop.product for crop in scored.crops], scored.catalog
    figures = summarise(scored.hits, products, catalog.categories, scored.record.get("products", ()))
    figures |= {
        "model": name,
        "split": split,
        "products": len(catalog.ids),
        "unusable": unusable,
        "leaked": len(leaked),
    }
    if leaked:
        figures["leaked_images"] = sorted({crop.path for crop in leaked})
    return scored._replace(figures=figures)

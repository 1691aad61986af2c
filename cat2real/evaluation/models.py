"""One model on one split."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cat2real.data.catalog import Catalog
from cat2real.data.loading import Data
from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.evaluation.scores import as_hits, summarise
from cat2real.model.checkpoints import Model
from cat2real.model.files import Record
from cat2real.model.search import Ranking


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
) -> Scored:
    """`score` is the function of that name in evaluate.py."""
    catalog, crops, embedder = data.catalog, crops_of(data.crops, split), model.embedder(cache_gb, workers)
    images = embedder.embed(catalog.images, "catalog", catalog=True).vectors
    vectors, errors = embedder.embed(crops, split)
    labels = catalog.labels(crops)
    labels[list(errors)] = -1  # a miss, so that the score is never flattered
    ranking, top1, top5 = score(vectors, labels, images, catalog.owner)
    scored = Scored({}, catalog, crops, ranking, as_hits(top1, top5), model.record)
    leaked = model.familiar(crops, catalog.images + (data.crops["train"] if split != "train" else []))
    return with_figures(scored, name, split, len(errors), leaked)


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

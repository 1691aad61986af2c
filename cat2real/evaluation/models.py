"""One model on one split."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cat2real.data.catalogs import Catalog
from cat2real.data.loading import Data
from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.evaluation.scores import as_hits, summarise
from cat2real.model.checkpoints import Model
from cat2real.model.context import FEW, place_of, rerank
from cat2real.model.files import Record
from cat2real.model.search import Ranking


class Scoring(NamedTuple):
    """The two functions that evaluate.py gives."""

    rank_products: Callable[..., Any]
    score: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

    def hits(self, ranking: Ranking, labels: np.ndarray) -> np.ndarray:
        """A label of -1 is a miss."""
        return as_hits(*self.score(ranking.products, labels))


class Answered(NamedTuple):
    crop: Picture
    status: str
    nearest: str  # product


class Scored(NamedTuple):
    figures: dict[str, Any]
    catalog: Catalog
    crops: list[Picture]
    ranking: Ranking
    hits: np.ndarray
    record: Record  # the checkpoint's; empty for a frozen backbone
    miscounted: Sequence[Answered] = ()  # by an index: counted under a product that they do not show
    missed: Sequence[Answered] = ()  # crops of its products that it has not counted


def score_model(
    name: str,
    model: Model,
    data: Data,
    split: str,
    scoring: Scoring,
    cache_gb: float = 0,
    workers: int | None = None,
    arithmetic: str | None = None,
) -> Scored:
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
    ranking = scoring.rank_products(vectors, images, catalog.owner, FEW if uses_shelves else 5)
    if uses_shelves:
        places = [None if i in errors else place_of(crop) for i, crop in enumerate(crops)]
        ranking = rerank(ranking, catalog.ids, places, vectors.numpy(), model.record["heights"])
        ranking = Ranking(*(column[:, :5] for column in ranking))
    scored = Scored({}, catalog, crops, ranking, scoring.hits(ranking, labels), model.record)
    leaked = model.familiar(crops, catalog.images + (data.crops["train"] if split != "train" else []))
    return with_figures(scored, name, split, int(np.sum(labels < 0)), leaked)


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

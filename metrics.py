"""Accuracy, per image and macro-averaged, with intervals bootstrapped over products."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from common import Ranking

MISS = 10**9  # the place of a product that was not ranked


class Scored(NamedTuple):
    """One model on one split."""

    figures: dict[str, Any]
    ranking: Ranking
    place: np.ndarray
    record: dict[str, Any]  # the checkpoint's; empty for a frozen backbone


def places(ranked: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Where each query's product stands in its ranking, from 0. A label of -1 is a miss."""
    hits = ranked == labels[:, None]
    return np.where(hits.any(axis=1) & (labels >= 0), hits.argmax(axis=1), MISS)


def accuracy(place: np.ndarray) -> dict[str, Any]:
    return {"top1": 100 * float(np.mean(place < 1)), "top5": 100 * float(np.mean(place < 5)), "queries": len(place)}


def summarise(
    place: np.ndarray, products: Sequence[str], categories: dict[str, str], seen: Collection[str] = ()
) -> dict[str, Any]:
    """The figures of `--json`, given each query's place and true product."""
    groups = np.array([categories.get(p, "(none)") if categories else p for p in products])
    per_category = {str(name): accuracy(place[groups == name]) for name in np.unique(groups)}
    result = accuracy(place) | {
        "macro_top1": float(np.mean([row["top1"] for row in per_category.values()])),
        "macro_top5": float(np.mean([row["top5"] for row in per_category.values()])),
        "macro_over": "categories" if categories else "products",
        "top1_interval": interval(place < 1, products),
        "per_category": per_category,
    }
    known = set(seen)
    is_seen = np.array([product in known for product in products])
    if is_seen.any() and not is_seen.all():
        result |= {"seen": accuracy(place[is_seen]), "unseen": accuracy(place[~is_seen])}
    return result


def interval(values: np.ndarray, products: Sequence[str]) -> list[float]:
    """A 95% interval for the mean, in percent. Crops of a product err together, so products are
    what is resampled. Give the differences between two models for a paired interval."""
    _, product = np.unique(products, return_inverse=True)
    sums, counts = np.bincount(product, values), np.bincount(product)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(counts), size=len(counts)) for _ in range(2000))
    return np.percentile([100 * sums[draw].sum() / counts[draw].sum() for draw in draws], [2.5, 97.5]).tolist()

"""Accuracy, per image and macro-averaged, with intervals bootstrapped over products."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

import numpy as np


def as_hits(top1: np.ndarray, top5: np.ndarray) -> np.ndarray:
    """One record for each crop: whether its product came first, and whether it was among the first five."""
    hits = np.empty(len(top1), [("top1", bool), ("top5", bool)])
    hits["top1"], hits["top5"] = top1, top5
    return hits


def accuracy(hits: np.ndarray) -> dict[str, Any]:
    return {"top1": 100 * float(hits["top1"].mean()), "top5": 100 * float(hits["top5"].mean()), "queries": len(hits)}


def rows_by(groups: Sequence[str]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for i, group in enumerate(groups):
        rows[group].append(i)
    return dict(sorted(rows.items()))


def summarise(
    hits: np.ndarray, products: Sequence[str], categories: dict[str, str], seen: Collection[str] = ()
) -> dict[str, Any]:
    """The figures of `--json`, given each crop's hits and true product."""
    groups = [categories.get(p, "(none)") if categories else p for p in products]
    per_category = {name: accuracy(hits[rows]) for name, rows in rows_by(groups).items()}
    result = accuracy(hits) | {
        "macro_top1": float(np.mean([row["top1"] for row in per_category.values()])),
        "macro_top5": float(np.mean([row["top5"] for row in per_category.values()])),
        "macro_over": "categories" if categories else "products",
        "top1_interval": interval(hits["top1"], products),
        "per_category": per_category,
    }
    return result | {kind: of_part(hits, products, chosen) for kind, chosen in seen_and_unseen(products, seen).items()}


def seen_and_unseen(products: Sequence[str], seen: Collection[str]) -> dict[str, np.ndarray]:
    """Which crops are of each kind, if both occur."""
    known = set(seen)
    is_seen = np.array([product in known for product in products])
    return {"seen": is_seen, "unseen": ~is_seen} if is_seen.any() and not is_seen.all() else {}


def of_part(hits: np.ndarray, products: Sequence[str], chosen: np.ndarray) -> dict[str, Any]:
    """The accuracy of the `chosen` crops, with an interval of their own."""
    theirs = list(compress(products, chosen))
    return accuracy(hits[chosen]) | {"top1_interval": interval(hits["top1"][chosen], theirs)}


def interval(values: np.ndarray, products: Sequence[str]) -> list[float]:
    """A 95% interval for the mean, in percent. Crops of a product err together, so products are
    what is resampled. Give the differences between two models for a paired interval."""
    _, product = np.unique(products, return_inverse=True)
    sums, counts = np.bincount(product, values), np.bincount(product)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(counts), size=len(counts)) for _ in range(2000))
    return np.percentile([100 * sums[draw].sum() / counts[draw].sum() for draw in draws], [2.5, 97.5]).tolist()

"""Bounds on what a stage trains on, so that all of it stays in the cache however large the catalog is."""

from typing import Any

import numpy as np

from cat2real.extensions.correction import are_enough, in_turns
from cat2real.feedback import note
from cat2real.training.selection import Selection

STAND_INS = 512  # products whose packshots are made into scenes


def within_budget(selection: Selection, most: int | None) -> Selection:
    """At most so many crops and catalog images of their products; a few crops of every product come first."""
    catalog, labels = selection.catalog, selection.catalog.labels(selection.crops)
    order = in_turns(labels)
    costs = np.ones(len(order), int)
    firsts = np.unique(labels[order], return_index=True)[1]
    costs[firsts] += catalog.counts[labels[order[firsts]]]
    if most is None or costs.sum() <= most:
        return selection
    kept = np.sort(order[costs.cumsum() <= most])
    note(f"training on {len(kept)} of the {len(order)} crops, which fit the cache; --most-images auto takes all")
    return selection._replace(crops=[selection.crops[i] for i in kept])


def some_stand_ins(data: Any) -> np.ndarray:
    """For common.py's dataset. They are the same for every seed, so that runs share their scenes.

    Where there are enough crops, the other products are only negatives: their scenes would undo most of that gain.
    """
    labels = data.labels[: len(data.crops)]
    products = np.unique(labels) if are_enough(labels) else np.arange(len(data.ids))
    return np.sort(np.random.default_rng(0).permutation(products)[:STAND_INS])


def share_for(crops: int, share: float, least_queries: int) -> float:
    """Of catalog queries. A few labels must not make an epoch shorter than it is with none."""
    return max(share, 1 - crops / least_queries) if share and crops and least_queries else share

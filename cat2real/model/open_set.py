"""Open-set recognition: how likely a crop's nearest product is right, and how likely the catalog lacks its product.

Two logistic regressions give the odds of the two ways to be wrong. Their weights were fitted once, over several
data sets and models, by experiments/open_set.py; so they need no labels from the user. They read scores that have
been through a correction, which makes those of different models comparable.

How many of a shelf's packs are unlisted differs from shelf to shelf, and changes what a score means. So that share is
estimated for each photo, by expectation maximisation (Saerens, Latinne and Decaestecker, 2002).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cat2real.model.context import Place, rows_by_photo

USUAL_SHARE, PRIOR_BOXES = 0.3, 20  # of unlisted packs; and as how many boxes that assumption counts in a photo
USUAL_UNLIKENESS = 0.25  # for a crop that is alone


class Weights(NamedTuple):
    """Each has one for every column of `evidence`. They give log odds against the nearest product being right."""

    mistaken: Sequence[float]  # that the crop shows another product of the catalog
    unlisted: Sequence[float]  # that it shows none, where half of all packs are unlisted


USUAL = Weights(mistaken=(-2.08, -1.61, 1.02, 1.55, -6.34), unlisted=(-3.22, -0.55, 0.58, 2.41, -4.66))


class Chances(NamedTuple):
    """Each has a number for every crop."""

    right: np.ndarray
    unlisted: np.ndarray
    share: np.ndarray  # of unlisted packs, in its photo


def evidence(
    products: np.ndarray, scores: np.ndarray, gaps: np.ndarray, vectors: np.ndarray, places: Sequence[Place]
) -> np.ndarray:
    """[crops, 5], from each crop's nearest product, its score and its lead over the runner-up.

    The columns are the log of the score; the log of the lead as a share of the score; how much smaller the box is
    than those around it, as a sliver or a pack seen from the side is; how unlike the crop is to the one in its photo
    that matches the same product best, as that product's unlisted sibling is; and a constant.
    """
    smallness, unlike = np.zeros(len(scores)), np.full(len(scores), USUAL_UNLIKENESS)
    for rows, boxes in rows_by_photo(places):
        areas = np.log((boxes[:, 2:] - boxes[:, :2]).clip(min=1).prod(axis=1))
        smallness[rows] = (np.median(areas) - areas).clip(0, 1.5)
        unlike[rows] = unlikeness(products[rows], scores[rows], vectors[rows])
    scores = scores.clip(min=0.02)
    lead = (gaps / scores).clip(0, 1) + 0.05
    return np.column_stack([np.log(scores), np.log(lead), smallness, unlike, np.ones(len(scores))])


def unlikeness(products: np.ndarray, scores: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """One minus each crop's cosine with the crop that has the best score for the same product."""
    order = np.argsort(-scores, kind="stable")
    _, first, place = np.unique(products[order], return_index=True, return_inverse=True)
    best = np.empty_like(order)
    best[order] = order[first][place]
    return 1 - np.einsum("ij,ij->i", vectors, vectors[best])


def chances(
    seen: np.ndarray, groups: Sequence[np.ndarray], weights: Weights = USUAL, usual_share: float = USUAL_SHARE
) -> Chances:
    """`seen` is from `evidence`. Each of the `groups` of rows, such as a photo's, has an unlisted share of its own."""
    mistaken, unlisted = (np.exp((seen @ own).clip(-30, 30)) for own in weights)

    def odds_of_unlisted(rows: np.ndarray | slice, share: np.ndarray | float) -> np.ndarray:
        return share / (1 - share) * unlisted[rows]

    shares = np.full(len(seen), usual_share)
    for rows in groups:
        share = usual_share
        for _ in range(30):
            odds = odds_of_unlisted(rows, share)
            expected = np.sum(odds / (1 + mistaken[rows] + odds))
            share = (expected + PRIOR_BOXES * usual_share) / (len(rows) + PRIOR_BOXES)
        shares[rows] = share
    odds = odds_of_unlisted(slice(None), shares)
    return Chances(1 / (1 + mistaken + odds), odds / (1 + mistaken + odds), shares)

"""--shelf-context on: what a shelf shows and a crop does not. It reorders a box's first few products.

A crop is scaled to fill the input, so a small can and a large one look alike. But labelled boxes tell how tall
products are beside each other, and a photo's surer answers tell its scale. And like facings stand in runs.
The constants were chosen on shelf photos that were held out of training.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from cat2real.data.pictures import Box, Picture
from cat2real.model.search import Ranking

WEIGHT, TOLERANCE = 0.03, 0.2  # a box that is a fifth too tall or too short loses WEIGHT x ln 2 of its score
REACH = 1.5  # in box heights: perspective changes the scale, so further boxes say less about it
LIKENESS, HEED = 0.8, 0.5  # see `like_neighbours`; and the weight of each beside the box's own 1
FEWEST_BOXES = 3  # in a photo, or none of them can be measured against the others
FEW = 8  # products that are reordered

Place = tuple[Hashable, Box] | None  # a photo, and a box in it


def fit_heights(crops: Iterable[Picture]) -> dict[str, float]:
    """Each product's log height, such that a box's is that of its product plus the scale of its photo.

    Photos that share no product are taken to show products of the same height on average.
    """
    photos = defaultdict(list)
    for crop in crops:
        if crop.box:
            photos[crop.digest].append((crop.product, np.log(crop.box[3] - crop.box[1])))
    usable = [boxes for boxes in photos.values() if len({product for product, _ in boxes}) > 1]
    if not usable:
        return {}
    photo = np.repeat(np.arange(len(usable)), list(map(len, usable)))
    ids, product = np.unique([product for boxes in usable for product, _ in boxes], return_inverse=True)
    seen, heights = np.array([height for boxes in usable for _, height in boxes]), np.zeros(len(ids))
    for _ in range(200):
        scales = np.bincount(photo, seen - heights[product]) / np.bincount(photo)
        totals = np.bincount(product, seen - scales[photo])
        heights = totals / (np.bincount(product) + 0.05)  # drawn a little towards 0, which settles the scale
    return dict(zip(ids.tolist(), (totals / np.bincount(product)).tolist(), strict=True))


def place_of(crop: Picture) -> Place:
    return (crop.path, crop.box) if crop.box else None


def rerank(
    ranking: Ranking, ids: Sequence[str], places: Sequence[Place], vectors: np.ndarray, heights: Mapping[str, float]
) -> Ranking:
    """In the order that each crop's shelf suggests. `ids` has the products that the ranking numbers."""
    products = np.array([[ids[product] for product in own] for own in ranking.products])
    scores = in_context(places, vectors, products, ranking.scores.astype(float), heights)
    order = np.argsort(-scores, kind="stable")
    return Ranking(*(np.take_along_axis(column, order, 1) for column in (ranking.products, scores, ranking.images)))


def in_context(
    places: Sequence[Place],
    vectors: np.ndarray,
    products: np.ndarray,
    scores: np.ndarray,
    heights: Mapping[str, float],
) -> np.ndarray:
    """New `scores` for each crop's `products`. Both are [crops, top], the best first."""
    photos, scores = defaultdict(list), scores.copy()
    for row, place in enumerate(places):
        if place:
            photos[place[0]].append((row, place[1]))
    for found in photos.values():
        rows, boxes = map(np.array, zip(*found, strict=True))
        if len(rows) >= FEWEST_BOXES and products.shape[1] > 1:
            few, their_scores = products[rows, :FEW], scores[rows, :FEW]
            expected = np.array([[heights.get(product, np.nan) for product in own] for own in few])
            neighbours = like_neighbours(boxes, vectors[rows], their_scores[:, 0])
            new = along_runs(neighbours, few, their_scores - misfit(boxes, few[:, 0], their_scores, expected))
            scores[rows] = np.hstack([new, np.minimum(scores[rows, FEW:], new.min(axis=1, keepdims=True))])
    return scores


def misfit(boxes: np.ndarray, answers: np.ndarray, scores: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """What each candidate loses. The scale at a box is the weighted median of what other products' boxes imply."""
    centres, seen = (boxes[:, :2] + boxes[:, 2:]) / 2, np.log(boxes[:, 3] - boxes[:, 1])
    implied = seen - expected[:, 0]
    distances = np.linalg.norm(centres[:, None] - centres, axis=2) / np.exp(np.median(seen))
    weights = (scores[:, 0] - scores[:, 1]) / (1 + (distances / REACH) ** 2)
    weights *= (answers[:, None] != answers) & ~np.isnan(implied)
    order = np.argsort(implied)
    rising = weights[:, order].cumsum(axis=1)
    scale = np.where(rising[:, -1] > 0, implied[order][(rising < rising[:, -1:] / 2).sum(axis=1)], np.nan)
    losses = WEIGHT * np.log1p((((seen - scale)[:, None] - expected) / TOLERANCE) ** 2)
    # The best fit loses nothing; nor does a product of unknown height, as every new one is.
    return np.nan_to_num(losses - np.fmin.reduce(losses, axis=1, keepdims=True))


def like_neighbours(boxes: np.ndarray, vectors: np.ndarray, best: np.ndarray) -> np.ndarray:
    """[boxes, boxes]: side by side, as tall, and nearer to each other than either is to any packshot."""
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    across, down = np.moveaxis(np.abs(centres[:, None] - centres) / ((sides[:, None] + sides) / 2), 2, 0)
    as_tall = np.abs(np.log(sides[:, None, 1] / sides[:, 1])) < 0.1
    alike = 1 - vectors @ vectors.T < LIKENESS * (1 - np.maximum(best[:, None], best))
    return (across < 1.6) & (down < 0.5) & as_tall & alike & ~np.eye(len(boxes), dtype=bool)


def along_runs(neighbours: np.ndarray, products: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A product that a neighbour does not list has, for it, its lowest score."""
    totals = scores.copy()
    for own, other in zip(*np.nonzero(neighbours), strict=True):
        theirs, lowest = dict(zip(products[other], scores[other], strict=True)), scores[other].min()
        totals[own] += HEED * np.array([theirs.get(product, lowest) for product in products[own]])
    return totals / (1 + HEED * neighbours.sum(axis=1, keepdims=True))

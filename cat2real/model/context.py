"""--shelf-context on: what a shelf shows and a crop does not. It reorders a box's first few products.

A crop is scaled to fill the input, so a small can and a large one look alike. But labelled boxes tell how tall
products are beside each other, and a photo's surer answers tell its scale. And like facings stand in runs.
The constants were chosen on shelf photos that were held out of training.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from cat2real.data.pictures import Box, Picture, turned
from cat2real.model.search import Ranking

WEIGHT, TOLERANCE = 0.03, 0.2  # a box that is a fifth too tall or too short loses WEIGHT x ln 2 of its score
REACH = 1.5  # in box heights: perspective changes the scale, so further boxes say less about it
LIKENESS, HEED = 0.8, 0.5  # see `like_neighbours`; and the weight of each beside the box's own 1
MOST_SCATTER = 0.125  # of one product's log height; two sizes of a product differ by about twice as much
FEWEST_BOXES = 3  # in a photo, or none of them can be measured against the others
STATED = 3  # a size in a product's name says as much about its height as so many boxes
UNITS = {"ml": 1, "cl": 10, "dl": 100, "l": 1000, "g": 1, "kg": 1000}
AMOUNT = re.compile(rf"(\d+(?:[.,]\d+)?)\s?({'|'.join(UNITS)})(?![^\W\d_x])", re.IGNORECASE)
FEW = 8  # products that are reordered

Place = tuple[Hashable, Box] | None  # a photo, and a box in it


def fit_heights(crops: Iterable[Picture]) -> dict[str, float]:
    """Each product's log height, such that a box's is that of its product plus the scale of its photo.

    Photos that share no product are taken to show products of the same height on average. There are no heights if
    the boxes of one product differ too much, as they do with slivers, stacks and doubtful labels.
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
    heights, freedom = totals / np.bincount(product), len(seen) - len(ids) - len(usable) + 1
    if freedom > 0 and np.sum((seen - scales[photo] - heights[product]) ** 2) > freedom * MOST_SCATTER**2:
        return {}
    return dict(zip(ids.tolist(), heights.tolist(), strict=True))


def with_stated_sizes(
    heights: dict[str, float], crops: Iterable[Picture], names: Mapping[str, str]
) -> dict[str, float]:
    """Draw each height towards what the size in the product's name suggests, which also serves those with no boxes.

    The line from log size to log height is fitted on the boxed products, once for volumes and once for weights.
    It is used only where it fits well, as it does for drinks, and does not for a mix of cereals and butter.
    """
    boxes, sizes, heights = (
        Counter(crop.product for crop in crops),
        defaultdict[bool, dict[str, float]](dict),
        {**heights},
    )
    for product, name in names.items():
        if (stated := AMOUNT.search(name)) and (amount := float(stated[1].replace(",", "."))):
            sizes["l" in stated[2].lower()][product] = np.log(amount * UNITS[stated[2].lower()])
    for own in sizes.values():
        size, height = np.array(
            [(own[product], heights[product]) for product in own if product in heights] or [(0, 0)]
        ).T
        if len(size) < 10 or not np.ptp(size):
            continue
        line = np.polynomial.Polynomial.fit(size, height, 1)
        if np.std(height - line(size)) < TOLERANCE:
            for product, stated_size in own.items():
                count = boxes[product] * (product in heights)
                heights[product] = float(
                    (count * heights.get(product, 0) + STATED * line(stated_size)) / (count + STATED)
                )
    return heights


def place_of(crop: Picture) -> Place:
    return (crop.path, turned(crop.box, crop.turn)) if crop.box else None


def rows_by_photo(places: Sequence[Place]) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows and the boxes of each photo that has enough of them."""
    photos = defaultdict(list)
    for row, place in enumerate(places):
        if place:
            photos[place[0]].append((row, place[1]))
    enough = (found for found in photos.values() if len(found) >= FEWEST_BOXES)
    return [(np.array([row for row, _ in found]), np.array([box for _, box in found])) for found in enough]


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
    scores = scores.copy()
    for rows, boxes in rows_by_photo(places) if products.shape[1] > 1 else ():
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

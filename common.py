"""The method: augmentation, triplets, Eq. 1 to 4, PS and IS, and the filter.

Equation numbers are those of the Cat2Real paper. Vectors are of unit length, so a dot product is
the cosine similarity. docs/method.md walks through this file.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor, nn

from cli import UserError
from images import WHITE, Picture, pad_to_square
from inputs import Catalog
from scenes import store_scene
from shortlist import shortlists

# ---- The dataset: a draw becomes triplets of views; a view is a picture with its augmentation ----


class Draw(NamedTuple):
    """What a stage samples: places in the run's queries and in the catalog's images."""

    queries: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray  # [queries, negatives for each]


class View(NamedTuple):
    picture: Picture
    seed: int = 0  # of the augmentation; 0 for none
    recurs: bool = True  # whether later steps may ask for the same pixels
    scene: bool = False  # scenes.py takes the place of the paper's augmentation


class Triplet(NamedTuple):
    query: View
    positive: View
    negatives: tuple[View, ...]  # the paper has one
    rivals: tuple[View, ...] = ()  # for softmax.py; the paper has none

    def views(self) -> tuple[View, ...]:
        return self.query, self.positive, *self.negatives, *self.rivals


def render(image: Image.Image, view: View, size: int) -> np.ndarray:
    """The pixels that the encoder sees."""
    if view.seed:
        image = (store_scene if view.scene else augment)(
            image, np.random.default_rng([view.seed, abs(view.picture.digest)])
        )
    return pad_to_square(image, size)


def augment(image: Image.Image, rng: Generator) -> Image.Image:
    """Crop, blur, contrast, light and rotation. No mirror or hue: print and colour tell variants apart."""
    width, height = image.size
    left, top, right, bottom = rng.uniform(0, 0.15, 4)
    image = image.crop(
        (int(left * width), int(top * height), width - int(right * width), height - int(bottom * height))
    )
    image = image.filter(ImageFilter.GaussianBlur(rng.random() ** 2 * max(width, height) / 80))
    image = ImageEnhance.Contrast(image).enhance(rng.uniform(0.65, 1.2))
    image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.65, 1.15))
    return image.rotate(rng.uniform(-12, 12), Image.Resampling.BILINEAR, expand=True, fillcolor=WHITE)


# ---- Eq. 1: the product that owns the nearest catalog image ----


class Ranking(NamedTuple):
    """Each is [queries, top], best first."""

    products: np.ndarray
    scores: np.ndarray
    images: np.ndarray  # the product's image that gave the score


def rank_products(queries: Tensor, catalog: Tensor, owner: np.ndarray, top: int = 5) -> Ranking:
    """The `top` distinct products for each query, each scored by its best image. Exact."""
    top = min(top, int(np.count_nonzero(np.bincount(owner))))
    scores, images = np.empty((len(queries), top), np.float32), np.empty((len(queries), top), np.int64)
    for i, candidates in enumerate(shortlists(queries, catalog, owner, top)):
        similarity = (catalog.index_select(0, torch.from_numpy(candidates)) @ queries[i]).numpy()
        order = np.argsort(-similarity, kind="stable")  # a tie goes to the earlier image
        _, first = np.unique(owner[candidates[order]], return_index=True)  # each product's best
        best = order[np.sort(first)[:top]]
        scores[i], images[i] = similarity[best], candidates[best]
    return Ranking(owner[images], scores, images)


# ---- Eq. 2: the loss ----


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().sum(dim=-1)


def triplet_loss(query: Tensor, positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    """Eq. 2 for each triplet: max(0, |q - p|² - |q - n|² + α)."""
    return (squared_distance(query, positive) - squared_distance(query, negative) + margin).relu()


# ---- Eq. 3: the negative product ----


def rank_probabilities(n: int) -> np.ndarray:
    """Eq. 3: rank i of N is drawn with probability (N - i + 1) / (1 + ... + N)."""
    return np.arange(n, 0, -1) / (n * (n + 1) / 2)


def similar_product(neighbors: np.ndarray, _: Catalog, products: np.ndarray, rng: Generator) -> np.ndarray:
    """For each product, one of its neighbours in PS, drawn by Eq. 3."""
    n = neighbors.shape[1]
    return neighbors[products, rng.choice(n, size=len(products), p=rank_probabilities(n))]


def any_product(catalog: Catalog, products: np.ndarray, rng: Generator) -> np.ndarray:
    """For each product, another one from the whole catalog."""
    return (products + rng.integers(1, len(catalog.ids), len(products))) % len(catalog.ids)


def same_category(catalog: Catalog, products: np.ndarray, rng: Generator) -> np.ndarray:
    """For each product, another one of its category; any other if it has none or is alone in it."""
    members = defaultdict(list)
    for product, product_id in enumerate(catalog.ids):
        members[catalog.categories.get(product_id)].append(product)
    others = any_product(catalog, products, rng)
    for i, (product, chance) in enumerate(zip(products, rng.random(len(products)), strict=True)):
        category = catalog.categories.get(catalog.ids[product])
        if category and len(peers := members[category]) > 1:
            peer = peers[int(chance * (len(peers) - 1))]
            others[i] = peers[-1] if peer == product else peer
    return others


Rule = Callable[[Catalog, np.ndarray, Generator], np.ndarray]
ABLATIONS: dict[str, Rule] = {"category": same_category, "random": any_product}  # --negative-products


def draw_negatives(rule: Rule, catalog: Catalog, products: np.ndarray, rng: Generator, count: int = 1) -> np.ndarray:
    """[products, count] draws by `rule`, again wherever the packshot is also the query's product's."""
    products = products.repeat(count)
    negatives, todo = rule(catalog, products, rng), np.arange(len(products))
    for attempt in range(1000):
        todo = todo[[catalog.shows(catalog.primary[negatives[i]], products[i]) for i in todo]]
        if not len(todo):
            return negatives.reshape(-1, count)
        negatives[todo] = (rule if attempt < 10 else any_product)(catalog, products[todo], rng)
    raise UserError(
        f"the product {catalog.ids[products[todo[0]]]} has the packshots of nearly all others, "
        "so nothing can be its negative: give each product an image of its own"
    )


# ---- Eq. 4: learning rates ----


def learning_rates(
    head: Sequence[nn.Module], blocks: Sequence[nn.Module], base: float, batch: int, decay: float
) -> dict[nn.Parameter, float]:
    """Eq. 4: block i from the top trains at base * (s / 256) * r^(i - 1); the head at the top rate."""
    top = base * batch / 256
    rates = {p: top for module in head for p in module.parameters()}
    for i, block in enumerate(reversed(blocks), 1):
        rates |= {p: top * decay ** (i - 1) for p in block.parameters()}
    return {p: rate for p, rate in rates.items() if p.requires_grad}


def warmup_cosine(step: int, steps: int, warmup: float) -> float:
    """The factor on every rate at `step`, counted from 0: linearly up to 1, then half a cosine."""
    rising = round(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


# ---- PS, IS and the filter ----


def neighbor_count(products: int, wanted: int | None) -> int:
    """N. The paper's 50 would be nearly random in a small catalog, so ours shrinks with it."""
    return min(wanted or min(50, max(3, products // 10)), products - 1)


def product_similarity(primaries: Tensor, n: int) -> tuple[np.ndarray, np.ndarray]:
    """PS: each product's N nearest other products by primary image, and their scores."""
    products = np.arange(len(primaries))
    ranking = rank_products(primaries, primaries, products, n + 1)
    others = np.argsort(ranking.products == products[:, None], axis=1, kind="stable")[:, :n]
    return np.take_along_axis(ranking.products, others, 1), np.take_along_axis(ranking.scores, others, 1)


def image_similarity(crops: Tensor, labels: np.ndarray, images: Tensor, catalog: Catalog) -> np.ndarray:
    """IS: each crop's score with each image of its own product, padded with -inf."""
    scores = np.full((len(crops), catalog.counts[labels].max(initial=1)), -np.inf, np.float32)
    for i, product in enumerate(labels):
        views = catalog.views(product)
        scores[i, : len(views)] = images[views.start : views.stop] @ crops[i]
    return scores


def passes_filter(best: np.ndarray, threshold: float | None, drop_share: float) -> np.ndarray:
    """Which crops have a best IS of at least T. By default T is a quantile of the scores."""
    if threshold is None:
        threshold = np.sort(best)[int(drop_share * len(best))] if len(best) else 0
    kept = best >= threshold
    if kept.sum() < len(best) / 2:
        shares = (0, 5, 25, 50, 75, 95, 100)
        spread = ", ".join(f"{share}%: {np.percentile(best, share):.2f}" for share in shares)
        raise UserError(
            f"--threshold {threshold} would drop {(~kept).sum()} of {len(best)} queries. Percentiles "
            f"of their best scores: {spread}. Give a lower one, or --threshold auto"
        )
    return kept

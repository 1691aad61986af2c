"""Products that look alike, above all the sizes of one product. A small lead of one over another says little."""

import re

import numpy as np
from torch.nn.functional import normalize

from cat2real.model.search import search
from cat2real.recognition.gallery import Gallery, Match

UNITS = (
    r"ml|cl|dl|ltr|lt|l|lit(?:er|re)s?|mg|kg|gr|grams?|g|fl\.?\s?oz|oz|lbs?|ct|count|pk|packs?|pcs|pieces?|мл|л|кг|г|шт"
)
NUMBER = r"\d+(?:[.,]\d+)?"
QUANTITY = re.compile(
    rf"(?:\d+\s?[x×]\s?)?{NUMBER}[\s-]?(?:{UNITS})(?![^\W\d_])(?:\s?[x×]\s?\d+)?|\b(?:pack of |[x×])\d+\b",
    re.IGNORECASE,
)
SAME_ARTWORK = 0.02  # 1 - cosine of two packshots, which must also be ten times nearer than the crop is to them
CLOSE = 0.1  # a lead counts as small below this share of the lead over the furthest product that was looked at
LOOK_ALIKE = 0.75  # the cosine of two primary packshots, from which their products are often confused


def undecided_sizes(gallery: Gallery, matches: list[Match]) -> list[Match]:
    """The other sizes of the first match's product that score nearly as well as it does."""
    best, *others = matches
    least = best.score - CLOSE * (best.score - matches[-1].score)
    return [match for match in others if match.score >= least and are_sizes(gallery, best, match)]


def are_sizes(gallery: Gallery, first: Match, second: Match) -> bool:
    """By their names, or by their ids if they have none; or else by their packshots."""
    one, other = (without_quantity(match.name or match.product_id) for match in (first, second))
    if one and one == other:
        return True
    return 1 - gallery.likeness(first, second) < min(SAME_ARTWORK, (1 - first.score) / 10)


def look_alikes(gallery: Gallery) -> list[tuple[str, str]]:
    """Each product and the one with the nearest packshot, if they are likely to be confused. The closest first."""
    ids, primaries = list(gallery.names), normalize(gallery.vectors[np.unique(gallery.owner, return_index=True)[1]])
    nearest, pairs = search(primaries, primaries, np.arange(len(ids)), 2), {}
    for product, (others, scores) in enumerate(zip(nearest.products, nearest.scores, strict=True)):
        for other, score in zip(others, scores, strict=True):
            if other != product and score >= LOOK_ALIKE:
                pairs[ids[min(product, other)], ids[max(product, other)]] = score
    return sorted(pairs, key=lambda pair: -pairs[pair])


def without_quantity(name: str) -> str:
    return "".join(re.findall(r"[^\W_]+", QUANTITY.sub("", name))).casefold()

"""An index in memory: what a crop is searched against."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cat2real.data.pictures import Picture
from cat2real.extensions.prototypes import among_packshots, class_means
from cat2real.model.search import search
from cat2real.recognition.index_file import CORRECTION, PACKSHOT, PROTOTYPE_PHOTO, Entry

# Any store photo is nearer to other store photos than to its own packshot. So a reviewed crop scores
# 1 - STRICTNESS * (1 - cosine): it wins for itself and for crops that are very like it, and for no others.
STRICTNESS = 4


class Match(NamedTuple):
    product_id: str
    name: str
    score: float
    image: Picture  # the catalog image or reviewed crop that gave the score; for a prototype, its first photo
    row: int  # of the gallery's vectors


class Scope(NamedTuple):
    """Some of the gallery's rows, ready to be searched."""

    rows: np.ndarray
    vectors: Tensor
    owner: np.ndarray


class Gallery:
    """Its rows are the packshots, then one prototype for each product that has photos, then the reviewed crops."""

    def __init__(self, entries: list[Entry], vectors: np.ndarray, root: str) -> None:
        self.root, self.stored = root, entries
        self.names = {entry.product: entry.name for entry in entries}
        self.primaries = {entry.product: entry for entry in reversed(entries)}
        number = {product: i for i, product in enumerate(self.names)}
        owner, kinds = np.array([number[e.product] for e in entries]), np.array([e.kind for e in entries])
        every, start = torch.from_numpy(vectors), int(np.sum(kinds == PACKSHOT))
        photos, rows = np.flatnonzero(kinds == PROTOTYPE_PHOTO), np.flatnonzero(kinds != PROTOTYPE_PHOTO)
        if len(photos):
            means, products = class_means(every[photos], owner[photos])
            firsts = photos[np.unique(owner[photos], return_index=True)[1]]
            every[firsts] = among_packshots(means, products, every[:start], owner[:start])
            rows = np.concatenate([rows[:start], firsts, rows[start:]])
            every[start : len(rows)] = every[rows[start:]]  # in place, since the packshots can be gigabytes
        self.entries, self.vectors, self.owner = [entries[i] for i in rows], every[: len(rows)], owner[rows]
        self.corrections_from = len(rows) - int(np.sum(kinds == CORRECTION))
        self.prototypes = self.corrections_from - start
        self.scopes = lru_cache(maxsize=8)(self.make_scopes)

    def matches(
        self, queries: Tensor, top: int, only: Collection[str] | None = None, corrected: bool = True
    ) -> list[list[Match]]:
        """Eq. 1: for each query the `top` distinct products, of the whole catalog or of `only`."""
        plain, corrections = self.scopes(None if only is None else frozenset(only))
        found = self.search(plain, queries, top, 1)
        if corrected and len(corrections.rows):
            for matches, more in zip(found, self.search(corrections, queries, top, STRICTNESS), strict=True):
                best: dict[str, Match] = {}
                for match in sorted(matches + more, key=lambda match: -match.score):
                    best.setdefault(match.product_id, match)
                matches[:] = list(best.values())[:top]
        return found

    def search(self, scope: Scope, queries: Tensor, top: int, strictness: float) -> list[list[Match]]:
        ranking = search(queries, scope.vectors, scope.owner, top)
        scores = ranking.scores * strictness - (strictness - 1)
        pairs = zip(scope.rows[ranking.images].tolist(), scores.tolist(), strict=True)
        return [list(map(self.match, rows, scores)) for rows, scores in pairs]

    def match(self, row: int, score: float) -> Match:
        entry = self.entries[row]
        return Match(entry.product, entry.name, score, entry.picture(self.root), row)

    def make_scopes(self, only: frozenset[str] | None) -> list[Scope]:
        scopes = []
        for part in (slice(0, self.corrections_from), slice(self.corrections_from, None)):
            scope = Scope(np.arange(len(self.entries))[part], self.vectors[part], self.owner[part])
            if only is not None:
                wanted = np.array([entry.product in only for entry in self.entries[part]], bool)
                scope = Scope(scope.rows[wanted], scope.vectors[wanted], scope.owner[wanted])
            scopes.append(scope)
        return scopes

    def are_twins(self, first: Match, second: Match) -> bool:
        """Whether the two matched the very same image."""
        return abs(first.score - second.score) < 1e-5 and bool(
            torch.dist(*self.vectors[[first.row, second.row]]) < 1e-5
        )

"""An index in memory: what a crop is searched against."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from cat2real.data.pictures import Picture
from cat2real.model.correction import deviations, fit_store_look, prototypes_of
from cat2real.model.encoder import AsItIs
from cat2real.model.search import search
from cat2real.recognition.index_file import (
    LABELLED,
    PACKSHOT,
    PROTOTYPE_PHOTO,
    REVIEWED,
    SCENE,
    SMALLEST_STUDIO,
    Entry,
    Metadata,
    of_products,
    searches_without_look,
    showing_the_store,
)
from cat2real.recognition.prototypes import STRICTEST, among_packshots, nearest_packshots, strictness_for

SAME_CROP, COPY = 0.98, 0.97  # a score from which a crop is the labelled one itself; and a cosine, a copy of it


class Match(NamedTuple):
    product_id: str
    name: str
    score: float
    image: Picture  # the catalog image or labelled crop that gave the score; for a prototype, its first photo
    row: int  # of the gallery's vectors


class Scope(NamedTuple):
    """Some of the gallery's rows, ready to be searched."""

    rows: np.ndarray
    vectors: Tensor
    owner: np.ndarray
    on_gpu: Tensor  # with no GPU, it is `vectors`


class Gallery:
    """Its rows are the packshots, then one prototype for each product that has photos, then single labelled crops."""

    def __init__(self, entries: list[Entry], vectors: np.ndarray, metadata: Metadata, device: torch.device) -> None:
        self.root, self.device = metadata["root"], device
        count = len(of_products(entries))  # the rejected crops come after them
        entries, self.rejected = entries[:count], entries[count:]
        every, rejected = torch.from_numpy(vectors[:count]), torch.from_numpy(vectors[count:])
        self.stored = [entry for entry in entries if entry.kind != SCENE]  # the scenes come last
        self.names = {entry.product: entry.name for entry in self.stored}
        self.primaries = {entry.product: entry for entry in reversed(self.stored)}
        number = {product: i for i, product in enumerate(self.names)}
        owner, kinds = np.array([number[e.product] for e in entries]), np.array([e.kind for e in entries])
        start = int(np.sum(kinds == PACKSHOT))

        self.finish: torch.nn.Module = AsItIs()
        self.for_judging: torch.nn.Module | None = None  # if the searched vectors are not corrected
        if shown := showing_the_store(entries, metadata):
            own = nearest_packshots(every[shown], owner[shown], every[:start], owner[:start])
            ways, is_photo = every[shown] - own, kinds[shown] != SCENE
            if is_photo.any():  # were each product's own way shrunk too, it would take its look-alikes' crops
                ways[is_photo] = ways[is_photo].mean(dim=0) + deviations(ways[is_photo], owner[shown][is_photo])
            self.for_judging = fit_store_look(ways, every[:start], len(self.names))
        if self.for_judging and searches_without_look(entries, metadata):
            self.finish, self.for_judging = self.for_judging, None
            for part in every.split(4096):  # in place, since the packshots can be gigabytes
                part[:] = self.finish(part, False)
        self.can_judge = bool(shown or metadata["corrected"])
        kinds, singles = kinds[: len(self.stored)], np.flatnonzero(kinds >= REVIEWED)
        is_mild = self.can_judge and len(self.names) >= SMALLEST_STUDIO
        with_photos = len(np.unique(owner[singles])) if is_mild else 0
        self.strictness = strictness_for(with_photos)

        photos, rows = np.flatnonzero(kinds == PROTOTYPE_PHOTO), np.flatnonzero(kinds != PROTOTYPE_PHOTO)
        if len(photos):
            means, products = prototypes_of(every[photos], owner[photos])
            firsts = photos[np.unique(owner[photos], return_index=True)[1]]
            every[firsts] = among_packshots(means, products, every[:start], owner[:start], bool(with_photos))
            rows = np.concatenate([rows[:start], firsts, rows[start:]])
            every[start : len(rows)] = every[rows[start:]]
        self.entries, self.vectors, self.owner = [entries[i] for i in rows], every[: len(rows)], owner[rows]
        self.length = float(every[:start].norm(dim=1).mean())  # of a packshot's vector, which --crowding shortens
        self.singles_from = len(rows) - len(singles)
        self.rejected_vectors = self.queries(rejected)
        self.scopes = lru_cache(maxsize=8)(self.make_scopes)

    @cached_property
    def sharing(self) -> Counter[str]:
        """How many products have each packshot, by its content."""
        return Counter(content for content, _ in {(e.content, e.product) for e in self.stored if e.kind == PACKSHOT})

    def queries(self, vectors: Tensor) -> Tensor:
        """From the model's vectors of crops to those that are searched with."""
        return self.finish(vectors, False)

    def matches(
        self, queries: Tensor, top: int, only: Collection[str] | None = None, reviewed: bool = True
    ) -> list[list[Match]]:
        """Eq. 1: for each query the `top` distinct products, of the whole catalog or of `only`."""
        plain, singles = self.scopes(None if only is None else frozenset(only), reviewed)
        found = self.search(plain, queries, top, 1)
        if len(singles.rows):
            for matches, more in zip(found, self.search(singles, queries, top, self.strictness), strict=True):
                best: dict[str, Match] = {}
                for match in sorted(matches + more, key=lambda match: -match.score):
                    best.setdefault(match.product_id, match)
                matches[:] = list(best.values())[:top]
        return found

    def rejections(self, queries: Tensor, found: list[list[Match]]) -> list[Entry | None]:
        """For each query, the rejected crop that is nearer than its nearest product, if there is one."""
        if not self.rejected:
            return [None] * len(found)
        cosines, rows = (queries @ self.rejected_vectors.T).max(dim=1)
        scores = (1 - STRICTEST * (1 - cosines)).tolist()
        return [
            self.rejected[row] if score >= min(own[0].score, SAME_CROP) else None
            for row, score, own in zip(rows.tolist(), scores, found, strict=True)
        ]

    def is_reviewed(self, match: Match) -> bool:
        return self.entries[match.row].kind == REVIEWED

    def conflicts(self) -> list[tuple[Entry, Entry]]:
        """Copies of one crop to which the review page has given different labels."""
        rows = [i for i, entry in enumerate(self.entries) if entry.kind == REVIEWED]
        entries = [self.entries[i] for i in rows] + self.rejected
        pairs = conflicting(
            torch.cat([self.vectors[rows], self.rejected_vectors]), [e.product or e.name for e in entries]
        )
        return [(entries[i], entries[j]) for i, j in pairs]

    def search(self, scope: Scope, queries: Tensor, top: int, strictness: float) -> list[list[Match]]:
        ranking = search(queries, scope.vectors, scope.owner, top, scope.on_gpu)
        scores = ranking.scores * strictness - (strictness - 1)
        pairs = zip(scope.rows[ranking.images].tolist(), scores.tolist(), strict=True)
        return [list(map(self.match, rows, own)) for rows, own in pairs]

    def match(self, row: int, score: float) -> Match:
        entry = self.entries[row]
        return Match(entry.product, entry.name, score, entry.picture(self.root), row)

    def make_scopes(self, only: frozenset[str] | None, reviewed: bool) -> list[Scope]:
        """The packshots and prototypes; and the single crops, of which the reviewed ones come last."""
        stop = len(self.entries) if reviewed else self.singles_from + sum(e.kind == LABELLED for e in self.entries)
        scopes = []
        for part in (slice(0, self.singles_from), slice(self.singles_from, stop)):
            rows, vectors, owner = np.arange(len(self.entries))[part], self.vectors[part], self.owner[part]
            if only is not None:
                wanted = np.array([entry.product in only for entry in self.entries[part]], bool)
                rows, vectors, owner = rows[wanted], vectors[wanted], owner[wanted]
            scopes.append(Scope(rows, vectors, owner, vectors.to(self.device)))
        return scopes

    def likeness(self, first: Match, second: Match) -> float:
        """The cosine of the two images that were matched."""
        return float(cosine_similarity(self.vectors[first.row], self.vectors[second.row], dim=0))

    def are_twins(self, first: Match, second: Match) -> bool:
        """Whether the two matched the very same image, and nothing else tells them apart."""
        return abs(first.score - second.score) < 1e-5 and bool(
            torch.dist(*self.vectors[[first.row, second.row]]) < 1e-5
        )


def conflicting(vectors: Tensor, labels: Sequence[str]) -> list[tuple[int, int]]:
    """The pairs that are copies of each other, with different labels."""
    pairs = []
    for start in range(0, len(vectors), 1024):
        copies = (vectors[start : start + 1024] @ vectors[start:].T > COPY).nonzero() + start
        pairs += [(i, j) for i, j in copies.tolist() if i < j and labels[i] != labels[j]]
    return pairs

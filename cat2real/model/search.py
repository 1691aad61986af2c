"""Eq. 1 over hundreds of thousands of images. It is exact: a test holds it equal to `rank_products` in common.py.

Sorting every score costs a third as much as computing it. So keep only the best score of each run
of RUN images. A run that beats the run with the fifth product's best image must hold an image of
one of the four before it, which bounds how many runs have to be looked at.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

RUN, BLOCK, QUERIES = 16, 2048, 512  # queries and catalog go by in blocks, so no matrix of both is ever held


class Ranking(NamedTuple):
    """Each is [queries, top], best first."""

    products: np.ndarray
    scores: np.ndarray
    images: np.ndarray  # the product's image that gave the score


def search(queries: Tensor, catalog: Tensor, owner: np.ndarray, top: int = 5, on_gpu: Tensor | None = None) -> Ranking:
    """The `top` distinct products for each query, each scored by its best image.

    If the catalog is `on_gpu` too, all but the last few images of each query are ruled out there.
    """
    top = min(top, int(np.count_nonzero(np.bincount(owner))))
    scores, images = np.empty((len(queries), top), np.float32), np.empty((len(queries), top), np.int64)
    for i, candidates in enumerate(shortlists(queries, catalog if on_gpu is None else on_gpu, owner, top)):
        similarity = (catalog.index_select(0, torch.from_numpy(candidates)) @ queries[i]).numpy()
        order = np.argsort(-similarity, kind="stable")  # a tie goes to the earlier image
        _, first = np.unique(owner[candidates[order]], return_index=True)  # each product's best
        best = order[np.sort(first)[:top]]
        scores[i], images[i] = similarity[best], candidates[best]
    return Ranking(owner[images], scores, images)


def shortlists(queries: Tensor, catalog: Tensor, owner: np.ndarray, top: int) -> Iterator[np.ndarray]:
    """For each query, in ascending order, images that include the best one of each of its `top` products."""
    opens = np.diff(owner, prepend=-1) != 0
    opens[::RUN] = True
    spans = np.sort(np.bincount(owner[opens]))[::-1]  # how many runs each product reaches into, at most
    runs = -(-len(catalog) // RUN)
    enough = min(int(spans[: top - 1].sum()) + 1, runs)
    for part in queries.to(catalog.device).split(QUERIES):
        best, scores = part.new_empty(runs, len(part)), part.new_empty(BLOCK, len(part))
        for block, maxima in zip(catalog.split(BLOCK), best.split(BLOCK // RUN), strict=True):
            torch.mm(block, part.T, out=scores[: len(block)])
            scores[len(block) :] = -torch.inf
            torch.amax(scores[: len(maxima) * RUN].view(-1, RUN, len(part)), dim=1, out=maxima)
        for chosen in best.T.topk(enough).indices.sort().values.cpu().numpy():
            images = (chosen[:, None] * RUN + np.arange(RUN)).ravel()
            yield images[images < len(catalog)]

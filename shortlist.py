"""Which catalog images can hold a query's top products. An exact speed-up: skip it at first.

Sorting every score costs a third as much as computing it. So keep only the best score of each run
of RUN images. A run that beats the run with the fifth product's best image must hold an image of
one of the four before it, which bounds how many runs have to be looked at.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

RUN, BLOCK, QUERIES = 16, 2048, 512  # queries and catalog go by in blocks, so no matrix of both is ever held


def shortlists(queries: Tensor, catalog: Tensor, owner: np.ndarray, top: int) -> Iterator[np.ndarray]:
    """For each query, in ascending order, images that include the best one of each of its `top` products."""
    opens = np.diff(owner, prepend=-1) != 0
    opens[::RUN] = True
    spans = np.sort(np.bincount(owner[opens]))[::-1]  # how many runs each product reaches into, at most
    runs = -(-len(catalog) // RUN)
    enough = min(int(spans[: top - 1].sum()) + 1, runs)
    for part in queries.split(QUERIES):
        best, scores = torch.empty(runs, len(part)), torch.empty(BLOCK, len(part))
        for block, maxima in zip(catalog.split(BLOCK), best.split(BLOCK // RUN), strict=True):
            torch.mm(block, part.T, out=scores[: len(block)])
            scores[len(block) :] = -torch.inf
            torch.amax(scores[: len(maxima) * RUN].view(-1, RUN, len(part)), dim=1, out=maxima)
        for chosen in best.T.topk(enough).indices.sort().values.numpy():
            images = (chosen[:, None] * RUN + np.arange(RUN)).ravel()
            yield images[images < len(catalog)]

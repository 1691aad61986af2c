"""The plain step's gradient for less work. A speed-up: skip it at first.

A triplet that meets the margin has no gradient, and most do. So embed everything without keeping a
graph, take the loss's gradient with respect to the vectors, and run the trainable part again, with
a graph, only for the images where that is not zero. The frozen part runs once.
"""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from cache import Embedder
from common import Triplet, View
from settings import Settings
from steps import TOTALS, distinct_views, readable, summed_loss
from streams import batches

# With a share a of its images active, the trainable part costs 1 + 3a forward passes here and 3
# in the plain step. They meet at 2/3 of the images, which takes a little over half of the triplets.
WORTHWHILE = 0.55


def fast_step(embedder: Embedder, triplets: Sequence[Triplet], settings: Settings) -> Tensor:
    """A drop-in for steps.plain_step."""
    if not triplets:
        return torch.zeros(len(TOTALS))
    upper, views = embedder.encoder.upper, distinct_views(triplets)
    vector, hidden = dict(embedder.current), dict[View, Tensor]()  # stage 3 has just embedded some of them
    new = [view for view in views if view not in vector]
    with torch.no_grad():
        for part, rows in zip(batches(new, embedder.chunk), embedder.lower(new), strict=True):
            hidden.update(zip(part, rows, strict=True))
            vector.update(zip(part, upper(rows), strict=True))
    vectors = torch.stack([vector[view].to(embedder.encoder.device) for view in views]).requires_grad_()
    loss, totals = summed_loss(readable(triplets, embedder), views, vectors, settings)
    (gradient,) = torch.autograd.grad(loss, vectors)

    active = gradient.any(dim=1).nonzero().flatten().tolist()
    lacking = [views[i] for i in active if views[i] not in hidden]
    hidden.update(zip(lacking, chain.from_iterable(embedder.lower(lacking)), strict=True))
    for places in batches(active, min(embedder.chunk, 3 * settings.batch)):  # at most a plain mini-batch's memory
        upper(torch.stack([hidden[views[i]] for i in places])).backward(gradient[places])
    return totals

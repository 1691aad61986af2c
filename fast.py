"""The plain step's gradient for less work. A speed-up: skip it at first.

A triplet that meets the margin has no gradient, and most do. So embed everything without keeping a
graph, take the loss's gradient with respect to the vectors, and run the trainable part again, with
a graph, only for the images where that is not zero. The frozen part runs once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cache import Embedder
from common import Triplet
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
    with torch.no_grad():
        chunks = [(hidden, upper(hidden)) for hidden in embedder.lower(views)]
    hidden = [row for rows, _ in chunks for row in rows]
    vectors = torch.cat([rows for _, rows in chunks]).requires_grad_()
    loss, totals = summed_loss(readable(triplets, embedder), views, vectors, settings)
    (gradient,) = torch.autograd.grad(loss, vectors)
    if active := gradient.any(dim=1).nonzero().flatten().tolist():
        size = min(embedder.chunk, 3 * settings.batch)  # no more memory than a plain mini-batch
        for part in batches(active, size):
            upper(torch.stack([hidden[i] for i in part])).backward(gradient[part])
    return totals

"""Beyond the paper: --loss softmax. Every catalog image in the step is a rival of every query."""

from collections.abc import Sequence

import torch
from torch import Tensor

import ranks
from common import Triplet, View
from inputs import Catalog


def add_rivals(triplets: Sequence[Triplet], catalog: Catalog) -> list[Triplet]:
    """The stage still mines the images. Those that show the query's own product are no rivals."""
    mined = [view for triplet in triplets for view in (triplet.positive, *triplet.negatives)]
    pool = dict.fromkeys(view for views in ranks.gather(mined) for view in views)

    def rivals(product: str) -> tuple[View, ...]:
        own = {catalog.images[i].digest for i in catalog.views(catalog.number[product])}
        return tuple(view for view in pool if view.picture.digest not in own)

    return [triplet._replace(rivals=rivals(triplet.query.picture.product)) for triplet in triplets]


def softmax_loss(triplets: Sequence[Triplet], place: dict[View, int], vectors: Tensor, temperature: float) -> Tensor:
    """For each query, minus the log of its positive's probability among the rivals."""
    scores = vectors[[place[triplet.query] for triplet in triplets]] @ vectors.T / temperature
    competes = torch.zeros(scores.shape, dtype=torch.bool)
    for row, triplet in zip(competes, triplets, strict=True):
        row[[place[view] for view in (triplet.positive, *triplet.rivals)]] = True
    positives = torch.tensor([place[triplet.positive] for triplet in triplets], device=scores.device)
    scores = scores.masked_fill(~competes.to(scores.device), -torch.inf)
    return torch.nn.functional.cross_entropy(scores, positives, reduction="none")

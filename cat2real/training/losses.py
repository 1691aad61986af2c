"""--loss softmax: every catalog image in an update is a negative of every query of another product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def with_all_negatives(triplets: Sequence[Any], data: Any) -> list[Any]:
    """The stage still mines the images. Those that show the query's own product are left out."""
    mined = dict.fromkeys(item for triplet in triplets for item in (triplet.positive, *triplet.negatives))
    products = {triplet.query.picture.product for triplet in triplets}
    own = {p: {data.images[i].digest for i in data.views(data.number[p])} for p in products}

    def negatives(triplet: Any) -> tuple[Any, ...]:
        others = (item for item in mined if item.picture.digest not in own[triplet.query.picture.product])
        return tuple(dict.fromkeys([*triplet.negatives, *others]))

    return [triplet._replace(negatives=negatives(triplet)) for triplet in triplets]


def softmax_losses(triplets: Sequence[Any], row: dict[Any, int], vectors: Tensor, temperature: float) -> Tensor:
    """For each query, minus the log of its positive's probability among the negatives."""
    scores = vectors[[row[triplet.query] for triplet in triplets]] @ vectors.T / temperature
    competes = torch.zeros(scores.shape, dtype=torch.bool)
    for flags, triplet in zip(competes, triplets, strict=True):
        flags[[row[item] for item in (triplet.positive, *triplet.negatives)]] = True
    positives = torch.tensor([row[triplet.positive] for triplet in triplets], device=scores.device)
    scores = scores.masked_fill(~competes.to(scores.device), -torch.inf)
    return torch.nn.functional.cross_entropy(scores, positives, reduction="none")

"""--loss softmax: every catalog image in an update is a negative of every query of another product."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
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


def with_unlisted(triplets: Sequence[Any], unlisted: Sequence[Any]) -> Sequence[Any]:
    """Each crop gets a further negative: an unlisted crop that is taken for its product, if there is any."""
    near = defaultdict(list)
    for crop in unlisted:
        near[crop.product].append(crop._replace(product=""))
    rng = np.random.default_rng([abs(triplet.query.picture.digest) for triplet in triplets])
    queries = [t.query for t in triplets if not t.query.stand_in and t.query.picture.product in near]
    drawn = [q._replace(picture=(own := near[q.picture.product])[rng.integers(len(own))], seed=0) for q in queries]
    return [t if t.query.stand_in else t._replace(negatives=(*t.negatives, *dict.fromkeys(drawn))) for t in triplets]


def softmax_losses(triplets: Sequence[Any], row: dict[Any, int], vectors: Tensor, temperature: float) -> Tensor:
    """For each query, minus the log of its positive's probability among the negatives.

    An unlisted crop competes with the query for the positive, where a catalog image competes with the positive.
    """
    scores = vectors[[row[triplet.query] for triplet in triplets]] @ vectors.T / temperature
    positives = torch.tensor([row[triplet.positive] for triplet in triplets], device=scores.device)
    is_unlisted = torch.tensor([not item.picture.product for item in row], device=scores.device)
    if is_unlisted.any():
        scores = torch.where(is_unlisted, vectors[positives] @ vectors.T / temperature, scores)
    competes = torch.zeros(scores.shape, dtype=torch.bool)
    for flags, triplet in zip(competes, triplets, strict=True):
        flags[[row[item] for item in (triplet.positive, *triplet.negatives)]] = True
    scores = scores.masked_fill(~competes.to(scores.device), -torch.inf)
    return torch.nn.functional.cross_entropy(scores, positives, reduction="none")

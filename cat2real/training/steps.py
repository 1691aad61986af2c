"""What the real runs pass to common.py's loop as its backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cat2real.data.pictures import Picture
from cat2real.extensions.softmax import softmax_losses, with_all_negatives
from cat2real.model import processes
from cat2real.training.fast import WORTHWHILE, fast_backward
from cat2real.training.feeder import Feeder
from cat2real.training.settings import Extras


@dataclass
class Totals:
    """Sums over triplets, for the log."""

    triplets: float = 0
    loss: float = 0
    active: float = 0  # those with a loss above zero
    positive_distance: float = 0
    negative_distance: float = 0

    def add(self, values: Sequence[float]) -> None:
        for name, value in zip(vars(self), values, strict=True):
            setattr(self, name, getattr(self, name) + value)


class Step:
    """It takes this process's share of an update, the plain way or the fast one, and adds up the gradients."""

    def __init__(self, feeder: Feeder, data: Any, extras: Extras, always_plain: bool = False) -> None:
        self.feeder, self.data, self.extras, self.always_plain = feeder, data, extras, always_plain
        self.method, self.encoder = feeder.method, feeder.embedder.encoder
        self.last = Totals(triplets=1, active=1)  # of the last update
        self.known: dict[Any, Tensor] = {}  # vectors under the current weights

    def embed_for_step(self, pictures: Sequence[Picture]) -> Tensor:
        """For stage 3's choice. The fast way then need not compute these vectors again."""
        vectors = self.feeder.embed(pictures, label=None)
        self.known = dict(zip(map(self.method.Input, pictures), vectors, strict=True))
        return vectors

    def backward(self, triplets: Sequence[Any], encode: Any, losses: Callable[..., Tensor], recipe: Any) -> float:
        if self.extras.loss == "softmax":
            triplets, losses = with_all_negatives(triplets, self.data), self.softmax
        mine, totals = processes.my_share(triplets), Totals()
        counted = partial(self.counted_losses, losses, totals)
        if self.always_plain or self.last.active >= WORTHWHILE * self.last.triplets:
            self.method.plain_backward(mine, encode, counted, recipe)
        elif mine:
            row = self.method.number_inputs(mine)
            loss_of = partial(counted, mine, row, recipe=recipe)
            fast_backward(self.feeder, list(row), self.known, loss_of, 3 * recipe.batch)
        sums = torch.tensor(list(vars(totals).values()), dtype=torch.float32)
        processes.add_up([sums, *(p.grad for p in self.encoder.trainable().values() if p.grad is not None)])
        self.last, self.known = Totals(*sums.tolist()), {}
        return self.last.loss

    def softmax(self, triplets: Sequence[Any], row: dict[Any, int], vectors: Tensor, recipe: Any) -> Tensor:
        return softmax_losses(triplets, row, vectors, self.extras.temperature)

    def counted_losses(
        self,
        losses: Callable[..., Tensor],
        totals: Totals,
        triplets: Sequence[Any],
        row: dict[Any, int],
        vectors: Tensor,
        recipe: Any,
    ) -> Tensor:
        """`losses`, averaged over the heads and added to `totals`. A file gone bad costs its triplets, not the run."""
        if failed := self.feeder.failed:
            triplets = [
                t for t in triplets if not any(i.picture in failed for i in (t.query, t.positive, *t.negatives))
            ]
        if not triplets:
            return vectors.sum() * 0
        heads = self.encoder.pooling.parts(vectors)
        each = torch.stack([losses(triplets, row, head, recipe) for head in heads]).mean(dim=0)
        with torch.no_grad():
            rows = torch.tensor([[row[t.query], row[t.positive], row[t.negatives[0]]] for t in triplets])
            query, positive, negative = vectors[rows].unbind(dim=1)
            distances = ((query - other).square().sum() for other in (positive, negative))
            totals.add([len(triplets), *torch.stack([each.sum(), (each > 0).sum(), *distances]).tolist()])
        return each

"""What a real run passes to common.py's loop as its backward pass.

The fast way gives the plain way's gradient for less work. A triplet that meets the margin has no gradient, and most
do. So it embeds everything without keeping a graph, takes the loss's gradient with respect to the vectors, and runs the
trainable half again, with a graph, only for the images where that is not zero. The frozen half runs once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cat2real.data.pictures import Picture
from cat2real.model import processes
from cat2real.streams import batches
from cat2real.training.loader import Loader
from cat2real.training.losses import softmax_losses, with_all_negatives, with_unlisted
from cat2real.training.settings import Extras

# With a share a of its images active, the trainable half costs 1 + 3a forward passes in the fast way, and 3 in
# the plain way. They meet at 2/3 of the images: a little over half of the triplets.
WORTHWHILE = 0.55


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

    def __init__(
        self,
        loader: Loader,
        data: Any,
        extras: Extras,
        plain_backward: Callable[..., float],
        number_inputs: Callable[..., dict[Any, int]],
        always_plain: bool = False,
        unlisted: Sequence[Picture] = (),
    ) -> None:
        self.loader, self.encoder, self.data, self.extras = loader, loader.encoder, data, extras
        self.plain_backward, self.number_inputs, self.always_plain = plain_backward, number_inputs, always_plain
        self.unlisted = unlisted
        self.last = Totals(triplets=1, active=1)  # of the last update
        self.known: dict[Picture, Tensor] = {}  # unaugmented, under the current weights

    def embed(self, pictures: Sequence[Picture]) -> Tensor:
        """For stage 3's choice. The fast way then need not compute these vectors again."""
        vectors = self.loader.embed(pictures, label=None)
        self.known = dict(zip(pictures, vectors.to(self.encoder.device), strict=True))
        return vectors

    def load_ahead(self, triplets: Sequence[Any]) -> None:
        """Start on the next update's pictures, while a GPU works on this one's."""
        self.loader.load_ahead(self.number_inputs(processes.my_share(triplets)))

    def backward(self, triplets: Sequence[Any], encode: Any, losses: Callable[..., Tensor], recipe: Any) -> float:
        if self.extras.loss == "softmax":
            triplets, losses = with_unlisted(with_all_negatives(triplets, self.data), self.unlisted), self.softmax
        mine, totals = processes.my_share(triplets), Totals()
        counted = partial(self.counted_losses, losses, totals)
        if self.always_plain or self.last.active >= WORTHWHILE * self.last.triplets:
            self.plain_backward(mine, encode, counted, recipe)
        elif mine:
            row = self.number_inputs(mine)
            loss_of = partial(counted, mine, row, recipe=recipe)
            self.fast_backward(list(row), loss_of, 3 * recipe.batch)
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
        if failed := self.loader.failed:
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

    def fast_backward(self, inputs: list[Any], loss_of: Callable[[Tensor], Tensor], most: int) -> None:
        """`loss_of` takes the inputs' vectors. At most `most` images have a graph at a time."""
        vector = {item: self.known[item.picture] for item in inputs if not item.seed and item.picture in self.known}
        frozen: dict[Any, Tensor] = {}  # the frozen half's output
        with torch.no_grad():
            for chunk, hidden in self.loader.lower([item for item in inputs if item not in vector]):
                vector.update(zip(chunk, self.loader.upper(hidden), strict=True))
                frozen.update(zip(chunk, hidden, strict=True))

        vectors = torch.stack([vector[item] for item in inputs]).requires_grad_()
        (gradients,) = torch.autograd.grad(loss_of(vectors).sum(), vectors)
        active = {inputs[i]: gradients[i] for i in gradients.any(dim=1).nonzero().flatten().tolist()}

        for chunk, hidden in self.loader.lower([item for item in active if item not in frozen]):
            frozen.update(zip(chunk, hidden, strict=True))
        for chunk in batches(active, min(self.loader.chunk, most)):
            outputs = self.loader.upper(torch.stack([frozen[item] for item in chunk]))
            outputs.backward(torch.stack([active[item] for item in chunk]))

"""One training step: from a draw to views, from views to a loss, from the loss to gradients."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cache import Embedder
from common import Draw, Triplet, View, squared_distance, triplet_loss
from images import Picture
from middle import each_head
from runs import Run
from settings import Settings
from softmax import add_rivals, softmax_loss
from streams import batches

TOTALS = ("triplets", "loss", "active", "positive", "negative")  # what a step adds up for the log


def plain_step(embedder: Embedder, triplets: Sequence[Triplet], settings: Settings) -> Tensor:
    """Add the gradient of the summed loss to the weights' `grad`, and return TOTALS."""
    totals = torch.zeros(len(TOTALS))
    for mini_batch in batches(triplets, settings.batch):
        views = distinct_views(mini_batch)
        vectors = torch.cat([embedder.encoder.upper(hidden) for hidden in embedder.lower(views)])
        loss, sums = summed_loss(readable(mini_batch, embedder), views, vectors, settings)
        loss.backward()
        totals += sums
    return totals


def summed_loss(
    triplets: Sequence[Triplet], views: list[View], vectors: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The loss and TOTALS, given a vector for each of `views`."""
    if not triplets:
        return vectors.sum() * 0, torch.zeros(len(TOTALS))
    place = {view: i for i, view in enumerate(views)}
    rows = torch.tensor([[place[view] for view in (t.query, t.positive, *t.negatives)] for t in triplets])
    query, positive, negatives = rows[:, :1], rows[:, 1:2], rows[:, 2:]

    def loss(v: Tensor) -> Tensor:
        if settings.loss == "softmax":
            return softmax_loss(triplets, place, v, settings.temperature)
        return triplet_loss(v[query], v[positive], v[negatives], settings.margin).mean(dim=1)

    heads = each_head(vectors) if settings.head.endswith("+middle") else [vectors]
    losses = torch.stack([loss(head) for head in heads]).mean(dim=0)
    distances = [squared_distance(vectors[query], vectors[other]).mean(dim=1) for other in (positive, negatives)]
    sums = torch.stack([torch.ones_like(losses), losses, losses > 0, *distances]).sum(dim=1)
    return losses.sum(), sums.detach().cpu()


def distinct_views(triplets: Sequence[Triplet]) -> list[View]:
    return list(dict.fromkeys(view for triplet in triplets for view in triplet.views()))


def readable(triplets: Sequence[Triplet], embedder: Embedder) -> list[Triplet]:
    """A file that goes bad during the run costs its triplets, not the run."""
    return [t for t in triplets if not any(view.picture in embedder.failed for view in t.views())]


def make_triplets(run: Run, draw: Draw, step: int) -> list[Triplet]:
    """Decide the augmentations. An image gets one for the whole step, so it is encoded once."""
    settings = run.settings

    def view(picture: Picture, chance: float, *key: int) -> View:
        rng = np.random.default_rng([settings.seed, run.stage, step, *key])
        if rng.random() >= chance:
            return View(picture)
        return View(picture, 1 + int(rng.integers(settings.copies or 2**62)), recurs=settings.copies > 0)

    def query(i: int) -> View:
        if i < len(run.crops):
            return view(run.queries[i], settings.augment_crops, i, 1)
        return view(run.queries[i], 1, i, 1)._replace(scene=settings.catalog_queries == "scenes")

    def image(i: int) -> View:
        return view(run.catalog.images[i], settings.augment, i, 2)

    triplets = [Triplet(query(q), image(p), tuple(map(image, ns))) for q, p, ns in zip(*draw, strict=True)]
    return triplets if settings.loss == "triplet" else add_rivals(triplets, run.catalog)

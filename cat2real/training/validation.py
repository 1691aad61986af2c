"""Which validation crops are named rightly; and the correction, which is fitted for each validation and at the end."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cat2real.data.catalogs import Catalog
from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.model.correction import (
    BANK,
    FEWEST_PRODUCTS,
    Correction,
    are_enough,
    draw_bank,
    fit_correction,
    pull_towards_crops,
)
from cat2real.model.encoder import Encoder
from cat2real.model.processes import gather, my_share
from cat2real.model.search import search
from cat2real.training.loader import Loader
from cat2real.training.selection import some_stand_ins
from cat2real.training.settings import Extras

SMALL_BANK = 1024  # crops that a validation's correction is fitted on
SURE = 2  # standard errors
SCENES = 4  # of each product


class Best(NamedTuple):
    hits: list[bool]
    step: int
    weights: dict[str, Tensor]


class Validation(NamedTuple):
    loader: Loader
    data: Any  # common.py's dataset
    crops: Sequence[Picture]
    gallery: Catalog
    extras: Extras
    rank: Callable[..., Any] | None  # common.py's `rank_products`, if it has been edited

    def hits(self) -> list[bool]:
        """With the correction, if the finished model will have one: it changes which weights are best."""
        queries, images = (self.loader.embed(pictures, "validating") for pictures in (self.crops, self.gallery.images))
        every_crop = np.ones(len(self.data.crops), bool)
        is_corrected = self.extras.correction == "on"
        if is_corrected and (finish := correct(self.loader, self.data, every_crop, self.extras, SMALL_BANK)):
            queries, images = finish(queries, catalog=False), finish(images, catalog=True)
        mine, rank = list(my_share(range(len(queries)))), partial(search, on_gpu=images.to(self.loader.encoder.device))
        ranking = (self.rank or rank)(queries[mine], images, self.gallery.owner, 1)
        answers = np.concatenate(gather(ranking.products[:, 0]))
        return (answers == self.gallery.labels(self.crops)).tolist()

    def is_surely_better(self, hits: Sequence[bool], others: Sequence[bool]) -> bool:
        """Crops of one product fail together, so the evidence is counted by product."""
        gains = np.bincount(self.gallery.labels(self.crops), np.subtract(hits, others, dtype=float))
        return gains.sum() > SURE * np.sqrt(np.square(gains).sum())


def top1(hits: Sequence[bool]) -> float:
    return round(100 * float(np.mean(hits)), 2)


def snapshot(encoder: Encoder) -> dict[str, Tensor]:
    return {name: weights.detach().to("cpu", copy=True) for name, weights in encoder.trainable().items()}


def correct(loader: Loader, data: Any, kept: np.ndarray, extras: Extras, most: int = BANK) -> Correction | None:
    """On the `kept` crops of common.py's dataset. If they are too few, scenes of the packshots join them."""
    if len(data.ids) < FEWEST_PRODUCTS:
        return None
    rows = np.flatnonzero(kept)
    rows = rows[draw_bank(data.labels[rows], most)]
    vectors, labels = readable(loader.embed([data.crops[row] for row in rows], None), data.labels[rows])
    if has_scenes := not are_enough(labels):
        products = some_stand_ins(data.labels[: len(data.crops)], len(data.ids)).repeat(SCENES)
        packshots, seeds = [data.images[i] for i in data.primary[products]], 1 + np.arange(len(products)) % SCENES
        scenes, products = readable(loader.embed_scenes(packshots, seeds), products)
        vectors, labels = torch.cat([vectors, scenes]), np.concatenate([labels, products])
    views = np.array([i for product in np.unique(labels) for i in data.views(product)], dtype=int)
    images, owner = readable(loader.embed([data.images[i] for i in views], None), data.owner[views])
    if not len(images):
        raise UserError("the catalog's images can no longer be read: bring them back, and run this again")
    correction = fit_correction(vectors, labels, images, extras.crowding)
    if extras.pull and not has_scenes:
        pull_towards_crops(correction, labels, images, owner, extras.pull)
    return correction


def readable(vectors: Tensor, labels: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """A file that has gone bad during the run has a vector of zeros, which must not enter any mean."""
    rows = np.flatnonzero(vectors.any(dim=-1).numpy())
    return vectors[rows], labels[rows]

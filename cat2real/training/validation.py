"""Which validation crops are named rightly, and which weights a stage ends with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cat2real.data.catalog import Catalog
from cat2real.data.pictures import Picture
from cat2real.model.encoder import Encoder
from cat2real.model.processes import gather, my_share
from cat2real.model.search import search
from cat2real.training.correcting import correct
from cat2real.training.feeder import Feeder

BANK = 1024  # crops for the correction, which is fitted anew each time
SURE = 2  # standard errors


class Best(NamedTuple):
    hits: list[bool]
    step: int
    weights: dict[str, Tensor]


class Validation(NamedTuple):
    feeder: Feeder
    data: Any  # common.py's dataset
    crops: Sequence[Picture]
    gallery: Catalog
    crowding: float | None  # None for no correction

    def hits(self) -> list[bool]:
        """With the correction, if the finished model will have one: it changes which weights are best."""
        queries, images = (self.feeder.embed(pictures, "validating") for pictures in (self.crops, self.gallery.images))
        every_crop = np.ones(len(self.data.crops), bool)
        if self.crowding is not None and (finish := correct(self.feeder, self.data, every_crop, self.crowding, BANK)):
            queries, images = finish(queries, catalog=False), finish(images, catalog=True)
        mine, on_gpu = list(my_share(range(len(queries)))), images.to(self.feeder.embedder.encoder.device)
        answers = np.concatenate(gather(search(queries[mine], images, self.gallery.owner, 1, on_gpu).products[:, 0]))
        return (answers == self.gallery.labels(self.crops)).tolist()

    def is_surely_better(self, hits: Sequence[bool], others: Sequence[bool]) -> bool:
        """Crops of one product fail together, so the evidence is counted by product."""
        gains = np.bincount(self.gallery.labels(self.crops), np.subtract(hits, others, dtype=float))
        return gains.sum() > SURE * np.sqrt(np.square(gains).sum())


def top1(hits: Sequence[bool]) -> float:
    return round(100 * float(np.mean(hits)), 2)


def snapshot(encoder: Encoder) -> dict[str, Tensor]:
    return {name: weights.detach().to("cpu", copy=True) for name, weights in encoder.trainable().items()}

"""Top-1 on the validation split, and the best weights so far."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cat2real.data.catalog import Catalog
from cat2real.data.pictures import Picture
from cat2real.model.encoder import Encoder
from cat2real.model.search import search


class Best(NamedTuple):
    top1: float
    step: int
    weights: dict[str, Tensor]


def validation_top1(embed: Callable[..., Tensor], crops: Sequence[Picture], gallery: Catalog) -> float:
    ranking = search(embed(crops, "validating"), embed(gallery.images, "validating"), gallery.owner, top=1)
    return round(100 * float(np.mean(ranking.products[:, 0] == gallery.labels(crops))), 2)


def snapshot(encoder: Encoder) -> dict[str, Tensor]:
    return {name: weights.detach().to("cpu", copy=True) for name, weights in encoder.trainable().items()}

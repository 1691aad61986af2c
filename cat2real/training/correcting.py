"""On which crops the correction is fitted."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cat2real.errors import UserError
from cat2real.extensions.correction import BANK, FEWEST_PRODUCTS, Correction, are_enough, draw_bank, fit_correction
from cat2real.training.budget import some_stand_ins
from cat2real.training.feeder import Feeder

SCENES = 4  # of each product


def correct(feeder: Feeder, data: Any, kept: np.ndarray, crowding: float, most: int = BANK) -> Correction | None:
    """On the `kept` crops of common.py's dataset. If they are too few, scenes of the packshots join them."""
    if len(data.ids) < FEWEST_PRODUCTS:
        return None
    rows = np.flatnonzero(kept)
    rows = rows[draw_bank(data.labels[rows], most)]
    vectors, labels = readable(feeder.embed([data.crops[row] for row in rows], None), data.labels[rows])
    if not are_enough(labels):
        products = some_stand_ins(data).repeat(SCENES)
        packshots, seeds = [data.images[i] for i in data.primary[products]], 1 + np.arange(len(products)) % SCENES
        scenes, products = readable(feeder.embed_scenes(packshots, seeds), products)
        vectors, labels = torch.cat([vectors, scenes]), np.concatenate([labels, products])
    views = np.array([i for product in np.unique(labels) for i in data.views(product)], dtype=int)
    images, _ = readable(feeder.embed([data.images[i] for i in views], None), views)
    if not len(images):
        raise UserError("the catalog's images can no longer be read: bring them back, and run this again")
    return fit_correction(vectors, labels, images, crowding)


def readable(vectors: Tensor, labels: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """A file that has gone bad during the run has a vector of zeros, which must not enter any mean."""
    rows = np.flatnonzero(vectors.any(dim=-1).numpy())
    return vectors[rows], labels[rows]

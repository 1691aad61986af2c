"""On which crops the correction is fitted."""

from typing import Any

import numpy as np
import torch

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
    vectors, labels = [feeder.embed([data.crops[row] for row in rows], None)], data.labels[rows]
    if not are_enough(labels):
        products = some_stand_ins(data).repeat(SCENES)
        packshots, seeds = [data.images[i] for i in data.primary[products]], 1 + np.arange(len(products)) % SCENES
        vectors, labels = [*vectors, feeder.embed_scenes(packshots, seeds)], np.concatenate([labels, products])
    packshots = [data.images[i] for product in np.unique(labels) for i in data.views(product)]
    return fit_correction(torch.cat(vectors), labels, feeder.embed(packshots, None), crowding)

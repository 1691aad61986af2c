"""For a model with no correction of its own: one from the few labelled photos that an index has.

To such a model, any two store photos are nearer than a photo and its own packshot, so labelled photos would
take the crops of every other product. With the look of the store removed, they need not; and products that
have no photos gain too.
"""

import numpy as np
import torch
from torch import Tensor

from cat2real.model.correction import Correction, class_means, deviations, whitening_for

PRIOR = 2  # with photos of so many products, half of the difference that they show is believed
SHRINKAGE = 20  # more than the correction's own, since the photos are few


def fit_store_look(photos: Tensor, labels: np.ndarray, packshots: Tensor, owner: np.ndarray) -> Correction:
    """Each product's photos are set against its own packshots, so it does not matter which products have photos."""
    centres, products = class_means(photos, labels)
    starts, stops = np.searchsorted(owner, products), np.searchsorted(owner, products, "right")
    own = torch.stack([packshots[start:stop].mean(dim=0) for start, stop in zip(starts, stops, strict=True)])
    studio = packshots.mean(dim=0)
    store = studio + believed(centres - own)
    whitening = whitening_for(deviations(photos, labels), SHRINKAGE)
    return Correction(torch.stack([store, studio]), whitening, photos[:1], torch.tensor(0.0))


def believed(ways: Tensor) -> Tensor:
    """What the ways from packshots to photos have in common. New packaging differs for each product."""
    common, count = ways.mean(dim=0), len(ways)
    by_chance = (ways - common).square().sum() / max(1, count * (count - 1))
    agreement = (1 - by_chance / (common.square().sum() + 1e-12)).clamp(min=0)
    return common * agreement * count / (count + PRIOR)

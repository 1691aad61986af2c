"""Labelled store photos in an index: a prototype, which is the mean of a product's photos; and each photo alone."""

import numpy as np
import torch
from torch import Tensor

# All were chosen on validation photos: a wider reach takes crops from products that have no photos.
PHOTO_WEIGHT, BESIDE_SINGLES = 0.15, 0.1
STRICTEST, MILDEST = 4, 2.3


def strictness_for(photographed: int) -> float:
    """A single photo scores 1 - strictness * (1 - cosine): it wins for itself, and for crops that are like it.

    The more products have photos, the better the store's look is known and removed, and the milder it can be.
    """
    return MILDEST + (STRICTEST - MILDEST) / (1 + photographed)


def among_packshots(
    prototypes: Tensor, products: np.ndarray, packshots: Tensor, owner: np.ndarray, beside_singles: bool = False
) -> Tensor:
    """Make prototypes fit to be searched beside packshots. `owner` is sorted.

    Any store photo is nearer to other store photos than to its own packshot, so plain prototypes
    would win nearly every crop. Take the way from each product's nearest packshot to its prototype,
    remove what these ways have in common (the look of a store), and go a part of the rest.
    """
    nearest = nearest_packshots(prototypes, products, packshots, owner)
    ways = prototypes * nearest.norm(dim=1, keepdim=True) - nearest  # the correction may have shortened it
    common = ways.sum(dim=0) / (len(ways) + 1)  # + 1, or a lone prototype would cancel itself
    return nearest + (BESIDE_SINGLES if beside_singles else PHOTO_WEIGHT) * (ways - common)


def nearest_packshots(vectors: Tensor, products: np.ndarray, packshots: Tensor, owner: np.ndarray) -> Tensor:
    """For each vector, the nearest packshot of its own product. `owner` is sorted."""
    starts, stops = np.searchsorted(owner, products), np.searchsorted(owner, products, "right")
    own = (packshots[start:stop] for start, stop in zip(starts, stops, strict=True))
    return torch.stack([views[(views @ vector).argmax()] for views, vector in zip(own, vectors, strict=True)])

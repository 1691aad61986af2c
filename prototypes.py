"""Prototypes: the mean of a product's labelled store photos, searched beside its packshots."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from common import rank_products


def class_means(vectors: Tensor, labels: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """A unit vector for each label that occurs, and those labels."""
    classes, place = np.unique(labels, return_inverse=True)
    sums = torch.zeros(len(classes), vectors.shape[1]).index_add_(0, torch.from_numpy(place), vectors)
    return normalize(sums), classes


def prototype_weight(photos: Tensor, labels: np.ndarray, packshots: Tensor, owner: np.ndarray) -> float:
    return 1.0

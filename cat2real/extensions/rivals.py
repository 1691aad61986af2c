"""--rivals: of the products that have no photos, train only on those that store crops are taken for.

The others would cost a pass in every epoch and teach nothing: no crop comes near them.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

DEPTH = 20  # of each crop's list of nearest products


def hardest(crops: Tensor, packshots: Tensor, count: int) -> np.ndarray:
    """The places of `count` packshots: those that stand highest, and most often, in the crops' lists."""
    crops, packshots = normalize(crops - crops.mean(dim=0)), normalize(packshots - packshots.mean(dim=0))
    points = torch.zeros(len(packshots))
    for part in crops.split(512):
        nearest = (part @ packshots.T).topk(min(DEPTH, len(packshots))).indices
        points.index_add_(0, nearest.flatten(), (1 / torch.arange(1, nearest.shape[1] + 1)).repeat(len(part)))
    return np.sort(points.argsort(descending=True, stable=True)[:count].numpy())

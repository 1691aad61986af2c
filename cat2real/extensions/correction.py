"""--correction on: a last correction of the vectors, so that tuning does not cost new products.

Tuning pulls every store photo towards the packshots it was trained on, and those then win crops of
products that came later. The correction is fitted once, on the training crops, and needs no labels
for a new product. Its constants were chosen on products held out of training.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cat2real.feedback import note

BANK = 4096  # training crops that a checkpoint remembers, as vectors
NEAREST = 10  # of them, say how crowded a catalog image's neighbourhood is
SHRINKAGE = 5  # added to each variance before whitening, in units of the mean variance
FEWEST_PRODUCTS, FEWEST_CROPS = 10, 100  # with fewer, a mean describes the products and not the domain
SCENES = 4  # of each product, for a correction without crops


class Correction(nn.Module):
    """An encoder's finish."""

    stored_as = "correction"

    def __init__(self, means: Tensor, whitening: Tensor, bank: Tensor, crowding: Tensor) -> None:
        super().__init__()
        self.means, self.whitening, self.bank, self.crowding = map(nn.Buffer, (means, whitening, bank, crowding))

    def forward(self, vectors: Tensor, catalog: bool) -> Tensor:
        # 1. Remove the look of the domain: store or studio.
        # 2. Shrink the directions in which photos of one product differ.
        vectors = normalize((vectors - self.means[int(catalog)]) @ self.whitening)
        if not catalog:
            return vectors
        # 3. Shorten a catalog vector, and so lower its scores, as far as training crops crowd around it.
        crowded = (vectors @ self.bank.T).topk(NEAREST).values.mean(dim=1, keepdim=True)
        return vectors * (1 - self.crowding * crowded)


def correct(
    data: Any,
    kept: np.ndarray,
    embed: Callable[..., Tensor],
    embed_scenes: Callable[..., Tensor] | None,
    crowding: float,
) -> Correction | None:
    """Fit it on the `kept` crops of common.py's dataset. With no crops at all, scenes stand in for them."""
    rows = np.flatnonzero(kept)
    if embed_scenes and not data.crops:
        rows = np.arange(len(data.queries)).repeat(SCENES)
    rows = rows[draw_bank(data.labels[rows])]
    products, queries = np.unique(data.labels[rows]), [data.queries[row] for row in rows]
    if len(products) < FEWEST_PRODUCTS or len(rows) < FEWEST_CROPS:
        note(f"no correction for new products: it needs {FEWEST_CROPS} crops of {FEWEST_PRODUCTS} products")
        return None
    crops = (
        embed_scenes(queries, 1 + np.arange(len(rows)) % SCENES) if embed_scenes and not data.crops else embed(queries)
    )
    packshots = embed([data.images[i] for product in products for i in data.views(product)])
    return fit_correction(crops, data.labels[rows], packshots, crowding)


def fit_correction(crops: Tensor, labels: np.ndarray, packshots: Tensor, crowding: float) -> Correction:
    """From labelled crops' vectors, and those of the same products' catalog images."""
    _, product, counts = map(torch.from_numpy, np.unique(labels, return_inverse=True, return_counts=True))
    centres = torch.zeros(len(counts), crops.shape[1]).index_add_(0, product, crops) / counts[:, None]
    variances, directions = torch.linalg.eigh((crops - centres[product]).T.cov())
    whitening = directions / (variances.clamp(min=0) + SHRINKAGE * variances.mean() + 1e-12).sqrt()
    means = torch.stack([crops.mean(dim=0), packshots.mean(dim=0)])
    return Correction(means, whitening, normalize((crops - means[0]) @ whitening), torch.tensor(crowding))


def draw_bank(labels: np.ndarray) -> np.ndarray:
    """Up to BANK crops, taken a few of a product at a time, so that its spread can be seen."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    turn = (np.arange(len(order)) - np.searchsorted(labels[order], labels[order])) // NEAREST
    luck = np.random.default_rng(0).random(labels.max(initial=0) + 1)[labels[order]]
    return np.sort(order[np.lexsort((luck, turn))[:BANK]])

"""--correction on: a last correction of the vectors, so that tuning does not cost new products.

Tuning pulls every store photo towards the packshots it was trained on, and those then win crops of
products that came later. The correction is fitted once, on the training crops, and needs no labels
for a new product. Its constants were chosen on products held out of training.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

BANK = 4096  # training crops that a checkpoint remembers, as vectors
NEAREST = 10  # of them, say how crowded a catalog image's neighbourhood is
SHRINKAGE = 5  # added to each variance before whitening, in units of the mean variance
FEWEST_PRODUCTS, FEWEST_CROPS = 10, 100
SAME_PACKSHOT = 0.9, 0.98  # over these cosines, a catalog image comes to count as one that was trained on
HANDICAP = 1 / 6  # times --pull: what such an image loses of its length, since its crops are now nearer to it
LOOK_SHRINKAGE = 1.5  # the same as SHRINKAGE, for `fit_store_look`
OWN_PART = 0.2  # of a packshot's vector, about so much sets it apart from those of other products
LONE_PART = 0.35  # the same, for a catalog of one product: with less, none of its crops would be counted


class Correction(nn.Module):
    """An encoder's finish. With --pull, `trained` has catalog vectors, and `pulls` what is added to each."""

    stored_as = "correction"
    trained: Tensor | None
    pulls: Tensor

    def __init__(
        self,
        means: Tensor,
        whitening: Tensor,
        bank: Tensor,
        crowding: Tensor,
        trained: Tensor | None = None,
        pulls: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.means, self.whitening, self.bank, self.crowding = map(nn.Buffer, (means, whitening, bank, crowding))
        self.register_buffer("trained", trained)
        self.register_buffer("pulls", pulls)

    def whitened(self, vectors: Tensor, catalog: bool) -> Tensor:
        # 1. Remove the look of the domain: store or studio.
        # 2. Shrink the directions in which photos of one product differ.
        return normalize((vectors - self.means[int(catalog)]) @ self.whitening)

    def forward(self, vectors: Tensor, catalog: bool) -> Tensor:
        vectors = self.whitened(vectors, catalog)
        if not (catalog and len(self.bank)):
            return vectors
        # 3. Move a trained product's catalog vector towards its crops. It is known by its looks, and not by an id.
        length = torch.ones_like(vectors[:, :1])
        if self.trained is not None:
            (low, high), (cosines, nearest) = SAME_PACKSHOT, (vectors @ self.trained.T).max(dim=1)
            pulls = self.pulls[nearest] * ((cosines[:, None] - low) / (high - low)).clamp(0, 1)
            vectors, length = normalize(vectors + pulls), 1 - HANDICAP * pulls.norm(dim=1, keepdim=True)
        # 4. Reduce hubness: shorten a catalog vector, and so lower its scores, if many training crops are near it.
        hubness = (vectors @ self.bank.T).topk(min(NEAREST, len(self.bank))).values.mean(dim=1, keepdim=True)
        return vectors * length * (1 - self.crowding * hubness)


def are_enough(labels: np.ndarray) -> bool:
    """With fewer crops, a mean describes their products and not the store."""
    return len(labels) >= FEWEST_CROPS and len(np.unique(labels)) >= FEWEST_PRODUCTS


def fit_correction(crops: Tensor, labels: np.ndarray, packshots: Tensor, crowding: float) -> Correction:
    """From labelled crops' vectors, and those of the same products' catalog images."""
    whitening = whitening_for(deviations(crops, labels), SHRINKAGE)
    means = torch.stack([crops.mean(dim=0), packshots.mean(dim=0)])
    return Correction(means, whitening, normalize((crops - means[0]) @ whitening), torch.tensor(crowding))


def pull_towards_crops(
    correction: Correction, labels: np.ndarray, packshots: Tensor, owner: np.ndarray, pull: float
) -> None:
    """`labels` are those of the crops that it was fitted on, and `owner` those of the same products' `packshots`."""
    prototypes, products = prototypes_of(correction.bank, labels)
    correction.trained = correction.whitened(packshots, catalog=True)
    correction.pulls = pull * prototypes[np.searchsorted(products, owner)]


def fit_store_look(ways: Tensor, packshots: Tensor, products: int) -> Correction:
    """For a model that was not tuned to a store. `ways` lead from packshots to scenes or photos of the same products.

    What the ways have in common is the look of a store, and is removed. The directions in which they differ are
    light, blur and neighbours, and are shrunk. Crops and packshots are treated alike, so a packshot still finds itself.
    """
    common = ways.mean(dim=0)
    whitening = whitening_for(ways - common, LOOK_SHRINKAGE)
    look = normalize(common @ whitening, dim=0)
    whitening -= torch.outer(whitening @ look, look)
    kept = OWN_PART / products if products > 1 else LONE_PART  # or a few products would cancel themselves
    mean = packshots.mean(dim=0) * (1 - kept)
    return Correction(torch.stack([mean, mean]), whitening, ways[:0], torch.tensor(0.0))


def class_means(vectors: Tensor, labels: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """The mean vector of each label that occurs, and those labels."""
    classes, place, counts = np.unique(labels, return_inverse=True, return_counts=True)
    sums = torch.zeros(len(classes), vectors.shape[1]).index_add_(0, torch.from_numpy(place), vectors)
    return sums / torch.from_numpy(counts)[:, None], classes


def prototypes_of(vectors: Tensor, labels: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """The same, with each mean at unit length."""
    means, classes = class_means(vectors, labels)
    return normalize(means), classes


def deviations(vectors: Tensor, labels: np.ndarray) -> Tensor:
    """Each vector's way from the mean of its label."""
    means, classes = class_means(vectors, labels)
    return vectors - means[np.searchsorted(classes, labels)]


def whitening_for(spread: Tensor, shrinkage: float) -> Tensor:
    variances, directions = torch.linalg.eigh(spread.T @ spread / max(1, len(spread) - 1))
    return directions / (variances.clamp(min=0) + shrinkage * variances.mean() + 1e-12).sqrt()


def draw_bank(labels: np.ndarray, most: int = BANK) -> np.ndarray:
    return np.sort(in_turns(labels)[:most])


def in_turns(labels: np.ndarray) -> np.ndarray:
    """The crops in a seeded order that takes a few of a product at a time, so that its spread can be seen."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    turn = (np.arange(len(order)) - np.searchsorted(labels[order], labels[order])) // NEAREST
    luck = np.random.default_rng(0).random(labels.max(initial=0) + 1)[labels[order]]
    return order[np.lexsort((luck, turn))]

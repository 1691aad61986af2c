"""Beyond the paper: --head attention+middle. A second pooling head, on the middle blocks' patches.

The top of a pretrained network knows what a thing is, and has let go of much of how it looks. The
middle still has colour, print and layout, and those survive in a crop that is too blurred to read.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, layer_norm, normalize

GRID = 7  # the patches are averaged down to GRID x GRID regions, which keeps the cache small
PROBES, FEATURES = 12, 32  # each probe looks somewhere, and takes so many features from there
WIDTH = PROBES * FEATURES
SHARE = 0.4  # of a score that comes from this head; chosen on products held out of training


class MiddleHead(nn.Module):
    """It starts as the mean of the regions, randomly projected."""

    def __init__(self, width: int) -> None:
        super().__init__()
        random = torch.randn(PROBES, FEATURES, width, generator=torch.Generator().manual_seed(0))
        self.probes, self.values = nn.Parameter(torch.zeros(width, PROBES)), nn.Parameter(random / width**0.5)

    def forward(self, regions: Tensor, top: Tensor) -> Tensor:
        """The top head's unit vectors, extended by this one's. The whole is of unit length again."""
        seen = (regions @ self.probes).mT.softmax(dim=-1) @ regions
        own = normalize(torch.einsum("bpd,pfd->bpf", seen, self.values).flatten(1).float())
        return torch.cat([top * (1 - SHARE) ** 0.5, own * SHARE**0.5], dim=1)


def to_regions(outputs: list[Tensor], side: int) -> Tensor:
    """[images, GRID², width]: the mean over some blocks' outputs, which end with the side x side patches."""
    patches = torch.stack([tokens[:, -(side**2) :].float() for tokens in outputs])
    patches = layer_norm(patches, patches.shape[-1:]).mean(dim=0)
    return adaptive_avg_pool2d(patches.mT.unflatten(2, (side, side)), GRID).flatten(2).mT


def each_head(vectors: Tensor) -> list[Tensor]:
    """Each head gets a loss of its own. Under one loss, the stronger leaves the other little to learn."""
    return [normalize(vectors[:, :-WIDTH]), normalize(vectors[:, -WIDTH:])]

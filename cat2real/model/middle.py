"""--head attention+middle: a second pooling head, on the middle blocks' patches.

The top of a pretrained network knows what a thing is, and has let go of much of how it looks. The
middle still has colour, print and layout, and those survive in a crop that is too blurred to read.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cat2real.model.backbones import GRID, to_regions

PROBES, FEATURES = 12, 32  # each probe looks somewhere, and takes so many features from there
WIDTH = PROBES * FEATURES
SHARE = 0.4  # of a score that comes from this head; chosen on products held out of training


class MiddleHead(nn.Module):
    """An encoder's pooling. It starts as the mean of the regions, randomly projected."""

    stored_as = "middle"

    def __init__(self, backbone: Any, frozen_blocks: int, weights: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        width, depth = backbone.model.config.hidden_size, len(backbone.blocks)
        # It reads halfway and two thirds up, if the frozen part reaches so far.
        self.taps = min(depth * 3 // 6, frozen_blocks), min(depth * 4 // 6, frozen_blocks)
        random = torch.randn(PROBES, FEATURES, width, generator=torch.Generator().manual_seed(0))
        self.probes, self.values = nn.Parameter(torch.zeros(width, PROBES)), nn.Parameter(random / width**0.5)
        if weights:
            self.load_state_dict(weights)

    def extra_repr(self) -> str:
        return f"taps={self.taps}"

    def lower(self, backbone: Any, pixels: Tensor, cut: int) -> Tensor:
        """The regions, and then the tokens at the cut."""
        first, second = self.taps
        halfway = backbone.through(backbone.patches(pixels), 0, first)
        further = backbone.through(halfway, first, second)
        tokens = backbone.through(further, second, cut).float()
        regions = to_regions([halfway, further], backbone)
        return torch.cat([regions, tokens.reshape(tokens.shape[0], -1, tokens.shape[-1])], dim=1)

    def upper(self, backbone: Any, hidden: Tensor, cut: int) -> Tensor:
        regions, tokens = hidden[:, : GRID**2], hidden[:, GRID**2 :]
        return self(regions, backbone.pool(backbone.through(tokens, cut)).flatten(1))

    def forward(self, regions: Tensor, top: Tensor) -> Tensor:
        """The top head's unit vectors, extended by this one's. The whole is of unit length again."""
        seen = (regions @ self.probes).mT.softmax(dim=-1) @ regions
        own = normalize(torch.einsum("bpd,pfd->bpf", seen, self.values).flatten(1).float())
        return torch.cat([top * (1 - SHARE) ** 0.5, own * SHARE**0.5], dim=1)

    def parts(self, vectors: Tensor) -> list[Tensor]:
        """Each head gets a loss of its own. Under one loss, the stronger leaves the other little to learn."""
        return [normalize(vectors[:, :-WIDTH]), normalize(vectors[:, -WIDTH:])]

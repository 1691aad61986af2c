"""--head attention+words, and --head words: NetVLAD heads, which describe a pack by the kinds of patch that it has.

The top of a pretrained network knows what a thing is. The middle still has print and layout, and the bottom
has colour. A head sorts those patches into a few kinds, or visual words, and keeps how each kind looks on this
pack. So a cap is compared with a cap and a logo with a logo, though the result is still one vector.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cat2real.model.backbones import GRID, to_regions


class Branch(NamedTuple):
    blocks: tuple[int, ...]  # whose outputs are averaged, counted as if there were 12
    words: int
    features: int  # for each word
    share: float  # of a score


BESIDE = Branch((6, 8), 16, 32, 0.35), Branch((2,), 8, 16, 0.15)  # the backbone's own head has the other half
ALONE = Branch((8,), 16, 32, 0.5), Branch((6,), 16, 32, 0.35), Branch((2,), 8, 16, 0.15)
NARROW = 128  # numbers that a patch is reduced to
PACE = 3  # these weights start from nothing, so they are stored divided by this, and learn that much faster
SHARPNESS = 10  # of a patch's choice among the words
SOFTER = 0.5**0.5  # in training, the vectors are shortened by this, which doubles the softmax's temperature


class NetVLAD(nn.Module):
    """From regions to a unit vector of `words` x `features` numbers."""

    def __init__(self, width: int, words: int, features: int) -> None:
        super().__init__()
        narrow = min(NARROW, width)
        random = torch.randn(words, features, narrow, generator=torch.Generator().manual_seed(0))
        self.values = nn.Parameter(random / narrow**0.5 / PACE)
        self.mean, self.narrowing = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width, narrow))
        self.words, self.interest = nn.Parameter(torch.zeros(words, narrow)), nn.Parameter(torch.zeros(narrow))

    def forward(self, regions: Tensor) -> Tensor:
        patches, words = normalize((regions - self.mean) @ self.narrowing, dim=-1), PACE * self.words
        counts = (20 * PACE * patches @ self.interest).sigmoid()[..., None]  # padding and shelf learn to count little
        belongs = (SHARPNESS * patches @ words.T).softmax(dim=-1) * counts
        looks = belongs.mT @ patches - belongs.sum(dim=1)[..., None] * words / 2
        features = torch.einsum("bwd,wfd->bwf", looks, PACE * self.values).float()
        # A common word must not drown the rest.
        features = features / (features.norm(dim=-1, keepdim=True) + 0.01).sqrt()
        return normalize(features.flatten(1))

    @torch.no_grad()
    def start_from(self, regions: Tensor) -> None:
        """The patches' main directions, half whitened; and k-means in those."""
        patches = regions.flatten(0, 1).cpu()
        patches = patches[torch.randperm(len(patches), generator=torch.Generator().manual_seed(0))]
        self.mean.copy_(mean := patches.mean(dim=0))
        variances, directions = (part[..., -len(self.interest) :] for part in torch.linalg.eigh(patches.T.cov()))
        narrowing = directions * (variances / variances.mean()).clamp(min=1e-3) ** -0.25
        patches = normalize((patches - mean) @ narrowing)
        words = patches[: len(self.words)]
        for _ in range(10):
            words = normalize((1e-3 * words).index_add(0, (patches @ words.T).argmax(dim=1), patches))
        self.narrowing.copy_(narrowing / PACE)
        self.words.copy_(words / PACE)


class NetVLADHead(nn.Module):
    """An encoder's pooling: NetVLAD layers beside the backbone's own head, or `alone`."""

    def __init__(
        self, backbone: Any, frozen_blocks: int, weights: dict[str, Tensor] | None = None, alone: bool = False
    ) -> None:
        super().__init__()
        width, depth = backbone.model.config.hidden_size, len(backbone.blocks)
        self.alone, self.branches = alone, ALONE if alone else BESIDE
        self.stored_as = "words_alone" if alone else "words"
        self.taps = [
            [min(max(1, depth * block // 12), frozen_blocks) for block in branch.blocks] for branch in self.branches
        ]
        # Checkpoints store these layers under the name `bags`, for bags of visual words.
        self.bags = nn.ModuleList(NetVLAD(width, branch.words, branch.features) for branch in self.branches)
        if weights:
            self.load_state_dict(weights)

    def extra_repr(self) -> str:
        return f"taps={self.taps}"

    @property
    def is_blank(self) -> bool:
        return not any(layer.words.any() for layer in self.modules() if isinstance(layer, NetVLAD))

    def start_from(self, hidden: Tensor) -> None:
        """From what `lower` gives for some packshots."""
        for layer, regions in self.with_regions(hidden.float()):
            layer.start_from(regions)

    def with_regions(self, hidden: Tensor) -> Iterator[tuple[Any, Tensor]]:
        return zip(self.bags, hidden.split(GRID**2, dim=1), strict=False)

    def lower(self, backbone: Any, pixels: Tensor, cut: int) -> Tensor:
        """Each layer's regions; and then the tokens at the cut. Alone, it runs no block that no layer reads."""
        stops = sorted({0, *(block for blocks in self.taps for block in blocks), *([] if self.alone else [cut])})
        outputs = {0: backbone.patches(pixels)}
        for start, stop in pairwise(stops):
            outputs[stop] = backbone.through(outputs[start], start, stop)
        kept = [to_regions([outputs[block] for block in blocks], backbone) for blocks in self.taps]
        if not self.alone:
            kept.append(outputs[cut].float().reshape(pixels.shape[0], -1, kept[0].shape[-1]))
        return torch.cat(kept, dim=1)

    def upper(self, backbone: Any, hidden: Tensor, cut: int) -> Tensor:
        shares = [branch.share for branch in self.branches]
        heads = [layer(regions) for layer, regions in self.with_regions(hidden)]
        if not self.alone:
            top = backbone.pool(backbone.through(hidden[:, len(heads) * GRID**2 :], cut)).flatten(1)
            heads, shares = [top, *heads], [1 - sum(shares), *shares]
        return torch.cat([vectors * share**0.5 for vectors, share in zip(heads, shares, strict=True)], dim=1)

    def parts(self, vectors: Tensor) -> list[Tensor]:
        """Each head gets a loss of its own. Under one loss, the strongest leaves the others little to learn."""
        lengths = [branch.words * branch.features for branch in self.branches]
        top, *own = vectors.split([vectors.shape[1] - sum(lengths), *lengths], dim=1)
        return ([] if self.alone else [normalize(top)]) + [SOFTER * normalize(part) for part in own]

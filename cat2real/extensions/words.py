"""--head attention+words: two more heads, which describe a pack by the kinds of patch that it has.

The top of a pretrained network knows what a thing is. The middle still has print and layout, and the bottom
has colour. A head sorts those patches into a few kinds, or visual words, and keeps how each kind looks on this
pack (VLAD). So a cap is compared with a cap and a logo with a logo, though the result is still one vector.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cat2real.extensions.middle import GRID, to_regions

SHARES = 0.5, 0.35, 0.15  # of a score: from the backbone's own head, the middle, and the bottom
NARROW = 128  # numbers that a patch is reduced to
PACE = 3  # these weights start from nothing, so they are stored divided by this, and learn that much faster
SHARPNESS = 10  # of a patch's choice among the words
SOFTER = 0.5**0.5  # in training, the vectors are shortened by this, which doubles the softmax's temperature


class Bag(nn.Module):
    """From regions to a unit vector of `words` x `features` numbers."""

    def __init__(self, width: int, words: int, features: int) -> None:
        super().__init__()
        narrow, self.length = min(NARROW, width), words * features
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
        features = (
            features / (features.norm(dim=-1, keepdim=True) + 0.01).sqrt()
        )  # a common word must not drown the rest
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


class WordsHead(nn.Module):
    """An encoder's pooling."""

    stored_as = "words"

    def __init__(self, backbone: Any, frozen_blocks: int, weights: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        width, depth = backbone.model.config.hidden_size, len(backbone.blocks)
        # Of 12 blocks, the bottom is the second, and the middle is the sixth and the eighth.
        self.taps = [min(max(1, depth * sixths // 6), frozen_blocks) for sixths in (1, 3, 4)]
        self.middle, self.bottom = Bag(width, words=16, features=32), Bag(width, words=8, features=16)
        if weights:
            self.load_state_dict(weights)

    def extra_repr(self) -> str:
        return f"taps={self.taps}"

    @property
    def is_blank(self) -> bool:
        return not self.middle.words.any()

    def start_from(self, hidden: Tensor) -> None:
        """From what `lower` gives for some packshots."""
        middle, bottom, _ = taken_apart(hidden.float())
        self.middle.start_from(middle)
        self.bottom.start_from(bottom)

    def lower(self, backbone: Any, pixels: Tensor, cut: int) -> Tensor:
        """The middle's regions, the bottom's, and then the tokens at the cut."""
        outputs = [backbone.patches(pixels)]
        for start, stop in zip([0, *self.taps], [*self.taps, cut], strict=True):
            outputs.append(backbone.through(outputs[-1], start, stop))
        (_, bottom, halfway, further, tokens), side = outputs, backbone.size // backbone.model.config.patch_size
        regions = [to_regions([halfway, further], side), to_regions([bottom], side)]
        return torch.cat([*regions, tokens.float().reshape(tokens.shape[0], -1, tokens.shape[-1])], dim=1)

    def upper(self, backbone: Any, hidden: Tensor, cut: int) -> Tensor:
        middle, bottom, tokens = taken_apart(hidden)
        top = backbone.pool(backbone.through(tokens, cut)).flatten(1)
        heads = top, self.middle(middle), self.bottom(bottom)
        return torch.cat([vectors * share**0.5 for vectors, share in zip(heads, SHARES, strict=True)], dim=1)

    def parts(self, vectors: Tensor) -> list[Tensor]:
        """Each head gets a loss of its own. Under one loss, the strongest leaves the others little to learn."""
        lengths = [self.middle.length, self.bottom.length]
        top, middle, bottom = map(normalize, vectors.split([vectors.shape[1] - sum(lengths), *lengths], dim=1))
        return [top, SOFTER * middle, SOFTER * bottom]


def taken_apart(hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    regions = GRID**2
    return hidden[:, :regions], hidden[:, regions : 2 * regions], hidden[:, 2 * regions :]

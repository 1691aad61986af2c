"""What the further heads read: a block's patches, averaged down to a few regions, which keeps the cache small."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

GRID = 7  # regions along each side


def to_regions(outputs: list[Tensor], backbone: Any) -> Tensor:
    """[images, GRID², width]: the mean over some blocks' outputs, which end with the patches."""
    if focus := backbone.focus:  # its patches form no grid, but follow each other in reading order
        shares = even_shares(focus["count"] - len(focus["sinks"]), GRID**2)
    else:
        shares = torch.kron(*[even_shares(backbone.side, GRID)] * 2)
    patches = torch.stack([tokens[:, -shares.shape[1] :].float() for tokens in outputs])
    return shares.to(patches.device) @ layer_norm(patches, patches.shape[-1:]).mean(dim=0)


def even_shares(items: int, parts: int) -> Tensor:
    """[parts, items]: adaptive average pooling as a matrix. Apple's MPS pools only sizes that divide evenly."""
    bounds, places = torch.arange(parts + 1)[:, None] * items, torch.arange(items) * parts
    inside = ((places + parts > bounds[:-1]) & (places < bounds[1:])).float()
    return inside / inside.sum(dim=1, keepdim=True)

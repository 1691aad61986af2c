"""--patches N, or token pruning: the network sees only the N patches that show most of the product.

A pack fills about half of its square, and the rest is white. Leaving that out halves the work, and costs less
accuracy than a smaller input does, since the print keeps its size.

SigLIP keeps its notes on the whole image in a few patches at fixed places, called attention sinks, and breaks down
without them. So those always stay, whatever they show.
"""

from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

MARKED, GROWN = 4, 3  # sinks of the two kinds that `find_sinks` looks for
WHITE = 245  # a pixel is blank if all of its colours reach this
CENTRAL = 0.5  # what a corner loses against the middle, where a filled patch has 1 and a blank one 0


class Pruning(TypedDict):
    """A checkpoint stores it with its preprocessing."""

    count: int  # of patches, with the sinks
    sinks: list[int]  # their places, counted row by row


def chosen_places(pixels: Tensor, patch: int, pruning: Pruning) -> Tensor:
    """uint8 [images, size, size, 3] -> [images, count]: the sinks, and then the other patches in reading order."""
    red, green, blue = (pixels < WHITE).unbind(dim=3)
    filled = avg_pool2d((red | green | blue).float()[:, None], patch)[:, 0]
    across = torch.linspace(-1, 1, filled.shape[1]).square()
    loss = CENTRAL * (across[:, None] + across).flatten() / 2
    loss += 1e-6 * torch.arange(len(loss))  # so that no two patches tie
    loss[pruning["sinks"]] = 9
    merit = (2 * filled.flatten(1)).clamp(max=1) - loss.to(pixels.device)  # half filled counts as filled
    places = merit.topk(pruning["count"] - len(pruning["sinks"])).indices.sort().values
    return torch.cat([torch.tensor(pruning["sinks"]).to(places.device).expand(places.shape[0], -1), places], dim=1)


def chosen_tokens(backbone: Any, pixels: Tensor, pruning: Pruning) -> Tensor:
    """What SigLIP's first layer makes of the chosen patches. The others are never multiplied out."""
    layer, patch = backbone.model.embeddings, backbone.model.config.patch_size
    places, side = chosen_places(pixels, patch, pruning), backbone.side
    grid = pixels[:, : side * patch, : side * patch].reshape(-1, side, patch, side, patch, 3)
    squares = grid.permute(0, 1, 3, 5, 2, 4).reshape(-1, side * side, 3, patch, patch)
    images = torch.arange(places.shape[0], device=places.device)[:, None]
    colours = ((squares[images, places].float() - backbone.mean) / backbone.std).flatten(2)
    weights, bias = layer.patch_embedding.weight.flatten(1), layer.patch_embedding.bias
    return torch.nn.functional.linear(colours, weights, bias) + layer.position_embedding(places)


@torch.no_grad()
def find_sinks(backbone: Any, pixels: Tensor) -> list[int]:
    """The places with the longest position embeddings, and with the longest tokens at the top for these pictures."""
    tokens = backbone.through(backbone.patches(pixels.to(backbone.mean.device)), 0)
    by_output = tokens.norm(dim=-1).cpu().median(dim=0).values.topk(GROWN).indices
    by_position = backbone.model.embeddings.position_embedding.weight.norm(dim=-1).topk(MARKED).indices
    return sorted({*by_output.tolist(), *by_position.tolist()})

"""--patches N, or token pruning: the network sees only the N patches that show most of the product.

A pack fills about half of its square, and the rest is white. So it is scaled down until it fits into N patches, and the
white ones are left out. It stays in the middle of the usual square, since SigLIP breaks down on a smaller one.

SigLIP keeps its notes on the whole image in a few patches at fixed places, called attention sinks, and breaks down
without them. So those always stay, whatever they show.
"""

from typing import Any, NotRequired, TypedDict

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
    scales: NotRequired[bool]  # without it, a large pack keeps its size and loses its rim


def scaled_to_fit(pixels: Tensor, patch: int, count: int) -> Tensor:
    """[images, size, size, 3]: what is not white, in the middle, and at most as large as about `count` patches."""
    size, shown = pixels.shape[1], (pixels.amin(dim=3) < 255).float()
    (top, height), (left, width) = extent(shown.amax(dim=2)), extent(shown.amax(dim=1))
    zoom = (count * patch**2 / (height * width)).sqrt().clamp(max=1)
    down, across = resampling(top, height, zoom, size, patch), resampling(left, width, zoom, size, patch)
    ink = 255 - pixels.permute(0, 3, 1, 2).float()  # so that white is 0
    return (255 - down[:, None] @ ink @ across[:, None].mT).clamp(0, 255).permute(0, 2, 3, 1)


def extent(shown: Tensor) -> tuple[Tensor, Tensor]:
    """[images, size] of 0 and 1 -> where each image's first 1 is, and how far it is to past the last."""
    first, after_last = shown.argmax(dim=1), shown.shape[1] - shown.flip(1).argmax(dim=1)
    return first[:, None, None], (after_last - first)[:, None, None]


def resampling(start: Tensor, length: Tensor, zoom: Tensor, size: int, patch: int) -> Tensor:
    """[images, new, old]: bicubic weights that take a stretch of one side to whole patches in its middle."""
    patches = (length * zoom / patch).round().clamp(1, size // patch)
    old, step = torch.arange(size, device=start.device) + 0.5, length / (patches * patch)
    source = (old[:, None] - ((size // patch - patches) / 2).floor() * patch) * step + start
    away = (source - old).abs() / step.clamp(min=1)
    weights = torch.where(away < 1, (1.5 * away - 2.5) * away**2 + 1, -0.5 * (away - 1) * (away - 2) ** 2)
    inside = (away < 2) & (old > start) & (old < start + length) & (source > start) & (source < start + length)
    weights = torch.where(inside, weights, 0)
    return weights / weights.sum(dim=2, keepdim=True).clamp(min=1e-6)


def chosen_places(pixels: Tensor, patch: int, pruning: Pruning) -> Tensor:
    """[images, size, size, 3] -> [images, count]: the sinks, and then the other patches in reading order."""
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
    if pruning.get("scales"):
        pixels = scaled_to_fit(pixels, patch, pruning["count"] - len(pruning["sinks"]))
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

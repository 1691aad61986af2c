"""--patches N, or token pruning: the network sees only the N patches that show most of the product.

A pack fills about half of its square, and the rest is white. So it is scaled down until it fits into N patches, and the
white ones are left out. It stays in the middle of the usual square, since SigLIP breaks down on a smaller one.

The network is used to attending to that background, and breaks down without a few of its patches, the attention sinks.
But the background is nearly the same in every image. So its keys and values are worked out once, and kept.
"""

from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad, scaled_dot_product_attention

WHITE = 245  # a pixel is blank if all of its colours reach this
BACKGROUND = 32  # keys that a head keeps: those that it attends to most
FULLEST = 2 / 3  # of its square. A fuller pack is scaled no further, and loses its rim, so that its print stays legible
CENTRAL = 0.5  # what a corner loses against the middle, where a filled patch has 1 and a blank one 0


class Pruning(TypedDict):
    """A checkpoint stores it with its preprocessing."""

    count: int  # of patches, with the sinks
    sinks: list[int]  # places that always run, counted row by row. With a kept background there are none
    scales: NotRequired[bool]  # without it, a large pack keeps its size and loses its rim
    evenly: NotRequired[bool]  # without it, all of the pack is stretched to whole patches


def scaled_to_fit(pixels: Tensor, patch: int, pruning: Pruning) -> Tensor:
    """[images, size, size, 3]: what is not white, in the middle, and about as large as the patches allow."""
    size, ink = pixels.shape[1], (255 - pixels).permute(0, 3, 1, 2).contiguous()  # so that white is 0
    shown = ink.amax(dim=1)
    (top, height), (left, width) = extent(shown.amax(dim=2)), extent(shown.amax(dim=1))
    most, unit = (FULLEST * size**2, 2) if pruning.get("evenly") else (size**2, patch)
    room, area = (pruning["count"] - len(pruning["sinks"])) * patch**2, (height * width).float().clamp(max=most)
    zoom = (room / area).sqrt().clamp(max=1)
    down, across = (
        resampling(start, length, unit * (length * zoom / unit).round().clamp(1, size // unit), size, patch)
        for start, length in ((top, height), (left, width))
    )
    narrower = (across @ ink.float().flatten(1, 2).mT).unflatten(2, (3, size))  # [images, columns, 3, rows]
    scaled = (down @ narrower.flatten(1, 2).mT).unflatten(2, (size, 3))
    return scaled.neg_().add_(255).clamp_(0, 255)


def extent(ink: Tensor) -> tuple[Tensor, Tensor]:
    """[images, size] -> where each image's ink starts, and how far it goes."""
    shown = (ink > 0).float()
    first, after_last = shown.argmax(dim=1), shown.shape[1] - shown.flip(1).argmax(dim=1)
    return first[:, None, None], (after_last - first)[:, None, None]


def resampling(start: Tensor, length: Tensor, new_length: Tensor, size: int, patch: int) -> Tensor:
    """[images, new, old]: bicubic weights that take a stretch of one side to the patches in its middle."""
    patches = (new_length / patch).round().clamp(1, size // patch)
    middle = (((size // patch - patches) / 2).floor() + patches / 2) * patch
    new, step = torch.arange(size, device=start.device)[:, None] + 0.5, length / new_length
    source = (new - middle) * step + start + length / 2
    old = source.floor() + torch.arange(-size // patch, size // patch + 1, device=start.device) + 0.5  # those near it
    away = (source - old).abs() / step.clamp(min=1)
    weights = torch.where(away < 1, (1.5 * away - 2.5) * away**2 + 1, -0.5 * (away - 1) * (away - 2) ** 2)
    inside = (away < 2) & (old > start) & (old < start + length) & (source > start) & (source < start + length)
    weights = torch.where(inside, weights, 0)
    weights = weights / weights.sum(dim=2, keepdim=True).clamp(min=1e-6)
    return weights.new_zeros(start.shape[0], size, size).scatter_add_(2, old.long().clamp(0, size - 1), weights)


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
    return torch.cat([torch.tensor(pruning["sinks"]).to(places).expand(places.shape[0], -1), places], dim=1)


def chosen_tokens(backbone: Any, pixels: Tensor, pruning: Pruning) -> Tensor:
    """What SigLIP's first layer makes of the chosen patches. The others are never multiplied out."""
    layer, patch = backbone.model.embeddings, backbone.model.config.patch_size
    if pruning.get("scales"):
        pixels = scaled_to_fit(pixels, patch, pruning)
    places, side = chosen_places(pixels, patch, pruning), backbone.side
    grid = pixels[:, : side * patch, : side * patch].reshape(-1, side, patch, side, patch, 3)
    squares = grid.permute(0, 1, 3, 5, 2, 4).reshape(-1, side * side, 3, patch, patch)
    images = torch.arange(places.shape[0], device=places.device)[:, None]
    colours = ((squares[images, places].float() - backbone.mean) / backbone.std).flatten(2)
    weights, bias = layer.patch_embedding.weight.flatten(1), layer.patch_embedding.bias
    return torch.nn.functional.linear(colours, weights, bias) + layer.position_embedding(places)


@torch.no_grad()
def background_of(backbone: Any, pictures: Tensor, pruning: Pruning) -> Tensor:
    """[blocks, 2, heads, places, width]: mean keys and values, at places that none of the pictures needs.

    The square's edge always counts as such a place, since the sinks are there. The backbone must not be pruned yet.
    """
    patch, background = backbone.model.config.patch_size, []
    pixels = scaled_to_fit(pictures.to(backbone.mean.device), patch, pruning)
    tokens = backbone.patches(pixels)
    uses = chosen_places(pixels, patch, pruning).flatten().bincount(minlength=tokens.shape[1])
    is_needed = pad(uses.view(backbone.side, -1)[1:-1, 1:-1], (1, 1, 1, 1)).flatten() > 0
    for block in backbone.blocks:
        queries, keys, values = projections(block, tokens)
        attention = (queries[:, :, is_needed] @ keys.mT / keys.shape[-1] ** 0.5).softmax(dim=-1).mean(dim=(0, 2))
        places = attention.masked_fill(is_needed, -1).topk(min(BACKGROUND, int((~is_needed).sum()))).indices
        background.append(torch.stack([keys, values]).mean(dim=1).take_along_dim(places[None, :, :, None], dim=2))
        tokens = block(tokens, attention_mask=None)
    return torch.stack(background)


def projections(block: Any, tokens: Tensor) -> list[Tensor]:
    """The queries, the keys and the values, each as [images, heads, tokens, width]."""
    attention, normed = block.self_attn, block.layer_norm1(tokens)
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    return [layer(normed).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for layer in layers]


def through_with_background(block: Any, tokens: Tensor, background: Tensor) -> Tensor:
    """One of SigLIP's blocks, in which the tokens attend to that block's part of `background_of` too."""
    queries, *own = projections(block, tokens)
    keys, values = (
        torch.cat([part, kept.to(part).expand(tokens.shape[0], -1, -1, -1)], dim=2)
        for part, kept in zip(own, background, strict=True)
    )
    attended = scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
    tokens = tokens + block.self_attn.out_proj(attended)
    return tokens + block.mlp(block.layer_norm2(tokens))

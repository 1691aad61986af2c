"""An encoder cut in two: a lower half whose output can be cached, and an upper half that may train."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cat2real.model.encoder import Encoder, fingerprint
from cat2real.sources import PIXELS_TO_VECTORS, package_fingerprint


class Halves(NamedTuple):
    lower: Callable[[Tensor], Tensor]
    upper: Callable[[Tensor], Tensor]
    name: Callable[[], str] | None  # tells this lower half from every other; None if it is not worth caching
    chunk: int  # images at a time


def cut_below(encoder: Encoder, cut: int) -> Halves:
    """The blocks from `cut` up, and the head, are the upper half."""
    upper = set(nn.ModuleList(encoder.blocks[cut:] + encoder.head).parameters())
    name = partial(name_of, encoder, [p for p in encoder.parameters() if p not in upper], cut)
    chunk = max(32, chunk_for(encoder)) if cut == len(encoder.blocks) else chunk_for(encoder)
    return Halves(partial(encoder.lower, cut=cut), partial(encoder.upper, cut=cut), name, chunk)


def all_frozen(encoder: Encoder) -> Halves:
    name = partial(name_of, encoder, list(encoder.parameters()), "whole")
    return Halves(encoder.unfinished, nn.Identity(), name, chunk_for(encoder))


def where_it_trains(encoder: Encoder) -> Halves:
    """Cut below the lowest weights that take a gradient."""
    above_patches = set(nn.ModuleList(encoder.blocks + encoder.head).parameters())
    if any(p not in above_patches for p in encoder.trainable().values()):
        return Halves(Tensor.float, encoder.unfinished, None, chunk_for(encoder))
    return cut_below(encoder, frozen_blocks(encoder))


def frozen_blocks(encoder: Encoder) -> int:
    trains = [any(p.requires_grad for p in block.parameters()) for block in encoder.blocks]
    return [*trains, True].index(True)


def chunk_for(encoder: Encoder) -> int:
    """On a processor, what suits its cache."""
    return max(8, 32 * 112**2 // encoder.size**2) if encoder.device.type == "cpu" else 128


def name_of(encoder: Encoder, weights: list[nn.Parameter], cut: int | str) -> str:
    """All that decides the output: weights, configuration, precision, and the code that runs them."""
    backbone = encoder.backbone
    model = [backbone.architecture(), backbone.preprocessing, repr(encoder.pooling), cut]
    running = [encoder.device.type, backbone.arithmetic, package_fingerprint(PIXELS_TO_VECTORS), torch.__version__]
    return fingerprint(weights, [model, running])

"""The one way from pixels to a vector: a backbone, a pooling, and what finishes the vector."""

import hashlib
import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cat2real.model.backbones import Backbone
from cat2real.model.devices import mixed_precision
from cat2real.sources import PIXELS_TO_VECTORS, package_fingerprint


class OwnHead(nn.Module):
    """The paper's pooling, which is the backbone's own. netvlad.py and middle.py are others."""

    stored_as = ""

    def lower(self, backbone: Backbone, pixels: Tensor, cut: int) -> Tensor:
        return backbone.through(backbone.patches(pixels), 0, cut).float()

    def upper(self, backbone: Backbone, hidden: Tensor, cut: int) -> Tensor:
        return backbone.pool(backbone.through(hidden, cut))

    def parts(self, vectors: Tensor) -> list[Tensor]:
        """The stretches of a vector that each get a loss of their own."""
        return [vectors]


class AsItIs(nn.Module):
    """The paper's finish, which is none. model/correction.py is another."""

    stored_as = ""

    def forward(self, vectors: Tensor, catalog: bool) -> Tensor:
        return vectors


class Encoder(nn.Module):
    """vector = finish(upper(lower(pixels))). `lower` ends below block `cut`; any cut gives the same vector."""

    def __init__(self, backbone: Backbone, pooling: Any = None, finish: Any = None) -> None:
        super().__init__()
        self.backbone, self.pooling, self.finish = backbone, pooling or OwnHead(), finish or AsItIs()
        self.size, self.trim = backbone.size, backbone.trim
        self.blocks, self.head = backbone.blocks, [*backbone.head, self.pooling]  # as common.py asks for them
        self.to(self.device).eval()

    @property
    def device(self) -> torch.device:
        return self.backbone.mean.device

    def forward(self, pixels: Tensor, catalog: bool = False) -> Tensor:
        """uint8 [images, size, size, 3] -> float32 vectors of crops, or of catalog images."""
        return self.finish(self.unfinished(pixels), catalog)

    def unfinished(self, pixels: Tensor) -> Tensor:
        return self.upper(self.lower(pixels, len(self.blocks)), len(self.blocks))

    def lower(self, pixels: Tensor, cut: int) -> Tensor:
        with mixed_precision(self.device, self.backbone.arithmetic):
            hidden = self.pooling.lower(self.backbone, pixels.to(self.device), cut)
        return hidden if self.backbone.arithmetic == "fp32" else hidden.bfloat16()  # half the room in the cache

    def upper(self, hidden: Tensor, cut: int) -> Tensor:
        with mixed_precision(self.device, self.backbone.arithmetic):
            return self.pooling.upper(self.backbone, hidden.float(), cut)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def fingerprint(self) -> str:
        """Of the weights and preprocessing. Indexes and similarity files store it, so it must not change."""
        details = [self.backbone.kind, self.backbone.preprocessing, *filter(None, [self.pooling.stored_as])]
        return fingerprint([*self.parameters(), *self.finish.buffers()], details)


def fingerprint(tensors: Iterable[Tensor], details: object) -> str:
    """The tensors' names and order are left out: transformers renames parameters."""
    parts = sorted(hashlib.sha256(t.detach().cpu().contiguous().numpy().data).hexdigest() for t in tensors)
    return hashlib.sha256(json.dumps([parts, details], sort_keys=True).encode()).hexdigest()[:32]


# ---- An encoder cut in two: a lower half whose output can be cached, and an upper half that may train ----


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
    return fingerprint([*weights, *backbone.buffers()], [model, running])

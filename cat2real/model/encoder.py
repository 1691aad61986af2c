"""The one way from pixels to a vector: a backbone, a pooling, and what finishes the vector."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from cat2real.model.backbones import Backbone
from cat2real.model.devices import mixed_precision


class OwnHead(nn.Module):
    """The paper's pooling, which is the backbone's own. extensions/middle.py is another."""

    stored_as = ""

    def lower(self, backbone: Backbone, pixels: Tensor, cut: int) -> Tensor:
        return backbone.through(backbone.patches(pixels), 0, cut).float()

    def upper(self, backbone: Backbone, hidden: Tensor, cut: int) -> Tensor:
        return backbone.pool(backbone.through(hidden, cut))

    def parts(self, vectors: Tensor) -> list[Tensor]:
        """The stretches of a vector that each get a loss of their own."""
        return [vectors]


class AsItIs(nn.Module):
    """The paper's finish, which is none. extensions/correction.py is another."""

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

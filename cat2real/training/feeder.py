"""From common.py's inputs to vectors, by way of the loader threads and the cache."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from cat2real.data.pictures import Picture
from cat2real.extensions.scenes import store_scene
from cat2real.model.embedding import Embedder, Request
from cat2real.streams import batches
from cat2real.training import processes


class Feeder:
    """`method` is common.py. A picture that goes bad during the run lands in `failed`."""

    def __init__(self, embedder: Embedder, method: ModuleType, fixed_copies: bool, scenes: bool) -> None:
        self.embedder, self.method, self.fixed_copies = embedder, method, fixed_copies
        self.for_stand_ins = store_scene if scenes else None
        self.upper, self.chunk = embedder.halves.upper, embedder.halves.chunk
        self.failed: dict[Picture, str] = {}

    def encode(self, inputs: Sequence[Any]) -> Tensor:
        """Vectors, with a graph through the half that trains."""
        return torch.cat([self.upper(hidden) for _, hidden in self.lower(inputs)])

    def lower(self, inputs: Sequence[Any]) -> Iterator[tuple[list[Any], Tensor]]:
        """Chunks of the inputs, each with the frozen half's output."""
        outputs = self.embedder.lower(map(self.request, inputs))
        for chunk, (hidden, errors) in zip(batches(inputs, self.chunk), outputs, strict=True):
            self.failed |= {item.picture: error for item, error in zip(chunk, errors, strict=True) if error}
            yield chunk, hidden

    def request(self, item: Any) -> Request:
        if not item.seed:
            return self.embedder.request(item.picture)
        return Request(partial(self.augmented, item), self.fixed_copies, item if self.fixed_copies else None)

    def augmented(self, item: Any) -> Image.Image:
        how = self.for_stand_ins if item.stand_in else None
        return self.method.augmented(self.embedder.load(item.picture), item, how)

    def embed(self, pictures: Sequence[Any], label: str | None = "embedding") -> Tensor:
        """Unaugmented, with no gradient. Each process embeds a share, and all get the whole."""
        mine = processes.my_share(pictures)
        vectors, errors = self.embedder.embed(mine, label)
        parts = processes.gather((vectors, {mine[i]: error for i, error in errors.items()}))
        for _, failed in parts:
            self.failed |= failed
        return vectors if len(parts) == 1 else torch.cat([part for part, _ in parts])

    @torch.no_grad()
    def embed_stand_ins(self, packshots: Sequence[Picture], seeds: Sequence[int]) -> Tensor:
        inputs = [self.method.Input(picture, int(seed), True) for picture, seed in zip(packshots, seeds, strict=True)]
        return self.encode(inputs).cpu()

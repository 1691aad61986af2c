"""From common.py's inputs to vectors, by way of the loader threads and the cache."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from cat2real.data.images.scenes import store_scene
from cat2real.data.pictures import Picture
from cat2real.model import processes
from cat2real.model.embedding import Embedder, Request, joined
from cat2real.streams import batches

Augment = Callable[..., Image.Image]


class Scene(NamedTuple):
    """A packshot that stands in for a crop, with the fields of common.py's Input."""

    picture: Picture
    seed: int
    stand_in: bool = True


class Loader:
    """`augmented` is the function of that name in common.py. A picture that goes bad in the run lands in `failed`."""

    def __init__(self, embedder: Embedder, augmented: Augment, fixed_copies: bool, scenes: bool) -> None:
        self.embedder, self.encoder = embedder, embedder.encoder
        self.augmented, self.fixed_copies = augmented, fixed_copies
        self.for_stand_ins = store_scene if scenes else None
        self.upper, self.chunk = embedder.halves.upper, embedder.halves.chunk
        self.failed: dict[Picture, str] = {}
        self.threads = ThreadPoolExecutor(max(1, embedder.workers))
        self.ahead: deque[dict[Any, Future[Image.Image]]] = deque(maxlen=2)  # this update's pictures, and the next's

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
        request = self.embedder.request(item.picture)
        if item.seed:
            load = partial(self.load_augmented, item, self.for_stand_ins if item.stand_in else None)
            request = Request(load, self.fixed_copies, item if self.fixed_copies else None)
        started = next((loading[item] for loading in self.ahead if item in loading), None)
        return request._replace(load=started.result) if started else request

    def load_ahead(self, inputs: Iterable[Any]) -> None:
        """Start on those whose output is not known to be in the cache."""
        requests = {item: self.request(item) for item in inputs}
        missing = {item: request for item, request in requests.items() if request.name not in self.embedder.keys}
        self.ahead.append({item: self.threads.submit(request.load) for item, request in missing.items()})

    def load_augmented(self, item: Any, how: Augment | None) -> Image.Image:
        return self.augmented(self.embedder.load(item.picture, again=True), item, how)

    def embed(self, pictures: Sequence[Any], label: str | None = "embedding") -> Tensor:
        """Unaugmented, with no gradient. Each process embeds a share, and all get the whole."""
        vectors, errors = joined(processes.gather(self.embedder.embed(processes.my_share(pictures), label)))
        self.failed |= {pictures[i]: error for i, error in errors.items()}
        return vectors

    @torch.no_grad()
    def embed_scenes(self, packshots: Sequence[Picture], seeds: Iterable[int]) -> Tensor:
        """Whatever the recipe does to its own catalog queries. As in `embed`, one that cannot be read gives zeros."""
        inputs = [Scene(picture, int(seed)) for picture, seed in zip(packshots, seeds, strict=True)]
        requests = (Request(partial(self.load_augmented, item, store_scene), name=("scene", item)) for item in inputs)
        chunks = [(self.upper(hidden).cpu(), errors) for hidden, errors in self.embedder.lower(requests)]
        vectors, errors = torch.cat([part for part, _ in chunks]), [error for _, own in chunks for error in own]
        self.failed |= {picture: error for picture, error in zip(packshots, errors, strict=True) if error}
        vectors[list(map(bool, errors))] = 0
        return vectors

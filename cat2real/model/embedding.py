"""Running an encoder over many images: on loader threads, a chunk at a time, by way of the cache.

A cache entry is named by the lower half and by the very pixels that went in, so it cannot be stale.
"""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cat2real.data.images import Source, load_image, load_squares, square_of
from cat2real.data.images.margins import BLANK
from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.feedback import progress
from cat2real.model.cache import Cache
from cat2real.model.devices import on_device
from cat2real.model.encoder import Encoder, Halves, all_frozen
from cat2real.streams import batches, in_threads, loader_threads

MANY = 128  # files, for which it pays to use other processes


class Request(NamedTuple):
    load: Callable[[], Image.Image]
    recurs: bool = True  # whether the same pixels may be asked for again
    name: Hashable = None  # if given, it always stands for the same pixels, which then need not be loaded twice


class Fetched(NamedTuple):
    name: Hashable  # its request's
    pixels: np.ndarray | None = None
    hidden: np.ndarray | None = None  # instead of the pixels, if the cache has it
    key: str = ""  # under which to cache the output
    error: str = ""


class Embedded(NamedTuple):
    vectors: Tensor  # on the CPU; zeros for an image that cannot be read
    errors: dict[int, str]  # by place


def joined(parts: Sequence[Embedded]) -> Embedded:
    if len(parts) == 1:  # it can be gigabytes
        return parts[0]
    errors, start = dict[int, str](), 0
    for part in parts:
        errors |= {start + i: error for i, error in part.errors.items()}
        start += len(part.vectors)
    return Embedded(torch.cat([torch.empty(0), *(part.vectors for part in parts)]), errors)


class Embedder:
    """It can be shared between threads."""

    def __init__(
        self, encoder: Encoder, halves: Halves | None = None, cache_gb: float = 0, workers: int | None = None
    ) -> None:
        self.encoder, self.halves = encoder, halves or all_frozen(encoder)
        self.workers = loader_threads(workers)
        self.cache = Cache(self.halves.name(), cache_gb) if cache_gb and self.halves.name else None
        self.keys: dict[Hashable, str] = {}  # from a request's name to its entry in the cache
        self.loads_in_processes = encoder.device.type == "cuda" and self.workers > 1 and not self.cache
        self.reserved = 0
        self.marks_blanks = False  # if so, a blank image keeps its vector and has the error BLANK

    def embed(self, sources: Sequence[Source], label: str | None = None, catalog: bool = False) -> Embedded:
        """The finished vectors of unaugmented images."""
        order = list(range(len(sources)))  # photo by photo, so that each is decoded once
        order.sort(key=lambda i: source.path if isinstance(source := sources[i], Picture) and source.box else "")
        vectors, errors = torch.empty(0), dict[int, str]()
        in_order = (sources[i] for i in progress(order, label, "image"))
        if self.loads_in_processes and len(sources) >= MANY and all(isinstance(s, Picture | str) for s in sources):
            chunks = self.lower_fetched(self.fetched_in_processes(in_order))
        else:
            chunks = self.lower(map(self.request, in_order))
        for rows, (hidden, problems) in zip(batches(order, self.halves.chunk), chunks, strict=True):
            with torch.no_grad():
                part = self.encoder.finish(self.halves.upper(hidden), catalog).cpu()
            if not len(vectors):
                vectors = torch.empty(len(sources), part.shape[1])
            vectors[rows] = part
            errors |= {row: problem for row, problem in zip(rows, problems, strict=True) if problem}
        if not vectors.sum().isfinite():
            raise UserError("the embeddings are not finite: the weights are broken, or training has diverged")
        vectors[[row for row, error in errors.items() if error != BLANK]] = 0
        return Embedded(vectors, errors)

    @contextmanager
    def keeping_room(self, images: int) -> Iterator[None]:
        """Within it, the cache stops filling while so many images still fit. For one thread only."""
        self.reserved = images
        try:
            yield
        finally:
            self.reserved = 0

    def request(self, source: Source) -> Request:
        inspected = source if isinstance(source, Picture) and source.digest else None
        return Request(partial(self.load, source), name=inspected)

    def load(self, source: Source, again: bool = False) -> Image.Image:
        """Boxes are kept once cut out, or shuffling would decode a shelf photo for each of them.

        So is a large file once scaled, if it will be loaded `again` for other augmentations.
        """
        size, trim = self.encoder.size, self.encoder.trim
        if not (self.cache and isinstance(source, Picture) and source.digest) or source.problem:
            return load_image(source, size, trim)
        if not (source.box or (again and file_size(source.path) > size**2)):
            return load_image(source, size, trim)
        key = "_".join(map(str, (source.digest, *(source.box or ()), source.turn)))
        if (crop := self.cache.get(key)) is None:
            crop = np.asarray(load_image(source, size, trim))
            self.cache.put(key, crop)
        return Image.fromarray(crop)

    def lower(self, requests: Iterable[Request]) -> Iterator[tuple[Tensor, list[str]]]:
        """For each chunk, the lower half's output, and each image's error or ""."""
        ahead = max(16, 2 * self.halves.chunk // max(1, self.workers))
        return self.lower_fetched(in_threads(self.fetch, requests, self.workers, ahead))

    def fetched_in_processes(self, files: Iterable[Source]) -> Iterator[Fetched]:
        """Threads share Python's lock, and cannot keep a GPU busy."""
        from joblib.externals.loky import get_reusable_executor  # unlike multiprocessing, it reruns no user's script

        pool, size, trim = get_reusable_executor(self.workers), self.encoder.size, self.encoder.trim

        def load(part: list[Source]) -> list[tuple[np.ndarray, str]]:
            return pool.submit(load_squares, part, size, trim, self.marks_blanks).result()

        for part in in_threads(load, batches(files, MANY // 8), 2 * self.workers, ahead=2):
            yield from (Fetched(None, pixels, error=error) for pixels, error in part)

    def lower_fetched(self, fetched: Iterable[Fetched]) -> Iterator[tuple[Tensor, list[str]]]:
        for chunk in batches(fetched, self.halves.chunk):
            new = [i for i, item in enumerate(chunk) if item.hidden is None]
            known = [i for i, item in enumerate(chunk) if item.hidden is not None]
            parts = [self.compute([chunk[i] for i in new])] if new else []
            if known:
                parts.append(from_cache(on_device(np.array([chunk[i].hidden for i in known]), self.encoder.device)))
            hidden = parts[0] if len(parts) == 1 else torch.cat(parts)[np.argsort(new + known)]
            yield hidden, [item.error for item in chunk]

    @torch.no_grad()
    def compute(self, items: list[Fetched]) -> Tensor:
        hidden = self.halves.lower(on_device(np.array([item.pixels for item in items]), self.encoder.device))
        if self.cache and not self.cache.is_full and any(item.key for item in items):
            for item, row in zip(items, for_cache(hidden), strict=True):
                if item.key and self.cache.put(item.key, row, self.reserved * row.nbytes) and item.name:
                    self.keys[item.name] = item.key
        return hidden

    def fetch(self, request: Request) -> Fetched:
        """On a loader thread: the cached output if there is one, and else the pixels."""
        cache, name = self.cache, request.name
        if cache and name in self.keys and (hidden := cache.get(self.keys[name])) is not None:
            return Fetched(name, hidden=hidden)
        pixels, error = square_of(request.load, self.encoder.size, self.marks_blanks)
        if error or not (cache and request.recurs):
            return Fetched(name, pixels, error=error)
        key = hashlib.sha256(pixels.tobytes()).hexdigest()[:32]
        if (hidden := cache.get(key)) is None:
            return Fetched(name, pixels, key=key)
        if name:
            self.keys[name] = key
        return Fetched(name, hidden=hidden)


def for_cache(hidden: Tensor) -> np.ndarray:
    """A whole chunk leaves the device in one copy. numpy has no bf16, so those bits go as integers."""
    return (hidden.view(torch.int16) if hidden.dtype == torch.bfloat16 else hidden).cpu().numpy()


def from_cache(stored: Tensor) -> Tensor:
    return stored.view(torch.bfloat16) if stored.dtype == torch.int16 else stored


def file_size(path: str) -> int:
    """Why a file cannot be read is for its loading to say."""
    return os.path.getsize(path) if os.path.isfile(path) else 0

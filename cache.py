"""Embedding images, with the frozen part's output kept on disk. A speed-up: skip it at first.

An entry is named by the frozen weights and by the very pixels that went in, so it cannot be stale.
"""

import hashlib
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cli import UserError, progress
from common import View, render
from encoder import Encoder
from images import BadImage, Picture, load_image
from streams import batches, in_threads

PARSING = threading.Lock()  # np.load parses its header with `ast`, which Python 3.11 cannot do on two threads


class Store:
    """Arrays on disk. Other models' entries make room; once this one fills the budget, it adds no more."""

    def __init__(self, name: str, gigabytes: float) -> None:
        home = Path(os.environ.get("CAT2REAL_CACHE") or Path.home() / ".cache" / "cat2real") / "arrays"
        self.folder, self.room = home / name, gigabytes * 1e9
        self.others: list[tuple[Path, int]] = []
        if gigabytes:
            with suppress(OSError):  # a cache that cannot be written only costs time
                self.folder.mkdir(parents=True, exist_ok=True)
                os.utime(self.folder)
                for folder in sorted(home.iterdir(), key=os.path.getmtime, reverse=True):
                    size = sum(entry.stat().st_size for entry in os.scandir(folder))
                    self.room -= size
                    if folder != self.folder:
                        self.others.append((folder, size))

    def get(self, key: str) -> np.ndarray | None:
        try:
            file = io.BytesIO((self.folder / key).read_bytes())
            with PARSING:
                return np.load(file)
        except (OSError, ValueError, EOFError):
            return None

    def put(self, key: str, array: np.ndarray) -> bool:
        with suppress(OSError, IndexError):
            while self.room < array.nbytes:
                oldest, size = self.others.pop()
                shutil.rmtree(oldest, ignore_errors=True)
                self.room += size
            self.room -= array.nbytes
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
                np.save(file, array)
            os.replace(file.name, self.folder / key)
            return True
        return False


class Embedder:
    """Runs the encoder over views. Views that cannot be read give zeros, and land in `failed`."""

    def __init__(self, encoder: Encoder, cache_gb: float = 0, workers: int | None = None) -> None:
        self.encoder = encoder
        self.workers = min(8, os.cpu_count() or 1) if workers is None else workers
        head_only = encoder.tuned and encoder.cut == len(encoder.blocks)
        on_cpu = 32 if head_only else max(8, 32 * 112**2 // encoder.size**2)  # what suits the processor's cache
        self.chunk = 128 if encoder.device.type == "cuda" else on_cpu
        self.store = Store(encoder.fingerprint(frozen_part=True), cache_gb) if cache_gb else None
        self.keys: dict[View, str] = {}  # of views in the store: these need no decoding
        self.current: dict[View, Tensor] = {}  # vectors under the current weights; an update clears it
        self.failed: dict[Picture, str] = {}

    @torch.no_grad()
    def embed(self, pictures: Sequence[Picture], label: str | None = None, catalog: bool = False) -> Tensor:
        """Vectors of unaugmented pictures under the current weights, on the CPU."""
        order = list(range(len(pictures)))
        if any(picture.box for picture in pictures):  # photo by photo, so that each is decoded once
            order.sort(key=lambda i: pictures[i].path)
        views = (View(pictures[i]) for i in (progress(order, label, unit="image") if label else order))
        vectors = torch.empty(0)
        for rows, hidden in zip(batches(order, self.chunk), self.lower(views), strict=True):
            part = self.encoder.correct(self.encoder.upper(hidden), catalog).cpu()
            if not len(vectors):
                vectors = torch.empty(len(pictures), part.shape[1])
            vectors[rows] = part
        if not vectors.sum().isfinite():
            raise UserError("the embeddings are not finite: the weights are broken, or training has diverged")
        if self.failed:
            vectors[[i for i, picture in enumerate(pictures) if picture in self.failed]] = 0
        return vectors

    def embed_for_step(self, pictures: Iterable[Picture]) -> dict[Picture, Tensor]:
        """Each distinct picture's vector, which the fast step that follows then need not compute again."""
        distinct = list(dict.fromkeys(pictures))
        vectors = dict(zip(distinct, self.embed(distinct), strict=True))
        self.current = {View(picture): vector for picture, vector in vectors.items()}
        return vectors

    def lower(self, views: Iterable[View]) -> Iterator[Tensor]:
        """The frozen part's output, a chunk at a time."""
        for chunk in batches(in_threads(self.fetch, views, self.workers), self.chunk):
            hidden = [torch.from_numpy(array) for _, _, array in chunk]
            if todo := [i for i, array in enumerate(hidden) if array.dtype == torch.uint8]:
                for i, row in zip(todo, self.encoder.lower(torch.stack([hidden[i] for i in todo])), strict=True):
                    hidden[i] = row
                    view, key, _ = chunk[i]
                    if key and self.store and self.store.put(key, row.cpu().numpy()):
                        self.keys[view] = key
            yield torch.stack([row.to(self.encoder.device) for row in hidden])

    def fetch(self, view: View) -> tuple[View, str, np.ndarray]:
        """On a loader thread: the stored output if there is one, else the pixels and their key."""
        store, size = self.store, self.encoder.size
        if store and view.picture.digest and view in self.keys and (hidden := store.get(self.keys[view])) is not None:
            return view, "", hidden
        try:
            pixels = render(self.image(view.picture), view, size)
        except BadImage as error:
            self.failed[view.picture] = str(error)
            return view, "", np.zeros((size, size, 3), np.uint8)
        if not store or not view.recurs:
            return view, "", pixels
        key = hashlib.sha256(pixels.tobytes()).hexdigest()[:32]
        if (hidden := store.get(key)) is None:
            return view, key, pixels
        self.keys[view] = key
        return view, "", hidden

    def image(self, picture: Picture) -> Image.Image:
        """Boxes are kept once cut out, or shuffling would decode a shelf photo for each of them."""
        if not (self.store and picture.box and picture.digest):
            return load_image(picture, self.encoder.size, self.encoder.trim)
        key = "_".join(map(str, (picture.digest, *picture.box)))
        if (crop := self.store.get(key)) is None:
            crop = np.asarray(load_image(picture, self.encoder.size, self.encoder.trim))
            self.store.put(key, crop)
        return Image.fromarray(crop)

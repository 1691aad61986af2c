"""The benchmark's rows on a GPU, beside transformers in bf16, with and without torch.compile."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from cat2real.data.catalogs import read_catalog
from cat2real.model.checkpoints import load_model
from cat2real.shelves.detector import load_detector
from experiments.timing import Rows, race, row

IMAGES, BATCH, LOADERS = 4096, 256, 8


class Files(torch.utils.data.Dataset):
    def __init__(self, files: Sequence[str], processor: Any) -> None:
        self.files, self.processor = files, processor

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, i: int) -> torch.Tensor:
        return self.processor(Image.open(self.files[i]).convert("RGB"), return_tensors="pt").pixel_values[0]


def gpu_rows(backbone: str, data: Path) -> Rows:
    """The peers' files are read by a DataLoader's processes, which are kept between the rounds."""
    packshots = read_catalog(data).images
    files = [packshots[i % len(packshots)].path for i in range(IMAGES)]
    embedder = load_model(backbone, device="cuda").embedder()
    plain = load_model(backbone, device="cuda").encoder.backbone.model.bfloat16()
    peers = {"transformers, bf16": plain, "transformers, bf16 and torch.compile": torch.compile(plain)}
    dataset = Files(files, transformers.AutoImageProcessor.from_pretrained(backbone))
    loader = torch.utils.data.DataLoader(dataset, BATCH, num_workers=LOADERS, pin_memory=True, persistent_workers=True)

    @torch.no_grad()
    def through(model: Callable[..., Any], batches: Any, _: int) -> None:
        torch.cat([model(pixels.cuda(non_blocking=True).bfloat16()).pooler_output for pixels in batches]).cpu()

    seconds = race(ours=lambda _: embedder.embed(files), **{n: partial(through, m, loader) for n, m in peers.items()})
    yield from (row("From files to vectors, images/s", IMAGES, seconds["ours"], seconds[n], n) for n in peers)

    size = embedder.encoder.size
    pixels = torch.randint(256, (IMAGES, size, size, 3), dtype=torch.uint8, device="cuda")
    ready = pixels.permute(0, 3, 1, 2).bfloat16().contiguous().split(BATCH)

    @torch.no_grad()
    def ours(_: int) -> None:
        torch.cat([embedder.encoder(part) for part in pixels.split(embedder.halves.chunk)]).cpu()

    seconds = race(ours=ours, **{name: partial(through, model, ready) for name, model in peers.items()})
    yield from (row("The network alone, images/s", IMAGES, seconds["ours"], seconds[n], n) for n in peers)


def gpu_detector_rows(detector: Path, shelf: Path) -> Rows:
    photo = np.array(Image.open(shelf).convert("RGB"))
    on_gpu = load_detector(detector, "cuda")
    seconds = race(ours=lambda _: on_gpu.survey(photo))["ours"]
    yield ["The detector on a GPU, seconds a photo", f"{seconds:.3f}", "", ""]

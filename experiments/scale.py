"""The benchmark's rows at the paper's scale, on generated tables and embeddings.

Each part runs in a process of its own, so that its peak memory is its own.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image

import recognize
import similarities
import stage2
from common import Draw
from images import Picture
from recognizer import Recognizer
from runs import Run
from settings import Settings, stage_parser
from sheets import write_table
from steps import distinct_views, make_triplets

PRODUCTS, IMAGES, CROPS, PRODUCTS_WITH_CROPS = 45_243, 409_891, 196_531, 26_910


def write_tables(root: Path, scale: float) -> None:
    rng, products = np.random.default_rng(0), int(PRODUCTS * scale)
    owners = np.concatenate([np.arange(products), rng.integers(products, size=int(IMAGES * scale) - products)])
    with write_table(root / "catalog.csv", ["product_id", "image", "category", "name"]) as write:
        for i, p in enumerate(np.sort(owners)):
            write([f"{p:013}", f"catalog/{i // 1000}/{i}.jpg", p % 52, f"Generated product {p}"])
    with write_table(root / "queries.csv", ["image", "product_id", "split"]) as write:
        for i, p in enumerate(rng.integers(int(PRODUCTS_WITH_CROPS * scale), size=int(CROPS * scale))):
            write([f"crops/{i}.jpg", f"{p:013}", "train"])


def generated_vectors(_: object, pictures: Sequence[Picture], label: str = "", catalog: bool = False) -> torch.Tensor:
    vectors = torch.randn(len(pictures), 768)
    return vectors.div_(vectors.norm(dim=1, keepdim=True))


def gigabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def prepare_epoch(root: Path, scale: float) -> dict[str, float]:
    """The real code from the tables to the triplets. Only reading and encoding images is stood in for."""
    write_tables(root, scale)
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=1, patch_size=8)
    transformers.Dinov2Model(config).save_pretrained(root / "tiny")
    flags = [
        "--data",
        str(root),
        "--out",
        str(root),
        "--backbone",
        str(root / "tiny"),
        "--size",
        "8",
        "--cache-gb",
        "0",
    ]
    result, idle, start = {}, gigabytes("VmRSS"), time.perf_counter()

    def timed_ps(*args: Any, ps: Any = similarities.product_similarity) -> Any:
        start = time.perf_counter()
        found = ps(*args)
        result["ps"] = time.perf_counter() - start
        return found

    with (
        patch("checks.file_digest", hash),
        patch("checks.decode", lambda *_: None),
        patch("runs.Run.embed", generated_vectors),
        patch("similarities.product_similarity", timed_ps),
    ):
        run = Run(1, stage_parser(1, "").parse_args(flags))
        similar = similarities.compute(run, 1, "generated")
    run.filter_crops(similar.scores.max(axis=1))
    draw = stage2.sample(run, similar, np.random.default_rng(0))
    steps = [Draw(*(column[i : i + 128] for column in draw)) for i in range(0, len(draw.queries), 128)]
    for i, step in enumerate(steps):
        make_triplets(run, step, i)
    result |= {"seconds": time.perf_counter() - start, "peak": gigabytes("VmHWM"), "idle": idle}
    if scale < 1:  # an epoch through the real loader threads, with one image standing in for every file
        with patch("cache.load_image", lambda *_: Image.new("RGB", (8, 8))):
            resident = [
                gigabytes("VmRSS")
                for i, step in enumerate(steps)
                if list(run.embedder.lower(distinct_views(make_triplets(run, step, i))))
            ]
        result["growth"] = resident[-1] - resident[len(resident) // 10]
    return result


def index_command(root: Path) -> float:
    start = time.perf_counter()
    with redirect_stdout(sys.stderr):
        recognize.main(["index", "--backbone", Settings.backbone, "--data", str(root), "--index", f"{root}/index"])
    return time.perf_counter() - start


def first_sync(root: Path) -> None:
    for i in range(IMAGES):
        if i % 1000 == 0:
            os.makedirs(root / f"catalog/{i // 1000}")
        (root / f"catalog/{i // 1000}/{i}.jpg").write_text(str(i))
    with patch("cache.Embedder.embed", generated_vectors):
        index_command(root)


def open_and_predict(root: Path) -> tuple[float, float]:
    start = time.perf_counter()
    recognizer = Recognizer(root / "index")
    seconds = time.perf_counter() - start
    recognizer.predict([Image.effect_noise((300, 400), 50)] * 16)
    recognizer.search(generated_vectors(None, [Picture("")] * 256), 5)  # a whole batch of `predict`
    return seconds, gigabytes("VmHWM")


def alone(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *args).result()


def scale_rows(folder: Path) -> Iterator[list[str]]:
    tenth, whole = (alone(prepare_epoch, folder / name, scale) for name, scale in (("tenth", 0.1), ("whole", 1)))
    yield ["Tables, PS, IS, an epoch's sampling", f"{whole['seconds']:.0f} s, {whole['peak']:.2f} GB", "", ""]
    for measure, (small, large) in {
        "Seconds of that, without PS": [r["seconds"] - r["ps"] for r in (tenth, whole)],
        "GB of that, above the idle process": [r["peak"] - r["idle"] for r in (tenth, whole)],
    }.items():
        yield [measure, f"{large:.2f}", f"{small:.2f} (a tenth of the scale)", f"{large / small:.1f}x"]
    yield ["Loader memory growth in an epoch, at a tenth", f"{1000 * tenth['growth']:.0f} MB", "", ""]
    alone(first_sync, folder / "whole")
    yield ["Sync of 409,891 images, nothing changed", f"{alone(index_command, folder / 'whole'):.0f} s", "", ""]
    seconds, peak = alone(open_and_predict, folder / "whole")
    yield ["Opening that index with SigLIP; peak in prediction", f"{seconds:.1f} s; {peak:.2f} GB", "", ""]

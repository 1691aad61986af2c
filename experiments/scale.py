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

import common
import stage2
from cat2real.commands import recognize
from cat2real.data.catalogs import read_catalog
from cat2real.data.images import copies
from cat2real.data.writing import write_table
from cat2real.errors import import_extra
from cat2real.model.embedding import Embedded
from cat2real.recognition.recognizer import Recognizer
from cat2real.training.settings import DEFAULT_BACKBONE
from experiments.stages import prepared

PRODUCTS, IMAGES, CROPS, PRODUCTS_WITH_CROPS = 45_243, 409_891, 196_531, 26_910
WORKBOOK_ROWS = 400_000


def write_tables(root: Path, scale: float) -> None:
    rng, products = np.random.default_rng(0), int(PRODUCTS * scale)
    owners = np.concatenate([np.arange(products), rng.integers(products, size=int(IMAGES * scale) - products)])
    with write_table(root / "catalog.csv", ["product_id", "image", "category", "name"]) as write:
        for i, p in enumerate(np.sort(owners)):
            write([f"{p:013}", f"catalog/{i // 1000}/{i}.jpg", p % 52, f"Generated product {p}"])
    with write_table(root / "queries.csv", ["image", "product_id", "split"]) as write:
        for i, p in enumerate(rng.integers(int(PRODUCTS_WITH_CROPS * scale), size=int(CROPS * scale))):
            write([f"crops/{i}.jpg", f"{p:013}", "train"])


def generated_vectors(_: object, pictures: Sequence[object], label: str = "", catalog: bool = False) -> Embedded:
    vectors = torch.randn(len(pictures), 768)
    return Embedded(vectors.div_(vectors.norm(dim=1, keepdim=True)), {})


def gigabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def prepare_epoch(root: Path, scale: float) -> dict[str, float]:
    """The real code from the tables to the triplets. Only reading and encoding images is stood in for."""
    write_tables(root, scale)
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=1, patch_size=8)
    transformers.Dinov2Model(config).save_pretrained(root / "tiny")
    flags = ["--data", root, "--out", root, "--backbone", root / "tiny", "--size", 8, "--cache-gb", 0]
    result, idle, start = {}, gigabytes("VmRSS"), time.perf_counter()

    def timed_ps(*args: Any, ps: Any = common.product_similarity) -> Any:
        start = time.perf_counter()
        found = ps(*args)
        result["ps"] = time.perf_counter() - start
        return found

    with (
        patch("cat2real.data.loading.file_digest", hash),
        patch("cat2real.data.loading.decode", lambda *_: None),
        patch("cat2real.data.loading.refuse_blank", lambda _: None),
        patch("cat2real.data.images.copies.perceptual_hash", lambda _: os.urandom(copies.LENGTH)),
        patch("cat2real.model.embedding.Embedder.embed", generated_vectors),
    ):
        data, recipe, trainer, folder = prepared(1, *flags)
        with patch("common.product_similarity", timed_ps):
            similar = common.similarities(data, trainer.loader.embed, recipe)
    folder.write_similarities(lambda: similar)
    kept = common.passes_filter(similar.scores.max(axis=1), recipe.threshold, recipe.drop_share)
    draw = stage2.sample(data, recipe, similar, kept, np.random.default_rng(0))
    steps = [common.Draw(*(column[i : i + 128] for column in draw)) for i in range(0, len(draw.queries), 128)]
    for i, step in enumerate(steps):
        common.make_triplets(data, step, recipe, 2, i)
    result |= {"seconds": time.perf_counter() - start, "peak": gigabytes("VmHWM"), "idle": idle}
    if scale < 1:  # an epoch through the real loader threads, with one image standing in for every file
        resident = []
        with patch("cat2real.model.embedding.load_image", lambda *_: Image.new("RGB", (8, 8))):
            for i, step in enumerate(steps):
                inputs = common.number_inputs(common.make_triplets(data, step, recipe, 2, i))
                list(trainer.step.loader.lower(list(inputs)))
                resident.append(gigabytes("VmRSS"))
        result["growth"] = resident[-1] - resident[len(resident) // 10]
    return result


def index_command(root: Path) -> float:
    start = time.perf_counter()
    with redirect_stdout(sys.stderr):
        recognize.main(["index", "--backbone", DEFAULT_BACKBONE, "--data", str(root), "--index", f"{root}/index"])
    return time.perf_counter() - start


def first_sync(root: Path) -> None:
    for i in range(IMAGES):
        if i % 1000 == 0:
            os.makedirs(root / f"catalog/{i // 1000}")
        (root / f"catalog/{i // 1000}/{i}.jpg").write_text(str(i))
    with (
        patch("cat2real.recognition.listing.decode", lambda *_: None),
        patch("cat2real.recognition.listing.refuse_blank", lambda _: None),
        patch("cat2real.model.embedding.Embedder.embed", generated_vectors),
    ):
        index_command(root)


def open_and_predict(root: Path) -> tuple[float, float]:
    start = time.perf_counter()
    recognizer = Recognizer(root / "index")
    seconds = time.perf_counter() - start
    recognizer.predict([Image.effect_noise((300, 400), 50)] * 16)
    recognizer.answer(generated_vectors(None, range(256)), 5, None)  # a whole batch
    return seconds, gigabytes("VmHWM")


def write_workbook(path: Path) -> None:
    book = import_extra("openpyxl", "peers").Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append(["GTIN", "Name", "Brand", "Category", "Price", "Image 1", "Image 2"])
    for i in range(WORKBOOK_ROWS):
        sheet.append(
            [
                7310000000000 + i,
                f"Generated product {i}",
                f"Brand {i % 900}",
                i % 52,
                i % 997 / 10,
                f"{i}.jpg",
                f"{i}b.jpg",
            ]
        )
    book.save(path)


def read_workbook(path: Path) -> tuple[float, float]:
    idle, start = gigabytes("VmRSS"), time.perf_counter()
    assert len(read_catalog(path).ids) == WORKBOOK_ROWS
    return time.perf_counter() - start, gigabytes("VmHWM") - idle


def workbook_rows(folder: Path) -> Iterator[list[str]]:
    write_workbook(folder / "catalog.xlsx")
    seconds, peak = alone(read_workbook, folder / "catalog.xlsx")
    yield ["Reading a workbook of 400,000 rows; memory it adds", f"{seconds:.0f} s; {peak:.2f} GB", "", ""]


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

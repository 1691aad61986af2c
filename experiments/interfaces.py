"""The benchmark's rows on each way of asking, with `fast`, for one input and for many. Commands include their start."""

import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from cat2real import Recognizer
from cat2real.data.images import load_image, pad_to_square
from cat2real.errors import import_extra
from cat2real.streams import batches
from experiments.serving import SCRIPT, listening, send
from experiments.timing import Rows
from experiments.variants import rows_of, write_rows

IMAGES, PHOTOS, PRODUCTS = 400, 8, 100
Way = Callable[[list[str]], object]


def run(*words: object) -> None:
    subprocess.run([*SCRIPT, *map(str, words)], check=True, capture_output=True)


def timed(name: str, way: Way, inputs: list[str]) -> list[str]:
    seconds = []
    for some in (inputs[:1], inputs):
        start = time.perf_counter()
        way(some)
        seconds.append(time.perf_counter() - start)
    one, many = seconds
    each = f"{(len(inputs) - 1) / (many - one):.1f} more a second" if many > 1.2 * one else "no time for more"
    return [f"{name}: 1, and {len(inputs)}", f"{one:.2f} s; {many:.1f} s; {each}", "", ""]


def interface_rows(fast: Path, drinks: Path, distractors: Path, detector: Path, folder: Path) -> Rows:
    images = [row["image"] for row in rows_of(distractors, "catalog.csv")[:IMAGES]]
    photos = sorted({row["image"] for row in rows_of(drinks, "boxes.csv")})[:PHOTOS]
    index, finding = ["--index", folder / f"{IMAGES}/index"], ["--detector", detector]

    def data_of(files: list[str]) -> Path:
        write_rows(
            folder / f"{len(files)}/catalog.csv", [{"product_id": f"p{i}", "image": f} for i, f in enumerate(files)]
        )
        return folder / str(len(files))

    def sync(files: list[str]) -> None:
        run("index", "--ckpt", fast, "--data", (data := data_of(files)), "--index", data / "index")

    def setup(files: list[str]) -> None:
        run("setup", "--data", data_of(files), *finding, "--out", folder / f"store{len(files)}")

    sync(images[:2])  # so that the model is compiled
    yield timed("`index`, new images", sync, images)
    yield timed("`index`, unchanged images", sync, images)
    yield timed("`setup` with a detector, on frozen SigLIP 2, packshots", setup, images[:PRODUCTS])
    yield timed("`predict`, crops", lambda files: run("predict", *index, *files), images)
    yield timed("`detect`, shelves", lambda files: run("detect", *finding, *files), photos)
    yield timed("`predict`, shelves", lambda files: run("predict", *index, *finding, *files), photos)
    yield timed("`audit`, bays", lambda files: run("audit", *index, *finding, *files, "--out", folder / "out"), photos)

    recognizer = Recognizer(folder / f"{IMAGES}/index", detector=detector)
    recognizer.predict_shelf(photos[-1])  # warms up
    yield timed("Python, crops", recognizer.predict, images)
    yield timed("Python, shelves", lambda files: list(map(recognizer.predict_shelf, files)), photos)
    with listening(recognizer.index, "--detector", detector) as (_, port):
        post_shelves(port, photos[-1:])
        yield timed("The service, crops from 16 clients", partial(send, port), images)
        yield timed("The service, shelves", partial(post_shelves, port), photos)

    run("export", *index, "--out", folder / "export")
    onnxruntime = import_extra("onnxruntime", "export")
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(folder / "export/model.onnx")
    yield timed("`export`'s model on ONNX Runtime, crops", partial(through, session), images)


def post_shelves(port: int, files: list[str]) -> None:
    for file in files:
        form: Any = {"files": {"image": Path(file).read_bytes()}, "data": {"detect": "true"}}
        httpx.post(f"http://127.0.0.1:{port}/predict", **form, timeout=None, trust_env=False).raise_for_status()


def through(session: Any, files: list[str]) -> None:
    size = session.get_inputs()[0].shape[1]
    for part in batches(files, 8):
        session.run(None, {"pixels": np.array([pad_to_square(load_image(file, size), size) for file in part])})

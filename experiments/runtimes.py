"""The benchmark's rows on recognising from files to answers: beside other runtimes, and from an empty cache."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

import evaluate
import stage1
import stage2
import stage3
from cat2real import Recognizer
from cat2real.commands import recognize
from cat2real.data.annotations import read_boxes
from cat2real.data.catalogs import read_catalog
from cat2real.data.images import photo_slot
from cat2real.data.loading import load_data
from cat2real.data.pictures import Picture
from cat2real.errors import import_extra
from cat2real.model.checkpoints import load_model
from cat2real.model.embedding import Embedder
from cat2real.streams import batches
from cat2real.training.selection import sample_of
from experiments.timing import STEPS, Rows, race, row
from experiments.variants import data_folder, rows_of, write_rows

EACH = 12  # boxes, and as many packshots, in a round
Network = Callable[[np.ndarray], np.ndarray]


class Pooled(torch.nn.Module):
    """transformers' own model, with the checkpoint's weights. It lacks our further heads, so it has less to do."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels).pooler_output


def peers(ckpt: Path, folder: Path) -> dict[str, Network]:
    """Neither runtime may report to its maker. Only OpenVINO has a default precision other than fp32."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    openvino, onnxruntime = import_extra("openvino", "peers"), import_extra("onnxruntime", "export")
    onnxruntime.disable_telemetry_events()
    encoder, file = load_model(ckpt, device="cpu").encoder, str(folder / "peer.onnx")
    model, example = Pooled(encoder.backbone.model).eval(), torch.zeros(8, 3, encoder.size, encoder.size)
    torch.onnx.export(model, (example,), file, input_names=["pixels"], verbose=False)
    session, core = onnxruntime.InferenceSession(file), openvino.Core()
    exact, usual = core.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}), core.compile_model(file, "CPU")
    precision = usual.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    return {
        "transformers, fp32": torch.inference_mode()(lambda pixels: model(torch.from_numpy(pixels)).numpy()),
        "ONNX Runtime, fp32": lambda pixels: session.run(None, {"pixels": pixels})[0],
        "OpenVINO, fp32": lambda pixels: exact(pixels)[0],
        f"OpenVINO at its default, {precision}": lambda pixels: usual(pixels)[0],
    }


def plain_answers(network: Network, size: int, catalog: np.ndarray, pictures: Sequence[Picture]) -> list[int]:
    """What a careful user of a runtime would write: each photo is decoded once."""
    photos = {path: Image.open(path).convert("RGB") for path in {picture.path for picture in pictures}}
    answers = []
    for part in batches(pictures, 8):
        crops = [ImageOps.pad(photos[p.path].crop(p.box), (size, size), color="white") for p in part]
        pixels = np.array(crops, np.float32).transpose(0, 3, 1, 2) / 127.5 - 1
        vectors = network(np.ascontiguousarray(pixels))
        answers += (vectors @ catalog[:, : vectors.shape[1]].T).argmax(axis=1).tolist()
    return answers


def indexed(ckpt: Path, drinks: Path, folder: Path, detector: Path | None = None) -> Recognizer:
    write_rows(folder / "catalog.csv", rows_of(drinks, "catalog.csv")[::4])
    with redirect_stdout(sys.stderr):
        recognize.main(["index", "--ckpt", str(ckpt), "--data", str(folder), "--index", f"{folder}/index"])
    return Recognizer(folder / "index", detector=detector)


def runtime_rows(best: Path, fast: Path, drinks: Path, distractors: Path, folder: Path) -> Rows:
    boxes, packshots = [item.picture for item in read_boxes(drinks / "boxes.csv")], read_catalog(distractors).images
    boxes.sort(key=lambda box: box.path)
    rounds = [boxes[100 * i :][:EACH] + packshots[100 * i :][:EACH] for i in range(STEPS + 1)]
    ours = {"best": indexed(best, drinks, folder / "best"), "fast": indexed(fast, drinks, folder / "fast")}
    size, catalog = ours["best"].model.encoder.size, ours["best"].gallery.vectors.numpy()
    answering: dict[str, Callable[[Any], object]] = {name: recognizer.predict for name, recognizer in ours.items()}
    answering |= {name: partial(plain_answers, peer, size, catalog) for name, peer in peers(best, folder).items()}

    def take(name: str, turn: int) -> None:
        photo_slot.cache_clear()  # everyone decodes the photo
        answering[name](rounds[turn])

    seconds = race(**{name: partial(take, name) for name in answering})
    measure = f"`best` in {ours['best'].model.encoder.backbone.arithmetic}, images/s"
    for name in sorted(seconds.keys() - ours.keys(), key=seconds.__getitem__):
        yield row(measure, 2 * EACH, seconds["best"], seconds[name], name)
    yield row("`fast`, images/s", 2 * EACH, seconds["fast"], seconds["best"], "`best`")


def shelf_rows(fast: Path, drinks: Path, detector: Path, shelf: Path, folder: Path) -> Rows:
    recognizer = indexed(fast, drinks, folder, detector)
    seconds = race(lambda _: photo_slot.cache_clear(), shelf=lambda _: recognizer.predict_shelf(shelf))["shelf"]
    found = len(recognizer.predict_shelf(shelf).facings)
    yield [f"A shelf photo of {found} products, from file to counts, with `fast`", f"{seconds:.1f} s", "", ""]


def loader_rows(ckpt: Path, drinks: Path, distractors: Path, folder: Path) -> Rows:
    """One thread, from a file to the square of pixels. The large packshots are distractors, enlarged."""
    embedder, packshots = Embedder(load_model(ckpt).encoder, workers=0), read_catalog(distractors).images[:100]
    large = [Picture(str(folder / f"large{i}.jpg")) for i in range(20)]
    for picture, enlarged in zip(packshots, large, strict=False):
        Image.open(picture.path).convert("RGB").resize((2000, 2000)).save(enlarged.path, quality=92)
    boxes = sorted((item.picture for item in read_boxes(drinks / "boxes.csv")), key=lambda box: box.path)[:300]
    for name, pictures in {"256 px packshots": packshots, "2,000 px packshots": large, "boxes": boxes}.items():

        def load(_: int, pictures: list[Picture] = pictures) -> None:
            for picture in pictures:
                embedder.fetch(embedder.request(picture))

        seconds = race(lambda _: photo_slot.cache_clear(), load=load)["load"]
        yield [f"The loader alone, {name}, images/s for each core", f"{len(pictures) / seconds:.0f}", "", ""]


def cold_rows(grozi: Path, distractors: Path, folder: Path) -> Rows:
    """The three stages and the evaluation. The fp32 pass is timed on a sample of the same images."""
    os.environ["CAT2REAL_CACHE"] = str(folder / "empty")
    data = data_folder("grozi+distractors", {"grozi": grozi, "distractors": distractors}, folder)
    start = time.perf_counter()
    with redirect_stdout(sys.stderr):
        stage1.main(["--data", str(data), "--out", str(folder), "--preset", "best", "--exclude-products", "unseen.txt"])
        stage2.main(["--ckpt", str(folder / "enc1.pt")])
        stage3.main(["--ckpt", str(folder / "enc2.pt")])
        evaluate.main(["--ckpt", str(folder / "enc3.pt"), "--brief"])
    ours, (catalog, _, crops) = time.perf_counter() - start, load_data(data)
    pictures = catalog.images + [crop for split in crops.values() for crop in split]
    embedder, sample = load_model(folder / "enc3.pt").embedder(arithmetic="fp32"), sample_of(pictures, 200)
    start = time.perf_counter()
    embedder.embed(sample)
    once = (time.perf_counter() - start) * len(pictures) / len(sample)
    measure = "`best` on GroZi with the distractors, from an empty cache to its score"
    yield [measure, f"{ours / 60:.1f} min", f"{once / 60:.1f} min (one fp32 pass)", f"{ours / once:.2f}x the time"]

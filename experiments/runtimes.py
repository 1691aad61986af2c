"""The benchmark's rows on recognising from files to answers: beside other runtimes, and from an empty cache."""

import copy
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from subprocess import PIPE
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
from cat2real.commands.console import SCRIPTS_FOLDER
from cat2real.data.annotations import read_boxes
from cat2real.data.catalogs import read_catalog
from cat2real.data.images import photo_slot
from cat2real.data.loading import load_data
from cat2real.data.pictures import Picture
from cat2real.errors import import_extra
from cat2real.model import int8
from cat2real.model.checkpoints import load_model, read_record
from cat2real.model.embedding import Embedder
from cat2real.streams import batches
from cat2real.training.selection import sample_of
from experiments.serving import SCRIPT
from experiments.timing import STEPS, Rows, race, row
from experiments.variants import data_folder, rows_of, write_rows

EACH = 12  # boxes, and as many packshots, in a round
EXACT, ROUNDED = "transformers, fp32", "OpenVINO's own int8"
READER = """
import subprocess, sys
from cat2real import Recognizer

ckpt, data, index, detector = sys.argv[1:]
words = [sys.executable, "recognize.py", "index", "--ckpt", ckpt, "--data", data, "--index", index]
subprocess.run(words, stdout=sys.stderr, check=True)
recognizer = Recognizer(index, detector=detector)
for line in sys.stdin:
    print(len(recognizer.predict_shelf(line.strip()).facings), flush=True)
"""
Network = Callable[[np.ndarray], np.ndarray]


class Pooled(torch.nn.Module):
    """transformers' own model, with the checkpoint's weights. It lacks our further heads, so it has less to do."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels).pooler_output


def peers(ckpt: Path, folder: Path, pixels: np.ndarray) -> dict[str, Network]:
    """Each at its default, and in bf16 if the processor has that. None may report to its maker.

    OpenVINO's own int8 is calibrated on `pixels`.
    """
    os.environ["NNCF_CI"] = "1"
    onnxruntime, core, nncf = import_extra("onnxruntime", "export"), int8.core(), import_extra("nncf", "peers")
    onnxruntime.disable_telemetry_events()
    nncf.disable_logging()
    model, file = Pooled(load_model(ckpt, device="cpu").encoder.backbone.model).eval(), str(folder / "peer.onnx")
    torch.onnx.export(model, (torch.from_numpy(pixels[:8]),), file, input_names=["pixels"], verbose=False)
    session, usual = onnxruntime.InferenceSession(file), core.compile_model(file, "CPU")
    samples = nncf.Dataset(np.split(pixels, len(pixels) // 8))
    with redirect_stdout(sys.stderr):
        rounded = core.compile_model(nncf.quantize(core.read_model(file), samples, model_type="transformer"), "CPU")
    precision = usual.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    networks: dict[str, Network] = {
        EXACT: torch.inference_mode()(lambda pixels: model(torch.from_numpy(pixels)).numpy()),
        "ONNX Runtime, fp32": lambda pixels: session.run(None, {"pixels": pixels})[0],
        f"OpenVINO at its default, {precision}": lambda pixels: usual(pixels)[0],
        ROUNDED: lambda pixels: rounded(pixels)[0],
    }
    if precision == "bf16":
        half = torch.inference_mode()(copy.deepcopy(model).bfloat16())
        networks["transformers, bf16"] = lambda pixels: half(torch.from_numpy(pixels).bfloat16()).float().numpy()
    return networks


def plain_pixels(pictures: Sequence[Picture], size: int) -> Iterator[np.ndarray]:
    """What a careful user of a runtime would write: each photo is decoded once."""
    photos = {path: Image.open(path).convert("RGB") for path in {picture.path for picture in pictures}}
    for part in batches(pictures, 8):
        crops = [ImageOps.pad(photos[p.path].crop(p.box), (size, size), color="white") for p in part]
        yield np.ascontiguousarray(np.array(crops, np.float32).transpose(0, 3, 1, 2) / 127.5 - 1)


def plain_answers(network: Network, size: int, catalog: np.ndarray, pictures: Sequence[Picture]) -> list[int]:
    vectors = np.concatenate([network(pixels) for pixels in plain_pixels(pictures, size)])
    return (vectors @ catalog[:, : vectors.shape[1]].T).argmax(axis=1).tolist()


def data_of_some(drinks: Path, folder: Path) -> Path:
    write_rows(folder / "catalog.csv", rows_of(drinks, "catalog.csv")[::16])
    return folder


def indexed(ckpt: Path | str, drinks: Path, folder: Path) -> Recognizer:
    model = ["--ckpt" if isinstance(ckpt, Path) else "--backbone", str(ckpt)]
    with redirect_stdout(sys.stderr):
        recognize.main(["index", *model, "--data", str(data_of_some(drinks, folder)), "--index", f"{folder}/index"])
    return Recognizer(folder / "index")


def runtime_rows(best: Path, fast: Path, drinks: Path, distractors: Path, folder: Path) -> Rows:
    boxes, packshots = [item.picture for item in read_boxes(drinks / "boxes.csv")], read_catalog(distractors).images
    boxes.sort(key=lambda box: box.path)
    rounds = [boxes[100 * i :][:EACH] + packshots[100 * i :][:EACH] for i in range(STEPS + 1)]
    ours = {"best": indexed(best, drinks, folder / "best"), "fast": indexed(fast, drinks, folder / "fast")}
    ours["frozen"] = indexed(read_record(best)["settings"]["backbone"], drinks, folder / "frozen")
    size, catalog = ours["best"].model.encoder.size, ours["best"].gallery.vectors.numpy()
    answering: dict[str, Callable[[Any], object]] = {name: recognizer.predict for name, recognizer in ours.items()}
    networks = peers(best, folder, np.concatenate(list(plain_pixels(rounds[0], size))))
    answering |= {name: partial(plain_answers, peer, size, catalog) for name, peer in networks.items()}

    def take(name: str, turn: int) -> None:
        photo_slot.cache_clear()  # everyone decodes the photo
        answering[name](rounds[turn])

    seconds = race(**{name: partial(take, name) for name in answering})
    measure = f"`best` in {ours['best'].model.encoder.backbone.arithmetic}, images/s"
    for name in sorted(seconds.keys() - ours.keys(), key=seconds.__getitem__):
        yield row(measure, 2 * EACH, seconds["best"], seconds[name], name)
    fastest = min(networks.keys() - {ROUNDED}, key=seconds.__getitem__)
    yield row("Frozen SigLIP 2, images/s", 2 * EACH, seconds["frozen"], seconds[fastest], fastest)
    yield row("`fast`, images/s", 2 * EACH, seconds["fast"], seconds["best"], "`best`")


def shelf_rows(fast: Path, drinks: Path, detector: Path, earlier: Path | None, folder: Path) -> Rows:
    """`earlier` is a checkout of another commit, with its own enc3.pt and detector.pt. Each runs in its own process."""
    catalog, photos = data_of_some(drinks, folder), sorted((drinks / "photos").resolve().iterdir())[::3]
    readers, found = {}, defaultdict(list)
    for name, checkout, ckpt, its_detector in [
        ("ours", SCRIPTS_FOLDER, fast, detector),
        *([("earlier", earlier, earlier / "enc3.pt", earlier / "detector.pt")] if earlier else []),
    ]:
        files = [path.resolve() for path in (ckpt, catalog, folder / name, its_detector)]
        words = [sys.executable, "-c", READER, *map(str, files)]
        readers[name] = subprocess.Popen(words, cwd=checkout, stdin=PIPE, stdout=PIPE, text=True, bufsize=1)

    def read(name: str, turn: int) -> None:
        reader: Any = readers[name]
        print(photos[turn], file=reader.stdin)
        found[name].append(int(reader.stdout.readline()))

    seconds = race(**{name: partial(read, name) for name in readers})
    for reader in readers.values():
        reader.communicate()
    cells = {name: f"{seconds[name]:.2f} s for {np.mean(found[name][1:]):.0f} boxes" for name in readers}
    against = (
        [f"{cells['earlier']} ({earlier.name})", f"{seconds['earlier'] / seconds['ours']:.2f}x"] if earlier else []
    )
    yield ["A shelf from file to counts, with `fast`", cells["ours"], *(against or ["", ""])]


def audit_rows(fast: Path, drinks: Path, detector: Path, shelf: Path, folder: Path) -> Rows:
    """The real commands, on bays of two overlapping parts of the shelf photo."""
    indexed(fast, drinks, folder)
    photo, rng = Image.open(shelf).convert("RGB"), np.random.default_rng(0)
    for bay, side in np.ndindex(50, 2):
        (folder / str(bay)).mkdir(exist_ok=True)
        left, top = 0.3 * side + 0.1 * rng.random(), 0.5 * rng.random()
        part = np.array([left, top, left + 0.6, top + 0.5]) * (photo.size * 2)
        photo.crop(tuple(part)).save(folder / f"{bay}/{side}.jpg")

    def run(command: str, bays: int, out: str) -> tuple[float, float]:
        """Seconds, and the peak of memory."""
        words: list[Any] = [*SCRIPT, command, "--index", folder / "index", "--detector", detector]
        words += [*(folder / str(bay) for bay in range(bays)), "--out", folder / out]
        start, process = time.perf_counter(), subprocess.Popen(words, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert not status
        return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6

    run("predict", 1, "out.csv")  # so that the model is compiled
    for bays in (5, 50):
        (ours, peak), (theirs, their_peak) = run("audit", bays, "audit"), run("predict", bays, "out.csv")
        baseline = f"{theirs:.0f} s; {their_peak:.0f} MB (predict)"
        yield [f"An audit of {bays} bays", f"{ours:.0f} s; {peak:.0f} MB", baseline, f"{ours / theirs:.2f}x the time"]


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

"""Speed and memory, beside the baselines, in one run. Needs `pip install ".[fast,peers,serve,export]"`.

Reads a stage 1 checkpoint (Grocery's) and a stage 2 checkpoint of data with several views (GroZi's);
checkpoints of the two presets; data folders; a detector, and a shelf photo.
The parts whose files are not given are left out.

    python -m experiments.benchmark --stage1 runs/grocery/enc1.pt --stage2 runs/grozi/enc2.pt
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from cat2real.commands.console import Parser, run_command, table
from cat2real.data.loading import load_crops
from cat2real.errors import import_extra
from cat2real.model.checkpoints import load_model, read_record
from cat2real.model.devices import choose_device
from cat2real.model.embedding import Embedder
from cat2real.model.search import search
from cat2real.streams import batches
from experiments.accuracy import accuracy_rows, rounding_rows
from experiments.gpu import gpu_detector_rows, gpu_rows
from experiments.interfaces import interface_rows
from experiments.limits import memory_rows
from experiments.page import page_rows
from experiments.runtimes import audit_rows, cold_rows, loader_rows, runtime_rows, shelf_rows
from experiments.scale import scale_rows, workbook_rows
from experiments.serving import detector_rows, endurance_rows, throughput_rows
from experiments.step_speed import stage2_rows, stage3_rows
from experiments.timing import Rows, race, row


def embedding_rows(ckpt: Path, folder: str) -> Rows:
    record = read_record(ckpt)
    name, files = record["settings"]["backbone"], [f"{folder}/{i}.jpg" for i in range(32)]
    crops = load_crops(Path(record["data"]), [])["train"]
    for crop, file in zip(crops[:: len(crops) // 32], files, strict=False):
        Image.open(crop.path).convert("RGB").resize((2000, 2000), Image.Resampling.BICUBIC).save(file, quality=92)
    model = transformers.AutoModel.from_pretrained(name).to(choose_device())
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    square = torch.randn(2048, 2048)
    for size in dict.fromkeys([record["preprocessing"]["size"], 224]):
        embedder = load_model(name, size).embedder()

        @torch.no_grad()
        def library(_: int, size: int = size, chunk: int = embedder.halves.chunk) -> None:
            for part in batches(files, chunk):
                inputs = processor(
                    [Image.open(f) for f in part], size={"shortest_edge": size}, crop_size=size, return_tensors="pt"
                )
                model(**inputs.to(model.device)).pooler_output.cpu()

        def ours(_: int, embedder: Embedder = embedder) -> None:
            embedder.embed(files)

        seconds = race(ours=ours, library=library, matmul=lambda _: square @ square)
        yield row(
            f"Embedding 2,000 px JPEGs at {size} px, images/s", 32, seconds["ours"], seconds["library"], "transformers"
        )
        config = model.config
        tokens, width = (size // config.patch_size) ** 2 + 1, config.hidden_size
        per_image = config.num_hidden_layers * tokens * width * (24 * width + 4 * tokens) - 16 * (tokens - 1) * width**2
        rate, peak = 32 * per_image / seconds["ours"] / 1e9, 2 * 2048**3 / seconds["matmul"] / 1e9
        yield ["The same, GFLOP/s", f"{rate:.0f}", f"{peak:.0f} (matrix multiply)", f"{rate / peak:.0%}"]


def search_rows() -> Rows:
    generator = torch.Generator().manual_seed(0)
    catalog, queries = (normalize(torch.randn(count, 768, generator=generator)) for count in (409_891, 512))
    owner = np.sort(np.random.default_rng(0).integers(45_243, size=len(catalog)))
    flat = import_extra("faiss", "peers").IndexFlatIP(768)
    flat.add(catalog.numpy())
    enough = int(np.sort(np.bincount(owner))[-4:].sum()) + 1  # images that are sure to span five products

    def with_faiss(part: torch.Tensor) -> list[list[int]]:
        return [list(dict.fromkeys(found))[:5] for found in owner[flat.search(part.numpy(), enough)[1]].tolist()]

    assert with_faiss(queries[:32]) == search(queries[:32], catalog, owner).products.tolist()
    seconds = race(ours=lambda _: search(queries, catalog, owner), faiss=lambda _: with_faiss(queries))
    yield row("Top-5 products of 409,891 x 768, queries/s", len(queries), seconds["ours"], seconds["faiss"], "faiss")


def start_up_rows() -> Rows:
    def run(*args: str) -> Callable[[int], object]:
        return lambda _: subprocess.run([sys.executable, *args], check=True, capture_output=True)

    seconds = race(ours=run("recognize.py", "predict", "--help"), torch=run("-c", "import torch"))
    ours, theirs = seconds["ours"], seconds["torch"]
    yield [
        "recognize.py predict --help, seconds",
        f"{ours:.2f}",
        f"{theirs:.2f} (import torch)",
        f"{theirs / ours:.1f}x",
    ]


SETS = "avx", "amx", "fma", "neon", "sve", "bf16"  # the instruction sets that matter
NEEDS = {  # each part of the benchmark, and the flags without which it is left out
    "runtimes": ["best", "fast", "drinks", "distractors"],
    "shelf": ["fast", "drinks", "detector"],
    "rounding": ["best", "drinks"],
    "accuracy": ["tested"],
    "interfaces": ["fast", "drinks", "distractors", "detector"],
    "audit": ["fast", "drinks", "detector", "shelf"],
    "memory": ["stage1", "detector", "shelf"],
    "page": [],
    "gpu": ["gpu_backbone", "gpu_data"],
    "gpu-detector": ["gpu_backbone", "detector", "shelf"],
    "loader": ["best", "drinks", "distractors"],
    "cold": ["grozi", "distractors"],
    "stage2": ["stage1"],
    "stage3": ["stage2"],
    "embedding": ["stage1"],
    "search": [],
    "scale": [],
    "workbook": [],
    "start": [],
    "detector": ["detector", "shelf"],
    "service": ["stage1"],
    "best": ["best"],
    "endurance": ["stage1"],
}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--stage1", type=Path, metavar="enc1.pt", help="with a DINO backbone")
    parser.add_argument("--stage2", type=Path, metavar="enc2.pt")
    parser.add_argument("--best", type=Path, metavar="enc3.pt", help="of --preset best")
    parser.add_argument("--fast", type=Path, metavar="enc3.pt", help="of --preset fast")
    parser.add_argument("--tested", type=Path, nargs="+", metavar="enc3.pt", help="each is scored on its own data")
    parser.add_argument("--earlier", type=Path, metavar="DIR", help="a checkout, with its enc3.pt and detector.pt")
    for name in ("drinks", "distractors", "grozi"):
        parser.add_argument(f"--{name}", type=Path, metavar="DIR")
    parser.add_argument("--detector", type=Path, metavar="detector.pt")
    parser.add_argument("--shelf", type=Path, metavar="PHOTO", help="it is scaled to 12 megapixels")
    parser.add_argument("--gpu-backbone", metavar="NAME", help="a SigLIP, for the rows on a GPU")
    parser.add_argument("--gpu-data", type=Path, metavar="DIR", help="whose packshots it embeds")
    parser.add_argument("--only", nargs="+", choices=NEEDS, default=list(NEEDS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CAT2REAL_CACHE"] = folder
        parts = dict(
            runtimes=runtime_rows(args.best, args.fast, args.drinks, args.distractors, Path(folder)),
            shelf=shelf_rows(args.fast, args.drinks, args.detector, args.earlier, Path(folder, "shelf")),
            rounding=rounding_rows(args.best, args.drinks, Path(folder)),
            accuracy=accuracy_rows(args.tested),
            interfaces=interface_rows(args.fast, args.drinks, args.distractors, args.detector, Path(folder, "ways")),
            audit=audit_rows(args.fast, args.drinks, args.detector, args.shelf, Path(folder, "audit")),
            memory=memory_rows(args.stage1, args.detector, args.shelf, Path(folder, "memory")),
            page=page_rows(Path(folder, "page")),
            gpu=gpu_rows(args.gpu_backbone, args.gpu_data),
            loader=loader_rows(args.best, args.drinks, args.distractors, Path(folder)),
            cold=cold_rows(args.grozi, args.distractors, Path(folder, "cold")),
            stage2=stage2_rows(args.stage1, folder),
            stage3=stage3_rows(args.stage2, folder),
            embedding=embedding_rows(args.stage1, folder),
            search=search_rows(),
            scale=scale_rows(Path(folder)),
            workbook=workbook_rows(Path(folder)),
            start=start_up_rows(),
            detector=detector_rows(args.detector, args.shelf, Path(folder)),
            service=throughput_rows("DINOv2-S", args.stage1, Path(folder, "small"), 1024),
            best=throughput_rows("best", args.best, Path(folder, "best"), 128),
            endurance=endurance_rows(args.stage1, Path(folder, "endurance")),
        )
        parts["gpu-detector"] = gpu_detector_rows(args.detector, args.shelf)
        wanted = [name for name in args.only if all(getattr(args, flag) for flag in NEEDS[name])]
        has = [name for name, value in torch.cpu.get_capabilities().items() if value is True and name.startswith(SETS)]
        print(f"{torch.get_num_threads()} threads, with {', '.join(sorted(has))}\n")
        print(table(["measure", "cat2real", "baseline", "ratio"], [r for name in wanted for r in parts[name]]))


if __name__ == "__main__":
    run_command(main)

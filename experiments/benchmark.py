"""Speed and memory, beside the baselines, in one run. Needs `pip install ".[peers]"`.

Reads a stage 1 checkpoint (Grocery's) and a stage 2 checkpoint of data with several views (GroZi's).

    python -m experiments.benchmark --stage1 runs/grocery/enc1.pt --stage2 runs/grozi/enc2.pt
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from cache import Embedder
from cli import import_extra, new_parser, run_command, table
from common import rank_products
from encoder import load_backbone
from experiments.scale import scale_rows
from experiments.step_speed import stage2_rows, stage3_rows
from experiments.timing import Rows, race, row
from images import Picture
from runs import Run
from settings import stage_parser
from streams import batches


def embedding_rows(ckpt: Path, folder: str) -> Rows:
    run = Run(2, stage_parser(2, "").parse_args(["--ckpt", str(ckpt), "--out", folder]))
    name, files = run.settings.backbone, [f"{folder}/{i}.jpg" for i in range(32)]
    for crop, file in zip(run.crops[:: len(run.crops) // 32], files, strict=False):
        Image.open(crop.path).convert("RGB").resize((2000, 2000), Image.Resampling.BICUBIC).save(file, quality=92)
    model = transformers.AutoModel.from_pretrained(name).to(run.encoder.device)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    square = torch.randn(2048, 2048)
    for size in dict.fromkeys([run.encoder.size, 224]):
        embedder = Embedder(load_backbone(name, size))

        @torch.no_grad()
        def library(_: int, size: int = size, chunk: int = embedder.chunk) -> None:
            for part in batches(files, chunk):
                inputs = processor(
                    [Image.open(f) for f in part], size={"shortest_edge": size}, crop_size=size, return_tensors="pt"
                )
                model(**inputs.to(model.device)).pooler_output.cpu()

        def ours(_: int, embedder: Embedder = embedder) -> None:
            embedder.embed([Picture(file) for file in files])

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

    assert with_faiss(queries[:32]) == rank_products(queries[:32], catalog, owner).products.tolist()
    seconds = race(ours=lambda _: rank_products(queries, catalog, owner), faiss=lambda _: with_faiss(queries))
    yield row("Top-5 products of 409,891 x 768, queries/s", len(queries), seconds["ours"], seconds["faiss"], "faiss")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--stage1", type=Path, required=True, metavar="enc1.pt", help="with a DINO backbone")
    parser.add_argument("--stage2", type=Path, required=True, metavar="enc2.pt")
    parser.add_argument("--only", nargs="+", choices=["stage2", "stage3", "embedding", "search", "scale"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CAT2REAL_CACHE"] = folder
        parts = dict(
            stage2=stage2_rows(args.stage1, folder),
            stage3=stage3_rows(args.stage2, folder),
            embedding=embedding_rows(args.stage1, folder),
            search=search_rows(),
            scale=scale_rows(Path(folder)),
        )
        print(
            table(["measure", "cat2real", "baseline", "ratio"], [r for name in args.only or parts for r in parts[name]])
        )


if __name__ == "__main__":
    run_command(main)

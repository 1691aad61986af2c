"""Speed and memory, beside the baselines, in one run. Needs `pip install ".[peers]"`.

Reads a stage 1 checkpoint (Grocery's) and a stage 2 checkpoint of data with several views (GroZi's).

    python -m experiments.benchmark --stage1 runs/grocery/enc1.pt --stage2 runs/grozi/enc2.pt
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

import stage2
import stage3
from cache import Embedder
from cli import import_extra, new_parser, run_command, table
from common import Draw, Triplet, View, rank_products
from encoder import load_backbone
from experiments.scale import scale_rows
from fast import fast_step
from images import Picture
from runs import Run
from settings import stage_parser
from similarities import read_similarities
from steps import distinct_views, make_triplets, plain_step, summed_loss
from streams import batches, in_threads
from training import State, make_optimizer, update

Rows = Iterator[list[str]]
STEPS = 6


def race(**contenders: Callable[[int], object]) -> dict[str, float]:
    """Seconds for a round of each. They take turns, so that all meet the same noise; round 0 warms up."""
    seconds = dict.fromkeys(contenders, 0.0)
    for i in range(STEPS + 1):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender(i)
            seconds[name] += (time.perf_counter() - start) / STEPS if i else 0
    return seconds


def row(measure: str, count: int, ours: float, theirs: float, baseline: str) -> list[str]:
    return [measure, f"{count / ours:.1f}", f"{count / theirs:.1f} ({baseline})", f"{theirs / ours:.2f}x"]


class Trainer:
    """A stage's real run, and the same backbone as transformers runs it, with the same frozen layers."""

    def __init__(self, script: Any, stage: int, ckpt: Path, out: str, *flags: str) -> None:
        self.run = run = Run(stage, stage_parser(stage, "").parse_args(["--ckpt", str(ckpt), "--out", out, *flags]))
        similar = read_similarities(run)
        run.filter_crops(similar.scores.max(axis=1))
        draw, size = script.sample(run, similar, np.random.default_rng(0)), run.settings.step_size
        self.draws = [Draw(*(column[i * size : (i + 1) * size] for column in draw)) for i in range(STEPS + 1)]
        self.optimizer, self.uncached, self.active = make_optimizer(run), Embedder(run.encoder), list[float]()
        # The stage before has met every unaugmented image, and left its frozen half in the cache.
        run.embedder.embed(run.catalog.images + [run.queries[q] for d in self.draws for q in d.queries])
        self.model = type(run.encoder.model)(run.encoder.model.config).to(run.encoder.device).eval()
        self.model.load_state_dict(run.encoder.model.state_dict())
        for name, weights in self.model.named_parameters():
            weights.requires_grad_(name in run.encoder.trainable())
        self.their_optimizer = torch.optim.AdamW([w for w in self.model.parameters() if w.requires_grad], 0, fused=True)

    def ours(self, step: Any, embedder: Embedder, draw: Draw, i: int) -> None:
        totals = step(embedder, make_triplets(self.run, draw, i), self.run.settings)
        self.active.append(float(totals[2] / totals[0]))
        update(self.run, self.optimizer, State(), totals, schedule=0)  # rate 0: all keep the same weights

    def encode(self, views: Sequence[View]) -> Tensor:
        encoder, parts = self.run.encoder, []
        for chunk in batches(in_threads(self.uncached.fetch, views, self.uncached.workers), self.uncached.chunk):
            pixels = torch.from_numpy(np.stack([array for *_, array in chunk])).to(encoder.device)
            with encoder.mixed_precision():
                parts.append(self.model((pixels.permute(0, 3, 1, 2) - encoder.mean) / encoder.std).pooler_output)
        return normalize(torch.cat(parts).float())

    def theirs(self, draw: Draw, i: int, library_loss: Any = None) -> None:
        triplets: list[Triplet] = make_triplets(self.run, draw, i)
        views = distinct_views(triplets)  # the baselines also encode a recurring image once
        vectors = self.encode(views)
        if library_loss:
            places = torch.tensor([[views.index(view) for view in t.views()] for t in triplets], device=vectors.device)
            library_loss(vectors, indices_tuple=tuple(places.T)).backward()
        else:
            (summed_loss(triplets, views, vectors, self.run.settings)[0] / len(triplets)).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.their_optimizer.step()
        self.their_optimizer.zero_grad()

    def choose_in_full(self, draw: Draw) -> Draw:
        """Stage 3's choice, with each distinct candidate going through the whole network."""
        embedder = self.run.embedder
        embedder.embed = torch.no_grad()(lambda pictures: self.encode(list(map(View, pictures))).cpu())  # type: ignore
        chosen = stage3.nearest_views(self.run, draw)
        del embedder.embed
        return chosen


def stage2_rows(ckpt: Path, folder: str) -> Rows:
    losses, distances, reducers = (
        import_extra(f"pytorch_metric_learning.{name}", "peers") for name in ("losses", "distances", "reducers")
    )
    t = Trainer(stage2, 2, ckpt, folder)
    loss = losses.TripletMarginLoss(
        t.run.settings.margin, distance=distances.LpDistance(power=2), reducer=reducers.MeanReducer()
    )
    seconds = race(
        ours=lambda i: t.ours(fast_step, t.run.embedder, t.draws[i], i),
        uncached=lambda i: t.ours(fast_step, t.uncached, t.draws[i], i),
        all_active=lambda i: t.ours(plain_step, t.run.embedder, t.draws[i], i),  # its cost is the same for any share
        plain=lambda i: t.theirs(t.draws[i], i),
        library=lambda i: t.theirs(t.draws[i], i, loss),
    )
    size, measure = t.run.settings.step_size, f"Stage 2, triplets/s, {np.mean(t.active):.0%} active"
    yield row(measure, size, seconds["ours"], seconds["plain"], "plain loop")
    yield row(measure, size, seconds["ours"], seconds["library"], "pytorch-metric-learning")
    yield row("The same with --cache-gb 0", size, seconds["uncached"], seconds["plain"], "plain loop")
    yield row(
        "The step taken when every triplet is active", size, seconds["all_active"], seconds["plain"], "plain loop"
    )


def stage3_rows(ckpt: Path, folder: str) -> Rows:
    t = Trainer(stage3, 3, ckpt, folder)
    seconds = race(
        ours=lambda i: t.ours(fast_step, t.run.embedder, stage3.nearest_views(t.run, t.draws[i]), i),
        plain=lambda i: t.theirs(t.choose_in_full(t.draws[i]), i),
    )
    measure = f"Stage 3, triplets/s, {np.mean(t.active):.0%} active"
    yield row(measure, t.run.settings.step_size, seconds["ours"], seconds["plain"], "candidates in full")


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
    assert (flat.search(queries[:32].numpy(), 1)[1] == rank_products(queries[:32], catalog, owner, 1).images).all()
    enough = int(np.sort(np.bincount(owner))[-4:].sum()) + 1  # images that are sure to span five products
    seconds = race(
        ours=lambda _: rank_products(queries, catalog, owner), faiss=lambda _: flat.search(queries.numpy(), enough)
    )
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

"""The benchmark's rows on what the speed costs: test top-1 in each arithmetic, and of `fast` against `best`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

import evaluate
from cat2real.data.loading import load_data
from cat2real.data.pictures import Picture
from cat2real.evaluation.models import Scoring, score_model
from cat2real.model.checkpoints import load_model, read_record
from cat2real.training.selection import sample_of
from experiments.runtimes import EACH, EXACT, ROUNDED, Network, peers, plain_pixels
from experiments.timing import Rows
from experiments.variants import data_folder


def top1_of(ckpt: Path, arithmetic: str) -> float:
    """On the data that it was trained on."""
    model, scoring = load_model(ckpt), Scoring(evaluate.rank_products, evaluate.score)
    data = load_data(Path(model.record["data"]))
    return score_model(str(ckpt), model, data, "test", scoring, arithmetic=arithmetic).figures["top1"]


def top1_row(measure: str, ours: float, theirs: float, baseline: str) -> list[str]:
    return [measure, f"{ours:.1f}", f"{theirs:.1f} ({baseline})", f"{ours - theirs:+z.1f}"]


def accuracy_rows(checkpoints: Sequence[Path]) -> Rows:
    scores = {}
    for ckpt in checkpoints:
        record = read_record(ckpt)
        data, preset = Path(record["data"]).name, record["preset"]
        scores[data, preset] = top1_of(ckpt, "auto")
        yield top1_row(f"Top-1 of `{preset}` on {data}", scores[data, preset], top1_of(ckpt, "fp32"), "fp32")
    for (data, preset), score in scores.items():
        if preset == "fast" and (data, "best") in scores:
            yield top1_row(f"Top-1 of `fast` on {data}", score, scores[data, "best"], "`best`")


def rounding_rows(best: Path, drinks: Path, folder: Path) -> Rows:
    """Top-1 of the backbone's own vectors on the test boxes, in our arithmetic and in OpenVINO's own int8."""
    catalog, _, boxes = load_data(data_folder("drinks+indexed", {"drinks": drinks.resolve()}, folder))
    backbone = load_model(best, device="cpu").embedder().encoder.backbone
    samples = sample_of(boxes["train"], EACH) + sample_of(catalog.images, EACH)
    networks = peers(best, folder, np.concatenate(list(plain_pixels(samples, backbone.size))))

    def vectors_of(network: Network, pictures: list[Picture]) -> Tensor:
        whole_batches = pictures + pictures[: -len(pictures) % 8]
        vectors = np.concatenate([network(pixels) for pixels in plain_pixels(whole_batches, backbone.size)])
        return normalize(torch.from_numpy(vectors[: len(pictures)]))

    def ours(pixels: np.ndarray) -> np.ndarray:
        return backbone.pool(backbone.through(backbone.model.embeddings(torch.from_numpy(pixels)), 0)).numpy()

    crops, top1 = {}, {}
    for name, network in {"ours": ours, EXACT: networks[EXACT], ROUNDED: networks[ROUNDED]}.items():
        crops[name] = vectors_of(network, boxes["test"])
        nearest = (crops[name] @ vectors_of(network, catalog.images).T).argmax(dim=1)
        top1[name] = 100 * np.mean(catalog.owner[nearest] == catalog.labels(boxes["test"]))
    for name in (EXACT, ROUNDED):
        yield top1_row("Top-1 of the backbone alone on drinks", top1["ours"], top1[name], name)
    own, theirs = (torch.cosine_similarity(crops[EXACT], crops[name]).mean() for name in ("ours", ROUNDED))
    yield ["Cosine with the exact vectors", f"{own:.3f}", f"{theirs:.3f} ({ROUNDED})", ""]

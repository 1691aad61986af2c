"""The files ps*.npz and is*.npz, which one stage leaves for the next."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cli import leader, note, whole_file
from common import image_similarity, neighbor_count, product_similarity
from encoder import fingerprint
from runs import Run

VERSION = 1


class Similarities(NamedTuple):
    neighbors: np.ndarray  # PS: [products, N] product numbers, nearest first
    scores: np.ndarray  # IS: [crops, views], in the order of Catalog.views

    def best_view(self, queries: np.ndarray) -> np.ndarray:
        """Each query's best image, counted from the primary. A catalog query is that primary: 0."""
        views, is_crop = np.zeros_like(queries), queries < len(self.scores)
        views[is_crop] = self.scores.argmax(axis=1)[queries[is_crop]]
        return views


def read_similarities(run: Run) -> Similarities:
    """Those of the checkpoint that the run starts from."""
    stage, tie = run.parent["stage"], tie_to(run)
    for folder in (run.args.ckpt.parent, run.out):
        if found := read(folder, stage, tie):
            return found
    note(f"ps{stage}.npz and is{stage}.npz are missing or stale for this checkpoint and data: recomputing them")
    return compute(run, stage, tie)


def write_similarities(run: Run) -> None:
    """Those of the weights that the run has ended with."""
    if not read(run.out, run.stage, tie := tie_to(run)):
        compute(run, run.stage, tie)


def tie_to(run: Run) -> str:
    n = neighbor_count(len(run.catalog.ids), run.settings.neighbors)
    return fingerprint([], [run.encoder.fingerprint(), run.data_fingerprint, n])


def read(folder: Path, stage: int, tie: str) -> Similarities | None:
    with suppress(Exception), np.load(folder / f"ps{stage}.npz") as ps, np.load(folder / f"is{stage}.npz") as own:
        if all(file["fingerprint"] == tie and file["version"] == VERSION for file in (ps, own)):
            return Similarities(ps["neighbors"], own["scores"])
    return None


def compute(run: Run, stage: int, tie: str) -> Similarities:
    catalog, labels = run.catalog, run.labels[: len(run.crops)]
    images = run.embed(catalog.images, "PS")
    n = neighbor_count(len(catalog.ids), run.settings.neighbors)
    neighbors, neighbor_scores = product_similarity(images[catalog.primary], n)
    scores = image_similarity(run.embed(run.crops, "IS"), labels, images, catalog)
    if leader():
        table_rows = np.array([image.row for image in catalog.images], np.int32)
        rows = table_rows.take(catalog.primary[labels, None] + np.arange(scores.shape[1]), mode="clip")
        rows[np.isinf(scores)] = -1
        crop_rows = np.array([crop.row for crop in run.crops], np.int32)
        with whole_file(run.out / f"ps{stage}.npz") as path:
            np.savez(
                path,
                version=VERSION,
                fingerprint=tie,
                product_ids=catalog.ids,
                neighbors=neighbors,
                scores=neighbor_scores,
            )
        with whole_file(run.out / f"is{stage}.npz") as path:
            np.savez(path, version=VERSION, fingerprint=tie, query_rows=crop_rows, catalog_rows=rows, scores=scores)
    return Similarities(neighbors, scores)

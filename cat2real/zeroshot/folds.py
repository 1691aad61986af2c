"""The second paper's protocol: two folds of embedded photos, and the figures that come of them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cat2real.data.images.folders import locate
from cat2real.data.loading import Data
from cat2real.data.pictures import Picture
from cat2real.data.tables import find_table
from cat2real.data.tables.reading import Reading, read_text
from cat2real.data.tables.sheets import open_sheets
from cat2real.errors import UserError
from cat2real.evaluation.scores import as_hits, summarise
from cat2real.feedback import note
from cat2real.model.checkpoints import Model


class Fold(NamedTuple):
    name: str
    pictures: list[Picture]
    vectors: Tensor
    labels: np.ndarray  # class numbers; -1 for a photo that cannot be used
    trained_on: bool  # by one of the checkpoints

    def take(self, rows: np.ndarray) -> "Fold":
        return self._replace(
            pictures=[self.pictures[i] for i in rows], vectors=self.vectors[rows], labels=self.labels[rows]
        )

    def usable(self) -> "Fold":
        if not (self.labels >= 0).any():
            raise UserError(f"this needs usable photos in the {self.name} split")
        return self.take(np.flatnonzero(self.labels >= 0))


def embed_folds(
    data: Data, classes: Sequence[str], models: Iterable[tuple[str, Model]], *speed: Any
) -> tuple[Fold, Fold]:
    """Train and test. Each backbone gives a unit vector, and these are joined into one. `speed` is for its embedder."""
    pictures, parts, trained = data.crops["train"] + data.crops["test"], [], set[Picture]()
    for name, model in models:
        parts.append(model.embedder(*speed).embed(pictures, name).vectors)
        trained.update(model.familiar(pictures))
    vectors, number = torch.cat(parts, dim=1) / len(parts) ** 0.5, {name: i for i, name in enumerate(classes)}
    labels = np.array([-1 if picture.problem else number[picture.product] for picture in pictures])

    def fold(name: str, rows: slice) -> Fold:
        return Fold(name, pictures[rows], vectors[rows], labels[rows], not trained.isdisjoint(pictures[rows]))

    cut = len(data.crops["train"])
    train, test = fold("train", slice(cut)), fold("test", slice(cut, None))
    if test.trained_on:
        raise UserError("a checkpoint was trained on photos of the test split, so that cannot be a test")
    if train.trained_on:
        note("a checkpoint was trained on the train split, so test -> train is left out")
    return train, test


def without_images(data: Data, root: Path, path: Path, reading: Reading) -> Data:
    """The "cleaned" variant. The file lists images, bare or in an image column."""
    if table := find_table(path, open_sheets(path, reading.encoding), ["image"], reading):
        names = [row.values["image"] for row in table.rows()]
    else:
        names = read_text(path, reading.encoding).splitlines()
    listed = {Path(locate(root, name.strip().strip('"'))).resolve() for name in names if name.strip()}
    if strangers := listed - {Path(p.path).resolve() for crops in data.crops.values() for p in crops}:
        raise UserError(
            f"{path}: {len(strangers)} images are not in the data, such as {min(strangers)}. "
            f"Give paths relative to {root}"
        )
    return data._replace(
        crops={s: [p for p in crops if Path(p.path).resolve() not in listed] for s, crops in data.crops.items()}
    )


def figures_of(method: str, runs: Sequence[tuple[Fold, np.ndarray]], categories: dict[str, str]) -> dict[str, Any]:
    """The figures for one method, from (scored fold, ranked classes) for each direction and seed."""
    figures: dict[str, list[dict[str, Any]]] = {"test": [], "train": []}
    for fold, ranked in runs:
        found = ranked == fold.labels[:, None]
        hits = as_hits(found[:, 0], found.any(axis=1))
        figures[fold.name].append(summarise(hits, [p.product for p in fold.pictures], categories))
    every = [run["top1"] for run in figures["test"] + figures["train"]]
    return {
        "method": method,
        **over_seeds(figures["test"]),
        "mean": float(np.mean(every)),
        "std": float(np.std(every, ddof=1)) if len(every) > 1 else 0.0,  # over n - 1, as in the paper
        "runs": len(every),
        "test_to_train": over_seeds(figures["train"])["top1"] if figures["train"] else None,
    }


def over_seeds(values: list[Any]) -> Any:
    """The mean of each figure, however deep it lies."""
    first = values[0]
    if isinstance(first, dict):
        return {key: over_seeds([value[key] for value in values]) for key in first}
    return np.mean(values, axis=0).tolist() if isinstance(first, float | list) else first

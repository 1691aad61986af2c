"""Fit the usual weights of cat2real/model/open_set.py, which reject with no labels. No test photo takes part.

Give indexes of several models and data sets, each followed by its table of labelled boxes or crops. The validation
rows are used; of a table with no splits, the first half of the photos. Each index is searched whole, and with only
two fifths of its products. The F1 of each row is under weights that were fitted without that row's table.

    python -m experiments.open_set norway.sqlite norway/boxes.csv cereals.sqlite cereals/boxes.csv ...
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from cat2real import Recognizer
from cat2real.commands.console import Parser, run_command, table
from cat2real.data.annotations import read_boxes
from cat2real.data.pictures import Picture
from cat2real.model.context import place_of, rows_by_photo
from cat2real.model.open_set import Weights, chances
from cat2real.recognition.decisions import LOOK_AT, evidence_of


class Trial(NamedTuple):
    name: str
    table: Path
    seen: np.ndarray
    photos: list[np.ndarray]
    is_right: np.ndarray
    is_unlisted: np.ndarray

    def f1(self, counted: np.ndarray) -> float:
        return float(200 * np.sum(counted & self.is_right) / (counted.sum() + np.sum(~self.is_unlisted)))


def validation_crops(path: Path) -> list[Picture]:
    rows = read_boxes(path, labelled=True)
    photos = sorted({row.name for row in rows})
    chosen = photos[: len(photos) // 2]
    return [row.picture for row in rows if row.values.get("split", "val" if row.name in chosen else "") == "val"]


def trials(index: Path, path: Path) -> list[Trial]:
    recognizer, crops = Recognizer(index, cache_gb=16), validation_crops(path)
    queries = recognizer.gallery.queries(recognizer.embedder.embed(crops, index.name).vectors)
    ids, places, found = list(recognizer.gallery.names), list(map(place_of, crops)), []
    for products in (ids, np.random.default_rng(0).permutation(ids)[: 2 * len(ids) // 5].tolist()):
        matches = recognizer.matches(queries, LOOK_AT, frozenset(products), places)
        seen = evidence_of(recognizer.gallery, matches, queries, places)
        is_right = np.array([own[0].product_id == crop.product for own, crop in zip(matches, crops, strict=True)])
        is_unlisted = ~np.isin([crop.product for crop in crops], products)
        photos = [rows for rows, _ in rows_by_photo(places)]
        found.append(Trial(f"{index.stem}, {len(products)} products", path, seen, photos, is_right, is_unlisted))
    return found


def fitted(some: list[Trial]) -> Weights:
    """Every trial that has both kinds counts alike, and within it the listed crops as much as the unlisted ones."""
    some = [trial for trial in some if trial.is_unlisted.any()]
    counts = [100 / np.where(t.is_unlisted, t.is_unlisted.sum(), np.sum(~t.is_unlisted)) for t in some]
    columns = zip(*((t.seen, t.is_right, t.is_unlisted) for t in some), strict=True)
    seen, is_right, is_unlisted = map(np.concatenate, columns)
    count = np.concatenate(counts)

    def regression(rows: np.ndarray) -> list[float]:
        model = LogisticRegression(C=1e6, fit_intercept=False, tol=1e-8, max_iter=1000)
        return model.fit(seen[rows], ~is_right[rows], sample_weight=count[rows]).coef_[0].tolist()

    return Weights(regression(~is_unlisted), regression(is_right | is_unlisted))


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("pairs", nargs="+", type=Path, metavar="INDEX TABLE")
    pairs = parser.parse_args().pairs
    every = [trial for pair in zip(pairs[::2], pairs[1::2], strict=True) for trial in trials(*pair)]
    rows = []
    for trial in every:
        weights = fitted([other for other in every if other.table != trial.table])
        counted = chances(trial.seen, trial.photos, weights).right >= 0.5
        right = 100 * float(trial.is_right[counted].mean())
        rows.append([trial.name, 100 * trial.is_unlisted.mean(), trial.f1(counted | True), trial.f1(counted), right])
    print(table(["index", "unlisted, %", "F1 counting every box", "F1", "counted rightly, %"], rows))
    print(*(f"{name}: {np.round(own, 2).tolist()}" for name, own in fitted(every)._asdict().items()), sep="\n")


if __name__ == "__main__":
    run_command(main)

"""recognize.py on Grocery's test photos: agreement with evaluate, "unknown", and labelled photos in the index.

python -m experiments.day_to_day --data data/grocery --ckpt runs/best/enc3.pt --without runs/unseen/enc3.pt
"""

import csv
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import evaluate
from cat2real.commands import recognize
from cat2real.commands.console import Parser, run_command, table
from cat2real.data.loading import load_data
from cat2real.evaluation.models import Scoring, score_model
from cat2real.evaluation.scores import interval
from cat2real.model.checkpoints import load_model
from experiments.variants import Rows, rows_of, write_rows


def with_interval(values: np.ndarray, products: np.ndarray, sign: str = "") -> str:
    low, high = interval(values, products.tolist())
    return f"{100 * values.mean():{sign}.1f} ({low:{sign}.1f} to {high:{sign}.1f})"


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--ckpt", type=Path, required=True, help="trained on all products")
    parser.add_argument("--without", type=Path, help="trained without those of unseen.txt, for a third row")
    parser.add_argument("--cache-gb", default="16")
    args = parser.parse_args()
    root, cache = args.data.resolve(), ["--cache-gb", args.cache_gb]
    catalog, queries = rows_of(root, "catalog.csv"), rows_of(root, "queries.csv")
    test = [row for row in queries if row["split"] == "test"]
    truth, unseen = np.array([row["product_id"] for row in test]), (root / "unseen.txt").read_text().split()
    checkpoint = load_model(args.ckpt)
    tuned, frozen = ["--ckpt", str(args.ckpt)], ["--backbone", checkpoint.record["settings"]["backbone"]]

    def predict(flags: list[str], products: Rows, crops: Rows) -> np.ndarray:
        """Each test photo's status and product, from a new index. Validation crops calibrate it."""
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            write_rows(Path(folder, "catalog.csv"), products)
            write_rows(Path(folder, "queries.csv"), crops)
            index = ["--index", f"{folder}/index", *cache]
            recognize.main(["index", *flags, "--data", folder, *index])
            recognize.main(["predict", *index, *(row["image"] for row in test), "--out", f"{folder}/out.csv"])
            with open(f"{folder}/out.csv", encoding="utf-8") as file:
                return np.array([(row["status"], row["product_id"]) for row in csv.DictReader(file)]).T

    rows = []
    indexes = [("whole catalog", tuned, list[str]()), ("unseen.txt absent", tuned, unseen)]
    if args.without:
        indexes.append(("unseen.txt absent, and never trained on", ["--ckpt", str(args.without)], unseen))
    for name, model, absent in indexes:
        status, answers = predict(model, [row for row in catalog if row["product_id"] not in absent], queries)
        is_ok, indexed = status == "ok", ~np.isin(truth, absent)
        precision = with_interval((answers == truth)[is_ok], truth[is_ok])
        rows.append([name, precision, with_interval(is_ok[indexed], truth[indexed])])
        if not absent:
            data = load_data(root, splits=["test"])
            scoring = Scoring(evaluate.rank_products, evaluate.score)
            ranking = score_model("", checkpoint, data, "test", scoring, float(args.cache_gb)).ranking
            same = np.sum(np.array(data.catalog.ids)[ranking.products[:, 0]] == answers)
            print(f"predict and evaluate agree on {same} of {len(test)} photos\n")
    print(table(["index, calibrated for 0.95", "precision", "coverage"], rows), end="\n\n", flush=True)

    photos: dict[str, Rows] = defaultdict(list)
    for row in queries:
        photos[row["product_id"]] += [row] * (row["split"] == "train")
    crops, rows = [crop for row in catalog[::2] for crop in photos[row["product_id"]][:5]], []
    has_photos = np.isin(truth, [crop["product_id"] for crop in crops])
    for name, model in (("frozen", frozen), ("tuned", tuned)):
        before, after = (predict([*model, "--photos", count], catalog, crops)[1] == truth for count in "05")
        gains = after.astype(int) - before
        rows.append([name, *(with_interval(gains[group], truth[group], "+") for group in (has_photos, ~has_photos))])
    print(table(["model", "gain of the products with five photos", "of the others"], rows))


if __name__ == "__main__":
    run_command(main)

"""recognize.py on Grocery's test photos: agreement with evaluate, "unknown", and prototypes.

python -m experiments.day_to_day --data data/grocery --ckpt runs/best/enc3.pt
"""

import csv
import sys
import tempfile
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np

import evaluate
from cat2real.commands import recognize
from cat2real.commands.console import Parser, run_command, table
from cat2real.data.loading import load_data
from cat2real.evaluation.models import score_model
from cat2real.model.checkpoints import load_model
from experiments.variants import rows_of, write_rows


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--ckpt", type=Path, required=True)
    parser.add_argument("--cache-gb", default="16")
    args = parser.parse_args()
    root, cache = args.data.resolve(), ["--cache-gb", args.cache_gb]
    catalog, queries = rows_of(root, "catalog.csv"), rows_of(root, "queries.csv")
    test = [row for row in queries if row["split"] == "test"]
    truth, unseen = np.array([row["product_id"] for row in test]), (root / "unseen.txt").read_text().split()
    checkpoint = load_model(args.ckpt)
    tuned, frozen = ["--ckpt", str(args.ckpt)], ["--backbone", checkpoint.record["settings"]["backbone"]]

    def predict(
        flags: list[str], products: list[dict[str, str]], crops: list[dict[str, str]] | None = None
    ) -> np.ndarray:
        """Each test photo's (accepted, product), from a new index. With no `crops` to enrol, it is calibrated."""
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            write_rows(Path(folder, "catalog.csv"), products)
            write_rows(Path(folder, "queries.csv"), crops or queries)
            index = ["--index", f"{folder}/index", *cache]
            recognize.main(["index", *flags, "--data", folder, *index])
            if crops is None:
                recognize.main(["calibrate", "--data", folder, *index])
            recognize.main(["predict", *index, *(row["image"] for row in test), "--out", f"{folder}/out.csv"])
            with open(f"{folder}/out.csv", encoding="utf-8") as file:
                return np.array([(row["status"], row["product_id"]) for row in csv.DictReader(file)]).T

    rows = []
    for name, absent in (("whole catalog", []), ("unseen.txt absent", unseen)):
        status, answers = predict(tuned, [row for row in catalog if row["product_id"] not in absent])
        accepted = status == "ok"
        rows.append(
            [name, 100 * np.mean((answers == truth)[accepted]), 100 * np.mean(accepted[~np.isin(truth, absent)])]
        )
        if not absent:
            data = load_data(root, splits=["test"])
            ranking = score_model("", checkpoint, data, "test", evaluate.score, float(args.cache_gb)).ranking
            same = np.sum(np.array(data.catalog.ids)[ranking.products[:, 0]] == answers)
            print(f"predict and evaluate agree on {same} of {len(test)} photos\n")
    print(table(["index, calibrated for 0.95", "precision", "coverage"], rows), end="\n\n")

    enrolled, rows = [row["product_id"] for row in catalog[::2]], []
    crops, has_photos = [row for row in queries if row["product_id"] in enrolled], np.isin(truth, enrolled)
    for name, model in (("frozen", frozen), ("tuned", tuned)):
        for kind, photos in (("none", "0"), ("plain", "5"), ("corrected", "5")):
            with (
                patch("cat2real.recognition.gallery.among_packshots", lambda means, *_: means)
                if kind == "plain"
                else nullcontext()
            ):
                right = predict([*model, "--photos", photos], catalog, crops)[1] == truth
            rows.append([name, kind, 100 * right[has_photos].mean(), 100 * right[~has_photos].mean()])
    print(table(["model", "prototypes", "top-1, products with 5 photos", "top-1, the others"], rows))


if __name__ == "__main__":
    run_command(main)

"""Counting real shelves: `recognize.py setup` from what a user may have, and `evaluate.py --index` on the true boxes.

Each row's figures go to experiments/results/counting.json as they come. Any detector will do, since none is run.

    python -m experiments.counting --norway DIR --cereals DIR --drinks DIR --detector detector.pt
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import evaluate
from cat2real.commands import recognize
from cat2real.commands.console import Parser, run_command, table
from cat2real.data.writing import write_json
from experiments.variants import data_folder

RESULTS = Path(__file__).parent / "results" / "counting.json"
FIGURES = "top1", "facings_f1", "facings_precision", "facings_recall", "precision", "coverage"
ROWS = {  # the data (see variants.py), whether setup is given the training photos' boxes, and the preset
    "norway, packshots alone": ("norway+bare", False, "best"),
    "cereals, packshots alone": ("cereals", False, "best"),
    "norway, with photos": ("norway+bare", True, "best"),
    "norway, with photos and labels": ("norway+withheld", True, "best"),
    "drinks, with labels": ("drinks+indexed", False, "best"),
    "fast on norway, with photos and labels": ("norway+withheld", True, "fast"),
    "fast on drinks, with labels": ("drinks+indexed", False, "fast"),
}


def main() -> None:
    parser = Parser(__doc__)
    for name in ("norway", "cereals", "drinks"):
        parser.add_argument(f"--{name}", type=Path, metavar="DIR", help="rows whose data is not given are skipped")
    parser.add_argument("--detector", type=Path, required=True, metavar="FILE")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the rows whose name contains this")
    parser.add_argument("--work", type=Path, default=Path("runs/counting"))
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    roots = {name: path.resolve() for name in ("norway", "cereals", "drinks") if (path := getattr(args, name))}

    def saved() -> dict[str, dict[str, float]]:
        return json.loads(args.results.read_text()) if args.results.exists() else {}

    for name, (data, has_photos, preset) in ROWS.items():
        if args.only in name and name not in saved() and (root := roots.get(data.partition("+")[0])):
            out, boxes = args.work / name.replace(",", "").replace(" ", "-"), ["--boxes", root / "boxes.csv"]
            given = ["--data", data_folder(data, roots, args.work), "--detector", args.detector, *boxes * has_photos]
            subset = ["--subset", root / "unseen.txt"] * (root / "unseen.txt").exists()
            outputs = ["--brief", "--json", out / "test.json", "--report", out / "test.html"]
            with redirect_stdout(sys.stderr):
                recognize.main(["setup", *map(str, [*given, "--preset", preset, "--out", out])])
                evaluate.main([*map(str, ["--index", out / "catalog.sqlite", *boxes, *subset, *outputs])])
            figures = json.loads((out / "test.json").read_text())
            kept = {key: figures[key] for key in FIGURES} | {"unseen.txt": figures.get("subset", {}).get("top1")}
            write_json(args.results, saved() | {name: {k: round(v, 2) for k, v in kept.items() if v is not None}})
    columns = [*FIGURES, "unseen.txt"]
    print(table(["row", *columns], ([name, *(row.get(c, "") for c in columns)] for name, row in saved().items())))


if __name__ == "__main__":
    run_command(main)

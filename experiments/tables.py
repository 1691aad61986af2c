"""The first paper's tables, and our recipes, through the real scripts.

Each row's figures go to experiments/results/TABLE.json as they come, so the command resumes.

    python -m experiments.tables table3 --norway data/norway
"""

import json
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import evaluate
import stage1
import stage2
import stage3
from cat2real.commands.console import Parser, run_command, table
from cat2real.data.writing import write_json
from common import PRESETS
from experiments.variants import data_folder

RESULTS = Path(__file__).parent / "results"
SIGLIP, DINO = f"--backbone {PRESETS['best']['backbone']}", "--backbone facebook/dinov2-small"
# The cached small setting: the paper's stages and loss, on the attention of SigLIP's pooling head.
SMALL = "--train-blocks 0 --head attention --base-rate 1.2e-3 --copies 4 --augment 0 --augment-crops 0 --epochs 1"
PAPER, UNSEEN = f"{SIGLIP} {SMALL} --correction off", "--exclude-products unseen.txt"


class Row(NamedTuple):
    name: str
    data: str  # one of SOURCES, perhaps with variants: see variants.py
    stages: tuple[str, ...]  # each stage's flags; none for a frozen model
    frozen: str = ""
    seeds: int = 1
    test: str = ""  # the data to score on, if another


def three(first: str, second: str = "", third: str = "") -> tuple[str, ...]:
    return first, second, third


ABLATIONS = {
    "Full method": three(PAPER),
    "Stage 1 checkpoint": (PAPER,),
    "Stage 2 checkpoint": (PAPER, ""),
    "Stage 1, three times as long": (f"{PAPER} --epochs 3",),
    "No low-quality filter": three(PAPER, "--drop-share 0"),
    "No similar-product selection": three(PAPER, "--negative-products random"),
    "4 selected negatives": three(PAPER, "--negatives 4"),
}
BASES = {"grocery": "", "grozi": UNSEEN}
SOURCES = (*BASES, "norway", "distractors")
BEST, FAST, LARGE = "--preset best", "--preset fast", "grozi+distractors"
MINING = f"{BEST} {UNSEEN} --pull 0 --crowding 0.55"
MODELS = {  # each with its recipe
    "DINOv2-S 56": (f"{DINO} --size 56", "--epochs 1 --correction off"),
    "DINOv2-S 112": (f"{DINO} --size 112", "--epochs 1 --correction off"),
    "SigLIP 2, small setting": (SIGLIP, PAPER.removeprefix(SIGLIP)),
}
TABLES = {
    "table1": [
        row
        for name, (model, recipe) in MODELS.items()
        for row in (
            Row(f"{name}, frozen", "norway", (), model),
            Row(f"{name}, tuned", "norway", three(f"{model} {recipe}")),
        )
    ],
    "table2": [
        Row("All products", "norway", three(PAPER)),
        Row("unseen.txt excluded", "norway", three(f"{PAPER} {UNSEEN}")),
        *(Row("Fewer products", f"norway+{part}", three(PAPER), test="norway") for part in ("half", "quarter")),
    ],
    "table3": [Row(name, "norway", stages, seeds=3) for name, stages in ABLATIONS.items()],
    "best": [
        Row("best", LARGE, three(f"{BEST} {UNSEEN}")),
        Row("with mining", LARGE, three(MINING), seeds=3),
        Row("without mining", LARGE, three(f"{MINING} --negative-products random"), seeds=3),
        Row("best", "grozi", three(f"{BEST} {UNSEEN}")),
        Row("best, distractors only searched", "grozi", three(f"{BEST} {UNSEEN}"), test=LARGE),
        Row("best", "grocery", three(BEST)),
        Row("best, unseen.txt excluded", "grocery", three(f"{BEST} {UNSEEN}")),
        *(Row("best", f"grocery+{variant}", three(BEST)) for variant in ("unlabelled", "unlabelled+missing")),
        *(Row("best", f"grocery+{variant}", three(BEST)) for variant in ("catalog", "catalog+missing", "twenty")),
        *(Row("SigLIP 2, frozen", data, (), f"--backbone {PRESETS['best']['backbone']}") for data in BASES),
    ],
    "fast": [
        *(Row("fast", data, three(f"{FAST} {base}")) for data, base in BASES.items()),
    ],
    "default": [Row("no preset", "grozi", three(UNSEEN))],
}


def run_row(row: Row, seed: int, roots: dict[str, Path], work: Path, extra: list[str]) -> dict[str, Any]:
    """A stage's folder is named by all the flags that lead to it, so rows share what they can."""
    data, out, model = data_folder(row.data, roots, work), work / f"{row.data}-{seed}", row.frozen.split()
    for stage, (script, flags) in enumerate(zip((stage1, stage2, stage3), row.stages, strict=False), 1):
        out /= "_".join([f"stage{stage}", *flags.replace("--", "").replace("/", "-").split()])
        if not (out / f"enc{stage}.pt").exists():
            unlabelled = ["--unlabelled", str(data / "unlabelled")] if "unlabelled" in row.data else []
            source = model or ["--data", str(data), "--seed", str(seed), *unlabelled]
            script.main([*source, "--out", str(out), *flags.split(), *extra])
        model = ["--ckpt", str(out / f"enc{stage}.pt")]
    test = data_folder(row.test or row.data, roots, work)
    listed = (
        ["--subset", str(test / "unseen.txt")]
        if row.data.startswith(("grocery", "norway")) and "missing" not in row.data
        else []
    )
    scoring = [*listed, "--brief", "--json", str(out / "test.json")]
    evaluate.main([*model, "--data", str(test), *scoring, *extra])
    figures = json.loads((out / "test.json").read_text())
    kept = {key: figures[key] for key in ("top1", "top5", "macro_top1")}
    kept["low"], kept["high"] = figures["top1_interval"]
    kinds = ("seen", "unseen", "subset")  # the subset is unseen.txt
    kept |= {kind: figures[kind]["top1"] for kind in kinds if kind in figures}
    return {key: round(value, 2) for key, value in kept.items()}


def summary(results: dict[str, dict[str, float]]) -> str:
    """Mean ± standard deviation over seeds."""
    runs = defaultdict(list)
    for key, figures in results.items():
        runs[key.rpartition(", seed")[0]].append(figures)
    columns = list(dict.fromkeys(column for figures in results.values() for column in figures))

    def cell(values: list[float]) -> str:
        spread = f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else ""
        return f"{np.mean(values):.1f}{spread}" if values else ""

    return table(
        ["row", *columns],
        ([name, *(cell([f[c] for f in group if c in f]) for c in columns)] for name, group in runs.items()),
    )


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("table", choices=TABLES)
    for name in SOURCES:
        parser.add_argument(f"--{name}", type=Path, metavar="DIR", help="rows whose data is not given are skipped")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the rows whose name contains this")
    parser.add_argument("--work", type=Path, default=Path("runs/tables"), help="for checkpoints, 0.4 GB each")
    parser.add_argument("--results", type=Path, default=RESULTS, help="name an empty folder to run every row anew")
    parser.add_argument("--cache-gb", default="16")
    args = parser.parse_args()
    roots = {name: path.resolve() for name in SOURCES if (path := getattr(args, name))}
    path = args.results / f"{args.table}.json"

    def saved() -> dict[str, dict[str, float]]:
        return json.loads(path.read_text()) if path.exists() else {}

    for seed in range(3):
        for row in TABLES[args.table]:
            key = f"{row.data}: {row.name}, seed {seed}"
            needs = {*row.data.split("+"), *row.test.split("+")} & set(SOURCES)
            if seed < row.seeds and needs <= roots.keys() and args.only in key and key not in saved():
                with redirect_stdout(sys.stderr):
                    figures = run_row(row, seed, roots, args.work, ["--cache-gb", args.cache_gb])
                write_json(path, saved() | {key: figures})
    print(summary(saved()))


if __name__ == "__main__":
    run_command(main)

"""The first paper's tables, and our recipes, through the real scripts.

Each row's figures go to experiments/results/TABLE.json as they come, so the command resumes.

    python -m experiments.tables table3 --grocery data/grocery --grozi data/grozi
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
from experiments.variants import data_folder, rows_of

RESULTS = Path(__file__).parent / "results"
SIGLIP, DINO = "--backbone google/siglip-base-patch16-224", "--backbone facebook/dinov2-small"
# The cached small setting: the paper's stages and loss, on the attention of SigLIP's pooling head.
SMALL = "--train-blocks 0 --head attention --base-rate 1.2e-3 --copies 4 --augment 0 --augment-crops 0 --epochs 1"
PAPER, UNSEEN = f"{SMALL} --correction off", "--exclude-products unseen.txt"


class Row(NamedTuple):
    name: str
    data: str  # grocery, grozi or drinks, perhaps with variants: see variants.py
    stages: tuple[str, ...]  # each stage's flags; none for a frozen model
    frozen: str = ""
    seeds: int = 1
    test: str = ""  # the data to score on, if another
    scoring: str = ""  # further flags of evaluate.py


def three(first: str, second: str = "", third: str = "") -> tuple[str, ...]:
    return first, second, third


def table3(data: str, base: str) -> list[Row]:
    rows = {
        "Full method": three(base),
        "Stage 1 checkpoint": (base,),
        "Stage 2 checkpoint": (base, ""),
        "No closest-image selection": three(base, "--views primary"),
        "No dynamic closest image": three(base, "", "--views fixed"),
        "No low-quality filter": three(base, "--drop-share 0"),
        "Stage 1, three times as long": (f"{base} --epochs 3",),
        "No similar-product selection": three(base, "--negative-products category"),
        "1 random negative": three(f"{base} --negative-products random"),
        "4 selected negatives": three(base, "--negatives 4"),
    }
    wanted = [name for name in rows if data == "grozi" or any(word in name for word in ("Full", "similar", "negative"))]
    return [Row(name, data, rows[name], seeds=3) for name in wanted]


BASES = {"grocery": "", "grozi": UNSEEN}
SOURCES = (*BASES, "drinks", "distractors")
BEST, FAST, LARGE = "--preset best", "--preset fast", "grozi+distractors"
MODELS = {"DINOv2-S 56": f"{DINO} --size 56", "DINOv2-S 112": f"{DINO} --size 112"}
TABLES = {
    "table1": [
        row
        for data, base in BASES.items()
        for name, model, recipe in [
            *((n, m, "") for n, m in MODELS.items()),
            ("SigLIP 224, small setting", SIGLIP, SMALL),
        ]
        for row in (
            Row(f"{name}, frozen", data, (), model),
            Row(f"{name}, tuned", data, three(f"{model} {recipe} {base}")),
        )
    ],
    "table2": [
        Row("All products", "grocery", three(PAPER)),
        Row("unseen.txt excluded", "grocery", three(f"{PAPER} {UNSEEN}")),
        *(Row(f"{count} categories", "grocery", three(f"{PAPER} --categories {count}")) for count in (5, 10, 18, 26)),
    ],
    "table3": [
        *table3("grozi", f"{PAPER} {UNSEEN}"),
        Row("10% of labels swapped", "grozi+swapped", three(f"{PAPER} {UNSEEN}")),
        *table3("grocery", PAPER),
    ],
    "best": [
        Row("best", LARGE, three(f"{BEST} {UNSEEN}"), seeds=3),
        Row("best, without mining", LARGE, three(f"{BEST} {UNSEEN} --negative-products random"), seeds=3),
        Row("best", "grozi", three(f"{BEST} {UNSEEN}")),
        Row("best, distractors only searched", "grozi", three(f"{BEST} {UNSEEN}"), test=LARGE),
        Row("best", "drinks+indexed", three(BEST)),
        Row("best, shelf context off", "drinks+indexed", three(BEST, "", "--shelf-context off")),
        Row("best", "grocery", three(BEST)),
        *(
            Row("best, scored in fp32", data, three(f"{BEST} {base}".strip()), scoring="--arithmetic fp32")
            for data, base in BASES.items()
        ),
        Row("best, unseen.txt excluded", "grocery", three(f"{BEST} {UNSEEN}")),
        *(Row("best", f"grocery+{variant}", three(BEST)) for variant in ("unlabelled", "unlabelled+missing")),
        *(Row("best", f"grocery+{variant}", three(BEST)) for variant in ("catalog", "catalog+missing", "twenty")),
        *(Row("SigLIP 2, frozen", data, (), f"--backbone {PRESETS['best']['backbone']}") for data in BASES),
    ],
    "fast": [
        *(Row("fast", data, three(f"{FAST} {base}")) for data, base in BASES.items()),
        Row("fast", "drinks+indexed", three(FAST)),
    ],
    "default": [
        Row("no preset", "grozi", three(UNSEEN)),
        Row("no preset, DINOv2-S 112, unseen.txt excluded", "grocery", three(f"{MODELS['DINOv2-S 112']} {UNSEEN}")),
        Row("SigLIP, frozen", "grocery+few", (), SIGLIP),
        Row("no preset, 1 epoch, unseen.txt excluded", "grocery+few", three(f"--epochs 1 {UNSEEN}")),
        Row("small setting, unseen.txt excluded", "grocery", three(f"{SMALL} {UNSEEN}")),
    ],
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
    listed = ["--subset", str(test / "unseen.txt")] if "grocery" in row.data and "missing" not in row.data else []
    scoring = [*listed, *row.scoring.split(), "--brief", "--json", str(out / "test.json")]
    evaluate.main([*model, "--data", str(test), *scoring, *extra])
    figures = json.loads((out / "test.json").read_text())
    kept = {key: figures[key] for key in ("top1", "top5", "macro_top1")}
    kept["low"], kept["high"] = figures["top1_interval"]
    kinds = ("seen", "unseen", "subset")  # the subset is unseen.txt
    kept |= {kind: figures[kind]["top1"] for kind in kinds if kind in figures}
    if "swapped" in row.data:
        pairs = zip(
            rows_of(data, "queries.csv"), rows_of(roots[row.data.partition("+")[0]], "queries.csv"), strict=True
        )
        wrong = {new["image"] for new, old in pairs if new["product_id"] != old["product_id"]}
        for stage, folder in ((2, out.parent), (3, out)):
            dropped = {entry["image"] for entry in rows_of(folder, f"dropped{stage}.csv")}
            kept[f"caught in stage {stage}"] = 100 * len(wrong & dropped) / len(wrong)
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

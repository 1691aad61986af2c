"""Top-1 and top-5 of a checkpoint or a frozen backbone: crops searched against the whole catalog.

Reads a model and a data folder. Prints the figures, and can write them as JSON and as a report.

    python evaluate.py --ckpt enc3.pt --report report.html
"""

from pathlib import Path
from typing import Any

from cache import Embedder
from checkpoints import Record, add_model_flags, load_model
from checks import Data, leakage, load_data
from cli import UserError, new_parser, run_command, table, write_json
from common import rank_products
from encoder import Encoder
from metrics import Scored, accuracy, interval, places, summarise
from report import evaluation_report
from settings import add_speed_flags
from sheets import add_columns_flag, read_ids


def score(name: str, embedder: Embedder, record: Record, data: Data, split: str) -> Scored:
    catalog, crops = data.catalog, data.crops[split]
    images = embedder.embed(catalog.images, "catalog", catalog=True)
    ranking = rank_products(embedder.embed(crops, split), images, catalog.owner)  # Eq. 1
    labels = catalog.labels(crops)
    unusable = [i for i, crop in enumerate(crops) if crop.problem or crop in embedder.failed]
    labels[unusable] = -1  # a miss, so that the score is never flattered
    place = places(ranking.products, labels)
    figures = summarise(place, [crop.product for crop in crops], catalog.categories, record.get("products", ()))
    leaked = leakage(data, split, record["photos"].tolist() if record else ())
    figures |= {
        "model": name,
        "split": split,
        "products": len(catalog.ids),
        "unusable": len(unusable),
        "leaked": len(leaked),
    }
    if leaked:
        figures["leaked_images"] = sorted({crop.path for crop in leaked})
    return Scored(figures, ranking, place, record)


def describe(figures: dict[str, Any], brief: bool) -> str:
    """The per-category table, then the headline, where the eye lands."""
    over = figures["macro_over"]
    rows = [(name, row["queries"], row["top1"], row["top5"]) for name, row in figures["per_category"].items()]
    parts = [] if brief else [table([over, "crops", "top-1", "top-5"], rows), ""]
    low, high = figures["top1_interval"]
    parts += [
        f"{figures['model']}: {figures['queries']} {figures['split']} crops against {figures['products']} products",
        f"per image:  top-1 {figures['top1']:.1f} (95% interval {low:.1f} to {high:.1f})  top-5 {figures['top5']:.1f}",
        f"macro over {over}:  top-1 {figures['macro_top1']:.1f}  top-5 {figures['macro_top5']:.1f}",
    ]
    for kind in ("seen", "unseen", "subset"):
        if row := figures.get(kind):
            parts.append(
                f"{kind} products:  top-1 {row['top1']:.1f}  top-5 {row['top5']:.1f}  ({row['queries']} crops)"
            )
    if figures["unusable"]:
        parts.append(f"counted as misses: {figures['unusable']} crops that are unreadable or not in the catalog")
    if figures["leaked"]:
        parts.append(
            f"leakage: {figures['leaked']} crops are from training or catalog photos, which flatters "
            f"the score: {', '.join(figures['leaked_images'][:3])}"
        )
    return "\n".join(parts)


def compare(main: Scored, others: list[Scored], products: list[str]) -> str:
    """One table for all the models. Seen and unseen are the main model's, so that columns compare."""
    rows = []
    for model in [*others, main]:
        figures = summarise(model.place, products, {}, main.record.get("products", ()))
        low, high = interval((model.place < 1).astype(int) - (main.place < 1), products)
        model.figures["top1_difference_interval"] = [low, high]
        kinds = [figures[kind]["top1"] if kind in figures else "" for kind in ("seen", "unseen")]
        rows.append(
            [
                model.figures["model"],
                figures["top1"],
                figures["top5"],
                model.figures["macro_top1"],
                *kinds,
                "" if model is main else f"{low:+.1f} to {high:+.1f}",
            ]
        )
    return table(["model", "top-1", "top-5", "macro top-1", "seen", "unseen", "against the last, 95%"], rows)


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    add_model_flags(parser)
    parser.add_argument("--data", type=Path, help="the data folder (default: the checkpoint's)")
    parser.add_argument("--split", choices=["train", "val", "test"], default="test")
    parser.add_argument(
        "--compare",
        nargs="+",
        default=[],
        metavar="MODEL",
        help="other checkpoints or backbones; the report shows the first",
    )
    parser.add_argument("--subset", type=Path, metavar="FILE", help="also score the crops of these product ids apart")
    parser.add_argument("--brief", action="store_true", help="leave out the per-category table")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--report", type=Path, metavar="FILE.html")
    add_columns_flag(parser)
    add_speed_flags(parser)
    args = parser.parse_args(argv)

    if not (args.data or args.ckpt):
        raise UserError("give the data folder with --data")
    encoder, record = load_model(args.ckpt or args.backbone, args.size)
    data = load_data(Path(args.data or record["data"]), args.columns or record.get("columns"), [args.split])
    if not (crops := data.crops[args.split]):
        raise UserError(f"the data has no {args.split} crops: add some, or choose another --split")

    listed = read_ids(args.subset, data.catalog.ids, args.columns) if args.subset else set()

    def run(name: str, encoder: Encoder, record: Record) -> Scored:
        scored = score(name, Embedder(encoder, args.cache_gb, args.workers), record, data, args.split)
        if rows := [i for i, crop in enumerate(crops) if crop.product in listed]:
            scored.figures["subset"] = accuracy(scored.place[rows])
        return scored

    scored = run(str(args.ckpt or args.backbone), encoder, record)
    own_backbone = record.get("settings", {}).get("backbone")  # is compared at the size it was tuned at
    others = [run(name, *load_model(name, encoder.size if name == own_backbone else None)) for name in args.compare]
    print(describe(scored.figures, args.brief))
    if others:
        print("\n" + compare(scored, others, [crop.product for crop in crops]))
    if args.json:
        write_json(args.json, scored.figures | ({"compared": [other.figures for other in others]} if others else {}))
    if args.report:
        evaluation_report(args.report, data.catalog, crops, scored, others[0] if others else None)
        print(f"\nreport: {args.report}")


if __name__ == "__main__":
    run_command(main)

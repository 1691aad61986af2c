"""What the main of evaluate.py calls: flags, embedding, and printing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cat2real.commands.console import table
from cat2real.commands.evaluate_flags import read_evaluate_flags
from cat2real.commands.flags import Flags, reading_of
from cat2real.commands.indexing import open_recognizer
from cat2real.data.loading import load_crops, load_data
from cat2real.data.tables.ids import read_ids
from cat2real.data.tables.reading import Reading
from cat2real.data.writing import write_json
from cat2real.evaluation.models import Scored, Scoring, crops_of, score_model
from cat2real.evaluation.scores import accuracy, interval, of_part, seen_and_unseen
from cat2real.model.checkpoints import load_model
from cat2real.recognition.deployed import score_index, true_boxes
from cat2real.reports.evaluation import write_evaluation_report


def evaluate(
    rank_products: Callable[..., Any], score: Callable[..., Any], doc: str | None, script: str, argv: list[str] | None
) -> None:
    flags, scoring = read_evaluate_flags(doc, script, argv), Scoring(rank_products, score)
    (*others, main), reading = of_index(flags, scoring) if flags.index else of_models(flags, scoring)
    listed = read_ids(flags.subset, main.catalog.ids, reading) if flags.subset else set()
    products = [crop.product for crop in main.crops]
    if (chosen := np.array([product in listed for product in products])).any():
        for scored in (*others, main):
            scored.figures["subset"] = of_part(scored.hits, products, chosen)
    print(describe(main.figures, flags.brief))
    if others:
        print("\n" + compare(main, others))
    if flags.json:
        write_json(flags.json, main.figures | ({"compared": [other.figures for other in others]} if others else {}))
    if flags.report:
        write_evaluation_report(flags.report, main, others[0] if others else None)
        print(f"\nreport: {flags.report}")


def of_models(flags: Flags, scoring: Scoring) -> tuple[list[Scored], Reading]:
    """The models of --compare, and then the main one."""
    model = load_model(flags.ckpt or flags.backbone, flags.size, flags.device)
    reading = reading_of(flags).over(model.record)
    data = load_data(Path(flags.data or model.record["data"]), reading, [flags.split])
    speed = flags.cache_gb, flags.workers, flags.arithmetic
    main, others = score_model(str(flags.ckpt or flags.backbone), model, data, flags.split, scoring, *speed), []
    for name in flags.compare:
        is_own_backbone = name == model.record.get("settings", {}).get("backbone")  # it sees the same pixels
        size = model.encoder.size if is_own_backbone else None
        other = load_model(name, size, flags.device, model.encoder.trim if is_own_backbone else "plain")
        others.append(score_model(name, other, data, flags.split, scoring, *speed))
    return [*others, main], reading


def of_index(flags: Flags, scoring: Scoring) -> tuple[list[Scored], Reading]:
    recognizer = open_recognizer(flags)
    reading = reading_of(flags).over(recognizer.metadata)
    known = list(recognizer.gallery.names)
    if flags.boxes:  # their units are not those of the data's boxes
        crops = true_boxes(flags.boxes, known, reading._replace(box_units=flags.box_units), flags.split)
    else:
        crops = crops_of(load_crops(flags.data or Path(recognizer.metadata["data"]), known, reading), flags.split)
    return [score_index(recognizer, crops, flags.split, scoring)], reading


def describe(figures: dict[str, Any], brief: bool) -> str:
    """The long table, then the headline, where the eye lands."""
    parts = [] if brief else [long_table(figures), ""]
    parts += [
        f"{figures['model']}: {figures['queries']} {figures['split']} crops against {figures['products']} products",
        f"per image:  {headline(figures)}",
        f"macro over {figures['macro_over']}:  top-1 {figures['macro_top1']:.1f}  top-5 {figures['macro_top5']:.1f}",
    ]
    for kind in ("seen", "unseen", "subset"):
        if row := figures.get(kind):
            parts.append(f"{kind} products:  {headline(row)}  ({row['queries']} crops)")
    if "statuses" in figures:
        parts.append("answers:  " + ", ".join(f"{count} {status}" for status, count in figures["statuses"].items()))
        precision = "none" if figures["precision"] is None else f"{figures['precision']:.1f}"
        parts.append(f"ok:  precision {precision}  coverage {figures['coverage']:.1f}")
        parts.append(
            f"facings:  F1 {figures['facings_f1']:.1f}  precision {figures['facings_precision']:.1f}  "
            f"recall {figures['facings_recall']:.1f}  (with {figures['unlisted']} more crops of unlisted products)"
        )
    if figures["unusable"]:
        parts.append(f"counted as misses: {figures['unusable']} crops that are unreadable or not in the catalog")
    return "\n".join(parts + leakage(figures))


def headline(figures: dict[str, Any]) -> str:
    low, high = figures["top1_interval"]
    return f"top-1 {figures['top1']:.1f} (95% interval {low:.1f} to {high:.1f})  top-5 {figures['top5']:.1f}"


def long_table(figures: dict[str, Any]) -> str:
    if "per_product" in figures:
        keys, header, rows = ["precision", "coverage"], "products", figures["per_product"]
    else:
        keys, header, rows = [], figures["macro_over"], figures["per_category"]
    cells = (
        [name, *("" if row[key] is None else row[key] for key in ("queries", "top1", "top5", *keys))]
        for name, row in rows.items()
    )
    return table([header, "crops", "top-1", "top-5", *keys], cells)


def leakage(figures: dict[str, Any]) -> list[str]:
    if not figures["leaked"]:
        return []
    return [
        f"leakage: {figures['leaked']} crops are from training or catalog photos, which flatters "
        f"the score of {figures['model']}: {', '.join(figures['leaked_images'][:3])}"
    ]


def compare(main: Scored, others: list[Scored]) -> str:
    """One table for all the models. Seen and unseen are the main model's, so that columns compare."""
    rows, products = [], [crop.product for crop in main.crops]
    parts = seen_and_unseen(products, main.record.get("products", ()))
    for model in [*others, main]:
        low, high = interval(model.hits["top1"].astype(int) - main.hits["top1"], products)
        model.figures["top1_difference_interval"] = [low, high]
        kinds = [accuracy(model.hits[chosen])["top1"] for chosen in parts.values()] or ["", ""]
        difference = "" if model is main else f"{low:+.1f} to {high:+.1f}"
        rows.append([*(model.figures[key] for key in ("model", "top1", "top5", "macro_top1")), *kinds, difference])
    header = ["model", "top-1", "top-5", "macro top-1", "seen", "unseen", "against the last, 95%"]
    return "\n".join([table(header, rows), *(line for other in others for line in leakage(other.figures))])

"""The HTML report of evaluate.py. Every list is capped, so its size is bounded."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cat2real.data.pictures import Picture
from cat2real.evaluation.models import Answered, Scored
from cat2real.reports.charts import Point, charts
from cat2real.reports.page import Figure, product_label, write_page
from cat2real.reports.predictions import crop_figure

EXAMPLES, TABLE_ROWS = 12, 200
CURVES = {
    "loss": "Loss",
    "active": "Share of active triplets",
    "val_top1": "Validation top-1",
    "positive_distance": "Squared distance to positives",
    "negative_distance": "Squared distance to negatives",
}
Cards = list[list[Figure]]


def write_evaluation_report(path: Path, model: Scored, other: Scored | None) -> None:
    curves = {"A": precision_curve(model), "B": precision_curve(other)} if other else {"": precision_curve(model)}
    shared = model.catalog.shared()
    write_page(
        path,
        "evaluation.html",
        figures=model.figures,
        other=other and other.figures,
        errors=worst_errors(model),
        miscounted=counting_errors(model, model.miscounted, "counted as"),
        missed=counting_errors(model, model.missed, "nearest"),
        miscounted_count=len(model.miscounted),
        missed_count=len(model.missed),
        confusions=confusions(model),
        side_by_side=side_by_side(model, other) if other else [],
        categories=sorted(model.figures["per_category"].items(), key=lambda item: item[1]["top1"])[:TABLE_ROWS],
        precision=charts("crops answered, %", {"Precision, %": curves}),
        training=charts("step", training_curves(model.record.get("log", []))),
        dropped=dropped(model),
        shared=[[image_figure(model, picture, "listed under") for picture in group[:7]] for group in shared[:EXAMPLES]],
        shared_count=len(shared),
    )


def worst_errors(model: Scored) -> Cards:
    wrong = (i for i in np.argsort(-gaps(model), kind="stable") if is_mistaken(model, i))
    return [
        [
            crop_figure(model.crops[i], "crop"),
            packshot(model, model.crops[i].product, "true product"),
            *(match(model, i, rank, f"#{rank + 1}") for rank in range(model.ranking.images.shape[1])),
        ]
        for i in one_for_each_product(model, wrong)
    ]


def counting_errors(model: Scored, errors: Sequence[Answered], title: str) -> Cards:
    """One example of each of the commonest pairs of true and nearest product."""
    pairs = Counter((error.crop.product, error.nearest) for error in errors)
    examples, cards = {(error.crop.product, error.nearest): error for error in errors}, []
    for (true, nearest), count in pairs.most_common(2 * EXAMPLES):
        crop, status, _ = examples[true, nearest]
        is_listed = true in model.catalog.number
        cards.append([crop_figure(crop, f"{status}, 1 of {count}", "" if is_listed else "is not in the catalog")])
        cards[-1] += [packshot(model, true, "true product")] if is_listed else []
        cards[-1] += [packshot(model, nearest, title)] if nearest and nearest != true else []
    return cards


def confusions(model: Scored) -> Cards:
    answers = enumerate(zip(model.crops, model.ranking.products[:, 0], strict=True))
    pairs = Counter((crop.product, model.catalog.ids[taken]) for i, (crop, taken) in answers if is_mistaken(model, i))
    return [
        [packshot(model, true, f"{count} of"), packshot(model, taken, "taken for")]
        for (true, taken), count in pairs.most_common(EXAMPLES)
    ]


def side_by_side(a: Scored, b: Scored) -> Cards:
    """The paper's Figure 4."""
    only_a, only_b = (np.flatnonzero(x.hits["top1"] & ~y.hits["top1"]) for x, y in ((a, b), (b, a)))
    rows = one_for_each_product(a, only_a) + one_for_each_product(a, only_b)
    return [[crop_figure(a.crops[i], "crop"), match(a, i, 0, "A"), match(b, i, 0, "B")] for i in rows]


def dropped(model: Scored) -> Cards:
    return [
        [crop_figure(Picture(file, box), f"score {score:.3f}"), packshot(model, label, "label")]
        for file, box, label, score in model.record.get("dropped", [])[: 2 * EXAMPLES]
    ]


def is_mistaken(model: Scored, i: int) -> bool:
    return not (model.hits["top1"][i] or model.crops[i].problem)


def one_for_each_product(model: Scored, rows: Iterable[int]) -> list[int]:
    first: dict[str, int] = {}
    for i in rows:
        first.setdefault(model.crops[i].product, i)
    return list(first.values())[:EXAMPLES]


def image_figure(model: Scored, picture: Picture, title: str, kind: str = "") -> Figure:
    return Figure(picture, title, product_label(picture.product, model.catalog.names.get(picture.product)), kind)


def packshot(model: Scored, product: str, title: str) -> Figure:
    catalog = model.catalog
    if product not in catalog.number:
        return Figure(None, title, product)
    return image_figure(model, catalog.images[catalog.primary[catalog.number[product]]], title)


def match(model: Scored, i: int, rank: int, title: str) -> Figure:
    picture = model.catalog.images[model.ranking.images[i, rank]]
    kind = "right" if picture.product == model.crops[i].product else "wrong" if rank == 0 else ""
    return image_figure(model, picture, f"{title} {model.ranking.scores[i, rank]:.3f}", kind)


def gaps(model: Scored) -> np.ndarray:
    scores = model.ranking.scores
    return scores[:, 0] - scores[:, min(1, scores.shape[1] - 1)]


def precision_curve(model: Scored) -> list[Point]:
    right = model.hits["top1"][np.argsort(-gaps(model), kind="stable")]
    answered = np.arange(1, len(right) + 1)
    return list(zip(100 * answered / len(right), 100 * right.cumsum() / answered, strict=True))[len(right) // 50 :]


def training_curves(log: list[dict[str, Any]]) -> dict[str, dict[str, list[Point]]]:
    curves: dict[str, dict[str, list[Point]]] = {title: defaultdict(list) for title in CURVES.values()}
    before = 0
    for previous, entry in zip(log[:1] + log, log, strict=False):
        if entry["stage"] != previous["stage"] or entry["step"] < previous["step"]:
            before += previous["step"]
        for key in CURVES.keys() & entry.keys():
            curves[CURVES[key]][f"stage {entry['stage']}"].append((before + entry["step"], entry[key]))
    return curves

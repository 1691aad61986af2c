"""The HTML reports of evaluate.py and of predict. Every list is capped, so their size is bounded."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from images import BadImage, Picture, shelf_photo
from inputs import Catalog
from metrics import Scored
from page import Html, cards, chart, data_url, figure, grid, section, tag, tiles, write_page
from recognizer import Prediction

EXAMPLES, TABLE_ROWS, CROPS, SHELVES, BOXES = 24, 200, 100, 8, 400


def evaluation_report(path: Path, catalog: Catalog, crops: list[Picture], model: Scored, other: Scored | None) -> None:
    figures = model.figures

    def product(image: int, title: str, kind: str = "") -> Html:
        picture = catalog.images[image]
        return figure(picture, title, catalog.names.get(picture.product, picture.product), kind)

    def packshot(product_id: str, title: str) -> Html:
        number = catalog.number.get(product_id)
        return figure(None, title, product_id) if number is None else product(catalog.primary[number], title)

    def crop(i: int) -> Html:
        caption = crops[i].problem or catalog.names.get(crops[i].product, crops[i].product)
        return figure(crops[i]._replace(problem=""), "crop", caption, "crop")

    def match(scored: Scored, i: int, rank: int, title: str) -> Html:
        kind = "right" if scored.place[i] == rank else "wrong" if rank == 0 else ""
        return product(scored.ranking.images[i, rank], f"{title} {scored.ranking.scores[i, rank]:.3f}", kind)

    def varied(rows: Sequence[int] | np.ndarray, count: int) -> list[int]:
        """The first rows, at most one for a product."""
        first: dict[str, int] = {}
        for i in rows:
            first.setdefault(crops[i].product, i)
        return list(first.values())[:count]

    surest = np.argsort(-gaps(model), kind="stable")
    errors = [i for i in surest if model.place[i] > 0 and not crops[i].problem]
    pairs = Counter((crops[i].product, catalog.ids[model.ranking.products[i, 0]]) for i in errors)
    ranks = range(model.ranking.images.shape[1])
    categories = sorted(figures["per_category"].items(), key=lambda item: item[1]["top1"])
    models = {"A": model, "B": other} if other else {"": model}
    differing = [
        i
        for wins, loses in ((model, other), (other, model))
        if wins and loses
        for i in varied(np.flatnonzero((wins.place == 0) & (loses.place > 0)), EXAMPLES // 2)
    ]
    write_page(
        path,
        "cat2real evaluation",
        [
            *headline(figures),
            section(
                "Worst errors",
                "The wrong answers given with the most confidence, one for a product.",
                cards(
                    (
                        [
                            crop(i),
                            packshot(crops[i].product, "true product"),
                            *(match(model, i, r, f"#{r + 1}") for r in ranks),
                        ]
                        for i in varied(errors, EXAMPLES // 2)
                    ),
                    wide=True,
                ),
            ),
            section(
                "Most confused pairs",
                "The true product, and what its crops were taken for.",
                cards(
                    [packshot(true, f"{count} crops of"), packshot(taken, "taken for")]
                    for (true, taken), count in pairs.most_common(12)
                ),
            ),
            section(
                "Two models side by side",
                f"Crops that only one gets right. A is {figures['model']}; B is {other.figures['model']}, with top-1 "
                f"{other.figures['top1']:.1f}."
                if other
                else "",
                cards([crop(i), *(match(m, i, 0, name) for name, m in models.items())] for i in differing),
            ),
            section(
                figures["macro_over"].capitalize(),
                f"The worst first; {min(len(categories), TABLE_ROWS)} of {len(categories)}.",
                grid(
                    ["", "crops", "top-1", "top-5"],
                    ((name, row["queries"], row["top1"], row["top5"]) for name, row in categories[:TABLE_ROWS]),
                ),
            ),
            section(
                "Precision against coverage",
                "If only the crops with the widest gap to the runner-up are answered.",
                chart("Precision, %", "crops answered, %", {name: precision_curve(m) for name, m in models.items()}),
            ),
            section("Training", "Steps are counted through the stages.", training_charts(model.record.get("log", []))),
            section(
                "Crops that the filter dropped",
                "The lowest scores of the last stage. Look for wrong labels.",
                cards(
                    [
                        figure(Picture(file, box), f"score {score:.3f}", Path(file).name, "crop"),
                        packshot(label, "labelled as"),
                    ]
                    for file, box, label, score in model.record.get("dropped", [])[:EXAMPLES]
                ),
            ),
            section(
                "Images shared between products",
                f"No model can tell these apart; {len(catalog.shared)} in all.",
                cards(
                    (
                        [
                            product(i, "listed under")
                            for p in sorted(owners)[:7]
                            for i in catalog.views(p)
                            if catalog.images[i].digest == digest
                        ][:7]
                        for digest, owners in list(catalog.shared.items())[:EXAMPLES]
                    ),
                    wide=True,
                ),
            ),
        ],
    )


def headline(figures: dict[str, Any]) -> list[Html]:
    low, high = figures["top1_interval"]
    values = [
        (f"top-1 ({low:.1f} to {high:.1f})", figures["top1"]),
        ("top-5", figures["top5"]),
        (f"top-1, macro over {figures['macro_over']}", figures["macro_top1"]),
    ]
    values += [(f"top-1, {kind} products", figures[kind]["top1"]) for kind in ("seen", "unseen") if kind in figures]
    warnings = {
        "leaked": "Leakage: {} crops are from training or catalog photos, which flatters the score.",
        "unusable": "{} crops are unreadable or not in the catalog, and count as misses.",
    }
    return [
        tag(
            "p",
            f"{figures['model']}: {figures['queries']} {figures['split']} crops against {figures['products']} products.",
        ),
        tiles((label, f"{value:.1f}") for label, value in values),
        *(tag("p", text.format(figures[key]), class_="warning") for key, text in warnings.items() if figures[key]),
    ]


def gaps(model: Scored) -> np.ndarray:
    scores = model.ranking.scores
    return scores[:, 0] - scores[:, min(1, scores.shape[1] - 1)]


def precision_curve(model: Scored) -> list[tuple[float, float]]:
    right = model.place[np.argsort(-gaps(model), kind="stable")] == 0
    answered = np.arange(1, len(right) + 1)
    return list(zip(100 * answered / len(right), 100 * right.cumsum() / answered, strict=True))[len(right) // 50 :]


def training_charts(log: list[dict[str, Any]]) -> Html:
    curves: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    titles = {
        "loss": "Loss",
        "active": "Share of active triplets",
        "val_top1": "Validation top-1",
        "positive_distance": "Squared distance to positives",
        "negative_distance": "Squared distance to negatives",
    }
    before = 0
    for previous, entry in zip(log[:1] + log, log, strict=False):
        if entry["stage"] != previous["stage"] or entry["step"] < previous["step"]:
            before += previous["step"]
        for key in titles.keys() & entry.keys():
            curves[key][f"stage {entry['stage']}"].append((before + entry["step"], entry[key]))
    return (
        tag("div", *(chart(title, "step", curves[key]) for key, title in titles.items()), class_="charts")
        if log
        else Html()
    )


class PredictionReport:
    """Keeps the first few predictions of a stream, and counts the rest."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.crops: list[tuple[Picture, Prediction]] = []
        self.shelves: dict[str, list[tuple[Picture, Prediction]]] = {}

    def add(self, picture: Picture, prediction: Prediction) -> None:
        self.counts[prediction.status] += 1
        if len(self.crops) < CROPS:
            self.crops.append((picture, prediction))
        if picture.box and prediction.matches and (picture.path in self.shelves or len(self.shelves) < SHELVES):
            boxes = self.shelves.setdefault(picture.path, [])
            if len(boxes) < BOXES:
                boxes.append((picture, prediction))

    def write(self, path: Path, warning: str) -> None:
        rows = (
            [
                figure(picture, prediction.status, f"{Path(picture.path).name} {prediction.note}", "crop"),
                *(
                    figure(match.image, f"#{rank} {match.score:.3f}", match.name or match.product_id)
                    for rank, match in enumerate(prediction.matches[:5], 1)
                ),
            ]
            for picture, prediction in self.crops
        )
        write_page(
            path,
            "cat2real predictions",
            [
                tiles((status, self.counts[status]) for status in ("ok", "unknown", "ambiguous", "error")),
                tag("p", warning, class_="warning") if warning else Html(),
                section(
                    "Shelves",
                    f"Up to {SHELVES} photos. Green boxes are accepted.",
                    *(shelf(*item) for item in self.shelves.items()),
                ),
                section(
                    "Crops",
                    f"The first {len(self.crops)} of {self.counts.total()}, with their matches.",
                    cards(rows, wide=True),
                ),
            ],
        )


def shelf(path: str, boxes: list[tuple[Picture, Prediction]]) -> Html:
    try:
        photo = shelf_photo(path).copy()
    except BadImage:
        return Html()
    marks, (width, height) = [], photo.size
    for picture, prediction in boxes:
        x1, y1, x2, y2 = (100 * np.array(picture.box) / [width, height, width, height]).clip(0, 100)
        best = prediction.matches[0]
        label = best.name or best.product_id if prediction.status == "ok" else prediction.status
        marks.append(
            tag(
                "div",
                tag("span", label),
                class_=f"box {prediction.status}",
                title=label,
                style=f"left:{x1:.2f}%;top:{y1:.2f}%;width:{x2 - x1:.2f}%;height:{y2 - y1:.2f}%",
            )
        )
    photo.thumbnail((1100, 1100))
    return tag("div", tag("p", path), tag("div", tag("img", src=data_url(photo), alt=path), *marks, class_="shelf"))

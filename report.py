"""The HTML report of evaluate.py. Every list is capped, so its size is bounded."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from images import Picture
from inputs import Catalog
from metrics import Scored
from page import Html, cards, chart, figure, grid, section, tag, tiles, write_page

EXAMPLES, TABLE_ROWS = 12, 200


class Gallery(NamedTuple):
    """The sections that show pictures."""

    catalog: Catalog
    crops: list[Picture]

    def errors(self, model: Scored) -> Html:
        wrong = [i for i in np.argsort(-gaps(model), kind="stable") if model.place[i] and not self.crops[i].problem]
        rows = []
        for i in self.varied(wrong):
            matches = [self.match(model, i, rank, f"#{rank + 1}") for rank in range(model.ranking.images.shape[1])]
            rows.append([self.crop(i), self.packshot(self.crops[i].product, "true product"), *matches])
        return section("Worst errors", "The most confident wrong answers, one for a product.", cards(rows, wide=True))

    def confusions(self, model: Scored) -> Html:
        answers = zip(self.crops, model.ranking.products[:, 0], model.place, strict=True)
        pairs = Counter((crop.product, self.catalog.ids[p]) for crop, p, place in answers if place and not crop.problem)
        rows = (
            [self.packshot(true, f"{count} of"), self.packshot(taken, "taken for")]
            for (true, taken), count in pairs.most_common(EXAMPLES)
        )
        return section("Most confused pairs", "The true product, and what its crops were taken for.", cards(rows))

    def side_by_side(self, a: Scored, b: Scored) -> Html:
        """The paper's Figure 4."""
        only_a, only_b = (self.varied(np.flatnonzero((x.place == 0) & (y.place > 0))) for x, y in ((a, b), (b, a)))
        rows = ([self.crop(i), self.match(a, i, 0, "A"), self.match(b, i, 0, "B")] for i in only_a + only_b)
        first, second = (f"{model.figures['model']} (top-1 {model.figures['top1']:.1f})" for model in (a, b))
        return section("Two models", f"Crops that only one gets right. A is {first}; B is {second}.", cards(rows))

    def dropped(self, model: Scored) -> Html:
        rows = (
            [figure(Picture(file, box), f"score {score:.3f}", Path(file).name, "crop"), self.packshot(label, "label")]
            for file, box, label, score in model.record.get("dropped", [])[: 2 * EXAMPLES]
        )
        return section("Crops that the filter dropped", "The lowest scores first. Look for wrong labels.", cards(rows))

    def shared(self) -> Html:
        catalog, rows = self.catalog, []
        for digest, owners in list(catalog.shared.items())[:EXAMPLES]:
            images = [i for p in sorted(owners) for i in catalog.views(p) if catalog.images[i].digest == digest]
            rows.append([self.image(i, "listed under") for i in images[:7]])
        explanation = f"No model can tell these apart; {len(catalog.shared)} in all."
        return section("Images shared between products", explanation, cards(rows, wide=True))

    def varied(self, rows: Iterable[int]) -> list[int]:
        """The first rows, at most one for a product."""
        first: dict[str, int] = {}
        for i in rows:
            first.setdefault(self.crops[i].product, i)
        return list(first.values())[:EXAMPLES]

    def crop(self, i: int) -> Html:
        return figure(self.crops[i], "crop", Path(self.crops[i].path).name, "crop")

    def image(self, i: int, title: str, kind: str = "") -> Html:
        picture = self.catalog.images[i]
        return figure(picture, title, self.catalog.names.get(picture.product, picture.product), kind)

    def packshot(self, product: str, title: str) -> Html:
        number = self.catalog.number.get(product)
        return figure(None, title, product) if number is None else self.image(self.catalog.primary[number], title)

    def match(self, model: Scored, i: int, rank: int, title: str) -> Html:
        kind = "right" if model.place[i] == rank else "wrong" if rank == 0 else ""
        return self.image(model.ranking.images[i, rank], f"{title} {model.ranking.scores[i, rank]:.3f}", kind)


def evaluation_report(path: Path, catalog: Catalog, crops: list[Picture], model: Scored, other: Scored | None) -> None:
    gallery = Gallery(catalog, crops)
    curves = {"A": precision_curve(model), "B": precision_curve(other)} if other else {"": precision_curve(model)}
    precision = chart("Precision, %", "crops answered, %", curves)
    parts = [
        *headline(model.figures),
        gallery.errors(model),
        gallery.confusions(model),
        gallery.side_by_side(model, other) if other else Html(),
        categories(model.figures),
        section("Precision against coverage", "Answering only the crops with the widest gap to the next.", precision),
        section("Training", "Steps are counted through the stages.", training_charts(model.record.get("log", []))),
        gallery.dropped(model),
        gallery.shared(),
    ]
    write_page(path, "cat2real evaluation", parts)


def categories(figures: dict[str, Any]) -> Html:
    rows = [(name, row["queries"], row["top1"], row["top5"]) for name, row in figures["per_category"].items()]
    worst = sorted(rows, key=lambda row: row[2])[:TABLE_ROWS]
    explanation = f"The worst first; {len(worst)} of {len(rows)}."
    return section(figures["macro_over"].capitalize(), explanation, grid(["", "crops", "top-1", "top-5"], worst))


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
            f"{figures['model']}: {figures['queries']} {figures['split']} crops, {figures['products']} products.",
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

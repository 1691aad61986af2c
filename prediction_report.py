"""The HTML report of `recognize.py predict`. It shows only the first inputs, so its size is bounded."""

from collections import Counter
from pathlib import Path

import numpy as np

from images import BadImage, Picture, shelf_photo
from page import Html, cards, data_url, figure, section, tag, tiles, write_page
from recognizer import Prediction

CROPS, SHELVES, BOXES = 100, 8, 400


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
        shelves = [shelf(photo, boxes) for photo, boxes in self.shelves.items()]
        crops = cards((with_matches(*crop) for crop in self.crops), wide=True)
        parts = [
            tiles((status, self.counts[status]) for status in ("ok", "unknown", "ambiguous", "error")),
            tag("p", warning, class_="warning") if warning else Html(),
            section("Shelves", f"Up to {SHELVES} photos. Green boxes are accepted.", *shelves),
            section("Crops", f"The first {len(self.crops)} of {self.counts.total()}, with their matches.", crops),
        ]
        write_page(path, "cat2real predictions", parts)


def with_matches(picture: Picture, prediction: Prediction) -> list[Html]:
    row = [figure(picture, prediction.status, f"{Path(picture.path).name} {prediction.note}", "crop")]
    for rank, match in enumerate(prediction.matches[:5], 1):
        row.append(figure(match.image, f"#{rank} {match.score:.3f}", match.name or match.product_id))
    return row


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

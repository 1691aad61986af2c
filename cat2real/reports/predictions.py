"""The HTML report of `recognize.py predict`. It keeps only some of a stream of answers, so its size is bounded."""

import heapq
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from cat2real.data.images import shelf_photo
from cat2real.data.images.decoding import full_size
from cat2real.data.pictures import BadImage, Picture, box_cells
from cat2real.recognition.decisions import STATUSES, Prediction, count_facings, label_of
from cat2real.reports.page import Figure, data_url, product_label, write_page
from cat2real.reports.shelf_picture import COLOURS, Answer, box_label

CROPS, SHELVES, BOXES = 100, 20, 1000


class PredictionReport:
    def __init__(self, names: dict[str, str], assortment: frozenset[str] | None = None) -> None:
        self.names, self.assortment = names, assortment
        self.counts: Counter[str] = Counter()
        self.least_certain: list[tuple[float, int, Answer]] = []  # a heap, with the most certain on top
        self.shelves: dict[str, list[Answer]] = {}

    def add(self, picture: Picture, prediction: Prediction) -> None:
        self.counts[prediction.status] += 1
        heapq.heappush(self.least_certain, (-prediction.certainty, -self.counts.total(), (picture, prediction)))
        if len(self.least_certain) > CROPS:
            heapq.heappop(self.least_certain)
        if picture.box and prediction.matches and (picture.path in self.shelves or len(self.shelves) < SHELVES):
            self.shelves.setdefault(picture.path, []).append((picture, prediction))

    def doubtful(self) -> list[Answer]:
        return [answer for *_, answer in sorted(self.least_certain, reverse=True)]

    def write(self, path: Path, warning: str) -> None:
        write_page(
            path,
            "predictions.html",
            counts=[(status, self.counts[status]) for status in STATUSES],
            total=self.counts.total(),
            warning=warning,
            colours=COLOURS,
            shelves=list(filter(None, (self.shelf(photo, answers) for photo, answers in self.shelves.items()))),
            most_shelves=SHELVES,
            crops=[with_matches(*answer) for answer in self.doubtful()],
        )

    def shelf(self, path: str, answers: list[Answer]) -> dict[str, Any] | None:
        try:
            photo = shelf_photo(path).copy()
        except BadImage:
            return None
        boxes = []
        for picture, prediction in answers[:BOXES]:
            left, top, right, bottom = (100 * np.array(picture.box) / (full_size(photo) * 2)).clip(0, 100)
            place = dict(left=left, top=top, width=right - left, height=bottom - top)
            title = product_label(*prediction.matches[0][:2]) if prediction.is_named else prediction.status
            boxes.append(dict(place=place, status=prediction.status, label=box_label(prediction), title=title))
        photo.thumbnail((1300, 1300))
        counts = count_facings((label_of(prediction) for _, prediction in answers), self.names, self.assortment)
        return dict(path=path, image=data_url(photo), boxes=boxes, counts=counts[:BOXES])


def crop_figure(picture: Picture, title: str, note: str = "") -> Figure:
    """With its photo, and its place there."""
    place = f" at {', '.join(map(str, box_cells(picture.box)))}" if picture.box else ""
    return Figure(picture, title, f"{Path(picture.path).name}{place} {note}".strip(), "crop")


def with_matches(picture: Picture, prediction: Prediction) -> list[Figure]:
    matches = (
        Figure(match.image, f"#{rank} {match.score:.3f}", product_label(match.product_id, match.name))
        for rank, match in enumerate(prediction.matches[:5], 1)
    )
    return [crop_figure(picture, prediction.status, prediction.note), *matches]

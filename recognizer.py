"""From images to products, with an index. This is what `predict` uses, and the Python interface.

recognizer = Recognizer("catalog.sqlite")
for prediction in recognizer.predict([Image.open("crop.jpg")]):
    print(prediction.status, prediction.matches[0].product_id)
"""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cache import Embedder
from calibration import Rule
from cli import UserError
from common import rank_products
from images import Picture, load_image, pad_to_square
from index_file import load_index_model, read_index
from prototypes import among_packshots, class_means
from streams import batches


class Match(NamedTuple):
    product_id: str
    name: str
    score: float
    image: Picture  # the catalog image that gave the score; for a prototype, its first photo
    row: int  # of Recognizer.vectors


class Prediction(NamedTuple):
    status: str  # ok, unknown, ambiguous or error
    matches: list[Match]  # distinct products, the nearest first; none for an error
    gap: float = 0.0  # from the first product's score to the second's
    note: str = ""  # the error's reason, or the products that share the matched packshot


class Recognizer:
    """Holds the model and the catalog as it was when opened. Make a new one after a sync."""

    def __init__(
        self, index: str | Path, model: str | Path | None = None, cache_gb: float = 0, workers: int | None = None
    ) -> None:
        self.facts, self.entries, self.vectors = read_index(Path(index))
        encoder, self.record = load_index_model(Path(index), self.facts["model"], model)
        self.embedder = Embedder(encoder, cache_gb, workers)
        self.number = {product: i for i, product in enumerate(dict.fromkeys(e.product for e in self.entries))}
        self.owner = np.array([self.number[entry.product] for entry in self.entries])
        self.photos = [entry for entry in self.entries if entry.is_photo]  # they come last
        if self.photos:
            start = len(self.entries) - len(self.photos)
            means, owners = class_means(self.vectors[start:], self.owner[start:])
            first = start + np.unique(self.owner[start:], return_index=True)[1]
            self.entries[start:] = [self.entries[i] for i in first]
            self.vectors = self.vectors[: len(self.entries)]
            self.vectors[start:] = among_packshots(means, owners, self.vectors[:start], self.owner[:start])
            self.owner = np.concatenate([self.owner[:start], owners])
        self.rule, self.warning = (
            None,
            "this index is not calibrated, so predict rejects nothing: run `recognize.py calibrate`",
        )
        if calibration := self.facts.get("calibration"):
            self.rule, self.warning = Rule(*calibration["rule"]), ""
            added = len(self.number.keys() - set(calibration["products"]))
            if (
                added + abs(len({e.product for e in self.photos}) - calibration["prototypes"])
                > len(calibration["products"]) / 5
            ):
                self.warning = (
                    "the catalog has outgrown its calibration by over a fifth: run `recognize.py calibrate` again"
                )

    def restrict(self, products: Collection[str]) -> None:
        """From now on, search only these products: a store's assortment."""
        wanted = set(products)
        if not (rows := [i for i, entry in enumerate(self.entries) if entry.product in wanted]):
            raise UserError("none of these products is in the index")
        self.entries, self.vectors, self.owner = [self.entries[i] for i in rows], self.vectors[rows], self.owner[rows]

    def predict(self, images: Iterable[Image.Image], top: int = 5) -> list[Prediction]:
        encoder, predictions = self.embedder.encoder, []
        for batch in batches(images, self.embedder.chunk):
            pixels = np.stack([pad_to_square(load_image(i, encoder.size, encoder.trim), encoder.size) for i in batch])
            with torch.no_grad():
                vectors = encoder(torch.from_numpy(pixels)).cpu()
            predictions += [self.decide(matches, top) for matches in self.search(vectors, top)]
        return predictions

    def predict_files(self, pictures: list[Picture], top: int = 5) -> list[Prediction]:
        self.embedder.failed.clear()
        found, failed = self.search(self.embedder.embed(pictures), top), self.embedder.failed
        return [
            Prediction("error", [], note=failed[picture]) if picture in failed else self.decide(matches, top)
            for picture, matches in zip(pictures, found, strict=True)
        ]

    def search(self, queries: Tensor, top: int) -> list[list[Match]]:
        """Eq. 1. It looks a little further than `top`, for a rival beyond products that share a packshot."""
        ranking = rank_products(queries, self.vectors, self.owner, max(top, 8))
        return [
            list(map(self.match, rows, scores))
            for rows, scores in zip(ranking.images.tolist(), ranking.scores.tolist(), strict=True)
        ]

    def match(self, row: int, score: float) -> Match:
        entry = self.entries[row]
        box = tuple(map(float, entry.box.split(","))) if entry.box else None
        image = Picture(os.path.join(self.facts["root"], entry.path), box, entry.product)  # type: ignore[arg-type]
        return Match(entry.product, entry.name, score, image, row)

    def tied(self, matches: list[Match]) -> tuple[list[Match], float]:
        """The products that have the best match's very image, and their lead over the next one."""
        best = matches[0]
        same = [
            m
            for m in matches
            if best.score - m.score < 1e-5 and torch.dist(self.vectors[m.row], self.vectors[best.row]) < 1e-5
        ]
        return same, best.score - next((m.score for m in matches if m not in same), best.score)

    def decide(self, matches: list[Match], top: int) -> Prediction:
        same, lead = self.tied(matches)
        status, note = "ok", ""
        if len(same) > 1:
            status, note = "ambiguous", "same packshot: " + "; ".join(f"{m.product_id} {m.name}".strip() for m in same)
        if self.rule and not self.rule.accepts(matches[0].score, lead):
            status = "unknown"
        return Prediction(status, matches[:top], lead if len(same) == 1 else 0.0, note)

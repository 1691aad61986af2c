"""How well boxes were found: average precision as COCO defines it, and precision, recall and F1."""

from collections.abc import Sequence

import numpy as np
import torch
from torchvision.ops import box_iou

from cat2real.data.pictures import Box


def match_boxes(found: Sequence[Box], truth: Sequence[Box], least_iou: float = 0.5) -> np.ndarray:
    """For each found box, the most confident first, the true box that it takes, or -1."""
    taken = np.full(len(found), -1)
    if len(found) and len(truth):
        overlaps = box_iou(torch.tensor(found, dtype=torch.float64), torch.tensor(truth, dtype=torch.float64)).numpy()
        for i, row in enumerate(overlaps):
            if row.max() >= least_iou:
                taken[i] = row.argmax()
                overlaps[:, taken[i]] = -1
    return taken


class DetectionScores:
    """Add photo after photo, then ask for the figures."""

    IOUS = np.linspace(0.5, 0.95, 10)

    def __init__(self) -> None:
        self.confidences: list[float] = []
        self.hits: list[np.ndarray] = []
        self.true_boxes = 0

    def add(self, found: Sequence[tuple[Box, float]], truth: Sequence[Box]) -> None:
        found = sorted(found, key=lambda item: -item[1])
        self.confidences += [confidence for _, confidence in found]
        self.hits.append(np.stack([match_boxes([box for box, _ in found], truth, iou) >= 0 for iou in self.IOUS], 1))
        self.true_boxes += len(truth)

    def figures(self, confidence: float) -> dict[str, float]:
        """In percent. AP is over all confidences; the rest is at IoU 0.5, for boxes of at least `confidence`."""
        hits = np.concatenate(self.hits)[np.argsort(-np.array(self.confidences), kind="stable")]
        precisions = [average_precision(column, self.true_boxes) for column in hits.T]
        answered = sum(value >= confidence for value in self.confidences)
        right = int(hits[:answered, 0].sum())
        return {
            "AP50": 100 * precisions[0],
            "AP": 100 * float(np.mean(precisions)),
            "precision": 100 * right / max(1, answered),
            "recall": 100 * right / max(1, self.true_boxes),
            "F1": 200 * right / max(1, answered + self.true_boxes),
        }


def average_precision(hits: np.ndarray, true_boxes: int) -> float:
    """The best precision at or beyond each of 101 recalls, averaged."""
    right = hits.cumsum()
    best_later = np.maximum.accumulate((right / np.arange(1, len(hits) + 1))[::-1])[::-1]
    places = np.searchsorted(right / max(1, true_boxes), np.linspace(0, 1, 101))
    return float(np.append(best_later, 0)[places].mean())

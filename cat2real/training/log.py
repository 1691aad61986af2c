"""A stage's log, and the signs in it that training has gone wrong."""

import json
import math
from pathlib import Path
from typing import Any

from cat2real.data.writing import write_text
from cat2real.errors import UserError
from cat2real.feedback import is_leader
from cat2real.training.steps import Totals

Entry = dict[str, Any]


class Log:
    def __init__(self, stage: int, path: Path) -> None:
        self.stage, self.path = stage, path
        self.entries: list[Entry] = []
        self.pending: list[list[float]] = []  # the totals of each update since the last entry

    def count(self, step: int, totals: Totals, gradient_norm: float) -> None:
        self.pending.append(list(vars(totals).values()))
        if not math.isfinite(sum(self.pending[-1]) + gradient_norm):
            raise UserError(
                f"step {step}: the embeddings or gradients are not finite. Training has "
                "diverged: lower --base-rate, and pass --overwrite"
            )

    def write(self, step: int, **scores: float) -> Entry | None:
        """Add an entry with the means since the last one, if there is anything to say."""
        figures = (self.means(step) if self.pending else {}) | scores
        self.pending = []
        if figures:
            self.entries.append({"stage": self.stage, "step": step, **figures})
        if is_leader():
            write_text(self.path, "".join(json.dumps(entry) + "\n" for entry in self.entries))
        return self.entries[-1] if figures else None

    def means(self, step: int) -> dict[str, float]:
        totals = Totals(*map(sum, zip(*self.pending, strict=True)))
        if not totals.triplets:
            raise UserError("the images can no longer be read: put them back and run the same command")
        means = {
            name: float(f"{total / totals.triplets:.4g}") for name, total in vars(totals).items() if name != "triplets"
        }
        first = next((entry for entry in self.entries if "loss" in entry), means)
        if means["negative_distance"] < max(1e-7, first["negative_distance"] / 100):
            raise UserError(
                f"step {step}: the embeddings have collapsed to one point (distance to negatives "
                f"{means['negative_distance']}). Lower --base-rate, and pass --overwrite"
            )
        return means

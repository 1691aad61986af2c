"""What a real run does around common.py's loop: the log, validation, and resuming."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cat2real.data.writing import write_text
from cat2real.errors import UserError
from cat2real.feedback import is_leader, note, progress
from cat2real.model.checkpoints import load_checkpoint
from cat2real.model.correction import FEWEST_PRODUCTS
from cat2real.model.encoder import Encoder
from cat2real.model.files import Record
from cat2real.training.run_folder import RunFolder
from cat2real.training.step import Step, Totals
from cat2real.training.validation import Best, Validation, correct, snapshot, top1

LOG_EVERY = 10  # steps
Entry = dict[str, Any]


class Trainer:
    def __init__(
        self, step: Step, optimizer: torch.optim.Optimizer, validation: Validation | None, folder: RunFolder
    ) -> None:
        self.step, self.optimizer, self.validation, self.folder = step, optimizer, validation, folder
        self.encoder, self.loader, self.output = step.encoder, step.loader, folder.output
        self.log = Log(self.output.stage, self.output.folder / f"log{self.output.stage}.jsonl")
        self.loads_ahead = self.encoder.device.type != "cpu"  # a processor has no idle core to load with
        self.done = 0  # updates
        self.best: Best | None = None
        self.hits: list[bool] = []  # of the last validation
        self.named = 0  # files that have gone bad
        self.summary = ""

    def loop_options(self) -> dict[str, Any]:
        """The keyword arguments of common.train. They make it go on from wherever this same run has got to."""
        if self.folder.is_finished:
            note(f"{self.output.checkpoint} is already this run's result")
            finished = load_checkpoint(self.output.checkpoint, device="cpu")
            self.encoder.load_state_dict(finished.encoder.state_dict(), strict=False)
            self.done = finished.record["log"][-1]["step"]
        elif self.folder.state:
            self.resume(self.folder.state)
        else:
            self.end_epoch()  # the incoming weights compete too
        return dict(
            encode=self.loader.encode,
            backward=self.step.backward,
            optimizer=self.optimizer,
            foresee=self.step.load_ahead if self.loads_ahead else None,
            done=self.done,
        )

    def with_progress(self, updates: Iterator[Any]) -> Iterator[Any]:
        """The first update tells how many there will be."""
        if first := next(updates, None):
            yield first
            yield from progress(updates, f"stage {self.log.stage}", "step", total=first.steps, initial=first.step)

    def record(self, update: Any) -> None:
        self.done = update.step
        self.log.count(self.done, self.step.last, update.gradient_norm)
        if update.ends_epoch:
            self.end_epoch()
        elif self.done % LOG_EVERY == 0:
            self.log.write(self.done)
        self.folder.resume_file.save_if_due(self.state)

    def end_epoch(self) -> None:
        self.hits = self.validation.hits() if self.validation else []
        scores = {"val_top1": top1(self.hits)} if self.hits else {}
        if scores and not (self.best and sum(self.best.hits) > sum(self.hits)):  # a tie goes to the later
            self.best = Best(self.hits, self.done, snapshot(self.encoder))
        if entry := self.log.write(self.done, **scores):
            note("  ".join(f"{name} {value}" for name, value in entry.items()))

    def keep_best_weights(self) -> None:
        """The last weights, unless an earlier epoch's are surely better: by chance, some epoch is always ahead."""
        self.name_failed()
        if self.best and self.validation:
            step, hits = self.done, self.hits
            if self.validation.is_surely_better(self.best.hits, hits):
                self.encoder.load_state_dict(self.best.weights, strict=False)
                step, hits = self.best.step, self.best.hits
            self.summary = f"the weights of step {step} of {self.done}, validation top-1 {top1(hits):.1f}"

    def corrected_encoder(self, kept: np.ndarray) -> Encoder:
        if self.step.extras.correction == "off" or self.folder.is_finished:
            return self.encoder
        if not (finish := correct(self.loader, self.step.data, kept, self.step.extras)):
            note(f"no correction for new products: it needs {FEWEST_PRODUCTS} products")
        self.name_failed()
        return Encoder(self.encoder.backbone, self.encoder.pooling, finish)

    def name_failed(self) -> None:
        """The files that have gone bad since the last call."""
        for picture, problem in list(self.loader.failed.items())[self.named :]:
            note(f"skipped during training: {picture.path}: {problem}")
        self.named = len(self.loader.failed)

    def state(self) -> Record:
        """All that a killed run needs to go on."""
        return dict(
            step=self.done,
            weights=snapshot(self.encoder),
            optimizer=self.optimizer.state_dict(),
            best=self.best and tuple(self.best),
            hits=self.hits,
            last=vars(self.step.last),
            entries=self.log.entries,
            pending=self.log.pending,
        )

    def resume(self, state: Record) -> None:
        if state["weights"].keys() != self.encoder.trainable().keys():
            raise UserError(f"{self.output.resume_file} was written under another transformers: delete it")
        self.encoder.load_state_dict(state["weights"], strict=False)
        self.optimizer.load_state_dict(state["optimizer"])
        self.best, self.step.last = state["best"] and Best(*state["best"]), Totals(**state["last"])
        self.log.entries, self.log.pending = state["entries"], state["pending"]
        self.done, self.hits = state["step"], state["hits"]
        note(f"resuming at step {self.done}")


class Log:
    """A stage's log, and the signs in it that training has gone wrong."""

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

"""What is wrapped around common.py's loop in a real run: the log, validation, and resuming."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from cat2real.errors import UserError
from cat2real.extensions.correction import FEWEST_PRODUCTS
from cat2real.feedback import note, progress
from cat2real.model.checkpoints import load_checkpoint
from cat2real.model.encoder import Encoder
from cat2real.model.files import Record
from cat2real.training.assembly import Assembled
from cat2real.training.budget import share_for
from cat2real.training.correcting import correct
from cat2real.training.earlier import Earlier
from cat2real.training.log import Entry, Log
from cat2real.training.prefetch import Prefetcher
from cat2real.training.steps import Step, Totals
from cat2real.training.validation import Best, Validation, snapshot, top1

LOG_EVERY = 10  # steps


class Outcome(NamedTuple):
    encoder: Encoder
    log: list[Entry]
    summary: str = ""
    is_new: bool = True  # and not read from an earlier, finished run


class Trainer:
    def __init__(
        self,
        step: Step,
        optimizer: torch.optim.Optimizer,
        log: Log,
        validation: Validation | None,
        earlier: Earlier,
        recipe: Any,
    ) -> None:
        self.step, self.optimizer, self.log, self.validation, self.earlier = step, optimizer, log, validation, earlier
        self.feeder, self.recipe, self.device, self.output = step.feeder, recipe, step.encoder.device, earlier.output
        self.loads_ahead = self.device.type != "cpu"  # a processor has no idle core to load with
        self.encoder, self.embed, self.embed_for_step = step.encoder, self.feeder.embed, step.embed_for_step
        self.best: Best | None = None
        self.hits: list[bool] = []  # of the last validation
        self.named = 0  # files that have gone bad

    def run(self, loop: Callable[..., Iterator[Any]], sample: Callable[..., Any]) -> Outcome:
        """`loop` is common.train, with the stage's own arguments already given; `sample` is one of them."""
        if self.earlier.is_finished:
            note(f"{self.output.checkpoint} is already this run's result")
            finished = load_checkpoint(self.output.checkpoint, device="cpu").encoder
            self.encoder.load_state_dict(finished.state_dict(), strict=False)
            return Outcome(self.encoder, [], is_new=False)
        done = self.resume(self.earlier.state) if self.earlier.state else self.begin()
        updates = loop(encode=self.feeder.encode, backward=self.step.backward, optimizer=self.optimizer, done=done)
        ahead = Prefetcher(self.feeder, self.step.data, self.recipe, self.log.stage, sample)
        saved = time.monotonic()
        for update in self.watched(updates):
            done = update.step
            if self.loads_ahead:
                ahead.start(done + 1)
            self.log.count(done, self.step.last, update.gradient_norm)
            if update.ends_epoch:
                self.end_epoch(done)
            elif done % LOG_EVERY == 0:
                self.log.write(done)
            if time.monotonic() - saved >= self.output.save_every:
                self.earlier.save_state(self.state(done))
                saved = time.monotonic()
        return self.finish(done)

    def watched(self, updates: Iterator[Any]) -> Iterator[Any]:
        """With a progress bar. The first update tells how many there will be."""
        if first := next(updates, None):
            yield first
            yield from progress(updates, f"stage {self.log.stage}", "step", total=first.steps, initial=first.step)

    def begin(self) -> int:
        self.end_epoch(0)  # the incoming weights compete too
        return 0

    def end_epoch(self, step: int) -> None:
        self.hits = self.validation.hits() if self.validation else []
        scores = {"val_top1": top1(self.hits)} if self.hits else {}
        if scores and not (self.best and sum(self.best.hits) > sum(self.hits)):  # a tie goes to the later
            self.best = Best(self.hits, step, snapshot(self.encoder))
        if entry := self.log.write(step, **scores):
            note("  ".join(f"{name} {value}" for name, value in entry.items()))

    def finish(self, steps: int) -> Outcome:
        self.name_failed()
        if not (self.best and self.validation):
            return Outcome(self.encoder, self.log.entries)
        step, hits = steps, self.hits
        if self.validation.is_surely_better(self.best.hits, hits):  # by chance alone, some epoch is always ahead
            self.encoder.load_state_dict(self.best.weights, strict=False)
            step, hits = self.best.step, self.best.hits
        summary = f"the weights of step {step} of {steps}, validation top-1 {top1(hits):.1f}"
        return Outcome(self.encoder, self.log.entries, summary)

    def add_correction(self, outcome: Outcome, kept: np.ndarray) -> Outcome:
        if self.step.extras.correction == "off" or not outcome.is_new:
            return outcome
        if not (finish := correct(self.feeder, self.step.data, kept, self.step.extras.crowding)):
            note(f"no correction for new products: it needs {FEWEST_PRODUCTS} products")
        self.name_failed()
        return outcome._replace(encoder=Encoder(self.encoder.backbone, self.encoder.pooling, finish))

    def name_failed(self) -> None:
        """The files that have gone bad since the last call."""
        for picture, problem in list(self.feeder.failed.items())[self.named :]:
            note(f"skipped during training: {picture.path}: {problem}")
        self.named = len(self.feeder.failed)

    def state(self, step: int) -> Record:
        """All that a killed run needs to go on."""
        return dict(
            step=step,
            weights=snapshot(self.encoder),
            optimizer=self.optimizer.state_dict(),
            best=self.best and tuple(self.best),
            hits=self.hits,
            last=vars(self.step.last),
            entries=self.log.entries,
            pending=self.log.pending,
        )

    def resume(self, state: Record) -> int:
        if state["weights"].keys() != self.encoder.trainable().keys():
            raise UserError(f"{self.output.resume_file} was written under another transformers: delete it")
        self.encoder.load_state_dict(state["weights"], strict=False)
        self.optimizer.load_state_dict(state["optimizer"])
        self.best, self.step.last = state["best"] and Best(*state["best"]), Totals(**state["last"])
        self.log.entries, self.log.pending = state["entries"], state["pending"]
        self.hits = state["hits"]
        note(f"resuming at step {state['step']}")
        return state["step"]


def trainer_for(assembled: Assembled, recipe: Any, earlier: Earlier, always_plain: bool) -> Trainer:
    """Its `recipe` is the one to train with: a few crops get a larger share of catalog queries."""
    (feeder, selection, data, extras, _), output = assembled, earlier.output
    recipe = replace(recipe, catalog_share=share_for(len(data.crops), recipe.catalog_share, extras.least_queries))
    crowding = extras.crowding if extras.correction == "on" else None
    validation = Validation(feeder, data, selection.val, selection.gallery, crowding) if selection.val else None
    step, log = Step(feeder, data, extras, always_plain), Log(output.stage, output.folder / f"log{output.stage}.jsonl")
    return Trainer(step, feeder.method.make_optimizer(step.encoder, recipe), log, validation, earlier, recipe)

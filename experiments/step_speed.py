"""The benchmark's rows on training steps. Ours and the baselines all go through the loop of common.py."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

import common
import stage2
import stage3
from cat2real.commands.console import keep_freed_memory
from cat2real.errors import import_extra
from cat2real.model.checkpoints import read_record
from cat2real.model.devices import mixed_precision
from cat2real.model.embedding import Embedder
from cat2real.streams import batches, in_threads
from cat2real.training.loader import Loader
from cat2real.training.step import Step, Totals
from experiments.stages import prepared
from experiments.timing import STEPS, Rows, race, row

BASELINES = ("plain loop", "pytorch-metric-learning")


class Side:
    """A stage's real run; and the same backbone as transformers runs it, with the same frozen layers."""

    def __init__(self, ours: bool, stage: int, ckpt: Path, out: str) -> None:
        self.stage = stage
        self.data, self.recipe, self.trainer, folder = prepared(stage, "--ckpt", ckpt, "--out", f"{out}/{stage}-{ours}")
        data, recipe, encoder, step = self.data, self.recipe, self.trainer.encoder, self.trainer.step
        similar = common.Similarities(
            *folder.read_similarities(partial(common.similarities, data, step.loader.embed, recipe))
        )
        kept = common.passes_filter(similar.scores.max(axis=1), recipe.threshold, recipe.drop_share)
        self.draw = (stage2 if stage == 2 else stage3).sample(data, recipe, similar, kept, np.random.default_rng(0))
        self.uncached = Loader(Embedder(encoder, step.loader.embedder.halves), common.augmented, False, False)
        if ours:  # the stage before has met every unaugmented image, and left its frozen half in the cache
            step.loader.embed(data.images + data.crops)
        self.done = 0
        self.model = copy.deepcopy(encoder.backbone.model)
        # A timed step does all the work of an update, at a rate of zero.
        trainable = [p for p in (encoder if ours else self.model).parameters() if p.requires_grad]
        self.idle = torch.optim.AdamW(trainable, 0, fused=True)

    def updates(self, model: Any, embed: common.Embed, **options: Any) -> Iterator[common.Update]:
        choose = partial(stage3.nearest_views, self.data, embed) if self.stage == 3 else None
        return common.train(model, self.data, self.recipe, self.stage, lambda _: self.draw, choose, **options)

    def our_updates(self, step: Step, optimizer: torch.optim.Optimizer, done: int) -> Iterator[common.Update]:
        options = dict(encode=step.loader.encode, backward=step.backward, optimizer=optimizer, done=done)
        return self.updates(step.encoder, step.embed, **options)

    def take(self, kind: str, turn: int) -> list[float]:
        """The timed steps are spread over the first epoch; "train" trains up to one. Ours give the active share."""
        i = max(0, int((turn - 0.5) / STEPS * -(-len(self.draw.queries) // self.recipe.effective_batch)))
        if kind == "train":
            updates = self.our_updates(self.trainer.step, self.trainer.optimizer, self.done)
            while self.done < i:
                self.done = next(updates).step
        elif kind in BASELINES:
            losses = common.triplet_losses if kind == "plain loop" else library_losses
            embed = torch.no_grad()(lambda pictures: self.encode(list(map(common.Input, pictures))).cpu())
            next(self.updates(self.model, embed, encode=self.encode, losses=losses, optimizer=self.idle, done=i))
        else:
            loader = self.uncached if kind == "uncached" else self.trainer.step.loader
            plain = common.plain_backward, common.number_inputs
            step = Step(loader, self.data, self.trainer.step.extras, *plain, always_plain=kind == "all active")
            step.last = Totals(triplets=1)
            next(self.our_updates(step, self.idle, i))
            return [step.last.active / step.last.triplets]
        return []

    def encode(self, inputs: Sequence[common.Input]) -> Tensor:
        backbone, embedder, parts = self.trainer.encoder.backbone, self.uncached.embedder, []
        fetched = in_threads(embedder.fetch, map(self.uncached.request, inputs), embedder.workers)
        for chunk in batches(fetched, embedder.halves.chunk):
            pixels = torch.from_numpy(np.array([item.pixels for item in chunk])).to(self.model.device)
            with mixed_precision(pixels.device):
                parts.append(self.model((pixels.permute(0, 3, 1, 2) - backbone.mean) / backbone.std).pooler_output)
        return normalize(torch.cat(parts).float())


def library_losses(
    triplets: Sequence[common.Triplet], rows: dict[common.Input, int], vectors: Tensor, recipe: Any
) -> Tensor:
    losses, distances, reducers = (
        import_extra(f"pytorch_metric_learning.{name}", "peers") for name in ("losses", "distances", "reducers")
    )
    loss = losses.TripletMarginLoss(
        recipe.margin, distance=distances.LpDistance(power=2), reducer=reducers.SumReducer()
    )
    places = torch.tensor([[rows[t.query], rows[t.positive], rows[t.negatives[0]]] for t in triplets])
    return loss(vectors, indices_tuple=tuple(places.to(vectors.device).T))


def serve(pipe: Connection, ours: bool, *args: Any) -> None:
    """A side's own process, so that the baselines run with the default allocator, as they would elsewhere."""
    if ours:
        keep_freed_memory()
    side = Side(ours, *args)
    while request := pipe.recv():
        pipe.send(side.take(*request))


def race_steps(stage: int, ckpt: Path, folder: str, *sides: Sequence[str]) -> tuple[dict[str, float], str]:
    """Seconds for a step in each of our ways and of the baselines, and a name for the measure."""
    context, pipes, active = get_context("spawn"), dict[str, Connection](), list[float]()
    for ours, kinds in zip((True, False), sides, strict=True):
        here, there = context.Pipe()
        context.Process(target=serve, args=(there, ours, stage, ckpt, folder), daemon=True).start()
        there.close()
        pipes |= dict.fromkeys(kinds, here)

    def ask(kind: str, i: int) -> None:
        pipe = pipes["fast" if kind == "train" else kind]
        pipe.send((kind, i))
        shares = pipe.recv()
        active.extend(shares if i else [])

    seconds = race(partial(ask, "train"), **{kind: partial(ask, kind) for kind in pipes})
    for pipe in set(pipes.values()):
        pipe.send(None)
    return seconds, f"Stage {stage}, triplets/s, {np.mean(active):.0%} active"


def stage2_rows(ckpt: Path, folder: str) -> Rows:
    seconds, measure = race_steps(2, ckpt, folder, ["fast", "uncached", "all active"], BASELINES)
    size, plain = effective_batch(ckpt), seconds["plain loop"]
    yield from (row(measure, size, seconds["fast"], seconds[name], name) for name in BASELINES)
    yield row("The same with --cache-gb 0", size, seconds["uncached"], plain, "plain loop")
    yield row("The step taken when every triplet is active", size, seconds["all active"], plain, "plain loop")


def stage3_rows(ckpt: Path, folder: str) -> Rows:
    seconds, measure = race_steps(3, ckpt, folder, ["fast"], ["plain loop"])
    yield row(measure, effective_batch(ckpt), seconds["fast"], seconds["plain loop"], "plain loop")


def effective_batch(ckpt: Path) -> int:
    settings = read_record(ckpt)["settings"]
    return settings["batch"] * settings["accumulate"]

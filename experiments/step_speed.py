"""The benchmark's rows on training steps, with the baselines."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

import stage2
import stage3
from cache import Embedder
from checkpoints import read_file
from cli import import_extra
from common import Draw, Triplet, View, warmup_cosine
from experiments.timing import STEPS, Rows, race, row
from fast import fast_step
from runs import Run
from settings import Settings, stage_parser
from similarities import read_similarities
from steps import distinct_views, make_triplets, plain_step, summed_loss
from streams import batches, in_threads
from training import State, make_optimizer, update


class Trainer:
    """A stage's real run, and the same backbone as transformers runs it, with the same frozen layers."""

    def __init__(self, ours: bool, stage: int, ckpt: Path, out: str) -> None:
        self.run = run = Run(stage, stage_parser(stage, "").parse_args(["--ckpt", str(ckpt), "--out", out]))
        similar = read_similarities(run)
        run.filter_crops(similar.scores.max(axis=1))
        draw, size = (
            (stage2 if stage == 2 else stage3).sample(run, similar, np.random.default_rng(0)),
            run.settings.step_size,
        )
        self.draws = [Draw(*(column[i : i + size] for column in draw)) for i in range(0, len(draw.queries), size)]
        self.state = State()
        self.optimizer, self.uncached = make_optimizer(run), Embedder(run.encoder)
        losses, distances, reducers = (
            import_extra(f"pytorch_metric_learning.{name}", "peers") for name in ("losses", "distances", "reducers")
        )
        self.library_loss = losses.TripletMarginLoss(
            run.settings.margin, distance=distances.LpDistance(power=2), reducer=reducers.MeanReducer()
        )
        # The stage before has met every unaugmented image, and left its frozen half in the cache.
        if ours:
            run.embedder.embed(run.catalog.images + run.crops)
        self.model = type(run.encoder.model)(run.encoder.model.config).to(run.encoder.device).eval()
        self.model.load_state_dict(run.encoder.model.state_dict())
        for name, weights in self.model.named_parameters():
            weights.requires_grad_(name in run.encoder.trainable())
        self.their_optimizer = torch.optim.AdamW([w for w in self.model.parameters() if w.requires_grad], 0, fused=True)

    def encode(self, views: Sequence[View]) -> Tensor:
        encoder, parts = self.run.encoder, []
        for chunk in batches(in_threads(self.uncached.fetch, views, self.uncached.workers), self.uncached.chunk):
            pixels = torch.from_numpy(np.stack([array for *_, array in chunk])).to(encoder.device)
            with encoder.mixed_precision():
                parts.append(self.model((pixels.permute(0, 3, 1, 2) - encoder.mean) / encoder.std).pooler_output)
        return normalize(torch.cat(parts).float())

    def theirs(self, draw: Draw, i: int, library_loss: Any = None) -> None:
        triplets: list[Triplet] = make_triplets(self.run, draw, i)
        views = distinct_views(triplets)  # the baselines also encode a recurring image once
        vectors = self.encode(views)
        if library_loss:
            places = torch.tensor([[views.index(view) for view in t.views()] for t in triplets], device=vectors.device)
            library_loss(vectors, indices_tuple=tuple(places.T)).backward()
        else:
            (summed_loss(triplets, views, vectors, self.run.settings)[0] / len(triplets)).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.their_optimizer.step()
        self.their_optimizer.zero_grad()

    def choose_in_full(self, draw: Draw) -> Draw:
        """Stage 3's choice, with each distinct candidate going through the whole network."""
        embedder = self.run.embedder
        embedder.embed = torch.no_grad()(lambda pictures: self.encode(list(map(View, pictures))).cpu())  # type: ignore
        chosen = stage3.nearest_views(self.run, draw)
        del embedder.embed
        return chosen

    def step(self, kind: str, turn: int) -> list[float]:
        """The timed steps are spread evenly over the stage's first epoch; "train" really trains up to one."""
        i = max(0, int((turn - 0.5) / STEPS * len(self.draws)))
        if kind != "train":
            return self.take(kind, i, State(), rate=0)
        settings = self.run.settings
        for done in range(self.state.step, i):
            self.take("fast", done, self.state, warmup_cosine(done, settings.epochs * len(self.draws), settings.warmup))
        return []

    def take(self, kind: str, i: int, state: State, rate: float) -> list[float]:
        """Take step i one of the ways. Ours return the share of active triplets."""
        run, draw = self.run, self.draws[i]
        if run.stage == 3:
            draw = stage3.nearest_views(run, draw) if kind == "fast" else self.choose_in_full(draw)
        if kind in ("plain loop", "pytorch-metric-learning"):
            self.theirs(draw, i, self.library_loss if kind != "plain loop" else None)
            return []
        step = plain_step if kind == "all active" else fast_step  # the plain step's cost is the same for any share
        totals = step(self.uncached if kind == "uncached" else run.embedder, make_triplets(run, draw, i), run.settings)
        update(run, self.optimizer, state, totals, rate)
        return [float(totals[2] / totals[0])]


def serve(pipe: Connection, ours: bool, *args: Any) -> None:
    """A side's own process, so that the baselines run with the default allocator, as they would elsewhere."""
    with nullcontext() if ours else patch("shortcuts.keep_freed_memory"):
        trainer = Trainer(ours, *args)
    while request := pipe.recv():
        pipe.send(trainer.step(*request))


def race_steps(stage: int, ckpt: Path, folder: str, *sides: list[str]) -> tuple[dict[str, float], str]:
    """Triplets a second for each of our ways and of the baselines, and a name for the measure."""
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
    baselines = ["plain loop", "pytorch-metric-learning"]
    seconds, measure = race_steps(2, ckpt, folder, ["fast", "uncached", "all active"], baselines)
    size, plain = step_size(ckpt), seconds["plain loop"]
    yield from (row(measure, size, seconds["fast"], seconds[name], name) for name in baselines)
    yield row("The same with --cache-gb 0", size, seconds["uncached"], plain, "plain loop")
    yield row("The step taken when every triplet is active", size, seconds["all active"], plain, "plain loop")


def stage3_rows(ckpt: Path, folder: str) -> Rows:
    seconds, measure = race_steps(3, ckpt, folder, ["fast"], ["plain loop"])
    yield row(measure, step_size(ckpt), seconds["fast"], seconds["plain loop"], "candidates in full")


def step_size(ckpt: Path) -> int:
    return Settings(**read_file(ckpt, "checkpoint")["settings"]).step_size

"""The one loop that all stages use."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

import ranks
from checkpoints import load_checkpoint, save_file
from cli import UserError, leader, note, progress, write_text
from common import Draw, learning_rates, rank_products, warmup_cosine
from fast import WORTHWHILE, fast_step
from outputs import save_result, write_dropped
from runs import Run
from steps import make_triplets, plain_step

LOG_EVERY = 10  # steps


@dataclass
class State:
    """With the weights and the optimiser, all that a killed run needs to go on."""

    step: int = 0
    active: float = 1.0  # share of the last step's triplets
    window: list[list[float]] = field(default_factory=list)  # totals of the steps not yet logged
    log: list[dict[str, Any]] = field(default_factory=list)
    best_top1: float = -1.0
    best_step: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)


def train(run: Run, sample: Callable[[Generator], Draw], choose: Callable[[Draw], Draw] | None = None) -> None:
    """Train on `sample`'s triplets, drawn anew each epoch; `choose` may revise them in each step."""
    if run.finished:
        note(f"{run.result} is already this run's result")
        run.encoder.model.load_state_dict(load_checkpoint(run.result)[0].model.state_dict())
        return
    settings, size = run.settings, run.settings.step_size
    optimizer = make_optimizer(run)
    per_epoch = math.ceil(len(run.epoch_queries(np.random.default_rng(0))) / size)
    steps = per_epoch * settings.epochs
    state, saved = begin(run, optimizer), time.monotonic()
    with progress(None, f"stage {run.stage}", total=steps, initial=state.step, unit="step") as bar:
        for epoch in range(state.step // per_epoch, settings.epochs):
            draw = sample(np.random.default_rng([settings.seed, run.stage, epoch]))
            for start in range(state.step % per_epoch * size, len(draw.queries), size):
                rows = ranks.my_share(range(len(draw.queries))[start : start + size])
                mine = Draw(*(column[list(rows)] for column in draw))
                # Weights change only between steps, so one choice serves all of a step's mini-batches.
                triplets = make_triplets(run, choose(mine) if choose else mine, state.step)
                step = fast_step if state.active < WORTHWHILE and not run.args.plain else plain_step
                totals = step(run.embedder, triplets, settings)
                update(run, optimizer, state, totals, warmup_cosine(state.step, steps, settings.warmup))
                bar.update()
                if state.step % per_epoch == 0 or state.step % LOG_EVERY == 0:
                    bar.set_postfix(log(run, state, validate_now=state.step % per_epoch == 0), refresh=False)
                if time.monotonic() - saved >= run.args.save_every:
                    save_state(run, optimizer, state)
                    saved = time.monotonic()
    finish(run, state)


def make_optimizer(run: Run) -> torch.optim.Optimizer:
    encoder, settings = run.encoder, run.settings
    rates = learning_rates(
        encoder.heads(), encoder.blocks, settings.base_rate, settings.step_size, settings.layer_decay
    )
    groups = []
    for weights in encoder.trainable().values():  # one that Eq. 4 does not reach is a KeyError
        weights.grad = torch.zeros_like(weights)  # a step with no active triplet is still a step
        decay = settings.weight_decay if weights.ndim == 2 else 0.0
        groups.append({"params": [weights], "peak": rates[weights], "weight_decay": decay})
    return torch.optim.AdamW(groups, fused=True)


def update(run: Run, optimizer: torch.optim.Optimizer, state: State, totals: Tensor, schedule: float) -> None:
    """Average the gradient over the effective batch, clip it, and move the weights."""
    weights = list(run.encoder.trainable().values())
    gradients = [w.grad for w in weights if w.grad is not None]
    ranks.add_up([totals, *gradients])
    for gradient in gradients:
        gradient /= run.settings.step_size
    norm = torch.nn.utils.clip_grad_norm_(weights, run.settings.clip)
    if not (totals.isfinite().all() and norm.isfinite()):
        raise UserError(
            f"step {state.step + 1}: the embeddings or gradients are not finite. Training has "
            "diverged: lower --base-rate, and pass --overwrite"
        )
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * schedule
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    run.embedder.current = {}
    state.step += 1
    state.active = float(totals[2] / totals[0].clamp(min=1))
    state.window.append(totals.tolist())


def log(run: Run, state: State, validate_now: bool) -> dict[str, float]:
    """Record the means since the last entry, and stop if the embeddings have collapsed."""
    means = {}
    if state.window:
        count, *sums = np.sum(state.window, axis=0).tolist()
        if not count:
            raise UserError("the images can no longer be read: put them back and run the same command")
        names = "loss", "active", "positive_distance", "negative_distance"
        means = {name: float(f"{total / count:.4g}") for name, total in zip(names, sums, strict=True)}
        first = next((entry for entry in state.log if "loss" in entry), means)
        if means["negative_distance"] < max(1e-7, first["negative_distance"] / 100):
            raise UserError(
                f"step {state.step}: the embeddings have collapsed to one point (distance to negatives "
                f"{means['negative_distance']}). Lower --base-rate, and pass --overwrite"
            )
    if validate_now and run.val:
        means["val_top1"] = validate(run, state)
    state.window = []
    if means:
        state.log.append({"stage": run.stage, "step": state.step, **means})
        if validate_now:
            note("  ".join(f"{name} {value}" for name, value in state.log[-1].items()))
    if leader():
        write_text(run.out / f"log{run.stage}.jsonl", "".join(json.dumps(entry) + "\n" for entry in state.log))
    return {name: means[name] for name in ("loss", "active") if name in means}


def validate(run: Run, state: State) -> float:
    """Top-1 on the validation split. The best weights so far are kept; a tie goes to the later."""
    crops, images = run.embed(run.val, "validating"), run.embed(run.gallery.images, "validating")
    ranking = rank_products(crops, images, run.gallery.owner, top=1)
    top1 = round(100 * float(np.mean(ranking.products[:, 0] == run.gallery.labels(run.val))), 2)
    if top1 >= state.best_top1:
        state.best_top1, state.best_step, state.best_weights = top1, state.step, snapshot(run)
    return top1


def snapshot(run: Run) -> dict[str, Tensor]:
    return {name: weights.detach().to("cpu", copy=True) for name, weights in run.encoder.trainable().items()}


def begin(run: Run, optimizer: torch.optim.Optimizer) -> State:
    """Go on where the same command was killed, or start by scoring the incoming weights."""
    if saved := run.saved_state:
        if saved["weights"].keys() != run.encoder.trainable().keys():
            raise UserError(f"{run.unfinished} was written under another transformers: delete it")
        run.encoder.model.load_state_dict(saved["weights"], strict=False)
        optimizer.load_state_dict(saved["optimizer"])
        note(f"resuming at step {saved['state']['step']}")
        return State(**saved["state"])
    note(f"stage {run.stage}: {run.kept.sum()} crops, {len(run.catalog.ids)} products, {len(run.val)} validation crops")
    state = State()
    if leader():
        write_dropped(run)
    log(run, state, validate_now=True)
    return state


def save_state(run: Run, optimizer: torch.optim.Optimizer, state: State) -> None:
    if leader():
        content = dict(
            run=run.identity,
            settings=asdict(run.settings),
            state=vars(state),
            weights=snapshot(run),
            optimizer=optimizer.state_dict(),
        )
        save_file(run.unfinished, "resume file", content)


def finish(run: Run, state: State) -> None:
    for picture, problem in run.embedder.failed.items():
        note(f"skipped during training: {picture.path}: {problem}")
    summary = ""
    if run.val:
        run.encoder.model.load_state_dict(state.best_weights, strict=False)
        summary = f": the weights of step {state.best_step} of {state.step}, validation top-1 {state.best_top1:.1f}"
    if run.stage == 3 and run.settings.correction == "on":
        run.correct()
    if leader():
        save_result(run, state.log)
        run.unfinished.unlink(missing_ok=True)
        print(f"{run.result}{summary}")

"""Training the detector's head. Each step draws one new shelf, and learns from it and from some recent ones.

The frozen backbone costs far more than the head, so a shelf's features are used several times.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from cat2real.errors import UserError
from cat2real.feedback import note, progress
from cat2real.model.backbones import Backbone
from cat2real.model.encoder import fingerprint
from cat2real.model.files import ResumeFile, plain_values
from cat2real.shelves.compose import Shelf
from cat2real.shelves.detector import Detector, new_head
from cat2real.shelves.network import Boxes, Head, detection_loss, patch_features
from cat2real.shelves.photos import Photo
from cat2real.sources import package_fingerprint
from cat2real.streams import in_threads

BATCH, RECENT = 6, 600  # shelves in a step, and how many of the last they are drawn from
RATE, WEIGHT_DECAY, DROPOUT = 3e-3, 0.05, 0.1
GAP_WEIGHT, RAIL_WEIGHT = 1.0, 0.5  # of their losses, against the products'


class Example(NamedTuple):
    features: Tensor
    boxes: Tensor
    known: Tensor | None
    gaps: Tensor | None
    rails: Tensor | None  # the share of each cell that they cover


def identify(backbone: Backbone, packs: Sequence[Image.Image], photos: Sequence[Photo], steps: int, seed: int) -> str:
    """A training is its backbone, its data's content, its settings, and the code in this folder."""
    data = [
        [zlib.crc32(pack.tobytes()) for pack in packs],
        [(p.digest, p.boxes.tolist(), p.known is None) for p in photos],
    ]
    return fingerprint(backbone.parameters(), [data, steps, seed, package_fingerprint(["shelves/*.py"])])


def train_detector(
    backbone: Backbone, draw: Callable[[Generator], Shelf], steps: int, seed: int, workers: int, resuming: ResumeFile
) -> Detector:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        head = new_head(backbone).to(backbone.mean.device)
    optimizer = torch.optim.AdamW(head.parameters(), RATE, weight_decay=WEIGHT_DECAY, fused=True)
    done = resume(resuming, head, optimizer)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: rate_factor((done + i + 1) / (steps + 1)))
    first, losses = max(0, done - RECENT + 1), []  # a resumed run draws the recent ones again
    recent: dict[int, Example] = {}
    shelves = in_threads(lambda i: draw(np.random.default_rng([seed, i])), range(first, steps), workers, ahead=4)
    for step, example in enumerate(
        progress(examples(backbone, shelves), "detector", "step", total=steps, initial=first), first
    ):
        recent[step] = example
        recent.pop(step - RECENT, None)
        if step < done:
            continue
        rng = np.random.default_rng([seed, step, 1])
        batch = [example, *(recent[i] for i in rng.integers(max(0, step - RECENT + 1), step + 1, BATCH - 1))]
        losses.append(learn(head, batch, rng))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if (step + 1) % max(1, steps // 10) == 0:
            note(f"step {step + 1} of {steps}: loss {np.mean(losses):.3f}")
            losses.clear()
        state = dict(step=step + 1, head=dict(head.state_dict()), optimizer=optimizer.state_dict())
        resuming.save_if_due(state.copy)
    return Detector(backbone, head.requires_grad_(False))


def rate_factor(share_done: float) -> float:
    return min(share_done / 0.05, (1 + math.cos(math.pi * share_done)) / 2)


def examples(backbone: Backbone, shelves: Iterator[Shelf]) -> Iterator[Example]:
    for shelf in shelves:
        features = patch_features(backbone, torch.from_numpy(np.array(shelf.image))[None])
        cells = 2 * features.shape[3], 2 * features.shape[2]
        rails = np.asarray(shelf.rails.resize(cells, Image.Resampling.BOX)).ravel() / 255 if shelf.rails else None
        marks = (None if part is None else features.new_tensor(part) for part in (shelf.known, shelf.gaps, rails))
        yield Example(features.half(), features.new_tensor(shelf.boxes), *marks)


def learn(head: Head, batch: list[Example], rng: Generator) -> float:
    """Leave the gradient of the batch's loss in the head. Features are dropped at random, so that it leans on none."""
    features = torch.cat([example.features for example in batch]).float()
    kept = rng.random((*features.shape[:2], 1, 1)) >= DROPOUT
    seen = head(features * torch.from_numpy(kept / (1 - DROPOUT)).float().to(features.device))
    centres = head.centres(features)
    loss = detection_loss(seen.products, centres, [e.boxes for e in batch], [e.known for e in batch])
    for example, logits, corners, rails in zip(batch, *seen.gaps, seen.rails, strict=True):
        if example.gaps is not None and example.rails is not None:
            of_gaps = detection_loss(Boxes(logits[None], corners[None]), centres, [example.gaps], [None])
            of_rails = binary_cross_entropy_with_logits(rails, example.rails)
            loss = loss + (GAP_WEIGHT * of_gaps + RAIL_WEIGHT * of_rails) / len(batch)
    loss.backward()
    if not torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0).isfinite():
        raise UserError("the detector's gradients are not finite: the backbone's weights are broken")
    return loss.item()


def resume(resuming: ResumeFile, head: Head, optimizer: torch.optim.Optimizer) -> int:
    """The steps that this same training had made when it was killed."""
    if not resuming.path.exists():
        return 0
    if (plain_values(resuming.path) or {}).get("run") != resuming.identity["run"]:
        note(f"{resuming.path} is of a training with other data or settings: starting anew")
        return 0
    saved = resuming.read()
    head.load_state_dict(saved["head"])
    optimizer.load_state_dict(saved["optimizer"])
    note(f"resuming at step {saved['step']}")
    return saved["step"]

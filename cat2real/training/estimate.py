"""Roughly how long a stage will take: a few images are timed, and the stage's passes are counted."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cat2real.data.pictures import Picture
from cat2real.model.embedding import Embedder
from cat2real.model.processes import process_count
from cat2real.training import validation
from cat2real.training.mining import searched_part
from cat2real.training.selection import STAND_INS, Selection
from cat2real.training.settings import Extras

LONG = 2 * 3600  # seconds
READING = 2e-9  # seconds for a byte of the cache


class Workload(NamedTuple):
    crops: int
    products: int
    images: int  # of the catalog, that are trained on
    validation: int  # images that each validation embeds
    once: int  # further images that the frozen half sees once: the mined catalog, and the fixed scenes
    queries: int  # in an epoch


class Costs(NamedTuple):
    """Seconds for one image, and how many the cache holds."""

    frozen: float
    forward: float  # of the half that trains
    backward: float
    room: float
    cold: float  # the share of the pictures that it does not hold yet


def workload(selection: Selection, unlabelled: int, recipe: Any, extras: Extras, stage: int) -> Workload:
    """Before the pseudo-labels and the mining have said which crops and products take part."""
    catalog, crops = selection.catalog, len(selection.crops) + unlabelled
    crops = min(crops, extras.most_images or crops)
    photographed = sorted({catalog.number[crop.product] for crop in selection.crops})[:crops]
    products, images, once = len(catalog.ids), len(catalog.images), 0
    is_large = extras.rivals is not None and products - len(photographed) > extras.rivals
    if is_large:
        products = len(photographed) + (extras.rivals or 0)
        images = int(catalog.counts[photographed].sum()) + (extras.rivals or 0)
    if stage == 1 and (unlabelled or (is_large and crops)):
        once += max(0, len(searched_part(catalog).images) - images)
    stand_ins = len(photographed) if is_large and crops else products
    stand_ins = stand_ins if extras.rivals is None else min(stand_ins, STAND_INS)
    once += recipe.copies * stand_ins
    queries = max(crops / (1 - recipe.catalog_share), crops + stand_ins - len(photographed), extras.least_queries)
    bank = min(crops, validation.SMALL_BANK) if extras.correction == "on" else 0
    validated = len(selection.val) + len(selection.gallery.images) + bank if selection.val else 0
    return Workload(crops, products, images, validated, once, round(queries if crops else max(queries, 1024)))


def measure_costs(embedder: Embedder, some: Sequence[Picture]) -> Costs:
    encoder, halves = embedder.encoder, embedder.halves
    count = 2 if encoder.device.type == "cpu" else 32
    pixels = torch.zeros(count, encoder.size, encoder.size, 3, dtype=torch.uint8)

    @torch.no_grad()
    def timed(half: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[Tensor, float]:
        seconds = []
        for _ in range(3):  # the first time warms up, and other work may get in the way
            start, result = time.perf_counter(), half(inputs)
            result.flatten()[0].item()  # wait for a GPU
            seconds.append(time.perf_counter() - start)
        return result, min(seconds) / len(inputs)

    hidden, frozen = timed(halves.lower, pixels)
    forward = timed(halves.upper, hidden)[1]
    if forward < frozen / 4:  # on so few images, a head alone spends most of its time fetching its weights
        forward = timed(halves.upper, torch.cat([hidden] * 16))[1]
    room = embedder.cache.budget / hidden[0].nbytes if embedder.cache else 0
    cold = sum(embedder.fetch(embedder.request(picture)).hidden is None for picture in some) / len(some)
    return Costs(frozen, forward + READING * hidden[0].nbytes, 2 * forward, room, cold)


def seconds_for(stage: int, recipe: Any, work: Workload, costs: Costs) -> float:
    """Half of the triplets are taken to need a backward pass."""
    catalog_images = min(1 + recipe.negatives, work.images / recipe.effective_batch)  # for each query
    trained = recipe.epochs * work.queries * (1 + catalog_images)
    views = work.images / work.products
    chosen = trained * views / 2 if stage == 3 and views > 1 else 0
    embedded = chosen + (recipe.epochs + 1) * work.validation + work.images + work.crops

    distinct = work.images + work.crops + work.validation
    fresh = 0 if recipe.copies else trained * max(recipe.augment, recipe.augment_crops)
    missed = (trained - fresh + embedded) * max(0, 1 - costs.room / distinct)
    frozen = (work.once + min(distinct, costs.room)) * costs.cold + fresh + missed
    upper = (trained + embedded) * costs.forward + trained * costs.backward / 2
    return (frozen * costs.frozen + upper) / process_count()


def duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{seconds / 3600:.0f} hours" if seconds >= LONG else f"{minutes} minute{'s' * (minutes > 1)}"


def forecast(stage: int, seconds: float, recipe: Any) -> str:
    text = f"stage {stage} will take roughly {duration(seconds)}"
    if seconds * (3 if stage == 1 and recipe.train_blocks != 0 else 1) < LONG:  # two more such stages follow
        return text
    if recipe.train_blocks != 0:
        return f"{text}. With --preset best, the frozen network sees each image once, which is many times cheaper"
    return f"{text}. The cheapest recipe is --preset fast"

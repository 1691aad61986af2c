"""From a model, a recipe and the user's data to what a stage trains on, and with."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import torch

from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.extensions.context import fit_heights
from cat2real.extensions.correction import are_enough
from cat2real.extensions.words import WordsHead
from cat2real.feedback import note
from cat2real.model.arithmetic import describe_running, use_arithmetic
from cat2real.model.checkpoints import Model
from cat2real.model.embedding import Embedder
from cat2real.model.files import Record
from cat2real.model.halves import frozen_blocks, where_it_trains
from cat2real.model.processes import from_leader
from cat2real.training import validation
from cat2real.training.budget import STAND_INS, some_stand_ins, within_budget
from cat2real.training.estimate import Workload, forecast, measure_costs, seconds_for
from cat2real.training.feeder import Feeder
from cat2real.training.parts import head_for, trainable_encoder
from cat2real.training.selection import Selection, describe, sample_of, without_labelled
from cat2real.training.settings import Extras
from cat2real.training.survey import Survey, surveyed, with_rivals

FIRST_LOOK = 192  # packshots from which a new head takes its starting weights
MOST_UNLABELLED = 20_000


class Machine(NamedTuple):
    """The flags of these names."""

    cache_gb: float
    workers: int | None
    arithmetic: str


class Assembled(NamedTuple):
    feeder: Feeder
    selection: Selection
    data: Any  # common.py's dataset
    extras: Extras  # with the head that the data allows
    found: Record  # what the survey has found, for the checkpoint


class Assembly(NamedTuple):
    stage: int
    model: Model
    method: ModuleType
    recipe: Any
    machine: Machine
    attempts: Sequence[Record]  # what this stage has left in the output folder

    def assemble(self, selection: Selection, unlabelled: Sequence[Picture], extras: Extras) -> Assembled:
        unlabelled = without_labelled(unlabelled, selection.crops)
        unlabelled = sample_of(unlabelled, min(MOST_UNLABELLED, extras.most_images or MOST_UNLABELLED))
        head = extras.head if unlabelled else head_for(extras.head, selection.catalog.labels(selection.crops))
        if head == "words" and self.recipe.train_blocks != 0:
            raise UserError("--head words reads only frozen blocks: pass --train-blocks 0")
        feeder = self.feeder_for(replace(extras, head=head))
        work = workload(selection, len(unlabelled), self.recipe, extras, self.stage)
        note(f"running on {describe_running(feeder.embedder.encoder.backbone)}")
        costs = measure_costs(
            feeder.embedder, sample_of([*selection.catalog.images, *selection.crops, *unlabelled], 16)
        )
        seconds = seconds_for(self.stage, self.recipe, work, costs)
        note(forecast(self.stage, seconds, self.recipe))
        start_head(feeder, selection)

        survey = Survey(feeder, selection.catalog, work.images + work.validation + 4 * STAND_INS)
        if unlabelled:
            guessed = from_leader(survey.guess(unlabelled, selection.crops))
            selection = selection._replace(crops=selection.crops + guessed, guessed=guessed)
            if (head := head_for(head, selection.catalog.labels(selection.crops))) != extras.head:
                feeder = self.feeder_for(replace(extras, head=head))
        selection = within_budget(selection, extras.most_images)
        found = self.rivals(survey, selection, extras)
        selection = with_rivals(selection, found["rivals"]) if found else selection
        found["guessed"] = [(crop.path, crop.box, crop.product) for crop in selection.guessed]
        if extras.shelf_context == "on":
            found["heights"] = fit_heights(selection.crops) or self.model.record.get("heights", {})

        data = self.method.Dataset(selection.catalog.images, selection.crops, selection.catalog.categories)
        if extras.catalog_queries == "scenes" and extras.rivals is not None:
            data.stand_ins = some_stand_ins(data)
        return Assembled(feeder, selection, data, replace(extras, head=head), found)

    def feeder_for(self, extras: Extras) -> Feeder:
        encoder = trainable_encoder(self.model.encoder, self.method, self.recipe.train_blocks, extras.head)
        halves = where_it_trains(encoder)
        use_arithmetic(encoder.backbone, self.machine.arithmetic, frozen_blocks(encoder) if halves.name else 0)
        embedder = Embedder(encoder, halves, self.machine.cache_gb, self.machine.workers)
        return Feeder(embedder, self.method, self.recipe.copies > 0, scenes=extras.catalog_queries == "scenes")

    def rivals(self, survey: Survey, selection: Selection, extras: Extras) -> Record:
        """Those of an earlier stage or attempt, if they were chosen for the same data in the same way."""
        if extras.rivals is None:
            return {}
        mined = self.recipe.negative_products == "similar"
        asked = [describe(selection.catalog.images, selection.crops), extras.backbone, extras.rivals, mined]
        for earlier in (self.model.record, *self.attempts):
            if earlier.get("rivals_for") == asked:
                return {"rivals": earlier["rivals"], "rivals_for": asked}
        rivals = from_leader(survey.rivals(selection.crops, extras.rivals, mined))
        return {"rivals": rivals, "rivals_for": asked}


def start_head(feeder: Feeder, selection: Selection) -> None:
    """A new words head takes its words from packshots; from those of the products that have crops, if any do."""
    pooling, catalog = feeder.embedder.encoder.pooling, selection.catalog
    if isinstance(pooling, WordsHead) and pooling.is_blank:
        products = {crop.product for crop in selection.crops} if are_enough(catalog.labels(selection.crops)) else None
        images = [image for image in catalog.images if not products or image.product in products]
        inputs = list(map(feeder.method.Input, sample_of(images, FIRST_LOOK)))
        pooling.start_from(torch.cat([hidden.cpu() for _, hidden in feeder.lower(inputs)]))
        pooling.load_state_dict(from_leader({name: value.cpu() for name, value in pooling.state_dict().items()}))


def workload(selection: Selection, unlabelled: int, recipe: Any, extras: Extras, stage: int) -> Workload:
    """Before the survey has said which crops and products take part."""
    catalog, crops = selection.catalog, len(selection.crops) + unlabelled
    crops = min(crops, extras.most_images or crops)
    photographed = sorted({catalog.number[crop.product] for crop in selection.crops})[:crops]
    products, images, once = len(catalog.ids), len(catalog.images), 0
    is_large = extras.rivals is not None and products - len(photographed) > extras.rivals
    if is_large:
        products = len(photographed) + (extras.rivals or 0)
        images = int(catalog.counts[photographed].sum()) + (extras.rivals or 0)
    if unlabelled or (is_large and crops and stage == 1):
        once += max(0, len(surveyed(catalog).images) - images)
    stand_ins = (
        products if extras.rivals is None else min(len(photographed) if is_large and crops else products, STAND_INS)
    )
    once += recipe.copies * stand_ins
    queries = max(crops / (1 - recipe.catalog_share), crops + stand_ins - len(photographed), extras.least_queries)
    bank = min(crops, validation.BANK) if extras.correction == "on" else 0
    validated = len(selection.val) + len(selection.gallery.images) + bank if selection.val else 0
    return Workload(crops, products, images, validated, once, round(queries if crops else max(queries, 1024)))

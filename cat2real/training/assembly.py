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
from cat2real.training.budget import STAND_INS, some_stand_ins, within_budget
from cat2real.training.estimate import Workload, forecast, measure_costs, seconds_for, workload
from cat2real.training.feeder import Feeder
from cat2real.training.output import Output
from cat2real.training.parts import head_for, limit_patches, trainable_encoder
from cat2real.training.selection import Selection, describe, sample_of, without_labelled
from cat2real.training.settings import Extras
from cat2real.training.survey import Survey, with_rivals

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
    model: Model
    method: ModuleType
    recipe: Any
    machine: Machine
    output: Output

    def assemble(self, selection: Selection, unlabelled: Sequence[Picture], extras: Extras) -> Assembled:
        unlabelled = without_labelled(unlabelled, selection.crops)
        unlabelled = sample_of(unlabelled, min(MOST_UNLABELLED, extras.most_images or MOST_UNLABELLED))
        head = extras.head if unlabelled else head_for(extras.head, selection.catalog.labels(selection.crops))
        if head == "words" and self.recipe.train_blocks != 0:
            raise UserError("--head words reads only frozen blocks: pass --train-blocks 0")
        limit_patches(self.model.encoder.backbone, extras.patches)
        feeder = self.feeder_for(replace(extras, head=head))
        work = workload(selection, len(unlabelled), self.recipe, extras, self.output.stage)
        note(f"running on {describe_running(feeder.embedder.encoder.backbone)}")
        self.say_how_long(feeder, work, [*selection.catalog.images, *selection.crops, *unlabelled])
        start_head(feeder, selection)

        given = describe(selection.catalog.images, selection.crops, unlabelled)
        survey = Survey(feeder, selection.catalog, work.crops + work.images + work.validation + 4 * STAND_INS)
        guessed = self.guess(survey, selection, unlabelled, given)
        selection = selection._replace(crops=selection.crops + [crop for crop in guessed if crop.product])
        if unlabelled and (head := head_for(head, selection.catalog.labels(selection.crops))) != extras.head:
            feeder = self.feeder_for(replace(extras, head=head))
        selection = within_budget(selection, extras.most_images)
        found = self.rivals(survey, selection, extras, given)
        selection = with_rivals(selection, found["rivals"]) if found else selection
        found |= {"surveyed": given, "unlabelled": [(crop.path, crop.box, crop.product) for crop in guessed]}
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

    def say_how_long(self, feeder: Feeder, work: Workload, pictures: Sequence[Picture]) -> None:
        """Unless a result is there already, and so nothing will be trained."""
        if self.output.overwrite or not self.output.checkpoint.exists():
            stage, costs = self.output.stage, measure_costs(feeder.embedder, sample_of(pictures, 16))
            note(forecast(stage, seconds_for(stage, self.recipe, work, costs), self.recipe))

    def guess(self, survey: Survey, selection: Selection, unlabelled: Sequence[Picture], given: str) -> list[Picture]:
        """Every stage guesses anew, with better weights. On the same data, it is among the products trained on."""
        if not unlabelled:
            return []
        if self.model.record.get("surveyed") == given:
            products = {*self.model.record["products"], *(crop.product for crop in selection.crops)}
            survey = Survey(survey.feeder, selection.catalog.keep(lambda image: image.product in products), 0)
        return from_leader(survey.guess(unlabelled, selection.crops))

    def rivals(self, survey: Survey, selection: Selection, extras: Extras, given: str) -> Record:
        """Those of an earlier stage or attempt, if they were chosen for the same data in the same way."""
        if extras.rivals is None:
            return {}
        mined = self.recipe.negative_products == "similar"
        asked = [given, extras.backbone, extras.rivals, mined]
        for earlier in (self.model.record, *self.output.attempts().values()):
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

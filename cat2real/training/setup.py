"""From a model, the settings and the user's data to what a stage trains on, and with."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.arithmetic import describe_running, drawn_packs, use_arithmetic
from cat2real.model.backbones import Backbone
from cat2real.model.checkpoints import HEADS, Model
from cat2real.model.context import fit_heights, with_stated_sizes
from cat2real.model.correction import FEWEST_CROPS, FEWEST_PRODUCTS, are_enough
from cat2real.model.embedding import Embedder
from cat2real.model.encoder import Encoder, frozen_blocks, where_it_trains
from cat2real.model.files import Record
from cat2real.model.netvlad import NetVLADHead
from cat2real.model.processes import from_leader
from cat2real.model.pruning import Pruning, background_of
from cat2real.training.estimate import Workload, forecast, measure_costs, seconds_for, workload
from cat2real.training.loader import Augment, Loader
from cat2real.training.mining import EmbeddedCatalog, negative_products, with_negatives
from cat2real.training.pseudo_labels import Sorted, sort_out
from cat2real.training.run_folder import Output
from cat2real.training.selection import STAND_INS, Selection, describe, sample_of, within_budget, without_labelled
from cat2real.training.settings import Settings

FIRST_LOOK = 192  # packshots from which a new head takes its starting weights
MOST_UNLABELLED = 20_000
STORED_AS = {"attention+middle": "middle", "attention+words": "words", "words": "words_alone"}
Freeze = Callable[..., None]  # common.py's freeze_lower_half


class Machine(NamedTuple):
    """The flags of these names."""

    cache_gb: float
    workers: int | None
    arithmetic: str


class Prepared(NamedTuple):
    loader: Loader
    selection: Selection
    head: str  # the one that the data allows
    found: Record  # the pseudo-labels, hard negatives and heights, for the checkpoint


class Setup(NamedTuple):
    model: Model
    settings: Settings
    machine: Machine
    output: Output
    freeze: Freeze
    augmented: Augment

    def prepare(self, selection: Selection, unlabelled: Sequence[Picture]) -> Prepared:
        recipe, extras = self.settings.recipe, self.settings.extras
        unlabelled = without_labelled(unlabelled, selection.crops)
        unlabelled = sample_of(unlabelled, min(MOST_UNLABELLED, extras.most_images or MOST_UNLABELLED))
        head = extras.head if unlabelled else head_for(extras.head, selection.catalog.labels(selection.crops))
        if head == "words" and recipe.train_blocks != 0:
            raise UserError("--head words reads only frozen blocks: pass --train-blocks 0")
        limit_patches(self.model.encoder.backbone, extras.patches)
        loader = self.loader_for(head)
        work = workload(selection, len(unlabelled), recipe, extras, self.output.stage)
        note(f"running on {describe_running(loader.encoder.backbone)}")
        self.say_how_long(loader, work, [*selection.catalog.images, *selection.crops, *unlabelled])
        start_head(loader, selection)

        names = {product: selection.catalog.names.get(product, product) for product in selection.catalog.ids}
        given = describe(selection.catalog.images, selection.crops, unlabelled)
        reserved = work.crops + work.images + work.validation + 4 * STAND_INS
        embedded = EmbeddedCatalog(loader, selection.catalog, reserved)
        named, negatives, unlisted = self.pseudo_labelled(embedded, selection, unlabelled, given)
        is_widely_labelled = 4 * len({crop.product for crop in selection.crops}) > len(selection.catalog.ids)
        selection = selection._replace(crops=selection.crops + [crop for crop in named if crop.product])
        if unlabelled and (head := head_for(head, selection.catalog.labels(selection.crops))) != extras.head:
            loader = self.loader_for(head)
        selection = within_budget(selection, extras.most_images)
        found = self.hard_negatives(embedded, selection, given, is_widely_labelled)
        selection = with_negatives(selection, found["rivals"]) if found else selection
        found |= {"surveyed": given, "unlabelled": [(crop.path, crop.box, crop.product) for crop in named]}
        if unlabelled:
            selection = selection._replace(unlisted=negatives)
            found |= {"unlisted": unlisted, "unlisted_share": float(np.clip(np.mean(unlisted), 0.05, 0.95))}
        if extras.shelf_context == "on":
            has_boxes = any(crop.box for crop in selection.crops)
            heights = with_stated_sizes(fit_heights(selection.crops), selection.crops, names)
            found["heights"] = heights if has_boxes else self.model.record.get("heights", {})
        return Prepared(loader, selection, head, found)

    def loader_for(self, head: str) -> Loader:
        recipe, extras = self.settings.recipe, self.settings.extras
        encoder = trainable_encoder(self.model.encoder, self.freeze, recipe.train_blocks, head)
        halves = where_it_trains(encoder)
        use_arithmetic(encoder.backbone, self.machine.arithmetic, frozen_blocks(encoder) if halves.name else 0)
        embedder = Embedder(encoder, halves, self.machine.cache_gb, self.machine.workers)
        return Loader(embedder, self.augmented, recipe.copies > 0, scenes=extras.catalog_queries == "scenes")

    def say_how_long(self, loader: Loader, work: Workload, pictures: Sequence[Picture]) -> None:
        """Unless a result is there already, and so nothing will be trained."""
        if self.output.overwrite or not self.output.checkpoint.exists():
            stage, recipe = self.output.stage, self.settings.recipe
            costs = measure_costs(loader.embedder, sample_of(pictures, 16))
            note(forecast(stage, seconds_for(stage, recipe, work, costs), recipe))

    def pseudo_labelled(
        self, embedded: EmbeddedCatalog, selection: Selection, unlabelled: Sequence[Picture], given: str
    ) -> Sorted:
        """Every stage labels anew, with better weights. On the same data, it keeps to the products trained on."""
        if not unlabelled:
            return Sorted([], [], [])
        earlier = None
        if self.model.record.get("surveyed") == given:
            earlier = self.model.record.get("unlisted")
            products = {*self.model.record["products"], *(crop.product for crop in selection.crops)}
            catalog = selection.catalog.keep(lambda image: image.product in products)
            embedded = EmbeddedCatalog(embedded.loader, catalog, 0)
        return from_leader(sort_out(unlabelled, selection.crops, embedded, earlier))

    def hard_negatives(
        self, embedded: EmbeddedCatalog, selection: Selection, given: str, is_widely_labelled: bool
    ) -> Record:
        """Those of an earlier stage or attempt, if they were chosen for the same data in the same way.

        Where over a quarter of the products have labels, the rest probably stand on the same shelves. As negatives
        only, they would lose their crops to their labelled look-alikes, so there are none.
        """
        recipe, extras = self.settings.recipe, self.settings.extras
        if extras.rivals is None:
            return {}
        mined = recipe.negative_products not in ("category", "random")
        asked = [given, extras.backbone, extras.rivals, mined]
        for earlier in (self.model.record, *self.output.attempts().values()):
            if earlier.get("rivals_for") == asked:
                named = {product for *_, product in earlier["unlabelled"] if product}  # they may have lost their crops
                return {"rivals": sorted(named.union(earlier["rivals"])), "rivals_for": asked}
        if is_widely_labelled and are_enough(selection.catalog.labels(selection.crops)):
            return {"rivals": [], "rivals_for": asked}
        products = from_leader(negative_products(embedded, selection.crops, extras.rivals, mined))
        return {"rivals": products, "rivals_for": asked}


def start_head(loader: Loader, selection: Selection) -> None:
    """A new NetVLAD head takes its words from packshots; from those of the products that have crops, if any do."""
    pooling, catalog = loader.encoder.pooling, selection.catalog
    if isinstance(pooling, NetVLADHead) and pooling.is_blank:
        products = {crop.product for crop in selection.crops} if are_enough(catalog.labels(selection.crops)) else None
        images = [image for image in catalog.images if not products or image.product in products]
        outputs = loader.embedder.lower(map(loader.embedder.request, sample_of(images, FIRST_LOOK)))
        pooling.start_from(torch.cat([hidden.cpu() for hidden, _ in outputs]))
        pooling.load_state_dict(from_leader({name: value.cpu() for name, value in pooling.state_dict().items()}))


def head_for(head: str, labels: np.ndarray) -> str:
    """A new head learns the wrong things from generated images alone."""
    if head == "attention+middle" and not len(labels):
        note("no training crops, so no middle head")
    elif "words" in head and not are_enough(labels):
        note(
            f"no NetVLAD heads: they need {FEWEST_CROPS} crops of {FEWEST_PRODUCTS} products, labelled or --unlabelled"
        )
    else:
        return head
    return "attention"


def limit_patches(backbone: Backbone, count: int | None) -> None:
    """A backbone that is pruned to so many already stays as it is."""
    if backbone.pruning and backbone.pruning["count"] == count:
        return
    backbone.pruning, backbone.background = None, None
    if count is not None and count < backbone.side**2:
        backbone.check_pruning()
        pruning: Pruning = {"count": count, "sinks": [], "scales": True, "evenly": True}
        backbone.background, backbone.pruning = background_of(backbone, drawn_packs(backbone.size), pruning), pruning


def trainable_encoder(start: Encoder, freeze: Freeze, train_blocks: int | None, head: str) -> Encoder:
    """It shares the backbone of `start`, and has no finish: that is fitted anew after stage 3."""
    encoder = Encoder(start.backbone)
    freeze(encoder, train_blocks)
    if head != "whole" and start.backbone.kind == "siglip_vision_model":  # only where to look, and what to take
        for name, weights in nn.ModuleList(start.backbone.head).named_parameters():
            weights.requires_grad_(weights.requires_grad and ("probe" in name or "in_proj" in name))
    if head == "words":
        nn.ModuleList(start.backbone.head).requires_grad_(False)
    if kind := STORED_AS.get(head):
        learnt = start.pooling.state_dict() if start.pooling.stored_as == kind else None
        return Encoder(start.backbone, HEADS[kind](start.backbone, frozen_blocks(encoder), learnt))
    return encoder

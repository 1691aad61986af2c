"""What the main of a stage script opens: its flags and settings, its model and data, and its folder."""

import os
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cat2real.commands.early import PLAIN_FORMS, refuse_edits
from cat2real.commands.flags import Flags, named_files, reading_of, training_boxes
from cat2real.commands.stage_flags import read_stage_flags
from cat2real.data.catalogs import data_folder
from cat2real.data.loading import inspect, load_data
from cat2real.data.pictures import BadImage, Picture, list_problems
from cat2real.data.tables.ids import read_ids
from cat2real.data.writing import exclusive
from cat2real.errors import UserError
from cat2real.feedback import is_leader, note, progress
from cat2real.model.arithmetic import remembered
from cat2real.model.checkpoints import Model, load_model, read_record, unpack_model
from cat2real.model.devices import choose_device
from cat2real.model.encoder import Encoder, fingerprint, frozen_blocks
from cat2real.model.files import Record
from cat2real.model.processes import gather, my_share, process_group
from cat2real.sources import TRAINING, definitions, edited, package_fingerprint
from cat2real.training.loader import Augment
from cat2real.training.run_folder import Output, RunFolder, Start
from cat2real.training.selection import Selection, check_losses, other_categories, select, share_for, some_stand_ins
from cat2real.training.settings import FOR_LATER_STAGES, Values, as_flags, bypassed, resolve, without_effect
from cat2real.training.setup import Freeze, Machine, Setup
from cat2real.training.step import Step
from cat2real.training.trainer import Trainer
from cat2real.training.validation import Validation


class Pictures(NamedTuple):
    """The arguments of common.py's Dataset."""

    images: list[Picture]
    crops: list[Picture]
    categories: dict[str, str]
    stand_ins: np.ndarray | None


@contextmanager
def open_run(
    stage: int,
    doc: str | None,
    script: str,
    argv: list[str] | None,
    recipe_class: Any,
    presets: Mapping[str, Values],
    refusal: type[Exception],
) -> Iterator["Run"]:
    """Read the flags, join the other processes if there are any, and keep other trainings out of the folder.

    A `refusal` that the block raises is the user's mistake, and ends the command with its message.
    """
    flags = read_stage_flags(stage, doc, Path(script), recipe_class, presets, argv)
    run = Run(flags, Path(script), recipe_class, presets)
    lock = exclusive(flags.out, flags.out / ".lock-training") if is_leader() else nullcontext()
    with lock, process_group(choose_device(flags.device)):
        try:
            yield run
        except refusal as error:
            raise UserError(str(error)) from None


class Run:
    """One stage's run. `read` comes first: it makes `embed` and `folder`."""

    def __init__(self, flags: Flags, script: Path, recipe_class: Any, presets: Mapping[str, Values]) -> None:
        self.flags, self.parent = flags, read_record(flags.ckpt) if flags.ckpt else {}
        self.settings = resolve(recipe_class, presets, vars(flags), self.parent)
        self.output = Output(flags.out, flags.stage, flags.overwrite, flags.save_every)
        self.method = definitions(script.with_name("common.py"))
        self.code = fingerprint([], [self.method, definitions(script), package_fingerprint(TRAINING)])
        self.refuse_unused()
        self.say_settings()

    def refuse_unused(self) -> None:
        """A flag or an edit that cannot have any effect."""
        values = self.settings.values
        refuse_edits(self.method, PLAIN_FORMS | bypassed(values), self.flags.allow_unused)
        for name, reason in without_effect(values).items():
            if name in self.flags and not self.flags.allow_unused:
                raise UserError(f"{as_flags(values, [name])} has no effect: {reason}. Drop it, or pass --allow-unused")

    def say_settings(self) -> None:
        values, origins = self.settings.values, self.settings.origins
        unused = without_effect(values)
        note(f"settings of stage {self.flags.stage}")
        groups = {f"from {o}": [n for n in values if origins[n] == o and n not in unused] for o in origins.values()}
        for title, names in (groups | {"with no effect here": list(unused)}).items():
            if names:
                text = " ".join(as_flags(values, [name]).replace(" ", "\0") for name in names)  # break between flags
                lines = textwrap.fill(f"  {title}: {text}", 110, subsequent_indent="    ", break_on_hyphens=False)
                note(lines.replace("\0", " "))
        if self.flags.stage == 1:
            self.note_idle(FOR_LATER_STAGES, "in stage 1; stages 2 and 3 inherit it")

    def note_idle(self, names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if name in self.flags:
                note(f"{as_flags(vars(self.flags), [name])} has no effect {reason}")

    def read(self, freeze: Freeze, augmented: Augment) -> tuple[Encoder, Any, Pictures]:
        """The encoder, the recipe, and the pictures to train on. The two functions are common.py's.

        The recipe is the settings' own, except that a few crops get a larger share of catalog queries.
        """
        flags, (recipe, extras, preset, chosen, _) = self.flags, self.settings
        self.output.check_settings(self.settings.values, self.code)
        model = self.read_model()
        unlabelled = read_unlabelled(flags, self.parent)
        selection, about_data = self.read_data(model, unlabelled)
        machine = Machine(flags.cache_gb, flags.workers, flags.arithmetic or model.arithmetic)
        setup = Setup(model, self.settings, machine, self.output, freeze, augmented)
        self.loader, selection, head, found = setup.prepare(selection, unlabelled)
        (catalog, crops, _, val, *_), encoder, self.embed = selection, self.loader.encoder, self.loader.embed
        note(f"stage {flags.stage}: {len(crops)} crops, {len(catalog.ids)} products, {len(val)} validation crops")
        if not crops:
            self.note_idle(("threshold", "drop_share", "augment_crops", "most_images"), "without training crops")
        if len(catalog.images) == len(catalog.ids):
            self.note_idle(("views",), "where every product has only one image")
        if head == "attention" and encoder.backbone.kind != "siglip_vision_model" and extras.head == head:
            self.note_idle(("head",), "on this backbone: only SigLIP pools by attention")

        record = dict(stage=flags.stage, settings=self.settings.values | {"head": head}, preset=preset, chosen=chosen)
        record |= dict(code=self.code, frozen_blocks=frozen_blocks(encoder), arithmetic=remembered(machine.arithmetic))
        start = Start(encoder, self.parent, flags.ckpt and flags.ckpt.parent, self.method)
        self.folder = RunFolder(self.output, start, selection, record | about_data | found)

        is_bounded = extras.catalog_queries == "scenes" and extras.rivals is not None
        stand_ins = some_stand_ins(catalog.labels(crops), len(catalog.ids)) if is_bounded else None
        recipe = replace(recipe, catalog_share=share_for(len(crops), recipe.catalog_share, extras.least_queries))
        return encoder, recipe, Pictures(catalog.images, crops, catalog.categories, stand_ins)

    def read_model(self) -> Model:
        """The checkpoint of --ckpt, or else the pretrained backbone."""
        flags, extras = self.flags, self.settings.extras
        if flags.ckpt:
            return unpack_model(flags.ckpt, self.parent, (flags.size or 0) if "size" in flags else None, flags.device)
        model = load_model(extras.backbone, extras.size, flags.device)
        if model.record:
            raise UserError(f"{extras.backbone} is a checkpoint: give it with --ckpt")
        return model

    def read_data(self, model: Model, unlabelled: list[Picture]) -> tuple[Selection, Record]:
        """What to train on, and what the checkpoint should remember of how it was read."""
        root, reading = Path(self.flags.data or self.parent["data"]).resolve(), reading_of(self.flags).over(self.parent)
        data = load_data(root, reading)
        excluded = set(self.parent.get("excluded", []))
        if path := self.flags.exclude_products:
            if not path.exists() and (data_folder(root) / path).exists():
                path = data_folder(root) / path
            excluded = read_ids(path, data.catalog.ids, reading)
        others = other_categories(data.catalog, self.settings.extras.categories, self.settings.recipe.seed)
        selection = select(data, excluded | others, model, unlabelled)
        return selection, {"data": str(root), "excluded": sorted(excluded), **reading._asdict()}

    def trainer(
        self,
        data: Any,
        optimizer: torch.optim.Optimizer,
        plain_backward: Callable[..., float],
        number_inputs: Callable[..., Any],
        rank_products: Callable[..., Any],
    ) -> Trainer:
        """The arguments are common.py's. Faster forms stand in for its functions only while those are unedited."""
        extras, (*_, val, gallery, unlisted), edits = self.settings.extras, self.folder.selection, edited(self.method)
        always_plain = self.flags.plain or "plain_backward" in edits
        step = Step(self.loader, data, extras, plain_backward, number_inputs, always_plain, unlisted)
        rank = rank_products if "rank_products" in edits else None
        validation = Validation(self.loader, data, val, gallery, extras, rank) if val else None
        return Trainer(step, optimizer, validation, self.folder)

    def write_checkpoint(self, encoder: Encoder, trainer: Trainer) -> None:
        """Unless this same run has written it before."""
        if is_leader() and not self.folder.is_finished:
            self.folder.write_checkpoint(encoder, trainer.log.entries)
            print(": ".join(filter(None, [str(self.output.checkpoint), trainer.summary])))


def read_unlabelled(flags: Flags, record: Record) -> list[Picture]:
    """Each box, each file, or each product that --detector finds. Without these flags, those of the checkpoint."""
    if flags.boxes:
        boxes = training_boxes(flags.boxes, flags.unlabelled or [], reading_of(flags))
        return readable([box._replace(path=os.path.realpath(box.path), product="", row=-1) for box in boxes])
    if not flags.unlabelled:
        return readable([Picture(path, box, row=-1) for path, box, _ in record.get("unlabelled", [])])
    paths = dict.fromkeys(item.picture.path for item in named_files([p.resolve() for p in flags.unlabelled]))
    usable = list({file.digest: file for file in readable([Picture(path, row=-1) for path in paths])}.values())
    if not flags.detector:
        return usable
    from cat2real.shelves.detector import load_detector  # torchvision's operators are slow to import

    detector, crops = load_detector(flags.detector, flags.device), []
    for photo in progress(my_share(usable), "detecting", "photo"):
        try:
            crops += [photo._replace(box=box) for box in detector.boxes_to_learn_from(photo)]
        except BadImage as error:
            note(f"{photo.path}: {error}")
    crops = [crop for part in gather(crops) for crop in part]
    note(f"{len(crops)} products are found in {len(usable)} photos")
    return crops


def readable(pictures: list[Picture]) -> list[Picture]:
    list_problems(pictures := inspect(pictures))
    check_losses("unlabelled crops", sum(bool(picture.problem) for picture in pictures), len(pictures))
    return [picture for picture in pictures if not picture.problem]

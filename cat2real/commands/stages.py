"""What the main of a stage script calls: it turns the flags into the objects that the script then uses.

`method` is always common.py, which the scripts pass in.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from cat2real.commands.flags import Flags, reading_of
from cat2real.commands.stage_flags import stage_parser
from cat2real.data.catalog import data_folder
from cat2real.data.ids import read_ids
from cat2real.data.loading import load_data
from cat2real.data.writing import exclusive
from cat2real.errors import UserError
from cat2real.extensions.correction import correct
from cat2real.feedback import note
from cat2real.model.checkpoints import Model, load_checkpoint, load_model
from cat2real.model.devices import choose_device, describe_device
from cat2real.model.embedding import Embedder
from cat2real.model.encoder import Encoder
from cat2real.model.files import Record
from cat2real.model.halves import frozen_blocks, where_it_trains
from cat2real.training import edits
from cat2real.training.earlier import Earlier
from cat2real.training.feeder import Feeder
from cat2real.training.files import StageFiles
from cat2real.training.identity import identify, tie_to
from cat2real.training.log import Log
from cat2real.training.parts import head_for, trainable_encoder
from cat2real.training.processes import is_leader, process_group
from cat2real.training.selection import Selection, other_categories, select
from cat2real.training.settings import DEFAULT_BACKBONE, PRESETS, resolve
from cat2real.training.steps import Step
from cat2real.training.trainer import Outcome, Trainer
from cat2real.training.validation import validation_top1


@contextmanager
def open_stage(stage: int, doc: str | None, method: ModuleType, argv: list[str] | None) -> Iterator[Flags]:
    """Read the flags, join the other processes if there are any, and keep other trainings out of the folder."""
    flags = stage_parser(stage, doc, method.Recipe).parse_args(argv)
    if not (flags.data or flags.ckpt):
        raise UserError("give the data folder with --data")
    if flags.ckpt and not flags.ckpt.is_file():
        raise UserError(f"{flags.ckpt}: there is no such checkpoint")
    flags.out = flags.out or (flags.ckpt.parent if stage > 1 else Path())
    if flags.out.is_file():
        raise UserError(f"{flags.out} is a file, and --out names a folder")
    lock = exclusive(flags.out, flags.out / ".lock-training") if is_leader() else nullcontext()
    with lock, process_group(choose_device(flags.device)):
        try:
            yield flags
        except method.CannotTrain as error:
            raise UserError(str(error)) from None


def read_model(flags: Flags) -> Model:
    """The checkpoint of --ckpt, or else the pretrained backbone."""
    if not flags.ckpt:
        chosen: Record = {"backbone": DEFAULT_BACKBONE} | PRESETS.get(flags.preset, {}) | vars(flags)
        model = load_model(chosen["backbone"], chosen.get("size"), flags.device)
        if model.record:
            raise UserError(f"{chosen['backbone']} is a checkpoint: give it with --ckpt")
        return model
    model = load_checkpoint(flags.ckpt, getattr(flags, "size", None), flags.device)
    if getattr(flags, "backbone", None) not in (None, backbone := model.record["settings"]["backbone"]):
        raise UserError(f"{flags.ckpt} holds {backbone}: drop --backbone")
    return model


def prepare(
    flags: Flags, model: Model, method: ModuleType, script: edits.Namespace
) -> tuple[Any, Any, Trainer, StageFiles]:
    """The dataset and the recipe, as common.py has them; what runs its loop; and the stage's files."""
    recipe, extras = resolve(method.Recipe, vars(flags), flags.preset, model.record.get("settings", {}))
    selection, about_data = read_data(flags, model, extras.categories, recipe.seed)
    data = method.Dataset(selection.catalog.images, selection.crops, selection.catalog.categories)
    extras = replace(extras, head=head_for(extras.head, bool(data.crops)))
    encoder = trainable_encoder(model.encoder, method, recipe.train_blocks, extras.head)
    note(
        f"stage {flags.stage}: {len(data.crops)} crops, {len(data.ids)} products, "
        f"{len(selection.val)} validation crops, on {describe_device(encoder.device)}"
    )

    settings, code = asdict(recipe) | asdict(extras), edits.method_fingerprint(vars(method), script)
    identity = identify(flags.stage, settings, code, encoder, selection)
    earlier = Earlier(flags.out, flags.stage, identity, flags.overwrite, flags.save_every)

    embedder = Embedder(encoder, where_it_trains(encoder), flags.cache_gb, flags.workers)
    feeder = Feeder(embedder, method, fixed_copies=recipe.copies > 0, scenes=extras.catalog_queries == "scenes")
    validate = partial(validation_top1, feeder.embed, selection.val, selection.gallery) if selection.val else None
    step, log = Step(feeder, data, extras, flags.plain), Log(flags.stage, flags.out / f"log{flags.stage}.jsonl")
    trainer = Trainer(step, method.make_optimizer(encoder, recipe), log, validate, earlier)

    record = identity | about_data | {"stage": flags.stage, "frozen_blocks": frozen_blocks(encoder)}
    tie = partial(tie_to, encoder, selection, method, recipe)
    source = flags.ckpt and flags.ckpt.parent
    return data, recipe, trainer, StageFiles(flags.stage, flags.out, source, selection, record, model.record, tie)


def read_data(flags: Flags, model: Model, categories: int | None, seed: int) -> tuple[Selection, Record]:
    """What to train on, and what the checkpoint should remember of how it was read."""
    root, reading = Path(flags.data or model.record["data"]).resolve(), reading_of(flags).over(model.record)
    data = load_data(root, reading)
    excluded = set(model.record.get("excluded", []))
    if path := flags.exclude_products:
        beside_data = data_folder(root) / path
        excluded = read_ids(
            beside_data if beside_data.exists() and not path.exists() else path, data.catalog.ids, reading
        )
    selection = select(data, excluded | other_categories(data.catalog, categories, seed), model)
    return selection, {"data": str(root), "excluded": sorted(excluded), **reading._asdict()}


def add_correction(outcome: Outcome, trainer: Trainer, kept: np.ndarray) -> Outcome:
    feeder, data, extras = trainer.step.feeder, trainer.step.data, trainer.step.extras
    if extras.correction == "off" or not outcome.is_new:
        return outcome
    scenes = feeder.embed_stand_ins if feeder.for_stand_ins else None
    finish = correct(data, kept, feeder.embed, scenes, extras.crowding)
    return outcome._replace(encoder=Encoder(outcome.encoder.backbone, outcome.encoder.pooling, finish))


def announce(files: StageFiles, outcome: Outcome) -> None:
    if outcome.is_new and is_leader():
        print(": ".join(filter(None, [str(files.checkpoint), outcome.summary])))

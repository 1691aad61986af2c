"""What the main of a stage script calls: it turns the flags into the objects that the script then uses.

`method` is always common.py, which the scripts pass in.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from cat2real.commands.flags import Flags, reading_of
from cat2real.commands.stage_flags import read_stage_flags
from cat2real.commands.unlabelled import read_unlabelled
from cat2real.data.catalog import data_folder
from cat2real.data.ids import read_ids
from cat2real.data.loading import load_data
from cat2real.data.pictures import Picture
from cat2real.data.writing import exclusive
from cat2real.errors import UserError
from cat2real.feedback import is_leader, note
from cat2real.model.arithmetic import remembered
from cat2real.model.checkpoints import Model, load_checkpoint, load_model
from cat2real.model.devices import choose_device
from cat2real.model.files import Record
from cat2real.model.halves import frozen_blocks
from cat2real.model.processes import process_group
from cat2real.training import edits
from cat2real.training.assembly import Assembly, Machine
from cat2real.training.earlier import Earlier
from cat2real.training.files import StageFiles
from cat2real.training.identity import identify, tie_to
from cat2real.training.output import Output
from cat2real.training.selection import Selection, other_categories, select
from cat2real.training.settings import DEFAULT_BACKBONE, PRESETS, resolve
from cat2real.training.trainer import Outcome, Trainer, trainer_for


@contextmanager
def open_stage(stage: int, doc: str | None, method: ModuleType, argv: list[str] | None) -> Iterator[Flags]:
    """Read the flags, join the other processes if there are any, and keep other trainings out of the folder."""
    flags = read_stage_flags(stage, doc, method.Recipe, argv)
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
    output = Output(flags.out, flags.stage, flags.overwrite, flags.save_every)
    code = edits.method_fingerprint(vars(method), script)
    output.check_settings(asdict(recipe) | asdict(extras), code)

    unlabelled = read_unlabelled(flags, model.record)
    selection, about_data = read_data(flags, model, extras.categories, recipe.seed, unlabelled)
    machine = Machine(flags.cache_gb, flags.workers, flags.arithmetic or model.arithmetic)
    assembled = Assembly(model, method, recipe, machine, output).assemble(selection, unlabelled, extras)
    feeder, selection, data, extras, found = assembled
    encoder, val = feeder.embedder.encoder, selection.val
    note(f"stage {flags.stage}: {len(data.crops)} crops, {len(data.ids)} products, {len(val)} validation crops")

    identity = identify(flags.stage, asdict(recipe) | asdict(extras), code, encoder, selection) | found
    trainer = trainer_for(assembled, recipe, Earlier(output, identity), flags.plain)

    record = identity | about_data | {"stage": flags.stage, "frozen_blocks": frozen_blocks(encoder)}
    record["arithmetic"] = remembered(machine.arithmetic)
    tie = partial(tie_to, encoder, selection, method, recipe)
    source = flags.ckpt and flags.ckpt.parent
    return data, trainer.recipe, trainer, StageFiles(output, source, selection, record, model.record, tie)


def read_data(
    flags: Flags, model: Model, categories: int | None, seed: int, unlabelled: list[Picture]
) -> tuple[Selection, Record]:
    """What to train on, and what the checkpoint should remember of how it was read."""
    root, reading = Path(flags.data or model.record["data"]).resolve(), reading_of(flags).over(model.record)
    data = load_data(root, reading)
    excluded = set(model.record.get("excluded", []))
    if path := flags.exclude_products:
        beside_data = data_folder(root) / path
        excluded = read_ids(
            beside_data if beside_data.exists() and not path.exists() else path, data.catalog.ids, reading
        )
    selection = select(data, excluded | other_categories(data.catalog, categories, seed), model, unlabelled)
    return selection, {"data": str(root), "excluded": sorted(excluded), **reading._asdict()}


def announce(files: StageFiles, outcome: Outcome) -> None:
    if outcome.is_new and is_leader():
        print(": ".join(filter(None, [str(files.output.checkpoint), outcome.summary])))

"""A stage's objects, set up as its script sets them up, for the experiments that look inside one."""

from pathlib import Path
from typing import Any, NamedTuple

import common
from cat2real.commands.stages import open_run
from cat2real.training.run_folder import RunFolder
from cat2real.training.trainer import Trainer


class Prepared(NamedTuple):
    data: common.Dataset
    recipe: common.Recipe
    trainer: Trainer
    folder: RunFolder


def prepared(stage: int, *argv: Any) -> Prepared:
    script = str(Path(common.__file__).with_name(f"stage{stage}.py"))
    with open_run(stage, "", script, list(map(str, argv)), common.Recipe, common.PRESETS, common.CannotTrain) as run:
        encoder, recipe, pictures = run.read(common.freeze_lower_half, common.augmented)
        data, optimizer = common.Dataset(*pictures), common.make_optimizer(encoder, recipe)
        trainer = run.trainer(data, optimizer, common.plain_backward, common.number_inputs, common.rank_products)
        return Prepared(data, recipe, trainer, run.folder)

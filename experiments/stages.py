"""A stage's objects, set up as its script sets them up, for the experiments that look inside one."""

from typing import Any, NamedTuple

import common
from cat2real.commands import stages
from cat2real.training.files import StageFiles
from cat2real.training.trainer import Trainer


class Prepared(NamedTuple):
    data: common.Dataset
    recipe: common.Recipe
    trainer: Trainer
    files: StageFiles


def prepared(stage: int, *argv: Any) -> Prepared:
    with stages.open_stage(stage, "", common, list(map(str, argv))) as flags:
        return Prepared(*stages.prepare(flags, stages.read_model(flags), common, globals()))

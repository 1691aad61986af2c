"""Loading the next update's pictures while a GPU works on this one's. A speed-up: skip it at first.

It foresees them as common.py's loop will choose them. If an edit to the loop proves it wrong, nothing is lost but time.
"""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from cat2real.model.processes import my_share
from cat2real.training.feeder import Feeder


class Prefetcher:
    def __init__(self, feeder: Feeder, data: Any, recipe: Any, stage: int, sample: Callable[..., Any]) -> None:
        self.feeder, self.data, self.recipe, self.stage = feeder, data, recipe, stage
        self.draw = lru_cache(maxsize=1)(lambda epoch: sample(np.random.default_rng([recipe.seed, stage, epoch])))

    @cached_property
    def per_epoch(self) -> int:
        return math.ceil(len(self.draw(0).queries) / self.recipe.effective_batch)

    def start(self, step: int) -> None:
        """For the update that follows `step` earlier ones. Stage 3 may then choose other views."""
        method, size, (epoch, place) = self.feeder.method, self.recipe.effective_batch, divmod(step, self.per_epoch)
        if epoch < self.recipe.epochs:
            batch = method.Draw(*(column[place * size : (place + 1) * size] for column in self.draw(epoch)))
            triplets = method.make_triplets(self.data, batch, self.recipe, self.stage, step)
            self.feeder.load_ahead(method.number_inputs(my_share(triplets)))

"""Stage 1: tell a product from others of its category, by primary images.

Reads a data folder and a pretrained backbone. Writes enc1.pt, and ps1.npz and is1.npz for stage 2.

    python stage1.py --data data/grocery --out runs/grocery
"""

if __name__ == "__main__":  # answer --help, and any mistake, before the slow imports
    from cat2real.commands.early import check_stage, run_command

    check_stage(1, __doc__, __file__)

from functools import partial

import numpy as np
from numpy.random import Generator

import common
from common import Dataset, Draw, Recipe


def sample(data: Dataset, recipe: Recipe, rng: Generator) -> Draw:
    """One epoch's triplets."""
    # Queries: all of them.
    queries = common.epoch_queries(data, np.ones(len(data.crops), bool), recipe.catalog_share, rng)
    products = data.labels[queries]

    # Positive: the product's primary image.
    positives = data.primary[products]

    # Negative: the primary image of a random product of the same category.
    rule = common.negative_rule(recipe, common.same_category)
    negatives = data.primary[common.draw_negatives(rule, data, products, rng)]
    return Draw(queries, positives, negatives)


def main(argv: list[str] | None = None) -> None:
    from cat2real.commands import stages  # flags, files, the cache and resuming

    with stages.open_stage(1, __doc__, common, argv) as flags:
        # Read the backbone and the data.
        model = stages.read_model(flags)
        data, recipe, trainer, files = stages.prepare(flags, model, common, globals())
        files.write_dropped()

        # Train.
        rule = partial(sample, data, recipe)
        outcome = trainer.run(partial(common.train, trainer.encoder, data, recipe, 1, rule), rule)

        # Write enc1.pt, ps1.npz and is1.npz.
        files.write_checkpoint(outcome)
        files.write_similarities(partial(common.similarities, data, trainer.embed, recipe, trainer.device))
        stages.announce(files, outcome)


if __name__ == "__main__":
    run_command(main)

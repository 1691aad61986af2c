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
    from cat2real.commands.stages import open_run  # flags, files, the cache, the log and resuming

    with open_run(1, __doc__, __file__, argv, Recipe, common.PRESETS, common.CannotTrain) as run:
        # Read the backbone and the data.
        encoder, recipe, pictures = run.read(common.freeze_lower_half, common.augmented)
        data = Dataset(*pictures)
        measure = partial(common.similarities, data, run.embed, recipe, encoder.device)
        run.folder.write_dropped()

        # Train. The trainer logs, validates, and saves what a killed run needs to go on.
        optimizer = common.make_optimizer(encoder, recipe)
        trainer = run.trainer(data, optimizer, common.plain_backward, common.number_inputs, common.rank_products)
        updates = common.train(encoder, data, recipe, 1, partial(sample, data, recipe), **trainer.loop_options())
        for update in trainer.with_progress(updates):
            trainer.record(update)
        trainer.keep_best_weights()

        # Write enc1.pt, ps1.npz and is1.npz.
        run.write_checkpoint(encoder, trainer)
        run.folder.write_similarities(measure)


if __name__ == "__main__":
    run_command(main)

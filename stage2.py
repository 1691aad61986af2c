"""Stage 2: match the crop's view, and tell its product from the most similar ones.

Reads enc1.pt, and ps1.npz and is1.npz beside it. Writes enc2.pt, ps2.npz and is2.npz there.

    python stage2.py --ckpt enc1.pt
"""

if __name__ == "__main__":  # answer --help, and any mistake, before the slow imports
    from cat2real.commands.early import check_stage, run_command

    check_stage(2, __doc__, __file__)

from functools import partial

import numpy as np
from numpy.random import Generator

import common
from common import Dataset, Draw, Recipe, Similarities


def sample(data: Dataset, recipe: Recipe, similar: Similarities, kept: np.ndarray, rng: Generator) -> Draw:
    """One epoch's triplets."""
    # Queries: the crops that the filter kept.
    queries = common.epoch_queries(data, kept, recipe.catalog_share, rng)
    products = data.labels[queries]

    # Positive: the product's own image with the best IS.
    positives = data.primary[products]
    if recipe.views != "primary":
        positives += common.best_view(similar, queries)

    # Negative: the primary image of a similar product, drawn by Eq. 3 over PS.
    rule = common.negative_rule(recipe, partial(common.similar_product, similar.neighbors))
    negatives = data.primary[common.draw_negatives(rule, data, products, rng, recipe.negatives)]
    return Draw(queries, positives, negatives)


def main(argv: list[str] | None = None) -> None:
    from cat2real.commands.stages import open_run  # flags, files, the cache, the log and resuming

    with open_run(2, __doc__, __file__, argv, Recipe, common.PRESETS, common.CannotTrain) as run:
        # Read enc1.pt, its data, ps1.npz and is1.npz.
        encoder, recipe, pictures = run.read(common.freeze_lower_half, common.augmented)
        data = Dataset(*pictures)
        measure = partial(common.similarities, data, run.embed, recipe, encoder.device)
        similar = Similarities(*run.folder.read_similarities(if_stale=measure))

        # Keep a crop if its best IS is at least T.
        best = similar.scores.max(axis=1)
        kept = common.passes_filter(best, recipe.threshold, recipe.drop_share)
        run.folder.write_dropped(best, kept)

        # Train. The trainer logs, validates, and saves what a killed run needs to go on.
        optimizer = common.make_optimizer(encoder, recipe)
        trainer = run.trainer(data, optimizer, common.plain_backward, common.number_inputs, common.rank_products)
        rule = partial(sample, data, recipe, similar, kept)
        updates = common.train(encoder, data, recipe, 2, rule, **trainer.loop_options())
        for update in trainer.with_progress(updates):
            trainer.record(update)
        trainer.keep_best_weights()

        # Write enc2.pt, ps2.npz and is2.npz.
        run.write_checkpoint(encoder, trainer)
        run.folder.write_similarities(measure)


if __name__ == "__main__":
    run_command(main)

"""Stage 3: choose both catalog images anew for every update, under the current weights.

Reads enc2.pt, and ps2.npz and is2.npz beside it. Writes enc3.pt there: the finished model.

    python stage3.py --ckpt enc2.pt
"""

if __name__ == "__main__":  # answer --help, and any mistake, before the slow imports
    from cat2real.commands.early import check_stage, run_command

    check_stage(3, __doc__, __file__)

from functools import partial

import numpy as np
from numpy.random import Generator

import common
from common import Dataset, Draw, Embed, Recipe, Similarities


def sample(data: Dataset, recipe: Recipe, similar: Similarities, kept: np.ndarray, rng: Generator) -> Draw:
    """One epoch's queries and products. `nearest_views` then picks the products' images."""
    # Queries: the crops that the filter kept.
    queries = common.epoch_queries(data, kept, recipe.catalog_share, rng)
    products = data.labels[queries]

    # Negative product: drawn by Eq. 3 over PS.
    rule = common.negative_rule(recipe, partial(common.similar_product, similar.neighbors))
    others = common.draw_negatives(rule, data, products, rng, recipe.negatives)

    view = common.best_view(similar, queries) if recipe.views == "fixed" else 0  # "fixed" is stage 2's way
    return Draw(queries, data.primary[products] + view, data.primary[others])


def nearest_views(data: Dataset, embed: Embed, draw: Draw) -> Draw:
    """Positive and negative: the image of each product that is nearest to the query right now."""
    images = np.column_stack([draw.positives, draw.negatives])

    # The candidates for each place. A product with one image leaves nothing to choose, and an
    # image that the query's product has too is never its negative.
    choices = {}
    for (row, column), product in np.ndenumerate(data.owner[images]):
        own = data.owner[draw.positives[row]]
        views = [i for i in data.views(product) if product == own or not data.shows(i, own)]
        if len(views) > 1:
            choices[row, column] = data.queries[draw.queries[row]], views
    if not choices:
        return draw

    # Embed each picture once: unaugmented, and with no gradient.
    needed = [picture for query, views in choices.values() for picture in (query, *(data.images[i] for i in views))]
    needed = list(dict.fromkeys(needed))
    vector = dict(zip(needed, embed(needed), strict=True))

    for place, (query, views) in choices.items():
        images[place] = views[np.argmax([vector[query] @ vector[data.images[i]] for i in views])]
    return Draw(draw.queries, images[:, 0], images[:, 1:])


def main(argv: list[str] | None = None) -> None:
    from cat2real.commands.stages import open_run  # flags, files, the cache, the log and resuming

    with open_run(3, __doc__, __file__, argv, Recipe, common.PRESETS, common.CannotTrain) as run:
        # Read enc2.pt, its data, ps2.npz and is2.npz.
        encoder, recipe, pictures = run.read(common.freeze_lower_half, common.augmented)
        data = Dataset(*pictures)
        measure = partial(common.similarities, data, run.embed, recipe, encoder.device)
        similar = Similarities(*run.folder.read_similarities(if_stale=measure))

        # Filter all the original crops again.
        best = similar.scores.max(axis=1)
        kept = common.passes_filter(best, recipe.threshold, recipe.drop_share)
        run.folder.write_dropped(best, kept)

        # Train. The trainer logs, validates, and saves what a killed run needs to go on.
        optimizer = common.make_optimizer(encoder, recipe)
        trainer = run.trainer(data, optimizer, common.plain_backward, common.number_inputs, common.rank_products)
        rule = partial(sample, data, recipe, similar, kept)
        choose = partial(nearest_views, data, trainer.step.embed) if recipe.views == "dynamic" else None
        updates = common.train(encoder, data, recipe, 3, rule, choose, **trainer.loop_options())
        for update in trainer.with_progress(updates):
            trainer.record(update)
        trainer.keep_best_weights()

        # Write enc3.pt. The correction goes beyond the paper; --correction off leaves it out.
        run.write_checkpoint(trainer.corrected_encoder(kept), trainer)


if __name__ == "__main__":
    run_command(main)

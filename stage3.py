"""Stage 3: choose both catalog images anew in every mini-batch, under the current weights.

Reads enc2.pt, and ps2.npz and is2.npz beside it. Writes enc3.pt there: the finished model.

    python stage3.py --ckpt enc2.pt
"""

from functools import partial

import numpy as np
from numpy.random import Generator

from cli import run_command
from common import ABLATIONS, Draw, draw_negatives, similar_product
from ranks import process_group
from runs import Run
from settings import stage_parser
from similarities import Similarities, read_similarities
from training import train


def sample(run: Run, similar: Similarities, rng: Generator) -> Draw:
    """One epoch's queries and products. `nearest_views` then picks the products' images."""
    catalog, settings = run.catalog, run.settings

    # Queries: those that passed the filter in main.
    queries = run.epoch_queries(rng)
    products = run.labels[queries]

    # Negative product: drawn by Eq. 3 over PS.
    rule = ABLATIONS.get(settings.negative_products, partial(similar_product, similar.neighbors))
    rivals = draw_negatives(rule, catalog, products, rng, settings.negatives)

    view = similar.best_view(queries) if settings.views == "fixed" else 0  # "fixed": as in stage 2
    return Draw(queries, catalog.primary[products] + view, catalog.primary[rivals])


def nearest_views(run: Run, draw: Draw) -> Draw:
    """Positive and negative: the image of each product that is nearest to the query right now."""
    catalog = run.catalog
    images = np.column_stack([draw.positives, draw.negatives])

    # The candidates for each place. A product with one image leaves nothing to choose, and an
    # image that the query's product has too is never its negative.
    choices = {}
    for (row, column), product in np.ndenumerate(catalog.owner[images]):
        own = catalog.owner[draw.positives[row]]
        views = [i for i in catalog.views(product) if product == own or not catalog.shows(i, own)]
        if len(views) > 1:
            choices[row, column] = run.queries[draw.queries[row]], views

    # Embed each picture once: unaugmented, and with no gradient.
    needed = [p for query, views in choices.values() for p in (query, *(catalog.images[i] for i in views))]
    vector = run.embedder.embed_for_step(needed)

    for place, (query, views) in choices.items():
        images[place] = views[np.argmax([vector[query] @ vector[catalog.images[i]] for i in views])]
    return Draw(draw.queries, images[:, 0], images[:, 1:])


def main(argv: list[str] | None = None) -> None:
    args = stage_parser(3, __doc__).parse_args(argv)
    with process_group():
        run = Run(3, args)
        similar = read_similarities(run)
        run.filter_crops(similar.scores.max(axis=1))  # over all the original crops again
        choose = partial(nearest_views, run) if run.settings.views == "dynamic" else None
        train(run, partial(sample, run, similar), choose)


if __name__ == "__main__":
    run_command(main)

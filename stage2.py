"""Stage 2: match the crop's view, and tell its product from the most similar ones.

Reads enc1.pt, and ps1.npz and is1.npz beside it. Writes enc2.pt, ps2.npz and is2.npz there.

    python stage2.py --ckpt enc1.pt
"""

from functools import partial

from numpy.random import Generator

from cli import run_command
from common import ABLATIONS, Draw, draw_negatives, similar_product
from ranks import process_group
from runs import Run
from settings import stage_parser
from similarities import Similarities, read_similarities, write_similarities
from training import train


def sample(run: Run, similar: Similarities, rng: Generator) -> Draw:
    """One epoch's triplets."""
    catalog, settings = run.catalog, run.settings

    # Queries: those that passed the filter in main.
    queries = run.epoch_queries(rng)
    products = run.labels[queries]

    # Positive: the product's own image with the best IS.
    positives = catalog.primary[products]
    if settings.views != "primary":
        positives += similar.best_view(queries)

    # Negative: the primary image of a similar product, drawn by Eq. 3 over PS.
    rule = ABLATIONS.get(settings.negative_products, partial(similar_product, similar.neighbors))
    negatives = catalog.primary[draw_negatives(rule, catalog, products, rng, settings.negatives)]
    return Draw(queries, positives, negatives)


def main(argv: list[str] | None = None) -> None:
    args = stage_parser(2, __doc__).parse_args(argv)
    with process_group():
        run = Run(2, args)
        similar = read_similarities(run)
        run.filter_crops(similar.scores.max(axis=1))  # keep a crop if its best IS >= T
        train(run, partial(sample, run, similar))
        write_similarities(run)


if __name__ == "__main__":
    run_command(main)

"""Stage 1: tell a product from others of its category, by primary images.

Reads a data folder and a pretrained backbone. Writes enc1.pt, and ps1.npz and is1.npz for stage 2.

    python stage1.py --data data/grocery --out runs/grocery
"""

from functools import partial

from numpy.random import Generator

from cli import run_command
from common import ABLATIONS, Draw, draw_negatives, same_category
from ranks import process_group
from runs import Run
from settings import stage_parser
from similarities import write_similarities
from training import train


def sample(run: Run, rng: Generator) -> Draw:
    """One epoch's triplets."""
    catalog = run.catalog

    # Queries: all of them.
    queries = run.epoch_queries(rng)
    products = run.labels[queries]

    # Positive: the product's primary image.
    positives = catalog.primary[products]

    # Negative: the primary image of a random product of the same category.
    rule = ABLATIONS.get(run.settings.negative_products, same_category)
    negatives = catalog.primary[draw_negatives(rule, catalog, products, rng)]
    return Draw(queries, positives, negatives)


def main(argv: list[str] | None = None) -> None:
    args = stage_parser(1, __doc__).parse_args(argv)
    with process_group():
        run = Run(1, args)
        train(run, partial(sample, run))
        write_similarities(run)


if __name__ == "__main__":
    run_command(main)

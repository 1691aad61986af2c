"""Top-1 and top-5 of a checkpoint, a frozen backbone or an index: crops searched against the whole catalog.

Reads a model and a data folder. Prints the figures, and can write them as JSON and as a report.

    python evaluate.py --ckpt enc3.pt --report report.html
"""

if __name__ == "__main__":  # answer --help, and any mistake, before the slow imports
    from cat2real.commands.evaluate_flags import check_evaluate, run_command

    check_evaluate(__doc__, __file__)

import numpy as np

from common import rank_products


def score(ranked: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each crop, whether its product is the first of its five `ranked` products, and whether it is among them."""
    hits = ranked == labels[:, None]
    top1 = hits[:, 0]
    top5 = hits.any(axis=1)
    return top1, top5


def main(argv: list[str] | None = None) -> None:
    from cat2real.commands.evaluate import evaluate  # flags, embedding, averages, intervals and the report

    evaluate(rank_products, score, __doc__, __file__, argv)  # rank_products is Eq. 1


if __name__ == "__main__":
    run_command(main)

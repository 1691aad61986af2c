"""Top-1 and top-5 of a checkpoint, a frozen backbone or an index: crops searched against the whole catalog.

Reads a model and a data folder. Prints the figures, and can write them as JSON and as a report.

    python evaluate.py --ckpt enc3.pt --report report.html
"""

if __name__ == "__main__":  # answer --help, and any mistake, before the slow imports
    from cat2real.commands.early import check_evaluate, run_command

    check_evaluate(__doc__)

import numpy as np
from torch import Tensor

from common import Ranking, rank_products


def score(
    crops: Tensor, labels: np.ndarray, images: Tensor, owner: np.ndarray
) -> tuple[Ranking, np.ndarray, np.ndarray]:
    """The ranking, and for each crop whether its product comes first, and whether it is among the first five."""
    ranking = rank_products(crops, images, owner, top=5)  # Eq. 1
    hits = ranking.products == labels[:, None]
    top1 = hits[:, 0]
    top5 = hits.any(axis=1)
    return ranking, top1, top5


def main(argv: list[str] | None = None) -> None:
    from cat2real.commands.evaluate import evaluate  # flags, embedding, averages, intervals and the report

    evaluate(score, __doc__, argv)


if __name__ == "__main__":
    run_command(main)

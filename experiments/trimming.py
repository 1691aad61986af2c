"""Does trimming white margins help? A frozen model on the validation split, with and without.

The later rows give each catalog image a margin, so that the product is a third of its width.

    python -m experiments.trimming --data data/grocery --backbone facebook/dinov2-small --size 112
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import ImageOps

from cat2real.commands.console import Parser, run_command, table
from cat2real.data.images.decoding import decode
from cat2real.data.images.margins import Trim
from cat2real.data.loading import load_data
from cat2real.data.pictures import Picture
from cat2real.model.checkpoints import load_model
from cat2real.model.search import search

WAYS: tuple[Trim, ...] = "none", "plain"


def with_margin(packshots: list[Picture], level: int, folder: str) -> list[Picture]:
    padded = [Picture(f"{folder}/{level}-{i}.bmp") for i in range(len(packshots))]
    for source, target in zip(packshots, padded, strict=True):
        image = decode(source.path)
        ImageOps.expand(image, image.size, (level,) * 3).save(target.path)
    return padded


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--backbone", required=True)
    parser.add_argument("--size", type=int)
    args = parser.parse_args()
    data = load_data(args.data, splits=["val"])
    catalog, crops = data.catalog, data.crops["val"]
    with tempfile.TemporaryDirectory() as folder:
        white, grey = (with_margin(catalog.images, level, folder) for level in (255, 248))
        rows: list[list[object]] = [["as they are"], ["on a white margin"], ["on a margin of 248"]]
        for trim in WAYS:
            embedder = load_model(args.backbone, args.size, trim=trim).embedder()
            queries = embedder.embed(crops, "crops").vectors
            for row, images in zip(rows, (catalog.images, white, grey), strict=True):
                ranking = search(queries, embedder.embed(images, "catalog").vectors, catalog.owner)
                row.append(100 * np.mean(ranking.products[:, 0] == catalog.labels(crops)))
    print(table(["catalog images", "top-1 untrimmed", "top-1 trimmed"], rows))


if __name__ == "__main__":
    run_command(main)

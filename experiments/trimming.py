"""Does trimming white margins help? A frozen model on the validation split, with and without.

The second row gives each catalog image a margin, so that the product is a third of its width.

    python -m experiments.trimming --data data/grocery --backbone facebook/dinov2-small --size 112
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import ImageOps

from cache import Embedder
from checks import load_data
from cli import new_parser, run_command, table
from common import rank_products
from encoder import load_backbone
from images import Picture, decode


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--backbone", required=True)
    parser.add_argument("--size", type=int)
    args = parser.parse_args()
    data = load_data(args.data, splits=["val"])
    catalog, crops = data.catalog, data.crops["val"]
    with tempfile.TemporaryDirectory() as folder:
        padded = [Picture(f"{folder}/{i}.bmp") for i in range(len(catalog.images))]
        for source, target in zip(catalog.images, padded, strict=True):
            image = decode(source.path)
            ImageOps.expand(image, image.size, "white").save(target.path)
        rows: list[list[object]] = [["as they are"], ["mostly margin"]]
        for trim in (False, True):
            embedder = Embedder(load_backbone(args.backbone, args.size, trim))
            queries = embedder.embed(crops, "crops")
            for row, images in zip(rows, (catalog.images, padded), strict=True):
                ranking = rank_products(queries, embedder.embed(images, "catalog"), catalog.owner)
                row.append(100 * np.mean(ranking.products[:, 0] == catalog.labels(crops)))
    print(table(["catalog images", "top-1 untrimmed", "top-1 trimmed"], rows))


if __name__ == "__main__":
    run_command(main)

"""What a recipe does to new products, on your data and without its test split.

It holds a quarter of the products out, runs the three stages on the rest, and scores the held-out
products' crops at several values of --crowding. Choose one, then train on all products. Other flags
go to stage 1.

    python -m experiments.holdout --data data/grocery --out runs/holdout --preset best
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from torch import Tensor

import stage1
import stage2
import stage3
from cache import Embedder
from checkpoints import load_checkpoint
from checks import load_data
from cli import new_parser, run_command, table, write_text
from common import rank_products
from encoder import Encoder, load_backbone
from settings import add_speed_flags
from sheets import read_ids

FOLDS, CROWDING = 4, (0.0, 0.2, 0.3, 0.4, 0.5, 0.6)


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--fold", type=int, choices=range(FOLDS), default=0, help="which quarter to hold out")
    parser.add_argument("--exclude-products", type=Path, metavar="FILE", help="ids to neither train on nor hold out")
    add_speed_flags(parser)
    args, recipe = parser.parse_known_args(argv)
    data = load_data(args.data)
    excluded = read_ids(args.exclude_products, data.catalog.ids) if args.exclude_products else set()
    train, val = ([crop for crop in data.crops[split] if not crop.problem] for split in ("train", "val"))
    products = sorted({crop.product for crop in train} - excluded)
    held = set(np.random.default_rng(0).permutation(products)[args.fold :: FOLDS].tolist())
    write_text(args.out / "excluded.txt", "".join(f"{product}\n" for product in sorted(held | excluded)))

    speed = ["--cache-gb", str(args.cache_gb)]
    with redirect_stdout(sys.stderr):
        places = ["--data", args.data, "--out", args.out, "--exclude-products", args.out / "excluded.txt"]
        stage1.main([*map(str, places), *recipe, *speed])
        stage2.main(["--ckpt", str(args.out / "enc1.pt"), *speed])
        stage3.main(["--ckpt", str(args.out / "enc2.pt"), *speed])

    groups = {
        "trained products, validation crops": [crop for crop in val if crop.product not in held | excluded],
        "held-out products": [crop for crop in train + val if crop.product in held],
    }
    groups = {name: crops for name, crops in groups.items() if crops}
    tuned, record = load_checkpoint(args.out / "enc3.pt")
    frozen = load_backbone(record["settings"]["backbone"], tuned.size)
    correction, tuned.correction = tuned.correction, None

    def embed(encoder: Encoder, name: str) -> list[Tensor]:
        embedder = Embedder(encoder, args.cache_gb, args.workers)
        return [embedder.embed(pictures, name) for pictures in (data.catalog.images, *groups.values())]

    def row(name: str, images: Tensor, *vectors: Tensor) -> list[str]:
        cells = [name]
        for queries, crops in zip(vectors, groups.values(), strict=True):
            answers = rank_products(queries, images, data.catalog.owner, 1).products[:, 0]
            cells.append(f"{100 * np.mean(answers == data.catalog.labels(crops)):.1f}")
        return cells

    rows = [row("frozen", *embed(frozen, "frozen"))]
    images, *vectors = embed(tuned, "tuned")
    rows.append(row("tuned", images, *vectors))
    if correction:
        correction.cpu()
        vectors = [correction(queries, catalog=False) for queries in vectors]
        for crowding in CROWDING:
            correction.crowding.fill_(crowding)
            rows.append(row(f"corrected, --crowding {crowding}", correction(images, catalog=True), *vectors))
    print(table(["top-1", *groups], rows))


if __name__ == "__main__":
    run_command(main)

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

import stage1
import stage2
import stage3
from cache import Embedder
from checkpoints import load_checkpoint
from checks import load_data
from cli import new_parser, run_command, table, write_text
from common import rank_products
from encoder import load_backbone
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
    correction, rows = tuned.correction, []
    for name, encoder in (("frozen", frozen), ("tuned", tuned)):
        encoder.correction, embedder = None, Embedder(encoder, args.cache_gb, args.workers)
        vectors = [
            embedder.embed(pictures, name).to(encoder.device) for pictures in (data.catalog.images, *groups.values())
        ]
        for crowding in (None, *(CROWDING if correction and encoder is tuned else ())):
            if correction and crowding is not None:
                encoder.correction, name = correction, f"corrected, --crowding {crowding}"
                correction.crowding.fill_(crowding)
            images, *crops = (encoder.correct(v, catalog=i == 0).cpu() for i, v in enumerate(vectors))
            answers = (rank_products(v, images, data.catalog.owner, 1).products[:, 0] for v in crops)
            right = (found == data.catalog.labels(group) for found, group in zip(answers, groups.values(), strict=True))
            rows.append([name, *(f"{100 * hits.mean():.1f}" for hits in right)])
    print(table(["top-1", *groups], rows))


if __name__ == "__main__":
    run_command(main)

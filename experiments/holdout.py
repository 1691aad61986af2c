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

import common
import stage1
import stage2
import stage3
from cat2real.commands.console import Parser, run_command, table
from cat2real.commands.flags import reading_of
from cat2real.commands.stage_flags import stage_parser
from cat2real.data.loading import load_data
from cat2real.data.tables.ids import read_ids
from cat2real.data.writing import write_text
from cat2real.model.checkpoints import Model, load_checkpoint, load_model
from cat2real.model.correction import Correction
from cat2real.model.encoder import Encoder
from cat2real.model.search import search

FOLDS, CROWDING = 4, (0.0, 0.2, 0.3, 0.4, 0.5, 0.6)
SPEED = "cache-gb", "workers", "device"  # the flags that later stages do not inherit


def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--fold", type=int, choices=range(FOLDS), default=0, help="which quarter to hold out")
    parser.add_argument("--exclude-products", type=Path, metavar="FILE", help="ids to neither train on nor hold out")
    places, recipe = parser.parse_known_args(argv)
    args = stage_parser(1, None, common.Recipe, common.PRESETS).parse_args(
        recipe, places
    )  # to read the data as stage 1 will
    data = load_data(args.data, reading_of(args))
    excluded = read_ids(args.exclude_products, data.catalog.ids, reading_of(args)) if args.exclude_products else set()
    train, val = ([crop for crop in data.crops[split] if not crop.problem] for split in ("train", "val"))
    products = sorted({crop.product for crop in train} - excluded)
    held = set(np.random.default_rng(0).permutation(products)[args.fold :: FOLDS].tolist())
    write_text(args.out / "excluded.txt", "".join(f"{product}\n" for product in sorted(held | excluded)))

    speed = [f"--{name}={value}" for name in SPEED if (value := getattr(args, name.replace("-", "_"))) is not None]
    with redirect_stdout(sys.stderr):
        own = ["--data", args.data, "--out", args.out, "--exclude-products", args.out / "excluded.txt"]
        stage1.main([*map(str, own), *recipe])
        stage2.main(["--ckpt", str(args.out / "enc1.pt"), *speed])
        stage3.main(["--ckpt", str(args.out / "enc2.pt"), *speed])

    groups = {
        "trained products, validation crops": [crop for crop in val if crop.product not in held | excluded],
        "held-out products": [crop for crop in train + val if crop.product in held],
    }
    groups = {name: crops for name, crops in groups.items() if crops}
    tuned, record = load_checkpoint(args.out / "enc3.pt")
    frozen = load_model(record["settings"]["backbone"], tuned.size)
    correction, uncorrected = tuned.finish.cpu(), Model(Encoder(tuned.backbone, tuned.pooling), record)

    def embed(model: Model, name: str) -> list[Tensor]:
        embedder = model.embedder(args.cache_gb, args.workers)
        return [embedder.embed(pictures, name).vectors for pictures in (data.catalog.images, *groups.values())]

    def row(name: str, images: Tensor, *vectors: Tensor) -> list[str]:
        cells = [name]
        for queries, crops in zip(vectors, groups.values(), strict=True):
            answers = search(queries, images, data.catalog.owner, 1).products[:, 0]
            cells.append(f"{100 * np.mean(answers == data.catalog.labels(crops)):.1f}")
        return cells

    rows = [row("frozen", *embed(frozen, "frozen"))]
    images, *vectors = embed(uncorrected, "tuned")
    rows.append(row("tuned", images, *vectors))
    if isinstance(correction, Correction):
        vectors = [correction(queries, catalog=False) for queries in vectors]
        for crowding in CROWDING:
            correction.crowding.fill_(crowding)
            rows.append(row(f"corrected, --crowding {crowding}", correction(images, catalog=True), *vectors))
    print(table(["top-1", *groups], rows))


if __name__ == "__main__":
    run_command(main)

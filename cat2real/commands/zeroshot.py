"""Zero- and few-shot recognition with no training (Tur et al., arXiv:2409.14963).

A class is described by its name (text), by captions of its photos (captions), by the mean of its
photos (prototypes), or by the photos themselves (knn). Reads a data folder; prints top-1.

    python zeroshot.py prototypes --data data/grocery --backbone google/siglip-base-patch16-224
"""

from pathlib import Path

from cat2real.commands.console import Parser
from cat2real.commands.early import check_data
from cat2real.commands.flags import COUNT, Flags, add_reading_flags, add_speed_flags
from cat2real.data.catalogs import find_catalog
from cat2real.data.overwriting import FIGURES, PLOT, PROBABILITIES, check_outputs
from cat2real.training.settings import DEFAULT_BACKBONE


def read_flags(argv: list[str] | None) -> Flags:
    parser = Parser(__doc__)
    methods = parser.add_subparsers(dest="method", required=True)
    for name in ("text", "captions", "prototypes", "knn"):
        method, images_only = methods.add_parser(name), name in ("prototypes", "knn")
        flag = method.add_argument
        flag("--data", type=Path, required=True, metavar="DIR", help="a data folder; train/ and test/ need no catalog")
        flag(
            "--backbone",
            nargs="+" if images_only else 1,
            default=[DEFAULT_BACKBONE],
            metavar="NAME",
            help="hub names, folders or checkpoints, to be joined" if images_only else "a CLIP or SigLIP model",
        )
        flag("--size", type=COUNT, metavar="PX", help="input side (default: each model's own)")
        flag("--leave-out", type=Path, metavar="FILE", help="images to drop: the paper's cleaned variant")
        flag("--json", type=Path, metavar="FILE", help="top1 is the last row's train -> test")
        if images_only:
            flag("--pca", type=COUNT, metavar="N", help="reduce to N dimensions")
        if name == "text":
            flag(
                "--templates",
                type=Path,
                metavar="FILE",
                help="one on each line, with {} for the name (default: our 44)",
            )
            flag("--out", type=Path, metavar="CSV", help="each test photo's class and its probability")
            flag("--umap", type=Path, metavar="FILE.png", help="the paper's Figure 4")
        if name == "captions":
            flag(
                "--captions",
                type=Path,
                default=Path("captions.csv"),
                metavar="CSV",
                help="read if it exists, else written (default: captions.csv)",
            )
            flag(
                "--captioner",
                default="Salesforce/blip-image-captioning-base",
                metavar="NAME",
                help="BLIP or BLIP-2 (default: the paper's BLIP)",
            )
        if name == "prototypes":
            flag(
                "--shots",
                type=COUNT,
                nargs="*",
                metavar="N",
                help="photos for a class; bare, it is 1 5 10 15 20 25 50",
            )
            flag("--seeds", type=COUNT, default=5, help="draws for each number of shots (default: 5; ours)")
        if name == "knn":
            flag("--k", type=COUNT, nargs="+", default=[1, 3, 5, 7, 11], help="default: the paper's 1 3 5 7 11")
        add_reading_flags(method)
        add_speed_flags(method)
    flags = parser.parse_args(argv)
    if getattr(flags, "shots", None) == []:
        flags.shots = [1, 5, 10, 15, 20, 25, 50]
    outputs = [
        (flags.json, FIGURES),
        (getattr(flags, "out", None), PROBABILITIES),
        (getattr(flags, "umap", None), PLOT),
    ]
    check_outputs(outputs, [flags.leave_out, getattr(flags, "templates", None), getattr(flags, "captions", None)])
    return flags


def main(argv: list[str] | None = None) -> None:
    flags = read_flags(argv)
    check_data(flags, catalog=find_catalog(flags.data) is not None)
    from cat2real.commands.zeroshot_run import run  # only now comes torch

    run(flags)

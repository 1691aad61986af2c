"""The command line of the three stages. The defaults are those of common.py's Recipe."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cat2real.commands.console import Parser
from cat2real.commands.flags import (
    COUNT,
    SHARE,
    Flags,
    add_reading_flags,
    add_saving_flag,
    add_speed_flags,
    check_files,
    number,
)
from cat2real.commands.inputs import check_paths
from cat2real.errors import UserError
from cat2real.training.settings import PRESETS, Extras

AUTO_COUNT = number(int, 1, auto=True)
SETTINGS: dict[str, tuple[Any, str]] = {  # a type or the choices; "ours" marks a default that is not the paper's
    "backbone": (str, "hub name or local folder; ours"),
    "size": (AUTO_COUNT, "input side in pixels; auto is the backbone's own"),
    "patches": (number(int, 8, auto=True), "SigLIP sees only so many, those that show the product; auto is all"),
    "train_blocks": (number(int, 0, auto=True), "0 trains only the head; auto is the paper's upper half"),
    "epochs": (COUNT, "for each stage; ours"),
    "batch": (COUNT, "triplets in a mini-batch; ours"),
    "accumulate": (COUNT, "mini-batches in a step, over all processes together; ours"),
    "base_rate": (number(float, 0), "Eq. 4: the top rate at 256 triplets a step; ours"),
    "layer_decay": (SHARE, "Eq. 4's r; the paper's"),
    "warmup": (SHARE, "share of the steps; ours"),
    "weight_decay": (SHARE, "of AdamW; ours"),
    "clip": (number(float, 1e-9), "largest gradient norm; the paper's"),
    "margin": (number(float, 0), "Eq. 2's alpha; ours"),
    "neighbors": (AUTO_COUNT, "Eq. 3's N; auto is a tenth of the products, from 3 to 50; ours"),
    "threshold": (number(float, -1, 1, auto=True), "the filter's T; auto follows --drop-share; ours"),
    "drop_share": (number(float, 0, 0.5), "share of crops that the filter drops; ours"),
    "catalog_share": (number(float, 0, 0.9), "share of queries that are catalog images; ours"),
    "augment": (SHARE, "chance that a positive or negative is augmented; ours"),
    "augment_crops": (SHARE, "chance that a crop is augmented; ours"),
    "copies": (number(int, 0), "fixed augmented copies of an image, which can be cached; 0 always draws anew; ours"),
    "negative_products": (("similar", "category", "random"), "Table 3; the paper's"),
    "negatives": (COUNT, "Table 3: negatives for a query in stages 2 and 3; the paper's"),
    "views": (("dynamic", "fixed", "primary"), "Table 3: how catalog images are chosen; the paper's"),
    "categories": (AUTO_COUNT, "Table 2: train on so many categories, drawn by the seed; auto is all"),
    "catalog_queries": (("augmented", "scenes"), "what is done to them; the paper's"),
    "head": (
        ("whole", "attention", "attention+middle", "attention+words", "words"),
        "what trains of SigLIP's pooling head, and which further heads read the lower blocks; ours",
    ),
    "loss": (("triplet", "softmax"), "triplet is the paper's Eq. 2"),
    "temperature": (number(float, 1e-3), "of the softmax; ours"),
    "correction": (("on", "off"), "after stage 3, guard products that come later; ours"),
    "crowding": (SHARE, "in the correction: more favours new products over trained ones; ours"),
    "rivals": (AUTO_COUNT, "products with no crops to train on, the hardest first; auto is all, as in the paper"),
    "most_images": (number(int, 100, auto=True), "crops and their products' images to train on; auto is all"),
    "least_queries": (number(int, 0), "in an epoch; catalog images make up what the crops lack; ours"),
    "shelf_context": (("on", "off"), "when naming boxes, use their sizes and their neighbours; ours"),
    "seed": (number(int, 0), "of sampling and augmentation"),
}


def read_stage_flags(stage: int, doc: str | None, recipe_class: Any, argv: list[str] | None) -> Flags:
    flags = stage_parser(stage, doc, recipe_class).parse_args(argv)
    if not (flags.data or flags.ckpt):
        raise UserError("give the data folder with --data")
    if flags.detector and not flags.unlabelled:
        raise UserError("--detector is for the shelf photos of --unlabelled")
    check_files(checkpoint=flags.ckpt, detector=flags.detector)
    check_paths(flags.unlabelled or [])
    flags.out = flags.out or (flags.ckpt.parent if stage > 1 else Path())
    if flags.out.is_file():
        raise UserError(f"{flags.out} is a file, and --out names a folder")
    return flags


def stage_parser(stage: int, doc: str | None, recipe_class: Any) -> Parser:
    parser = Parser(doc)
    parser.set_defaults(stage=stage)
    flag, folder = parser.add_argument, "this one" if stage == 1 else "the checkpoint's"
    flag("--ckpt", type=Path, required=stage > 1, help="the checkpoint to start from; its data and settings carry over")
    flag("--data", type=Path, help="folder with catalog.csv and queries.csv, or catalog/ and train/")
    flag("--out", type=Path, help=f"folder to write to (default: {folder})")
    flag("--preset", choices=PRESETS, help="a recipe; flags override it")
    flag("--exclude-products", type=Path, metavar="FILE", help="Table 2: ids to purge from training")
    flag("--unlabelled", type=Path, nargs="+", metavar="PATH", help="store crops with no labels: images or folders")
    flag("--detector", type=Path, metavar="FILE", help="the images of --unlabelled are shelves: find their products")
    flag("--overwrite", action="store_true", help="train, and replace any result that is there")
    add_reading_flags(parser)
    settings = parser.add_argument_group("settings")
    for name, default in (asdict(recipe_class()) | asdict(Extras())).items():
        kind, text = SETTINGS.get(name, (type(default), "see Recipe in common.py"))
        options: dict[str, Any] = {"choices" if isinstance(kind, tuple) else "type": kind}
        text += f" (default: {'auto' if default is None else default})"
        settings.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, help=text, **options)
    speed = add_speed_flags(parser)
    speed.add_argument("--plain", action="store_true", help="always take the plain backward pass of common.py")
    add_saving_flag(speed)
    return parser

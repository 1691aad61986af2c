"""The command line of the three stages. The defaults are those of common.py's Recipe."""

import argparse
import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from cat2real.commands.console import Parser
from cat2real.commands.flags import (
    COUNT,
    SHARE,
    Flags,
    add_reading_flags,
    add_saving_flag,
    add_speed_flags,
    add_unused_flag,
    check_files,
    check_out_folder,
    check_paths,
    number,
)
from cat2real.errors import UserError
from cat2real.sources import parsed
from cat2real.training.settings import Extras, Values, as_flags

AUTO_COUNT = number(int, 1, auto=True)
OPEN_ENDED = ("negative_products", "views")  # a student may add to their choices
TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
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
    "pull": (SHARE, "in the correction: how far a trained product's catalog vectors move towards its crops; ours"),
    "rivals": (AUTO_COUNT, "hard negatives: so many products with no crops take part; auto is all, as in the paper"),
    "most_images": (number(int, 100, auto=True), "crops and their products' images to train on; auto is all"),
    "least_queries": (number(int, 0), "in an epoch; catalog images make up what the crops lack; ours"),
    "shelf_context": (("on", "off"), "when naming boxes, use their sizes and their neighbours; ours"),
    "seed": (number(int, 0), "of sampling and augmentation"),
}


def read_stage_flags(
    stage: int, doc: str | None, script: Path, recipe_class: Any, presets: Mapping[str, Values], argv: list[str] | None
) -> Flags:
    flags = stage_parser(stage, doc, recipe_class, presets).parse_args(argv)
    check_choices(flags, script)
    if not (flags.data or flags.ckpt):
        raise UserError("give the data folder with --data")
    if flags.detector and not flags.unlabelled:
        raise UserError("--detector is for the shelf photos of --unlabelled")
    if flags.detector and flags.boxes:
        raise UserError("give --boxes or --detector, not both")
    check_files(checkpoint=flags.ckpt, detector=flags.detector)
    check_paths(flags.unlabelled or [])
    flags.out = flags.out or (flags.ckpt.parent if stage > 1 else Path())
    check_out_folder(flags.out)
    return flags


def check_choices(flags: Flags, script: Path) -> None:
    """Beside the usual choices, any word will do that stands in quotes in the top-level files."""
    files = [script.with_name("common.py"), *script.parent.glob("stage[123].py")]
    words = {node.value for file in files for node in ast.walk(parsed(file)) if isinstance(node, ast.Constant)}
    for name in OPEN_ENDED:
        if name in flags and getattr(flags, name) not in {*words, *SETTINGS[name][0]}:
            raise UserError(f"{as_flags(vars(flags), [name])}: choose from {', '.join(SETTINGS[name][0])}")


def stage_parser(stage: int, doc: str | None, recipe_class: Any, presets: Mapping[str, Values]) -> Parser:
    parser = Parser(doc)
    parser.set_defaults(stage=stage)
    flag, folder = parser.add_argument, "this one" if stage == 1 else "the checkpoint's"
    flag("--ckpt", type=Path, required=stage > 1, help="the checkpoint to start from; its data and settings carry over")
    flag("--data", type=Path, help="folder with catalog.csv and queries.csv, or catalog/ and train/")
    flag("--out", type=Path, help=f"folder to write to (default: {folder})")
    flag("--preset", choices=presets, help="a recipe: see PRESETS in common.py. Flags override it")
    flag("--exclude-products", type=Path, metavar="FILE", help="Table 2: ids to purge from training")
    flag("--unlabelled", type=Path, nargs="+", metavar="PATH", help="store crops with no labels: images or folders")
    flag("--detector", type=Path, metavar="FILE", help="the images of --unlabelled are shelves: find their products")
    flag("--boxes", type=Path, metavar="FILE", help="or take the unlabelled crops from these boxes, ignoring any ids")
    flag("--overwrite", action="store_true", help="train, and replace any result that is there")
    add_unused_flag(parser)
    add_reading_flags(parser)
    settings, speed = parser.add_argument_group("settings"), add_speed_flags(parser)
    speed.add_argument("--plain", action="store_true", help="always take the plain backward pass of common.py")
    add_saving_flag(speed)

    own, extras, hints = asdict(recipe_class()), asdict(Extras()), get_type_hints(recipe_class)
    if taken := sorted(own.keys() & {*extras, "stage", *(action.dest for action in parser._actions)}):
        raise UserError(f"Recipe.{taken[0]} in common.py has the name of a flag that the scripts use: rename it")
    for name, default in (own | extras).items():
        kind, text = SETTINGS.get(name, (None, "see Recipe in common.py"))
        if isinstance(kind, tuple):
            options: dict[str, Any] = (
                {"metavar": "{" + ",".join(kind) + "}"} if name in OPEN_ENDED else {"choices": kind}
            )
        else:
            options = {"type": kind} if kind else options_for(name, hints[name])
        text += f" (default: {'auto' if default is None else default})"
        settings.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, help=text, **options)
    return parser


def options_for(name: str, annotation: Any) -> dict[str, Any]:
    """For a field that a student has added to Recipe. It is read as its annotation says."""
    kinds = kinds_in(annotation)
    words = (TRUTH if bool in kinds else {}) | ({"auto": None, "none": None} if NoneType in kinds else {})
    readers = [kind for kind in (int, float, str) if kind in kinds or kinds <= {tuple, list, NoneType}]
    if not (readers or bool in kinds):
        raise UserError(f"Recipe.{name} in common.py cannot be a flag: make it a bool, int, float, str or tuple")

    def value(text: str) -> Any:
        if text.casefold() in words:
            return words[text.casefold()]
        for read in readers:
            with suppress(ValueError):
                return read(text)
        raise argparse.ArgumentTypeError(f"{text!r} does not fit {annotation}")

    if kinds & {tuple, list}:
        return dict(nargs="+", action=Joined, type=lambda text: [*map(value, re.findall(r"[^\s,()\[\]]+", text))])
    return dict(type=value, nargs="?", const=True) if bool in kinds else dict(type=value)


def kinds_in(annotation: Any) -> set[Any]:
    """All the types that it names. `tuple[int, ...] | None` has tuple, int and NoneType, among others."""
    own = get_origin(annotation) or (annotation if isinstance(annotation, type) else type(annotation))
    return ({own} - {UnionType}).union(*map(kinds_in, get_args(annotation)))


class Joined(argparse.Action):
    """A tuple, typed as `1 2 3` or as `1,2,3`."""

    def __call__(self, parser: Any, flags: Any, parts: Any, option: str | None = None) -> None:
        values = tuple(value for part in parts for value in part)
        setattr(flags, self.dest, None if values == (None,) else values)

"""Every training setting, the presets, and the stages' command line."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from cli import new_parser
from sheets import add_columns_flag


def number(kind: type, low: float, high: float = 1e9, auto: bool = False) -> Callable[[str], Any]:
    """An argparse type with bounds. With `auto`, that word stands for None."""

    def value(text: str) -> Any:
        if auto and text == "auto":
            return None
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be at least {low}" + (f", at most {high}" if high < 1e9 else ""))
        return kind(text)

    return value


def setting(default: Any, kind: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help, "choices" if isinstance(kind, tuple) else "type": kind})


SHARE, COUNT, AUTO_COUNT = number(float, 0, 1), number(int, 1), number(int, 1, auto=True)


@dataclass(frozen=True)
class Settings:
    """What decides a stage's result. "Ours" marks a default that is not the paper's."""

    backbone: str = setting("google/siglip-base-patch16-224", str, "hub name or local folder; ours")
    size: int | None = setting(None, AUTO_COUNT, "input side in pixels; auto is the backbone's own")
    train_blocks: int | None = setting(
        None, number(int, 0, auto=True), "0 trains only the head; auto is the paper's upper half"
    )
    epochs: int = setting(2, COUNT, "for each stage; ours")
    batch: int = setting(32, COUNT, "triplets in a mini-batch; ours")
    accumulate: int = setting(1, COUNT, "mini-batches in a step, over all processes together; ours")
    base_rate: float = setting(4e-4, number(float, 0), "Eq. 4: the top rate at 256 triplets a step; ours")
    layer_decay: float = setting(0.75, SHARE, "Eq. 4's r; the paper's")
    warmup: float = setting(0.1, SHARE, "share of the steps; ours")
    weight_decay: float = setting(0.05, SHARE, "of AdamW; ours")
    clip: float = setting(1.0, number(float, 1e-9), "largest gradient norm; the paper's")
    margin: float = setting(0.2, number(float, 0), "Eq. 2's alpha; ours")
    neighbors: int | None = setting(None, AUTO_COUNT, "Eq. 3's N; auto is a tenth of the products, from 3 to 50; ours")
    threshold: float | None = setting(
        None, number(float, -1, 1, auto=True), "the filter's T; auto follows --drop-share; ours"
    )
    drop_share: float = setting(0.05, number(float, 0, 0.5), "share of crops that the filter drops; ours")
    catalog_share: float = setting(0.2, number(float, 0, 0.9), "share of queries that are catalog images; ours")
    augment: float = setting(0.5, SHARE, "chance that a positive or negative is augmented; ours")
    augment_crops: float = setting(0.5, SHARE, "chance that a crop is augmented; ours")
    copies: int = setting(
        0, number(int, 0), "fixed augmented copies of an image, which can be cached; 0 always draws anew; ours"
    )
    negative_products: str = setting("similar", ("similar", "category", "random"), "Table 3; the paper's")
    negatives: int = setting(1, COUNT, "Table 3: negatives for a query in stages 2 and 3; the paper's")
    views: str = setting(
        "dynamic", ("dynamic", "fixed", "primary"), "Table 3: how catalog images are chosen; the paper's"
    )
    categories: int | None = setting(
        None, AUTO_COUNT, "Table 2: train on so many categories, drawn by the seed; auto is all"
    )
    catalog_queries: str = setting("augmented", ("augmented", "scenes"), "what is done to them; the paper's")
    head: str = setting(
        "whole",
        ("whole", "attention", "attention+middle"),
        "what trains of SigLIP's pooling head, and whether a second one reads the middle blocks; ours",
    )
    loss: str = setting("triplet", ("triplet", "softmax"), "triplet is the paper's Eq. 2")
    temperature: float = setting(0.05, number(float, 1e-3), "of the softmax; ours")
    correction: str = setting("on", ("on", "off"), "after stage 3, guard products that come later; ours")
    crowding: float = setting(0.4, SHARE, "in the correction: more favours new products over trained ones; ours")
    seed: int = setting(0, number(int, 0), "of sampling and augmentation")

    @property
    def step_size(self) -> int:
        """Eq. 4's s, the effective batch."""
        return self.batch * self.accumulate


PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(
        backbone="facebook/dinov3-vitl16-pretrain-lvd1689m",
        size=384,
        batch=16,
        accumulate=8,
        base_rate=1e-5,
        neighbors=50,
        threshold=0.85,
        augment=1.0,
        correction="off",
    ),
    "best": dict(
        backbone="google/siglip2-base-patch16-224",
        train_blocks=0,
        head="attention+middle",
        loss="softmax",
        batch=64,
        base_rate=1.2e-3,
        augment=0.0,
        augment_crops=0.0,
        copies=4,
        catalog_queries="scenes",
    ),
}


def stage_parser(stage: int, doc: str | None) -> argparse.ArgumentParser:
    parser = new_parser(doc)
    parser.add_argument(
        "--ckpt", type=Path, required=stage > 1, help="the checkpoint to start from; its data and settings carry over"
    )
    parser.add_argument("--data", type=Path, help="folder with catalog.csv and queries.csv, or catalog/ and train/")
    parser.add_argument(
        "--out", type=Path, help="folder to write to (default: " + ("this one)" if stage == 1 else "the checkpoint's)")
    )
    parser.add_argument("--preset", choices=PRESETS, help="a recipe; flags override it")
    parser.add_argument("--exclude-products", type=Path, metavar="FILE", help="Table 2: ids to purge from training")
    parser.add_argument("--overwrite", action="store_true", help="replace the result of a different run")
    add_columns_flag(parser)
    method = parser.add_argument_group("settings")
    for item in fields(Settings):
        options: dict[str, Any] = dict(item.metadata, default=argparse.SUPPRESS)
        options["help"] += f" (default: {'auto' if item.default is None else item.default})"
        method.add_argument("--" + item.name.replace("_", "-"), **options)
    speed = add_speed_flags(parser)
    speed.add_argument("--plain", action="store_true", help="always take the plain step")
    speed.add_argument(
        "--save-every",
        type=number(float, 0),
        default=120,
        metavar="SECONDS",
        help="how much work a kill may cost (default: 120)",
    )
    return parser


def add_speed_flags(parser: argparse.ArgumentParser, cache_gb: float = 8) -> Any:
    speed = parser.add_argument_group("speed (the result stays the same)")
    speed.add_argument(
        "--workers", type=number(int, 0), help="loader threads (default: the cores, up to the paper's 8)"
    )
    speed.add_argument(
        "--cache-gb",
        type=number(float, 0),
        default=cache_gb,
        metavar="GB",
        help=f"disk for the frozen layers' output, in $CAT2REAL_CACHE or ~/.cache/cat2real (default: {cache_gb})",
    )
    return speed


def resolve(args: argparse.Namespace, inherited: dict[str, Any]) -> Settings:
    """Flags win over the preset, the preset over the checkpoint, and that over the defaults."""
    model = {name: inherited[name] for name in ("backbone", "size") if name in inherited}
    flags = {item.name: getattr(args, item.name) for item in fields(Settings) if hasattr(args, item.name)}
    if "drop_share" in flags:
        flags.setdefault("threshold", None)
    return Settings(**inherited | PRESETS.get(args.preset, {}) | model | flags)

"""Flags that several commands have."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cat2real.data.reading import Reading
from cat2real.errors import UserError
from cat2real.recognition.index_file import no_such_index

Flags = argparse.Namespace


def number(kind: type, low: float, high: float = 1e9, auto: bool = False) -> Callable[[str], Any]:
    """An argparse type with bounds. With `auto`, that word stands for None."""

    def value(text: str) -> Any:
        if auto and text == "auto":
            return None
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be at least {low}" + (f", at most {high}" if high < 1e9 else ""))
        return kind(text)

    return value


COUNT, SHARE = number(int, 1), number(float, 0, 1)


def encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError("no such encoding; try cp1252, cp1250 or cp1251") from None
    return name


def check_files(**files: Path | None) -> None:
    for kind, path in files.items():
        if path and not path.is_file():
            raise no_such_index(path) if kind == "index" else UserError(f"{path}: there is no such {kind}")


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("your files").add_argument
    flag(
        "--columns",
        action="append",
        metavar="OURS=YOURS[,...]",
        help="what your tables call a column, as in product_id=GTIN,image=File",
    )
    flag("--encoding", type=encoding, metavar="NAME", help="of tables that are not UTF-8 or UTF-16, such as cp1251")
    flag("--box-units", choices=["pixels", "fractions", "percent"], help="of the boxes in a table (default: pixels)")
    flag("--allow-host", action="append", metavar="HOST", help="let image URLs name this private or local host")


def reading_of(flags: Flags) -> Reading:
    return Reading(*(getattr(flags, name) for name in Reading._fields))


def add_model_flags(parser: argparse.ArgumentParser, required: bool = True) -> Any:
    model = parser.add_mutually_exclusive_group(required=required)
    model.add_argument("--ckpt", type=Path, help="a checkpoint from one of the stages")
    model.add_argument("--backbone", help="a frozen model: a hub name or a local folder")
    parser.add_argument("--size", type=COUNT, metavar="PX", help="input side (default: the model's own)")
    return model


def add_speed_flags(parser: argparse.ArgumentParser, cache_gb: float | None = 8, arithmetic: bool = True) -> Any:
    speed = parser.add_argument_group("speed")
    if arithmetic:
        speed.add_argument(
            "--arithmetic",
            choices=["auto", "fp32", "bf16", "int8"],
            help="auto is the fastest that this machine has; fp32 is exact, and is remembered (default: auto)",
        )
    speed.add_argument("--device", metavar="NAME", help="cpu, cuda, cuda:1 or mps (default: a GPU if there is one)")
    speed.add_argument(
        "--workers", type=number(int, 0), help="loader threads (default: the cores, up to the paper's 8)"
    )
    if cache_gb is not None:
        speed.add_argument(
            "--cache-gb",
            type=number(float, 0),
            default=cache_gb,
            metavar="GB",
            help=f"disk for the frozen layers' output, in $CAT2REAL_CACHE or ~/.cache/cat2real (default: {cache_gb})",
        )
    return speed


def add_saving_flag(group: Any) -> None:
    group.add_argument(
        "--save-every",
        type=number(float, 0),
        default=120,
        metavar="SECONDS",
        help="how much work a kill may cost (default: 120)",
    )

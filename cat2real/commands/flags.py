"""Flags that several commands have, and the files that they name."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cat2real.data.annotations import read_boxes
from cat2real.data.annotations.boxes import Named
from cat2real.data.annotations.crops import for_training
from cat2real.data.images.folders import IMAGE_NAME, image_files, is_our_picture
from cat2real.data.pictures import Picture
from cat2real.data.tables.reading import Reading
from cat2real.errors import UserError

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
            advice = "; make it with `recognize.py index`" if kind == "index" else ""
            raise UserError(f"{path}: there is no such {kind}{advice}")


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


def add_unused_flag(parser: argparse.ArgumentParser) -> None:
    text = "run although a flag, or an edit to common.py, will have no effect"
    parser.add_argument("--allow-unused", action="store_true", help=text)


def add_saving_flag(group: Any) -> None:
    group.add_argument(
        "--save-every",
        type=number(float, 0),
        default=120,
        metavar="SECONDS",
        help="how much work a kill may cost (default: 120)",
    )


def check_out_folder(out: Path) -> None:
    if out.is_file():
        raise UserError(f"{out} is a file, and --out names a folder")


def check_paths(paths: Sequence[Path]) -> None:
    """A missing image among others gets an error row. A missing folder could be any number of them, so it stops us."""
    for path in paths:
        if not os.path.lexists(path) and (len(paths) == 1 or not IMAGE_NAME.search(path.name)):
            raise UserError(f"{path}: there is no such file or folder")


def named_files(paths: Sequence[Path]) -> list[Named]:
    check_paths(paths)
    paths = [path for path in paths if not is_our_picture(path)] or paths  # as photos/* would name them
    found = {path: list(image_files(path)) for path in paths}
    if empty := [path for path, files in found.items() if not files]:
        raise UserError(f"there are no images in {empty[0]}")
    return [Named(Picture(str(file)), str(file), {}, {}) for path in paths for file in found[path]]


def named_boxes(source: Path, paths: Sequence[Path], reading: Reading) -> list[Named]:
    """`paths` is nothing, the folder that the photos lie in, or some of the photos."""
    folder = paths[0] if len(paths) == 1 and paths[0].is_dir() else None
    boxes = read_boxes(source, folder, reading)
    if paths and not folder:
        wanted = set(map(os.path.realpath, paths))
        real = {path: os.path.realpath(path) for path in {item.picture.path for item in boxes}}
        if unboxed := wanted.difference(real.values()):
            raise UserError(f"{source} has no row for {min(unboxed)}; its paths are relative to it")
        boxes = [item for item in boxes if real[item.picture.path] in wanted]
    if not boxes:
        raise UserError(f"{source} has no boxes")
    return boxes


def training_boxes(source: Path, paths: Sequence[Path], reading: Reading) -> list[Picture]:
    """As `named_boxes`, but for those of the validation and test splits."""
    return for_training(named_boxes(source, paths, reading), source)

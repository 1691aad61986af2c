"""The photos and boxes that a command line names."""

import os
from collections.abc import Sequence
from pathlib import Path

from cat2real.commands.flags import Flags, reading_of
from cat2real.data.annotations import read_boxes
from cat2real.data.boxes import Named
from cat2real.data.folders import image_files
from cat2real.data.pictures import Picture
from cat2real.data.reading import Reading
from cat2real.errors import UserError
from cat2real.recognition.index_file import facts_of


def reading_of_inputs(flags: Flags) -> Reading:
    """As the index remembers it, but for the units: these are not the data's boxes."""
    return reading_of(flags).over(facts_of(flags.index) | {"box_units": None})


def check_paths(paths: Sequence[Path]) -> None:
    """A missing image among others gets an error row. A missing folder could be any number of them, so it stops us."""
    for path in paths:
        if not os.path.lexists(path) and (len(paths) == 1 or not path.suffix):
            raise UserError(f"{path}: there is no such file or folder")


def named_files(paths: Sequence[Path]) -> list[Named]:
    check_paths(paths)
    files = [Named(Picture(str(file)), str(file), {}, {}) for path in paths for file in image_files(path)]
    if not files:
        raise UserError("there are no images in the inputs")
    return files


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

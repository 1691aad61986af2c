"""What can be answered before torch is imported, which takes seconds: --help, and mistakes in flags and tables."""

import ast
import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cat2real import feedback
from cat2real.commands.console import run_command
from cat2real.commands.evaluate_flags import read_evaluate_flags
from cat2real.commands.flags import Flags, reading_of
from cat2real.commands.stage_flags import read_stage_flags
from cat2real.data.catalog import data_folder, find_catalog, list_catalog
from cat2real.data.crops import find_crop_table, read_crops
from cat2real.data.reading import Reading
from cat2real.model.peek import plain_values
from cat2real.recognition.index_file import data_of, facts_of


def check_stage(stage: int, doc: str | None, script: str) -> None:
    run_command(lambda: check_data(read_stage_flags(stage, doc, recipe_beside(Path(script)), None)))


def check_evaluate(doc: str | None) -> None:
    def check() -> None:
        flags = read_evaluate_flags(doc, None)
        check_data(flags, catalog=not flags.index)  # an index has its own

    run_command(check)


def recipe_beside(script: Path) -> Any:
    """common.py's Recipe, without the rest of that file. If an edit has made it need the rest, so be it."""
    source = ast.parse(script.with_name("common.py").read_bytes())
    source.body = [part for part in source.body if isinstance(part, ast.ClassDef) and part.name == "Recipe"]
    names: dict[str, Any] = {"dataclass": dataclasses.dataclass}
    try:
        exec(compile(source, "common.py", "exec"), names)
        return names["Recipe"]
    except (NameError, KeyError):
        return __import__("common").Recipe


def check_data(flags: Flags, catalog: bool = True, crops: bool = True) -> None:
    """The tables of --data, or of the data that the index or the checkpoint remembers."""
    facts = facts_of(flags.index) if getattr(flags, "index", None) else {}
    record = plain_values(flags.ckpt) if getattr(flags, "ckpt", None) else {}
    if record is not None and (data := flags.data or (data_of(facts) if facts else record.get("data"))):
        check_tables(Path(data), reading_of(flags).over(facts).over(record), catalog, crops)


def check_tables(data: Path, reading: Reading, catalog: bool, crops: bool) -> None:
    """They are read again later. A folder for each product can take minutes to walk, so that is left until then."""
    is_folder = (source := find_catalog(data)) and source.is_dir()
    with quietly():
        known = list_catalog(data, reading).ids if catalog and not is_folder else []
        if crops and find_crop_table(data_folder(data)):
            read_crops(data, known, reading)


@contextmanager
def quietly() -> Iterator[None]:
    """What there is to note is noted at the second reading."""
    level = feedback.log.level
    feedback.log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        feedback.log.setLevel(level)

"""What can be answered before torch is imported, which takes seconds: --help, mistakes, and edits that cannot run."""

import ast
import dataclasses
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cat2real import feedback
from cat2real.commands.console import run_command
from cat2real.commands.flags import Flags, reading_of
from cat2real.commands.stage_flags import read_stage_flags
from cat2real.data.annotations.crops import find_crop_table, read_crops
from cat2real.data.catalogs import data_folder, find_catalog, list_catalog
from cat2real.data.tables.reading import Reading
from cat2real.errors import UserError
from cat2real.model.files import plain_values
from cat2real.sources import Definitions, definitions, edited

QUICKLY_READ = 4_000_000  # bytes of a table
BY_HAND = "Edit that; examples/by_hand.py runs the plain form"
PLAIN_FORMS = {  # of common.py, which no script runs, each with the reason
    "read_dataset": f"the scripts read the data with cat2real/data/loading.py. {BY_HAND}",
    "render": f"the scripts load pixels with cat2real/data/images/__init__.py. {BY_HAND}",
    "Encoder": f"the scripts run the encoder of cat2real/model/encoder.py. {BY_HAND}",
}


def check_stage(stage: int, doc: str | None, script: str) -> None:
    def check() -> None:
        flags = read_stage_flags(stage, doc, Path(script), *recipe_beside(Path(script)), None)
        check_data(flags)

    run_command(check)


def recipe_beside(script: Path) -> tuple[Any, Any]:
    """common.py's Recipe and PRESETS, without the rest of that file. If an edit has made them need it, so be it."""
    wanted = ("class Recipe", "PRESETS")
    source = ast.parse(script.with_name("common.py").read_bytes())
    source.body = [part for part in source.body if any(word in ast.unparse(part)[:50] for word in wanted)]
    names: dict[str, Any] = {"dataclass": dataclasses.dataclass, "Any": Any}
    try:
        exec(compile(source, "common.py", "exec"), names)
    except NameError:
        names = vars(__import__("common"))
    return names["Recipe"], names["PRESETS"]


def refuse_edits(method: Definitions, unused: Mapping[str, str], allowed: bool) -> None:
    """`unused` has the parts of common.py that this command will not run, each with the reason."""
    for name in sorted(edited(method) & unused.keys()):
        if not allowed:
            advice = "To go on without it, pass --allow-unused"
            raise UserError(f"your edit to {name} in common.py will not run: {unused[name]}. {advice}")


def note_edits(script: str) -> None:
    """For the scripts that run nothing of common.py."""
    path = Path(script).with_name("common.py")
    for name in sorted(edited(definitions(path)) & {"render", "Encoder", "rank_products"}) if path.exists() else ():
        print(f"your edit to {name} in common.py will not run: this command uses the package's own", file=sys.stderr)


def check_data(flags: Flags, catalog: bool = True, crops: bool = True) -> None:
    """The tables of --data, or of the data that the index or the checkpoint remembers."""
    metadata = {}
    if getattr(flags, "index", None):
        from cat2real.recognition.index_file import metadata_of  # the stages do without

        metadata = metadata_of(flags.index)
    record = plain_values(flags.ckpt) if getattr(flags, "ckpt", None) else {}
    if record is not None and (data := flags.data or (metadata or record).get("data")):
        check_tables(Path(data), reading_of(flags).over(metadata).over(record), catalog, crops)


def check_tables(data: Path, reading: Reading, catalog: bool, crops: bool) -> None:
    """They are read again later. What takes longer to read than torch takes to import is left until then."""
    source = find_catalog(data)
    with quietly():
        known = list_catalog(data, reading).ids if catalog and (not source or is_quickly_read(source)) else []
        if crops and (table := find_crop_table(data_folder(data))) and is_quickly_read(table):
            read_crops(data, known, reading)


def is_quickly_read(path: Path) -> bool:
    """A folder for each product can take minutes to walk."""
    return not path.is_dir() and path.stat().st_size <= QUICKLY_READ


@contextmanager
def quietly() -> Iterator[None]:
    """What there is to note is noted at the second reading."""
    level = feedback.log.level
    feedback.log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        feedback.log.setLevel(level)

"""What every command shares: errors meant for the user, messages, progress, safe writing."""

import argparse
import importlib
import io
import json
import os
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


def run_command(main: Callable[[], object]) -> None:
    """Call a script's main; a user's mistake ends in a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # also under cron, or piped on Windows
    try:
        main()
    except (UserError, OSError, sqlite3.OperationalError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")


def new_parser(doc: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )


def positive(text: str) -> int:
    """An argparse type: a whole number from 1 up."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def leader() -> bool:
    """Under torchrun, only the first process speaks and writes."""
    return os.environ.get("RANK", "0") == "0"


def note(message: str) -> None:
    if leader():
        tqdm.write(message, file=sys.stderr)


def progress(items: Iterable[Any] | None, label: str, **options: Any) -> "tqdm[Any]":
    """A bar with the time left. In a log file it is redrawn twice a minute."""
    pause = 0.5 if sys.stderr.isatty() else 30
    return tqdm(
        items, label, mininterval=pause, maxinterval=pause, delay=pause, leave=False, disable=not leader(), **options
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns that are also a Markdown table. Floats get one decimal."""
    lines = [[f"{c:.1f}" if isinstance(c, float) else str(c) for c in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is completely written."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{path.name}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f'this needs {module}: run pip install ".[{extra}]" in the checkout') from None

"""What every command shares: messages, progress bars, tables, and how a mistake ends it."""

import argparse
import io
import logging
import sqlite3
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tqdm import tqdm

from cat2real import feedback
from cat2real.commands.allocator import keep_freed_memory
from cat2real.errors import UserError


def run_command(main: Callable[[], object]) -> None:
    """Call a script's main; a user's mistake ends in a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # also under cron; and CSV brings its own line ends
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    keep_freed_memory()
    try:
        main()
    except (UserError, OSError, sqlite3.OperationalError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")


class Parser(argparse.ArgumentParser):
    """Once it has parsed a command line, the library's notes and progress go to standard error."""

    def __init__(self, description: str | None = None, **options: Any) -> None:
        options |= dict(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
        super().__init__(description=description, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if feedback.is_leader():
            feedback.log.handlers, feedback.log.propagate = [BesideTheBar()], False
            feedback.log.setLevel(logging.INFO)
            feedback.watcher.set(progress_bar)
        return super().parse_known_args(args, namespace)


class BesideTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage().encode(errors="backslashreplace").decode(), file=sys.stderr)


def progress_bar(items: Iterable[Any], label: str, **options: Any) -> Iterable[Any]:
    """With the time left. In a log file it is redrawn twice a minute."""
    pause = 0.5 if sys.stderr.isatty() else 30
    return tqdm(items, label, mininterval=pause, maxinterval=pause, delay=pause, leave=False, **options)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns that are also a Markdown table. Floats get one decimal."""
    lines = [[f"{c:.1f}" if isinstance(c, float) else str(c) for c in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)

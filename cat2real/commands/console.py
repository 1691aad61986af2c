"""What every command shares: how it starts, its messages, progress bars and tables, and how a mistake ends it."""

import argparse
import atexit
import ctypes
import gc
import io
import logging
import platform
import runpy
import sqlite3
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cat2real import feedback
from cat2real.errors import UserError

PACKAGE = Path(__file__).resolve().parent.parent
SCRIPTS_FOLDER = PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parent  # a wheel, or the checkout
SCRIPTS = ("prepare", "stage1", "stage2", "stage3", "evaluate", "recognize", "zeroshot")


def run_command(main: Callable[[], object]) -> None:
    """Call a script's main; a user's mistake ends in a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # also under cron; and CSV brings its own line ends
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    keep_freed_memory()
    collect_less_often()
    try:
        main()
    except (UserError, OSError, sqlite3.OperationalError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        sys.exit("error: the GPU is out of memory: free it, lower --batch if you train, or choose another --device")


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


def collect_less_often() -> None:
    """Imports and large tables make millions of objects that stay, and Python's collector would go over them anew.

    That costs a short command a fifth of its time. The last collection, at the exit, frees nothing that matters.
    """
    gc.set_threshold(30_000)
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """glibc hands every large tensor back to the kernel and faults it in again. Keep 1 GB.

    Up to version 2.34 it refuses the first setting, and the second alone would switch off its own tuning.
    """
    trim_threshold, mmap_threshold = -1, -3
    if platform.libc_ver()[0] == "glibc" and ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 27):
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def use_one_heap() -> None:
    """glibc gives further threads heaps of their own, from which it hands memory back whatever it has been told.

    That costs an encoder on such a thread a seventh of its speed. Call this before any thread has started.
    """
    arena_max = -8
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(arena_max, 1)


def return_freed_memory() -> None:
    """What loading a model has left over."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def launch() -> None:
    """The installed command: `cat2real stage1 ...` runs stage1.py. A wheel carries the scripts in cat2real/scripts."""
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        print(f"usage: cat2real {'|'.join(SCRIPTS)} [--help] ...")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    run_script(SCRIPTS_FOLDER / f"{sys.argv[1]}.py", sys.argv[2:])


def run_script(path: Path, argv: Sequence[object]) -> None:
    """As `python path ...` would, but in this process."""
    before = sys.argv, sys.path
    sys.argv, sys.path = [str(path), *map(str, argv)], [str(path.parent), *sys.path]
    try:
        runpy.run_path(str(path), run_name="__main__")
    finally:
        sys.argv, sys.path = before

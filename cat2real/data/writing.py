"""Safe writing: a file appears whole or not at all, has one writer, and holds no formula."""

import csv
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from cat2real.errors import UserError

WriteRow = Callable[[Iterable[object]], object]


@contextmanager
def exclusive(path: Path, lock_file: Path) -> Iterator[None]:
    """Refuse a second command that writes `path`. A killed one holds no lock."""
    import filelock  # slow to import

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_file, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"another command is writing to {path}: let it end, or write somewhere else") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes it on release
            lock_file.unlink()
        lock.release()


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is completely written."""
    if is_stream(path):
        yield path
        return
    path = Path(os.path.realpath(path))
    scratch = path.with_name(f".partial-{path.name}")
    with exclusive(path, path.with_name(f".lock-{path.name}")):
        try:
            yield scratch
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a pipe, which is written to and never replaced."""
    return path.exists() and (not path.is_file() or str(path).startswith(("/dev/std", "/dev/fd/")))


@contextmanager
def text_file(path: Path) -> Iterator[TextIO]:
    """Bytes of a file name that are not UTF-8 are written as escapes."""
    with (
        whole_file(path) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        yield file


def write_text(path: Path, text: str) -> None:
    with text_file(path) as file:
        file.write(text)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


@contextmanager
def write_table(path: Path, header: Sequence[str]) -> Iterator[WriteRow]:
    with text_file(path) as file:
        yield row_writer(file, header)


def row_writer(file: TextIO, header: Sequence[str], delimiter: str = ",") -> WriteRow:
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(map(as_text, header))
    return lambda cells: writer.writerow(map(as_text, cells))


def as_text(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from running the text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

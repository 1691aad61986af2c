"""How library code says what it is doing. It prints nothing: a command listens, and a program may."""

import logging
import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

Item = TypeVar("Item")

log = logging.getLogger("cat2real")
note = log.info
watcher: ContextVar[Callable[..., Iterable[Any]] | None] = ContextVar("watcher", default=None)


def is_leader() -> bool:
    """Under torchrun, only the first process speaks and writes."""
    return os.environ.get("RANK", "0") == "0"


def progress(items: Iterable[Item], label: str | None, unit: str, **counts: int) -> Iterable[Item]:
    """The items, by way of the command's progress bar if there is one. `counts` are `total` and `initial`."""
    watch = watcher.get()
    return watch(items, label, unit=unit, **counts) if watch and label else items

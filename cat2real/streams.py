"""Long streams of work: in batches, and on loader threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    stream = iter(items)
    while batch := list(islice(stream, size)):
        yield batch


def loader_threads(wanted: int | None) -> int:
    """By default the cores, up to the paper's 8."""
    return min(8, os.cpu_count() or 1) if wanted is None else wanted


def in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int = 16
) -> Iterator[Result]:
    """map() on loader threads, in order, and at most `ahead` items ahead for each. Pillow releases the GIL."""
    if workers == 0:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(workers)
    try:
        waiting: deque[Future[Result]] = deque()
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > ahead * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

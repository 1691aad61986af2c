"""How the benchmark times things."""

import time
from collections.abc import Callable, Iterator

Rows = Iterator[list[str]]
STEPS = 6


def race(before: Callable[[int], object] = int, **contenders: Callable[[int], object]) -> dict[str, float]:
    """Seconds for a round of each. They take turns, so that all meet the same noise; round 0 warms up."""
    seconds = dict.fromkeys(contenders, 0.0)
    for i in range(STEPS + 1):
        before(i)  # not timed
        for name, contender in contenders.items():
            time.sleep(0.3)  # until the last one's threads have stopped spinning
            start = time.perf_counter()
            contender(i)
            seconds[name] += (time.perf_counter() - start) / STEPS if i else 0
    return seconds


def row(measure: str, count: int, ours: float, theirs: float, baseline: str) -> list[str]:
    return [measure, f"{count / ours:.1f}", f"{count / theirs:.1f} ({baseline})", f"{theirs / ours:.2f}x"]

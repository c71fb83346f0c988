"""What a benchmark returns, and how it is timed."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    """`theirs / ours`, so more is better. The goal is met when that is at least `goal`."""

    name: str
    peer: str
    ours: float
    theirs: float
    goal: float
    unit: str = "s"
    note: str = ""

    @property
    def value(self) -> float:
        return self.theirs / self.ours


def cpu_seconds(work: Callable[[], object], repeats: int = 3, warm_up: bool = True) -> float:
    """The least processor time over some runs; other load on the machine can only add to it."""
    if warm_up:
        work()
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)

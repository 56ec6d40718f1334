"""Deciding how many threads a call gets. The number never changes a result."""

import os
import time
from collections.abc import Callable

from minidx.backends.native.team import MOST_THREADS

# What a thread must get to do, in cycles: in each batch to repay the barriers, and in the whole
# call to repay its start.
_LEAST_A_BATCH = 100_000
_LEAST_A_CALL = 600_000
_CALLS_BETWEEN_TRIALS = 64


def available() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def worth_starting(batch_cycles: float, tiles: int, cap: int | None) -> int:
    most = min(int(batch_cycles / _LEAST_A_BATCH), tiles, MOST_THREADS)
    return 1 if most < 2 else min(most, cap or available())


def for_call(most: int, call_cycles: float) -> int:
    return max(1, min(most, int(call_cycles / _LEAST_A_CALL)))


class Governor:
    """Uses threads only while they are measurably faster, which they aren't on a busy machine."""

    def __init__(self) -> None:
        self._pace = {True: 0.0, False: 0.0}
        self._calls = 0

    def run(self, call: Callable[[int], object], threads: int, cycles: float) -> None:
        self._calls += 1
        together = self._pace[True] <= self._pace[False]
        if self._calls % _CALLS_BETWEEN_TRIALS == 0 or self._calls in (3, 4):
            together = not together if self._calls > 4 else self._calls == 3
        began = time.perf_counter()
        call(threads if together else 1)
        self._pace[together] = (time.perf_counter() - began) / cycles

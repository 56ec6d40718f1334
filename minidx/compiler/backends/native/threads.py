"""Deciding how many threads a call gets. The number never changes a result."""

import math
import time
from collections.abc import Callable

from minidx.compiler.backends.cores import usable_cores
from minidx.compiler.backends.native.team import MOST_THREADS

# The minimum cycles of work for each thread: in a batch, to pay for the barriers, and in a whole
# call, to pay for starting it.
_MIN_CYCLES_PER_BATCH = 100_000
_MIN_CYCLES_PER_CALL = 600_000
# Trials of the slower mode are spaced so that they cost this fraction of the run time.
_COST_OF_TRIALS = 0.01
_MIN_CALLS_BETWEEN_TRIALS = 4
_MAX_CALLS_BETWEEN_TRIALS = 100
_CALLS_AFTER_A_STALL = 20


def worth_starting(batch_cycles: float, tiles: int, cap: int | None) -> int:
    most = min(int(batch_cycles / _MIN_CYCLES_PER_BATCH), tiles, MOST_THREADS)
    return 1 if most < 2 else min(most, cap or usable_cores())


def for_call(most: int, call_cycles: float) -> int:
    return max(1, min(most, int(call_cycles / _MIN_CYCLES_PER_CALL)))


class ThreadTuner:
    """Uses threads only while they are measurably faster, which they aren't on a busy machine.

    Each call uses the mode, threaded or not, that was faster when last timed. An occasional trial
    times the other mode.
    """

    def __init__(self) -> None:
        self._threaded = self._alone = math.inf  # seconds for each estimated cycle
        self._calls_until_trial = _MIN_CALLS_BETWEEN_TRIALS

    def run(self, call: Callable[[int], object], threads: int, cycles: float) -> None:
        is_trial = self._calls_until_trial <= 0
        is_threaded = (self._threaded <= self._alone) != is_trial
        began = time.perf_counter()
        call(threads if is_threaded else 1)
        pace = (time.perf_counter() - began) / cycles
        best = min(self._threaded, self._alone)
        if is_trial:
            calls = (pace / best - 1) / _COST_OF_TRIALS
            self._calls_until_trial = min(
                max(round(calls), _MIN_CALLS_BETWEEN_TRIALS), _MAX_CALLS_BETWEEN_TRIALS
            )
        elif is_threaded and pace > 2 * self._alone:  # a thread was waiting for its core
            self._calls_until_trial = min(self._calls_until_trial, _CALLS_AFTER_A_STALL)
        else:
            # One slow call is more likely noise than a lasting change.
            pace = min(pace, 1.2 * best)
            self._calls_until_trial -= 1
        if is_threaded:
            self._threaded = pace
        else:
            self._alone = pace

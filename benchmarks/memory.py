"""What grows with the rows, and with the number of nets."""

import mmap
import subprocess
import sys
import tracemalloc
from pathlib import Path

from benchmarks.timing import print_table, race, repeated
from benchmarks.training import trainer_for
from benchmarks.workloads import WORKLOADS


def _peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _by_rows(rows):
    trainer, (x, y) = trainer_for(WORKLOADS["digits"], 1), WORKLOADS["digits"].data(rows)
    calls = {"fit": lambda: trainer.fit(x, y, progress=False), "call": lambda: trainer.model(x)}
    times = race({name: repeated(call) for name, call in calls.items()})
    # Less the shuffle's order, and the output.
    extra = _peak_bytes(calls["fit"]) - 8 * rows, _peak_bytes(calls["call"]) - y.size * 10 * 4
    return (
        f"{rows:,}",
        *(f"{t * 1e3:.3g}" for t in times.values()),
        *(f"{n / 1e3:.0f}" for n in extra),
    )


_MANY_NETS = """
import minidx as mx
for width in range(1, 1001):
    mx.Linear(3, width).build()([1, 2, 3])
    if width in (100, 1000):
        print(open("/proc/self/statm").read().split()[1])
"""


def _resident_megabytes():
    """In a process of its own, since memory that the peers have freed would hide any growth."""
    pages = subprocess.check_output([sys.executable, "-c", _MANY_NETS]).split()
    return [f"{int(count) * mmap.PAGESIZE / 1e6:.0f}" for count in pages]


def growth():
    header = ("Rows, digits", "ms, `fit`", "ms, `model(x)`", "kB, `fit`", "kB, `model(x)`")
    print_table(header, map(_by_rows, (50_000, 500_000)))
    if Path("/proc/self/statm").exists():
        sizes = _resident_megabytes()
        print_table(
            ("Resident MB after", "100 nets", "1,000 nets"), [("Each built and run", *sizes)]
        )

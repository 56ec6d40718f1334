"""What every back end offers: it compiles a program, which is then bound to arrays and run."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from minidx.graph.program import Program
from minidx.shapes import Array

Run: TypeAlias = Callable[[int, int, int], object]
"""`run(start, stop, step)` works through positions `start` up to `stop`, a batch at a time.
There is at least one.

Position `p` reads row `order[p]` of the feeds, or row `p` without an order, and fills row `p` of
the results. The first batch uses row `step` of the per-step arenas, and each batch the next one.
"""


class Executable(Protocol):
    def bind(self, arrays: Mapping[str, Array], batch_size: int) -> Run:
        """Fix the arrays: the program's feeds, results and arenas by name, and optionally `ORDER`.

        All are contiguous, aligned and checked. Indices are int32, and the rest has the dtype that
        was compiled for. Arenas that hold arrays come from `aligned_zeros`. Several threads may run
        one executable at once, each with its own `Run`.
        """


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def compile(self, program: Program, dtype: np.dtype[Any]) -> Executable: ...

"""The back end interface: compile a program, bind it to arrays, and run it."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from minidx.compiler.graph.program import Program
from minidx.compiler.storage import aligned_zeros
from minidx.shapes import Array

BoundProgram: TypeAlias = Callable[[int, int, int], object]
"""`run(start, stop, step)` works through positions `start` up to `stop`, a batch at a time.
There is at least one.

Position `p` reads row `order[p]` of the feeds, or row `p` without an order, and fills row `p` of
the results. The first batch uses row `step` of the per-step arenas, and each batch the next one.
"""


class Executable(Protocol):
    def bind(self, arrays: Mapping[str, Array], batch_size: int) -> BoundProgram:
        """Fix the arrays: the program's feeds, results and arenas by name, and optionally `ORDER`.

        All are contiguous, aligned and checked. Indices are int32, and the rest has the dtype that
        was compiled for. Arenas that hold arrays come from `aligned_zeros`. A read-only feed keeps
        its values while it is bound. Several threads may run one executable at once, each with its
        own `BoundProgram`.
        """


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def compile(self, program: Program, dtype: np.dtype[Any]) -> Executable: ...

    def shuffle(self, order: Array, draws: Array, start: int) -> None:
        """Continue a Fisher-Yates shuffle of the int64 `order`, with one swap for each uint64 draw.

        Index `p`, from `start` on, swaps with index `draw * (p + 1) >> 64`.
        """


class StateBuffers:
    """Owns the `arrays` that training updates, and a backup to roll back to.

    This base class serves back ends that work in host memory, and so need no transfers.
    """

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = arrays
        self._backup = [(array, aligned_zeros(array.shape, array.dtype)) for array in arrays]

    def held(self) -> AbstractContextManager[None]:
        """Inside this block only compiled programs use the arrays, so host copies may be stale."""
        return nullcontext()

    def lent(self) -> AbstractContextManager[None]:
        """Inside this block, nested in `held`, Python may read and write the arrays again."""
        return nullcontext()

    def fetch(self) -> None:
        """Bring the host's values up to date, for reading."""

    def takes_whole(self, size: int, is_cheap_on_host: bool) -> bool:
        """Whether to bind a data set of `size` bytes at once, instead of in chunks."""
        return is_cheap_on_host

    def back_up(self) -> None:
        for live, copy in self._backup:
            copy[...] = live

    def restore(self) -> None:
        for live, copy in self._backup:
            live[...] = copy

    def non_finite(self, array: Array) -> Array:
        """An array that contains NaN, inf or -inf exactly if `array`, one of `arrays`, does."""
        return array


@runtime_checkable
class _HasOwnMemory(Protocol):
    def state_buffers(self, arrays: Sequence[Array]) -> StateBuffers: ...


def has_own_memory(backend: Backend) -> bool:
    return isinstance(backend, _HasOwnMemory)


def state_buffers_on(backend: Backend, arrays: Sequence[Array]) -> StateBuffers:
    """Call this before binding `arrays`, which must be contiguous and not empty."""
    if isinstance(backend, _HasOwnMemory):
        return backend.state_buffers(arrays)
    return StateBuffers(arrays)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

"""The back end interface: compile a program, bind it to arrays, and run it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from minidx.compiler.graph.program import Program
from minidx.compiler.precision import Precision, arithmetic
from minidx.compiler.storage import aligned_zeros
from minidx.shapes import Array

BoundProgram: TypeAlias = Callable[[int, int, int], object]
"""`run(start, stop, step)` works through positions `start` up to `stop`, a batch at a time.
There is at least one.

Position `p` reads row `order[p]` of the feeds, or row `p` without an order, and fills row `p` of
the results. The first batch uses row `step` of the per-step arenas, and each batch the next one.
"""


class Code(Protocol):
    def bind(self, arrays: Mapping[str, Array], batch_size: int) -> BoundProgram:
        """Fix the arrays: the program's feeds, results and arenas by name, and optionally `ORDER`.

        All are contiguous, aligned and checked. Indices are int32, and the rest has the dtype that
        was compiled for. Arenas that hold arrays come from `aligned_zeros`. A read-only feed keeps
        its values while it is bound. Several threads may run the code at once, each with its own
        `BoundProgram`.
        """


class Backup:
    """Copies of some contiguous `arrays`, with which a call that fails is undone."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._pairs = [(array, aligned_zeros(array.shape, array.dtype)) for array in arrays]

    def take(self) -> None:
        for live, copy in self._pairs:
            copy[...] = live

    def restore(self) -> None:
        for live, copy in self._pairs:
            live[...] = copy

    def is_finite(self) -> bool:
        """Whether the arrays themselves hold no NaN and no infinity."""
        return all(np.isfinite(live).all() for live, _ in self._pairs)


class Backend(ABC):
    """The defaults serve back ends that work in the host's memory, and so need no transfers."""

    name: str
    has_own_memory = False

    @abstractmethod
    def compile(self, program: Program, dtype: np.dtype[Any]) -> Code: ...

    @abstractmethod
    def shuffle(self, order: Array, draws: Array, start: int) -> None:
        """Continue a Fisher-Yates shuffle of the int64 `order`, with one swap for each uint64 draw.

        Index `p`, from `start` on, swaps with index `draw * (p + 1) >> 64`.
        """

    def backup(self, arrays: Sequence[Array]) -> Backup:
        """`arrays` are parts of arenas that start on a cache line, and are not empty."""
        return Backup(arrays)

    def held(self) -> AbstractContextManager[None]:
        """Inside this block only programs use the arenas, so the host's values may be stale."""
        return nullcontext()

    def lent(self) -> AbstractContextManager[None]:
        """Inside this block, nested in `held`, Python may read and write the arenas again."""
        return nullcontext()

    def fetch(self) -> None:  # noqa: B027
        """Bring the host's values up to date, for reading."""

    def takes_whole(self, size: int, is_cheap_on_host: bool) -> bool:
        """Whether to bind a data set of `size` bytes at once, instead of in chunks."""
        return is_cheap_on_host


@dataclass(frozen=True)
class Placement:
    """Where and in what precision programs run. `asked` is the back end's name as the user gave
    it, which may be "auto"."""

    precision: Precision
    asked: str
    threads: int | None
    backend: Backend

    @property
    def dtype(self) -> np.dtype[Any]:
        return arithmetic(self.precision)

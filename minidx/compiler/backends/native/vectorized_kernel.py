"""A kernel with all the decisions that its emitter needs."""

from dataclasses import dataclass

from minidx.compiler.backends.native.layout import Machine
from minidx.compiler.loops.ir import Access, Kernel
from minidx.shapes import Shape

TILE, ROW = 0, 1
"""Every vectorized kernel's first two axes: the tile, and the row within it."""

# The batch size is not known at compile time, so cost models assume this one.
TYPICAL_ROWS = 48


@dataclass(frozen=True)
class VectorizedKernel:
    """A kernel whose strides cover every axis: the tile, the row, its own, and the reduced ones.

    `free` and `reduced` give the loop order, outermost first. A vector is `width` elements of axis
    `lanes`, and a register block is `blocks[axis]` elements of each free axis. Each iteration of
    the reduction prefetches `load_prefetches`, and each store prefetches `store_prefetches`. A
    nonzero `sweep` is the number of rows in each call. If `split` is an axis, each thread takes a
    range of it, for all rows.
    """

    machine: Machine
    kernel: Kernel
    sizes: Shape
    free: tuple[int, ...]
    reduced: tuple[int, ...]
    lanes: int
    width: int
    blocks: Shape
    cycles_per_row: float
    fixed_cycles: float
    load_prefetches: tuple[Access, ...] = ()
    store_prefetches: tuple[Access, ...] = ()
    per_group: bool = False
    sweep: int = 0
    split: int | None = None

    @property
    def batched(self) -> bool:
        """Whether it runs for each group of rows."""
        return (self.kernel.batched or self.per_group) and self.split is None

    @property
    def reads(self) -> list[Access]:
        return self.kernel.reads

    @property
    def writes(self) -> list[Access]:
        return self.kernel.writes

    @property
    def typical_cycles(self) -> float:
        return self.fixed_cycles + TYPICAL_ROWS * self.cycles_per_row

"""A kernel with all the decisions that its emitter needs."""

from dataclasses import dataclass

from minidx.compiler.backends.native.layout import Machine
from minidx.compiler.loops.ir import Access, Kernel
from minidx.shapes import Shape

TILE, ROW = 0, 1
"""Every vectorized kernel's first two axes: the tile, and the row within it."""

# The number of rows is not known when code is generated. Choices are made for this many.
TYPICAL_ROWS = 48


@dataclass(frozen=True)
class VectorizedKernel:
    """A kernel whose strides all cover every axis: the tile, the row, its own, the reduced ones.

    `free` and `reduced` list the axes that are looped over, outermost first. `width` elements of
    axis `lanes` make a vector, and `blocks[axis]` elements of a free axis are computed together.
    Each step of the reduction prefetches the places `ahead`, and each store the places `later`.
    With a `sweep`, each call takes so many rows. With a `split`, each thread takes a range of that
    axis, for all rows.
    """

    machine: Machine
    kernel: Kernel
    sizes: Shape
    free: tuple[int, ...]
    reduced: tuple[int, ...]
    lanes: int
    width: int
    blocks: Shape
    cycles_a_row: float
    fixed_cycles: float
    ahead: tuple[Access, ...] = ()
    later: tuple[Access, ...] = ()
    is_for_a_group: bool = False
    sweep: int = 0
    split: int | None = None

    @property
    def batched(self) -> bool:
        """Whether it runs for each group of rows."""
        return (self.kernel.batched or self.is_for_a_group) and self.split is None

    @property
    def reads(self) -> list[Access]:
        return self.kernel.reads

    @property
    def writes(self) -> list[Access]:
        return self.kernel.writes

    @property
    def typical_cycles(self) -> float:
        return self.fixed_cycles + TYPICAL_ROWS * self.cycles_a_row

"""Summing over a large batch group by group, while each group's values are still in the cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from minidx.compiler.backends.native.layout import Layouts, Machine
from minidx.compiler.backends.native.vectorize import vectorize
from minidx.compiler.backends.native.vectorized_kernel import VectorizedKernel
from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import simplified
from minidx.compiler.loops.ir import Access, Buffer, Kernel, Nest, Reduced, Reduction, Store
from minidx.compiler.loops.partial_sums import split_epilogue
from minidx.compiler.storage import LINE, padded_pitch
from minidx.shapes.strides import dense_strides

# A group's sum is stored and read again, so it may be at most as large as this many input rows.
_MAX_ROWS = 32
_SWEEP_ROWS = 128

S = TypeVar("S")


def _place_for(kernel: Kernel, earlier: Sequence[Nest]) -> int | None:
    """The index of the last nest that a sum over the batch depends on, if it can run there."""
    inputs = {access.buffer for access in ir.loads(kernel.term)}
    if math.prod(kernel.shape) > _MAX_ROWS * sum(b.size for b in inputs if b.batched):
        return None
    writers = [k for k, nest in enumerate(earlier) if inputs & {a.buffer for a in nest.writes}]
    return writers[-1] if writers and earlier[writers[-1]].batched else None


@dataclass
class GroupSums:
    """`buffers` have one row for each group of the batch."""

    machine: Machine
    buffers: list[Buffer] = field(default_factory=list)

    def _split(
        self, kernel: Kernel, layouts: Layouts
    ) -> tuple[list[VectorizedKernel], list[VectorizedKernel]]:
        """The steps that sum one group, and those that add the groups and run the epilogue."""
        kernel = simplified(kernel)
        size = padded_pitch(math.prod(kernel.shape), LINE // self.machine.itemsize)
        sums = Access(Buffer("temporary", size, False), 0, dense_strides(kernel.shape))
        first = replace(kernel, body=(Reduced(),), stores=(Store(sums, 0),))
        rows = replace(sums, buffer=replace(sums.buffer, batched=True))
        by_row = Layouts(replace(self.machine, tile=1, tiles_per_block=1))
        by_row.copies[rows.buffer] = {True: sums.buffer}
        last = replace(kernel, reduction=Reduction("sum", (), True, (rows,)))
        early = vectorize(first, layouts, per_group=True)
        self.buffers += dict.fromkeys(access.buffer for step in early for access in step.writes)
        return [replace(step, per_group=True) for step in early], vectorize(last, by_row)

    def _swept(self, kernel: Kernel, layouts: Layouts) -> list[VectorizedKernel]:
        """A sum that is too large to store for each group accumulates over chunks of the batch."""
        first, epilogue = split_epilogue(simplified(kernel), accumulates=True)
        return [
            *vectorize(ir.fill(first.writes[0].buffer, 0.0), layouts),
            *(replace(step, sweep=_SWEEP_ROWS) for step in vectorize(first, layouts)),
            *vectorize(epilogue, layouts),
        ]

    def steps(
        self, nests: Sequence[Nest], layouts: Layouts, usual: Callable[[Nest], Sequence[S]]
    ) -> list[S | VectorizedKernel]:
        found: list[list[S | VectorizedKernel]] = []
        for number, nest in enumerate(nests):
            if not (isinstance(nest, Kernel) and nest.reduction and nest.reduction.over_rows):
                found.append([*usual(nest)])
            elif (place := _place_for(nest, nests[:number])) is None:
                found.append([*self._swept(nest, layouts)])
            else:
                early, late = self._split(nest, layouts)
                found[place] += early
                found.append([*late])
        return [step for steps in found for step in steps]

"""Overlapping accumulating stores, as in a convolution's input gradient, without atomics.

Each point first stores its value in its own element of a temporary. A second kernel then sums the
values that belong to each element of the target.
"""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from minidx.compiler.backends.cuda.axes import Axes
from minidx.compiler.backends.cuda.writer import KernelWriter, Launch
from minidx.compiler.loops.ir import Access, Buffer, Kernel, Store
from minidx.shapes import Shape
from minidx.shapes.strides import dense_strides


@dataclass(frozen=True)
class Fold:
    """Sums `values` into `target`, both indexed over `shape`. For each element of the target, the
    kernel loops over the axes `searched`, and finds the counters of `solved`, in order, by
    division."""

    shape: Shape
    values: Access
    target: Access
    searched: tuple[int, ...]
    solved: tuple[int, ...]


def _is_injective(axes: Iterable[int], shape: Shape, strides: Shape) -> bool:
    """Whether each axis's stride exceeds the span of the finer ones, so addresses are unique."""
    reach = 0
    for axis in sorted(axes, key=strides.__getitem__):
        if strides[axis] <= reach:
            return False
        reach += strides[axis] * (shape[axis] - 1)
    return True


def _fold(kernel: Kernel, target: Access) -> Fold:
    shape, solved = kernel.shape, list[int]()
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        if _is_injective([*solved, axis], shape, target.strides):
            solved.append(axis)
    solved.sort(key=lambda axis: -target.strides[axis])
    searched = [axis for axis in range(len(shape)) if axis not in solved]
    order = searched + solved
    strides = dict(zip(order, dense_strides(tuple(shape[axis] for axis in order)), strict=True))
    buffer = Buffer("temporary", math.prod(shape), kernel.batched)
    values = Access(buffer, 0, tuple(strides[axis] for axis in range(len(shape))))
    return Fold(shape, values, target, tuple(searched), tuple(solved))


def separated(kernel: Kernel) -> tuple[Kernel, list[Fold]]:
    """`kernel` without accumulating stores, and the folds that must follow it."""
    folds = {store: _fold(kernel, store.target) for store in kernel.stores if store.accumulates}
    stores = (Store(folds[s].values, s.value) if s in folds else s for s in kernel.stores)
    return replace(kernel, stores=tuple(stores)), list(folds.values())


def emit_fold(w: KernelWriter, fold: Fold) -> Launch:
    """Writes every element of the target's buffer, which therefore needs no zero fill."""
    target, shape, place = fold.target, fold.shape, f"i{len(fold.shape)}"
    grid = w.each_point(Axes.of((target.buffer.size,), target.buffer.batched, len(shape)))
    w.line("real total = 0;")
    with ExitStack() as loops:
        w.line(f"const int place = {place} - {target.offset};")
        for axis in fold.searched:
            loops.enter_context(
                w.block(f"for (int i{axis} = 0; i{axis} < {shape[axis]}; i{axis}++)")
            )
        known = "".join(f" - i{axis} * {target.strides[axis]}" for axis in fold.searched)
        w.line(f"int rest = place{known};", "if (rest < 0) continue;")
        for axis in fold.solved:
            w.line(f"const int i{axis} = rest / {target.strides[axis]};")
            w.line(f"rest %= {target.strides[axis]};")
        inside = "".join(f" && i{axis} < {shape[axis]}" for axis in fold.solved)
        w.line(f"if (rest == 0{inside}) total += {w.element(fold.values)};")
    w.line(f"{w.pointer(target.buffer, writes=True)}[point] = total;")
    return w.launch(grid)

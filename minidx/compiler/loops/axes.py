"""Loop interchange and collapsing. Neither changes a kernel's results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from minidx.compiler.loops.ir import Access, Code, Counter, Kernel
from minidx.shapes import Shape


def strided(code: Code) -> list[Access | Counter]:
    return [step for step in code if isinstance(step, Access | Counter)]


def moved(code: Code, change: Callable[[Access | Counter], Access | Counter]) -> Code:
    return tuple(change(step) if isinstance(step, Access | Counter) else step for step in code)


def rewritten(kernel: Kernel, change: Callable[[Access | Counter], Any]) -> Kernel:
    """`kernel` with `change` applied to each access and counter. It must preserve their classes."""
    reduction = kernel.reduction and replace(kernel.reduction, term=moved(kernel.term, change))
    stores = tuple(replace(store, target=change(store.target)) for store in kernel.stores)
    return replace(kernel, reduction=reduction, body=moved(kernel.body, change), stores=stores)


def _merge(axes: Sequence[int], sizes: Shape, all_strides: list[Shape]) -> dict[int, int]:
    """Collapse adjacent axes that every access walks contiguously. Returns the remaining sizes."""
    merged: dict[int, int] = {}
    for axis in axes:
        merged[axis] = sizes[axis]
        outer = list(merged)[-2] if len(merged) > 1 else None
        if outer is not None and all(s[outer] == s[axis] * sizes[axis] for s in all_strides):
            merged[axis] *= merged.pop(outer)
    return merged


def simplified(kernel: Kernel) -> Kernel:
    """Order the axes as the first store's memory is ordered, and collapse them where possible."""
    rank, reduction = len(kernel.shape), kernel.reduction
    sizes = kernel.shape + (reduction.shape if reduction else ())
    inner = [step.strides for step in strided(kernel.term)]
    outer = [step.strides for step in (*strided(kernel.body), *kernel.writes)]
    order = sorted(range(rank), key=lambda axis: -abs(kernel.writes[0].strides[axis]))
    free = _merge(order, sizes, inner + outer)
    reduced = _merge(range(rank, len(sizes)), sizes, inner)

    def on_kept_axes(step: Access | Counter) -> Access | Counter:
        kept = (axis for axis in (*free, *reduced) if axis < len(step.strides))
        return replace(step, strides=tuple(step.strides[axis] for axis in kept))

    reduction = reduction and replace(reduction, shape=tuple(reduced.values()))
    return rewritten(replace(kernel, shape=tuple(free.values()), reduction=reduction), on_kept_axes)

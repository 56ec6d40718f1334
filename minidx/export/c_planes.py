"""Padded windows, one channel at a time: a copy of that channel saves a test at every term."""

import math
from dataclasses import replace
from typing import NamedTuple

from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import simplified
from minidx.compiler.loops.ir import Access, Buffer, Counter, Kernel, Store
from minidx.shapes.strides import dense_strides


class Planes(NamedTuple):
    """`plane` starts as `fill`. `copy` into it, and then `kernel`, run in the loops of their first
    `shared` axes."""

    plane: Buffer
    fill: float
    copy: Kernel
    kernel: Kernel
    shared: int


def guards_in(code: ir.Code) -> list[ir.Apply]:
    return [step for step in code if isinstance(step, ir.Apply) and step.function == "guard"]


def as_planes(kernel: Kernel) -> Planes | None:
    kernel = simplified(kernel)
    term, guards = kernel.term, guards_in(kernel.term)
    if len(guards) != 1 or not kernel.reduction:
        return None
    load, fill, *limits = (term[k] for k in guards[0].operands)
    counters = [step for step in limits if isinstance(step, Counter)]
    limited = [int(step.constant.value) for step in limits if isinstance(step, ir.Number)]
    sizes = kernel.shape + kernel.reduction.shape
    is_inner = [any(counter.strides[axis] for counter in counters) for axis in range(len(sizes))]
    shared = is_inner.count(False)
    if not (isinstance(load, Access) and isinstance(fill, ir.Number)) or shared > len(kernel.shape):
        return None
    if any(is_inner[:shared]) or any(min(c.strides) < 0 or not any(c.strides) for c in counters):
        return None
    spans = [
        1 + sum((n - 1) * step for n, step in zip(sizes, c.strides, strict=True)) for c in counters
    ]
    plane = Buffer("temporary", math.prod(spans), True, load.buffer.dtype)
    pitches = dense_strides(tuple(spans))
    source, target, inside, steps = load.offset, 0, [], []
    for counter, size, span, pitch in zip(counters, limited, spans, pitches, strict=True):
        axis = next(axis for axis, step in enumerate(counter.strides) if step)
        steps.append(load.strides[axis] // counter.strides[axis])
        skipped = max(-counter.offset, 0)
        source, target = source + skipped * steps[-1], target + skipped * pitch
        inside.append(min(span, size - counter.offset) - skipped)
    read = Access(load.buffer, source, (*load.strides[:shared], *steps))
    store = Store(Access(plane, target, (*[0] * shared, *pitches)), 0)
    copy = Kernel((*sizes[:shared], *inside), True, None, (read,), (store,))
    strides = (
        sum(c.strides[a] * p for c, p in zip(counters, pitches, strict=True))
        for a in range(len(sizes))
    )
    padded = Access(plane, 0, tuple(strides))
    new = tuple(padded if step is guards[0] else step for step in term)
    kernel = replace(kernel, reduction=replace(kernel.reduction, term=new))
    return Planes(plane, fill.constant.value, copy, kernel, shared)

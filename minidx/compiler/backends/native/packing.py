"""Choosing the operands to repack channels-last, so that the channels can be the SIMD axis.

A row of an image often leaves lanes empty, and its windows straddle cache lines.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from minidx.compiler.backends.native.layout import Layouts, Machine
from minidx.compiler.backends.native.vectorize import vectorize
from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import simplified
from minidx.compiler.loops.ir import Access, Buffer, Kernel, Nest, Store
from minidx.shapes import Shape
from minidx.shapes.strides import dense_strides

_MIN_GAIN = 1.05


def copied(source: Access, sizes: Shape, order: Sequence[int]) -> tuple[Kernel, Access]:
    """A compact copy of what `source` reads, with its axes in `order`, and the access to it."""
    axes = [axis for axis in order if source.strides[axis]]
    shape = tuple(sizes[axis] for axis in axes)
    buffer = Buffer("temporary", math.prod(shape), source.buffer.batched)
    read = replace(source, strides=tuple(source.strides[axis] for axis in axes))
    store = Store(Access(buffer, 0, dense_strides(shape)), 0)
    along = dict(zip(axes, store.target.strides, strict=True))
    access = Access(buffer, 0, tuple(along.get(axis, 0) for axis in range(len(sizes))))
    return Kernel(shape, buffer.batched, None, (read,), (store,)), access


def _packed(kernel: Kernel, source: Access, last: int) -> tuple[Kernel, Kernel]:
    """A copy of an operand, contiguous along axis `last`, and the kernel that reads that copy."""
    assert kernel.reduction
    sizes = kernel.shape + kernel.reduction.shape
    copy, packed = copied(source, sizes, sorted(range(len(sizes)), key=lambda axis: axis == last))
    term = tuple(packed if step == source else step for step in kernel.term)
    return copy, replace(kernel, reduction=replace(kernel.reduction, term=term))


def _options(kernel: Kernel, machine: Machine) -> Iterator[tuple[Kernel, Kernel]]:
    """Each way to repack one operand: a weight or, in training, an image.

    A channel axis is one that only that operand varies along. A reduction over a single axis is
    skipped, because its layout decides its chunks, and so its last bits.
    """
    loads = ir.loads(kernel.term)
    for axis, size in enumerate(kernel.shape):
        match [access for access in loads if access.strides[axis]]:
            case [access] if size >= machine.width and access.strides[axis] > 1:
                buffer = access.buffer
                if buffer.kind == "stored" or (buffer.batched and not machine.keeps_order):
                    copy, rest = _packed(kernel, access, axis)
                    summed = simplified(rest).reduction
                    if summed and len(summed.shape) > 1 and math.prod(copy.shape) <= buffer.size:
                        yield copy, rest


def with_packing(nests: Sequence[Nest], machine: Machine) -> list[Nest]:
    """Copies of weights come first, so that they split no phase."""

    def cycles(kernels: Sequence[Kernel]) -> float:
        return sum(step.typical_cycles for k in kernels for step in vectorize(k, Layouts(machine)))

    first, rest = list[Nest](), list[Nest]()
    for nest in nests:
        kernel = simplified(nest) if isinstance(nest, Kernel) and nest.batched else None
        if kernel and len(kernel.shape) > 1 and len(ir.loads(kernel.term)) > 1:
            best = min(_options(kernel, machine), key=cycles, default=None)
            if best and _MIN_GAIN * cycles(best) < cycles([kernel]):
                copy, nest = best
                (rest if copy.batched else first).append(copy)
        rest.append(nest)
    return first + rest

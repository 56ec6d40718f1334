"""Splitting long reductions, so that each part's inputs stay in the cache."""

import math
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import Program
from minidx.compiler.graph.tensor import Tensor, sum_axes
from minidx.compiler.graph.traversal import sums_rows, terms
from minidx.compiler.loops.axes import moved
from minidx.compiler.loops.ir import (
    Access,
    Apply,
    Buffer,
    Counter,
    Kernel,
    Listing,
    Reduced,
    Store,
    fill,
)
from minidx.shapes.strides import dense_strides

_MIN_TERMS = 16


def _stored_size(node: Tensor) -> int:
    return (
        _stored_size(node.inputs[0]) if isinstance(node.op, opset.View) else math.prod(node.shape)
    )


def sum_rows_last(program: Program) -> Program:
    """Split a sum over the batch into a sum within each row and a sum of those.

    A convolution's weight gradient then reads each row's images while they are in the cache. The
    partial sums are kept for the whole batch, so this is done only if they are not much larger.
    """

    def split(_: Tensor, node: Tensor) -> Tensor:
        if not sums_rows(node) or terms(node) < _MIN_TERMS:
            return node
        has_windows = any(math.prod(x.shape) > _stored_size(x) for x in node.inputs)
        if isinstance(node.op, opset.Contract) and not has_windows:
            return node
        if math.prod(node.shape) > 2 * sum(map(_stored_size, node.inputs)):
            return node
        return sum_axes(replace(node, batched=True), (), over_batch=True)

    return program.rewritten(split)


def split_epilogue(kernel: Kernel, *, accumulates: bool = False) -> tuple[Kernel, Kernel]:
    """A kernel that stores the reduction in a temporary, and one that runs the body on that."""
    buffer = Buffer("temporary", math.prod(kernel.shape), kernel.batched)
    sums = Access(buffer, 0, dense_strides(kernel.shape))
    body = tuple(sums if step == Reduced() else step for step in kernel.body)
    first = replace(kernel, body=(Reduced(),), stores=(Store(sums, 0, accumulates),))
    return first, replace(kernel, reduction=None, body=body)


def in_chunks(kernel: Kernel, chunk: int) -> list[Kernel]:
    """Split a reduction along its first axis into three kernels: one zeroes a temporary, one
    accumulates all chunks but the last into it, and one adds the last chunk and runs the body."""
    assert kernel.reduction is not None
    (length, *inner), rank = kernel.reduction.shape, len(kernel.shape)
    count = (length - 1) // chunk
    partial = Buffer("temporary", math.prod(kernel.shape), kernel.batched)
    total = Access(partial, 0, dense_strides(kernel.shape))

    def on_new_axis(step: Access | Counter) -> Access | Counter:
        return replace(step, strides=(step.strides[rank] * chunk, *step.strides))

    def skipped(step: Access | Counter) -> Access | Counter:
        return replace(step, offset=step.offset + step.strides[rank] * chunk * count)

    store = Store(replace(total, strides=(0, *total.strides)), 0, accumulates=True)
    early = replace(kernel.reduction, shape=(chunk, *inner), term=moved(kernel.term, on_new_axis))
    first = Kernel((count, *kernel.shape), kernel.batched, early, (Reduced(),), (store,))
    listing = Listing()
    whole = listing.add(Apply("add", (listing.add(Reduced()), listing.add(total))))
    places = listing.extend(kernel.body, lambda step: whole if step == Reduced() else None)
    stores = tuple(replace(store, value=places[store.value]) for store in kernel.stores)
    late = replace(
        kernel.reduction, shape=(length - count * chunk, *inner), term=moved(kernel.term, skipped)
    )
    return [
        fill(partial, 0.0),
        first,
        replace(kernel, reduction=late, body=listing.code, stores=stores),
    ]

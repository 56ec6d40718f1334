"""Recognising what a piece of a frozen graph computes, whichever layer wrote it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import feed
from minidx.compiler.graph.simplify import Simplifier
from minidx.compiler.graph.tensor import Tensor, padding_of
from minidx.compiler.graph.traversal import rewritten
from minidx.ops.windows import Window, conv_terms
from minidx.shapes import Shape


def _same(wanted: opset.Op, found: opset.Op) -> bool:
    """Freezing has rounded the constants."""
    if isinstance(wanted, opset.Constant) and isinstance(found, opset.Constant):
        return math.isclose(wanted.value, found.value, rel_tol=1e-7)
    return wanted == found


def match(formula: Callable[..., Tensor], node: Tensor, fixed: int = 0) -> list[Tensor] | None:
    """The arguments for which `formula(x, *fixed)` is the graph that ends in `node`, if any.
    `x` has the node's shape, and the others are constants of any shape."""
    x = feed("x", node.shape)
    holes = [x, *(Tensor(opset.Feed(str(k)), (), (), False) for k in range(fixed))]
    bound: dict[Tensor, Tensor] = {}

    def unify(wanted: Tensor, found: Tensor) -> bool:
        if wanted in bound:
            return bound[wanted] is found or (not wanted.batched and bound[wanted].op == found.op)
        bound[wanted] = found
        if wanted.batched != found.batched or (wanted.batched and wanted.shape != found.shape):
            return False
        if isinstance(wanted.op, opset.Feed):  # a hole
            return True
        return _same(wanted.op, found.op) and all(map(unify, wanted.inputs, found.inputs))

    whole = formula(*holes)
    if whole.op != node.op or not unify(rewritten([whole], Simplifier(holes))[whole], node):
        return None
    return [bound[hole] for hole in holes]


def function_of(node: Tensor) -> opset.FunctionName | None:
    return node.op.function if isinstance(node.op, opset.Elementwise) else None


class Windows(NamedTuple):
    """All the windows of a convolution or a pool over `source`, which is `(*channels, *space)`."""

    source: Tensor
    window: Window


def _window(mapping: opset.IndexMap, shape: Shape, leading: int) -> Window | None:
    """The window whose view has this mapping and shape, if there is one."""
    rank, steps = len(mapping.starts) - leading, tuple(step for _, step in mapping.steps)
    if rank < 1 or len(shape) != leading + 2 * rank or min(steps) < 1:
        return None
    window = Window.of(rank, shape[-rank:], steps[leading:-rank], 0, steps[-rank:])
    return window if window.mapping(leading) == mapping else None


def as_windows(node: Tensor, fill: float, leading: int = 1) -> Windows | None:
    """Padding with anything but `fill` stays part of the source."""
    window = isinstance(node.op, opset.View) and _window(node.op.mapping, node.shape, leading)
    if not window:
        return None
    (source,), rank = node.inputs, len(window.kernel)
    if node.shape[:-rank] != source.shape[:leading] + window.counts(source.shape[leading - 1 :]):
        return None
    if isinstance(pad := source.op, opset.Pad) and pad.fill == fill:
        before, after = padding_of(source)
        if not any(before[:leading] + after[:leading]):
            padded = window._replace(before=before[leading:], after=after[leading:])
            return Windows(source.inputs[0], padded)
    return Windows(source, window)


def _has_terms(op: opset.Op, terms: Sequence[str]) -> bool:
    return isinstance(op, opset.Contract) and [op.left, op.right, op.result] == [*terms]


class Convolution(NamedTuple):
    """`source` and the fixed `filters` have a first axis for the groups, if there are several.

    A transposed one adds its windows up, and their padding is then what it crops.
    """

    source: Tensor
    window: Window
    filters: Tensor
    groups: int
    extra: Shape | None = None


def as_convolution(node: Tensor) -> Convolution | None:
    if not isinstance(node.op, opset.Contract) or node.inputs[1].batched:
        return None
    patches, filters = node.inputs
    groups = node.shape[0] if node.op.result[:1] == "J" and node.shape else 1
    found = as_windows(patches, 0.0, 1 + (groups > 1))
    if not found or not _has_terms(node.op, conv_terms(len(found.window.kernel), groups)):
        return None
    return Convolution(*found, filters, groups)


def as_transposed_convolution(node: Tensor) -> Convolution | None:
    """`extra` is the output padding."""
    whole = node.inputs[0] if isinstance(node.op, opset.View) else node
    if not isinstance(whole.op, opset.Fold):
        return None
    (patches,), rank = whole.inputs, len(whole.shape) - 1
    product = patches.inputs[0] if patches.op == opset.Reshape() else patches
    groups = product.shape[0] if product is not patches and product.shape else 1
    window = _window(whole.op.mapping, patches.shape, 1)
    if not window or not _has_terms(product.op, conv_terms(rank, groups, is_transposed=True)):
        return None
    before = (0,) * len(whole.shape)
    if isinstance(node.op, opset.View):
        is_crop = node.op.mapping.steps == tuple((axis, 1) for axis in range(len(whole.shape)))
        if not is_crop or node.shape[0] != whole.shape[0]:
            return None
        before = node.op.mapping.starts
    after = tuple(
        n - at - kept for n, at, kept in zip(whole.shape, before, node.shape, strict=True)
    )
    axes = zip(whole.shape[1:], patches.shape[1:], window.stride, window.reach, strict=False)
    extra = tuple(size - (count - 1) * stride - reach for size, count, stride, reach in axes)
    source, filters = product.inputs
    if filters.batched or any(map(int.__ge__, extra, window.stride)):
        return None
    cropped = window._replace(before=before[1:], after=after[1:])
    return Convolution(source, cropped, filters, groups, extra)


@dataclass(frozen=True)
class MatrixProduct:
    """The last axis of `x` times a fixed matrix, `(in, out)` or, if `transposed`, `(out, in)`."""

    x: Tensor
    matrix: Tensor
    transposed: bool


def as_matrix_product(node: Tensor) -> MatrixProduct | None:
    if not isinstance(op := node.op, opset.Contract):
        return None
    sides: Sequence[tuple[Tensor, str]] = list(zip(node.inputs, (op.left, op.right), strict=True))
    (matrix, fixed), (x, varying) = sorted(sides, key=lambda side: side[0].batched)
    if matrix.batched or not varying or not op.result or varying[:-1] != op.result[:-1]:
        return None
    in_out = varying[-1] + op.result[-1]
    if fixed not in (in_out, in_out[::-1]):
        return None
    return MatrixProduct(x, matrix, fixed != in_out)

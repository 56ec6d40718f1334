"""Recognising what a piece of a frozen graph computes, whichever layer wrote it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from minidx.graph import opset
from minidx.graph.program import feed
from minidx.graph.tensor import Tensor
from minidx.shapes import Shape, window_count


def match(formula: Callable[..., Tensor], node: Tensor, scalars: int = 0) -> list[Tensor] | None:
    """The arguments for which `formula(x, *scalars)` is the graph that ends in `node`, if any.
    `x` has the node's shape, and each scalar is a `Constant`."""
    x = feed("x", node.shape)
    holes = [x, *(Tensor(opset.Feed("scalar"), (), (), False) for _ in range(scalars))]
    bound: dict[Tensor, Tensor] = {}

    def unify(wanted: Tensor, found: Tensor) -> bool:
        if (wanted.shape, wanted.batched) != (found.shape, found.batched):
            return False
        if isinstance(wanted.op, opset.Feed):
            first = bound.setdefault(wanted, found)
            return first is found if wanted is x else first.op == found.op
        return wanted.op == found.op and all(map(unify, wanted.inputs, found.inputs))

    return [bound[hole] for hole in holes] if unify(formula(*holes), node) else None


def function_of(node: Tensor) -> opset.Function | None:
    return node.op.function if isinstance(node.op, opset.Elementwise) else None


@dataclass(frozen=True)
class Windows:
    """All the windows of a convolution or a pool over `source`, which is `(channels, *space)`."""

    source: Tensor
    kernel: Shape
    stride: Shape
    padding: Shape


def as_windows(node: Tensor, fill: float) -> Windows | None:
    """Padding with anything but `fill` stays part of the source."""
    if not isinstance(node.op, opset.View):
        return None
    (source,), mapping = node.inputs, node.op.mapping
    rank = len(source.shape) - 1
    if rank < 1 or len(node.shape) != 2 * rank + 1 or any(mapping.starts):
        return None
    stride, kernel = tuple(step for _, step in mapping.steps[1 : rank + 1]), node.shape[-rank:]
    padding = (0,) * rank
    if mapping.steps != ((0, 1), *enumerate(stride, 1), *enumerate((1,) * rank, 1)):
        return None
    counts = map(window_count, source.shape[1:], kernel, stride, padding)
    if node.shape[:-rank] != (source.shape[0], *counts):
        return None
    if isinstance(pad := source.op, opset.Pad) and pad.fill == fill and not pad.widths[0]:
        source, padding = source.inputs[0], pad.widths[1:]
    return Windows(source, kernel, stride, padding)


def as_convolution(node: Tensor) -> Windows | None:
    """The windows, if `node` is their product with fixed filters, its second operand."""
    if not isinstance(op := node.op, opset.Contract) or node.inputs[1].batched:
        return None
    if (windows := as_windows(node.inputs[0], 0.0)) is None:
        return None
    rank, channel = len(windows.kernel), op.result[:1]
    filters, result = channel + op.left[0] + op.left[-rank:], channel + op.left[1:-rank]
    return windows if (op.right, op.result) == (filters, result) else None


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

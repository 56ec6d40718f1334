"""Choosing which axis of an array is contiguous, so that loops over it fill their vectors."""

from collections.abc import Sequence

from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor, transposition
from minidx.compiler.graph.traversal import topological
from minidx.compiler.loops import ir
from minidx.compiler.loops.inlining import regroups
from minidx.shapes import Shape

_LEAST_CHANNELS = 8


def contiguous_axes(nodes: Sequence[Tensor]) -> dict[str, int]:
    """By name: the axis along which a table is read, or a convolution's output channels."""
    axes: dict[str, int] = {}
    for node in nodes:
        if isinstance(node.op, opset.Gather) and not node.inputs[0].batched:
            places = (x for x in topological([node.inputs[0]]) if len(x.shape) == 2)
            axis = int(transposition(node.inputs[0]) is not None)
            axes |= {x.op.name: axis for x in places if isinstance(x.op, opset.Stored)}
        elif isinstance(op := node.op, opset.Contract) and node.batched:
            for x, letters in zip(node.inputs, (op.left, op.right), strict=True):
                axes = _of_filters(x, [letter in op.result for letter in letters]) | axes
    return axes


def _of_filters(x: Tensor, is_kept: Sequence[bool]) -> dict[str, int]:
    kept = [flag for flag, size in zip(is_kept, x.shape, strict=True) if size > 1]
    while isinstance(x.op, opset.Reshape) and not regroups(x):
        (x,) = x.inputs
    if not isinstance(x.op, opset.Stored) or len(x.shape) < 3 or True not in kept:
        return {}
    axis = [axis for axis, size in enumerate(x.shape) if size > 1][kept.index(True)]
    return {x.op.name: axis} if x.shape[axis] >= _LEAST_CHANNELS else {}


def channel_axis(code: ir.Code, shape: Shape, *, is_product: bool) -> int | None:
    """The axis of `shape` to store innermost, given the `code` that computes an element.

    A product follows its weights, and all else follows its input, so that one layout runs through
    a whole net.
    """
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for access in sorted(ir.loads(code), key=lambda a: a.buffer.batched == is_product):
        varying = [(abs(s), axis) for s, axis in zip(access.strides, axes, strict=False) if s]
        if varying and (min(varying)[0] == 1 if access.buffer.batched else is_product):
            _, axis = min(varying)
            return axis if shape[axis] >= _LEAST_CHANNELS and axis != axes[-1] else None
    return None

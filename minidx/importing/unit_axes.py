"""ONNX's batch axis has size 1 here. These take it off for an op, and put it back."""

from collections.abc import Callable

from minidx import ops
from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor
from minidx.shapes import Shape


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """Undoes an earlier reshape, so that a batch axis of 1 leaves no trace between operators."""
    return ops.reshape(x.inputs[0] if x.op == opset.Reshape() else x, shape)


def without_ones(x: Tensor, least: int = 0) -> Tensor:
    """Drops leading axes of size 1, down to the rank `least`."""
    shape = x.shape
    while len(shape) > least and shape[0] == 1:
        shape = shape[1:]
    return reshaped(x, shape)


def with_rank(x: Tensor, rank: int) -> Tensor:
    return reshaped(x, (1,) * (rank - len(x.shape)) + x.shape)


def for_each_sample(f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`f` at each place on ONNX's batch axis."""
    if x.shape[0] > 1:
        return ops.vmap(f)(x)
    y = f(reshaped(x, x.shape[1:]))
    return with_rank(y, len(y.shape) + 1)

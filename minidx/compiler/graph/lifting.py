"""Vectorizing a node over a new leading axis, like `vmap`."""

from collections.abc import Sequence
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.lookups import is_lookup, lifted
from minidx.compiler.graph.tensor import (
    Tensor,
    broadcast,
    concat,
    letters,
    reshape,
)
from minidx.errors import ConfigError


def repeated(x: Tensor, count: int) -> Tensor:
    return broadcast(x, (count, *x.shape), x.batched)


def lift(node: Tensor, operands: Sequence[Tensor], count: int) -> Tensor:
    """`node` with a new first axis of size `count`. Any of `operands` may have that axis."""
    has_axis = [len(x.shape) > len(old.shape) for x, old in zip(operands, node.inputs, strict=True)]
    pairs, op = list(zip(operands, has_axis, strict=True)), node.op
    match op:
        case opset.Elementwise():
            rank = len(node.shape) + 1
            operands = [
                reshape(x, (count, *[1] * (rank - len(x.shape)), *x.shape[1:])) if has else x
                for x, has in pairs
            ]
        case opset.Reduce(axes=axes):
            op = replace(op, axes=tuple(axis + 1 for axis in axes))
        case opset.Contract(left, right, result):
            new = next(letter for letter in letters(52) if letter not in left + right)
            left, right = new * has_axis[0] + left, new * has_axis[1] + right
            op = replace(op, left=left, right=right, result=new + result)
        case opset.View() if not any(has_axis):
            return repeated(replace(node, inputs=tuple(operands)), count)
        case opset.View(mapping) | opset.Fold(mapping):
            steps = ((0, 1), *((axis + 1, step) for axis, step in mapping.steps))
            op = type(op)(opset.IndexMap((0, *mapping.starts), steps))
        case opset.Pad(starts, fill):
            op = opset.Pad((0, *starts), fill)
        case opset.Concat(axis):
            return concat([x if has else repeated(x, count) for x, has in pairs], axis + 1)
        case _ if is_lookup(node) and (has_axis[0] or isinstance(op, opset.Scatter)):
            return lifted(node, operands, count)
        case _ if not isinstance(op, opset.Reshape | opset.Indices | opset.Gather):
            raise ConfigError(f"{op} can't be vectorized over a new axis")
    return replace(node, op=op, inputs=tuple(operands), shape=(count, *node.shape))

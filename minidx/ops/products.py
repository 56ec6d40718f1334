"""Products of matrices, and of halves of a vector."""

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.tensor import Operand, Tensor, as_tensor
from minidx.errors import ShapeError
from minidx.shapes import PartialShape, ShapeRuleError


def pairwise_mul_shape(shape: PartialShape) -> PartialShape:
    if not shape or (shape[-1] or 0) % 2:
        raise ShapeRuleError("pairwise_mul", shape, "needs an even last axis")
    return (*shape[:-1], shape[-1] and shape[-1] // 2)


def pairwise_mul(x: Operand) -> Tensor:
    """The first half of the last axis times the second half. The axis must have an even size."""
    x = as_tensor(x)
    half = pairwise_mul_shape(x.shape)[-1]
    return x[..., :half] * x[..., half:]


def linear(x: Operand, weight: Operand) -> Tensor:
    """`weight @ x` on the last axis, from shapes `(..., i)` and `(o, i)` to `(..., o)`."""
    x, weight = as_tensor(x), as_tensor(weight)
    if not x.shape or len(weight.shape) != 2:
        raise ShapeError(f"linear needs shapes (..., i) and (o, i), not {x.shape}, {weight.shape}")
    return linear_along(x, weight, -1)


def linear_along(x: Tensor, weight: Tensor, axis: int) -> Tensor:
    others, axis = graph.letters(len(x.shape) - 1), axis % len(x.shape)
    given, result = (others[:axis] + letter + others[axis:] for letter in "IO")
    return graph.contract(x, weight, given, "OI", result)

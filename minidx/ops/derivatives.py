"""Derivatives as ordinary tensors. They are computed per row, and can be nested to any order."""

import math
from collections.abc import Callable, Sequence

from minidx.compiler.graph import opset, tensor as graph
from minidx.compiler.graph.derivatives import backward, forward
from minidx.compiler.graph.lifting import lifted
from minidx.compiler.graph.tensor import Tensor
from minidx.errors import ConfigError, ShapeError
from minidx.ops.elementwise import equal
from minidx.ops.shaping import broadcast_to
from minidx.shapes import Shape

# Up to this many directions are unrolled into separate graphs, so unused ones cost nothing.
_MOST_UNROLLED = 4


def _check(name: str, y: object, x: object) -> None:
    if not isinstance(y, Tensor) or not isinstance(x, Tensor):
        found = " and ".join(type(value).__name__ for value in (y, x))
        raise ConfigError(f"ops.{name} takes two tensors, not {found}; pass one member of a tuple")
    if x.dtype == "int32":
        raise ConfigError(f"ops.{name}: x holds indices, which have no derivative")
    if isinstance(x.op, opset.View | opset.Reshape):
        nodes = set(graph.topological([y]))
        if x not in nodes and x.inputs[0] in nodes:
            raise ConfigError(
                f"ops.{name}: y was not computed from this x, but from the tensor that x is a view "
                f"of; write ops.{name}(y, p)[0] in place of ops.{name}(y, p[0])"
            )


def _for_each_element(
    shape: Shape, linear: Callable[[Tensor], Sequence[Tensor]], *, last: bool
) -> list[Tensor]:
    """`linear` of each one-hot array of `shape`, stacked on new first (or `last`) axes."""
    count, places = math.prod(shape), graph.position(shape)
    if count > _MOST_UNROLLED:
        unit = Tensor(opset.Argument(-1), (), shape, False)
        units = equal(graph.reshape(graph.position((count,)), (count, *[1] * len(shape))), places)
        results = lifted(linear(unit), {unit: units}, count)
        if last:
            results = [graph.transpose(x, [*range(1, len(x.shape)), 0]) for x in results]
        return [
            graph.reshape(x, (*x.shape[:-1], *shape) if last else (*shape, *x.shape[1:]))
            for x in results
        ]

    def stacked(parts: Sequence[Tensor]) -> Tensor:
        axis = len(parts[0].shape) * last
        for size in reversed(shape):
            parts = [graph.stack(parts[k : k + size], axis) for k in range(0, len(parts), size)]
        return parts[0]

    columns = [linear(equal(places, k)) for k in range(count)]
    return [stacked(parts) for parts in zip(*columns, strict=True)]


def _like(y: Tensor, derivative: Tensor) -> Tensor:
    return graph.broadcast(derivative, derivative.shape, y.batched or derivative.batched)


def jacobians(y: Tensor, sources: Sequence[Tensor]) -> list[Tensor]:
    """The Jacobian of `y` with respect to each of `sources`, all in reverse mode."""

    def pulled_back(seed: Tensor) -> list[Tensor]:
        found = backward([(y, seed)], sources, per_row=True)
        return [found.get(x, graph.zeros(x.shape)) for x in sources]

    return [_like(y, part) for part in _for_each_element(y.shape, pulled_back, last=False)]


def jacobian(y: Tensor, x: Tensor) -> Tensor:
    """The Jacobian of `y` with respect to `x`, for each row.

    The result can be differentiated again, and used in a loss.

    Args:
        y: A tensor computed from `x`.
        x: The tensor itself, not a slice of it taken afterwards.

    Returns:
        A tensor of shape `(*y.shape, *x.shape)`.
    """
    _check("jacobian", y, x)
    # Forward mode takes a pass for each input, and reverse mode one for each output. Forward mode
    # gets the close cases, since nested derivatives share more of its work.
    inputs, outputs = math.prod(x.shape), math.prod(y.shape)
    if inputs > outputs + 1 or not x.batched:
        return jacobians(y, [x])[0]
    (found,) = _for_each_element(x.shape, lambda unit: forward([y], {x: unit}), last=True)
    return _like(y, found)


def grad(y: Tensor, x: Tensor) -> Tensor:
    """The gradient of a scalar `y` with respect to `x`, for each row.

    The result can be differentiated again, and used in a loss.

    Args:
        y: A tensor of one element, computed from `x`. For a larger one, use `jacobian`.
        x: The tensor itself, not a slice of it taken afterwards: write `grad(y, p)[0]`, and not
            `grad(y, p[0])`.

    Returns:
        A tensor with the shape of `x`.
    """
    _check("grad", y, x)
    if math.prod(y.shape) != 1:
        raise ShapeError(
            f"ops.grad needs a y of one element, not of shape {y.shape}; pass an element of it, or "
            "use ops.jacobian"
        )
    return jacobian(graph.reshape(y, ()), x)


def jvp(y: Tensor, x: Tensor, v: Tensor) -> Tensor:
    """The Jacobian-vector product: the derivative of `y` as `x` moves in the direction `v`.

    Args:
        y: A tensor computed from `x`.
        x: The tensor itself, not a slice of it taken afterwards.
        v: The direction, which is broadcast to the shape of `x`.

    Returns:
        A tensor with the shape of `y`.
    """
    _check("jvp", y, x)
    return _like(y, forward([y], {x: broadcast_to(graph.as_float(v), x.shape)})[0])

"""Derivatives as ordinary tensors. They are computed per row, and can be nested to any order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast, overload

from minidx.compiler import tracer
from minidx.compiler.graph import opset, tensor as graph
from minidx.compiler.graph.derivatives import backward, forward
from minidx.compiler.graph.rules import total
from minidx.compiler.graph.scans import note_derivative
from minidx.compiler.graph.substitution import substituted
from minidx.compiler.graph.tensor import Operand, Tensor
from minidx.errors import ConfigError, ShapeError
from minidx.gradients import G, Gradients, rebuilt, tensors_of
from minidx.ops.elementwise import equal
from minidx.ops.shaping import broadcast_to
from minidx.shapes import Shape, only_shapes

# Up to this many directions are unrolled into separate graphs, so unused ones cost nothing.
_MOST_UNROLLED = 4


def _check(name: str, y: object, x: object) -> None:
    if not isinstance(y, Tensor) or not isinstance(x, Tensor):
        found = " and ".join(type(value).__name__ for value in (y, x))
        advice = "model.params" if hasattr(x, "params") else "one member of a tuple"
        raise ConfigError(f"ops.{name} takes two tensors, not {found}; pass {advice}")
    if x.dtype == "int32":
        raise ConfigError(f"ops.{name}: x holds indices, which have no derivative")
    if not only_shapes.get() and x not in (nodes := _ancestors(y)):
        advice = "keep x in a variable, and use that in both places"
        if isinstance(x.op, opset.View | opset.Reshape) and x.inputs[0] in nodes:
            advice = f"write ops.{name}(y, p)[0] in place of ops.{name}(y, p[0])"
        raise ConfigError(f"ops.{name}: y was not computed from this x; {advice}")
    note_derivative(y, [x])


def _ancestors(y: Tensor) -> set[Tensor]:
    found, waiting = {y}, [y]
    for node in waiting:
        earlier = {*node.inputs, node if node._basis is None else node._basis} - found
        found |= earlier
        waiting += earlier
    return found


def _for_each_element(
    shape: Shape, linear: Callable[[Tensor], Sequence[Tensor]], *, last: bool
) -> list[Tensor]:
    """`linear` of each one-hot array of `shape`, stacked on new first (or `last`) axes."""
    count, places = math.prod(shape), graph.position(shape)
    if count > _MOST_UNROLLED:
        unit = Tensor(opset.Argument(-1), (), shape, False)
        units = equal(graph.reshape(graph.position((count,)), (count, *[1] * len(shape))), places)
        results = substituted(linear(unit), {unit: units}, count)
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


def _of(y: Tensor, derivative: Tensor) -> Tensor:
    """A new `derivative` of `y`, marked so that its own derivative is 0 if it is a constant."""
    return replace(derivative if derivative.inputs else graph.copied(derivative), _basis=y)


def jacobians(y: Tensor, sources: Sequence[Tensor]) -> list[Tensor]:
    """The Jacobian of `y` with respect to each of `sources`, all in reverse mode."""

    def pulled_back(seed: Tensor) -> list[Tensor]:
        found = backward([(y, seed)], sources, per_row=y.batched)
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
    return _of(y, unchecked_jacobian(y, x))


def unchecked_jacobian(y: Tensor, x: Tensor) -> Tensor:
    """`jacobian`, with zeros for an `x` that `y` doesn't use."""
    if only_shapes.get():
        return graph.zeros(y.shape + x.shape)
    # Forward mode takes a pass for each input, and reverse mode one for each output. Forward mode
    # gets the close cases, since nested derivatives share more of its work.
    inputs, outputs = math.prod(x.shape), math.prod(y.shape)
    if inputs > outputs + 1 or not x.batched or not y.batched or x.dtype == "int32":
        return jacobians(y, [x])[0]
    (found,) = _for_each_element(x.shape, lambda unit: forward([y], {x: unit}), last=True)
    return _like(y, found)


def _sources(name: str, y: object, container: Gradients) -> list[list[Tensor]]:
    """For each array of the container, its values so far. `y` may be older than an update."""
    active = tracer.required(f"ops.{name} by a container")
    sources = [active.versions_of(x) for x in tensors_of(container)]
    if not isinstance(y, Tensor):
        raise ConfigError(f"ops.{name} needs a tensor for y, not {type(y).__name__}")
    if sources and _ancestors(y).isdisjoint(x for own in sources for x in own):
        raise ConfigError(
            f"ops.{name}: y was not computed from this container; pass the model's own params, or "
            "the container that you gave it as params="
        )
    note_derivative(y, [x for own in sources for x in own])
    return sources


@overload
def grad(y: Tensor, x: G) -> G: ...
@overload
def grad(y: Tensor, x: Tensor) -> Tensor: ...
def grad(y: Tensor, x: Tensor | Gradients) -> Tensor | Gradients:
    """The gradient of a scalar `y` with respect to `x`, for each row.

    The result can be differentiated again, and used in a loss.

    Args:
        y: A tensor of one element, computed from `x`. For a larger one, use `jacobian`.
        x: The tensor itself, not a slice of it taken afterwards: write `grad(y, p)[0]`, and not
            `grad(y, p[0])`. In a compiled function it may be a container, such as `model.params`.

    Returns:
        A tensor with the shape of `x`, or a container like `x`. A container holds each row's
            gradient if `y` is batched, and the batch's if all rows share `y`, as after
            `batch_mean`.
    """
    if isinstance(y, Tensor) and math.prod(y.shape) != 1:
        raise ShapeError(
            f"ops.grad needs a y of one element, not of shape {y.shape}; pass an element of it, or "
            "use ops.jacobian"
        )
    if not isinstance(x, Gradients):
        _check("grad", y, x)
        return _of(y, unchecked_jacobian(graph.reshape(y, ()), x))
    sources, seed = _sources("grad", y, x), graph.broadcast(graph.constant(1), y.shape, y.batched)
    found = backward([(y, seed)], (x for own in sources for x in own), per_row=y.batched)
    parts = (
        [found[x] for x in own if x in found] or [graph.zeros(own[0].shape)] for own in sources
    )
    return rebuilt(x, [_of(y, _like(y, total(shares))) for shares in parts])


@overload
def jvp(y: Tensor, x: Tensor, v: Operand) -> Tensor: ...
@overload
def jvp(y: Tensor, x: G, v: G) -> Tensor: ...
def jvp(y: Tensor, x: Tensor | Gradients, v: "Operand | Gradients") -> Tensor:
    """The Jacobian-vector product: the derivative of `y` as `x` moves in the direction `v`.

    Args:
        y: A tensor computed from `x`.
        x: The tensor itself, not a slice of it taken afterwards. In a compiled function it may be
            a container.
        v: The direction: a tensor, which is broadcast to the shape of `x`, or a container like `x`.

    Returns:
        A tensor with the shape of `y`.
    """
    if not isinstance(x, Gradients):
        _check("jvp", y, x)
        tangents = {x: broadcast_to(graph.as_float(cast(Tensor, v)), x.shape)}
    else:
        pairs = zip(_sources("jvp", y, x), tensors_of(v, like=x), strict=True)
        tangents = {source: tangent for own, tangent in pairs for source in own}
    if only_shapes.get():
        return y
    return _of(y, graph.copied(_like(y, forward([y], tangents, per_row=y.batched)[0])))

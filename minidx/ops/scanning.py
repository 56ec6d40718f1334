"""`scan`: a loop over the first axis, which is compiled as a loop."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.scans import ScanBuilder, open_scans
from minidx.compiler.graph.tensor import Tensor, Value
from minidx.errors import ConfigError, ShapeError
from minidx.shapes.nested import leaves, map_leaves, nested_as, shape_of

State = TypeVar("State", bound=Value)
Inputs = TypeVar("Inputs", bound=Value)
Outputs = TypeVar("Outputs", bound=Value)


def _checked(what: str, value: object) -> Value:
    if isinstance(value, tuple) and len(value) > 1:
        return tuple(_checked(what, member) for member in value)
    if not isinstance(value, Tensor):
        raise ConfigError(
            f"scan: {what} must be a tensor or a tuple of two or more, not {value!r}; "
            "see ops.constant"
        )
    return graph.as_float(value)


def _one_step(
    loop: ScanBuilder, step: Callable[[Any, Any], object], state: Value, x: Value
) -> tuple[Value, Value]:
    token = open_scans.set((*open_scans.get(), loop))
    try:
        found = step(state, x)
    finally:
        open_scans.reset(token)
    if not isinstance(found, tuple) or len(found) != 2:
        raise ConfigError(f"scan: step must return (state, y), not {found!r}")
    new, y = _checked("the new state", found[0]), _checked("y", found[1])
    if shape_of(new) != shape_of(state):
        raise ShapeError(
            f"scan: the state has shape {shape_of(state)}, but step turns it into {shape_of(new)}"
        )
    return new, y


def scan(
    step: Callable[[State, Inputs], tuple[State, Outputs]],
    state: State,
    xs: Inputs,
    *,
    reverse: bool = False,
) -> tuple[State, Outputs]:
    """Loop over the first axis of `xs` while carrying a state, like `jax.lax.scan`.

    The loop is compiled as a loop, except that a scan inside another scan's step is unrolled.

    Args:
        step: A function `(state, x) -> (new_state, y)`, which must keep the state's shape. It is
            traced once. Random numbers that it draws are new in every step.
        state: The initial state: a tensor, or a tuple of them.
        xs: A tensor, or a tuple of tensors, whose first axis is the steps.
        reverse: Whether to run from the last step to the first. Each `y` still has the index of its
            `x`.

    Returns:
        The final state, and the `y` of all steps, stacked on a new first axis. If `y` is a tuple,
            each member is stacked.
    """
    first, steps = _checked("the state", state), _checked("xs", xs)
    if len(lengths := {x.shape[:1] for x in leaves(steps)}) > 1 or () in lengths:
        raise ShapeError(
            f"scan: each array of xs needs a first axis of the same length, but xs has shape "
            f"{shape_of(steps)}"
        )
    ((length,),) = lengths
    loop = ScanBuilder(length, reverse)
    new, y = _one_step(loop, step, map_leaves(loop.state, first), map_leaves(loop.slice, steps))
    found = loop.close(leaves(new), leaves((new, y)))
    last = nested_as(shape_of(new), map(loop.last, found))
    return cast(State, last), cast(Outputs, nested_as(shape_of(y), found[len(leaves(new)) :]))

"""Loops that are compiled as loops: `scan`, `odeint`, and `vmap`, which needs none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast, overload

import numpy as np

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.scans import ScanBuilder, open_scans
from minidx.compiler.graph.substitution import substituted
from minidx.compiler.graph.tensor import Operand, Tensor, Value
from minidx.config.rules import COUNT, optional
from minidx.errors import ConfigError, ShapeError
from minidx.ops.elementwise import where
from minidx.ops.shaping import broadcast_to, reshape
from minidx.shapes import Array, differ, only_shapes
from minidx.shapes.nested import leaves, map_leaves, nested_as, shape_of

State = TypeVar("State", bound=Value)
Inputs = TypeVar("Inputs", bound=Value)
Outputs = TypeVar("Outputs", bound=Value | None)

# For each stage of RK4, in steps: its time, its share of the sum, and how far the next one probes.
_STAGES = np.array([[0, 1 / 6, 1 / 2], [1 / 2, 1 / 3, 1 / 2], [1 / 2, 1 / 3, 1], [1, 1 / 6, 0]])
_MOST_STAGES = 1 << 22


def _checked(what: str, value: object) -> Value:
    if isinstance(value, tuple) and len(value) > 1:
        return tuple(_checked(what, member) for member in value)
    if not isinstance(value, Tensor | np.ndarray | float | int):
        raise ConfigError(f"{what} must be a tensor or a tuple of two or more, not {value!r}")
    return graph.as_float(value)


def _length(name: str, xs: Value | None, length: int | None = None) -> int:
    lengths = [x.shape[:1] for x in leaves(() if xs is None else xs)]
    if length is not None:
        lengths.append((length,))
    if differ(lengths) or () in lengths:
        raise ShapeError(
            f"{name}: each array of xs needs a first axis of the same length"
            f"{'' if length is None else f', {length}'}, but xs has shape "
            f"{shape_of(cast(Value, xs))}"
        )
    if not lengths:
        raise ConfigError(f"{name} needs xs, or a length")
    return lengths[0][0]


@contextmanager
def _tracing(loop: ScanBuilder) -> Iterator[None]:
    token = open_scans.set((*open_scans.get(), loop))
    try:
        yield
    finally:
        open_scans.reset(token)


@overload
def scan(
    step: Callable[[State, Inputs], tuple[State, Outputs]],
    state: State,
    xs: Inputs,
    *,
    length: int | None = ...,
    reverse: bool = ...,
) -> tuple[State, Outputs]: ...
@overload
def scan(
    step: Callable[[Tensor, Any], tuple[Tensor, Outputs]],
    state: Array | float,
    xs: Inputs | Array | None = ...,
    *,
    length: int | None = ...,
    reverse: bool = ...,
) -> tuple[Tensor, Outputs]: ...
@overload
def scan(
    step: Callable[[State, Any], tuple[State, Outputs]],
    state: State,
    xs: Inputs | Array | None = ...,
    *,
    length: int | None = ...,
    reverse: bool = ...,
) -> tuple[State, Outputs]: ...
def scan(
    step: Callable[[Any, Any], object],
    state: object,
    xs: object = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Loop over the first axis of `xs` while carrying a state, like `jax.lax.scan`.

    The loop is compiled as a loop, inside another scan's step too.

    Args:
        step: A function `(state, x) -> (new_state, y)`, which must keep the state's shape. `y` may
            be `None`. The function is traced once. Random numbers that it draws are new in every
            step.
        state: The initial state: a tensor, or a tuple of them.
        xs: A tensor, or a tuple of tensors, whose first axis is the steps. Without it, `x` is
            `None`.
        length: The number of steps, if there is no `xs`.
        reverse: Whether to run from the last step to the first. Each `y` still has the index of its
            `x`.

    Returns:
        The final state, and the `y` of all steps, stacked on a new first axis. If `y` is a tuple,
            each member is stacked.
    """
    optional(COUNT).check("scan: length", length)
    first = _checked("scan: the state", state)
    steps = None if xs is None else _checked("scan: xs", xs)
    loop = ScanBuilder(_length("scan", steps, length), reverse)
    old = map_leaves(loop.state, first)
    x = None if steps is None else map_leaves(loop.slice, steps)
    with _tracing(loop):
        found = step(old, x)
    if not isinstance(found, tuple) or len(found) != 2:
        raise ConfigError(f"scan: step must return (state, y), not {found!r}")
    new = _checked("scan: the new state", found[0])
    y = () if found[1] is None else _checked("scan: y", found[1])
    if shape_of(new) != shape_of(old):
        raise ShapeError(
            f"scan: the state has shape {shape_of(old)}, but step turns it into {shape_of(new)}"
        )
    histories = loop.close(leaves(new), leaves((new, y)))
    last = nested_as(shape_of(new), map(loop.last, histories))
    return last, None if found[1] is None else nested_as(shape_of(y), histories[len(leaves(new)) :])


def vmap(f: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Turn `f` into a function that applies it to each place on the first axes of its arguments.

    The arguments are tensors or tuples of them. `f` is traced once, and its results are stacked on
    a new first axis. Random numbers that it draws differ from place to place.
    """

    def mapped(*xs: object) -> Outputs:
        arguments = tuple(_checked("vmap: an argument", x) for x in xs)
        loop = ScanBuilder(_length("vmap", arguments), keeps_shared=True)
        with _tracing(loop):
            y = _checked("vmap: the result", f(*map_leaves(loop.slice, arguments)))
        loop.check_derivatives([])
        if only_shapes.get():
            found = loop.close([], leaves(y))
        else:
            found = substituted(leaves(y), loop.slices, loop.length)
        return cast(Outputs, nested_as(shape_of(y), found))

    return mapped


def odeint(
    f: Callable[[Tensor, State], State], y0: State | Array, ts: Operand, *, substeps: int = 1
) -> State:
    """Integrate `dy/dt = f(t, y)` with the classical Runge-Kutta method (RK4).

    It is one scan, in which `f` is traced once. Gradients are exact for the steps that it takes.

    Args:
        f: Gives the rate of change, with the shape of `y`, from a scalar time and a state.
        y0: The state at `ts[0]`: a tensor, or a tuple of them.
        ts: A vector of two or more times. They may differ by row.
        substeps: The number of equal steps from each time to the next.

    Returns:
        The state at each of `ts`, on a new first axis.
    """
    COUNT.check("odeint: substeps", substeps)
    first, ts = _checked("odeint: y0", y0), graph.as_float(ts)
    if len(ts.shape) != 1 or ts.shape[0] < 2:
        raise ShapeError(f"odeint needs a vector of two or more times, not shape {ts.shape}")
    if (count := (ts.shape[0] - 1) * substeps * len(_STAGES)) > _MOST_STAGES:
        raise ShapeError(f"odeint takes up to {_MOST_STAGES:,} calls of f, not {count:,}")
    shape, grid = shape_of(first), (ts.shape[0] - 1, substeps, len(_STAGES))
    dt = ((ts[1:] - ts[:-1]) / substeps)[:, None, None]
    times = ts[:-1, None, None] + dt * (graph.position((substeps, 1)) + _STAGES[:, 0])
    columns = times, dt * _STAGES[:, 1], dt * _STAGES[:, 2], _STAGES[:, 2]

    def stage(state: Any, x: tuple[Tensor, ...]) -> tuple[Any, Value]:
        """The state has the step's start, its sum so far, and the point to probe."""
        t, share, reach, goes_on = x
        rates = _checked("odeint: the result of f", f(t, state[2]))
        if shape_of(rates) != shape:
            raise ShapeError(f"odeint: y has shape {shape}, but f gives {shape_of(rates)}")
        new = []
        with tame():
            for start, total, rate in zip(*map(leaves, (*state[:2], rates)), strict=True):
                total = total + share * rate
                start = where(goes_on, start, total)
                new.append((start, total, start + reach * rate))
        state = tuple(nested_as(shape, members) for members in zip(*new, strict=True))
        return state, state[1]

    stages = tuple(reshape(broadcast_to(column, grid), (-1,)) for column in columns)
    totals, stride = scan(stage, (first,) * 3, stages)[1], substeps * len(_STAGES)
    pairs = zip(leaves(first), leaves(totals), strict=True)
    found = (graph.concat([y[None], later[stride - 1 :: stride]], 0) for y, later in pairs)
    return cast(State, nested_as(shape, found))

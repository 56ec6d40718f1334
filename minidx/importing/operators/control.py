"""`If`, `Loop` and `Scan`."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minidx import ops
from minidx.compiler.graph.tensor import Tensor, position
from minidx.errors import ConfigError, MinidxError, ShapeError
from minidx.importing.graph import Graph
from minidx.importing.table import Context, Ints, Typed, Value, as_tensor, operator
from minidx.importing.unit_axes import reshaped
from minidx.ops.shaping import moved_axis
from minidx.shapes.nested import leaves

# In a short loop, what is computed from constants stays fixed, and may be a shape.
_MOST_UNROLLED = 4

_COUNT, _TRUE = np.dtype(np.int64), (np.array(True), np.dtype(bool))


def _untyped(found: Sequence[Typed], at: Context) -> list[Value]:
    at.gives = [dtype for _, dtype in found]
    return [y for y, _ in found]


@operator("If", outputs=None)
def _if(condition: Value, *, then_branch: Graph, else_branch: Graph, at: Context) -> list[Value]:
    if not isinstance(condition, Tensor):
        return _untyped(at.run(then_branch if condition.item() else else_branch, []), at)
    a, b = (_untyped(at.run(branch, []), at) for branch in (then_branch, else_branch))
    if [y.shape for y in a] != [y.shape for y in b]:
        raise ShapeError("its condition depends on the data, and its branches differ in shape")
    return [ops.where(reshaped(condition, ()), *pair) for pair in zip(a, b, strict=True)]


def packed(tensors: Sequence[Tensor]) -> Any:
    """As `ops.scan` takes them."""
    if len(tensors) > 1:
        return tuple(tensors)
    return tensors[0] if tensors else ops.constant(0)


def _scanned(
    step: Callable[[list[Typed], list[Tensor]], list[Typed]],
    first: list[Typed],
    sequences: list[Tensor],
    at: Context,
) -> list[Tensor]:
    """The last states, and then the other results of `step`, stacked."""
    count = len(first)

    def traced(state: Any, xs: Any) -> tuple[Any, Any]:
        old: list[Typed] = [(x, t) for x, (_, t) in zip(leaves(state), first, strict=False)]
        found = [*map(as_tensor, _untyped(step(old, leaves(xs)), at))]
        return packed(found[:count]), packed(found[count:])

    state, ys = ops.scan(traced, packed([as_tensor(x) for x, _ in first]), packed(sequences))
    return [*leaves(state)[:count], *leaves(ys)[: len(at.gives) - count]]


@operator("Scan", outputs=None)
def _scan(
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    at: Context,
) -> list[Tensor]:
    if at.opset < 9:
        raise ConfigError("minidx supports it from opset 9 on")
    count = len(inputs) - num_scan_inputs

    def options(tensors: Sequence[Tensor], axes: Ints, ways: Ints) -> Any:
        return itertools.zip_longest(tensors, axes, ways, fillvalue=0)

    def step(state: list[Typed], xs: list[Tensor]) -> list[Typed]:
        return at.run(body, [*state, *zip(xs, at.takes[count:], strict=True)])

    sequences = [
        moved_axis(ops.flip(x, axis) if is_reversed else x, axis, 0)
        for x, axis, is_reversed in options(inputs[count:], scan_input_axes, scan_input_directions)
    ]
    found = _scanned(step, [*zip(inputs[:count], at.takes, strict=False)], sequences, at)
    return found[:count] + [
        moved_axis(y[::-1] if is_reversed else y, 0, axis)
        for y, axis, is_reversed in options(found[count:], scan_output_axes, scan_output_directions)
    ]


def _trip_count(
    most: int | None, goes_on: Typed, first: list[Typed], body: Graph, at: Context
) -> int:
    """Runs only the part of the body that its condition depends on."""
    places = {0}
    while True:
        read = body.needed_for(body.outputs[k] for k in places)[1]
        if (more := {k for k, name in enumerate(body.inputs[1:]) if name in read}) <= places:
            break
        places |= more
    parts = {k: replace(body, outputs=(body.outputs[k],)) for k in places}
    state = [goes_on, *first]
    for count in itertools.count():
        if isinstance(test := state[0][0], Tensor):
            raise ConfigError("its number of steps depends on the data")
        if count == most or not test.item():
            return count
        if count and most is not None and places == {0} and body.inputs[0] not in read:
            return most  # each later step repeats this test
        given = [(np.array(count), _COUNT), *state]
        state = [at.run(parts[k], given)[0] if k in parts else x for k, x in enumerate(state)]
    raise AssertionError


@operator("Loop", outputs=None)
def _loop(
    most: int | None, condition: Value | None = None, *inputs: Value, body: Graph, at: Context
) -> Sequence[Value]:
    first: list[Typed] = [*zip(inputs, at.takes[2:], strict=True)]
    if condition is None and most is not None:
        count = most
    else:
        goes_on = _TRUE if condition is None else (condition, at.takes[1])
        count = _trip_count(most if most is None else max(most, 0), goes_on, first, body, at)

    if count <= 0 and len(body.outputs) > 1 + len(first):
        raise ShapeError("it runs no step, so the outputs that it stacks would be empty")

    def step(state: list[Typed], numbers: Sequence[Value]) -> list[Typed]:
        return at.run(body, [(numbers[0], _COUNT), _TRUE, *state])[1:]

    # This fails if a shape depends on the step, and then the loop is unrolled.
    with contextlib.suppress(MinidxError):
        if count > _MOST_UNROLLED:
            return _scanned(step, first, [position((count,))], at)
    state, steps = first, []
    at.gives = at.takes[2:]  # if no step runs
    for k in range(count):
        found = step(state, [np.array(k)])
        state = found[: len(first)]
        steps.append([*map(as_tensor, _untyped(found, at)[len(first) :])])
    return [*(x for x, _ in state), *map(ops.stack, zip(*steps, strict=True))]

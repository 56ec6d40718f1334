"""The units of a net's outputs, which `Unstandardize` takes from the targets."""

from dataclasses import replace

import numpy as np

from minidx import ops
from minidx.compiler.backends.numpy import evaluate
from minidx.compiler.graph import opset
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.program import feed
from minidx.compiler.graph.rules import total
from minidx.compiler.graph.tensor import Tensor, Value
from minidx.compiler.graph.traversal import rewritten, topological
from minidx.compiler.tracer import Units
from minidx.layers.trace import Moments, Trace
from minidx.shapes import Array
from minidx.shapes.nested import leaves

_PROBE = np.logspace(-2, 30, 2000)
# An activation that gets this many standard deviations from 0 counts as unbounded on that side.
_FAR = 20


def of_targets(trace: Trace) -> list[Moments]:
    return [*{m.mean.place: m for m in trace.moments if m.source is None}.values()]


@tame()
def units_of(output: Value, trace: Trace, *, is_derived: bool) -> dict[Tensor, Units]:
    """An ensemble's outputs take the mean of its members' units. A derived model's are unknown, so
    they all take one typical scale, which keeps the balance of a problem's terms."""
    found, everyone = dict[Tensor, Units](), of_targets(trace)
    for visit in trace.visits:
        if moments := visit.target_moments:
            mean, std, name = moments.mean.tensor, moments.std.tensor, moments.std.place.name
            pairs = zip(leaves(visit.output), leaves(visit.input), strict=True)
            found |= {y: Units(z, mean, std, name) for y, z in pairs}
    for y in (y for y in leaves(output) if y not in found and everyone):
        nodes = set(topological([y]))
        if own := [m.std for m in everyone if is_derived or m.std.tensor in nodes]:
            stds = [std.tensor for std in own]
            if is_derived or {std.shape for std in stds} != {y.shape[-1:]}:
                std = ops.exp(ops.mean(ops.log(ops.concat(stds))))
            else:
                std = total(stds) / len(stds)
            found[y] = Units(y / std, ops.constant(0), std, own[0].place.name)
    return found


def _reach(standard: Tensor) -> tuple[float, float]:
    """The least and the greatest value of the activations that end in `standard`."""
    starts: dict[Tensor, set[Tensor]] = {}
    for node in topological([standard]):
        inner = set[Tensor]().union(*(starts[x] for x in node.inputs))
        goes_on = isinstance(node.op, opset.Elementwise | opset.Constant) and len(inner) < 2
        starts[node] = inner if goes_on else {node}
    probe = np.concatenate([-_PROBE, [0], _PROBE])
    given = {start: feed("probe", ()) for start in starts[standard]}
    end = rewritten([standard], lambda old, node: given.get(old, replace(node, shape=())))[standard]
    values = evaluate(topological([end]), lambda op: probe, len(probe), np.dtype(float))[end]
    return np.nanmin(values), np.nanmax(values)


def within_reach(
    standard: Tensor, mean: Array, std: Array, least: Array, most: Array
) -> tuple[Array, Array]:
    """The `mean` and `std` of targets from `least` to `most`, changed so that a bounded activation,
    such as `Softplus` or `Tanh`, can reach them all. One that is never negative stays so."""
    low, high = _reach(standard)
    if low < -_FAR and high > _FAR:
        return mean, std
    if high > _FAR:
        return np.where(least < 0, least - std, np.maximum(0, least - 3 * std)) - low * std, std
    low = high - 4 if low < -_FAR else low
    std = np.maximum(most - least, std) / (0.8 * (high - low) or 1)
    return (least + most - (low + high) * std) / 2, std

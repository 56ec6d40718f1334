"""A model inside a traced function: its net's graph, on the function's tensors."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

from minidx import ops
from minidx.compiler import tracer as tracing
from minidx.compiler.graph.noise import Noise
from minidx.compiler.graph.opset import Feed, RowCount
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.substitution import substituted
from minidx.compiler.graph.tensor import Tensor, Value, as_float
from minidx.compiler.graph.traversal import mixes_rows, rewritten, sums_rows, topological
from minidx.errors import ConfigError, ShapeError
from minidx.functions.arrays import as_numbers, user_arrays
from minidx.gradients import Gradients, tensors_of
from minidx.models.engine import Engine
from minidx.models.traced import INPUT, Pass
from minidx.ops.lookups import bounded, selected_from
from minidx.shapes import NestedShape, differ
from minidx.shapes.nested import array_shapes, leaves, nested_as, shape_of


def as_tensors(name: str, shape: NestedShape, value: object) -> Value:
    """`value` in the tuples of `shape`. An array or a number becomes a constant."""
    members = user_arrays(name, nested_as(shape, iter(int, 1)), value).items()
    tensors = (x if isinstance(x, Tensor) else ops.constant(as_numbers(n, x)) for n, x in members)
    return nested_as(shape, tensors)


def stacked_samples(takes: NestedShape, x: Value) -> int:
    """How many samples each row has on a first axis, or 0 if it has no such axis."""
    counts: list[int] = []
    for (name, shape), own in zip(array_shapes(INPUT, takes).items(), leaves(x), strict=True):
        if shape not in (own.shape, own.shape[1:]):
            raise ShapeError(
                f"{name} has shape {own.shape} in each row, but the net takes one sample of "
                f"shape {shape}, or several on a first axis"
            )
        counts += own.shape[: len(own.shape) - len(shape)]
    if differ(counts):
        raise ShapeError(f"the members of x hold different numbers of samples: {counts}")
    return counts[0] if counts else 0


def call(
    engine: Engine,
    net: Pass,
    x: object,
    wanted: Value | None = None,
    *,
    params: Gradients | None = None,
    noise: Noise | None = None,
    weight: Tensor | None = None,
) -> Value:
    """The net's output for `x`, or another value of its graph that is `wanted`.

    No sum over the batch, such as BatchNorm's, sees the rows whose `weight` is 0.
    """
    tracer, variables = tracing.required("a model on tensors"), net.trace.variables.values()
    tracer.use(engine.placement)
    if net.trace.moments and not tracer.is_dry:
        engine.check_statistics()
        unset = engine.unset_statistic
        tracer.assumptions[unset] = lambda: not unset()
    value = as_tensors(INPUT, takes := engine.traced.input_shape, x)
    inputs, count, faults = leaves(value), stacked_samples(takes, value), []
    if (
        engine.columns
        and (source := selected_from(inputs[0])) is not None
        and source.shape == inputs[0].shape
    ):
        tracer.columns[cast(Feed, source.op).name] = engine.columns
    given = {variable.tensor: tracer.read(engine.place(variable)) for variable in variables}
    if params is not None:
        own = (variable.tensor for variable in leaves(net.structure))
        given |= zip(own, tensors_of(params, like=engine.params), strict=True)
    is_shared = not any(x.batched for x in (*inputs, *given.values()))
    for spec, leaf, x in zip(engine.signature.inputs, leaves(net.input), inputs, strict=True):
        given[leaf] = as_float(x)
        if spec.is_index:
            given[leaf], invalid = bounded(x, ops.constant(spec.low), ops.constant(spec.high))
            if invalid is not None:
                faults.append(ops.sum(invalid, range(-len(spec.shape), 0)))
    for draw in net.trace.noise:
        if (noise := noise or tracer.noise) is None:
            raise ConfigError("this call of a model in training mode needs a seed")
        given[draw] = noise.uniform((count, *draw.shape) if count else draw.shape, shared=is_shared)
    wanted = net.output if wanted is None else wanted
    outputs, updates = leaves(wanted), net.trace.updates
    if count and any(map(mixes_rows, topological(outputs))):
        raise ConfigError(
            "this net takes statistics of the batch, as BatchNorm does in training, so each row "
            "must be one sample; use LayerNorm, or training=False"
        )
    units = {k: net.units[y] for k, y in enumerate(outputs) if y in net.units}
    roots = [*outputs, *updates.values(), *(x for own in units.values() for x in own[:3])]
    found = substituted(roots, given, count, as_one_row=is_shared)
    if weight is not None:
        found = without_unweighted_rows(found, weight, given.values())
    mapped = dict(zip(roots, found, strict=True))
    outputs, new = found[: len(outputs)], [mapped[y] for y in updates.values()]
    if updates:
        places = {engine.place(v): given[v.tensor] for v in variables if v.place in updates}
        changed = {
            engine.place(net.trace.variables[at.name]): y
            for at, y in zip(updates, new, strict=True)
        }
        if weight is not None:
            has_rows = ops.batch_sum(weight > 0)
            changed = {at: ops.where(has_rows, y, places[at]) for at, y in changed.items()}
        nodes = {y for y in topological(outputs) if y._trace} - set(topological(given.values()))
        nodes.update(outputs)
        tracer.pending.append(tracing.Pending(nodes, places, changed))

    def marked(y: Tensor) -> Tensor:
        return sum((f[..., *[None] * (len(y.shape) - len(f.shape))] for f in faults), y)

    outputs = [*map(marked, outputs)]
    for k, (standard, mean, std, name) in units.items():
        standard, mean, std = marked(mapped[standard]), mapped[mean], mapped[std]
        tracer.units[outputs[k]] = tracing.Units(standard, mean, std, name)
    return nested_as(shape_of(wanted), outputs)


def store_statistics(engine: Engine, used: Collection[Tensor]) -> None:
    """Store the statistics of those of the model's training passes that have a `used` node."""
    tracer = tracing.required("a model on tensors")
    own = set(map(engine.place, engine.traced.variables.values()))
    for pending in [*tracer.pending]:
        if pending.nodes.isdisjoint(used):
            continue
        # A later pass goes on from what an earlier one stored.
        current = {old: tracer.read(place) for place, old in pending.reads.items()}
        places = [place for place in pending.updates if place in own]
        values = substituted([pending.updates.pop(place) for place in places], current)
        for place, value in zip(places, values, strict=True):
            tracer.write(place, value)


@tame()
def without_unweighted_rows(
    outputs: Sequence[Tensor], weight: Tensor, inputs: Collection[Tensor]
) -> list[Tensor]:
    """`outputs`, such that no sum over the batch since `inputs` sees the rows of weight 0."""
    earlier = set(topological([weight, *inputs]))

    def rewrite(old: Tensor, node: Tensor) -> Tensor:
        if old not in earlier and isinstance(node.op, RowCount):
            return ops.maximum(ops.batch_sum(weight > 0), 1)
        if old in earlier or not sums_rows(node):
            return node
        return replace(node, inputs=(ops.where(weight, node.inputs[0], 0), *node.inputs[1:]))

    new = rewritten(outputs, rewrite)
    return [new[y] for y in outputs]

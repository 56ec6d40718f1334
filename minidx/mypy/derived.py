"""Infers the types of derived models, Jacobians, ensembles and streams."""

from __future__ import annotations

from typing import cast

from mypy import nodes
from mypy.plugin import FunctionContext, MethodContext
from mypy.types import Instance, Type, UnpackType, get_proper_type

from minidx.compiler.graph.tensor import Tensor
from minidx.errors import ConfigError
from minidx.layers.base import AnyLayer, with_leading
from minidx.layers.trace import origins_of
from minidx.models.stream import fits, misfit, stream_graph_for
from minidx.models.traced import INPUT, TracedNet
from minidx.mypy import data, writing
from minidx.mypy.arrays import shapes_of_array
from minidx.mypy.calls import SHAPE, argument, checker
from minidx.mypy.constants import fold
from minidx.mypy.models import ModelNote
from minidx.mypy.reading import arguments_as, instance_of, shape_of
from minidx.mypy.signatures import TENSOR
from minidx.mypy.sketches import agreed, from_text, has_unknown
from minidx.mypy.symbols import ANY
from minidx.mypy.syntax import origin
from minidx.shapes import NestedShape, PartialShape, is_tuple
from minidx.shapes.nested import leaves, map_sizes, nested_as


def derive_hook(ctx: MethodContext) -> Type:
    """Type `model.derive`. The output shape depends on the user's function, so it is `Any`."""
    api, model = checker(ctx), instance_of(ctx.type)
    if model is None:
        return ctx.default_return_type
    takes = model.args[0]
    if any(ctx.args[1:]):
        shape = (given := argument(ctx, "input")) and fold(given[0], api)
        is_constant = isinstance(shape, tuple) and not has_unknown(shape)
        takes = writing.shape_type(cast(NestedShape, shape), api) if is_constant else ANY
    made = Instance(model.type, [takes, ANY, model.args[2]])
    return ModelNote(ModelNote.of_receiver(ctx).dtype).on(made, ctx)


def _jacobian_shape(outputs: NestedShape | None, inputs: NestedShape | None) -> NestedShape | None:
    if is_tuple(outputs):
        return tuple(_jacobian_shape(member, inputs) for member in outputs)
    return None if outputs is None or inputs is None else with_leading(outputs, inputs)


def jacobian_hook(ctx: MethodContext) -> Type:
    api, model, x = checker(ctx), instance_of(ctx.type), argument(ctx, "x")
    if model is None or x is None or TENSOR in str(ctx.default_return_type):
        return ctx.default_return_type
    takes, gives = map(shape_of, model.args[:2])
    wrt = fold(given[0], api) if (given := argument(ctx, "wrt")) else "input"
    rows = data.DataCheck(ctx, takes, gives).check(x, None)
    if wrt not in ("input", "params"):
        return ANY if is_tuple(takes) or is_tuple(gives) else ctx.default_return_type
    shape = _jacobian_shape(gives, takes if wrt == "input" else (None,))
    return data.output_type(ctx, rows, writing.shape_type(shape, api))


def ensemble_hook(ctx: FunctionContext) -> Type:
    """Type `ensemble` for models of one class. Their number is known only in a literal."""
    api, given = checker(ctx), argument(ctx, "models")
    if given is None:
        return ctx.default_return_type
    source = origin(given[0], api)
    items: list[nodes.Expression] = []
    if isinstance(source, nodes.ListExpr | nodes.TupleExpr):
        items = source.items
    elif isinstance(generator := getattr(source, "generator", source), nodes.GeneratorExpr):
        items = [generator.left_expr]
    found = [api.lookup_type_or_none(item) or ANY for item in items]
    found = found or list(arguments_as("typing.Iterable", instance_of(given[1])))
    members = [get_proper_type(member) for member in found]
    made = instance_of(ctx.default_return_type)
    if not made or not members or any(getattr(m, "type", None) is not made.type for m in members):
        return ctx.default_return_type
    models = cast(list[Instance], members)
    # A list in a variable may have been mutated.
    is_counted = isinstance(given[0], nodes.ListExpr | nodes.TupleExpr)
    takes, gives = (agreed(shape_of(m.args[side]) for m in models) for side in (0, 1))
    gives = None if gives is None else with_leading((len(models) if is_counted else None,), gives)
    each: list[Type] = (
        [m.args[2] for m in models] if is_counted else [UnpackType(writing.any_tuple(api))]
    )
    shapes = (writing.shape_type(shape, api) for shape in (takes, gives))
    return ModelNote().on(Instance(made.type, [*shapes, writing.tuple_grads(each, api)]), ctx)


def stream_hook(ctx: MethodContext) -> Type:
    """A stream's shapes are its model's, with an unknown size on the time axis."""
    api, known = checker(ctx), ModelNote.of_receiver(ctx)
    model, made = instance_of(ctx.type), instance_of(ctx.default_return_type)
    if not model or not made:
        return ctx.default_return_type
    shapes = [shape_of(shape) for shape in model.args[:2]]
    net = from_text(known.net) if known.net else None
    if net and net.is_certain and shapes[0] == net.layer.input_shape():
        try:
            shapes = _streamed_shapes(net.layer, shapes)
        except ConfigError as error:
            api.fail(str(error), ctx.context, code=SHAPE)
            return ctx.default_return_type
    else:
        shapes = [shape and map_sizes(lambda _: None, shape) for shape in shapes]
    stream = made.copy_modified(args=[writing.shape_type(shape, api) for shape in shapes])
    return ModelNote(known.dtype).on(stream, ctx)


def _streamed_shapes(net: AnyLayer, shapes: list[NestedShape | None]) -> list[NestedShape | None]:
    """The net's input and output `shapes`, with `None` on each array's time axis."""
    traced = TracedNet.of(net).inference
    inputs, outputs = leaves(traced.input), leaves(traced.output)
    time_axes = stream_graph_for(inputs, outputs, origins_of(traced.trace.visits)).axes

    def without_time(x: Tensor) -> PartialShape:
        return tuple(None if axis == time_axes[x] else n for axis, n in enumerate(x.shape))

    return [
        nested_as(shape or (), map(without_time, arrays))
        for shape, arrays in zip(shapes, (inputs, outputs), strict=True)
    ]


def stream_call_hook(ctx: MethodContext) -> Type:
    api, stream, block = checker(ctx), instance_of(ctx.type), argument(ctx, "block")
    if stream is None or block is None:
        return ctx.default_return_type
    takes, shapes = shape_of(stream.args[0]), shapes_of_array(*block, api)
    if takes and not is_tuple(takes) and shapes and not any(fits(takes, s) for s in shapes):
        api.fail(str(misfit(INPUT, shapes[0], takes)), block[0], code=SHAPE)
    return data.output_type(ctx, [()], stream.args[1])

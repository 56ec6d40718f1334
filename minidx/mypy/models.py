"""Carries shapes on: from a net to its model, and to the arrays that go in and come out."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Iterable
from typing import cast

import numpy as np
from mypy import nodes
from mypy.checker import TypeChecker
from mypy.plugin import FunctionContext, MethodContext
from mypy.types import Instance, TupleType, Type, is_named_instance

from minidx.config import REGISTRY
from minidx.errors import DataError, ShapeError
from minidx.layers.base import Sequential
from minidx.losses import Loss
from minidx.models.model import Model
from minidx.models.rows import Field, as_batch, training_rows
from minidx.models.traced import INPUT, TracedNet
from minidx.mypy import writing
from minidx.mypy.arrays import shapes_of_array
from minidx.mypy.notes import SHAPE, note_on, receiver, with_note
from minidx.mypy.reading import Member, axes, full_name, instance_of, is_layer, is_ours, shape_of
from minidx.mypy.sketches import agreed, from_text, has_unknown
from minidx.mypy.stand_ins import possible
from minidx.mypy.syntax import bindings, fold
from minidx.shapes import Array, PartialShape, Shape, is_known

Call = FunctionContext | MethodContext

_FLOAT = np.dtype(np.float32)
_SOME = 1013
"""Stands for a size that is not known while the run-time checks run, and is shown as "?"."""
_MOST_SCANNED = 1 << 27


def _argument(ctx: Call, name: str) -> tuple[nodes.Expression, Type] | None:
    index = ctx.callee_arg_names.index(name) if name in ctx.callee_arg_names else None
    if index is None or not ctx.args[index] or ctx.arg_kinds[index][0].is_star():
        return None
    return ctx.args[index][0], ctx.arg_types[index][0]


def built(ctx: MethodContext) -> Type:
    """Check `net.build()`, which needs the whole input shape, and type its model."""
    api = cast(TypeChecker, ctx.api)
    net = Member.of(ctx.type, receiver(ctx.context), api)
    try:
        if net.sketch.is_certain and not is_known(net.sketch.layer.input_shape()):
            TracedNet.of(net.sketch.layer)
        return _of_net(net, ctx)
    except ShapeError as error:
        api.fail(str(error), ctx.context, code=SHAPE)
        return ctx.default_return_type


def loaded(ctx: Call) -> Type:
    """Type what `load` or `from_json` gives for `like=net`."""
    api, like = cast(TypeChecker, ctx.api), _argument(ctx, "like")
    if like is None or not is_layer(like[1]):
        return ctx.default_return_type
    net = Member.of(like[1], like[0], api)
    if net.type and is_layer(ctx.default_return_type):
        return writing.result(net.type, net.sketch.text if net.is_noted else None, ctx.context, api)
    return _of_net(net, ctx)


def _of_net(net: Member, ctx: Call) -> Type:
    """The model or trainer that the call gives, with the shapes that `net` is built for."""
    api, made = cast(TypeChecker, ctx.api), instance_of(ctx.default_return_type)
    if made is None or len(made.args) != 3:
        return ctx.default_return_type
    if net.is_noted and net.declared:
        layer, (takes, gives, grads) = net.sketch.layer, net.declared
        outputs = possible(lambda: layer.output_shape(layer.input_shape()))
        takes = writing.shape_type(agreed(possible(layer.input_shape)), api, takes)
        made = Instance(made.type, [takes, writing.shape_type(agreed(outputs), api, gives), grads])
    is_noted = net.is_noted and made.type.fullname == full_name(Model)
    return writing.result(made, net.sketch.text if is_noted else None, ctx.context, api)


def part_taken(ctx: MethodContext) -> Type:
    """Type `model.part(k)` for a constant `k`."""
    api, model, given = cast(TypeChecker, ctx.api), instance_of(ctx.type), _argument(ctx, "k")
    note = note_on(ctx.type, receiver(ctx.context), api)
    if not (model and given and note and isinstance(k := fold(given[0], api), int)):
        return ctx.default_return_type
    net = from_text(note).layer
    members, grads = [member for _, member in net._parts()], axes(model.args[2])
    if grads is None or not -len(members) <= k < len(members):
        return ctx.default_return_type
    takes = shape_of(model.args[0])
    for member in members[:k] if isinstance(net, Sequential) else ():
        takes = takes and agreed(possible(functools.partial(member.output_shape, takes)))
    gives = takes and agreed(possible(lambda: members[k].output_shape(takes)))
    shapes = [writing.shape_type(shape, api) for shape in (takes, gives)]
    return writing.result(Instance(model.type, [*shapes, grads[k]]), None, ctx.context, api)


def _loss(ctx: Call) -> str | None:
    """A built-in loss with constant arguments, as the text of `(name, args, keywords)`."""
    api, given = cast(TypeChecker, ctx.api), _argument(ctx, "loss")
    if given is None or (typ := instance_of(given[1])) is None or not is_ours(typ.type):
        return None
    *_, call = bindings(api).origins(given[0])
    if not isinstance(call, nodes.CallExpr) or any(kind.is_star() for kind in call.arg_kinds):
        return None
    if getattr(call.callee, "node", None) is not typ.type:
        return None
    values = [(name, fold(arg, api)) for name, arg in zip(call.arg_names, call.args, strict=True)]
    args, keywords = [v for name, v in values if not name], {k: v for k, v in values if k}
    return None if has_unknown(tuple(values)) else repr((typ.type.name, args, keywords))


def trainer_made(ctx: FunctionContext) -> Type:
    """Note the trainer's loss, which decides the shape of its targets."""
    made = instance_of(ctx.default_return_type)
    if made is None:
        return ctx.default_return_type
    return writing.result(made, _loss(ctx), ctx.context, cast(TypeChecker, ctx.api))


def _blank(shape: PartialShape) -> Array:
    return np.broadcast_to(_FLOAT.type(0), [size or _SOME for size in shape])


def _filled(shape: PartialShape, like: PartialShape) -> PartialShape:
    """`shape` with its unknown sizes taken from the last axes of `like`."""
    others = ((None,) * len(shape) + like)[len(like) :]
    return tuple(size or other for size, other in zip(shape, others, strict=True))


def _field(sample: PartialShape) -> Field:
    return Field.finite(INPUT, _blank(sample).shape, _FLOAT)


def _refused(checks: Iterable[Callable[[], object]], expr: nodes.Expression, ctx: Call) -> bool:
    """Report the first error, if every one of `checks` fails."""
    errors = []
    for check in checks:
        try:
            check()
        except (ShapeError, DataError) as error:
            errors.append(str(error).replace(str(_SOME), "?"))
        else:
            return False
    if errors:
        ctx.api.fail(errors[0], expr, code=SHAPE)
    return bool(errors)


def fed(ctx: MethodContext) -> Type:
    """Check the `x` and `y` that a model or a trainer is given, and type `model(x)`."""
    api, owner, x = cast(TypeChecker, ctx.api), instance_of(ctx.type), _argument(ctx, "x")
    if x is None or owner is None:
        return ctx.default_return_type
    takes, gives = map(shape_of, owner.args[:2])
    shapes = shapes_of_array(*x, api)
    if takes is not None:

        def check(shape: PartialShape) -> Callable[[], object]:
            return lambda: as_batch(_field(_filled(takes, shape)), _blank(_filled(shape, takes)))

        if _refused(map(check, shapes), x[0], ctx):
            return ctx.default_return_type
        shapes = tuple(
            s for s in shapes or (takes, (None, *takes)) if len(s) - len(takes) in (0, 1)
        )
        rows = [shape[: len(shape) - len(takes)] for shape in shapes]
    else:
        rows = [(), (None,)]
    if is_known(gives):
        _check_targets(ctx, rows, gives)
    is_call = ctx.callee_arg_names == ["x"]
    return _output(ctx, rows, gives, owner.args[1]) if is_call else ctx.default_return_type


def _check_targets(ctx: MethodContext, rows: list[PartialShape], gives: Shape) -> None:
    """`rows` holds each leading part that `x` may have: `()` for one sample, or `(count,)`."""
    api, y = cast(TypeChecker, ctx.api), _argument(ctx, "y")
    is_trainer = not is_named_instance(ctx.type, full_name(Model))
    described = note_on(ctx.type, receiver(ctx.context), api) if is_trainer else _loss(ctx)
    if y is None or described is None:
        return
    shapes = shapes_of_array(*y, api)
    if any(None in s[1:] or math.prod(_blank(s).shape) > _MOST_SCANNED for s in shapes):
        return
    name, args, keywords = ast.literal_eval(described)
    loss = cast(Loss, REGISTRY[name](*args, **keywords))

    def check(count: PartialShape, shape: PartialShape) -> Callable[[], object]:
        first = _filled(shape[:1], count or gives[:1])
        data = (_blank((*_filled(count, first), 1)), _blank((*first, *shape[1:])), None)
        return lambda: training_rows(_field((1,)), gives, _FLOAT, loss, data)

    _refused((check(count, shape) for count in reversed(rows) for shape in shapes), y[0], ctx)


def _output(ctx: Call, rows: list[PartialShape], gives: PartialShape | None, out: Type) -> Type:
    api, array = cast(TypeChecker, ctx.api), instance_of(ctx.default_return_type)
    if array is None or gives is None or bindings(api).defined_by(ctx.context)[1]:
        return ctx.default_return_type
    if len(rows) == 1:
        sizes = [writing.instance("builtins.int", [], api)] * len(rows[0]) + (axes(out) or [])
        array = array.copy_modified(args=[TupleType(sizes, writing.any_tuple(api)), array.args[1]])
    return with_note(array, repr([(*count, *gives) for count in reversed(rows)]), ctx.context, api)

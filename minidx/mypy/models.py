"""Propagates shapes from a net to its model: `build`, `load`, `from_json` and `part`."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from mypy.plugin import AttributeContext, MethodContext
from mypy.types import Instance, Type

from minidx.errors import MinidxError
from minidx.layers.branching import Each, Parallel
from minidx.layers.normalization import Unstandardize
from minidx.layers.sequential import Sequential
from minidx.models.model import Model
from minidx.models.traced import TracedNet
from minidx.mypy import writing
from minidx.mypy.calls import SHAPE, Call, argument, checker, receiver
from minidx.mypy.constants import fold
from minidx.mypy.notes import note_on
from minidx.mypy.reading import Member, axes, full_name, instance_of, is_layer, shape_of
from minidx.mypy.sketches import agreed, from_text, member_of
from minidx.mypy.stand_ins import possible
from minidx.mypy.symbols import has_arithmetic
from minidx.shapes import is_known, is_tuple


def build_hook(ctx: MethodContext) -> Type:
    """Check `net.build()`, which needs the whole input shape, and type its model."""
    api = checker(ctx)
    net = Member.of(ctx.type, receiver(ctx.context), api)
    layer = net.sketch.layer
    try:
        # Tracing is slow, so only the nets that are likely to fail it are traced.
        if net.sketch.is_certain and (
            not is_known(layer.input_shape()) or _may_continue_after_unstandardize(net.sketch.text)
        ):
            TracedNet.of(layer)
    except MinidxError as error:
        api.fail(str(error), ctx.context, code=SHAPE)
        return ctx.default_return_type
    return _of_net(net, ctx, _dtype(ctx, "float32"))


def _may_continue_after_unstandardize(text: str) -> bool:
    return "(" in text.partition(f"{Unstandardize.__name__}(")[2]


def _dtype(ctx: Call, default: str) -> str:
    """The name of the `dtype` argument, or "" if it is not known."""
    if (given := argument(ctx, "dtype")) is None:
        is_hidden = any(kind.is_star() for kinds in ctx.arg_kinds for kind in kinds)
        return "" if is_hidden else default
    name = fold(given[0], checker(ctx))
    if isinstance(name, str):
        return name
    return getattr(given[0], "fullname", "").removeprefix("numpy.")


class ModelNote(NamedTuple):
    """The note on a model: its dtype and the text of its net's sketch. Each is "" if unknown."""

    dtype: str = ""
    net: str = ""

    @classmethod
    def of_receiver(cls, ctx: MethodContext) -> ModelNote:
        api, callee = checker(ctx), getattr(ctx.context, "callee", None)
        note = note_on(ctx.type, receiver(ctx.context), api) or note_on(ctx.type, callee, api)
        return cls(*(note or "").split("|", 1))

    def on(self, model: Instance, ctx: Call) -> Type:
        note = "|".join(self) if self.net or self.dtype == "float64" else None
        return writing.result(model, note, ctx.context, checker(ctx))


def to_hook(ctx: MethodContext) -> Type:
    known, model = ModelNote.of_receiver(ctx), instance_of(ctx.default_return_type)
    if model is None:
        return ctx.default_return_type
    return ModelNote(_dtype(ctx, known.dtype), known.net).on(model, ctx)


def load_hook(ctx: Call) -> Type:
    """Infer the return type of `load` or `from_json` from `like=net`."""
    api, like = checker(ctx), argument(ctx, "like")
    if like is None or not is_layer(like[1]):
        return ctx.default_return_type
    net = Member.of(like[1], like[0], api)
    if net.type and is_layer(ctx.default_return_type):
        return writing.result(net.type, net.sketch.text if net.is_noted else None, ctx.context, api)
    return _of_net(net, ctx)


def _of_net(net: Member, ctx: Call, dtype: str = "") -> Type:
    """The call's return type, a model or a trainer, with the shapes of `net`."""
    api, made = checker(ctx), instance_of(ctx.default_return_type)
    if made is None or len(made.args) != 3:
        return ctx.default_return_type
    if net.is_noted and net.declared:
        layer, (takes, gives, grads) = net.sketch.layer, net.declared
        outputs = possible(lambda: layer._shape_after(layer.input_shape()))
        takes = writing.shape_type(agreed(possible(layer.input_shape)), api, takes)
        made = Instance(made.type, [takes, writing.shape_type(agreed(outputs), api, gives), grads])
    elif has_arithmetic(made):
        made = instance_of(writing.simplified(made, api)) or made
    if made.type.fullname != full_name(Model):
        return ModelNote().on(made, ctx)
    return ModelNote(dtype, net.sketch.text if net.is_noted else "").on(made, ctx)


def part_hook(ctx: MethodContext) -> Type:
    """Type `model.part(k)` for a constant `k`."""
    api, model, given = checker(ctx), instance_of(ctx.type), argument(ctx, "k")
    known = ModelNote.of_receiver(ctx)
    if not (model and given and known.net and isinstance(k := fold(given[0], api), int)):
        return ctx.default_return_type
    sketched = from_text(known.net)
    net = sketched.layer
    members = [member for _, member in net._parts()]
    grads = [model.args[2]] if isinstance(net, Each) else axes(model.args[2])
    if grads is None or not -len(members) <= k < len(members):
        return ctx.default_return_type
    takes = shape_of(model.args[0])
    if isinstance(net, Sequential):
        for member in members[:k]:
            takes = takes and agreed(possible(partial(member._shape_after, takes)))
    takes = takes[k] if takes and isinstance(net, Parallel | Each) else takes
    gives = takes and agreed(possible(lambda: members[k]._shape_after(takes)))
    shapes = [writing.shape_type(shape, api) for shape in (takes, gives)]
    part = Instance(model.type, [*shapes, grads[k]])
    return ModelNote(known.dtype, member_of(sketched, k).text).on(part, ctx)


def shape_hook(side: int, ctx: AttributeContext) -> Type:
    """Type `model.input_shape` or `model.output_shape`, if it is the shape of a tuple."""
    model = instance_of(ctx.type)
    if model and len(model.args) == 3 and is_tuple(shape_of(model.args[side])):
        return model.args[side]
    return ctx.default_attr_type

"""The loss of a call or of a trainer, which determines the shape of its targets.

A note on a trainer describes its loss as `[name, args, keywords]`. A user's own has no name.
"""

from __future__ import annotations

import ast
from typing import Any

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.plugin import FunctionContext, MethodContext
from mypy.types import Type, is_named_instance

from minidx.config import REGISTRY
from minidx.losses import Loss
from minidx.models.model import Model
from minidx.mypy import tensors, writing
from minidx.mypy.calls import Call, argument, checker, has_star, receiver
from minidx.mypy.constants import fold
from minidx.mypy.notes import note_on
from minidx.mypy.reading import definer, full_name, instance_of, is_ours, shape_of
from minidx.mypy.sketches import has_unknown
from minidx.mypy.syntax import origin
from minidx.shapes import NestedShape, is_known


class _StatedLoss(Loss, abstract=True):
    """A user's loss, known only by its name and the shape of its target."""

    name: str
    shape: NestedShape

    def target_shape(self, output_shape: NestedShape) -> NestedShape:
        return self.shape

    def __repr__(self) -> str:
        return f"`{self.name}`"


def _loss_call(expr: nodes.Expression, api: TypeChecker) -> object:
    """The description of a built-in loss with constant arguments, a constant, or else `...`."""
    call = origin(expr, api)
    if not isinstance(call, nodes.CallExpr) or has_star(call):
        return fold(expr, api)
    info = getattr(call.callee, "node", None)
    if not isinstance(info, nodes.TypeInfo) or not is_ours(info):
        return fold(expr, api)
    values = [(n, _loss_call(arg, api)) for n, arg in zip(call.arg_names, call.args, strict=True)]
    args, keywords = [v for name, v in values if not name], {k: v for k, v in values if k}
    return ... if has_unknown(tuple(values)) else [info.name, args, keywords]


def _is_users_formula(info: nodes.TypeInfo) -> bool:
    """Whether the class is a user's, and takes nothing from a built-in loss."""
    ours = [c.fullname for c in info.mro if c.fullname.startswith("minidx.")]
    return ours[:1] == [tensors.LOSS] and info.fullname not in ours


def _note_for(ctx: Call, gives: NestedShape | None) -> str | None:
    """Describe the call's loss. A user's own is run on the net's output, which checks it."""
    if (given := argument(ctx, "loss")) is None:
        return None
    api, loss = checker(ctx), instance_of(given[1])
    if isinstance(found := _loss_call(given[0], api), list):
        return repr(found)
    if not (loss and _is_users_formula(loss.type) and is_known(gives)):
        return None
    shape = tensors.check_loss(loss, gives, given[0], api)
    has_labels = definer(loss, "target_classes") != tensors.LOSS
    return None if shape is None or has_labels else repr(["", [loss.type.name, shape], {}])


def _build_loss(described: Any) -> Any:
    if not isinstance(described, list):
        return described
    name, args, keywords = described
    cls = REGISTRY[name] if name else _StatedLoss
    return cls(*map(_build_loss, args), **{key: _build_loss(v) for key, v in keywords.items()})


def trainer_hook(ctx: FunctionContext) -> Type:
    """Note the trainer's loss on its type."""
    made = instance_of(ctx.default_return_type)
    if made is None:
        return ctx.default_return_type
    note = _note_for(ctx, shape_of(made.args[1]))
    return writing.result(made, note, ctx.context, checker(ctx))


def loss_of(ctx: MethodContext, gives: NestedShape) -> Loss | None:
    """The loss that a model's method is given, or that of the trainer whose method is called."""
    if is_named_instance(ctx.type, full_name(Model)):
        note = _note_for(ctx, gives)
    else:
        note = note_on(ctx.type, receiver(ctx.context), checker(ctx))
    return _build_loss(ast.literal_eval(note)) if note else None

"""Maps a layer's position, such as 2.inner.0, to the expression where its error is reported."""

from __future__ import annotations

from collections.abc import Sequence

from mypy.nodes import ARG_POS, CallExpr, Expression, OpExpr, RefExpr

from minidx.layers.base import AnyLayer
from minidx.layers.sequential import Sequential
from minidx.mypy.reading import INPUT, Member

Position = tuple[int | str, ...]


def offending_argument(call: CallExpr, position: Position, members: Sequence[Member]) -> Expression:
    """The expression to blame when constructing a container of `members` fails."""
    layers = [member.sketch.layer for member in members if not member.is_a(INPUT)]
    if position and isinstance(index := position[0], int) and index < len(layers):
        return offender(call.args[index - len(layers)], position[1:], layers[index])
    return call


def offender(expr: Expression, position: Position, layer: AnyLayer) -> Expression:
    """The innermost subexpression that builds the layer at `position`. `expr` builds `layer`."""
    if not position:
        return expr
    parts = [part for _, part in layer._parts()]
    inner = getattr(layer, "inner", None)
    if isinstance(expr, CallExpr):
        is_constructor = isinstance(expr.callee, RefExpr) and expr.callee.fullname.endswith(
            f".{type(layer).__name__}"
        )
        if is_constructor and inner and expr.arg_kinds[0] == ARG_POS:
            return offender(expr.args[0], position[position[0] == "inner" :], inner)
        if is_constructor and parts and isinstance(index := position[0], int):
            return offender(expr.args[index - len(parts)], position[1:], parts[index])
    elif isinstance(layer, Sequential) and isinstance(index := position[0], int):
        for _ in parts[index + 1 :]:
            if not isinstance(expr, OpExpr):
                return expr
            expr = expr.left
        if isinstance(expr, OpExpr):
            return offender(expr.right, position[1:], parts[index])
    return expr

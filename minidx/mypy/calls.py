"""Helpers that read the call which a hook is given."""

from mypy import nodes
from mypy.errorcodes import ErrorCode
from mypy.plugin import FunctionContext, MethodContext
from mypy.types import Type

SHAPE = ErrorCode("shape", "Check that the layers and arrays of a minidx net fit", "General")

Call = FunctionContext | MethodContext
Argument = tuple[nodes.Expression, Type]


def argument(ctx: Call, name: str) -> Argument | None:
    index = ctx.callee_arg_names.index(name) if name in ctx.callee_arg_names else None
    if index is None or not ctx.args[index] or ctx.arg_kinds[index][0].is_star():
        return None
    return ctx.args[index][0], ctx.arg_types[index][0]


def receiver(call: nodes.Context) -> nodes.Expression | None:
    """The expression whose method or operator `call` calls."""
    if isinstance(call, nodes.OpExpr):
        return call.left
    if isinstance(call, nodes.CallExpr) and isinstance(call.callee, nodes.MemberExpr):
        return call.callee.expr
    return None

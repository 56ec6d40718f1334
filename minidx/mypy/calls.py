"""Helpers that read the call which a hook is given."""

from typing import cast

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.errorcodes import ErrorCode
from mypy.plugin import AttributeContext, FunctionContext, FunctionSigContext, MethodContext
from mypy.types import Type

SHAPE = ErrorCode("shape", "Check that the layers and arrays of a minidx net fit", "General")

Call = FunctionContext | MethodContext
Argument = tuple[nodes.Expression, Type]


def checker(ctx: Call | AttributeContext | FunctionSigContext) -> TypeChecker:
    """mypy's interface for plugins has neither the module's tree nor the scopes around a call."""
    return cast(TypeChecker, ctx.api)


def default_type(ctx: Call | AttributeContext) -> Type:
    return ctx.default_attr_type if isinstance(ctx, AttributeContext) else ctx.default_return_type


def has_star(call: nodes.CallExpr) -> bool:
    return any(kind.is_star() for kind in call.arg_kinds)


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

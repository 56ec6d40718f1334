"""`Plus` and `Times` in users' annotations, and in the calls of functions that have them."""

from mypy.plugin import AnalyzeTypeContext, FunctionContext, FunctionSigContext
from mypy.types import CallableType, Type

from minidx.mypy import writing
from minidx.mypy.calls import SHAPE, checker
from minidx.mypy.symbols import ANY, PLUS, TIMES, evaluated, with_any_for


def analyze_type(name: str, ctx: AnalyzeTypeContext) -> Type:
    """Analyze `Plus[...]` or `Times[...]` into a canonical form, so equal sizes are equal types."""
    if len(ctx.type.args) != 2:
        ctx.api.fail(f"{ctx.type.name} takes two sizes", ctx.context, code=SHAPE)
        return ANY
    written = ctx.api.named_type(name, [*map(ctx.api.analyze_type, ctx.type.args)])
    return evaluated(written, ctx.api.named_type)


def loosen_signature(ctx: FunctionSigContext) -> CallableType:
    """mypy can't infer `N` from a `Times[Literal[2], N]`, so any size fits such a parameter."""
    formals = [with_any_for(t, PLUS, TIMES) for t in ctx.default_signature.arg_types]
    return ctx.default_signature.copy_modified(arg_types=formals)


def simplify_result(ctx: FunctionContext) -> Type:
    return writing.simplified(ctx.default_return_type, checker(ctx))

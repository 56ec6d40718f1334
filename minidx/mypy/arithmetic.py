"""`Plus` and `Times` in users' annotations, and in the calls of functions that have them."""

import functools
from typing import cast

from mypy.checker import TypeChecker
from mypy.plugin import AnalyzeTypeContext, FunctionContext, FunctionSigContext
from mypy.types import CallableType, Instance, Type

from minidx.mypy import writing
from minidx.mypy.calls import SHAPE
from minidx.mypy.reading import ANY
from minidx.mypy.symbols import PLUS, TIMES, Simplifier
from minidx.mypy.writing import instance


def analyze_type(name: str, ctx: AnalyzeTypeContext) -> Type:
    """Analyze `Plus[...]` or `Times[...]` into a canonical form, so equal sizes are equal types."""
    if len(ctx.type.args) != 2:
        ctx.api.fail(f"{ctx.type.name} takes two sizes", ctx.context, code=SHAPE)
        return ANY
    written = ctx.api.named_type(name, [*map(ctx.api.analyze_type, ctx.type.args)])
    return written.accept(Simplifier(ctx.api.named_type, lambda kept: kept))


def loosen_signature(ctx: FunctionSigContext) -> CallableType:
    """mypy can't infer `N` from a `Times[Literal[2], N]`, so any size fits such a parameter."""
    named = functools.partial(instance, api=cast(TypeChecker, ctx.api))

    class Opener(Simplifier):
        def visit_instance(self, t: Instance) -> Type:
            return ANY if t.type.fullname in (PLUS, TIMES) else super().visit_instance(t)

    opener, signature = Opener(named, lambda _: ANY), ctx.default_signature
    return signature.copy_modified(arg_types=[t.accept(opener) for t in signature.arg_types])


def simplify_result(ctx: FunctionContext) -> Type:
    return writing.simplified(ctx.default_return_type, cast(TypeChecker, ctx.api))

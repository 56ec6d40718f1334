"""The hooks that check functions on tensors, and calls of them.

mypy has no hook for a function's body. So the first op that it meets in a function checks it all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.plugin import AttributeContext, FunctionSigContext, MethodSigContext
from mypy.server.subexpr import get_subexpressions
from mypy.types import CallableType, Instance, TupleType, Type

from minidx.compiler.graph.tensor import Tensor
from minidx.losses import Loss
from minidx.mypy import writing
from minidx.mypy.arrays import shapes_of_array
from minidx.mypy.bodies import Body, Object, compiled_function
from minidx.mypy.calls import SHAPE, Argument, Call, receiver
from minidx.mypy.interpreter import UNKNOWN, Function, is_known
from minidx.mypy.reading import ANY, definer, full_name
from minidx.mypy.signatures import TENSOR, known_shape, pattern_of, tensors
from minidx.mypy.symbols import SizeTranslator
from minidx.mypy.syntax import fold
from minidx.shapes import NestedShape, is_tuple
from minidx.shapes.unknowns import only_sizes

LOSS = full_name(Loss)

# The function that was checked last, the expression that set that off, and the revealed types.
_last: list[tuple[nodes.FuncItem, nodes.Context, dict[nodes.Context, Type]]] = []


def _report(body: Body, api: TypeChecker) -> None:
    # mypy may be trying an overload or an operator, and would take these errors for its failure.
    watchers, api.errors._watchers = api.errors._watchers, []
    try:
        for where, message in body.errors.values():
            api.fail(message, where, code=SHAPE)
    finally:
        api.errors._watchers = watchers


def _type_of(value: Any, api: TypeChecker) -> Type | None:
    if isinstance(value, tuple) and is_tuple(known_shape(value)):
        return TupleType([_type_of(x, api) or ANY for x in value], writing.any_tuple(api))
    if not isinstance(value, Tensor):
        return None
    sizes = [writing.exact_size_type(n, api) or ANY for n in value.shape]
    return writing.instance(TENSOR, [TupleType(sizes, writing.any_tuple(api))], api)


def _revealed(node: nodes.FuncItem, body: Body, api: TypeChecker) -> dict[nodes.Context, Type]:
    """Only `reveal_type` and `assert_type` see shapes: a variable may hold several in turn."""
    types: dict[nodes.Context, Type] = {}
    for call in (e for e in get_subexpressions(node) if isinstance(e, nodes.CallExpr)):
        asking = call.analyzed
        is_asking = isinstance(asking, nodes.RevealExpr | nodes.AssertTypeExpr) and call.args
        if is_asking and (typ := _type_of(body.found.get(call.args[0]), api)):
            types[call.args[0]] = typ
            if isinstance(call.args[0], nodes.NameExpr):
                cast(nodes.RevealExpr, asking).expr = nodes.TempNode(typ, context=call.args[0])
    return types


def _is_on_tensors(node: object) -> bool:
    if not isinstance(node, nodes.FuncItem):
        return False
    return (node.name == "forward" and bool(node.info)) or TENSOR in str(node.type)


def check_body(ctx: Call | AttributeContext, default: Type) -> Type:
    """Check the function around an expression, and give the expression's type."""
    api = cast(TypeChecker, ctx.api)
    if _last and _last[0][0] in api.scope.stack and _last[0][1] is not ctx.context:
        return _last[0][2].get(ctx.context, default)
    node = cast(nodes.FuncItem | None, next(filter(_is_on_tensors, api.scope.stack), None))
    if node is None:
        return default
    _last[:] = [(node, ctx.context, types := dict[nodes.Context, Type]())]
    with only_sizes():
        (body := Body(api)).check(node)
    _report(body, api)
    types |= _revealed(node, body, api)
    return types.get(ctx.context, default)


def body_hook(ctx: Call) -> Type:
    return check_body(ctx, ctx.default_return_type)


def attribute_hook(ctx: AttributeContext) -> Type:
    return check_body(ctx, ctx.default_attr_type)


def states_shapes(typ: Type | None) -> bool:
    if not isinstance(typ, CallableType):
        return False
    return any(pattern_of(t) is not None for t in (*typ.arg_types, typ.ret_type))


class _WithoutShapes(SizeTranslator):
    def visit_instance(self, t: Instance) -> Type:
        is_tensor = t.type.fullname == TENSOR
        return (
            t.copy_modified(args=[t.type.defn.type_vars[0].default])
            if is_tensor
            else super().visit_instance(t)
        )


def signature_hook(ctx: FunctionSigContext | MethodSigContext) -> CallableType:
    """Hide a helper's shapes from mypy, since they are checked with the body around the call."""
    signature = ctx.default_signature
    return (
        cast(CallableType, signature.accept(_WithoutShapes()))
        if states_shapes(signature)
        else signature
    )


def _ran(where: nodes.Context, api: TypeChecker, call: Callable[[Body], Any]) -> Any:
    body = Body(api)
    body.call = where
    with only_sizes():
        found = body.attempt(where, lambda: call(body))
    _report(body, api)
    return found


def _row(given: Argument, api: TypeChecker) -> Any:
    """What a compiled function sees of an argument."""
    if isinstance(expr := given[0], nodes.TupleExpr):
        return tuple(_row((item, api.lookup_type(item)), api) for item in expr.items)
    if isinstance(constant := fold(expr, api), bool | str | None):
        return constant
    shapes = shapes_of_array(*given, api)
    return (
        tensors(shapes[0][1:])
        if len(shapes) == 1
        else tensors(())
        if isinstance(constant, int | float)
        else UNKNOWN
    )


def compiled_call_hook(ctx: Call) -> Type:
    """Check a compiled function on the shapes of the arrays that it is called with."""
    api, call = cast(TypeChecker, ctx.api), ctx.context
    if not isinstance(call, nodes.CallExpr) or any(kind.is_star() for kind in call.arg_kinds):
        return ctx.default_return_type
    is_fit = "epochs" in ctx.callee_arg_names
    node = compiled_function(receiver(call) if is_fit else call.callee, api)
    if node and not any(map(_is_on_tensors, api.scope.stack)):
        rows = [
            (name, _row((x, api.lookup_type(x)), api))
            for name, x in zip(call.arg_names, call.args, strict=True)
        ]
        keywords = {name: x for name, x in rows if name and not is_fit}
        _ran(
            call,
            api,
            lambda body: Function(body, node)(*(x for name, x in rows if not name), **keywords),
        )
    return body_hook(ctx)


def check_loss(
    loss: Instance, gives: NestedShape, where: nodes.Context, api: TypeChecker
) -> NestedShape | None:
    """Run a user's loss on a net's output, and give the shape of its target if that is known."""

    def target_shape(body: Body) -> Any:
        own = Object(loss)
        is_stated = definer(loss, "target_shape") != LOSS
        if is_known(shape := body.member(own, "target_shape")(gives) if is_stated else gives):
            body.call = where
            body.member(own, "forward")(tensors(gives), tensors(shape))
        return shape

    return found if is_known(found := _ran(where, api, target_shape)) else None

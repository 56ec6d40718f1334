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
from mypy.types import CallableType, Instance, Type

from minidx.compiler.graph.tensor import Tensor
from minidx.losses import Loss
from minidx.mypy import writing
from minidx.mypy.arrays import shapes_of_array
from minidx.mypy.bodies import Body, Object, compiled_function
from minidx.mypy.calls import SHAPE, Argument, Call, checker, default_type, has_star, receiver
from minidx.mypy.constants import fold
from minidx.mypy.interpreter import UNKNOWN, Function, has_value
from minidx.mypy.reading import definer, full_name
from minidx.mypy.signatures import TENSOR, blank_tensors, known_shape, pattern_of
from minidx.mypy.symbols import ANY, replaced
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
        return writing.tuple_type([_type_of(x, api) or ANY for x in value], api)
    if not isinstance(value, Tensor):
        return None
    sizes = [writing.exact_size_type(n, api) or ANY for n in value.shape]
    return writing.instance(TENSOR, [writing.tuple_type(sizes, api)], api)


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


def _function_around(api: TypeChecker) -> nodes.FuncItem | None:
    """The outermost function on tensors that mypy is inside."""
    for node in api.scope.stack:
        if isinstance(node, nodes.FuncItem):
            is_forward = node.name == "forward" and bool(node.info)
            if is_forward or TENSOR in str(node.type):
                return node
    return None


def body_hook(ctx: Call | AttributeContext) -> Type:
    """Check the function around an expression, and give the expression's type."""
    api, default = checker(ctx), default_type(ctx)
    for node, trigger, revealed in _last:
        if node in api.scope.stack and trigger is not ctx.context:
            return revealed.get(ctx.context, default)
    if (function := _function_around(api)) is None:
        return default
    revealed = {}
    _last[:] = [(function, ctx.context, revealed)]
    body = Body(api)
    with only_sizes():
        body.check(function)
    _report(body, api)
    revealed |= _revealed(function, body, api)
    return revealed.get(ctx.context, default)


def states_shapes(typ: Type | None) -> bool:
    if not isinstance(typ, CallableType):
        return False
    return any(pattern_of(t) is not None for t in (*typ.arg_types, typ.ret_type))


def _without_shape(t: Instance) -> Type | None:
    if t.type.fullname != TENSOR:
        return None
    return t.copy_modified(args=[t.type.defn.type_vars[0].default])


def signature_hook(ctx: FunctionSigContext | MethodSigContext) -> CallableType:
    """Hide a helper's shapes from mypy, since they are checked with the body around the call."""
    if not states_shapes(ctx.default_signature):
        return ctx.default_signature
    return cast(CallableType, replaced(ctx.default_signature, _without_shape))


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
    if len(shapes) == 1:
        return blank_tensors(shapes[0][1:])
    return blank_tensors(()) if isinstance(constant, int | float) else UNKNOWN


def compiled_call_hook(ctx: Call) -> Type:
    """Check a compiled function on the shapes of the arrays that it is called with."""
    api, call = checker(ctx), ctx.context
    if not isinstance(call, nodes.CallExpr) or has_star(call):
        return ctx.default_return_type
    is_fit = "epochs" in ctx.callee_arg_names
    node = compiled_function(receiver(call) if is_fit else call.callee, api)
    if node and not _function_around(api):
        rows = [_row((x, api.lookup_type(x)), api) for x in call.args]
        named = list(zip(call.arg_names, rows, strict=True))
        args = [x for name, x in named if not name]
        keywords = {name: x for name, x in named if name and not is_fit}
        _ran(call, api, lambda body: Function(body, node)(*args, **keywords))
    return body_hook(ctx)


def check_loss(
    loss: Instance, gives: NestedShape, where: nodes.Context, api: TypeChecker
) -> NestedShape | None:
    """Run a user's loss on a net's output, and give the shape of its target if that is known."""

    def target_shape(body: Body) -> Any:
        own = Object(loss)
        is_stated = definer(loss, "target_shape") != LOSS
        shape = body.member(own, "target_shape")(gives) if is_stated else gives
        if has_value(shape):
            body.call = where
            body.member(own, "forward")(blank_tensors(gives), blank_tensors(shape))
        return shape

    return found if has_value(found := _ran(where, api, target_shape)) else None

"""The values of constant expressions."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.nodes import Expression, NameExpr, RefExpr, Var
from mypy.types import (
    Instance,
    LiteralType,
    NoneType,
    TupleType,
    Type,
    get_proper_type,
    is_named_instance,
)

from minidx.mypy.symbols import polynomial_of
from minidx.mypy.syntax import bindings
from minidx.shapes.polynomials import Polynomial
from minidx.shapes.symbols import Symbol

_KEYWORDS = {"builtins.True": True, "builtins.False": False, "builtins.None": None}
ARITHMETIC: dict[str, Callable[[Any, Any], object]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
    ">>": operator.rshift,
}
_FUNCTIONS: dict[str, Callable[..., object]] = {"builtins.min": min, "builtins.max": max}
_EXACT = (operator.add, operator.sub, operator.mul)
_LARGEST = 2**63


def literal(typ: Type | None) -> object:
    """The one value that a type has, or `...`."""
    typ = get_proper_type(typ)
    if isinstance(typ, Instance):
        typ = typ.last_known_value
    if isinstance(typ, TupleType) and typ.partial_fallback.type.fullname == "builtins.tuple":
        is_fixed = all(isinstance(get_proper_type(i), Instance | LiteralType) for i in typ.items)
        return tuple(map(literal, typ.items)) if is_fixed else ...
    if isinstance(typ, LiteralType) and not typ.is_enum_literal():
        return typ.value
    return None if isinstance(typ, NoneType) else ...


def _parameter(var: Var, api: TypeChecker) -> object:
    """A symbol for a variable with a symbolic size type, or an `int` parameter never reassigned."""
    if var.type and (size := polynomial_of(var.type)) and size.variables:
        return Symbol(size)
    functions = (node for node in api.scope.stack if isinstance(node, nodes.FuncItem))
    is_argument = any(given.variable is var for f in functions for given in f.arguments)
    is_fixed = is_argument and not bindings(api).is_assigned(var)
    if is_fixed and var.type and is_named_instance(var.type, "builtins.int"):
        return Symbol(Polynomial.of(f"{var.name}@{var.line}"))
    return ...


def fold(expr: Expression, api: TypeChecker, *, symbols: bool = False) -> object:
    """Constant folding: the value of `expr`, with `...` for any part that is not constant. With
    `symbols`, a part that is made of named sizes is a `Symbol`."""
    folded: dict[Expression, object] = {}

    def value(expr: Expression) -> object:
        if expr not in folded:
            folded[expr] = ...  # ends a cycle of names
            folded[expr] = computed(expr)
        return folded[expr]

    def computed(expr: Expression) -> object:
        match expr:
            case nodes.IntExpr() | nodes.FloatExpr() | nodes.StrExpr():
                return expr.value
            case nodes.TupleExpr() if not any(isinstance(i, nodes.StarExpr) for i in expr.items):
                return tuple(map(value, expr.items))
            case nodes.UnaryExpr(op="-"):
                return _applied(operator.neg, value(expr.expr))
            case nodes.OpExpr() if expr.op in ARITHMETIC:
                left, right = value(expr.left), value(expr.right)
                is_huge = expr.op in ("**", "<<") and isinstance(right, int) and right > 63
                return ... if is_huge else _applied(ARITHMETIC[expr.op], left, right)
            case nodes.CallExpr(callee=RefExpr(fullname=name)) if name in _FUNCTIONS:
                if set(expr.arg_kinds) == {nodes.ARG_POS}:
                    return _applied(_FUNCTIONS[name], *map(value, expr.args))
            case nodes.IndexExpr():
                items, index = value(expr.base), value(expr.index)
                if isinstance(items, tuple) and isinstance(index, int):
                    return items[index] if -len(items) <= index < len(items) else ...
            case RefExpr() if expr.fullname in _KEYWORDS:
                return _KEYWORDS[expr.fullname]
            case RefExpr(node=Var() as var):
                if var.is_final and var.final_value is not None:
                    return var.final_value
                if (bound := bindings(api).value_of(expr)) is not None:
                    return value(bound)
                if symbols and literal(var.type) is ... and isinstance(expr, NameExpr):
                    return _parameter(var, api)
                return literal(var.type)
        return literal(api.lookup_type_or_none(expr))

    return value(expr)


def _applied(function: Callable[..., object], *operands: object) -> object:
    if function in _EXACT and {*map(type, operands)} in ({Symbol}, {Symbol, int}):
        return function(*operands)
    if all(isinstance(operand, int | float) for operand in operands):
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            result = function(*operands)
            if isinstance(result, int | float) and abs(result) < _LARGEST:
                return result
    return ...

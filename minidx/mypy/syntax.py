"""Facts from the syntax tree that mypy's types omit: constant values and assignments."""

from __future__ import annotations

import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.nodes import Expression, NameExpr, RefExpr, Var
from mypy.patterns import Pattern
from mypy.server.subexpr import get_subexpressions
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
from minidx.shapes.polynomials import Polynomial
from minidx.shapes.symbols import Symbol

_BODIES = ("defs", "body", "bodies", "else_body", "handlers", "finally_body", "func", "impl")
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


def _statements(node: object) -> Iterator[object]:
    if isinstance(node, list):
        for member in node:
            yield from _statements(member)
    elif isinstance(node, nodes.Statement | nodes.MypyFile):
        yield node
        for name in _BODIES:
            yield from _statements(getattr(node, name, None))


def _targets(target: object) -> Iterator[RefExpr]:
    if isinstance(target, RefExpr):
        yield target
    elif isinstance(target, Pattern):
        yield from _targets(get_subexpressions(target))
    elif isinstance(target, nodes.StarExpr):
        yield from _targets(target.expr)
    elif isinstance(target, list | nodes.TupleExpr | nodes.ListExpr):
        for member in target if isinstance(target, list) else target.items:
            yield from _targets(member)


def name_of(expr: object) -> str | None:
    """The name under which a variable or an attribute was defined."""
    if not isinstance(expr, NameExpr | nodes.MemberExpr):
        return None
    return expr.node.name if isinstance(expr.node, Var) else expr.name


def _key(target: RefExpr) -> object:
    """Attributes are keyed by name alone, since the syntax doesn't say which object is assigned."""
    return target.node if target.kind in (nodes.LDEF, nodes.GDEF) else name_of(target)


class Bindings:
    """The assignments of one module. `collected` holds the items of its lists, sets and dicts."""

    def __init__(self, tree: nodes.MypyFile) -> None:
        self.source = tree.defs
        self._values: dict[object, list[object]] = defaultdict(list)
        self._defined: dict[object, tuple[RefExpr, bool]] = {}
        self.collected: set[object] = set()
        for expr in get_subexpressions(tree):
            if isinstance(expr, nodes.AssignmentExpr):
                self._values[expr.target.node].append(None)
            elif isinstance(expr, nodes.ListExpr | nodes.SetExpr):
                self.collected.update(expr.items)
            elif isinstance(expr, nodes.DictExpr):
                self.collected.update(value for _, value in expr.items)
        for statement in _statements(tree):
            value = getattr(statement, "rvalue", None)
            if isinstance(statement, nodes.OperatorAssignmentStmt):
                value = statement
            for name in ("lvalues", "lvalue", "index", "target", "patterns"):
                for target in _targets(getattr(statement, name, None)):
                    self._values[_key(target)].append(value)
            if isinstance(statement, nodes.AssignmentStmt):
                first = statement.lvalues[0]
                if isinstance(first, RefExpr) and first.is_new_def:
                    self._defined[value] = first, statement.unanalyzed_type is None

    def defined_by(self, expr: object) -> tuple[str | None, list[object]]:
        """The unannotated name that `expr` defines, if any, and the later values of that name."""
        target, is_inferred = self._defined.get(expr, (None, False))
        if target is None:
            return None, []
        later = [value for value in self._values[_key(target)] if value is not expr]
        return name_of(target) if is_inferred or not later else None, later

    def is_assigned(self, var: Var) -> bool:
        return bool(self._values.get(var))

    def value_of(self, expr: Expression) -> Expression | None:
        """The one expression that the variable `expr` is ever bound to."""
        values = self._values.get(expr.node, []) if isinstance(expr, NameExpr) else []
        if len(values) == 1 and values[0] in self._defined and isinstance(values[0], Expression):
            return values[0]
        return None

    def unpacked_from(self, expr: Expression) -> object:
        """The one expression that the variable `expr` is ever bound to, or to a member of."""
        values = self._values.get(expr.node, []) if isinstance(expr, NameExpr) else []
        return values[0] if len(values) == 1 else None

    def origins(self, expr: Expression) -> Iterator[Expression]:
        """`expr`, then each expression that it is an alias of."""
        seen = [expr]
        while (value := self.value_of(seen[-1])) is not None and value not in seen:
            seen.append(value)
        return iter(seen)


_last: list[Bindings] = []


def bindings(api: TypeChecker) -> Bindings:
    if not _last or _last[0].source is not api.tree.defs:
        _last[:] = [Bindings(api.tree)]
    return _last[0]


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

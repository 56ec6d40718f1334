"""Runs a function's source on what is known of its values, as a partial evaluator does.

Values are real Python objects, or `UNKNOWN`. So a call of an op is that op, on tensors whose sizes
are symbols, and its errors are the run-time errors.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mypy import nodes
from mypy.nodes import Expression
from mypy.server.subexpr import get_subexpressions
from mypy.types import Type

from minidx.compiler.graph.tensor import Tensor, zeros
from minidx.errors import MinidxError, ShapeError
from minidx.mypy.constants import ARITHMETIC
from minidx.mypy.sketches import Sketch
from minidx.shapes.symbols import Symbol, opaque
from minidx.shapes.unknowns import Undecided, explore

UNKNOWN: Any = object()
FLAG: Any = object()
"""A bool that says nothing about sizes, so the code must be right for both of its values."""

_OPERATORS = ARITHMETIC | {"@": operator.matmul, "&": operator.and_, "|": operator.or_}
_OPERATORS |= {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATORS |= {"==": operator.eq, "!=": operator.ne, "is": operator.is_, "is not": operator.is_not}
_MOST_ITEMS, _MOST_STEPS = 64, 20_000
# The steps to check of a loop whose length is not known. Each starts from all the states before it.
_LOOP_STEPS = 3


def has_value(value: object) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return all(map(has_value, value))
    return value is not UNKNOWN and value is not FLAG


def merged(a: Any, b: Any) -> Any:
    """What is known of a value that is one of these two."""
    if a is b:
        return a
    if type(a) is not type(b):
        return UNKNOWN
    if isinstance(a, Tensor) and len(a.shape) == len(b.shape):
        return zeros(tuple(opaque() if n is UNKNOWN else n for n in merged(a.shape, b.shape)))
    if isinstance(a, tuple | list) and len(a) == len(b):
        return type(a)(map(merged, a, b))
    if isinstance(a, Symbol):
        return a if a.polynomial == b.polynomial else UNKNOWN
    if type(a) is float:
        return math.nan
    return a if type(a) in (int, str) and a == b else UNKNOWN


@dataclass(frozen=True)
class NumpyArray:
    """It counts only as an operand of ops and of tensors."""

    tensor: Tensor


def operand(value: Any) -> Any:
    return value.tensor if isinstance(value, NumpyArray) else value


@dataclass(frozen=True, eq=False)
class Function:
    """A function of the program. An op may call it, as `scan` calls its step."""

    interpreter: Interpreter
    node: nodes.FuncItem
    bound: tuple[object, ...] = ()
    variables: ChainMap[object, Any] | None = None  # those of the function around it

    def __call__(self, *args: object, **keywords: object) -> Any:
        return self.interpreter.apply(self, [*self.bound, *args], keywords)


class Interpreter:
    """`found` has each expression's value, and `errors` the first mistake in each line.

    A subclass says what outer names, attributes, annotations and calls mean.
    """

    def __init__(self) -> None:
        self.found: dict[Expression, object] = {}
        self.errors: dict[int, tuple[nodes.Context, str]] = {}
        self.call: nodes.Context = nodes.Context()
        # Under a condition on sizes, what fails in general may be right.
        self.is_sure, self.is_optional = True, False
        self._variables = ChainMap[object, Any]()
        self._returned: dict[nodes.FuncItem, list[tuple[nodes.ReturnStmt, Any]]] = {}
        self._blamed: nodes.Context | None = None
        self._steps = 0

    def outer(self, expr: nodes.RefExpr) -> Any:
        raise NotImplementedError

    def member(self, owner: Any, name: str) -> Any:
        raise NotImplementedError

    def annotated(self, value: Any, typ: Type, statement: nodes.AssignmentStmt) -> Any:
        raise NotImplementedError

    def apply(self, function: Function, args: list[Any], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def escaped(self, *values: Any) -> None:
        """Code that is not followed has these values, and may change them."""
        for value in values:
            if isinstance(value, list):
                value.append(UNKNOWN)

    def fail(self, where: nodes.Context, message: str) -> Any:
        if self.is_sure:
            where = self._blamed or where
            self.errors.setdefault(where.line, (where, message))
        return UNKNOWN

    def attempt(self, where: nodes.Context, function: Callable[[], Any]) -> Any:
        """The result of `function`, for any answers to its questions about symbols."""
        try:
            results = explore(function)
        except ShapeError as error:
            return self.fail(where, str(error))
        except (Undecided, MinidxError, ArithmeticError, AttributeError, LookupError):
            return UNKNOWN
        return functools.reduce(merged, results)

    def run(
        self, function: Function, values: dict[str, Any], blamed: nodes.Context | None
    ) -> list[tuple[nodes.ReturnStmt, Any]]:
        """The values that a function returns. Its mistakes are reported at `blamed`, if given."""
        if (node := function.node) in self._returned:
            raise Undecided  # recursion
        state = self._variables, self._blamed, self.is_sure, self.is_optional
        own: dict[object, Any] = {a.variable: values[a.variable.name] for a in node.arguments}
        around = [] if function.variables is None else function.variables.maps
        self._variables = ChainMap(own, *around)
        self._returned[node], self._blamed = [], self._blamed or blamed
        try:
            self._block(node.body.body)
            return self._returned[node]
        finally:
            del self._returned[node]
            self._variables, self._blamed, self.is_sure, self.is_optional = state

    def _block(self, statements: Sequence[nodes.Statement]) -> bool:
        """Whether control can reach its end."""
        return all(map(self._statement, statements))

    def _statement(self, node: nodes.Statement) -> bool:
        match node:
            case nodes.AssignmentStmt():
                value = self.value(node.rvalue)
                if node.unanalyzed_type and node.type:
                    value = self.annotated(value, node.type, node)
                for target in node.lvalues:
                    self._assign(target, value)
            case nodes.OperatorAssignmentStmt():
                old, new = self.value(node.lvalue), self.value(node.rvalue)
                self.escaped(old)
                self._assign(node.lvalue, self._operation(node, node.op, old, new))
            case nodes.ExpressionStmt():
                self.value(node.expr)
            case nodes.FuncDef():
                self._variables[node] = Function(self, node, (), self._variables)
            case nodes.ReturnStmt():
                value = self.value(node.expr) if node.expr else None
                [*self._returned.values()][-1].append((node, value if self.is_sure else UNKNOWN))
                return False
            case nodes.RaiseStmt():
                return False
            case nodes.AssertStmt():
                self.is_sure &= self._truth(node.expr) is not UNKNOWN
            case nodes.IfStmt():
                blocks = node.body[0].body, node.else_body.body if node.else_body else []
                ways = (functools.partial(self._block, block) for block in blocks)
                return self._either(self._truth(node.expr[0]), *ways) is not False
            case nodes.ForStmt() if not node.else_body:
                items = self._items(self.value(node.expr))
                return self._loop(node.index, items, lambda: self._block(node.body.body))
            case nodes.WithStmt() if not any(node.target):
                return self._block(node.body.body)
            case nodes.PassStmt() | nodes.Import() | nodes.ImportFrom():
                pass
            case _:
                raise Undecided
        return True

    def _either(self, truth: Any, *ways: Callable[[], Any]) -> Any:
        """The first of two ways, the second, or both. A block that gives `False` has left."""
        if isinstance(truth, bool):
            return ways[not truth]()
        variables, was_sure, was_optional = self._variables.maps[0], self.is_sure, self.is_optional
        before, ends, stays_sure = dict(variables), [], was_sure
        for way in ways:
            self.is_sure, self.is_optional = was_sure and truth is FLAG, True
            if (result := way()) is not False:
                ends.append((result, dict(variables)))
            # What follows a way out of a test of sizes runs only for some sizes.
            stays_sure &= self.is_sure or (truth is not FLAG and result is not False)
            variables.clear()
            variables.update(before)
        self.is_sure, self.is_optional = stays_sure, was_optional or len(ends) < 2
        ends = ends or [(False, before)]
        (a, first), (b, second) = ends[0], ends[-1]
        variables.update({v: merged(first.get(v, x), x) for v, x in (first | second).items()})
        return merged(a, b)

    def _loop(
        self, target: Expression, items: list[Any] | None, body: Callable[[], object]
    ) -> bool:
        def step(item: Any) -> bool:
            self._assign(target, item)
            return body() is not False

        if items is not None:
            return all(map(step, items))
        for _ in range(_LOOP_STEPS):
            self._either(FLAG, lambda: step(UNKNOWN), lambda: True)
        return True

    def _items(self, value: Any) -> list[Any] | None:
        if isinstance(value, Tensor) and value.shape and type(count := value.shape[0]) is int:
            value = [value[0]] * min(count, _MOST_ITEMS + 1)
        if isinstance(value, list) and not has_value(value):
            return None  # it may have been changed
        is_short = isinstance(value, tuple | list | range | str) and len(value) <= _MOST_ITEMS
        return list(value) if is_short else None

    def _assign(self, target: Expression, value: Any) -> None:
        if isinstance(target, nodes.NameExpr):
            self._variables[target.node] = value
        elif isinstance(target, nodes.TupleExpr | nodes.ListExpr):
            items, count = self._items(value) or [], len(target.items)
            if len(items) != count or any(isinstance(t, nodes.StarExpr) for t in target.items):
                items = [UNKNOWN] * count
            for member, item in zip(target.items, items, strict=True):
                self._assign(member.expr if isinstance(member, nodes.StarExpr) else member, item)
        else:
            self._not_followed(target)
            self.escaped(value)

    def _truth(self, expr: Expression) -> Any:
        value = self.value(expr)
        is_plain = isinstance(value, int | str | tuple | None)
        return bool(value) if is_plain else FLAG if value is FLAG else UNKNOWN

    def _operation(self, where: nodes.Context, name: str, a: Any, b: Any) -> Any:
        if name not in _OPERATORS or not has_value((a, b)):
            return UNKNOWN
        if Tensor in (type(a), type(b)):
            return self.attempt(where, lambda: _OPERATORS[name](operand(a), operand(b)))
        kinds = {type(x) for value in (a, b) for x in (value if type(value) is tuple else [value])}
        if {type(a), type(b)} <= {Symbol, float, int} and name in ARITHMETIC:
            if name == "/" or float in kinds:
                return math.nan  # only sizes matter
        elif kinds & {Symbol, float, NumpyArray} and name not in ("+", "*"):
            return UNKNOWN
        grows = name in ("**", "<<") or type(a) in (list, tuple)
        is_huge = grows and type(b) is int and b > _MOST_ITEMS
        found = UNKNOWN if is_huge else self.attempt(where, lambda: _OPERATORS[name](a, b))
        return found if isinstance(found, int | Symbol | str | tuple | list | Sketch) else UNKNOWN

    def _all(self, exprs: Sequence[Expression]) -> list[Any] | None:
        """The values of `exprs`, or `None` if a starred one has an unknown length."""
        groups = [
            self._items(self.value(e.expr)) if isinstance(e, nodes.StarExpr) else [self.value(e)]
            for e in exprs
        ]
        return None if any(g is None for g in groups) else [x for g in groups for x in g or ()]

    def value(self, expr: Expression) -> Any:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise Undecided
        value = self._computed(expr)
        self.found[expr] = merged(self.found.get(expr, value), value)
        return value

    def _computed(self, expr: Expression) -> Any:
        match expr:
            case nodes.IntExpr() | nodes.FloatExpr() | nodes.StrExpr():
                return expr.value
            case nodes.EllipsisExpr():
                return ...
            case nodes.NameExpr() if expr.node in self._variables:
                return self._variables[expr.node]
            case nodes.RefExpr() if expr.kind is not None:
                return self.outer(expr)
            case nodes.MemberExpr():
                return self.member(self.value(expr.expr), expr.name)
            case nodes.TupleExpr() | nodes.ListExpr():
                if (items := self._all(expr.items)) is not None:
                    return items if isinstance(expr, nodes.ListExpr) else tuple(items)
            case nodes.SliceExpr():
                ends = expr.begin_index, expr.end_index, expr.stride
                return slice(*(None if end is None else self.value(end) for end in ends))
            case nodes.IndexExpr():
                base, key = self.value(expr.base), self.value(expr.index)
                is_usable = has_value(key) and (isinstance(base, tuple) or has_value(base))
                return self.attempt(expr, lambda: base[key]) if is_usable else UNKNOWN
            case nodes.UnaryExpr(op="not"):
                return not truth if isinstance(truth := self._truth(expr.expr), bool) else truth
            case nodes.UnaryExpr():
                x = self.value(expr.expr)
                return x if isinstance(x, Tensor) else self._operation(expr, expr.op, 0, x)
            case nodes.OpExpr() if expr.op not in ("and", "or"):
                return self._operation(expr, expr.op, self.value(expr.left), self.value(expr.right))
            case nodes.ComparisonExpr(operators=[name]):
                return self._operation(expr, name, *map(self.value, expr.operands))
            case nodes.ConditionalExpr():
                ways = (functools.partial(self._all, [e]) for e in (expr.if_expr, expr.else_expr))
                return self._either(self._truth(expr.cond), *ways)[0]
            case nodes.AssignmentExpr():
                self._assign(expr.target, value := self.value(expr.value))
                return value
            case nodes.LambdaExpr():
                return Function(self, expr, (), self._variables)
            case nodes.ListComprehension():
                return self._computed(expr.generator)
            case nodes.GeneratorExpr(indices=[target], sequences=[source], condlists=[[]]):
                made, items = list[Any](), self._items(self.value(source))
                self._loop(target, items, lambda: made.append(self.value(expr.left_expr)))
                return UNKNOWN if items is None else made
            case nodes.CallExpr():
                return self._call(expr)
        return self._not_followed(expr)

    def _not_followed(self, expr: Expression) -> Any:
        for inner in get_subexpressions(expr):
            if isinstance(inner, nodes.AssignmentExpr):
                self._assign(inner.target, UNKNOWN)
            elif isinstance(inner, nodes.NameExpr):
                self.escaped(self._variables.get(inner.node))
        return UNKNOWN

    def _call(self, expr: nodes.CallExpr) -> Any:
        function, keywords, placed = self.value(expr.callee), {}, list[Expression]()
        for arg, kind, name in zip(expr.args, expr.arg_kinds, expr.arg_names, strict=True):
            if name or kind == nodes.ARG_STAR2:
                keywords[name or "**"] = self.value(arg)
            else:
                placed.append(nodes.StarExpr(arg) if kind == nodes.ARG_STAR else arg)
        args = self._all(placed)
        if args is None or "**" in keywords or not callable(function):
            return self._not_followed(expr)
        self.call = expr
        return self.attempt(expr, lambda: function(*args, **keywords))

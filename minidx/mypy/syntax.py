"""What a module's names are bound to, which mypy's types omit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.nodes import Expression, NameExpr, RefExpr, Var
from mypy.patterns import Pattern
from mypy.server.subexpr import get_subexpressions
from mypy.types import Type

_BODIES = ("defs", "body", "bodies", "else_body", "handlers", "finally_body", "func", "impl")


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


def type_of_name(expr: object) -> Type | None:
    """The type of the variable or function that `expr` names."""
    return getattr(expr.node, "type", None) if isinstance(expr, RefExpr) else None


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

    def origins(self, expr: Expression) -> list[Expression]:
        """`expr`, then each expression that it is an alias of."""
        seen = [expr]
        while (value := self.value_of(seen[-1])) is not None and value not in seen:
            seen.append(value)
        return seen


_last: list[Bindings] = []


def bindings(api: TypeChecker) -> Bindings:
    if not _last or _last[0].source is not api.tree.defs:
        _last[:] = [Bindings(api.tree)]
    return _last[0]


def origin(expr: Expression, api: TypeChecker) -> Expression:
    """The expression that `expr` is an alias of, or else `expr`."""
    return bindings(api).origins(expr)[-1]

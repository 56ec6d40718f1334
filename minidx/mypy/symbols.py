"""Sizes as mypy's types, such as `N`, `Literal[4]` and `Plus[N, M]`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.join import join_type_list
from mypy.type_visitor import TypeTranslator
from mypy.types import (
    AnyType,
    CallableType,
    Instance,
    LiteralType,
    Type,
    TypeAliasType,
    TypeOfAny,
    TypeVarType,
    UnionType,
    get_proper_type,
    is_named_instance,
)

from minidx.layers import sizes
from minidx.shapes.polynomials import Polynomial

ANY = AnyType(TypeOfAny.special_form)
PLUS, TIMES = (f"{sizes.__name__}.{name}" for name in ("Plus", "Times"))
Named: TypeAlias = Callable[[str, list[Type]], Instance]
"""Makes an instance from the full name of its class, and its arguments."""


def _is_size_variable(typ: Type) -> bool:
    if not isinstance(typ := get_proper_type(typ), TypeVarType):
        return False
    bound = get_proper_type(typ.upper_bound)
    joined = join_type_list(bound.items) if isinstance(bound, UnionType) else bound
    return is_named_instance(joined, "builtins.int")


def polynomial_of(typ: Type, seen: dict[str, Type] | None = None) -> Polynomial | None:
    """The size that a type stands for. Its type variables are added to `seen`."""
    typ = get_proper_type(typ)
    if isinstance(typ, Instance) and typ.type.fullname in (PLUS, TIMES):
        a, b = (polynomial_of(argument, seen) for argument in typ.args)
        return a and b and (a + b if typ.type.fullname == PLUS else a * b)
    if isinstance(typ, TypeVarType) and _is_size_variable(typ):
        if seen is not None:
            seen[typ.name] = typ
        return Polynomial.of(typ.name)
    if isinstance(typ, Instance) and typ.last_known_value:
        typ = typ.last_known_value
    value = typ.value if isinstance(typ, LiteralType) else None
    return Polynomial.of(value) if type(value) is int else None


def type_of(polynomial: Polynomial, variables: Mapping[str, Type], named: Named) -> Type | None:
    """The canonical type of a polynomial, so that mypy sees equal sizes as equal types."""
    if not polynomial.terms or polynomial.variables - variables.keys():
        return None

    def nested(name: str, operands: list[Type]) -> Type:
        return functools.reduce(lambda a, b: named(name, [a, b]), operands)

    def product(names: tuple[str, ...], factor: int) -> Type:
        operands = [variables[name] for name in names]
        if factor != 1 or not names:
            operands.insert(0, LiteralType(factor, named("builtins.int", [])))
        return nested(TIMES, operands)

    return nested(PLUS, [product(*term) for term in polynomial.terms])


class _Replacer(TypeTranslator):
    def __init__(self, replacement: Callable[[Instance], Type | None]) -> None:
        super().__init__()
        self._replacement = replacement

    def visit_instance(self, t: Instance) -> Type:
        return self._replacement(t) or super().visit_instance(t)

    def visit_literal_type(self, t: LiteralType) -> Type:
        return t

    def visit_type_alias_type(self, t: TypeAliasType) -> Type:
        return t if t.is_recursive else get_proper_type(t).accept(self)


def replaced(typ: Type, replacement: Callable[[Instance], Type | None]) -> Type:
    """`typ` with each instance in it replaced, where `replacement` gives a type for it."""
    return typ.accept(_Replacer(replacement))


def with_any_for(typ: Type, *classes: str) -> Type:
    return replaced(typ, lambda t: ANY if t.type.fullname in classes else None)


def evaluated(typ: Type, named: Named, unknown: Type | None = None) -> Type:
    """Evaluate each `Plus` and `Times`. One with an unknown operand becomes `unknown`, or stays."""

    def canonical(t: Instance) -> Type | None:
        if t.type.fullname not in (PLUS, TIMES):
            return None
        variables: dict[str, Type] = {}
        found = polynomial_of(t, variables)
        return (found and type_of(found, variables, named)) or unknown or t

    return replaced(typ, canonical)


def has_arithmetic(typ: Type | None) -> bool:
    return f"{sizes.__name__}." in str(typ)


def signatures_around(api: TypeChecker) -> Iterator[CallableType]:
    for node in api.scope.stack:
        if isinstance(node, nodes.FuncItem) and isinstance(node.type, CallableType):
            yield node.type


def variables_in_scope(api: TypeChecker) -> dict[str, Type]:
    classes = (node.defn.type_vars for node in api.scope.stack if isinstance(node, nodes.TypeInfo))
    groups = [*classes, *(signature.variables for signature in signatures_around(api))]
    return {variable.name: variable for group in groups for variable in group}

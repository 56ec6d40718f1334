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
    CallableType,
    Instance,
    LiteralType,
    Type,
    TypeAliasType,
    TypeVarType,
    UnionType,
    get_proper_type,
    is_named_instance,
)

from minidx.layers import sizes
from minidx.shapes.polynomials import Polynomial

PLUS, TIMES = (f"{sizes.__name__}.{name}" for name in ("Plus", "Times"))
Named: TypeAlias = Callable[[str, list[Type]], Instance]
"""Makes an instance from the full name of its class, and its arguments."""


def is_size_variable(typ: Type) -> bool:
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
    if isinstance(typ, TypeVarType) and is_size_variable(typ):
        ({} if seen is None else seen)[typ.name] = typ
        return Polynomial.of(typ.name)
    typ = typ.last_known_value or typ if isinstance(typ, Instance) else typ
    value = typ.value if isinstance(typ, LiteralType) else None
    return Polynomial.of(value) if type(value) is int else None


def type_of(polynomial: Polynomial, variables: Mapping[str, Type], named: Named) -> Type | None:
    """The canonical type of a polynomial, so that mypy sees equal sizes as equal types."""
    if not polynomial.terms or polynomial.variables - variables.keys():
        return None

    def nested(name: str, operands: list[Type]) -> Type:
        return functools.reduce(lambda a, b: named(name, [a, b]), operands)

    def product(names: tuple[str, ...], factor: int) -> Type:
        number: list[Type] = [LiteralType(factor, named("builtins.int", []))]
        return nested(TIMES, number * (factor != 1 or not names) + [variables[n] for n in names])

    return nested(PLUS, [product(*term) for term in polynomial.terms])


class SizeTranslator(TypeTranslator):
    """A type translator that looks through aliases and leaves literals unchanged."""

    def visit_literal_type(self, t: LiteralType) -> Type:
        return t

    def visit_type_alias_type(self, t: TypeAliasType) -> Type:
        return t if t.is_recursive else get_proper_type(t).accept(self)


class Simplifier(SizeTranslator):
    """Evaluates each `Plus` and `Times`. One with an unknown operand is passed to `open_size`."""

    def __init__(self, named: Named, open_size: Callable[[Instance], Type]) -> None:
        super().__init__()
        self._named, self._open_size = named, open_size

    def visit_instance(self, t: Instance) -> Type:
        if t.type.fullname not in (PLUS, TIMES):
            return super().visit_instance(t)
        found = polynomial_of(t, seen := dict[str, Type]())
        return (found and type_of(found, seen, self._named)) or self._open_size(t)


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

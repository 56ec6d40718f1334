"""Matches tensors against annotations such as `Tensor[tuple[T, N]]`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from mypy.checker import TypeChecker
from mypy.types import Instance, Type, TypeVarLikeType, TypeVarType, get_proper_type

from minidx.compiler.graph.tensor import Tensor, zeros
from minidx.layers.sizes import filled
from minidx.mypy.interpreter import UNKNOWN, has_value, operand
from minidx.mypy.reading import axes, full_name, shape_of
from minidx.mypy.symbols import polynomial_of, variables_in_scope
from minidx.shapes import NestedShape, is_tuple, show, tuple_of
from minidx.shapes.nested import map_sizes
from minidx.shapes.polynomials import Polynomial
from minidx.shapes.symbols import Symbol, with_symbols
from minidx.shapes.unknowns import explore

TENSOR = full_name(Tensor)


def blank_tensors(shape: NestedShape | None) -> Any:
    """A tensor or a tuple of them, with a new symbol for each size that is not known."""
    if is_tuple(shape):
        return tuple(map(blank_tensors, shape))
    return UNKNOWN if shape is None else zeros(with_symbols(shape))


def known_shape(value: Any) -> NestedShape | None:
    if isinstance(value, tuple):
        return tuple_of(map(known_shape, value))
    return value.shape if isinstance(value := operand(value), Tensor) else None


def pattern_of(typ: Type) -> Any:
    """The shape of a tensor's annotation, or of a tuple's: polynomials, or a variable's name."""
    if members := axes(typ):
        found = tuple(map(pattern_of, members))
        return found if is_tuple(found) else None
    if not isinstance(typ := get_proper_type(typ), Instance) or typ.type.fullname != TENSOR:
        return None
    shape = get_proper_type(typ.args[0])
    return shape.name if isinstance(shape, TypeVarType) else shape_of(shape, polynomial_of)


class Sizes:
    """The values of type variables. Those in scope stand for themselves, unless they are `free`."""

    def __init__(self, api: TypeChecker, free: Iterable[TypeVarLikeType] = ()) -> None:
        own = variables_in_scope(api).items()
        self._values: dict[str, Any] = {n: Symbol(p) for n, v in own if (p := polynomial_of(v))}
        for variable in free:
            self._values.pop(variable.name, None)

    def filled(self, pattern: Any) -> NestedShape | None:
        if isinstance(pattern, str):
            return self._values.get(pattern)
        if is_tuple(pattern):
            return tuple_of(map(self.filled, pattern))
        return filled(pattern, self._values)

    def _fits(self, shape: Any, pattern: Any) -> bool:
        if shape is None or pattern is None:
            return True
        if isinstance(pattern, str):
            return True in explore(lambda: self._values.setdefault(pattern, shape) == shape)
        if isinstance(pattern, tuple) or isinstance(shape, tuple):
            is_alike = type(shape) is type(pattern) and len(shape) == len(pattern)
            return is_alike and all(map(self._fits, shape, pattern))
        self._values |= pattern.solved(shape, self._values)
        return (size := pattern.at(self._values)) is None or True in explore(lambda: size == shape)

    def fits(self, value: Any, pattern: Any) -> bool:
        """The variables that have no value yet get theirs from `value`."""
        return self._fits(known_shape(value), pattern)

    def misfit(self, value: Any, pattern: Any) -> str:
        def shown(size: Any) -> Any:
            if isinstance(size, Polynomial):
                return size.at(self._values) or Symbol(size)
            return self.filled(size)

        wanted = map_sizes(shown, pattern) if isinstance(pattern, tuple) else shown(pattern)
        return f"shape {show(wanted)}, not {show(known_shape(value))}"

    def bind(self, types: Mapping[str, Type], values: Mapping[str, Any]) -> str | None:
        """Take the variables from a call's arguments, and describe the first that doesn't fit."""
        given = [
            (name, get_proper_type(types[name]), x) for name, x in values.items() if name in types
        ]
        for _, typ, x in given:
            is_sizes = isinstance(x, int | Symbol | tuple) and has_value(x)
            if isinstance(typ, TypeVarType) and is_sizes:
                self._values.setdefault(typ.name, x)
        # A size such as `N + M` is checked only after the others have given its variables.
        for name, typ, x in given * 2:
            if not self.fits(x, pattern := pattern_of(typ)):
                return f"{name} of {self.misfit(x, pattern)}"
        return None

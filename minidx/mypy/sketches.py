"""Sketches: real layer objects, built from what the type checker knows of their arguments."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from minidx.config import REGISTRY, Config
from minidx.errors import ShapeError
from minidx.layers.base import AnyLayer
from minidx.layers.mismatch import MismatchError
from minidx.layers.sequential import Input, Sequential
from minidx.mypy.stand_ins import ANY_TUPLE, Declared, Keeping, Uncertain, possible
from minidx.shapes import NestedShape, is_tuple, tuple_of
from minidx.shapes.nested import map_leaves, map_sizes
from minidx.shapes.polynomials import Polynomial
from minidx.shapes.symbols import Symbol
from minidx.shapes.unknowns import Undecided, Unknown, choose, explore

C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Sketch:
    """A layer as the type checker knows it.

    `text` is its constructor call, with `...` for an unknown argument, and is what mypy's cache
    stores. `gives` holds its possible output shapes for an unspecified input. An `Input` is
    sketched as a `Sequential` with no layers.
    """

    text: str
    layer: AnyLayer = field(compare=False)
    gives: tuple[NestedShape | None, ...] = field(compare=False)

    def __post_init__(self) -> None:
        _BY_TEXT[self.text] = self

    def __repr__(self) -> str:
        return self.text

    def __rshift__(self, other: object) -> Sketch:
        if isinstance(other, Sketch):
            with suppress(ShapeError):  # which the hook on `>>` reports
                return followed_by(self, other)
        raise Undecided

    @property
    def is_certain(self) -> bool:
        """Whether this is exactly the program's layer, with no unknowns or stand-ins."""
        return _is_certain(self.text)


_BY_TEXT: WeakValueDictionary[str, Sketch] = WeakValueDictionary()
_STAND_INS: dict[str, type[Config]] = {"Declared": Declared, "Keeping": Keeping}


def _is_certain(text: str) -> bool:
    return not any(mark in text for mark in ("...", "Size(", *_STAND_INS))


def _unchecked(cls: type[C], *args: object, **keywords: object) -> C:
    """`cls(...)` without validating its fields, which would reject unknown values."""
    layer = object.__new__(cls)
    vars(layer)["__post_init__"] = lambda: None
    cls.__init__(layer, *args, **keywords)
    del vars(layer)["__post_init__"]
    return layer


def _value(argument: object) -> object:
    """What a layer's constructor gets for a constant, a sketch or `...`."""
    if isinstance(argument, Sketch):
        return argument.layer
    return Unknown() if argument is ... else argument


def has_unknown(argument: object) -> bool:
    if isinstance(argument, tuple):
        return any(map(has_unknown, argument))
    return argument is ... or isinstance(argument, Symbol)


def _written(argument: object) -> str:
    if isinstance(argument, tuple):
        return f"({', '.join(map(_written, argument))}{(',' if len(argument) == 1 else '')})"
    if isinstance(argument, Symbol):
        return f"Size({argument.polynomial.terms})"
    return f"Pattern({argument.terms})" if isinstance(argument, Polynomial) else repr(argument)


def call_text(
    name: str,
    args: Iterable[object],
    keywords: Mapping[str, object],
    write: Callable[[object], str] = _written,
) -> str:
    written = [*map(write, args), *(f"{key}={write(value)}" for key, value in keywords.items())]
    return f"{name}({', '.join(written)})".replace("Ellipsis", "...")


def sketch(name: str, /, *args: object, **keywords: object) -> Sketch:
    """The built-in layer or stand-in `name`, from constants, `...` and other sketches.

    Raises the run-time error, or `Undecided` if the call may be wrong in some other way.
    """
    if name == "Sequential":
        members = cast(Sequence[Sketch], args)
        if members and _is_input(members[0]):
            return functools.reduce(followed_by, members)
        return functools.reduce(followed_by, members, _EMPTY)
    return _sketch(call_text(name, args, keywords), name, args, tuple(keywords.items()))


@functools.lru_cache(maxsize=4096)
def _sketch(
    text: str, name: str, args: tuple[object, ...], keywords: tuple[tuple[str, object], ...]
) -> Sketch:
    if name == "Input":
        if ... in args and is_tuple(args):
            raise Undecided  # a whole member is unknown
        Input(*map_sizes(lambda n: 1 if has_unknown(n) else n, args))  # checks the other sizes
        dims = map_sizes(lambda n: None if n is ... else n, args)
        return Sketch(f"Sequential({text})", _unchecked(Sequential, Input._of(dims)), (dims,))
    cls: Any = _STAND_INS.get(name) or REGISTRY[name]
    values = [map_leaves(_value, value) for value in args]
    named = {key: map_leaves(_value, value) for key, value in keywords}
    try:
        layer: AnyLayer = _unchecked(cls, *values, **named)
    except TypeError as error:  # mypy reports the call itself
        raise Undecided from error
    is_uncertain = has_unknown((args, keywords))
    if _is_certain(text):
        layer.__post_init__()  # so that its `ConfigError` is reported too
    try:
        explore(layer._check if is_uncertain else layer.__post_init__)
    except ShapeError as error:
        # Only the rules that raise mismatches are written to allow for a member's unknown sizes.
        if isinstance(error, MismatchError) or _is_certain(text):
            raise
    layer = Uncertain(layer) if is_uncertain else layer
    return Sketch(text, layer, possible(lambda: layer.output_shape(None)))


_EMPTY = Sketch("Sequential()", _unchecked(Sequential), (None,))


def _is_input(member: Sketch) -> bool:
    return isinstance(member.layer, Sequential) and not member.layer.layers


@functools.lru_cache(maxsize=4096)
def followed_by(left: Sketch, right: Sketch) -> Sketch:
    """`left >> right`. Only the new layer is checked, so that a chain takes linear time."""
    if _is_input(right):
        raise Undecided
    if not isinstance(left.layer, Sequential):
        return followed_by(followed_by(_EMPTY, left), right)
    net = _unchecked(Sequential, *left.layer._arguments(), right.layer)
    try:
        gives = possible(lambda: right.layer._shape_after(choose(left.gives)))
    except MismatchError as error:
        blamed = net._blame(error, len(net.layers) - 1)
        is_certain = left.is_certain and right.is_certain
        raise net._advise_input(blamed) if is_certain else blamed from None
    comma = "" if left is _EMPTY else ", "
    return Sketch(f"{left.text[:-1]}{comma}{right.text})", net, gives)


def from_text(text: str) -> Sketch:
    """The sketch that has this `text`."""

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple):
            return tuple(map(read, node.elts))
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        if (name := ast.unparse(node.func)) in ("Size", "Pattern"):
            polynomial = Polynomial(read(node.args[0]))
            return Symbol(polynomial) if name == "Size" else polynomial
        keywords = {str(keyword.arg): read(keyword.value) for keyword in node.keywords}
        return sketch(name, *map(read, node.args), **keywords)

    return _BY_TEXT.get(text) or read(ast.parse(text, mode="eval").body)


def member_of(net: Sketch, k: int) -> Sketch:
    """The sketch of `net`'s part `k`."""
    call = cast(ast.Call, ast.parse(net.text, mode="eval").body)
    texts = map(ast.unparse, [*call.args, *(keyword.value for keyword in call.keywords)])
    return from_text([text for text in texts if not text.startswith("Input(")][k])


def agreed(shapes: Iterable[NestedShape | None]) -> NestedShape | None:
    """What all of `shapes` have in common."""
    every = list(shapes)
    known = [shape for shape in every if shape is not None and shape is not ANY_TUPLE]
    if len(known) < len(every) or len({(is_tuple(shape), len(shape)) for shape in known}) > 1:
        return None
    if is_tuple(known[0]):
        return tuple_of(map(agreed, zip(*known, strict=True)))
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*known, strict=True))

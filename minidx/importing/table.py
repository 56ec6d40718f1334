"""The table of operators. A function's signature says what its operator takes.

Inputs are positional, and attributes go by name, so one that became an input in a later opset
needs nothing more. A `Tensor` may be computed. An `Array`, `Ints`, `int` or `float` must follow
from shapes and constants alone. A `Value` is an array if it does, and a `Literal` lists the values
that are supported.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from minidx import ops
from minidx.compiler.graph.tensor import Tensor
from minidx.errors import ConfigError
from minidx.importing.graph import Graph, Node
from minidx.layers.scope import Scope
from minidx.shapes import Array

Value: TypeAlias = Tensor | Array
Ints: TypeAlias = Sequence[int]
Typed: TypeAlias = tuple[Value, np.dtype[Any]]
"""A tensor's integers and truth values are floats, so their type goes beside it."""

# The most elements in an array that is computed while tracing.
_MOST_FIXED = 1 << 24


@dataclass
class Context:
    """For the argument `at`. `run` gives the outputs of a subgraph. `takes` and `gives` have the
    types of the inputs and the outputs, and the latter start as that of the first input."""

    opset: int
    scope: Scope
    run: Callable[[Graph, Sequence[Typed]], list[Typed]]
    takes: list[np.dtype[Any]]
    gives: list[np.dtype[Any]]


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Value | Sequence[Value]]
    outputs: int | None

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    def parameter(self, place: int) -> inspect.Parameter | None:
        """That of an input."""
        own = [p for p in self.signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        if own and own[-1].kind is own[-1].VAR_POSITIONAL:
            return own[min(place, len(own) - 1)]
        return own[place] if place < len(own) else None

    def lacks(self, node: Node, read: set[str]) -> Iterator[str]:
        """What `node` asks for and this doesn't support."""
        others = [(x.name, None) for x in node.arrays] + [(x.name, None) for x in node.graphs]
        for name, value in (*node.attributes, *others):
            parameter = self.signature.parameters.get(name)
            hint = parameter and parameter.annotation
            if name == "at" or not parameter:
                yield f"{node.operator} with the attribute {name}"
            elif get_origin(hint) is Literal and value not in get_args(hint):
                yield f"{node.operator} with {name}={value!r}"
        for place, name in enumerate(node.outputs):
            if self.outputs is not None and place >= self.outputs and name in read:
                yield f"output {place + 1} of {node.operator}"


OPERATORS: dict[str, Operator] = {}

F = TypeVar("F", bound=Callable[..., Value | Sequence[Value]])


def operator(*names: str, outputs: int | None = 1) -> Callable[[F], F]:
    def listed(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(function, outputs)))
        return function

    return listed


def as_tensor(x: Value) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if not x.size:
        raise ConfigError(f"minidx can't compute with an empty array, of shape {x.shape}")
    if x.size > 1 and (x == x.flat[0]).all():
        return ops.broadcast_to(ops.constant(x.flat[0]), x.shape)
    return ops.constant(x)


def converted(parameter: inspect.Parameter, value: Any) -> Any:
    """An input or an attribute, in the form that its parameter asks for."""
    hint = parameter.annotation
    if value is None or hint in (Value, Value | None, Graph):
        return value
    if hint in (Tensor, Tensor | None):
        return as_tensor(value if isinstance(value, Tensor) else np.asarray(value, float))
    if isinstance(value, Tensor):
        raise ConfigError(
            f"its input {parameter.name!r} must follow from shapes and constants, but depends on "
            "the data; if it is an input of the model, fix it with constants={name: value}"
        )
    if hint in (Ints, Ints | None):
        return [*map(int, np.ravel(value))]
    for kind in (int, float):
        if hint in (kind, kind | None):
            return kind(np.asarray(value).item())
    return np.asarray(value) if hint in (Array, Array | None) else value


def check_size(count: float) -> None:
    if count > _MOST_FIXED:
        raise ConfigError(f"it needs a fixed array of {count:,} values, over {_MOST_FIXED:,}")

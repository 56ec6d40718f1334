"""Chains of layers: `Sequential`, which `>>` makes, and `Input`, which may start one."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    TypeAlias,
    cast,
    overload,
)

from minidx.config.rules import VALUE_SHAPE, Rule, optional, plain
from minidx.errors import ConfigError
from minidx.gradients import TupleGrads
from minidx.layers.base import (
    DIMS,
    AnyLayer,
    Gs,
    H,
    In,
    Layer,
    Link,
    MayBeAnything,
    NextOut,
    Out,
    Output,
    SameShape,
    with_leading,
)
from minidx.layers.mismatch import MismatchError, Placed, mismatch
from minidx.layers.scope import Scope
from minidx.shapes import AnyShape, NestedShape, Shape, show

if TYPE_CHECKING:
    MINIDX_PLUGIN = False  # as in base.py

INPUT_DIMS = Rule(
    f"{DIMS.wants}, or two or more shapes", lambda dims: VALUE_SHAPE.accepts(dims) and bool(dims)
)


class Input(Link):
    """Declares the shape of one input sample, at the start of a net.

    It is needed when the first layer doesn't determine the shape, as with a convolution. It is not
    a layer, so it takes no index in a `Sequential`.

    Args:
        *dims: The sizes of one array without the batch axis, as in `Input(28, 28)`. For a tuple of
            arrays, pass a shape for each: `Input((3,), ())` is a vector and a scalar.
    """

    def __init__(self, *dims: int | NestedShape) -> None:
        INPUT_DIMS.check("Input: dims", dims)
        self._dims = cast(NestedShape, plain(dims))

    @classmethod
    def _of(cls, dims: tuple[Any, ...]) -> Input:
        """Skip the check, for sizes that are already checked or unknown to the mypy plugin."""
        stated = object.__new__(cls)
        stated._dims = dims
        return stated

    @property
    def dims(self) -> Shape:
        """The shape of one sample."""
        return self._dims

    if TYPE_CHECKING and not MINIDX_PLUGIN:

        @overload  # type: ignore[override]
        def __rshift__(self, other: Layer[In, Out, H]) -> Sequential[AnyShape, Out, H]: ...
        @overload
        def __rshift__(self, other: MayBeAnything) -> AnySequential: ...
        def __rshift__(self, other: Any) -> AnyLayer:
            return Link.__rshift__(self, other)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Input) and other.dims == self.dims

    def __hash__(self) -> int:
        return hash(self.dims)

    def __repr__(self) -> str:
        return f"Input({', '.join(map(str, self.dims))})".replace("None", "?")


def check_members(container: str, members: tuple[object, ...]) -> None:
    if not members:
        raise ConfigError(f"{container} needs at least one layer")
    for index, member in enumerate(members):
        if not isinstance(member, AnyLayer):
            advice = ""
            if isinstance(member, Input):
                advice = "; Input goes first in a Sequential"
            elif isinstance(member, type):
                advice = f"; call it: {member.__name__}(...)"
            elif isinstance(member, tuple):
                advice = f"; unpack the list: {container}(*layers)"
            raise ConfigError(f"{container}: member {index} is {member!r}, not a layer{advice}")


class Sequential(Layer[In, Out, TupleGrads[*Gs]]):
    """Applies layers in order. `a >> b` also creates one.

    A nested `Sequential` stays a single member, and is never flattened. The parameters are a tuple
    whose member `k` belongs to layer `k`.

    Args:
        *layers: One or more layers, optionally after an `Input`.

    Raises:
        ShapeError: If a layer can't take the shape that the layer before it gives.
    """

    layers: tuple[AnyLayer, ...]
    input: Annotated[NestedShape | None, optional(INPUT_DIMS)] = None

    _always_tuple: ClassVar[bool] = True
    _takes_tuples: ClassVar[bool] = True

    def __init__(self: AnySequential, *layers: AnyLayer | Input) -> None:
        if layers and isinstance(layers[0], Input):
            self._assign({"layers": layers[1:], "input": layers[0].dims})
        else:
            self._assign({"layers": layers, "input": None})

    def _check(self) -> None:
        check_members("Sequential", self.layers)
        try:
            self.output_shape(None)
        except MismatchError as error:
            raise self._advise_input(error) from error.__cause__

    def _advise_input(self, error: MismatchError) -> MismatchError:
        """Add advice to the error, if the layer at fault may fit an input with one more axis."""
        # A user's shape rule may fail in any way on a shape that it was not written for.
        with suppress(Exception):
            if not self.input and (assumed := self.input_shape()):
                shape: NestedShape | None = with_leading((None,), assumed)
                for layer in self.layers[: int(error.mismatch.layer.position[0]) + 1]:
                    shape = layer._shape_after(shape)
                return MismatchError(replace(error.mismatch, assumed=assumed))
        return error

    def _arguments(self) -> tuple[AnyLayer | Input, ...]:
        return (Input._of(self.input), *self.layers) if self.input else self.layers

    def input_shape(self) -> NestedShape | None:
        if self.input:
            return self.input
        # BatchNorm can only guess the rank, so prefer the first layer that changes the shape.
        guess = None
        for layer in self.layers:
            if not layer._keeps_shape():
                return layer.input_shape() or guess
            guess = guess or layer.input_shape()
        return guess

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        if self.input:
            stated = Input._of(self.input)
            if shape is not None and self._leading_axes(shape, self.input, self.input) != ():
                raise mismatch(stated, shape, f"takes shape {show(self.input)}")
            shape = self.input
        for index, layer in enumerate(self.layers):
            try:
                shape = layer._shape_after(shape)
            except MismatchError as error:
                raise self._blame(error, index) from error.__cause__
        return shape

    def _blame(self, error: MismatchError, index: int) -> MismatchError:
        """Add to the error the layer that produced the shape which member `index` can't take."""
        found = error.mismatch.under(index)
        if found.source is not None:
            return MismatchError(found)
        setters = [k for k in range(index) if not self.layers[k]._keeps_shape()]
        if setters:
            found = replace(found, source=self._last_setter(setters[-1]))
        elif self.input:
            found = replace(found, source=Placed(repr(Input._of(self.input))))
        if index and self.layers[index - 1]._keeps_shape():
            found = replace(found, through=Placed(repr(self.layers[index - 1]), (index - 1,)))
        return MismatchError(found)

    def _last_setter(self, index: int) -> Placed:
        layer = self.layers[index]
        if isinstance(layer, Sequential):
            for inner in reversed(range(len(layer.layers))):
                if not layer.layers[inner]._keeps_shape():
                    return layer._last_setter(inner).under(index)
        return Placed(repr(layer), (index,))

    def _keeps_shape(self) -> bool:
        return all(layer._keeps_shape() for layer in self.layers)

    def _parts(self) -> list[tuple[str, AnyLayer]]:
        return [(str(index), layer) for index, layer in enumerate(self.layers)]

    def forward(self, x: Any, scope: Scope) -> Output:
        for name, layer in self._parts():
            x = scope.layer(name, layer, x)
        return x

    if TYPE_CHECKING and not MINIDX_PLUGIN:

        @overload  # type: ignore[override]
        def __rshift__(self, other: SameShape[H]) -> Sequential[In, Out, *Gs, H]: ...
        @overload
        def __rshift__(self, other: Layer[Out, NextOut, H]) -> Sequential[In, NextOut, *Gs, H]: ...
        @overload
        def __rshift__(self, other: MayBeAnything) -> AnySequential: ...
        def __rshift__(self, other: Any) -> AnyLayer:
            return Link.__rshift__(self, other)

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self._arguments()))})"


AnySequential: TypeAlias = Sequential[AnyShape, AnyShape, *tuple[Any, ...]]

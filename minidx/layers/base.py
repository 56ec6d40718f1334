"""`Layer`, the base of all layers, and the ways to chain layers: `>>`, `Sequential` and `Input`.

They share a file to avoid an import cycle: a layer's `>>` makes a `Sequential`, which is a layer.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Generic,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    TypeVarTuple,
    cast,
    overload,
)

from numpy.typing import DTypeLike

from minidx.compiler.graph.program import feeds
from minidx.compiler.graph.tensor import Tensor, Value
from minidx.config import (
    COUNT,
    MOST_AXES,
    SHAPE,
    VALUE_SHAPE,
    Config,
    Rule,
    is_built_in,
    optional,
    plain,
)
from minidx.errors import ConfigError, ShapeError
from minidx.gradients import Gradients, TupleGrads
from minidx.layers.annotations import Declared, check_output, declared_by
from minidx.layers.gradient_types import check_gradient_type
from minidx.layers.mismatch import MismatchError, Placed, given_member, mismatch
from minidx.layers.padding import warn_of_bidirectional
from minidx.layers.scope import Scope, Structure
from minidx.layers.sizes import filled, names_in
from minidx.shapes import (
    AnyShape,
    NestedShape,
    Shape,
    Size,
    is_known,
    is_tuple,
    leaves,
    shape_of,
    show,
)

if TYPE_CHECKING:
    from minidx.models.model import Model

    # The plugin makes this true for mypy. It checks `>>` itself, so the overloads step aside.
    MINIDX_PLUGIN = False

In = TypeVar("In", bound=NestedShape)
Out = TypeVar("Out", bound=NestedShape)
NextIn = TypeVar("NextIn", bound=NestedShape)
NextOut = TypeVar("NextOut", bound=NestedShape)
G = TypeVar("G", bound=Gradients)
H = TypeVar("H", bound=Gradients)
Gs = TypeVarTuple("Gs")
I = TypeVar("I", bound=Size)
O = TypeVar("O", bound=Size)
N = TypeVar("N", bound=Size)

DIMS = Rule(
    f"one or more sizes, up to {MOST_AXES}, each {COUNT.wants}",
    lambda dims: SHAPE.accepts(dims) and bool(dims),
)
INPUT_DIMS = Rule(
    f"{DIMS.wants}, or two or more shapes", lambda dims: VALUE_SHAPE.accepts(dims) and bool(dims)
)

# To a type checker this is a tensor, which a layer may override with a tuple of them.
Output: TypeAlias = Tensor | Any


UNTUPLING = "Join(), Pick(k) or Parallel(...)"


def _is_value(value: object) -> bool:
    if isinstance(value, tuple):
        return len(value) > 1 and all(map(_is_value, value))
    return isinstance(value, Tensor) and value.batched


def with_leading(axes: NestedShape, shape: NestedShape) -> NestedShape:
    if is_tuple(shape):
        return tuple(None if member is None else with_leading(axes, member) for member in shape)
    return (*axes, *shape)


class _Link:
    """What can stand to the left of `>>`."""

    def _arguments(self) -> tuple[Any, ...]:
        return (self,)

    def __rshift__(self, other: AnyLayer) -> AnySequential:
        """Chain `other` after this layer.

        If this layer is a `Sequential`, the result has its layers followed by `other`. Otherwise
        the result is `Sequential(self, other)`.
        """
        return Sequential(*self._arguments(), other)


class AnyLayer(Config, _Link, abstract=True):
    """The type of any layer, whatever its shapes.

    Use it to annotate lists of layers and loops that build nets. To write a layer, subclass `Layer`
    or `SameShape`.
    """

    # Containers keep their tuple even with a single member, so that member k is always at index k.
    _always_tuple: ClassVar[bool] = False
    # The kind of output: "scores", "sigmoid" or "softmax". Losses warn if it doesn't suit them.
    _gives: ClassVar[str] = ""
    # Whether `output_shape` accepts a tuple's shape. Built-in layers must opt in.
    _takes_tuples: ClassVar[bool] = True

    def __init_subclass__(cls, *, abstract: bool = False) -> None:
        super().__init_subclass__(abstract=abstract)
        if "output_shape" in vars(cls) and "_takes_tuples" not in vars(cls):
            cls._takes_tuples = not is_built_in(cls)

    def forward(self, x: Any, scope: Scope) -> Output:
        """Compute the layer's output with `minidx.ops`. Every layer must define this method.

        It runs when the net is traced, not once for each batch, so `x` holds no numbers.

        Args:
            x: A `Tensor` with the shape of one sample, or a tuple of them.
            scope: Declares the layer's parameters and runs its inner layers.

        Returns:
            A batched tensor, or a tuple of two or more.
        """
        raise ConfigError(f"{type(self).__name__} must define forward(self, x, scope)")

    def input_shape(self) -> NestedShape | None:
        """Return the input shape that the layer assumes when it comes first in a net.

        `None` stands for a size, or a whole shape, that the layer doesn't determine.
        """
        return filled(self._declared().takes, vars(self))

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        """Return the shape of the layer's output for an input of shape `shape`.

        By default the sizes of the last axes come from the layer's base, such as
        `Layer[tuple[I], tuple[O], G]`, and leading axes are kept. If the base doesn't give them,
        they are found by tracing `forward`.

        Args:
            shape: The shape of one sample. `None` stands for an unknown size or an unknown shape,
                both here and in the result.

        Raises:
            ShapeError: If the layer can't take this shape.
        """
        takes, gives, *_ = rule = self._declared()
        own, result = filled(takes, vars(self)), filled(gives, vars(self))
        shape = own if shape is None else shape
        if shape is None:
            return result
        if takes is not None and own is not None:
            leading = self._leading_axes(shape, own, names_in(takes))
            if (
                leading is not None
                and result is not None
                and (is_known(result) or not is_known(shape))
            ):
                return with_leading(leading, result)
        if not is_known(shape):
            return result
        try:
            traced = shape_of(self._checked_forward(feeds("x", shape), Scope(training=False)))
        except ShapeError as error:
            raise mismatch(self, shape, f"fails ({error})") from error
        check_output(self, rule, shape, traced)
        return traced

    def _shape_after(self, shape: NestedShape | None) -> NestedShape | None:
        """`output_shape`, for a shape that may be a tuple's."""
        if not self._takes_tuples and is_tuple(shape):
            raise mismatch(self, shape, "takes one array", UNTUPLING)
        return self.output_shape(shape)

    def _declared(self) -> Declared:
        return declared_by(type(self), Layer, SameShape)

    def _leading_axes(
        self, shape: NestedShape, own: NestedShape, fields: NestedShape
    ) -> NestedShape | None:
        """Check the last axes of `shape` against `own`, and return the axes before them.

        For a tuple, return the leading axes that all members share, or `None` if they differ.
        """
        needs = f"takes shape {show(own)}"
        if is_tuple(shape) and not is_tuple(own):
            raise mismatch(self, shape, needs, UNTUPLING)
        split = len(shape) - len(own)
        if split < 0 or (is_tuple(own) and (split or not is_tuple(shape))):
            raise mismatch(self, shape, needs)
        if is_tuple(own):
            left = []
            for k, member in enumerate(zip(shape, own, fields, strict=True)):
                with given_member(k):
                    left += [] if None in member[:2] else [self._leading_axes(*member)]
            return next(iter(left), ()) if len(set(left)) < 2 else None
        for given, wanted, field in zip(shape[split:], own, fields, strict=True):
            if None not in (given, wanted) and given != wanted:
                fix = f"{field}={given}" if isinstance(field, str) else None
                if len(shape) > 1 and is_known(shape) and own == (math.prod(shape),):
                    fix = "Flatten() before it"
                raise mismatch(self, shape, needs, fix)
        return shape[:split]

    def _keeps_shape(self) -> bool:
        """Whether the output always has the input's shape."""
        return False

    def _parts(self) -> list[tuple[str, AnyLayer]]:
        """The members that `Model.part` can give, each with the name that `forward` gives it."""
        return []

    def _checked_forward(self, x: Value, scope: Scope) -> Value:
        output: Value = self.forward(x, scope)
        if not _is_value(output):
            is_shared = any(isinstance(y, Tensor) and not y.batched for y in leaves(output))
            advice = "; wrap a value that all rows share in ops.splat(...)" if is_shared else ""
            raise ConfigError(
                f"{self!r}.forward must return a batched tensor, or a tuple of two or more, "
                f"not {output!r}{advice}"
            )
        return output

    def _trace(self, x: Value, scope: Scope) -> tuple[Value, Structure]:
        if isinstance(x, tuple):
            self._shape_after(shape_of(x))  # raise ShapeError before forward crashes on a tuple
        output = self._checked_forward(x, scope)
        if shape_of(output) != (declared := self.output_shape(shape_of(x))):
            raise ShapeError(
                f"{self!r} is declared to give shape {declared} for {shape_of(x)}, "
                f"but its forward gives {shape_of(output)}"
            )
        members = scope._members
        structure = members[0] if len(members) == 1 and not self._always_tuple else (*members,)
        if not scope._is_repeat:
            check_gradient_type(self, self._declared(), structure)
        return output, structure

    if TYPE_CHECKING:
        # Lets a protocol ask what a value may be, given the class that it is known by.
        def _stands_for(self, other: Self) -> None: ...

    else:
        # Hidden from type checkers, so that they report the call too.
        def __call__(self, *_, **__):
            raise ConfigError(
                f"{type(self).__name__} is a description with no weights, so it can't be called; "
                "call the model from net.build() or, in a forward, scope.layer(name, layer, x)"
            )

    def build(
        self,
        seed: int = 0,
        *,
        dtype: DTypeLike = "float32",
        backend: str = "auto",
        threads: int | None = None,
        scale: float = 1.0,
    ) -> Model[Any, Any, Any]:
        """Create a `Model` of this net, with newly initialized weights.

        Args:
            seed: The random seed for the initial weights.
            dtype: "float32", "float64" or "bfloat16".
            backend: "native", "numpy", "cuda" or "auto". "auto" is "native" wherever LLVM loads,
                and otherwise "numpy".
            threads: The most threads to use. The number of threads never changes a result.
            scale: A factor for the initial weight matrices.

        Raises:
            ShapeError: If the net's input shape is not fully known. Start the net with `Input`.
        """
        # Imported here to avoid a cycle: models import layers.
        from minidx.models.model import build, engine_of

        model = build(self, seed, dtype, backend, threads, scale)
        warn_of_bidirectional(engine_of(model).traced.inference.trace)
        return model


class _MayBeAnything(Protocol):
    """Matches a value typed only as `AnyLayer`. That class itself would also match every misfit."""

    def _stands_for(self, other: AnyLayer) -> None: ...


class _MayBeSequential(Protocol):
    """Matches a value typed only as `Layer`, and not as one of its subclasses.

    At run time it may be a `Sequential`, which `>>` extends, so the gradient type is unknown.
    """

    def _stands_for(self, other: AnySequential) -> None: ...


class Layer(AnyLayer, Generic[In, Out, G], abstract=True):
    """The base class of layers: `Layer[In, Out, G]`.

    A layer is an immutable description of a function from shape `In` to shape `Out`. It has no
    weights; `build` creates a `Model` that does. `G` is the type of the parameters and of their
    gradients. Shapes are those of one sample, without the batch axis.

    To write a layer, subclass this class, declare the arguments as annotated fields, and define
    `forward`.
    """

    if TYPE_CHECKING and not MINIDX_PLUGIN:

        @overload  # type: ignore[override]
        def __rshift__(
            self: _MayBeSequential, other: SameShape[H]
        ) -> Sequential[In, Out, *tuple[Any, ...]]: ...
        @overload
        def __rshift__(
            self: _MayBeSequential, other: Layer[Out, NextOut, H]
        ) -> Sequential[In, NextOut, *tuple[Any, ...]]: ...
        @overload
        def __rshift__(self, other: SameShape[H]) -> Sequential[In, Out, G, H]: ...
        @overload
        def __rshift__(self, other: Layer[Out, NextOut, H]) -> Sequential[In, NextOut, G, H]: ...
        @overload
        def __rshift__(self, other: _MayBeAnything) -> AnySequential: ...
        def __rshift__(self, other: Any) -> AnyLayer:
            return _Link.__rshift__(self, other)

    if TYPE_CHECKING:

        def build(
            self,
            seed: int = 0,
            *,
            dtype: DTypeLike = "float32",
            backend: str = "auto",
            threads: int | None = None,
            scale: float = 1.0,
        ) -> Model[In, Out, G]: ...


class SameShape(Layer[AnyShape, AnyShape, G], abstract=True):
    """The base class of layers that accept any shape and keep it, such as activations.

    In `SameShape[G]`, `G` is the type of the parameters, or `NoGrads` if there are none.
    """

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        return shape

    def _keeps_shape(self) -> bool:
        return True

    if TYPE_CHECKING and not MINIDX_PLUGIN:

        @overload  # type: ignore[override]
        def __rshift__(
            self, other: Layer[NextIn, NextOut, H]
        ) -> Sequential[NextIn, NextOut, G, H]: ...
        @overload
        def __rshift__(self, other: _MayBeAnything) -> AnySequential: ...
        def __rshift__(self, other: Any) -> AnyLayer:
            return _Link.__rshift__(self, other)


class Input(_Link):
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
        def __rshift__(self, other: _MayBeAnything) -> AnySequential: ...
        def __rshift__(self, other: Any) -> AnyLayer:
            return _Link.__rshift__(self, other)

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
            raise self._advise_input(error) from None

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
                raise self._blame(error, index) from None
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
        def __rshift__(self, other: _MayBeAnything) -> AnySequential: ...
        def __rshift__(self, other: Any) -> AnyLayer:
            return _Link.__rshift__(self, other)

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self._arguments()))})"


AnySequential: TypeAlias = Sequential[AnyShape, AnyShape, *tuple[Any, ...]]

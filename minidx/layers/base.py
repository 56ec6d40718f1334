"""`Layer`, the base of all layers."""

from __future__ import annotations

import math
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    TypeVarTuple,
    overload,
)

from numpy.typing import DTypeLike

from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.program import feeds
from minidx.compiler.graph.tensor import Tensor, Value
from minidx.config import Config, is_built_in
from minidx.config.rules import COUNT, MOST_AXES, SHAPE, Rule
from minidx.errors import ConfigError, ShapeError
from minidx.gradients import Gradients
from minidx.layers.annotations import Declared, check_output, declared_by, wrong_output
from minidx.layers.gradient_types import check_gradient_type
from minidx.layers.mismatch import clash, given_member, mismatch
from minidx.layers.padding import warn_of_sequence_mistakes
from minidx.layers.scope import Scope
from minidx.layers.sizes import filled, names_in
from minidx.layers.trace import Structure
from minidx.shapes import AnyShape, NestedShape, Size, is_known, is_tuple, show
from minidx.shapes.nested import leaves, shape_of

if TYPE_CHECKING:
    from minidx.layers.sequential import AnySequential, Sequential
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
# To a type checker this is a tensor, which a layer may override with a tuple of them.
Output: TypeAlias = Tensor | Any


UNTUPLING = "Join(), Pick(k) or Parallel(...)"


def _is_value(value: object, may_be_shared: bool) -> bool:
    if isinstance(value, tuple):
        return len(value) > 1 and all(_is_value(member, may_be_shared) for member in value)
    return isinstance(value, Tensor) and (value.batched or may_be_shared)


def with_leading(axes: NestedShape, shape: NestedShape) -> NestedShape:
    if is_tuple(shape):
        return tuple(None if member is None else with_leading(axes, member) for member in shape)
    return (*axes, *shape)


class Link:
    """What can stand to the left of `>>`."""

    def _arguments(self) -> tuple[Any, ...]:
        return (self,)

    def __rshift__(self, other: AnyLayer) -> AnySequential:
        """Chain `other` after this layer.

        If this layer is a `Sequential`, the result has its layers followed by `other`. Otherwise
        the result is `Sequential(self, other)`.
        """
        from minidx.layers.sequential import Sequential  # which is a layer itself

        return Sequential(*self._arguments(), other)


class AnyLayer(Config, Link, abstract=True):
    """The type of any layer, whatever its shapes.

    Use it to annotate lists of layers and loops that build nets. To write a layer, subclass `Layer`
    or `SameShape`.
    """

    # Containers keep their tuple even with a single member, so that member k is always at index k.
    _always_tuple: ClassVar[bool] = False
    # The kind of output: "scores", "sigmoid" or "softmax". Losses warn if it doesn't suit them.
    _output_kind: ClassVar[str] = ""
    # Whether `output_shape` accepts a tuple's shape. Built-in layers must opt in.
    _takes_tuples: ClassVar[bool] = True

    def __init_subclass__(cls, *, abstract: bool = False) -> None:
        super().__init_subclass__(abstract=abstract)
        if "output_shape" in vars(cls) and "_takes_tuples" not in vars(cls):
            cls._takes_tuples = not is_built_in(cls)

    def forward(self, x: Any, scope: Scope, /) -> Output:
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
        rule = self._declared()
        own, result = filled(rule.takes, vars(self)), filled(rule.gives, vars(self))
        shape = own if shape is None else shape
        if shape is None:
            return result
        if rule.takes is not None and own is not None:
            leading = self._leading_axes(shape, own, names_in(rule.takes))
            needs_trace = is_known(shape) and not is_known(result)
            if leading is not None and result is not None and not needs_trace:
                return with_leading(leading, result)
        if not is_known(shape):
            return result
        try:
            traced = shape_of(self._checked_forward(feeds("x", shape), Scope(training=False)))
        except ShapeError as error:
            raise clash(self, f"{self!r} fails on shape {shape}: {error}") from error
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
                    if None not in member[:2]:
                        left.append(self._leading_axes(*member))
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
        with tame(is_built_in(type(self))):
            output: Value = self.forward(x, scope)
        if not _is_value(output, not all(member.batched for member in leaves(x))):
            is_shared = any(isinstance(y, Tensor) and not y.batched for y in leaves(output))
            advice = "; wrap a value that all rows share in ops.splat(...)" if is_shared else ""
            raise ConfigError(
                f"{self!r}.forward must return a batched tensor, or a tuple of two or more, "
                f"not {output!r}{advice}"
            )
        return output

    def _trace(self, x: Value, scope: Scope) -> tuple[Value, Structure]:
        # A rule explains a misfit better than ops do, and `forward` may crash on a tuple.
        if isinstance(x, tuple) or (is_built_in(type(self)) and not self._parts()):
            self._shape_after(shape_of(x))
        output = self._checked_forward(x, scope)
        if shape_of(output) != (declared := self.output_shape(shape_of(x))):
            raise wrong_output(self, declared, shape_of(x), shape_of(output))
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
        warn_of_sequence_mistakes(engine_of(model).traced.inference.trace)
        return model


class MayBeAnything(Protocol):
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
        def __rshift__(self, other: MayBeAnything) -> AnySequential: ...
        def __rshift__(self, other: Any) -> AnyLayer:
            return Link.__rshift__(self, other)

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
        def __rshift__(self, other: MayBeAnything) -> AnySequential: ...
        def __rshift__(self, other: Any) -> AnyLayer:
            return Link.__rshift__(self, other)

"""Layers that run other layers side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, fields, replace
from typing import Any, ClassVar, cast

from minidx import ops
from minidx.compiler.graph.tensor import stack
from minidx.errors import ConfigError, ShapeError
from minidx.gradients import NoGrads, TupleGrads
from minidx.layers.base import AnyLayer, G, Gs, In, Layer, Out, Output, with_leading
from minidx.layers.mismatch import clash, given_member, inside, mismatch
from minidx.layers.scope import Scope
from minidx.layers.sequential import check_members
from minidx.layers.tuples import joined_shape, like_members, like_shape, members_of
from minidx.ops import Tensor
from minidx.shapes import AnyShape, NestedShape, PartialShape, show, tuple_of
from minidx.shapes.nested import leaves, nested_as, shape_of


class _Branching(Layer[In, Out, TupleGrads[*Gs]], abstract=True):
    """Layers side by side. Each gets the whole input, and `_reduced` combines their outputs."""

    _always_tuple: ClassVar[bool] = True
    _least: ClassVar[int] = 1

    @property
    def _layers(self) -> tuple[AnyLayer, ...]:
        """The class's only field, which subclasses name `branches` or `members`."""
        return cast("tuple[AnyLayer, ...]", getattr(self, fields(self)[0].name))

    def _check(self) -> None:
        check_members(name := type(self).__name__, self._layers)
        if len(self._layers) < self._least:
            raise ConfigError(f"{name} needs two or more layers, one for each member of its tuple")
        self.output_shape(None)

    def input_shape(self) -> NestedShape | None:
        stated = [shape for branch in self._layers if (shape := branch.input_shape())]
        return max(stated, key=lambda shape: (len(shape), -shape.count(None)), default=None)

    def _branch_shapes(self, shape: NestedShape | None) -> list[NestedShape | None]:
        shape = self.input_shape() if shape is None else shape
        outputs = []
        for index, branch in enumerate(self._layers):
            with inside(index):
                outputs.append(branch._shape_after(shape))
        return outputs

    def _disagreement(self, rule: str, shapes: Sequence[NestedShape | None], k: int) -> ShapeError:
        first, other = (f"branch {n}, {self._layers[n]!r}, gives" for n in (0, k))
        found = f"{first} shape {show(shapes[0])} and {other} {show(shapes[k])}"
        return clash(self, f"{type(self).__name__} {rule}, but {found}")

    def _parts(self) -> list[tuple[str, AnyLayer]]:
        return [(str(index), branch) for index, branch in enumerate(self._layers)]

    def _reduced(self, outputs: tuple[Any, ...]) -> Output:
        return outputs

    def forward(self, x: Any, scope: Scope) -> Output:
        return self._reduced(tuple(scope.layer(name, branch, x) for name, branch in self._parts()))

    def _written_arguments(self) -> Iterator[tuple[str, object]]:
        return (("", branch) for branch in self._layers)


class Concat(_Branching[In, Out, *Gs]):
    """Runs each branch on the same input, and concatenates the outputs on the last axis.

    To concatenate the members of a tuple, use `Join`.

    Args:
        *branches: One or more layers, whose outputs differ in shape only on the last axis.
    """

    branches: tuple[AnyLayer, ...]

    _takes_tuples: ClassVar[bool] = True

    def __init__(self: "Concat[AnyShape, AnyShape, *tuple[Any, ...]]", *branches: AnyLayer) -> None:
        self._assign({"branches": branches})

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        shapes = self._branch_shapes(shape)
        rule = "joins on the last axis, so the other axes must agree"
        return joined_shape(shapes, lambda k: self._disagreement(rule, shapes, k))

    def _reduced(self, outputs: tuple[Any, ...]) -> Tensor:
        return ops.concat(outputs)


class Fork(_Branching[In, Out, *Gs]):
    """Runs each branch on the same input, and returns their outputs as a tuple.

    Use it for a net with several heads, together with `MultiLoss`.

    Args:
        *branches: Two or more layers.
    """

    branches: tuple[AnyLayer, ...]

    _takes_tuples: ClassVar[bool] = True
    _least: ClassVar[int] = 2

    def __init__(self: "Fork[AnyShape, AnyShape, *tuple[Any, ...]]", *branches: AnyLayer) -> None:
        self._assign({"branches": branches})

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        return tuple_of(self._branch_shapes(shape))


class Parallel(_Branching[In, Out, *Gs]):
    """Applies layer `k` to member `k` of a tuple, and returns the outputs as a tuple.

    Args:
        *members: Two or more layers, one for each member of the input.
    """

    members: tuple[AnyLayer, ...]

    _takes_tuples: ClassVar[bool] = True
    _least: ClassVar[int] = 2

    def __init__(
        self: "Parallel[AnyShape, AnyShape, *tuple[Any, ...]]", *members: AnyLayer
    ) -> None:
        self._assign({"members": members})

    def input_shape(self) -> NestedShape | None:
        return tuple_of(member.input_shape() for member in self._layers)

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        count, outputs = len(self._layers), []
        members = [None] * count if shape is None else members_of(self, shape, count)
        for k, member in enumerate(members):
            with inside(k), given_member(k):
                outputs.append(self._layers[k]._shape_after(member))
        return tuple_of(outputs)

    def forward(self, x: tuple[Any, ...], scope: Scope) -> tuple[Any, ...]:
        return tuple(
            scope.layer(name, layer, x[k]) for k, (name, layer) in enumerate(self._parts())
        )


class Ensemble(_Branching[In, Out, *Gs]):
    """Runs each member on the same input, and stacks the outputs on a new first axis.

    If the outputs are tuples, the result is a tuple of stacked arrays. `minidx.ensemble` creates a
    model of this layer from trained models. `Average` reduces the output to one prediction.

    Args:
        *members: One or more nets with the same output shape.
    """

    members: tuple[AnyLayer, ...]

    _takes_tuples: ClassVar[bool] = True

    def __init__(
        self: "Ensemble[AnyShape, AnyShape, *tuple[Any, ...]]", *members: AnyLayer
    ) -> None:
        self._assign({"members": members})

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        shapes = self._branch_shapes(shape)
        rule = "stacks its members' outputs, so they must have one shape"
        found = like_shape(shapes, lambda k: self._disagreement(rule, shapes, k))
        return None if found is None else with_leading((len(shapes),), found)

    def _reduced(self, outputs: tuple[Any, ...]) -> Output:
        by_array = zip(*map(leaves, outputs), strict=True)
        return nested_as(shape_of(outputs[0]), map(stack, by_array))

    def forward(self, x: Any, scope: Scope) -> Output:
        # Each member may have its own Unstandardize, whose statistics come from its own training.
        return super().forward(x, replace(scope, _reaches_loss=False))


class Average(Layer[AnyShape, AnyShape, NoGrads]):
    """Takes the mean over the sample's first axis, such as over the members of an `Ensemble`.

    The input must have two or more axes.

    Args:
        logits: Whether the last axis holds logits. If so, the layer averages their softmax
            probabilities, and returns the logarithm of that mean.
    """

    _: KW_ONLY
    logits: bool = False

    def output_shape(self, shape: PartialShape | None) -> PartialShape | None:
        if shape is not None and len(shape) < 2:
            raise mismatch(self, shape, "takes two or more axes")
        return shape and shape[1:]

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        if not self.logits:
            return ops.mean(x, 0)
        x = ops.log_softmax(x)
        largest = ops.stop_gradient(ops.max(x, 0))
        return largest + ops.log(ops.mean(ops.exp(x - largest), 0))


class Each(Layer[AnyShape, AnyShape, G]):
    """Applies one layer, with shared weights, to each member of a tuple, as in a Siamese net.

    The members must have the same shape. The output is a tuple.

    Args:
        inner: The shared layer. Its gradient is the sum over the members.
    """

    inner: Layer[Any, Any, G]

    _takes_tuples: ClassVar[bool] = True

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        if shape is None:
            return None
        member = like_members(self, shape)
        with given_member(0):
            return tuple_of([self.inner._shape_after(member)] * len(shape))

    def _parts(self) -> list[tuple[str, AnyLayer]]:
        return [("", self.inner)]

    def forward(self, x: tuple[Any, ...], scope: Scope) -> tuple[Any, ...]:
        outputs = tuple(scope.layer("", self.inner, member) for member in x)
        del scope._members[1:]  # a layer without parameters leaves one for each call
        return outputs

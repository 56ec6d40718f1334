"""Layers that take a tuple of values, and have no parameters."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, TypeAlias

from minidx import ops
from minidx.compiler.graph.tensor import stack
from minidx.config.rules import INTEGER, Count
from minidx.errors import ShapeError
from minidx.gradients import NoGrads
from minidx.layers.base import AnyLayer, Layer, Output, SameShape, with_leading
from minidx.layers.mismatch import mismatch
from minidx.layers.scope import Scope
from minidx.ops import Tensor
from minidx.ops.lookups import looked_up
from minidx.shapes import AnyShape, NestedShape, common_shape, is_tuple

_Shapes: TypeAlias = Sequence[NestedShape | None]
_Refusal: TypeAlias = Callable[[int], ShapeError]
"""Makes the error for member `k`, which doesn't fit the members before it."""


def members_of(layer: AnyLayer, shape: NestedShape, count: int | None = None) -> _Shapes:
    if not is_tuple(shape) or count not in (len(shape), None):
        raise mismatch(layer, shape, f"takes a tuple of {count}" if count else "takes a tuple")
    return shape


def like_shape(shapes: _Shapes, refusal: _Refusal) -> NestedShape | None:
    """The one shape that all of `shapes` have."""
    found = None
    for k, shape in enumerate(shapes):
        try:
            found = common_shape(found, shape)
        except ShapeError:
            raise refusal(k) from None
    return found


def like_members(layer: AnyLayer, shape: NestedShape) -> NestedShape | None:
    needs = "takes members of one shape (member {} differs)"
    return like_shape(members_of(layer, shape), lambda k: mismatch(layer, shape, needs.format(k)))


def joined_shape(shapes: _Shapes, refusal: _Refusal) -> NestedShape | None:
    """The shape of these arrays, concatenated on their last axis."""
    for k, shape in enumerate(shapes):
        if shape == () or is_tuple(shape):
            raise refusal(k)
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    leading, widths = like_shape([s[:-1] for s in known], refusal), [s[-1] for s in known if s[-1]]
    return (*(leading or ()), sum(widths) if len(widths) == len(known) else None)


class Identity(SameShape[NoGrads]):
    """Returns its input unchanged, whether that is an array or a tuple."""

    _takes_tuples: ClassVar[bool] = True

    def forward(self, x: Any, scope: Scope) -> Output:
        return x


class _OfTuple(Layer[AnyShape, AnyShape, NoGrads], abstract=True):
    _takes_tuples: ClassVar[bool] = True

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        return None if shape is None else self._shape_for(shape)

    def _shape_for(self, shape: NestedShape) -> NestedShape | None:
        """By default the members are arrays of one shape, which the output also has."""
        if is_tuple(member := like_members(self, shape)):
            raise mismatch(self, shape, "takes a tuple of arrays")
        return member


class Pick(_OfTuple):
    """Returns one member of a tuple.

    Args:
        k: The member's index. A negative index counts from the end.
    """

    k: Annotated[int, INTEGER]

    def _shape_for(self, shape: NestedShape) -> NestedShape | None:
        members = members_of(self, shape)
        if not -len(members) <= self.k < len(members):
            raise mismatch(self, shape, f"takes a tuple with a member {self.k}")
        return members[self.k]

    def forward(self, x: tuple[Any, ...], scope: Scope) -> Any:
        return x[self.k]


class Join(_OfTuple):
    """Concatenates the arrays of a tuple on the last axis.

    To concatenate the outputs of several layers on one input, use `Concat`.
    """

    def _shape_for(self, shape: NestedShape) -> NestedShape | None:
        needs = "takes arrays that differ only in a last axis (member {} doesn't fit)"
        return joined_shape(
            members_of(self, shape), lambda k: mismatch(self, shape, needs.format(k))
        )

    def forward(self, x: tuple[Tensor, ...], scope: Scope) -> Tensor:
        return ops.concat(x)


class Stack(_OfTuple):
    """Stacks the arrays of a tuple, which must have the same shape, on a new first axis."""

    def _shape_for(self, shape: NestedShape) -> NestedShape | None:
        member = super()._shape_for(shape)
        return None if member is None else with_leading((len(shape),), member)

    def forward(self, x: tuple[Tensor, ...], scope: Scope) -> Tensor:
        return stack(x)


class Add(_OfTuple):
    """Adds the arrays of a tuple, which must have the same shape."""

    def forward(self, x: tuple[Tensor, ...], scope: Scope) -> Tensor:
        return functools.reduce(operator.add, x)


class Multiply(_OfTuple):
    """Multiplies the arrays of a tuple elementwise. They must have the same shape."""

    def forward(self, x: tuple[Tensor, ...], scope: Scope) -> Tensor:
        return functools.reduce(operator.mul, x)


class Select(_OfTuple):
    """Selects one of `n` equal parts of a vector for each row, as NNUE output buckets do.

    The input is a tuple `(values, index)`. The index is an integer from 0 to `n - 1`.

    Args:
        n: The number of parts. It must divide the length of `values`.
    """

    n: Count

    def _shape_for(self, shape: NestedShape) -> NestedShape:
        values, index = members_of(self, shape, 2)
        values = (None,) if values is None else values
        if index or len(values) != 1 or (values[0] or 0) % self.n:
            needs = f"takes a vector whose length is a multiple of {self.n}, and a scalar index"
            raise mismatch(self, shape, needs)
        return (values[0] and values[0] // self.n,)

    def forward(self, x: tuple[Tensor, Tensor], scope: Scope) -> Tensor:
        values, index = x

        def part(index: Tensor) -> Tensor:
            is_chosen = ops.reshape(ops.one_hot(index, self.n), (-1, 1))
            return ops.sum(ops.where(is_chosen, ops.reshape(values, (self.n, -1)), 0), 0)

        return looked_up(index, self.n, 0, part)

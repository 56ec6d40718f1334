"""Sequences of shape `(time, features)`. A padded one comes as `(steps, length)`."""

from typing import Any, NamedTuple, Self

from minidx import ops
from minidx.compiler.graph.tensor import Tensor, Value, position
from minidx.layers.base import AnyLayer
from minidx.layers.mismatch import given_member, mismatch
from minidx.layers.tuples import members_of
from minidx.ops.lookups import in_range
from minidx.shapes import NestedShape, PartialShape, is_tuple


def has_length(shape: NestedShape | None) -> bool:
    return is_tuple(shape) and len(shape) == 2 and shape[1] == ()


class Padded(NamedTuple):
    """`steps` are 0 in the padding. Without a `length`, all are real."""

    steps: Tensor
    length: Tensor | None = None
    size: Tensor | None = None  # the length as a float

    @classmethod
    def of(cls, x: Any) -> Self:
        if not isinstance(x, tuple):
            return cls(x)
        steps, length = x
        count, fault = in_range(length, 1, steps.shape[0] + 1)
        found = cls(steps, length, count)
        steps = steps if fault is None else steps + fault
        return found._replace(steps=found.masked(steps))

    @property
    def is_padding(self) -> Tensor:
        """A mask with an element for each step."""
        assert self.size is not None
        return position(self.steps.shape[:1]) >= self.size

    def masked(self, y: Tensor) -> Tensor:
        if self.size is None:
            return y
        return ops.where(self.is_padding[:, *[None] * (len(y.shape) - 1)], 0, y)

    def around(self, y: Tensor) -> Value:
        """`y` in the form that the steps came in."""
        return y if self.length is None else (self.masked(y), self.length)


def steps_of(layer: AnyLayer, shape: PartialShape | None, field: str) -> int | None:
    """Return a sequence's length, after checking its features against the layer's `field`."""
    features = getattr(layer, field)
    if shape is None:
        return None
    if len(shape) != 2 or is_tuple(shape) or shape[1] not in (None, features):
        fix = f"{field}={shape[1]}" if len(shape) == 2 and not is_tuple(shape) else None
        fix = "Transpose() before it" if fix and shape[0] == features else fix
        raise mismatch(layer, shape, f"takes shape (time, {features})", fix)
    return shape[0]


def sequence_shape(
    layer: AnyLayer, shape: NestedShape | None, field: str, width: int
) -> NestedShape:
    """The output's shape, with `width` features, for a sequence that may come with its length."""
    if shape is None or not has_length(shape):
        return (steps_of(layer, shape, field), width)
    with given_member(0):
        return (steps_of(layer, shape[0], field), width), ()


def query_shape(layer: AnyLayer, shape: NestedShape, field: str) -> NestedShape:
    """The first member of `(query, memory)`, after checking both."""
    found = []
    for k, member in enumerate(members_of(layer, shape, 2)):
        with given_member(k):
            found.append(sequence_shape(layer, member, field, getattr(layer, field)))
    return found[0]

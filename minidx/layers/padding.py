"""Padded sequences, which come as `(steps, length)`, and warnings for padding that is read as data.

Layers are recognized by their attributes, since importing their classes would make a cycle.
"""

import warnings
from collections.abc import Container
from typing import Any, NamedTuple, Self

from minidx import ops
from minidx.compiler.graph.tensor import Tensor, Value, position, topological
from minidx.layers.scope import Trace, Visit, describe
from minidx.ops.products import in_range
from minidx.shapes import NestedShape, is_tuple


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


def lengths_by_sequence(trace: Trace) -> dict[Tensor, Tensor]:
    """The sequences that go on to a layer that is given their lengths, with those lengths."""
    lengths: dict[Tensor, Tensor] = {}
    for visit in reversed(trace.visits):
        match visit.input:
            case (Tensor() as steps, Tensor(shape=()) as length) if getattr(
                visit.layer, "_takes_lengths", False
            ):
                lengths |= {x: length for x in topological([steps]) if len(x.shape) > 1}
    return lengths


def _mistake(visit: Visit, padded: Container[Tensor], trace: Trace) -> str | None:
    remedy = getattr(visit.layer, "_against_padding", None)
    if remedy and visit.output in padded and isinstance(visit.input, Tensor):
        return f"the padding reaches the real steps through {describe(visit)}; {remedy}"
    if type(visit.layer).__name__ == "Last" and not getattr(visit.layer, "bidirectional", True):
        steps = visit.input[0] if isinstance(visit.input, tuple) else visit.input
        for earlier in (v for v in trace.visits if getattr(v.layer, "bidirectional", False)):
            if steps is (
                earlier.output[0] if isinstance(earlier.output, tuple) else earlier.output
            ):
                return (
                    f"at the last step, the backward direction of {describe(earlier)}, has seen "
                    "only that step; follow it with Last(bidirectional=True)"
                )
    return None


def warn_of_sequence_mistakes(trace: Trace) -> None:
    padded = lengths_by_sequence(trace)
    # A container comes after its parts, and is what the user wrote.
    if found := [*filter(None, (_mistake(visit, padded, trace) for visit in trace.visits))]:
        warnings.warn(found[-1], stacklevel=3)

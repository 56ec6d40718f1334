"""Warnings for padding that is read as data, and for a misread bidirectional layer.

Layers are recognized by their attributes, since importing their classes would make a cycle.
"""

import warnings
from collections.abc import Container

from minidx.compiler.graph.tensor import Tensor, Value
from minidx.compiler.graph.traversal import topological
from minidx.layers.trace import Trace, Visit, describe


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


def _steps_in(x: Value) -> Value:
    return x[0] if isinstance(x, tuple) else x


def _mistake(visit: Visit, padded: Container[Tensor], trace: Trace) -> str | None:
    remedy = getattr(visit.layer, "_against_padding", None)
    if remedy and visit.output in padded and isinstance(visit.input, Tensor):
        return f"the padding reaches the real steps through {describe(visit)}; {remedy}"
    if getattr(visit.layer, "_reads_only_the_end", False):
        for earlier in trace.visits:
            is_bidirectional = getattr(earlier.layer, "bidirectional", False)
            if is_bidirectional and _steps_in(earlier.output) is _steps_in(visit.input):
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

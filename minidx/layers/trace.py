"""What a pass over a net's `forward` methods records: its variables, and each layer's visit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.tensor import Tensor, Value
from minidx.compiler.storage import Slot
from minidx.gradients import GradClass
from minidx.shapes import Shape
from minidx.shapes.nested import leaves

PARAMS = "params"
STATISTICS = "statistics"

Estimate: TypeAlias = Literal["plain", "robust", "bins"]
Initial: TypeAlias = float | Callable[[np.random.Generator, Shape], ArrayLike]


@dataclass(frozen=True)
class Variable:
    """A parameter or a statistic, as its layer declared it and the wrappers around that changed it.

    A step updates only the rows of a sparse table that it looks up, and never the row `padding`.
    """

    place: Stored
    tensor: Tensor
    initial: Initial
    grad_class: GradClass = GradClass.OTHER
    frozen: bool = False
    lr_scale: float = 1.0
    quantization_scale: float | None = None
    is_sparse: bool = False
    padding: int | None = None


Structure: TypeAlias = "Variable | tuple[Structure, ...]"
"""Parameters, nested as the net's gradients are."""


@dataclass(frozen=True)
class Moments:
    """Statistics of each column of `source`, or of the targets if that is `None`. NaN until set.

    By `estimate`, `mean` and `std` hold: "plain", the mean and the standard deviation; "robust",
    the median and the interquartile range; "bins", the center and the width of each quantile bin.
    """

    mean: Variable
    std: Variable
    source: Tensor | None
    estimate: Estimate = "plain"


class Visited(Protocol):
    """A layer, to the readers of a trace."""

    _output_kind: ClassVar[str]


@dataclass(frozen=True)
class Visit:
    """One use of a layer in a trace.

    `name` is its prefix in the state dict. `parameters` are those that it declared itself. A leaf
    runs no inner layer. `Unstandardize` has `target_moments`, if its output is the net's.
    """

    name: str
    layer: Visited
    input: Value
    output: Value
    parameters: tuple[Variable, ...]
    is_leaf: bool
    target_moments: Moments | None


def describe(visit: Visit) -> str:
    return f"layer {visit.name}, {visit.layer!r}" if visit.name else repr(visit.layer)


def origins_of(visits: list[Visit]) -> dict[Tensor, Visit]:
    """The layer that made each node. Inner layers are visited first, so the first match wins."""
    origins: dict[Tensor, Visit] = {}
    for visit in visits:
        stack, seen = leaves(visit.output), set(leaves(visit.input))
        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                origins.setdefault(node, visit)
                stack.extend(node.inputs)
    return origins


@dataclass
class Trace:
    """Everything that one pass over a net declared. Without `slots`, all offsets are 0.

    `noise` has a placeholder for each draw of uniform random numbers. `taps` are the values that
    have a name, in order: those that layers gave one, and each layer's output.
    """

    slots: Mapping[str, Slot] | None = None
    is_bfloat16: bool = False
    variables: dict[str, Variable] = field(default_factory=dict)
    updates: dict[Stored, Tensor] = field(default_factory=dict)
    moments: list[Moments] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)
    statistics: dict[Tensor, Stored] = field(default_factory=dict)
    noise: list[Tensor] = field(default_factory=list)
    taps: list[tuple[str, Value]] = field(default_factory=list)
    declarations: int = 0

    @property
    def parameters(self) -> list[Variable]:
        return [v for v in self.variables.values() if v.place.arena == PARAMS]

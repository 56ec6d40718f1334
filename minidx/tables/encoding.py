"""How a table's columns become a net's input. It is kept in the model file."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from minidx.models.traced import Signature
from minidx.shapes import FloatArray
from minidx.tables import dates
from minidx.tables.attachments import Attachment
from minidx.tables.dates import DateOrder, Zone
from minidx.tables.scores import probabilities


@dataclass(frozen=True)
class NumberCode:
    """The encoding of a number, date or time. `fill` replaces an empty cell, `is_flagged` adds a
    missing-value flag, and `span` is the range of the training rows. `offset` is taken off a number
    whose digits float32 would lose."""

    name: str
    fill: float
    # A checkpoint's stamp holds the repr, which format 1 wrote without these.
    kind: Literal["number", "date", "datetime", "time"] = field(default="number", repr=False)
    is_flagged: bool = field(default=False, repr=False)
    span: tuple[float, float] | None = field(default=None, repr=False)
    offset: float = field(default=0.0, repr=False)
    zones: tuple[Zone, ...] = field(default=(), repr=False)

    @property
    def size(self) -> int:
        return dates.width_of(self.kind) + self.is_flagged

    @property
    def origin(self) -> float:
        """The day from which a date's trend counts. A near one keeps seconds within float32."""
        return float(math.floor(self.fill))

    @property
    def in_net(self) -> str:
        return f"{self.name} minus {self.offset!r}" if self.offset else self.name

    def shown(self, value: float) -> str:
        return f"{value:g}" if self.kind == "number" else dates.shown(value, self.kind)

    def described(self) -> list[str]:
        flag = [f"1 if {self.name} is unknown, else 0"] if self.is_flagged else []
        if self.kind == "number":
            return [f"{self.in_net} ({self.fill - self.offset!r} if unknown)", *flag]
        lines = dates.explained(self.name, self.kind, self.origin)
        return [*(f"{line} (take {self.shown(self.fill)} if unknown)" for line in lines), *flag]


@dataclass(frozen=True)
class CategoryCode:
    """A one-hot encoding of width `size`. Inputs beyond the last category are always 0."""

    name: str
    size: int
    categories: tuple[str, ...]
    match_case: bool

    @property
    def kind(self) -> str:
        return "category"


@dataclass(frozen=True)
class Encoding(Attachment):
    """The input columns in the net's order, the target, and how cells were written. Of two labels,
    the one at `positive` is looked for."""

    _section, _subject = "table", "the model's table encoding is"

    inputs: tuple[NumberCode | CategoryCode, ...]
    target: NumberCode | CategoryCode
    missing: tuple[str, ...]
    date_order: DateOrder | None = field(default=None, repr=False)
    positive: int = field(default=1, repr=False)
    weight: str | None = field(default=None, repr=False)
    group: str | None = field(default=None, repr=False)

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The label of each output, or `None` if the output is a number."""
        return self.target.categories if isinstance(self.target, CategoryCode) else None

    @property
    def offset(self) -> float:
        """What the net's output lacks of the target."""
        return self.target.offset if isinstance(self.target, NumberCode) else 0.0

    @property
    def kinds(self) -> dict[str, str]:
        return {code.name: code.kind for code in self.inputs}

    @property
    def width(self) -> int:
        return sum(code.size for code in self.inputs)

    @property
    def spans(self) -> dict[str, slice]:
        """Where each column is among the net's inputs."""
        ends = itertools.accumulate(code.size for code in self.inputs)
        return {c.name: slice(end - c.size, end) for c, end in zip(self.inputs, ends, strict=True)}

    def decoded(self, outputs: FloatArray) -> FloatArray:
        """The labels' probabilities, or a column of numbers in the target's units."""
        if isinstance(self.target, CategoryCode):
            return probabilities(outputs[:, : len(self.target.categories)])
        return np.add(outputs, self.target.offset, dtype=float)

    def describe_inputs(self) -> list[str]:
        """A line for each of the net's inputs. The lines hold users' text, unescaped."""
        lines = []
        for code in self.inputs:
            if isinstance(code, NumberCode):
                lines += code.described()
            else:
                lines += [f"1 if {code.name} is {name}, else 0" for name in code.categories]
                lines += ["always 0"] * (code.size - len(code.categories))
        return lines


def encoding_of(attachments: Mapping[str, str], signature: Signature) -> Encoding | None:
    """The encoding of a model that was trained on a table, and otherwise `None`."""
    if (encoding := Encoding.among(attachments)) is None:
        return None
    codes = [code for code in (*encoding.inputs, encoding.target) if isinstance(code, CategoryCode)]
    shapes = (encoding.width,), (encoding.target.size,)
    if (
        shapes != tuple(spec.shape for spec in signature.inputs + signature.outputs)
        or any(len(code.categories) > code.size for code in codes)
        or encoding.labels == ()
        or encoding.positive not in (0, 1)
    ):
        raise Encoding.damaged("it doesn't fit the net")
    return encoding

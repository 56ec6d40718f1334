"""A header's structs and public functions, each of which can use the caller's buffers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidx.compiler.precision import DType, numpy_dtype
from minidx.export.c_text import block, expressions, indented
from minidx.shapes.strides import round_up


@dataclass(frozen=True)
class Struct:
    """`members` are declarations."""

    members: list[str]
    size: int
    alignment: int

    @classmethod
    def of(cls, arrays: Mapping[str, tuple[DType, int]], floats: np.dtype[Any]) -> Struct:
        """From each array's type and length. The widest come first, which leaves no gaps."""
        widths = {name: numpy_dtype(dtype, floats).itemsize for name, (dtype, _) in arrays.items()}
        members, size = [], 0
        for name in sorted(arrays, key=lambda name: -widths[name]):
            dtype, length = arrays[name]
            members.append(f"{expressions(floats).name_of(dtype)} {name}[{length}];")
            size += widths[name] * length
        alignment = max(widths.values(), default=1)
        return cls(members, round_up(size, alignment), alignment)

    def after_union(self, parts: Mapping[str, Routine]) -> Struct:
        """With a first member `part`, in which these routines' buffers share their memory."""
        members = [f"{routine.name}_buffers {name};" for name, routine in parts.items()]
        union = ["union {", *indented(members), "} part;"]
        inner = max(routine.buffers.alignment for routine in parts.values())
        largest = max(1, *(routine.buffers.size for routine in parts.values()))
        start = round_up(round_up(largest, inner), self.alignment)
        alignment = max(inner, self.alignment)
        return Struct(union + self.members, round_up(start + self.size, alignment), alignment)

    def definition(self, name: str) -> list[str]:
        return ["typedef struct {", *indented(self.members or ["char unused;"]), f"}} {name};"]


@dataclass(frozen=True)
class Routine:
    """A public function. `arguments` has the declaration of each, by name."""

    name: str
    arguments: Mapping[str, str]
    buffers: Struct
    body: list[str]

    @property
    def signature(self) -> str:
        return f"void {self.name}({', '.join(self.arguments.values())})"

    def call(self, buffers: str) -> str:
        return f"{self.name}_with({', '.join([buffers, *self.arguments])});"

    def definition(self, linkage: str) -> list[str]:
        takes = ", ".join([f"{self.name}_buffers *buffers", *self.arguments.values()])
        words = {w for line in self.body if "/*" not in line for w in re.findall(r"\w+", line)}
        unused = [f"(void){name};" for name in ("buffers", *self.arguments) if name not in words]
        on_the_stack = [f"{self.name}_buffers buffers;", self.call("&buffers")]
        return [
            *self.buffers.definition(f"{self.name}_buffers"),
            "",
            *block(f"{linkage} void {self.name}_with({takes})", [*unused, *self.body]),
            "",
            *block(f"{linkage} {self.signature}", on_the_stack),
            "",
        ]

"""Frozen graphs as the text of one C header."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import stored
from minidx.compiler.graph.simplify import Simplifier
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.loops import ir
from minidx.compiler.loops.lowering import lower
from minidx.compiler.precision import numpy_dtype
from minidx.export import c_math, c_text
from minidx.export.c_function import FunctionBody
from minidx.export.c_globals import Globals
from minidx.export.c_routines import Routine, Struct
from minidx.export.c_text import block, comment, counting, wrapped
from minidx.export.graph import CONSTANTS, FLOAT, ExportGraph, size
from minidx.export.legend import Legend
from minidx.export.report import ExportReport
from minidx.layers.trace import describe
from minidx.shapes import Array

# C99 compilers need not take a string of more than 4,095 bytes, and a character has up to four.
_LONGEST_LABEL = 1000

_FUNCTIONS = ("forward", "step", "forward_raw", "step_raw", "quantize", "dequantize")
_OWN_NAMES = [
    *(name + ending for name in _FUNCTIONS for ending in ("", "_with", "_buffers")),
    *("row", "encode", "predict", "label", "self_check", "state", "reset"),
    *("tanh", "sigmoid", "exp"),
]


def _with_tables_by_row(net: ExportGraph) -> ExportGraph:
    tables = {node.inputs[0] for node in net.nodes() if isinstance(node.op, opset.Gather)}

    def relaid(original: Tensor, node: Tensor) -> Tensor:
        place = node.op
        if original not in tables or not isinstance(place, opset.Stored) or place in net.writes:
            return node
        by_row = replace(place.slot, strides=(1, node.shape[0]))
        return stored(replace(place, slot=by_row), node.dtype)

    return net.rewritten(relaid)


def _length(place: opset.Stored) -> int:
    return place.slot.end - place.slot.offset


def _in_memory(values: Array, place: opset.Stored) -> Array:
    memory = np.zeros(_length(place), values.dtype)
    replace(place.slot, offset=0).view(memory)[...] = values
    return memory


class Header:
    """Every name that it defines starts with `prefix`.

    `stages` are a net, or the three parts of a quantized one. With `has_state`, it is one step.
    """

    def __init__(self, stages: Sequence[ExportGraph], prefix: str, *, has_state: bool) -> None:
        self._prefix, self._macro, self._has_state = prefix, prefix.upper(), has_state
        self._stages, self._floats = stages, stages[0].constants.dtype
        self._globals, self._c = Globals(prefix, _OWN_NAMES), c_text.expressions(self._floats)
        if has_state and self._floats == FLOAT and len(stages) == 1:
            self._c = replace(self._c, own=c_math.calls(prefix))
        self._core = stages[len(stages) // 2]
        self._members = {place: f"memory_{k}" for k, place in enumerate(self._core.writes)}
        state = {self._members[p]: (x.dtype, _length(p)) for p, x in self._core.writes.items()}
        self._state = Struct.of(state, self._floats)
        verb = "step" if has_state else "forward"
        names = [verb] if len(stages) == 1 else ["quantize", f"{verb}_raw", "dequantize"]
        self.routines = [self._routine(*pair) for pair in zip(names, stages, strict=True)]
        self._main = self.routines[0] if len(stages) == 1 else self._chained(verb)
        self._reset = self._resetting()

    def _arguments(
        self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], has_state: bool
    ) -> dict[str, str]:
        state = {"state": f"{self._prefix}_state *state"} if has_state else {}
        takes = {name: f"const {self._c.name_of(x.dtype)} *{name}" for name, x in inputs.items()}
        gives = {name: f"{self._c.name_of(y.dtype)} *{name}" for name, y in outputs.items()}
        return state | takes | gives

    def _routine(self, name: str, net: ExportGraph) -> Routine:
        arguments = self._arguments(net.inputs, net.outputs, self._has_state and net is self._core)
        net = _with_tables_by_row(net)
        nests = lower(net.program.rewritten(Simplifier()), has_guards=True)
        leaves = {x.op.name: (x.op, x) for x in net.nodes() if isinstance(x.op, opset.Stored)}
        known = {place.name: f"state->{member}" for place, member in self._members.items()}
        for argument, x in net.inputs.items():
            if isinstance(x.op, opset.Feed | opset.Stored):
                known[x.op.name] = argument
        names, constants, layers = {}, {}, dict[ir.Buffer, str]()
        for buffer in ir.buffers(nests):
            if buffer.kind == "stored" and buffer.name == CONSTANTS:
                place, node = leaves[buffer.label]
                constants[buffer] = _in_memory(net.constants.of(node), place)
                if node in net.origins:
                    layers[buffer] = describe(net.origins[node])
            elif buffer.kind == "result":
                names[buffer] = buffer.name
            elif buffer.kind != "temporary":
                names[buffer] = known[buffer.label or buffer.name]
        body = FunctionBody(nests, self._c, self._globals, names, constants, layers)
        arrays = {f"{dtype}_values": (dtype, length) for dtype, length in body.lengths.items()}
        buffers = Struct.of(arrays, self._floats)
        return Routine(f"{self._prefix}_{name}", arguments, buffers, body.lines)

    def _chained(self, name: str) -> Routine:
        """The routine that calls the three parts in turn."""
        raw = {**self._core.inputs, **self._core.outputs}
        between = Struct.of({n: (x.dtype, size(x)) for n, x in raw.items()}, self._floats)
        parts = {r.name.removeprefix(f"{self._prefix}_"): r for r in self.routines}
        body = [f"{self._c.name_of(x.dtype)} *const {n} = buffers->{n};" for n, x in raw.items()]
        body += [routine.call(f"&buffers->part.{part}") for part, routine in parts.items()]
        first, *_, last = self._stages
        arguments = self._arguments(first.inputs, last.outputs, self._has_state)
        return Routine(f"{self._prefix}_{name}", arguments, between.after_union(parts), body)

    def _resetting(self) -> list[str]:
        lines = ["memset(state, 0, sizeof *state);"]
        for place, values in self._core.initial.items():
            dtype = numpy_dtype(self._core.writes[place].dtype, self._floats)
            memory = _in_memory(np.asarray(values, dtype), place)
            member = f"state->{self._members[place]}"
            if len(np.unique(memory)) > 1:
                source = self._globals.array(place.name, memory)
                lines.append(f"memcpy({member}, {source}, sizeof {member});")
            elif memory[0]:
                number = self._c.literal(memory[0]) if dtype.kind == "f" else memory[0]
                lines.append(f"{counting('i', len(memory))} {member}[i] = {number};")
        return lines

    @property
    def report(self) -> ExportReport:
        raw = self.routines[1].buffers.size if len(self.routines) > 1 else None
        return ExportReport(
            self._main.name,
            self._globals.flash_bytes,
            self._main.buffers.size,
            state_bytes=self._state.size,
            raw_stack_bytes=raw,
        )

    def _opening(self, layers: str, legend: Legend, report: ExportReport) -> list[str]:
        inputs, macro, main = self._stages[0].inputs, self._macro, self._main.name
        has_indices = any(x.dtype == "int32" for x in inputs.values())
        indices = " An index of -1, or one out of range, adds nothing." if has_indices else ""
        takes, gives = (
            " and ".join(str(x.shape) for x in side.values()) or "()"
            for side in (inputs, self._stages[-1].outputs)
        )
        unit, memory = "sample", "It keeps no state"
        if self._has_state:
            unit = "step"
            memory = f"Call {self._prefix}_reset(&state) first. It keeps no other state"
        parts = [f"    {r.signature};" for r in self.routines if r is not self._main]
        labels = [
            f"The largest of these is the prediction of {legend.labels_of}.",
            "They are logits: apply softmax to them to get probabilities.",
            f"{self._prefix}_label(k) returns the label of output[k].",
        ]
        paragraphs = [
            ["A trained net, written by minidx. Export it again rather than edit it."],
            [f"    {self._main.signature};"],
            wrapped(
                f"It takes one {unit} of shape {takes} and gives shape {gives}, "
                f"in row-major order; the arrays must not overlap.{indices} "
                f"Any scaling learned from the data is inside. {memory} and uses no heap, "
                f"so threads and interrupts may call it at once. {main}_with takes a pointer to a "
                f"{main}_buffers first, and uses that in place of the stack."
            ),
            ["It calls these in turn. Each has a form that ends in _with too."] if parts else [],
            parts,
            [line for text in str(report).splitlines() for line in wrapped(text)],
            layers.splitlines(),
            [f"input[{k}]: {text}" for k, text in enumerate(legend.inputs)],
            [f"output[{k}]: {text}" for k, text in enumerate(legend.outputs)],
            [] if legend.labels_of is None else labels,
            wrapped(
                f"Define {macro}_SELF_CHECK before this file to get test vectors and "
                f"{self._prefix}_self_check(). Define {macro}_API to give the functions another "
                "linkage than static inline."
            ),
        ]
        lines = [line for paragraph in paragraphs if paragraph for line in (*paragraph, "")]
        return c_text.block_comment(lines[:-1])

    def _labels(self, legend: Legend) -> list[str]:
        if legend.labels_of is None:
            return []
        count = f"{self._macro}_LABEL_COUNT"
        strings = (f"{c_text.string(label[:_LONGEST_LABEL])}," for label in legend.outputs)
        body = [
            f"static const char *const labels[{count}] = {{",
            *c_text.indented(strings),
            "};",
            f'return output >= 0 && output < {count} ? labels[output] : "";',
        ]
        return [
            f"#define {count} {len(legend.outputs)}",
            "",
            comment("The label of an output, in UTF-8."),
            *block(f"{self._macro}_API const char *{self._prefix}_label(int32_t output)", body),
            "",
        ]

    def text(self, layers: str, legend: Legend, report: ExportReport, ending: list[str]) -> str:
        macro, prefix, api = self._macro, self._prefix, f"{self._macro}_API"
        arguments = {
            n: x for net in self._stages for n, x in (*net.inputs.items(), *net.outputs.items())
        }
        reset = block(f"{api} void {prefix}_reset({prefix}_state *state)", self._reset)
        state = [*self._state.definition(f"{prefix}_state"), "", *reset, ""]
        routines = self.routines if len(self.routines) == 1 else [*self.routines, self._main]
        body = [
            *(f"#include <{name}.h>" for name in ("math", "stdint", "string")),
            "",
            f"#ifndef {api}",
            f"#define {api} static inline",
            "#endif",
            "",
            *(f"#define {macro}_{name.upper()}_SIZE {size(x)}" for name, x in arguments.items()),
            "",
            *self._labels(legend),
            *self._globals.arrays,
            "",
            *(c_math.definitions(prefix) if self._c.own else []),
            *self._globals.helpers,
            *(state if self._has_state else []),
            *(line for routine in routines for line in routine.definition(api)),
            *ending,
        ]
        code = "\n".join(body)
        # With a guard of the name alone, a second net of that name would silently be the first.
        guard = f"{macro}_H_{hashlib.sha256(code.encode()).hexdigest()[:8].upper()}"
        opening = [*self._opening(layers, legend, report), f"#ifndef {guard}", f"#define {guard}"]
        return "\n".join([*opening, "", code, "", "#endif", ""])

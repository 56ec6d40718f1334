"""A frozen net as the text of one C header."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import stored
from minidx.compiler.graph.scans import Body
from minidx.compiler.graph.simplify import Simplifier
from minidx.compiler.graph.streaming import STATE
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.loops import ir
from minidx.compiler.loops.lowering import lower
from minidx.export import c_math, c_text, patterns
from minidx.export.c_function import FunctionBody, Named
from minidx.export.c_text import block, comment, wrapped
from minidx.export.graph import FLOAT, ExportGraph, dtype_of, size
from minidx.export.integers import Product
from minidx.export.legend import Legend
from minidx.export.report import ExportReport
from minidx.layers.scope import describe

# C99 compilers need not take a string of more than 4,095 bytes, and a character has up to four.
_LONGEST_LABEL = 1000

_OWN_NAMES = ("forward", "label", "self_check", "state", "reset", "step", "tanh", "sigmoid", "exp")


def _laid_out(net: ExportGraph) -> ExportGraph:
    """Store a matrix `[in][out]` if a row of sums reads it, as in sparse and float products."""
    by_column = set()
    for outer in net.nodes():
        body = Body(outer) if isinstance(outer.op, opset.Scan) else None
        for node in body.nodes if body else [outer]:
            if isinstance(node.op, opset.Gather):
                by_column.add(node.inputs[0])
            elif (found := patterns.as_matrix_product(node)) and found.transposed:
                matrix = body.shared[found.matrix] if body else found.matrix
                if found.x.dtype != "int32":
                    by_column.add(matrix)

    def relaid(original: Tensor, node: Tensor) -> Tensor:
        if original not in by_column or not isinstance(place := node.op, opset.Stored):
            return node
        return stored(replace(place, slot=replace(place.slot, strides=(1, node.shape[0]))))

    return net.rewritten(relaid)


class Header:
    """Every name that it defines starts with `prefix`. With `is_stream`, `net` is one step."""

    def __init__(
        self, net: ExportGraph, prefix: str, products: Sequence[Product], is_stream: bool = False
    ) -> None:
        self._is_stream, self._state = is_stream, dict[str, int]()
        self._net, self._prefix, self._macro = _laid_out(net), prefix, prefix.upper()
        self._accumulators = {product.weights: product.accumulator for product in products}
        self._taken = {f"{prefix}_{name}" for name in _OWN_NAMES}
        self._taken |= {f"{prefix}_test_{name}s" for name in (*net.inputs, *net.outputs)}
        self._constants: list[str] = []
        self._flash_bytes = 0
        nests = lower(self._net.program.rewritten(Simplifier()))
        leaves = {n.op.name: n for n in self._net.nodes() if isinstance(n.op, opset.Stored)}
        arrays = {}
        for buffer in ir.buffers(nests):
            if buffer.kind == "stored" and buffer.name == STATE:
                self._state[member := f"memory_{len(self._state)}"] = buffer.size
                arrays[buffer] = Named(f"state->{member}", FLOAT)
            elif buffer.kind == "stored":
                arrays[buffer] = self._define(leaves[buffer.label])
            elif buffer.kind == "feed":
                name = next(n for n, x in net.inputs.items() if x.op == opset.Feed(buffer.name))
                arrays[buffer] = Named(name, dtype_of(net.inputs[name]))
            elif buffer.kind == "result":
                arrays[buffer] = Named(buffer.name, FLOAT)
        self._function = FunctionBody(nests, arrays, c_math.calls(prefix) if is_stream else {})
        unused = [name for name in net.inputs if name not in (a.name for a in arrays.values())]
        if is_stream and (not self._state):
            unused.append("state")
        self._function.line(*(f"(void){name};" for name in unused))

    def _define(self, node: Tensor) -> Named:
        assert isinstance(node.op, opset.Stored)
        label, values = node.op.name, self._net.constants.of(node)
        name = f"{self._prefix}_{c_text.identifier(label) or 'array'}"
        while name in self._taken:
            name += "_2"
        self._taken.add(name)
        layout = ""
        if values.ndim == 2 and min(values.shape) > 1 and node.op.slot.strides[0] == 1:
            values, layout = values.T, ", stored transposed"
        self._constants += [comment(f"{label}: {node.shape}{layout}"), *c_text.array(name, values)]
        self._flash_bytes += values.nbytes
        visit = self._net.origins.get(node)
        accumulator = self._accumulators.get(label, FLOAT)
        return Named(name, values.dtype, accumulator, describe(visit) if visit else "")

    @property
    def report(self) -> ExportReport:
        name = f"{self._prefix}_{'step' if self._is_stream else 'forward'}"
        state_bytes = FLOAT.itemsize * sum(self._state.values())
        return ExportReport(
            name, self._flash_bytes, self._function.stack_bytes, state_bytes=state_bytes
        )

    @property
    def _signature(self) -> str:
        takes = (f"const {c_text.type_of(dtype_of(x))} *{n}" for n, x in self._net.inputs.items())
        gives = (f"float *{name}" for name in self._net.outputs)
        state = [f"{self._prefix}_state *state"] if self._is_stream else []
        return f"void {self.report.function}({', '.join([*state, *takes, *gives])})"

    def _stream_parts(self) -> list[str]:
        if not self._is_stream:
            return []
        prefix, members = self._prefix, self._state or {"unused": 1}
        return [
            *c_math.definitions(prefix),
            "typedef struct {",
            *c_text.indented(f"float {name}[{size}];" for name, size in members.items()),
            f"}} {prefix}_state;",
            "",
            *block(
                f"{self._macro}_API void {prefix}_reset({prefix}_state *state)",
                ["memset(state, 0, sizeof *state);"],
            ),
            "",
        ]

    def _opening(self, layers: str, legend: Legend, report: ExportReport) -> list[str]:
        net, macro = self._net, self._macro
        has_indices = any(x.dtype == "int32" for x in net.inputs.values())
        indices = " An index of -1, or one out of range, adds nothing." if has_indices else ""
        takes, gives = (
            " and ".join(str(x.shape) for x in side.values()) for side in (net.inputs, net.outputs)
        )
        unit, memory = "sample", "It keeps no state"
        if self._is_stream:
            unit, reset = "step", f"{self._prefix}_reset(&state)"
            memory = f"Call {reset} before each signal. It keeps no other state"
        paragraphs = [
            ["A trained net, written by minidx. Export it again rather than edit it."],
            [f"    {self._signature};"],
            wrapped(
                f"It takes one {unit} of shape {takes} and gives shape {gives}, "
                f"in row-major order; the arrays must not overlap.{indices} "
                f"Any scaling learned from the data is inside. {memory} and uses no heap, "
                "so threads and interrupts may call it at once."
            ),
            [line for text in str(report).splitlines() for line in wrapped(text)],
            wrapped(_INTEGER_LAYOUT) if self._accumulators else [],
            layers.splitlines(),
            [f"input[{k}]: {text}" for k, text in enumerate(legend.inputs)],
            [f"output[{k}]: {text}" for k, text in enumerate(legend.outputs)],
            [
                f"The largest of these is the prediction of {legend.labels_of}.",
                "They are logits: apply softmax to them to get probabilities.",
                f"{self._prefix}_label(k) returns the label of output[k].",
            ]
            if legend.labels_of is not None
            else [],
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
        macro, arguments = self._macro, {**self._net.inputs, **self._net.outputs}
        body = [
            "#include <math.h>",
            "#include <stdint.h>",
            *(["#include <string.h>"] if self._is_stream else []),
            "",
            f"#ifndef {macro}_API",
            f"#define {macro}_API static inline",
            "#endif",
            "",
            *(f"#define {macro}_{name.upper()}_SIZE {size(x)}" for name, x in arguments.items()),
            "",
            *self._labels(legend),
            *self._constants,
            "",
            *self._stream_parts(),
            *block(f"{macro}_API {self._signature}", self._function.lines),
            "",
            *ending,
        ]
        code = "\n".join(body)
        # With a guard of the name alone, a second net of that name would silently be the first.
        guard = f"{macro}_H_{hashlib.sha256(code.encode()).hexdigest()[:8].upper()}"
        opening = [*self._opening(layers, legend, report), f"#ifndef {guard}", f"#define {guard}"]
        return "\n".join([*opening, "", code, "", "#endif", ""])


_INTEGER_LAYOUT = (
    "Each matrix is an array of integers, *_q. A dense one is stored [out][in]: its input becomes "
    "the int16 q[i] = round((x[i] - center[i]) * gain[i]), and its output is "
    "scale[o] * sum(weight[o][i] * q[i]) + offset[o]. A sparse one is stored [in][out], and sums "
    "the rows of the active indices. Sums are integers; all between two products is float."
)

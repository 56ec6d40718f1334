"""The CUDA dialect of C: one kernel, with its parameters and its threads."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TypeAlias

from minidx.compiler.backends.cuda.axes import Axes, row_stride
from minidx.compiler.c.expressions import CExpressions
from minidx.compiler.c.writer import INDENT, Writer, affine
from minidx.compiler.graph.opset import RowCount
from minidx.compiler.graph.program import PER_STEP, REPORTED
from minidx.compiler.loops import ir
from minidx.compiler.loops.ir import Access, Buffer
from minidx.shapes.strides import ceil_div

THREADS = 256
"""The threads in a block. A small tile uses fewer."""

CURSOR = "cursor"
"""The position of the next batch. It is in device memory, so one CUDA graph serves every step."""

# NVRTC comes without the C library's headers.
_PRELUDE = """\
typedef {real} real;
typedef int int32_t;
typedef unsigned uint32_t;
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
#ifndef NAN
#define NAN __int_as_float(0x7fffffff)
#endif
struct Cursor {{ long long position, stop, batch_size, step; }};
// Adding just under half of the dropped range, and the last bit that stays, rounds ties to even.
__device__ inline float round_bfloat16(float x) {{
    const unsigned bits = __float_as_uint(x);
    return isnan(x) ? x : __uint_as_float((bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u);
}}
"""

Argument: TypeAlias = Buffer | str
"""A pointer to a buffer, or to the whole of a bound array, by its name."""

Grid: TypeAlias = Callable[[int], tuple[int, int]]
"""Maps the largest batch size to the grid's dimensions. A launch with an empty grid is skipped."""


@dataclass(frozen=True)
class Launch:
    """A kernel launch. `text` is the kernel's source from its parameter list on. It names no
    buffer, so identical layers share one kernel.

    No index in it exceeds `reach` times the batch size. `needs` maps a batch size to the elements
    used, for buffers that a small batch only partly uses. In a scan, `offsets` advances some
    arguments by that many floats.
    """

    text: str
    arguments: tuple[Argument, ...]
    threads: int
    grid: Grid
    reach: int
    needs: Mapping[Buffer, Callable[[int], int]] = field(default_factory=dict)
    offsets: Mapping[Argument, int] = field(default_factory=dict)


def prelude(c: CExpressions) -> str:
    return _PRELUDE.format(real=c.type)


def module(launches: Sequence[Launch], c: CExpressions) -> tuple[str, list[str]]:
    """The source of all kernels, and the name of each launch's."""
    distinct = dict.fromkeys((launch.threads, launch.text) for launch in launches)
    names = {key: f"kernel_{number}" for number, key in enumerate(distinct)}
    kernels = (
        f'extern "C" __global__ void __launch_bounds__({threads}) {name}{text}'
        for (threads, text), name in names.items()
    )
    source = "\n".join([prelude(c), *kernels])
    return source, [names[launch.threads, launch.text] for launch in launches]


def _factors(step: Access | ir.Counter, cast: str = "") -> dict[str, int]:
    counters = {f"{cast}i{axis}": stride for axis, stride in enumerate(step.strides)}
    return {f"{cast}row": row_stride(step), **counters}


class KernelWriter(Writer):
    """The counter of axis `k` is `i<k>`, that of the rows is `row`, and their number is `rows`.

    `step_widths` has the length of a step's row in each of the arenas that have one.
    """

    def __init__(self, c: CExpressions, step_widths: dict[str, int]) -> None:
        super().__init__(c)
        self._step_widths = step_widths
        self._parameters: dict[Argument, tuple[str, str]] = {CURSOR: ("Cursor", CURSOR)}
        self._written: set[Argument] = set()
        self._reach = 1
        self.line(
            "const long long left = cursor->stop - cursor->position;",
            "const unsigned rows = left < cursor->batch_size ? left : cursor->batch_size;",
        )

    def loop(
        self, name: str, start: int | str, stop: int | str, step: int = 1, unroll: int = 0
    ) -> AbstractContextManager[None]:
        if unroll:
            self.line(f"#pragma unroll {unroll}")
        return self.block(f"for (unsigned {name} = {start}; {name} < {stop}; {name} += {step})")

    def unrolled(self, name: str, count: int) -> AbstractContextManager[None]:
        """A fully unrolled loop, so that the arrays it indexes can live in registers."""
        self.line("#pragma unroll")
        return self.loop(name, 0, count)

    def barrier(self) -> None:
        self.line("__syncthreads();")

    def array(self, what: Argument, type: str, *, writes: bool = False) -> str:
        """The parameter that points to `what`."""
        if writes:
            self._written.add(what)
        return self._parameters.setdefault(what, (type, f"p{len(self._parameters)}"))[1]

    def pointer(self, buffer: Buffer, *, writes: bool = False) -> str:
        """The address of the buffer's first element for this batch."""
        if buffer.kind == "stored" and buffer.name in (PER_STEP, REPORTED):
            arena, width = self.array(buffer.name, "real", writes=writes), self._step_widths
            return f"({arena} + cursor->step * {width[buffer.name]} + {buffer.start})"
        self._reach = max(self._reach, buffer.size * buffer.batched)
        name = self.array(buffer, "int" if buffer.dtype == "int32" else "real", writes=writes)
        return f"({name} + cursor->position * {buffer.size})" if buffer.kind == "result" else name

    def element(self, access: Access, *, writes: bool = False) -> str:
        index = affine(access.offset, _factors(access))
        return f"{self.pointer(access.buffer, writes=writes)}[{index}]"

    def counters(self, index: str, axes: Axes) -> None:
        """Define the loop counters of `axes` by unraveling the flat `index`."""
        inner = axes.per_row
        if axes.rows:
            self._reach = max(self._reach, inner)
            self.line(f"const int row = {index} / {inner}u;")
        for place, size in zip(axes.places, axes.sizes, strict=True):
            inner //= size
            self.line(f"const int i{place} = {index} / {inner}u % {size}u;")

    def each_point(self, axes: Axes) -> Grid:
        """Give each thread one `point` of `axes` for the rest of the kernel."""
        self.line(f"const unsigned point = blockIdx.x * {THREADS} + threadIdx.x;")
        self.line(f"if (point >= {axes.count_text}) return;")
        self.counters("point", axes)
        return lambda rows: (ceil_div(axes.count(rows), THREADS), 1)

    def position(self, step: ir.Counter | RowCount) -> str:
        if isinstance(step, RowCount):
            return "(real)rows"
        return f"(int)({affine(step.offset, _factors(step, '(unsigned)'))})"

    def launch(self, grid: Grid, threads: int = THREADS) -> Launch:
        parameters = ", ".join(
            f"{'' if what in self._written else 'const '}{type} *__restrict__ {name}"
            for what, (type, name) in self._parameters.items()
        )
        body = "".join(f"{INDENT}{line}\n" for line in self.lines)
        text = f"({parameters}) {{\n{body}}}\n"
        return Launch(text, tuple(self._parameters), threads, grid, self._reach)


NewWriter: TypeAlias = Callable[[], KernelWriter]

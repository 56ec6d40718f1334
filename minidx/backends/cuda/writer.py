"""Writing one CUDA kernel, so that the code which does so reads like the loops it emits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from minidx.backends.cuda.axes import Axes, needed, row_stride
from minidx.graph.program import LOSSES, PER_STEP
from minidx.loops import ir
from minidx.loops.c_expressions import CExpressions, index_literal
from minidx.loops.ir import Access, Buffer, Kernel
from minidx.shapes import ceil_div

THREADS = 256
"""The size of a block, but for that of a small tile."""

CURSOR = "cursor"
"""The array that says which batch is next. It is on the device, so one graph serves every step."""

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
"""

# Adding just under half of the dropped range, and the last bit that stays, rounds ties to even.
_ROUND_BFLOAT16 = (
    "isnan({a}) ? {a} : __uint_as_float("
    "(__float_as_uint({a}) + 0x7fffu + (__float_as_uint({a}) >> 16 & 1u)) & 0xffff0000u)"
)

Argument: TypeAlias = Buffer | str
"""A pointer to a buffer, or to the whole of a bound array, by its name."""

Grid: TypeAlias = Callable[[int], tuple[int, int]]
"""The blocks that cover a batch of up to so many rows. With none, the launch is left out."""


@dataclass(frozen=True)
class Launch:
    """`text` is a kernel from its parameters on. It names no buffer, so that like layers share one.

    No index in it exceeds `reach` times the number of rows. For buffers of which a small batch
    uses only the start, `needs` gives the elements that so many rows use.
    """

    text: str
    arguments: tuple[Argument, ...]
    threads: int
    grid: Grid
    reach: int
    needs: Mapping[Buffer, Callable[[int], int]] = field(default_factory=dict)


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


def _affine(step: Access | ir.Counter, cast: str = "") -> str:
    factors = {"row": row_stride(step), **{f"i{k}": s for k, s in enumerate(step.strides)}}
    terms = [f"{cast}{name} * {factor}" for name, factor in factors.items() if factor]
    return " + ".join([*terms, str(step.offset)] if step.offset or not terms else terms)


class Writer:
    """The counter of axis `k` is `i<k>`, that of the rows is `row`, and their number is `rows`.

    `step_widths` has the length of a step's row in each of the arenas that have one.
    """

    def __init__(self, c: CExpressions, step_widths: dict[str, int]) -> None:
        self.c, self._step_widths = c, step_widths
        self._parameters: dict[Argument, tuple[str, str]] = {CURSOR: ("Cursor", CURSOR)}
        self._written: set[Argument] = set()
        self._head = [
            "const long long left = cursor->stop - cursor->position;",
            "const unsigned rows = left < cursor->batch_size ? left : cursor->batch_size;",
        ]
        self._lines: list[str] = []
        self._depth, self._reach = 0, 1

    def line(self, *lines: str) -> None:
        self._lines += ["  " * self._depth + line for line in lines]

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loop(
        self, name: str, start: int | str, stop: int | str, step: int = 1, unroll: int = 0
    ) -> Iterator[None]:
        if unroll:
            self.line(f"#pragma unroll {unroll}")
        with self.block(f"for (unsigned {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield

    @contextmanager
    def unrolled(self, name: str, count: int) -> Iterator[None]:
        """A loop that is written out, so that the arrays it indexes can live in registers."""
        self.line("#pragma unroll")
        with self.loop(name, 0, count):
            yield

    def barrier(self) -> None:
        self.line("__syncthreads();")

    def array(self, what: Argument, type: str, *, writes: bool = False) -> str:
        """The parameter that points to `what`."""
        self._written.update([what] if writes else [])
        return self._parameters.setdefault(what, (type, f"p{len(self._parameters)}"))[1]

    def pointer(self, buffer: Buffer, *, writes: bool = False) -> str:
        """The address of the buffer's first element for this batch."""
        if buffer.kind == "stored" and buffer.name in (PER_STEP, LOSSES):
            arena, width = self.array(buffer.name, "real", writes=writes), self._step_widths
            return f"({arena} + cursor->step * {width[buffer.name]} + {buffer.start})"
        self._reach = max(self._reach, buffer.size * buffer.batched)
        name = self.array(buffer, "int" if buffer.is_index else "real", writes=writes)
        return f"({name} + cursor->position * {buffer.size})" if buffer.kind == "result" else name

    def element(self, access: Access, *, writes: bool = False) -> str:
        return f"{self.pointer(access.buffer, writes=writes)}[{_affine(access)}]"

    def counters(self, index: str, axes: Axes) -> None:
        """Define the counters of `axes` at their point number `index`."""
        inner = axes.a_row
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

    def values(self, code: ir.Code, roots: Sequence[int], reduced: str = "") -> list[str]:
        """Compute the instructions `roots` of `code`. Gives their names."""
        for place in needed(code, roots):
            text, is_index = self._instruction(code[place], reduced)
            self.line(f"const {'int' if is_index else 'real'} v{place} = {text};")
        return [f"v{place}" for place in roots]

    def _instruction(self, step: ir.Instruction, reduced: str) -> tuple[str, bool]:
        match step:
            case Access():
                return self.element(step), step.buffer.is_index
            case ir.Number(constant, is_index):
                value = constant.value
                return index_literal(int(value)) if is_index else self.c.literal(value), is_index
            case ir.Counter():
                return f"(int)({_affine(step, '(unsigned)')})", True
            case ir.Reduced():
                return reduced, False
            case ir.Apply("round_bfloat16", (operand,)):
                return _ROUND_BFLOAT16.format(a=f"v{operand}"), False
            case ir.Apply(function, operands, is_index):
                names = [f"v{place}" for place in operands]
                return self.c.apply(function, names, is_index=is_index), is_index
        return "rows", False

    def finish(self, kernel: Kernel, reduced: str = "") -> None:
        """The body and the stores at the current point."""
        values = self.values(kernel.body, [store.value for store in kernel.stores], reduced)
        for store, value in zip(kernel.stores, values, strict=True):
            self.line(f"{self.element(store.target, writes=True)} = {value};")

    def launch(self, grid: Grid, threads: int = THREADS) -> Launch:
        parameters = ", ".join(
            f"{'' if what in self._written else 'const '}{type} *__restrict__ {name}"
            for what, (type, name) in self._parameters.items()
        )
        body = "".join(f"  {line}\n" for line in (*self._head, *self._lines))
        text = f"({parameters}) {{\n{body}}}\n"
        return Launch(text, tuple(self._parameters), threads, grid, self._reach)


NewWriter: TypeAlias = Callable[[], Writer]

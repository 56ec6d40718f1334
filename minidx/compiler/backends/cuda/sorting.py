"""A stable radix sort of a batch's indices, one byte in each pass.

Each block takes a contiguous stretch of the entries, and its thread `d` handles the digit `d`. Only
counts are added atomically, so the result never depends on how threads are scheduled.
"""

from minidx.compiler.backends.cuda.writer import THREADS, KernelWriter, Launch, NewWriter
from minidx.compiler.loops.ir import Buffer
from minidx.shapes.strides import ceil_div

_BITS = THREADS.bit_length() - 1


def _integers(size: int, *, batched: bool = False) -> Buffer:
    return Buffer("temporary", size, batched, dtype="int32")


def _exclusive_scan(w: KernelWriter, value: str) -> None:
    """Define `before`, the exclusive prefix sum of `value` over the block's threads."""
    w.line(f"__shared__ int running[{THREADS}];", f"running[threadIdx.x] = {value};")
    with w.block(f"for (unsigned gap = 1; gap < {THREADS}; gap *= 2)"):
        w.barrier()
        w.line("const int earlier = threadIdx.x >= gap ? running[threadIdx.x - gap] : 0;")
        w.barrier()
        w.line("running[threadIdx.x] += earlier;")
    w.line(f"const int before = running[threadIdx.x] - {value};")


class _Pass:
    """One pass. `_counts[digit][stretch]` is first a histogram, and then its exclusive prefix sum
    over the stretches. `_totals[digit]` is the histogram of the whole batch. `origins` has each
    key's original index, and is `None` in the first pass."""

    def __init__(self, keys: Buffer, origins: Buffer | None, shift: int) -> None:
        self._keys, self._origins, self._shift, self._per_row = keys, origins, shift, keys.size
        self._counts, self._totals = _integers(THREADS * THREADS), _integers(THREADS)
        self.new_keys, self.new_origins = (_integers(keys.size, batched=True) for _ in range(2))

    def _grid(self, rows: int) -> tuple[int, int]:
        return min(THREADS, ceil_div(rows * self._per_row, THREADS)), 1

    def _divide(self, w: KernelWriter) -> None:
        w.line(
            f"const unsigned entries = rows * {self._per_row}u;",
            f"const unsigned stretch = ((entries - 1) / {THREADS * THREADS} + 1) * {THREADS};",
        )

    def _take_stretch(self, w: KernelWriter) -> None:
        self._divide(w)
        w.line(
            "const unsigned begin = blockIdx.x * stretch;",
            "if (begin >= entries) return;",
            "const unsigned end = entries - begin < stretch ? entries : begin + stretch;",
        )

    def _digit(self, w: KernelWriter) -> str:
        return f"((unsigned){w.pointer(self._keys)}[entry] >> {self._shift}) % {THREADS}"

    def count(self, w: KernelWriter) -> Launch:
        self._take_stretch(w)
        w.line(f"__shared__ int counts[{THREADS}];", "counts[threadIdx.x] = 0;")
        w.barrier()
        with w.loop("entry", "begin + threadIdx.x", "end", THREADS):
            w.line(f"atomicAdd(&counts[{self._digit(w)}], 1);")
        w.barrier()
        counts = w.pointer(self._counts, writes=True)
        w.line(f"{counts}[threadIdx.x * {THREADS} + blockIdx.x] = counts[threadIdx.x];")
        return w.launch(self._grid)

    def accumulate(self, w: KernelWriter) -> Launch:
        """Here a block takes a digit, and a thread a stretch."""
        self._divide(w)
        cell = f"{w.pointer(self._counts, writes=True)}[blockIdx.x * {THREADS} + threadIdx.x]"
        w.line(f"const int count = threadIdx.x * stretch < entries ? {cell} : 0;")
        _exclusive_scan(w, "count")
        w.line(f"{cell} = before;")
        total = f"{w.pointer(self._totals, writes=True)}[blockIdx.x]"
        w.line(f"if (threadIdx.x == {THREADS - 1}) {total} = before + count;")
        return w.launch(lambda rows: (THREADS, 1))

    def move(self, w: KernelWriter) -> Launch:
        self._take_stretch(w)
        w.line(f"const int total = {w.pointer(self._totals)}[threadIdx.x];")
        _exclusive_scan(w, "total")
        earlier = f"{w.pointer(self._counts)}[threadIdx.x * {THREADS} + blockIdx.x]"
        w.line(f"__shared__ int next[{THREADS}], digits[{THREADS}];")
        w.line(f"next[threadIdx.x] = before + {earlier};")
        with w.loop("first", "begin", "end", THREADS):
            w.line("const unsigned entry = first + threadIdx.x;")
            w.line(f"const int digit = entry < end ? {self._digit(w)} : 0;")
            w.line("digits[threadIdx.x] = digit;")
            w.barrier()
            with w.block("if (entry < end)"):
                w.line("int place = next[digit];")
                with w.loop("other", 0, "threadIdx.x", unroll=8):
                    w.line("place += digits[other] == digit;")
                origin = f"{w.pointer(self._origins)}[entry]" if self._origins else "entry"
                key = f"{w.pointer(self._keys)}[entry]"
                w.line(f"{w.pointer(self.new_keys, writes=True)}[place] = {key};")
                w.line(f"{w.pointer(self.new_origins, writes=True)}[place] = {origin};")
            w.barrier()
            w.line("if (entry < end) atomicAdd(&next[digit], 1);")
        return w.launch(self._grid)


def emit_sort(new: NewWriter, keys: Buffer, limit: int) -> tuple[list[Launch], Buffer, Buffer]:
    """Sort `keys`, which are below `limit` or are -1, which sorts last.

    Returns the launches, the sorted keys, and each key's original index.
    """
    origins, launches = None, []
    for shift in range(0, limit.bit_length(), _BITS):
        one = _Pass(keys, origins, shift)
        launches += [one.count(new()), one.accumulate(new()), one.move(new())]
        keys, origins = one.new_keys, one.new_origins
    assert origins
    return launches, keys, origins

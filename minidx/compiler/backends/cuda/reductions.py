"""Emitting elementwise kernels, and reductions in which several threads cooperate on an output."""

from dataclasses import replace

from minidx.compiler.backends.cuda.axes import points_of, terms_of
from minidx.compiler.backends.cuda.tiling import WARP, Sharing, Split, second_stage, share
from minidx.compiler.backends.cuda.writer import THREADS, KernelWriter, Launch, NewWriter
from minidx.compiler.loops.ir import Kernel
from minidx.shapes.strides import ceil_div


def _count_parts(w: KernelWriter, split: Split) -> None:
    w.line(
        f"const unsigned terms = {split.terms.count_text};",
        f"const unsigned even = ((terms - 1) / {split.most * WARP} + 1) * {WARP};",
        f"const unsigned part = even < {split.least} ? {split.least} : even;",
        "const unsigned parts = (terms - 1) / part + 1;",
    )


def take_terms(w: KernelWriter, kernel: Kernel, split: Split | None) -> None:
    """Define this block's range of terms, `begin` to `end`."""
    if split is None:
        w.line(f"const unsigned begin = 0, end = {terms_of(kernel).count_text};")
        return
    _count_parts(w, split)
    w.line(
        "if (blockIdx.y >= parts) return;",
        "const unsigned begin = blockIdx.y * part;",
        "const unsigned end = terms - begin < part ? terms : begin + part;",
    )


def deliver(w: KernelWriter, kernel: Kernel, split: Split | None, total: str) -> None:
    """Run the epilogue on `total` or, if it is a partial result, store it for the second stage."""
    if split is None:
        w.finish(kernel, total)
        return
    with w.block("if (parts == 1)"):
        w.finish(kernel, total)
    with w.block("else"):
        first = w.element(split.partial, writes=True)
        w.line(f"(&{first})[blockIdx.y * {points_of(kernel).per_row}] = {total};")


def _reduce(w: KernelWriter, kernel: Kernel, sharing: Sharing) -> None:
    """Each lane reduces its part of `begin` to `end`, and a fixed tree then combines the lanes."""
    assert kernel.reduction
    points, lanes = points_of(kernel), sharing.lanes
    width = sharing.points_a_block
    lane, slot = (f"% {lanes}", f"/ {lanes}") if sharing.adjacent else (f"/ {width}", f"% {width}")
    w.line(
        f"const unsigned lane = threadIdx.x {lane};",
        f"const unsigned point = blockIdx.x * {width} + threadIdx.x {slot};",
        f"const bool is_inside = point < {points.count_text};",
        f"real total = {w.neutral(kernel.reduction)};",
    )
    w.counters("point", points)
    with w.block("if (is_inside)"), w.loop("term", "begin + lane", "end", lanes, unroll=4):
        w.counters("term", terms_of(kernel))
        w.add_term(kernel.reduction, "total")
    if lanes > 1:
        w.line(f"__shared__ real totals[{THREADS}];", "totals[threadIdx.x] = total;")
        with w.block(f"for (unsigned half = {lanes // 2}; half; half /= 2)"):
            w.barrier()
            with w.block("if (lane < half)"):
                apart = 1 if sharing.adjacent else width
                w.line(f"const real other = totals[threadIdx.x + half * {apart}];")
                w.combine(kernel.reduction, "total", "other")
                w.line("totals[threadIdx.x] = total;")
    with w.block("if (is_inside && lane == 0)"):
        deliver(w, kernel, sharing.split, "total")


def add_parts(new: NewWriter, kernel: Kernel, split: Split | None) -> list[Launch]:
    """The second stage of a split kernel. Batches that are too short to be split need none."""
    if split is None:
        return []
    w, stage = new(), second_stage(kernel, split)
    sharing = Sharing(1 if split.most < WARP else THREADS // WARP)
    _count_parts(w, split)
    w.line("if (parts == 1) return;", "const unsigned begin = 0, end = parts;")
    _reduce(w, stage, sharing)
    points = points_of(kernel).per_row
    blocks = ceil_div(points, sharing.points_a_block)
    launch = w.launch(lambda rows: (blocks * (split.parts(rows) > 1), 1))
    return [replace(launch, needs={split.partial.buffer: lambda rows: split.parts(rows) * points})]


def emit_points(new: NewWriter, kernel: Kernel) -> list[Launch]:
    w, points = new(), points_of(kernel)
    if kernel.reduction is None:
        grid = w.each_point(points)
        w.finish(kernel)
        return [w.launch(grid)]
    sharing = share(kernel)
    split, width = sharing.split, sharing.points_a_block
    take_terms(w, kernel, split)
    _reduce(w, kernel, sharing)
    first = w.launch(
        lambda rows: (ceil_div(points.count(rows), width), split.parts(rows) if split else 1)
    )
    return [first, *add_parts(new, kernel, split)]

"""Emitting a whole program: the loop over batches, which calls each phase's steps."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from minidx.compiler.backends.native import float_mode, team
from minidx.compiler.backends.native.builder import I32, I64, PTR, VOID, IRFunction, Module, Value
from minidx.compiler.backends.native.calls import Argument, Routine
from minidx.compiler.backends.native.kernels import KernelEmitter
from minidx.compiler.backends.native.layout import Move
from minidx.compiler.backends.native.moves import emit_move
from minidx.compiler.backends.native.plan import Phase, PhasePlan, Repeat, Step, is_shared
from minidx.compiler.backends.native.sparse import emit_sparse
from minidx.compiler.backends.native.vectorized_kernel import VectorizedKernel
from minidx.compiler.graph.program import PER_STEP
from minidx.compiler.loops.ir import Buffer
from minidx.compiler.storage import LINE

ENTRY = "run"
"""`void run(int64 *frame, int32 threads, int32 start, int32 stop, int32 step)`.

The frame holds the batch size, the addresses of the scratch memory and of the order (or 0), and
then those of the program's arrays.
"""
_BATCH_SIZE, _SCRATCH, _ORDER, _ARRAYS = range(4)


class _Work:
    """The function that every thread of a call runs."""

    def __init__(
        self, module: Module, plan: PhasePlan, arrays: Sequence[str], step_widths: Mapping[str, int]
    ) -> None:
        self.plan, self.machine, self.function = plan, plan.machine, IRFunction(module)
        self.arrays, self.step_widths = arrays, step_widths
        self.team, self.thread, self.threads = map(self.function.parameter, (PTR, I64, I64))
        self.frame = self.function.parameter(PTR)
        self.start, self.stop, self.step = map(self.function.parameter, (I64, I64, I64))
        self.batch_size = (self.frame + 8 * _BATCH_SIZE).load(I64)
        self.scratch = (self.frame + 8 * _SCRATCH).load(PTR)
        private = plan.group * plan.private.length
        self.private = self.scratch + plan.unbatched.length + self.thread * private
        self.persistent = self.scratch + plan.unbatched.length + self.threads * private
        self.most_tiles = self.batch_size.ceil_div(self.machine.tile)

    def emit(self) -> None:
        function, order = self.function, (self.frame + 8 * _ORDER).load(PTR)
        ordered = function.long(0).where(order.equals(0), -1)
        order = (self.frame + 8 * _ORDER).where(order.equals(0), order)
        with function.loop(self.stop, [self.step], self.start, self.batch_size) as batches:
            position, (self.step,) = function.long(batches.counter), batches.carried
            rows = (self.stop - position).at_most(self.batch_size)
            given = {"order": order, "ordered": ordered, "stop": self.stop}
            given |= {"thread": self.thread, "threads": self.threads}
            given |= {"batch": rows, "rows": rows, "first": function.long(0), "position": position}
            for phase in self.plan.phases:
                if self.machine.one_row:
                    for step in phase.steps:
                        self._call(step, given)
                    continue
                (self._by_rows if phase.batched else self._by_results)(phase, given)
                team.barrier(self.team, self.threads, self.machine.target)
            batches.carried = [self.step + 1]

    def _by_rows(self, phase: Phase, given: dict[str, Value]) -> None:
        units, group = given["rows"].ceil_div(self.plan.unit), self.plan.group_rows

        def first_row(thread: Value) -> Value:
            return units * thread // self.threads * self.plan.unit

        def groups(thread: Value) -> Value:
            return (first_row(thread + 1) - first_row(thread)).ceil_div(group)

        with team.each_unit(self.team, self.thread, self.threads, groups) as (owner, number):
            first = first_row(owner) + number * group
            rows = (first_row(owner + 1).at_most(given["rows"]) - first).at_most(group)
            inside = given | {"rows": rows, "first": first, "position": given["position"] + first}
            for step in phase.steps:
                self._call(step, inside)

    def _by_results(self, phase: Phase, given: dict[str, Value]) -> None:
        with self.function.when(self.thread.equals(0)):
            for step in phase.steps:
                if not is_shared(step, self.machine):
                    self._call(step, given)
        for step in phase.steps:
            if is_shared(step, self.machine):
                self._call(step, given, shared=True)

    def _array(self, name: str) -> Value:
        address = (self.frame + 8 * (_ARRAYS + self.arrays.index(name))).load(PTR)
        width = self.step_widths.get(name)
        return address + self.step * (width * self.machine.itemsize) if width else address

    def _address(self, buffer: Buffer, first: Value) -> Value:
        plan, size = self.plan, self.machine.itemsize_of(buffer)
        if buffer.kind == "constant":
            padded = (*buffer.values, *[0] * (LINE // size))
            name = self.function.module.constants(self.machine.element(), padded)
            return Value(self.function, PTR, name)
        if buffer.kind != "temporary":
            return self._array(buffer.name) + buffer.start * size
        if buffer in plan.private.offsets:
            return self.private + plan.group * plan.private.offsets[buffer]
        if buffer in plan.group_sums.offsets:
            groups = self.batch_size.ceil_div(plan.group_rows)
            start = (
                self.most_tiles * plan.persistent.length + groups * plan.group_sums.offsets[buffer]
            )
            return self.persistent + (start + first // plan.group_rows * (buffer.size * size))
        if buffer in plan.persistent.offsets:
            start = self.most_tiles * plan.persistent.offsets[buffer]
            return self.persistent + (start + first * (buffer.size * size))
        return self.scratch + plan.unbatched.offsets[buffer]

    def _repeat(
        self, repeat: Repeat, given: dict[str, Value], outer: Mapping[Buffer, Value] | None
    ) -> None:
        used = dict.fromkeys(access.buffer for access in (*repeat.reads, *repeat.writes))
        starts = dict(outer or {buffer: self._address(buffer, given["first"]) for buffer in used})
        with self.function.loop(repeat.length) as loop:
            t = repeat.length - 1 - loop.counter if repeat.reverse else loop.counter
            here = starts | {b: starts[b] + t * stride for b, stride in repeat.strides.items()}
            for step in repeat.steps:
                self._call(step, given, addresses=here)

    def _call(
        self,
        step: Step,
        given: dict[str, Value],
        *,
        shared: bool = False,
        addresses: Mapping[Buffer, Value] | None = None,
    ) -> None:
        if isinstance(step, Repeat):
            self._repeat(step, given, addresses)
            return
        machine = self.machine
        if isinstance(step, VectorizedKernel) and step.sweep:
            with self.function.loop(given["rows"], step=step.sweep) as loop:
                first = self.function.long(loop.counter)
                piece = {"first": first, "rows": (given["rows"] - first).at_most(step.sweep)}
                self._call(replace(step, sweep=0), given | piece, shared=shared)
            return
        if isinstance(step, VectorizedKernel):
            machine = step.machine
            sums = self.plan.group_sums.offsets
            if not step.batched and any(access.buffer in sums for access in step.reads):
                given = given | {"rows": given["rows"].ceil_div(self.plan.group_rows)}
        routine = Routine(self.function.module, machine)
        if isinstance(step, VectorizedKernel):
            KernelEmitter(step, routine).emit(is_shared=shared)
        elif isinstance(step, Move):
            emit_move(step, routine, self.plan.by_row)
        else:
            emit_sparse(step, routine, is_shared=shared)

        def argument(what: Argument) -> Value:
            if isinstance(what, int):
                return self.function.long(what)
            if isinstance(what, Buffer):
                return (addresses or {}).get(what) or self._address(what, given["first"])
            return self._array(what) if what == PER_STEP else given[what]

        self.function.call(
            VOID, routine.module.define(routine.function), *map(argument, routine.arguments)
        )


def emit_program(
    plan: PhasePlan, arrays: Sequence[str], step_widths: Mapping[str, int], *, flush: bool
) -> str:
    """The LLVM IR of `ENTRY`. `step_widths` has the row lengths of the per-step arenas."""
    module, target = Module(), plan.machine.target
    work = _Work(module, plan, arrays, step_widths)
    with float_mode.flushing_denormals(work.function, target) if flush else nullcontext():
        work.emit()
    entry = IRFunction(module)
    frame = entry.parameter(PTR)
    threads, *span = (entry.parameter(I32).cast("zext", I64) for _ in range(4))
    name = module.define(work.function)
    if not plan.machine.one_row:
        team.run_as_team(threads, target, name, [frame, *span])
    else:
        entry.call(VOID, name, entry.constant(PTR, 0), entry.long(0), entry.long(1), frame, *span)
    module.define(entry, ENTRY)
    return module.text()

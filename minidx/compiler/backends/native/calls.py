"""The LLVM function for one step, and the arguments that the driver must pass to it."""

from dataclasses import dataclass, field
from typing import TypeAlias

from minidx.compiler.backends.native.builder import I64, PTR, IRFunction, Module, Type, Value
from minidx.compiler.backends.native.layout import Machine
from minidx.compiler.graph.program import PER_STEP
from minidx.compiler.loops.ir import Buffer

Argument: TypeAlias = Buffer | str | int


@dataclass
class Routine:
    """`arguments` says what each parameter is: a buffer's address, a driver's value, or a size.

    The driver's values are `rows` (those that the call works on), `first` (the first of them,
    counted in the batch), `position` (the same, counted in the run), `batch` (all its rows), the
    run's `stop`, `order` and its mask `ordered`, `thread`, `threads`, and the arena `PER_STEP`.
    Parameters are added on first use, and none is named after a buffer, so identical steps have
    the same text and are compiled once.
    """

    module: Module
    machine: Machine
    arguments: dict[Argument, Value] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.function = IRFunction(self.module)

    def given(self, what: Argument, type: Type = I64) -> Value:
        if what not in self.arguments:
            self.arguments[what] = self.function.parameter(type)
        return self.arguments[what]

    def address(self, buffer: Buffer) -> Value:
        if buffer.name == PER_STEP:
            return self.given(PER_STEP, PTR) + buffer.start * self.machine.itemsize
        return self.given(buffer, PTR)

    def scalar_type(self, buffer: Buffer) -> Type:
        return Type(self.machine.element(buffer.dtype))

    def tiles(self) -> Value:
        return self.given("rows").ceil_div(self.machine.tile)

    def share(self, units: int) -> tuple[Value, Value]:
        """This thread's part of `range(units)`, as a start and a stop."""
        thread, threads = self.given("thread"), self.given("threads")
        return thread * units // threads, (thread + 1) * units // threads

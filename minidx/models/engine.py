"""A traced net with its memory and its back end: compiles programs, and runs them on rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidx.backends.base import Backend, Executable
from minidx.backends.numpy import tabulate
from minidx.errors import ConfigError, ShapeError
from minidx.graph import noise
from minidx.graph.passes import hoist_scalars, merge_duplicates, round_factors
from minidx.graph.program import LOSSES, PER_STEP, Program
from minidx.graph.tensor import Tensor
from minidx.layers.scope import PARAMS, STATISTICS, Variable
from minidx.models.rows import Field, index_field, pieces
from minidx.models.traced import INPUT, OUTPUT, TracedNet
from minidx.shapes import Array
from minidx.storage import aligned_zeros, extent


@dataclass(frozen=True)
class Compiled:
    """A program on a back end. `columns` are the expressions that fill its per-step table."""

    program: Program
    executable: Executable
    columns: Sequence[Tensor]
    mixes_rows: bool

    def fill(self, table: Array, seed: int, first_step: int = 0, rate_scale: float = 1) -> None:
        """Write into `table` a row for each step from `first_step` on."""
        steps = np.arange(first_step, first_step + len(table), dtype=np.float64)
        clock = {"seed": noise.seed_key(seed), "rate_scale": rate_scale}
        values = tabulate(self.columns, {**clock, "t": steps, "tick": steps % noise.KEY_RANGE})
        with np.errstate(over="ignore"):
            for index, column in enumerate(values):
                table[:, index] = column


@dataclass
class Engine:
    """`arenas` holds the parameters and the statistics. The engine of a part shares them."""

    traced: TracedNet
    dtype: np.dtype[Any]
    backend: Backend
    arenas: Mapping[str, Array]
    _compiled: dict[Hashable, Compiled] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.traced.takes_indices:
            self.input = index_field(self.traced.index_limits())
        else:
            self.input = Field.finite(INPUT, self.traced.input_shape, self.dtype)
        moments = self.traced.inference.trace.moments
        self._means = [(m.mean.place.name, self.view(m.mean)) for m in moments]

    @classmethod
    def zeroed(cls, traced: TracedNet, dtype: np.dtype[Any], backend: Backend) -> Engine:
        arenas = {}
        for arena in (PARAMS, STATISTICS):
            places = (v.place for v in traced.variables.values() if v.place.arena == arena)
            try:
                arenas[arena] = aligned_zeros((extent(place.slot for place in places),), dtype)
            except (MemoryError, ValueError) as error:
                count = f"{traced.parameter_count:,}"
                raise ConfigError(f"the net's {count} parameters don't fit in memory") from error
        return cls(traced, dtype, backend, arenas)

    def view(self, variable: Variable) -> Array:
        return variable.place.slot.view(self.arenas[variable.place.arena])

    def initialise(self, seed: int, scale: float) -> None:
        rng = np.random.default_rng(seed)
        for name, variable in self.traced.variables.items():
            initial, shape = variable.initial, variable.tensor.shape
            values = np.asarray(initial(rng, shape) if callable(initial) else initial, np.float64)
            if values.shape not in ((), shape):
                raise ShapeError(f"{name!r} has shape {shape}, but starts as {values.shape}")
            is_matrix = variable.grad_class.should_regularize
            with np.errstate(over="ignore"):
                self.view(variable)[...] = values * scale if is_matrix else values
            if variable.place.arena == PARAMS and not np.isfinite(self.view(variable)).all():
                raise ConfigError(
                    f"{name!r} starts as NaN or too large for {self.dtype}; "
                    "check scale and its initial value"
                )

    def unset_statistic(self) -> str | None:
        for name, mean in self._means:
            if math.isnan(mean[0]):
                return name
        return None

    def check_statistics(self) -> None:
        if name := self.unset_statistic():
            raise ConfigError(
                f"the statistic {name!r} is not set yet; train the model, or call "
                "model.update_statistics(x, y)"
            )

    def compile(self, program: Program) -> Compiled:
        if self.traced.precision == "bfloat16":
            program = round_factors(program)
        program, columns = hoist_scalars(merge_duplicates(program))
        executable = self.backend.compile(program, self.dtype)
        return Compiled(program, executable, columns, program.mixes_rows())

    def compiled(self, key: Hashable, make: Callable[[], Program]) -> Compiled:
        """The program that `make` gives, compiled once for each `key`."""
        if key not in self._compiled:
            self._compiled[key] = self.compile(make())
        return self._compiled[key]

    def forward(self, node: Tensor) -> Compiled:
        """The program that gives one tensor of the inference graph."""
        return self.compiled(node, lambda: Program({OUTPUT: node}))

    def memory(
        self, compiled: Compiled, seed: int = 0, step: int = 0, batches: int = 1
    ) -> dict[str, Array]:
        """The arenas for a call of `compiled` that updates no weights."""
        table = np.empty((batches, len(compiled.columns)), self.dtype)
        if compiled.columns:
            compiled.fill(table, seed, step)
        return {**self.arenas, PER_STEP: table, LOSSES: np.empty((batches, 2), self.dtype)}

    def run_batch(
        self, compiled: Compiled, arrays: Mapping[str, Array], seed: int = 0, step: int = 0
    ) -> Array:
        """Run all rows as one batch. Gives the loss and its denominator, if there are any."""
        memory, rows = self.memory(compiled, seed, step), len(arrays[INPUT])
        compiled.executable.bind({**memory, **arrays}, rows)(0, rows, 0)
        reported: Array = memory[LOSSES][0]
        return reported

    def predict(self, node: Tensor, x: Array) -> Array:
        """The values of a tensor of the inference graph for the checked rows `x`."""
        compiled, output = self.forward(node), np.empty((len(x), *node.shape), self.dtype)
        at_once = len(x) and (compiled.mixes_rows or self.input.is_ready(x))
        for piece in [slice(None)] if at_once else pieces(x):
            self.run_batch(compiled, {INPUT: self.input.ready(x[piece]), OUTPUT: output[piece]})
        return output

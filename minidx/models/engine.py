"""A model's internals: its traced net, memory and back end. `Model` is the typed wrapper."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidx.compiler import backends
from minidx.compiler.backends.base import Backend, Executable
from minidx.compiler.backends.numpy import tabulate
from minidx.compiler.graph import noise
from minidx.compiler.graph.passes import clock, hoist_scalars, round_factors
from minidx.compiler.graph.program import LOSSES, PER_STEP, Program, named
from minidx.compiler.graph.simplify import Simplifier
from minidx.compiler.graph.tensor import Tensor, Value, topological, work
from minidx.compiler.precision import arithmetic, bfloat16, precision_of
from minidx.compiler.storage import aligned_zeros, extent
from minidx.config import cached_property
from minidx.errors import ConfigError, DataError, ShapeError
from minidx.layers.scope import PARAMS, STATISTICS, Traceable, Variable
from minidx.losses import Loss
from minidx.models.arrays import check_columns, column_names, user_arrays
from minidx.models.dataset import Dataset, Rows
from minidx.models.objective import GRADS, Objective, gradient_program
from minidx.models.traced import INPUT, OUTPUT, TracedNet
from minidx.shapes import Array, NestedShape
from minidx.shapes.nested import nested_as, shape_of

# A native call can't be interrupted. This much `work` takes tens of milliseconds on one core.
_WORK_A_CALL = 1_000_000_000
_LEAST_ROWS = 16


@dataclass(frozen=True)
class Compiled:
    """A program on a back end. `columns` are the expressions that fill its per-step table."""

    program: Program
    executable: Executable
    columns: Sequence[Tensor]
    mixes_rows: bool
    is_random: bool

    @cached_property
    def work_a_row(self) -> int:
        return 1 + sum(work(node) for node in self.program.nodes() if node.batched)

    def fill(self, table: Array, seed: int, first_step: int = 0, rate_scale: float = 1) -> None:
        """Write into `table` a row for each step from `first_step` on."""
        steps = np.arange(first_step, first_step + len(table), dtype=np.float64)
        clock = {"seed": noise.seed_key(seed), "rate_scale": rate_scale}
        values = tabulate(self.columns, {**clock, "t": steps, "tick": steps % noise.KEY_RANGE})
        with np.errstate(over="ignore"):
            for index, column in enumerate(values):
                table[:, index] = column


@dataclass(frozen=True)
class Placement:
    """Where and in what precision a model runs, as the user asked for it."""

    dtype: DTypeLike = "float32"
    backend: str = "auto"
    threads: int | None = None


@dataclass
class Engine:
    """All that the rest of minidx may use of a model. `engine_of(model)` gives it.

    `arenas` holds the parameters and the statistics; the engine of a part shares them. `columns`
    are those of the data frame that the model was fitted on, and `attachments` are further sections
    of its file, such as how a table is encoded.
    """

    traced: TracedNet
    placement: Placement
    backend: Backend
    arenas: Mapping[str, Array]
    columns: tuple[str, ...] | None = None
    attachments: dict[str, str] = field(default_factory=dict)
    _compiled: dict[Hashable, Compiled] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.signature, self.dtype = self.traced.signature, arithmetic(self.traced.precision)
        moments = self.traced.inference.trace.moments
        self._means = [(m.mean.place.name, self.view(m.mean)) for m in moments]

    @classmethod
    def zeroed(
        cls, net: Traceable, placement: Placement, input_shape: NestedShape | None
    ) -> Engine:
        traced, arenas = TracedNet.of(net, input_shape, precision_of(placement.dtype)), {}
        backend = backends.choose(placement.backend, placement.threads)
        for arena in (PARAMS, STATISTICS):
            slots = (v.place.slot for v in traced.variables.values() if v.place.arena == arena)
            try:
                arenas[arena] = aligned_zeros((extent(slots),), arithmetic(traced.precision))
            except (MemoryError, ValueError) as error:
                count = f"{traced.parameter_count:,}"
                raise ConfigError(f"the net's {count} parameters don't fit in memory") from error
        return cls(traced, placement, backend, arenas)

    def view(self, variable: Variable) -> Array:
        return variable.place.slot.view(self.arenas[variable.place.arena])

    def initialise(self, seed: int, scale: float) -> None:
        rng = np.random.default_rng(seed)
        for name, variable in self.traced.variables.items():
            initial, shape = variable.initial, variable.tensor.shape
            values = np.asarray(initial(rng, shape) if callable(initial) else initial, np.float64)
            if values.shape not in ((), shape):
                raise ShapeError(
                    f"{name!r} has shape {shape}, but its initial value has shape {values.shape}"
                )
            is_matrix = variable.grad_class.should_regularize
            with np.errstate(over="ignore"):
                self.view(variable)[...] = values * scale if is_matrix else values
            if variable.place.arena == PARAMS and not np.isfinite(self.view(variable)).all():
                raise ConfigError(
                    f"{name!r} starts as NaN or too large for {self.dtype}; "
                    "check scale and its initial value"
                )

    def state_dict(self) -> dict[str, Array]:
        variables = self.traced.variables
        return {name: np.array(self.view(v), order="C") for name, v in variables.items()}

    def rounded_parameters(self) -> dict[str, Array]:
        """The parameters as a bfloat16 model's layers see them. Other models have none."""
        if self.traced.precision != "bfloat16":
            return {}
        variables = self.traced.variables.items()
        parameters = {name: self.view(v) for name, v in variables if v.place.arena == PARAMS}
        return {name: array.astype(bfloat16(), order="C") for name, array in parameters.items()}

    def assign(self, state: Mapping[str, Array]) -> None:
        """Copy in a state dict that has already been checked."""
        for name, variable in self.traced.variables.items():
            self.view(variable)[...] = state[name]

    def zero_grads(self) -> Array:
        """A flat buffer that is laid out as the parameters are."""
        return aligned_zeros(self.arenas[PARAMS].shape, self.dtype)

    def inputs(self, x: object, *, finite: bool = True) -> Rows:
        """Check the user's input. With `finite=False`, NaN and an empty batch are allowed."""
        check_columns(self.columns, x)
        rows = Rows.of(
            self.signature.inputs, user_arrays(INPUT, self.traced.inference.input, x).values()
        )
        if finite and not len(rows):
            raise DataError("x is empty: it has no rows")
        for name, spec in rows.specs.items():
            if finite or spec.is_index:
                spec.check(rows.arrays[name])
        return rows

    def dataset(self, loss: Loss, x: object, y: object, sample_weight: object = None) -> Dataset:
        data = Dataset.for_loss(
            self.inputs(x), self.traced.output_shape, self.dtype, loss, y, sample_weight
        )
        return data if (names := column_names(x)) is None else replace(data, columns=names)

    def unset_statistic(self) -> str | None:
        for name, mean in self._means:
            if math.isnan(mean.item(0)):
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
        program, columns = hoist_scalars(program.rewritten(Simplifier()))
        is_random = any(node.op == clock("seed").op for node in topological(columns))
        executable = self.backend.compile(program, self.dtype)
        return Compiled(program, executable, columns, program.mixes_rows(), is_random)

    def compiled(self, key: Hashable, make: Callable[[], Program]) -> Compiled:
        """The program that `make` gives, compiled once for each `key`."""
        if key not in self._compiled:
            self._compiled[key] = self.compile(make())
        return self._compiled[key]

    def forward(self, value: Value) -> Compiled:
        """The program that gives a value of one of the net's graphs."""
        return self.compiled(value, lambda: Program(named(OUTPUT, value)))

    def gradient_pass(self, goal: Objective) -> Compiled:
        return self.compiled((GRADS, goal), lambda: gradient_program(self.traced.training, goal))

    def memory(
        self, compiled: Compiled, seed: int = 0, step: int = 0, batches: int = 1
    ) -> dict[str, Array]:
        """The arenas for a call of `compiled` that updates no weights."""
        table = np.empty((batches, len(compiled.columns)), self.dtype)
        if compiled.columns:
            compiled.fill(table, seed, step)
        return {**self.arenas, PER_STEP: table, LOSSES: np.empty((batches, 2), self.dtype)}

    def run_batch(
        self,
        compiled: Compiled,
        arrays: Mapping[str, Array],
        rows: int,
        seed: int = 0,
        step: int = 0,
    ) -> Array:
        """Run all rows as one batch. Gives the loss and its denominator, if there are any."""
        memory = self.memory(compiled, seed, step)
        compiled.executable.bind({**memory, **arrays}, rows)(0, rows, 0)
        reported: Array = memory[LOSSES][0]
        return reported

    def predict(self, rows: Rows, value: Value | None = None) -> Array | Any:
        """The output for checked rows, or another `value` of the inference graph."""
        value = self.traced.inference.output if value is None else value
        compiled = self.forward(value)
        outputs = self.empty_results(compiled, len(rows))
        for piece in rows.pieces(self.rows_a_call(compiled, rows)):
            results = {name: output[piece] for name, output in outputs.items()}
            self.run_batch(compiled, rows.ready(piece) | results, len(range(len(rows))[piece]))
        return nested_as(shape_of(value), outputs.values())

    def rows_a_call(self, compiled: Compiled, rows: Rows) -> int:
        """The rows per native call: few enough to notice Ctrl-C soon, and to convert in little
        memory."""
        if compiled.mixes_rows:
            return max(1, len(rows))
        most = max(_LEAST_ROWS, _WORK_A_CALL // compiled.work_a_row)
        return most if rows.is_ready else min(most, rows.rows_a_piece)

    def empty_results(self, compiled: Compiled, rows: int) -> dict[str, Array]:
        results = compiled.program.results.items()
        return {name: np.empty((rows, *node.shape), self.dtype) for name, node in results}

"""A weighted sum of mean losses, as a function of one float64 vector of parameters."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from minidx import ops
from minidx.compiler.backends.base import BoundProgram
from minidx.compiler.graph.program import LOSSES, Program, feed
from minidx.compiler.graph.tensor import Tensor, Value
from minidx.config import cached_property
from minidx.errors import ConfigError
from minidx.layers.scope import PARAMS, Variable
from minidx.models.dataset import Dataset
from minidx.models.engine import Compiled, Engine
from minidx.models.jacobians import by_variables
from minidx.models.objective import GRADS, SAMPLE_WEIGHT, gradient_program, reported
from minidx.shapes import Array
from minidx.shapes.nested import leaves
from minidx.shapes.strides import ceil_div

# A piece of the rows, and its part of the Jacobian, should stay in the cache.
_ROWS_A_PIECE = 1024
_JACOBIAN_PIECE = 1 << 18
_LEAST_JACOBIAN_ROWS = 128


@dataclass
class Summand:
    """`weight` times the mean loss of a model on checked data, in inference mode. `is_whole` means
    that the rows must be one batch, because the loss is not an average over pieces."""

    engine: Engine
    data: Dataset
    weight: float = 1.0
    is_whole: bool = False

    def __post_init__(self) -> None:
        self.net, self.goal = self.engine.traced.inference, self.data.objective
        self.is_whole |= Program({"": ops.concat(_flat(self.net.output))}).mixes_rows()
        self._piece = len(self.data) if self.is_whole else min(len(self.data), _ROWS_A_PIECE)

    @cached_property
    def _arrays(self) -> Mapping[str, Array]:
        return self.data.part(slice(None)).ready()

    def _bound(self, compiled: Compiled, **arenas: Array) -> tuple[BoundProgram, Array]:
        memory = {**self.engine.memory(compiled), **self._arrays, **arenas}
        return compiled.executable.bind(memory, self._piece), memory[LOSSES][0]

    @cached_property
    def _loss_pass(self) -> tuple[BoundProgram, Array]:
        return self._bound(
            self.engine.compiled(
                (LOSSES, self.goal), lambda: Program(writes=reported(*self.goal.mean(self.net)))
            )
        )

    @cached_property
    def _gradient_pass(self) -> tuple[BoundProgram, Array, Array]:
        compiled = self.engine.compiled(
            (GRADS, self.goal, "inference"), lambda: gradient_program(self.net, self.goal)
        )
        return *self._bound(compiled, grads=(grads := self.engine.zero_grads())), grads

    def evaluate(self, gradient: Array | None) -> float:
        """Also adds the gradient to `gradient`, which is laid out as the parameters are."""
        run, report, grads = (*self._loss_pass, None) if gradient is None else self._gradient_pass
        loss, total, own = 0.0, 0.0, np.zeros(0 if gradient is None else len(gradient))
        for start in range(0, len(self.data), self._piece):
            run(start, min(start + self._piece, len(self.data)), 0)
            mean, share = report.tolist()
            loss, total = loss + mean * share, total + share
            if grads is not None:
                own += np.multiply(grads, share, dtype=float)
        if gradient is not None:
            gradient += own * (self.weight / (total or 1))
        return self.weight * loss / (total or 1)

    def _residual_program(self, variables: Sequence[Variable]) -> Program:
        pairs = zip(*map(_flat, self.goal.compared(self.net)), strict=True)
        shares = self.goal.loss._squares() or []
        residual = ops.concat(
            [
                (y - target) * math.sqrt(share / y.shape[0])
                for (y, target), share in zip(pairs, shares, strict=True)
            ]
        )
        if self.goal.is_weighted:
            residual *= ops.sqrt(feed(SAMPLE_WEIGHT, ()))
        own = {variable.place: variable for variable in self.net.trace.parameters}
        jacobian = by_variables(residual, [own.get(v.place, v) for v in variables])
        return Program({"jacobian": jacobian, "residual": residual})

    def linearised(self, variables: Sequence[Variable]) -> Iterator[tuple[float, Array, Array]]:
        """For each piece of the rows: a factor, the residuals and their Jacobian. The loss is the
        sum of the factor times the squared residuals. The next piece overwrites both arrays."""
        key = ("residuals", self.goal, *(variable.place for variable in variables))
        compiled = self.engine.compiled(key, lambda: self._residual_program(variables))
        outputs, size = compiled.program.results["jacobian"].shape
        most = ceil_div(max(_JACOBIAN_PIECE // size, _LEAST_JACOBIAN_ROWS), outputs)
        results = self.engine.empty_results(compiled, min(most, len(self.data)))
        weights = self._arrays.get(SAMPLE_WEIGHT)
        factor = self.weight / (len(self.data) if weights is None else weights.sum(dtype=float))
        for piece in self.data.pieces(most):
            rows = piece.stop - piece.start
            arrays = {name: array[piece] for name, array in self._arrays.items()}
            self.engine.run_batch(compiled, arrays | results, rows)
            jacobian, residual = (np.asarray(array[:rows], float) for array in results.values())
            yield factor, residual.ravel(), jacobian.reshape(-1, size)


def _flat(value: Value) -> list[Tensor]:
    return [ops.reshape(x, (-1,)) for x in leaves(value)]


class Problem:
    """`variables` are the parameters that no summand has frozen. A vector concatenates them."""

    def __init__(self, summands: Sequence[Summand]) -> None:
        self.summands, self.engine = summands, summands[0].engine
        self._arena = self.engine.arenas[PARAMS]
        for k, summand in enumerate(summands):
            if summand.engine.arenas[PARAMS] is not self._arena:
                raise ConfigError(
                    f"term {k} doesn't share its parameters with term 0; use one model and those "
                    "that its derive and part return. To solve for several nets, combine them "
                    "with Fork"
                )
        declared = [v for summand in summands for v in summand.net.trace.parameters]
        frozen = {variable.place for variable in declared if variable.frozen}
        self.variables = [*{v.place: v for v in declared if v.place not in frozen}.values()]
        if not self.variables:
            raise ConfigError(
                "there is nothing to solve for: the net has no parameters, or only Frozen ones"
            )
        self.size = sum(math.prod(variable.tensor.shape) for variable in self.variables)

    @cached_property
    def offsets(self) -> Array:
        """The index in the parameter buffer of each element of a vector."""
        offsets = np.arange(len(self._arena))
        return np.concatenate([v.place.slot.view(offsets) for v in self.variables], axis=None)

    def vector(self) -> Array:
        return self._arena[self.offsets].astype(np.float64)

    def assign(self, vector: Array) -> None:
        with np.errstate(over="ignore"):
            self._arena[self.offsets] = vector

    def loss(self, vector: Array, gradient: Array | None = None) -> float:
        self.assign(vector)
        with np.errstate(over="ignore", invalid="ignore"):
            return sum(summand.evaluate(gradient) for summand in self.summands)

    def loss_and_gradient(self, vector: Array) -> tuple[float, Array]:
        gradient = np.zeros(len(self._arena))
        return self.loss(vector, gradient), gradient[self.offsets]

"""A weighted sum of mean losses, as a function of one float64 vector of parameters."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidx import ops
from minidx.compiler import tracer
from minidx.compiler.arenas import Place
from minidx.compiler.graph.tensor import Tensor, Value
from minidx.compiler.graph.traversal import mixes_rows, topological
from minidx.config import cached_property
from minidx.errors import ConfigError
from minidx.functions.traced import Call, Traced
from minidx.layers.trace import PARAMS, Variable
from minidx.models import passes
from minidx.models.dataset import Dataset
from minidx.models.engine import Engine
from minidx.models.objective import SAMPLE_WEIGHT, Objective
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
        self.is_whole |= any(map(mixes_rows, topological(leaves(self.net.output))))
        self._piece = len(self.data) if self.is_whole else min(len(self.data), _ROWS_A_PIECE)

    @cached_property
    def _arrays(self) -> Mapping[str, Array]:
        return self.data.part(slice(None)).ready()

    def _traced(self, body: Callable[..., Any], *others: object) -> Traced:
        return self.engine.function(body).traced(self.data.arguments(*others).split()[0])

    @cached_property
    def _loss(self) -> Call:
        return Call(self._traced(passes.mean_loss, False), self._arrays, self._piece)

    @cached_property
    def _loss_and_grads(self) -> Call:
        return Call(self._traced(passes.loss_and_grads, None, False), self._arrays, self._piece)

    def evaluate(self, gradient: Array | None) -> float:
        """Also adds the gradient to `gradient`, which is laid out as the parameters are."""
        call = self._loss if gradient is None else self._loss_and_grads
        loss, total, own = 0.0, 0.0, np.zeros(1)
        for start in range(0, len(self.data), self._piece):
            call.run(start, min(start + self._piece, len(self.data)), 0)
            mean, share, grads = call.results()
            loss, total = loss + mean * share, total + share
            if grads is not None:
                own = own + np.multiply(grads._flat, share, dtype=float)
        if gradient is not None:
            self.engine.traced.tree(gradient)._flat += own * (self.weight / (total or 1))
        return self.weight * loss / (total or 1)

    def locate(self) -> str:
        """Say where the loss's first NaN or infinity arises."""
        call = self._loss
        pieces = self.data.pieces(self._piece)
        return next(
            filter(None, (call.traced.executable.locate(call.memory, p) for p in pieces)), ""
        )

    def linearised(self, variables: Sequence[Variable]) -> Iterator[tuple[float, Array, Array]]:
        """For each piece of the rows: a factor, the residuals and their Jacobian. The loss is the
        sum of the factor times the squared residuals. The next piece overwrites both arrays."""
        traced = self._traced(_residuals, *(variable.place.name for variable in variables))
        outputs, size = next(iter(traced.program.results.values())).shape
        most = ceil_div(max(_JACOBIAN_PIECE // size, _LEAST_JACOBIAN_ROWS), outputs)
        results = traced.executable.empty_results(min(most, len(self.data)))
        weights = self._arrays.get(SAMPLE_WEIGHT)
        factor = self.weight / (len(self.data) if weights is None else weights.sum(dtype=float))
        for piece in self.data.pieces(most):
            rows = piece.stop - piece.start
            arrays = {name: array[piece] for name, array in self._arrays.items()}
            Call(traced, arrays | results, rows).run(0, rows, 0)
            jacobian, residual = (np.asarray(array[:rows], float) for array in results.values())
            yield factor, residual.ravel(), jacobian.reshape(-1, size)


def _residuals(
    engine: Engine, x: Value, y: Value, weight: Tensor | None, goal: Objective, *names: str
) -> tuple[Tensor, Tensor]:
    """A row's Jacobian by the parameters `names`, and its residuals."""
    output, target, _ = goal.compared(engine, engine.traced.inference, x, y, weight, None)
    residual = ops.concat([ops.reshape(r, (-1,)) for r in goal.loss._residuals(output, target)])
    residual = residual if weight is None else residual * ops.sqrt(weight)
    read = tracer.required("residuals").read
    sources = [read(Place(engine.arenas[PARAMS], name)) for name in names]
    return passes.flat_jacobian(residual, sources), residual


class Problem:
    """`variables` are the parameters that no summand has frozen. A vector concatenates them,
    in `parts`. An element `is_free` unless its layer has a matrix: it is a coefficient in units of
    its own, whereas a net's weights are all alike."""

    def __init__(self, summands: Sequence[Summand]) -> None:
        self.summands, self.engine = summands, summands[0].engine
        self._arena = self.engine.arenas[PARAMS].values
        for k, summand in enumerate(summands):
            if summand.engine.arenas[PARAMS].values is not self._arena:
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
        sizes = [math.prod(variable.tensor.shape) for variable in self.variables]
        self.size = sum(sizes)
        self.parts = [*itertools.starmap(slice, itertools.pairwise([0, *np.cumsum(sizes)]))]
        layers = (visit.parameters for summand in summands for visit in summand.net.trace.visits)
        weights = {
            v.place
            for own in layers
            if any(v.grad_class.should_regularize for v in own)
            for v in own
        }
        self.is_free = np.repeat([v.place not in weights for v in self.variables], sizes)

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

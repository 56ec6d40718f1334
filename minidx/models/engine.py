"""A model's internals: its traced net, memory and back end. `Model` is the typed wrapper."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from minidx.compiler import tracer
from minidx.compiler.arenas import Arena, Place
from minidx.compiler.backends.base import Placement
from minidx.compiler.precision import bfloat16
from minidx.compiler.storage import aligned_zeros
from minidx.errors import ConfigError, DataError, ShapeError, memory_for
from minidx.functions.arguments import Arguments
from minidx.functions.arrays import check_columns, user_arrays
from minidx.functions.function import Function
from minidx.functions.rows import Rows
from minidx.layers.scope import Traceable
from minidx.layers.trace import PARAMS, STATISTICS, Variable
from minidx.models.traced import INPUT, TracedNet
from minidx.shapes import Array, NestedShape


@dataclass
class Engine:
    """All that the rest of minidx may use of a model. `engine_of(model)` gives it.

    `arenas` holds the parameters and the statistics; the engine of a part shares them. `columns`
    are those of the data frame that the model was fitted on, and `attachments` are further sections
    of its file, such as how a table is encoded.
    """

    traced: TracedNet
    placement: Placement
    arenas: Mapping[str, Arena]
    columns: tuple[str, ...] | None = None
    attachments: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.signature, self.dtype = self.traced.signature, self.placement.dtype
        self.params = self.traced.tree(self.arenas[PARAMS].values)
        means = {m.mean.place.name: self.view(m.mean) for m in self.traced.inference.trace.moments}
        self.unset_statistic = functools.partial(_first_unset, means)
        self._functions: dict[object, Function] = {}

    @classmethod
    def zeroed(
        cls, net: Traceable, placement: Placement, input_shape: NestedShape | None
    ) -> Engine:
        traced = TracedNet.of(net, input_shape, placement.precision)
        try:
            arenas = {
                k: Arena(k, traced.slots_in(k)).allocated(placement) for k in (PARAMS, STATISTICS)
            }
        except ValueError as error:
            count = f"{traced.parameter_count:,}"
            raise ConfigError(f"the net's {count} parameters don't fit in memory") from error
        layers = (
            type(visit.layer).__name__ for visit in traced.inference.trace.visits if visit.is_leaf
        )
        arenas[PARAMS].description = ", ".join(layers)
        return cls(traced, placement, arenas)

    def function(
        self, body: Callable[..., Any], read: Callable[..., Arguments] | None = None
    ) -> Function:
        """`body(engine, ...)` compiled, with `read(engine, ...)` to check its arguments."""
        if body not in self._functions:
            engine = weakref.proxy(self)  # a cycle would keep the weights alive until a collection
            reader = functools.partial(read, engine) if read else None
            self._functions[body] = Function(functools.partial(body, engine), reader)
        return self._functions[body]

    def place(self, variable: Variable) -> Place:
        return Place(self.arenas[variable.place.arena], variable.place.name)

    def view(self, variable: Variable) -> Array:
        return self.place(variable).view

    @memory_for("the net")
    def initialise(self, seed: int, scale: float) -> None:
        rng = np.random.default_rng(seed)
        for name, variable in self.traced.variables.items():
            initial, shape = variable.initial, variable.tensor.shape
            values = np.asarray(initial(rng, shape) if callable(initial) else initial)
            if not np.can_cast(values.dtype, np.float64, "same_kind"):
                raise ConfigError(f"{name!r} must start as real numbers, not as {values.dtype}")
            if values.shape not in ((), shape):
                raise ShapeError(
                    f"{name!r} has shape {shape}, but its initial value has shape {values.shape}"
                )
            is_matrix = variable.grad_class.should_regularize
            with np.errstate(over="ignore"):
                self.view(variable)[...] = values * np.float64(scale) if is_matrix else values
            if variable.place.arena == PARAMS and not np.isfinite(self.view(variable)).all():
                raise ConfigError(
                    f"{name!r} starts as NaN or too large for {self.dtype}; "
                    "check scale and its initial value"
                )

    def state_dict(self) -> dict[str, Array]:
        tracer.refuse("a model's state_dict, save or to")
        self.placement.backend.fetch()
        variables = self.traced.variables
        with self.arenas[PARAMS].lock:  # another thread may be in the middle of a step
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
        tracer.refuse("loading a model's weights")
        for name, variable in self.traced.variables.items():
            self.view(variable)[...] = state[name]

    def zero_grads(self) -> Array:
        """A flat buffer that is laid out as the parameters are."""
        return aligned_zeros(self.arenas[PARAMS].values.shape, self.dtype)

    def inputs(self, x: object, *, finite: bool = True) -> Rows:
        """Check the user's input. With `finite=False`, NaN and an empty batch are allowed."""
        check_columns(self.columns, x)
        rows = Rows.of(
            self.signature.inputs, user_arrays(INPUT, self.traced.inference.input, x).values()
        )
        if finite and not len(rows):
            raise DataError("x is empty: it has no rows")
        (rows := replace(rows, finite=finite)).check()
        return rows

    def check_statistics(self) -> None:
        if name := self.unset_statistic():
            raise ConfigError(
                f"the statistic {name!r} is not set yet; train the model, or call "
                "model.update_statistics(x, y)"
            )


def _first_unset(means: Mapping[str, Array]) -> str | None:
    for name, mean in means.items():
        if math.isnan(mean.item(0)):
            return name
    return None

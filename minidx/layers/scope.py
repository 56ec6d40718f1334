"""Tracing: running a net's `forward` methods on symbolic tensors, and noting what they declare."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast, overload

import numpy as np

from minidx import ops
from minidx.compiler.graph import noise
from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.origins import within
from minidx.compiler.graph.passes import rounded
from minidx.compiler.graph.program import feed, stored
from minidx.compiler.graph.scans import for_each_step
from minidx.compiler.graph.tensor import Tensor, Value, as_tensor
from minidx.compiler.storage import Slot
from minidx.config.rules import SHAPE, plain
from minidx.errors import ConfigError, ShapeError
from minidx.gradients import GradClass, class_by_rank
from minidx.layers.mismatch import MismatchError
from minidx.layers.trace import (
    PARAMS,
    STATISTICS,
    Estimate,
    Initial,
    Moments,
    Structure,
    Trace,
    Variable,
    Visit,
    Visited,
)
from minidx.shapes import NestedShape, Shape
from minidx.shapes.nested import map_leaves, shape_of


class Traceable(Visited, Protocol):
    """What models need of a layer. They can't import `AnyLayer`, whose `build` imports them."""

    def input_shape(self) -> NestedShape | None: ...
    def _shape_after(self, shape: NestedShape | None) -> NestedShape | None: ...
    def _parts(self) -> Sequence[tuple[str, Traceable]]: ...
    def _trace(self, x: Value, scope: Scope) -> tuple[Value, Structure]: ...


@dataclass(frozen=True)
class Scope:
    """Declares a layer's parameters and runs its inner layers. `forward` receives one.

    Attributes:
        training: Whether the net is in training mode. This is true in `fit`, `step` and
            `loss_and_grads`, and when a model is called with `training=True`.
    """

    training: bool
    _trace: Trace = field(default_factory=Trace)
    _prefix: str = ""
    _maps: tuple[Callable[[Variable], Variable], ...] = ()
    _members: list[Structure] = field(default_factory=list)
    _own: list[Variable] = field(default_factory=list)
    _called: dict[str, list[Traceable]] = field(default_factory=dict)
    _is_repeat: bool = False
    _reaches_loss: bool = True

    def parameter(
        self, name: str, shape: Shape, initial: Initial, grad_class: GradClass | None = None
    ) -> Tensor:
        """Declare a learned parameter, and return it as a tensor.

        A layer's gradients hold its parameters and inner layers in the order of declaration.
        Several form a tuple, and a single one is not wrapped in a tuple.

        Args:
            name: Its name in the state dict, after the layer's prefix. Declare each name once; to
                share a parameter, use the tensor twice.
            shape: Its shape.
            initial: A number to fill it with, or a function `initial(rng, shape)` that takes a
                NumPy `Generator` and returns the initial array.
            grad_class: `GradClass.BIAS` or `GradClass.ACTIVATION`. By default the class is
                `CONNECTIVE` for two or more axes, and otherwise `OTHER`.
        """
        return self._read(self._parameter(name, shape, initial, grad_class))

    def _parameter(
        self, name: str, shape: Shape, initial: Initial, grad_class: GradClass | None = None
    ) -> Variable:
        variable = self._declare(PARAMS, name, shape, initial, grad_class)
        self._members.append(variable)
        if not self._is_repeat:
            self._own.append(variable)
        return variable

    def _mapping(self, change: Callable[[Variable], Variable]) -> Scope:
        """A scope that applies `change` to each variable, after the scopes around it."""
        return replace(self, _maps=(*self._maps, change))

    def _read(self, variable: Variable, rows: Tensor | None = None) -> Tensor:
        """A parameter, or some `rows` of it, as its layer sees it."""
        weights = variable.tensor if rows is None else rows
        weights = rounded(weights) if self._trace.is_bfloat16 else weights
        if scale := variable.quantization_scale:
            weights += ops.stop_gradient(ops.round(weights * scale) / scale - weights)
        return ops.stop_gradient(weights) if variable.frozen else weights

    def statistic(self, name: str, shape: Shape, initial: Initial) -> Tensor:
        """Declare an array that is saved with the model but not learned, like a PyTorch buffer.

        Change it with `update`.

        Args:
            name: Its name in the state dict, after the layer's prefix.
            shape: Its shape.
            initial: Its initial value, as in `parameter`.
        """
        variable = self._declare(STATISTICS, name, shape, initial)
        # In a shared layer, each call sees the updates of the calls before it.
        updated = self._trace.updates.get(variable.place)
        tensor = variable.tensor if updated is None else ops.stop_gradient(updated)
        self._trace.statistics[tensor] = variable.place
        return tensor

    def _is_statistic(self, tensor: Tensor) -> bool:
        return tensor in self._trace.statistics

    def update(self, statistic: Tensor, value: Tensor) -> None:
        """Set the value that a statistic takes after each training step.

        Args:
            statistic: A tensor that `statistic` returned.
            value: A tensor of the same shape that is not batched. Reduce over the batch first, for
                example with `ops.batch_mean`.
        """
        if (place := self._trace.statistics.get(statistic)) is None:
            raise ConfigError("scope.update needs a tensor that scope.statistic returned")
        if value.batched or value.shape != statistic.shape:
            raise ShapeError(
                f"{place.name!r} is {statistic}, but its update is {value}; an update needs the "
                "same shape, and must be reduced over the batch, as by ops.batch_mean"
            )
        if self.training:
            self._trace.updates[place] = value

    def tap(self, name: str, tensor: Tensor) -> Tensor:
        """Name a tensor for `Model.intermediates`, and return it. This costs nothing otherwise."""
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise ConfigError(f"scope.tap takes a name and a tensor, not {name!r} and {tensor!r}")
        self._trace.taps.append((self._prefix + name, tensor))
        return tensor

    def uniform(self, shape: Shape) -> Tensor:
        """Return uniform random numbers in [0, 1), drawn anew for each row and each step.

        Raises:
            ConfigError: In inference mode. Check `scope.training` first.
        """
        if not self.training:
            raise ConfigError(
                "random numbers are only for training mode; test scope.training first"
            )

        def placeholder(shape: Shape) -> Tensor:
            self._trace.noise.append(draw := feed(f"noise {len(self._trace.noise)}", shape))
            return draw

        return for_each_step(placeholder, shape)

    def normal(self, shape: Shape) -> Tensor:
        """Return standard normal random numbers, drawn anew for each row and each step.

        Raises:
            ConfigError: In inference mode. Check `scope.training` first.
        """
        return noise.normal(self.uniform(shape), self.uniform(shape))

    @overload
    def layer(self, name: str, layer: Traceable, x: Tensor) -> Tensor: ...
    @overload
    def layer(self, name: str, layer: Traceable, x: Value) -> Any: ...
    def layer(self, name: str, layer: Traceable, x: Value) -> Any:
        """Run an inner layer, and return its output.

        A later call with the same name and an equal layer shares the parameters and statistics.

        Args:
            name: The prefix of the inner layer's names in the state dict, or "" for none.
            layer: The inner layer.
            x: Its input: a tensor, or a tuple of them. If all rows share it, as a fixed grid, the
                layer is computed once.
        """
        path, trace = self._prefix + name, self._trace
        if isinstance(layer, type) or not hasattr(layer, "_trace"):
            raise ConfigError(f"{path!r} is {layer!r}, not a layer")
        x = map_leaves(as_tensor, x)
        is_again = layer in self._called.setdefault(name, [])
        if not is_again:
            self._called[name].append(layer)
        inner = replace(
            self,
            _prefix=f"{path}." if name else path,
            _members=[],
            _own=[],
            _called={},
            _is_repeat=self._is_repeat or is_again,
        )
        visits, moments, declarations = len(trace.visits), len(trace.moments), trace.declarations
        try:
            with within(place=f"layer {path}" if path else "the net", owner=layer):
                output, structure = layer._trace(x, inner)
        except ShapeError as error:
            place = f"layer {path}, {layer!r}," if path else repr(layer)
            where = f"{place} fails on shape {shape_of(x)}: "
            if isinstance(error, MismatchError):  # it names the layer itself
                where = f"layer {path}: " if path else ""
            error._layer = error._layer or where
            raise
        if not is_again or trace.declarations == declarations:
            self._members.append(structure)
        is_leaf, of_targets = len(trace.visits) == visits, None
        if is_leaf and self._reaches_loss:
            of_targets = next((m for m in trace.moments[moments:] if m.source is None), None)
        name = inner._prefix.removesuffix(".")
        trace.visits.append(Visit(name, layer, x, output, tuple(inner._own), is_leaf, of_targets))
        if inner._prefix != self._prefix:
            trace.taps.append((path, output))
        return output

    def _order_members(self, names: Sequence[str]) -> None:
        """Put the gradients of inner layers, each called once, in the order of their `names`."""
        members = dict(zip(self._called, self._members, strict=True))
        self._members[:] = [members[name] for name in names]

    def _moments(
        self, shape: Shape, source: Tensor | None, estimate: Estimate = "plain"
    ) -> tuple[Tensor, Tensor]:
        names = ("centers", "widths") if estimate == "bins" else ("mean", "std")
        mean, std = (self._declare(STATISTICS, name, shape, np.nan) for name in names)
        self._trace.moments.append(Moments(mean, std, source, estimate))
        return mean.tensor, std.tensor

    def _declare(
        self,
        arena: str,
        name: str,
        shape: Shape,
        initial: Initial,
        grad_class: GradClass | None = None,
    ) -> Variable:
        if name == "__metadata__":
            raise ConfigError("a safetensors file keeps the name '__metadata__' for itself")
        name, slots = self._prefix + name, self._trace.slots
        SHAPE.check(f"the shape of {name!r}", shape)
        shape, natural = cast(Shape, plain(tuple(shape))), class_by_rank(len(shape))
        grad_class = grad_class or (natural if arena == PARAMS else GradClass.OTHER)
        if arena == PARAMS and grad_class not in (natural, GradClass.BIAS, GradClass.ACTIVATION):
            raise ConfigError(f"{name!r} has rank {len(shape)}, so it can't be {grad_class!r}")
        self._trace.declarations += 1
        first = self._trace.variables.get(name)
        if self._is_repeat and (first is None or first.tensor.shape != shape):
            raise ShapeError(f"{name!r} is shared, so it needs the same shape in every call")
        if first and not self._is_repeat:
            raise ConfigError(f"{name!r} is declared twice; to share it, use the tensor twice")
        if slots is not None and (name not in slots or slots[name].shape != shape):
            raise ConfigError(
                f"{name!r} must be declared, with one shape, in both training and inference"
            )
        place = Stored(arena, name, Slot.dense(shape) if slots is None else slots[name])
        tensor = first.tensor if first else stored(place)
        variable = Variable(place, tensor, initial, grad_class)
        for change in self._maps:
            variable = change(variable)
        self._trace.variables.setdefault(name, variable)
        return variable

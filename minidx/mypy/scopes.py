"""The `scope` that a `forward` gets while it is checked."""

from __future__ import annotations

from typing import Any

from mypy import nodes
from mypy.types import Type

from minidx import gradients
from minidx.compiler.graph.tensor import Tensor
from minidx.errors import ShapeError
from minidx.layers.gradient_types import WRONG_TYPE
from minidx.mypy.interpreter import FLAG, UNKNOWN, Interpreter, has_value
from minidx.mypy.reading import arguments_as, axes, full_name, instance_of, shape_of, size_of
from minidx.mypy.signatures import blank_tensors, known_shape
from minidx.mypy.sketches import Sketch, agreed
from minidx.mypy.stand_ins import possible
from minidx.mypy.symbols import ANY
from minidx.shapes import NestedShape, show
from minidx.shapes.unknowns import explore


def _array_in(grads: Type) -> NestedShape | None:
    """The shape that the type of one parameter's gradients states."""
    if wrapped := arguments_as(full_name(gradients.ClassWrapper), instance_of(grads)):
        return _array_in(wrapped[0])
    array = arguments_as(full_name(gradients.ArrayGrads), instance_of(grads))
    return shape_of(array[0], size_of) if array else None


class ScopeStandIn:
    """It compares what is declared with the members of the layer's `grads`, while it can count."""

    PUBLIC = ("training", "parameter", "statistic", "update", "tap", "uniform", "normal", "layer")
    training = FLAG

    def __init__(self, body: Interpreter, layer: str = "", grads: Type = ANY) -> None:
        self._body, self._wrong = body, WRONG_TYPE.format(layer)
        self._members = axes(grads) if _array_in(grads) is None else [grads]
        self._declared: dict[object, object] = {}

    def lose_count(self) -> None:
        self._members = None

    def _declare(self, name: object, layer: Sketch | None) -> Type:
        """The member of `grads` that this declaration is for."""
        if self._body.is_optional or not isinstance(name, str):
            self.lose_count()
        if self._declared.setdefault(name, layer) != layer:
            self.lose_count()
        place = [*self._declared].index(name)
        if self._members is not None and place >= len(self._members):
            if layer is None:  # a single inner layer may have no parameters
                self._body.fail(self._body.call, f"{self._wrong}; it has nothing for {name!r}")
            self.lose_count()
        return self._members[place] if self._members else ANY

    def close(self, forward: nodes.FuncItem) -> None:
        is_one_layer = len(self._declared) == 1 and any(self._declared.values())
        has_spare = len(self._members or ()) > len(self._declared)
        if has_spare and not is_one_layer and not self._body.errors:
            self._body.fail(forward, f"{self._wrong}; it has more members")

    def parameter(self, name: Any, shape: Any, *_: object, **__: object) -> Any:
        wanted = blank_tensors(_array_in(self._declare(name, None)))
        if not isinstance(found := self.uniform(shape), Tensor) or not isinstance(wanted, Tensor):
            return found
        if True not in explore(lambda: found.shape == wanted.shape):
            message = f"{self._wrong}; it has shape {show(wanted.shape)} for {name!r}, not {shape}"
            return self._body.fail(self._body.call, message)
        return found

    def uniform(self, shape: Any) -> Any:
        if not isinstance(shape, tuple):
            return UNKNOWN
        return blank_tensors(tuple(n if has_value(n) else None for n in shape))

    normal = uniform

    def statistic(self, name: object, shape: Any, initial: object) -> Any:
        return self.uniform(shape)

    def update(self, statistic: Any, value: Any) -> None:
        are_known = isinstance(statistic, Tensor) and isinstance(value, Tensor)
        if are_known and statistic.shape != value.shape:
            raise ShapeError(
                f"a statistic of shape {statistic.shape} can't be updated with shape {value.shape}"
            )

    def tap(self, name: object, tensor: Any) -> Any:
        return tensor

    def layer(self, name: Any, layer: Any, x: Any) -> Any:
        self._declare(name if isinstance(layer, Sketch) else None, layer)
        if not isinstance(layer, Sketch) or (shape := known_shape(x)) is None:
            return UNKNOWN
        return blank_tensors(agreed(possible(lambda: layer.layer._shape_after(shape))))

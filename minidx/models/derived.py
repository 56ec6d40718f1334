"""The net of a derived model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from minidx.compiler.graph.tensor import Tensor, Value, broadcast
from minidx.errors import ConfigError
from minidx.layers.scope import Scope, Traceable
from minidx.layers.trace import Structure
from minidx.shapes import NestedShape
from minidx.shapes.nested import shape_of


def _for_each_row(what: str, value: object) -> Value:
    if isinstance(value, tuple) and len(value) > 1:
        return tuple(_for_each_row(what, member) for member in value)
    if not isinstance(value, Tensor):
        raise ConfigError(f"{what} a tensor, or a tuple of two or more, not {value!r}")
    return broadcast(value, value.shape, True)


@dataclass(frozen=True)
class Derived:
    """`function(net, x)`, where every call of `net` runs `inner` on one set of parameters."""

    inner: Traceable
    function: Callable[[Any, Any], Any]
    shape: NestedShape

    _output_kind: ClassVar[str] = ""

    def input_shape(self) -> NestedShape:
        return self.shape

    def _shape_after(self, shape: NestedShape | None) -> None:
        """The output shape is unknown until the function is traced."""

    def _parts(self) -> list[tuple[str, Traceable]]:
        return []

    def _trace(self, x: Value, scope: Scope) -> tuple[Value, Structure]:
        # A function of the output works in the targets' units, after any `Unstandardize`.
        scope = replace(scope, _reaches_loss=False)

        def net(x: object) -> Any:
            self.inner._shape_after(shape_of(value := _for_each_row("net takes", x)))
            return scope.layer("", self.inner, value)

        output = _for_each_row(f"{self!r} must return", self.function(net, x))
        if not scope._members:
            raise ConfigError(f"{self!r} never calls the net that it is given")
        return output, scope._members[0]

    def __repr__(self) -> str:
        return f"{getattr(self.function, '__name__', 'function')}({self.inner!r}, x)"

"""Gated linear units."""

from dataclasses import KW_ONLY
from typing import Any, Generic

from typing_extensions import TypeVar

from minidx.errors import ShapeError
from minidx.gradients import Gradients, NoGrads, TupleGrads
from minidx.layers.activations import Sigmoid
from minidx.layers.base import I, Layer, O
from minidx.layers.dense import Linear, LinearGrads
from minidx.layers.initial import Init
from minidx.layers.mismatch import inside
from minidx.layers.scope import Scope
from minidx.ops import Tensor

Gate = TypeVar("Gate", bound=Gradients, default=NoGrads)

_SIGMOID: Any = Sigmoid()  # fits `Gate` only at its default, which a field can't express


class GLU(
    Layer[tuple[I], tuple[O], TupleGrads[LinearGrads[O, I], Gate, LinearGrads[O, I]]],
    Generic[I, O, Gate],
):
    """Gated linear unit: `gate(gate_linear(x)) * signal_linear(x)` on the last axis.

    Unlike PyTorch's `GLU`, it contains its two `Linear` layers. The parameters are those of
    `gate_linear`, `gate` and `signal_linear`, in that order.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        gate: The activation, which must keep the shape. `Swish(out_features)` gives SwiGLU.
        init: The weight initialization, as in `Linear`.
    """

    in_features: I
    out_features: O
    gate: Layer[tuple[O], tuple[O], Gate] = _SIGMOID
    _: KW_ONLY
    init: Init = "default"

    def _check(self) -> None:
        shape = (self.out_features,)
        with inside("gate"):
            gated = self.gate.output_shape(shape)
        if gated != shape:
            raise ShapeError(f"GLU's gate must keep shape {shape}, but {self.gate!r} gives {gated}")

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        linear = Linear(self.in_features, self.out_features, init=self.init)
        gate = scope.layer("gate", self.gate, scope.layer("gate_linear", linear, x))
        return gate * scope.layer("signal_linear", linear, x)

"""Layers that wrap one other layer."""

from dataclasses import replace
from typing import Any, ClassVar

from minidx.config.rules import NonNegative, Positive
from minidx.errors import ShapeError
from minidx.layers.base import G, In, Layer, Out, Output
from minidx.layers.mismatch import clash, inside, mismatch
from minidx.layers.scope import Scope
from minidx.ops import Tensor
from minidx.shapes import NestedShape, common_shape, is_tuple, show


class _Wrapper(Layer[In, Out, G], abstract=True):
    inner: Layer[In, Out, G]

    _takes_tuples: ClassVar[bool] = True

    def input_shape(self) -> NestedShape | None:
        return self.inner.input_shape()

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        return self.inner._shape_after(shape)

    def _keeps_shape(self) -> bool:
        return self.inner._keeps_shape()


class Residual(_Wrapper[In, Out, G]):
    """A residual (skip) connection: `x + inner(x)`.

    Args:
        inner: A layer whose output has the shape of its input.
    """

    def _check(self) -> None:
        self.output_shape(None)

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        if shape is None and not self.inner._keeps_shape():
            shape = self.input_shape()
        if is_tuple(shape):
            raise mismatch(self, shape, "takes one array")
        with inside("inner"):
            branch = self.inner._shape_after(shape)
        if shape is None or branch is None:
            return shape or branch
        try:
            return common_shape(shape, branch)
        except ShapeError:
            raise clash(
                self,
                f"Residual adds its input, of shape {show(shape)}, to the output of "
                f"{self.inner!r}, of shape {show(branch)}; the branch must give {show(shape)}",
            ) from None

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return x + scope.layer("inner", self.inner, x)


class Frozen(_Wrapper[In, Out, G]):
    """Excludes a layer from training.

    Its parameters get zero gradients, no updates and no weight decay. It always runs in inference
    mode, so dropout is off and batch statistics don't change. Gradients still flow through it to
    earlier layers.

    Args:
        inner: The layer to freeze.
    """

    def forward(self, x: Any, scope: Scope) -> Output:
        scope = scope._mapping(lambda v: replace(v, frozen=True))
        return replace(scope, training=False).layer("", self.inner, x)


class LRScale(_Wrapper[In, Out, G]):
    """Gives a layer its own learning rate, as a multiple of the optimizer's.

    Args:
        inner: The layer.
        factor: Multiplies the optimizer's final update of the layer's parameters. The `l1` and `l2`
            penalties of `TrainParams` are not scaled.
    """

    factor: NonNegative

    def forward(self, x: Any, scope: Scope) -> Output:
        scope = scope._mapping(lambda v: replace(v, lr_scale=v.lr_scale * self.factor))
        return scope.layer("", self.inner, x)


class FakeQuantize(_Wrapper[In, Out, G]):
    """Quantization-aware training: runs a layer with its parameters rounded.

    The rounding is that of `export_raw`. Gradients pass straight through it, and the stored
    parameters stay unrounded.

    Args:
        inner: The layer.
        scale: Parameters are rounded to multiples of `1 / scale`.
    """

    scale: Positive

    def forward(self, x: Any, scope: Scope) -> Output:
        scope = scope._mapping(lambda v: replace(v, quantization_scale=self.scale))
        return scope.layer("", self.inner, x)

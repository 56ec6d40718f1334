"""Pooling layers. Channels come first."""

from typing import Annotated, ClassVar, TypeAlias

import numpy as np

from minidx import ops
from minidx.compiler.graph.tensor import slab
from minidx.config.rules import COUNT, Count, optional
from minidx.errors import ConfigError
from minidx.gradients import ArrayGrads, NoGrads, TupleGrads
from minidx.layers.base import Layer
from minidx.layers.mismatch import mismatch
from minidx.layers.scope import Scope
from minidx.layers.windowed import Sizes, Widths, Windowed, each_axis
from minidx.ops import Tensor
from minidx.ops.products import linear_along
from minidx.ops.windows import Window, per_axis
from minidx.shapes import AnyShape, PartialShape, Shape
from minidx.shapes.strides import ceil_div


class _Pool(Windowed, Layer[AnyShape, AnyShape, NoGrads], abstract=True):
    kernel_size: Sizes
    stride: Annotated[int | Shape | None, optional(each_axis(COUNT))] = None
    padding: Widths = 0

    def _window(self) -> Window:
        stride = self.kernel_size if self.stride is None else self.stride
        return Window.of(self._rank, self.kernel_size, stride, self.padding)

    def _check_sizes(self) -> None:
        window = self._window()
        if any(2 * width > size for size, width in zip(window.kernel, window.before, strict=True)):
            raise ConfigError("padding must be at most half the kernel")


class _MaxPool(_Pool, abstract=True):
    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        window = self._window()
        return ops.max_pool(x, window.kernel, window.stride, window.before)


class _AvgPool(_Pool, abstract=True):
    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        window = self._window()
        return ops.avg_pool(x, window.kernel, window.stride, window.before)


class MaxPool1d(_MaxPool):
    """Max pooling on samples of shape `(channels, length)`.

    Args:
        kernel_size: The size of each window.
        stride: The step between windows. It defaults to `kernel_size`.
        padding: The number of elements to add at each end, at most half of `kernel_size`. Padding
            counts as minus infinity.
    """

    _rank: ClassVar[int] = 1


class MaxPool2d(_MaxPool):
    """Max pooling on samples of shape `(channels, height, width)`.

    Args:
        kernel_size: The size of each window: one number, or `(height, width)`. So are the stride
            and the padding.
        stride: The step between windows. It defaults to `kernel_size`.
        padding: The number of elements to add on each side, at most half of `kernel_size`. Padding
            counts as minus infinity.
    """

    _rank: ClassVar[int] = 2


class MaxPool3d(_MaxPool):
    """Max pooling on samples of shape `(channels, depth, height, width)`.

    The arguments are those of `MaxPool2d`, with three sizes in each tuple.
    """

    _rank: ClassVar[int] = 3


class AvgPool1d(_AvgPool):
    """Average pooling on samples of shape `(channels, length)`.

    The arguments are those of `MaxPool1d`, but padding counts as zeros in the mean.
    """

    _rank: ClassVar[int] = 1


class AvgPool2d(_AvgPool):
    """Average pooling on samples of shape `(channels, height, width)`.

    The arguments are those of `MaxPool2d`, but padding counts as zeros in the mean.
    """

    _rank: ClassVar[int] = 2


def _means_along(x: Tensor, axis: int, count: int) -> Tensor:
    """PyTorch's windows, which overlap where `count` doesn't divide the axis."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if size % count == 0:
        return ops.mean(ops.reshape(x, (*before, count, -1, *after)), axis + 1)
    windows = ((k * size // count, ceil_div((k + 1) * size, count)) for k in range(count))
    return ops.concat([ops.mean(slab(x, axis, *w), axis, keepdims=True) for w in windows], axis)


class _AdaptiveAvgPool(Windowed, Layer[AnyShape, AnyShape, NoGrads], abstract=True):
    output_size: Sizes

    def _check_sizes(self) -> None:
        self._space_after(())

    def _space_after(self, shape: PartialShape) -> Shape:
        return per_axis(self._rank, "output_size", self.output_size)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        counts = self._space_after(x.shape)
        if not any(size % count for size, count in zip(x.shape[1:], counts, strict=True)):
            kernel = tuple(size // count for size, count in zip(x.shape[1:], counts, strict=True))
            return ops.avg_pool(x, kernel, kernel)
        for axis, count in enumerate(counts, 1):
            x = _means_along(x, axis, count)
        return x


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Average pooling of `(channels, length)` to a given length, with PyTorch's windows.

    Args:
        output_size: The length of the output.
    """

    _rank: ClassVar[int] = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Average pooling of `(channels, height, width)` to a given size, with PyTorch's windows.

    Args:
        output_size: The size of the output: one number for both axes, or `(height, width)`.
    """

    _rank: ClassVar[int] = 2


class GlobalAvgPool(Layer[AnyShape, AnyShape, NoGrads]):
    """Averages each channel over all other axes, from `(channels, ...)` to `(channels,)`."""

    def output_shape(self, shape: PartialShape | None) -> PartialShape:
        if shape is not None and len(shape) < 2:
            raise mismatch(self, shape, "takes shape (channels, length, ...)")
        return (None,) if shape is None else shape[:1]

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.mean(x, range(1, len(x.shape)))


_Square: TypeAlias = ArrayGrads[tuple[int, int]]


class LiftPool2d(Layer[AnyShape, AnyShape, TupleGrads[_Square, _Square, _Square, _Square]]):
    """Invertible downsampling by a learned wavelet, in the lifting scheme.

    It maps `(channels, height, width)` to `(4 * channels, height / 2, width / 2)`, and loses no
    information. Along the width and then the height, the even and odd pixels become
    `d = odd - even @ P` and `c = even + d @ U`, which are concatenated as `(c, d)` on the channel
    axis. `P` and `U` are learned, and start as the Haar wavelet. The parameters are
    `predict_width`, `update_width`, `predict_height` and `update_height`.

    Args:
        height: The input's height, which must be even.
        width: The input's width, which must be even.
    """

    height: Count
    width: Count

    def _check(self) -> None:
        if self.height % 2 or self.width % 2:
            raise ConfigError(f"{self!r} halves the height and the width, so both must be even")

    def input_shape(self) -> PartialShape:
        return (None, self.height, self.width)

    def output_shape(self, shape: PartialShape | None) -> PartialShape:
        shape = (None,) * 3 if shape is None else shape
        if len(shape) != 3:
            raise mismatch(self, shape, f"takes shape (channels, {self.height}, {self.width})")
        self._leading_axes(shape, (self.height, self.width), ("height", "width"))
        channels = shape[0]
        return (channels and 4 * channels, self.height // 2, self.width // 2)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        for axis, side in ((2, "width"), (1, "height")):
            even, odd = (x[*[slice(None)] * axis, start::2] for start in (0, 1))
            square = (even.shape[axis],) * 2
            predict = scope.parameter(f"predict_{side}", square, lambda _, s: np.eye(s[0]))
            update = scope.parameter(f"update_{side}", square, lambda _, s: np.eye(s[0]) / 2)
            detail = odd - linear_along(even, ops.transpose(predict), axis)
            x = ops.concat([even + linear_along(detail, ops.transpose(update), axis), detail], 0)
        return x

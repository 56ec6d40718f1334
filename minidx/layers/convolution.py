"""Convolutions. Channels come first."""

from dataclasses import KW_ONLY
from typing import Annotated, ClassVar, Generic, TypeAlias, cast

from minidx import ops
from minidx.config import new_option
from minidx.config.rules import WHOLE, Count, Rule
from minidx.errors import ConfigError
from minidx.gradients import ArrayGrads, TupleGrads
from minidx.layers import initial
from minidx.layers.base import G, I, Layer, O
from minidx.layers.initial import BiasGrads, Init
from minidx.layers.mismatch import channels_first, mismatch
from minidx.layers.scope import Scope
from minidx.layers.windowed import Sizes, Widths, Windowed
from minidx.ops import Tensor
from minidx.ops.windows import Padding, PaddingMode, Window, conv_transpose, per_axis
from minidx.shapes import AnyShape, PartialShape, Shape, show

ConvGrads: TypeAlias = TupleGrads[
    ArrayGrads[tuple[O, I, *tuple[int, ...]]], *tuple[BiasGrads[O], ...]
]


def _is_width(value: object) -> bool:
    pair = value if isinstance(value, tuple) else (value, value)
    return len(pair) == 2 and all(map(WHOLE.accepts, pair))


_PADDING = Rule(
    f'{WHOLE.wants}, a tuple with one or a pair (before, after) for each axis, "same" or "causal"',
    lambda v: v in ("same", "causal") or all(map(_is_width, v if isinstance(v, tuple) else [v])),
)


class _Conv(Windowed, Layer[AnyShape, AnyShape, G], Generic[I, O, G], abstract=True):
    in_channels: I
    out_channels: O
    kernel_size: Sizes
    stride: Sizes = 1
    padding: Annotated[Padding, _PADDING] = 0
    _: KW_ONLY
    bias: bool = True
    init: Init = "default"
    dilation: Sizes = new_option(default=1)
    groups: Count = new_option(default=1)
    padding_mode: PaddingMode = new_option(default="zeros")

    _always_tuple: ClassVar[bool] = True

    def _window(self) -> Window:
        return Window.of(self._rank, self.kernel_size, self.stride, self.padding, self.dilation)

    @property
    def _against_padding(self) -> str | None:
        window = self._window()
        is_causal = window.before[0] == window.reach[0] - 1 and self.padding_mode == "zeros"
        return None if is_causal or self._rank > 1 else 'use padding="causal"'

    def _check_sizes(self) -> None:
        super()._check_sizes()
        channels = (self.in_channels, self.out_channels)
        if any(count % self.groups for count in channels):
            raise ConfigError(f"groups={self.groups} must divide both channel counts, {channels}")
        if self.padding == "causal" and self._rank > 1:
            raise ConfigError('padding="causal" is only for Conv1d')

    def input_shape(self) -> PartialShape:
        return (self.in_channels, *[None] * self._rank)

    def output_shape(self, shape: PartialShape | None) -> PartialShape:
        shape = self.input_shape() if shape is None else shape
        if len(shape) == self._rank + 1 and shape[0] not in (None, self.in_channels):
            needs, fix = f"takes shape {show(self.input_shape())}", f"in_channels={shape[0]}"
            raise mismatch(self, shape, needs, channels_first(shape, self.in_channels) or fix)
        return (self.out_channels, *super().output_shape(shape)[1:])

    def _convolved(self, x: Tensor, scope: Scope) -> tuple[Tensor, Tensor]:
        """The weight, and the output without the bias."""
        shape = (self.out_channels, self.in_channels // self.groups, *self._window().kernel)
        weight = initial.weight(scope, shape, self.init)
        return weight, ops.conv(
            x,
            weight,
            self.stride,
            self.padding,
            dilation=self.dilation,
            groups=self.groups,
            padding_mode=self.padding_mode,
        )

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        weight, y = self._convolved(x, scope)
        if not self.bias:
            return y
        bias = initial.bias_for(scope, weight, self.init, self.out_channels)
        return y + ops.reshape(bias, (-1, *[1] * self._rank))


class Conv1d(_Conv[I, O, ConvGrads[O, I]]):
    """1D convolution on samples of shape `(in_channels, length)`.

    The parameters are `(weight, bias)`, or `(weight,)` without a bias. The weight has shape
    `(out_channels, in_channels / groups, kernel_size)`. As a first layer it needs an `Input` to
    give the length. For data of shape `(time, features)`, put `Transpose()` before it.

    Args:
        in_channels: The size of the input's first axis.
        out_channels: The size of the output's first axis.
        kernel_size: The number of elements in the kernel.
        stride: The step between windows.
        padding: The number of zeros to add at each end, or `((before, after),)`.
            "same" gives the length divided by the stride, rounded up, as in Keras. "causal" pads
            only the start, so that no output depends on a later input.
        bias: Whether to add a learned bias to each output channel.
        init: The weight initialization, as in `Linear`.
        dilation: The step between the kernel's elements.
        groups: The number of channel groups that are convolved separately. It must divide both
            channel counts. `groups=in_channels` is a depthwise convolution.
        padding_mode: What to pad with: "zeros", "circular", "reflect" or "replicate".
    """

    _rank: ClassVar[int] = 1


class Conv2d(_Conv[I, O, ConvGrads[O, I]]):
    """2D convolution on samples of shape `(in_channels, height, width)`.

    The parameters are `(weight, bias)`, or `(weight,)` without a bias. The weight has shape
    `(out_channels, in_channels / groups, *kernel_size)`. As a first layer it needs an `Input` to
    give the image size.

    Args:
        in_channels: The size of the input's first axis. Channels come first, not last.
        out_channels: The size of the output's first axis.
        kernel_size: One size for both axes, or `(height, width)`. So are the stride, the padding
            and the dilation.
        stride: The step between windows.
        padding: The number of zeros to add on each side, or a pair `(before, after)` for each
            axis. "same" gives the size divided by the stride, rounded up, as in Keras.
        bias: Whether to add a learned bias to each output channel.
        init: The weight initialization, as in `Linear`.
        dilation: The step between the kernel's elements.
        groups: The number of channel groups that are convolved separately. It must divide both
            channel counts. `groups=in_channels` is a depthwise convolution.
        padding_mode: What to pad with: "zeros", "circular", "reflect" or "replicate".
    """

    _rank: ClassVar[int] = 2


class Conv3d(_Conv[I, O, ConvGrads[O, I]]):
    """3D convolution on samples of shape `(in_channels, depth, height, width)`.

    The arguments and parameters are those of `Conv2d`, with three sizes in each tuple.
    """

    _rank: ClassVar[int] = 3


TransposedGrads: TypeAlias = TupleGrads[
    ArrayGrads[tuple[I, *tuple[int, ...]]], *tuple[BiasGrads[O], ...]
]


class _ConvTranspose(_Conv[I, O, TransposedGrads[I, O]], abstract=True):
    padding: Widths = 0
    output_padding: Widths = 0

    def _extra(self) -> Shape:
        return per_axis(self._rank, "output_padding", self.output_padding, 0)

    def _check_sizes(self) -> None:
        super()._check_sizes()
        window = self._window()
        if self.padding_mode != "zeros":
            raise ConfigError('a transposed convolution takes only padding_mode="zeros"')
        axes = zip(self._extra(), window.stride, window.dilation, strict=True)
        if any(extra >= max(stride, dilation) for extra, stride, dilation in axes):
            raise ConfigError("output_padding must be less than the stride or the dilation")

    def _space_after(self, shape: PartialShape) -> PartialShape:
        window = self._window()
        axes = zip(
            shape[1:], window.stride, window.reach, window.before, self._extra(), strict=True
        )
        space = [
            n and (n - 1) * stride + reach - 2 * cut + extra
            for n, stride, reach, cut, extra in axes
        ]
        if any(size is not None and size < 1 for size in space):
            raise mismatch(self, shape, "has more padding than output", "less padding")
        return tuple(space)

    def _convolved(self, x: Tensor, scope: Scope) -> tuple[Tensor, Tensor]:
        window = self._window()
        shape = (self.in_channels, self.out_channels // self.groups, *window.kernel)
        weight, gives = initial.weight(scope, shape, self.init), self.output_shape(x.shape)
        return weight, conv_transpose(x, weight, window, cast(Shape, gives), self.groups)


class ConvTranspose1d(_ConvTranspose[I, O]):
    """Transposed 1D convolution, which upsamples `(in_channels, length)` by about `stride`.

    The output's length is `(length - 1) * stride - 2 * padding + dilation * (kernel_size - 1) +
    output_padding + 1`. The weight has shape `(in_channels, out_channels / groups,
    kernel_size)`. Arguments that are not listed here are those of `Conv1d`.

    Args:
        stride: The upsampling factor.
        padding: The number of elements to remove from each end of the output.
        output_padding: The number of elements to add at the end of the output. It must be less than
            the stride or the dilation.
    """

    _rank: ClassVar[int] = 1


class ConvTranspose2d(_ConvTranspose[I, O]):
    """Transposed 2D convolution, which upsamples `(in_channels, height, width)`.

    The arguments and parameters are those of `ConvTranspose1d`. Each size is one number for both
    axes, or `(height, width)`.
    """

    _rank: ClassVar[int] = 2

"""Convolutions and pools."""

import math
from typing import Literal, TypeAlias

from minidx import ops
from minidx.compiler.graph.tensor import Tensor
from minidx.errors import ConfigError
from minidx.importing.table import Ints, operator
from minidx.importing.unit_axes import for_each_sample
from minidx.ops.windows import Window, conv_transpose
from minidx.shapes import Shape

_AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]


def _split(window: Window, totals: Ints, auto_pad: str) -> Window:
    less, more = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    before, after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
    return window._replace(before=before, after=after)


def _window(
    space: Shape,
    kernel: Ints,
    strides: Ints | None,
    pads: Ints | None,
    dilations: Ints | None,
    auto_pad: str,
) -> Window:
    rank = len(space)
    ends = tuple(zip(pads[:rank], pads[rank:], strict=True)) if pads else 0
    stride, dilation = (tuple(sizes) if sizes else 1 for sizes in (strides, dilations))
    window = Window.of(rank, tuple(kernel), stride, ends, dilation)
    if not auto_pad.startswith("SAME"):
        return window
    same = window.trimmed(space)
    return _split(window, [*map(int.__add__, same.before, same.after)], auto_pad)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + ops.reshape(bias, (-1, *[1] * (len(y.shape) - 1)))


@operator("Conv")
def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = _window(x.shape[2:], weight.shape[2:], strides, pads, dilations, auto_pad)
    ends = tuple(zip(window.before, window.after, strict=True))

    def convolved(x: Tensor) -> Tensor:
        y = ops.conv(x, weight, window.stride, ends, dilation=window.dilation, groups=group)
        return _biased(y, bias)

    return for_each_sample(convolved, x)


@operator("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    space = x.shape[2:]
    window = _window(space, weight.shape[2:], strides, pads, dilations, "NOTSET")
    axes = zip(space, window.stride, window.reach, output_padding or [0] * len(space), strict=True)
    whole = [(size - 1) * stride + reach + extra for size, stride, reach, extra in axes]
    if output_shape or auto_pad.startswith("SAME"):
        sizes = (output_shape or [*map(int.__mul__, space, window.stride)])[-len(space) :]
        cropped = [max(a - b, 0) for a, b in zip(whole, sizes, strict=True)]
        window = _split(window, cropped, auto_pad)
    else:
        sizes = [n - a - b for n, a, b in zip(whole, window.before, window.after, strict=True)]
    shape = (weight.shape[1] * group, *sizes)
    return for_each_sample(
        lambda x: _biased(conv_transpose(x, weight, window, shape, group), bias), x
    )


def _rounded_up(window: Window, space: Shape) -> Window:
    """With more padding, for a last window that starts before the padding and hangs over."""
    ends = []
    for size, reach, _, stride, before, after, _ in zip(space, window.reach, *window, strict=True):
        last = math.ceil((before + size + after - reach) / stride)
        if last * stride >= before + size:
            last -= 1
        ends.append(max(after, last * stride + reach - before - size))
    return window._replace(after=tuple(ends))


@operator("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Tensor:
    window = _window(space := x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad)
    window = _rounded_up(window, space) if ceil_mode else window
    return for_each_sample(lambda x: ops.max(window.view(x, -math.inf), range(-len(space), 0)), x)


@operator("AveragePool")
def _average_pool(
    x: Tensor,
    *,
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    stated = _window(space := x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad)
    window, taps = _rounded_up(stated, space) if ceil_mode else stated, range(-len(space), 0)
    if window == stated and (count_include_pad or not any(window.before + window.after)):
        return for_each_sample(lambda x: ops.mean(window.view(x, 0.0), taps), x)
    ones, counted = ops.broadcast_to(1, (1, *space)), window
    if count_include_pad and max(window.dilation) > 1:
        raise ConfigError(
            "ONNX's tests and onnxruntime differ on ceil_mode with count_include_pad and dilations"
        )
    if count_include_pad:
        ends = [(0, 0), *zip(stated.before, stated.after, strict=True)]
        ones = ops.pad(ones, ends, constant_values=1)
        beyond = tuple(map(int.__sub__, window.after, stated.after))
        counted = window._replace(before=(0,) * len(space), after=beyond)
    counts = ops.sum(counted.view(ones, 0.0), taps)
    return for_each_sample(lambda x: ops.sum(window.view(x, 0.0), taps) / counts, x)

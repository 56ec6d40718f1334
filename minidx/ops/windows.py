"""Convolution and pooling, and the geometry of their windows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias, cast, get_args

from minidx.compiler.graph import opset, tensor as graph
from minidx.compiler.graph.tensor import Operand, Tensor, as_tensor
from minidx.config.rules import COUNT, one_of
from minidx.errors import ConfigError, ShapeError
from minidx.ops import reductions
from minidx.ops.indexing import pad
from minidx.ops.shaping import Axes, reshape
from minidx.shapes import PartialShape, Shape, ShapeRuleError

Sizes: TypeAlias = int | Shape
"""One size for all axes after the channels, or one for each."""


Padding: TypeAlias = int | tuple[int | tuple[int, int], ...] | Literal["same", "causal"]
PaddingMode: TypeAlias = Literal["zeros", "circular", "reflect", "replicate"]

_NUMPY_MODES: dict[str, Any] = {"circular": "wrap", "reflect": "reflect", "replicate": "edge"}


def per_axis(rank: int, name: str, sizes: Sizes, least: int = 1) -> Shape:
    """The argument `name`, with a size for each of `rank` spatial axes."""
    sizes = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,) * rank
    if len(sizes) != rank:
        raise ShapeError(f"{name} needs one size for each of {rank} spatial axes, but is {sizes}")
    if min(sizes) < least:
        raise ConfigError(f"{name} must be {least} or more, not {sizes}")
    return sizes


class Window(NamedTuple):
    """The geometry of a convolution or pooling, with a size for each axis after the channels.

    `before` and `after` are the padding.
    """

    kernel: Shape
    stride: Shape
    before: Shape
    after: Shape
    dilation: Shape

    @classmethod
    def of(
        cls, rank: int, kernel: Sizes, stride: Sizes, padding: Padding, dilation: Sizes = 1
    ) -> Self:
        if rank < 1:
            raise ShapeError("the input needs a channel axis and at least one spatial axis")
        each = functools.partial(per_axis, rank)
        bare = cls(
            each("kernel_size", kernel), each("stride", stride), (), (), each("dilation", dilation)
        )
        if not isinstance(padding, str):
            widths: Sequence[Any] = padding if isinstance(padding, Sequence) else (padding,) * rank
            ends = [width if isinstance(width, Sequence) else (width, width) for width in widths]
            before, after = (each("padding", tuple(end[k] for end in ends), 0) for k in (0, 1))
            return bare._replace(before=before, after=after)
        one_of("same", "causal").check("padding", padding)
        before = tuple((n - 1) // (2 if padding == "same" else 1) for n in bare.reach)
        after = tuple(n - 1 - width for n, width in zip(bare.reach, before, strict=True))
        return bare._replace(before=before, after=after)

    def trimmed(self, space: Shape) -> Self:
        """Padding "same" without what a stride never reads, split as Keras splits it."""
        axes = zip(space, self.reach, self.stride, strict=True)
        totals = [max(0, reach - 1 - (n - 1) % stride) for n, reach, stride in axes]
        return self._replace(
            before=tuple(n // 2 for n in totals), after=tuple(n - n // 2 for n in totals)
        )

    @property
    def reach(self) -> Shape:
        """The span of a window on each axis, including the gaps of its dilation."""
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.kernel, self.dilation, strict=True))

    def counts(self, shape: PartialShape) -> PartialShape:
        """How many windows fit along each axis of `(channels, *space)`."""
        counts = []
        axes = zip(
            shape[1:], self.reach, self.stride, self.before, self.after, self.dilation, strict=True
        )
        for size, reach, stride, before, after, gap in axes:
            if size is not None and (padded := before + size + after) < reach:
                needs = f"needs at least {reach - before - after} along each axis of its kernel"
                subject = f"the kernel {self.kernel} is larger than its input: it"
                raise ShapeRuleError(
                    subject, shape, needs, f"kernel_size={(padded - 1) // gap + 1}"
                )
            counts.append(size and (before + size + after - reach) // stride + 1)
        return tuple(counts)

    def mapping(self, leading: int = 1) -> opset.IndexMap:
        """Maps an index `(*leading axes, *windows, *kernel)` to one in the padded array."""
        steps = (
            *enumerate((1,) * leading),
            *enumerate(self.stride, leading),
            *enumerate(self.dilation, leading),
        )
        return opset.IndexMap((0,) * (leading + len(self.kernel)), steps)

    def view(self, x: Tensor, fill: float, groups: int = 1) -> Tensor:
        """From `(channels, *space)`, a view of shape `(channels, *windows, *kernel)`. With several
        `groups`, the channels are split over two axes."""
        counts = cast(Shape, self.counts(x.shape))
        x = _in_groups(graph.as_float(x), groups)
        channels = x.shape[: -len(counts)]
        none = (0,) * len(channels)
        x = graph.pad(x, none + self.before, none + self.after, fill)
        return graph.view(x, self.mapping(len(channels)), channels + counts + self.kernel)


def conv_terms(rank: int, groups: int, *, is_transposed: bool = False) -> tuple[str, str, str]:
    """The einsum letters of a convolution's input, filters and result. J is the group."""
    group, letters = "J" * (groups > 1), graph.letters(2 * rank)
    space, kernel = letters[:rank], letters[rank:]
    if is_transposed:
        return group + "I" + space, group + "IO" + kernel, group + "O" + space + kernel
    return group + "I" + space + kernel, group + "OI" + kernel, group + "O" + space


def _in_groups(x: Tensor, groups: int) -> Tensor:
    COUNT.check("groups", groups)
    if not x.shape or x.shape[0] % groups:
        raise ShapeError(f"can't split the channels of shape {x.shape} into {groups} groups")
    return x if groups == 1 else reshape(x, (groups, -1, *x.shape[1:]))


def conv(
    x: Operand,
    weight: Operand,
    stride: Sizes = 1,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
) -> Tensor:
    """Convolution over any number of spatial axes, as in PyTorch, without a bias.

    Args:
        x: The input, of shape `(in_channels, *space)`.
        weight: The filters, of shape `(out_channels, in_channels / groups, *kernel)`.
        stride: The step between windows: one number, or one for each spatial axis. So are the
            padding and the dilation.
        padding: The number of zeros to add on each side, or a pair `(before, after)` for each
            axis. "same" gives the size divided by the stride, rounded up. "causal" pads only the
            start of each axis.
        dilation: The step between the kernel's elements.
        groups: The number of channel groups that are convolved separately.
        padding_mode: What to pad with: "zeros", "circular", "reflect" or "replicate".
    """
    x, weight = as_tensor(x), as_tensor(weight)
    rank, filters = len(x.shape) - 1, _in_groups(weight, groups)
    window = Window.of(rank, weight.shape[2:], stride, padding, dilation)
    window = window.trimmed(x.shape[1:]) if padding == "same" else window
    if padding_mode != "zeros":
        one_of(*get_args(PaddingMode)).check("padding_mode", padding_mode)
        widths = [(0, 0), *zip(window.before, window.after, strict=True)]
        x = pad(x, widths, _NUMPY_MODES[padding_mode])
        window = window._replace(before=(0,) * rank, after=(0,) * rank)
    windows = window.view(x, 0.0, groups)
    y = graph.contract(windows, filters, *conv_terms(rank, groups))
    return graph.reshape(y, (weight.shape[0], *y.shape[-rank:]))


def conv_transpose(x: Tensor, weight: Tensor, window: Window, shape: Shape, groups: int) -> Tensor:
    """The transpose of the convolution from `shape` to `x.shape`."""
    terms = conv_terms(len(x.shape) - 1, groups, is_transposed=True)
    patches = graph.contract(_in_groups(x, groups), _in_groups(weight, groups), *terms)
    patches = graph.reshape(patches, (shape[0], *x.shape[1:], *window.kernel))
    padded = map(sum, zip(window.before, shape[1:], window.after, strict=True))
    y = Tensor(opset.Fold(window.mapping()), (patches,), (shape[0], *padded), patches.batched)
    return y[:, *(slice(at, at + n) for at, n in zip(window.before, shape[1:], strict=True))]


def _pooled(
    reduce: Callable[[Tensor, Axes], Tensor], x: Tensor, *sizes: Sizes, fill: float
) -> Tensor:
    rank = len(x.shape) - 1
    return reduce(Window.of(rank, *sizes).view(x, fill), range(-rank, 0))


def max_pool(x: Operand, kernel: Sizes, stride: Sizes, padding: Sizes = 0) -> Tensor:
    """Max pooling of `x`, of shape `(channels, *space)`. Padding counts as minus infinity.

    `kernel`, `stride` and `padding` are each one number, or one for each spatial axis.
    """
    return _pooled(reductions.max, as_tensor(x), kernel, stride, padding, fill=-math.inf)


def avg_pool(x: Operand, kernel: Sizes, stride: Sizes, padding: Sizes = 0) -> Tensor:
    """Average pooling of `x`, of shape `(channels, *space)`. Padding counts as zeros.

    `kernel`, `stride` and `padding` are each one number, or one for each spatial axis.
    """
    return _pooled(reductions.mean, as_tensor(x), kernel, stride, padding, fill=0.0)

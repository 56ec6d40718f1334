"""What convolution and pooling layers share. Channels come first."""

from typing import Annotated, ClassVar, TypeAlias

from minidx.config.rules import COUNT, WHOLE, Rule
from minidx.errors import ConfigError, MinidxError
from minidx.layers.base import AnyLayer
from minidx.layers.mismatch import mismatch, rule_of
from minidx.ops.windows import Window
from minidx.shapes import PartialShape, Shape


def each_axis(rule: Rule) -> Rule:
    return Rule(
        f"{rule.wants}, or a tuple with one for each axis",
        lambda value: all(map(rule.accepts, value if isinstance(value, tuple) else (value,))),
    )


Sizes: TypeAlias = Annotated[int | Shape, each_axis(COUNT)]
Widths: TypeAlias = Annotated[int | Shape, each_axis(WHOLE)]


class Windowed(AnyLayer, abstract=True):
    _rank: ClassVar[int]

    def _window(self) -> Window:
        raise NotImplementedError

    def _check_sizes(self) -> None:
        """Raise if the arguments don't fit together. `_check` adds the layer's name."""
        self._window()

    def _check(self) -> None:
        try:
            self._check_sizes()
        except MinidxError as error:
            raise ConfigError(f"{type(self).__name__}: {error}") from None

    def _space_after(self, shape: PartialShape) -> PartialShape:
        return self._window().counts(shape)

    def output_shape(self, shape: PartialShape | None) -> PartialShape:
        shape = (None,) * (self._rank + 1) if shape is None else shape
        if len(shape) != self._rank + 1:
            axes = ("length", "height, width", "depth, height, width")[self._rank - 1]
            raise mismatch(self, shape, f"takes shape (channels, {axes})")
        with rule_of(self):
            return (shape[0], *self._space_after(shape))

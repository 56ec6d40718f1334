"""The error for a layer that can't take the shape that reaches it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from minidx.errors import ShapeError
from minidx.shapes import NestedShape, PartialShape, ShapeRuleError, show


@dataclass(frozen=True)
class Placed:
    """A layer's `repr`, with its position in the net; an `Input` has none."""

    text: str
    position: tuple[int | str, ...] = ()

    def under(self, index: int | str) -> Placed:
        return replace(self, position=(index, *self.position))

    @property
    def where(self) -> str:
        return ".".join(map(str, self.position))

    def __str__(self) -> str:
        return f"layer {self.where}, {self.text}," if self.where else self.text


@dataclass(frozen=True)
class Mismatch:
    """`layer` is given `shape`, but `needs` something else. `fix` names an argument that would fit.

    `source` is the layer that produced the shape, and `through` the last layer that passed it on
    unchanged. If `source` gives a tuple, `member` is the path to `shape` in it. When a container's
    own members disagree, `shape` is `None` and `needs` is the whole message. `assumed` is the
    input shape that a chain without an `Input` was checked with, if more axes might fit.
    """

    layer: Placed
    shape: NestedShape | None
    needs: str
    fix: str | None = None
    source: Placed | None = None
    through: Placed | None = None
    member: tuple[int, ...] = ()
    assumed: NestedShape | None = None

    def under(self, index: int | str) -> Self:
        """The same mismatch, with positions counted from the container that holds it at `index`."""
        return replace(
            self,
            layer=self.layer.under(index),
            source=self.source and self.source.under(index),
            through=self.through and self.through.under(index),
        )

    def __str__(self) -> str:
        if self.shape is None:
            return f"layer {self.layer.where}: {self.needs}" if self.layer.where else self.needs
        given = f"{self.source} gives" if self.source else "its input has"
        through = f" (through {str(self.through).rstrip(',')})" if self.through else ""
        fix = f"; {self.fix} would fit" if self.fix else ""
        if self.assumed:
            fix += (
                f"; but if this chain's input has more axes than {show(self.assumed)}, start the "
                "chain with Input(...), even inside a branch"
            )
        member = f" in member {'.'.join(map(str, self.member))}" if self.member else ""
        return (
            f"{self.layer} {self.needs}, but {given} shape {show(self.shape)}{member}{through}{fix}"
        )


class MismatchError(ShapeError):
    def __init__(self, mismatch: Mismatch) -> None:
        super().__init__(mismatch)
        self.mismatch = mismatch

    def __reduce__(self) -> tuple[object, ...]:
        return ShapeError, (str(self),)


# Tracebacks show the public class, which is the one to catch.
MismatchError.__module__ = ShapeError.__module__
MismatchError.__name__ = MismatchError.__qualname__ = ShapeError.__name__


def mismatch(
    layer: object, shape: NestedShape, needs: str, fix: str | None = None
) -> MismatchError:
    return MismatchError(Mismatch(Placed(repr(layer)), shape, needs, fix))


def channels_first(shape: NestedShape, channels: int) -> str | None:
    """The fix for a shape that has the right number of channels, but last."""
    is_last = shape[-1:] == (channels,)
    return f"channels first, as in {show((channels, *shape[:-1]))}," if is_last else None


def clash(container: object, text: str) -> MismatchError:
    return MismatchError(Mismatch(Placed(type(container).__name__), None, text))


@contextmanager
def rule_of(layer: object) -> Iterator[None]:
    """Report an op's `ShapeRuleError` in the block as a mismatch of `layer`."""
    try:
        yield
    except ShapeRuleError as error:
        raise mismatch(layer, error.shape, error.needs, error.fix) from error.__cause__


@contextmanager
def inside(index: int | str) -> Iterator[None]:
    """Add `index` to the positions in a mismatch that the block raises."""
    try:
        yield
    except MismatchError as error:
        raise MismatchError(error.mismatch.under(index)) from error.__cause__


@contextmanager
def given_member(k: int) -> Iterator[None]:
    """Note that the block's layer takes member `k` of the input."""
    try:
        yield
    except MismatchError as error:
        found = error.mismatch
        if found.source is not None:
            raise
        raise MismatchError(replace(found, member=(k, *found.member))) from error.__cause__


def with_channels(layer: object, shape: PartialShape | None, field: str) -> PartialShape | None:
    """Return `shape`, after checking that its first axis has the size in the layer's `field`."""
    channels = getattr(layer, field)
    if shape is not None and (not shape or shape[0] not in (None, channels)):
        fix = channels_first(shape, channels) or (f"{field}={shape[0]}" if shape else None)
        raise mismatch(layer, shape, f"takes shape ({channels}, ...)", fix)
    return shape and (channels, *shape[1:])

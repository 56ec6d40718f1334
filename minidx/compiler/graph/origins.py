"""Where each node of a graph comes from: for derivatives, and for errors that locate a NaN."""

import sys
from contextlib import ContextDecorator
from contextvars import ContextVar, Token
from types import FrameType
from typing import Any, NamedTuple, Self

_PLUMBING = ("minidx.ops", "minidx.compiler", "minidx.gradients", "contextlib")


class Origin(NamedTuple):
    """`owner` is a layer, a loss or an optimizer, and `place` names it. `line` is the user's.

    In a backward pass, `derivative_of` names the op. A node `is_tame` as part of a formula whose
    values and slopes are finite wherever its inputs are, so `infinities.py` need not guard it.
    """

    place: str = ""
    owner: object = None
    line: tuple[str, int] | None = None
    derivative_of: str = ""
    is_tame: bool = False


NOWHERE = Origin()
_current = ContextVar("origin", default=NOWHERE)


class within(ContextDecorator):
    """Sets these fields of the origin of the nodes that are made in a block or a function."""

    _token: Token[Origin]

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def _recreate_cm(self) -> Self:
        return type(self)(**self._fields)

    def __enter__(self) -> None:
        self._token = _current.set(_current.get()._replace(**self._fields))

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


def tame(is_tame: bool = True) -> within:
    return within(is_tame=is_tame)


def here() -> Origin:
    if (origin := _current.get()).is_tame or origin.derivative_of:
        return origin
    frame: FrameType | None = sys._getframe(2)
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_PLUMBING):
        frame = frame.f_back
    if not frame or module.startswith("minidx."):
        return origin
    return origin._replace(line=(frame.f_code.co_filename, frame.f_lineno))

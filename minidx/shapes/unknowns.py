"""Runs the ordinary shape rules on arguments that are known only at run time.

Whenever a rule branches on an `Unknown`, `explore` runs it again down the other branch, as in
symbolic execution. An error is reported only if every path fails.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from minidx.errors import ConfigError, DataError, MinidxError, ShapeError
from minidx.shapes import only_shapes

T = TypeVar("T")

MOST_RUNS = 256


class Undecided(Exception):
    """Only the run-time check can tell."""


@dataclass
class _Run:
    """One run of a rule. It replays the choices in `script`, then always takes the first option."""

    script: list[int]
    pending: list[list[int]]
    made: list[int] = field(default_factory=list)
    answers: dict[object, bool] = field(default_factory=dict)


_current: ContextVar[_Run | None] = ContextVar("run", default=None)


def choose(options: Sequence[T]) -> T:
    """A nondeterministic choice: the enclosing `explore` runs once for each of `options`."""
    if (run := _current.get()) is None or len(options) == 1:
        return options[0]
    if len(run.made) < len(run.script):
        run.made.append(run.script[len(run.made)])
    else:
        run.pending += ([*run.made, other] for other in range(len(options) - 1, 0, -1))
        run.made.append(0)
    return options[run.made[-1]]


def decide(question: object) -> bool:
    """Either answer, but the same one throughout a run."""
    answers = run.answers if (run := _current.get()) else {}
    if question not in answers:
        answers[question] = choose((False, True))
    return answers[question]


@contextmanager
def only_sizes() -> Iterator[None]:
    token = only_shapes.set(True)
    try:
        yield
    finally:
        only_shapes.reset(token)


def explore(rule: Callable[[], T]) -> tuple[T, ...]:
    """Every result that `rule` can give. If there is none, its first error is raised."""
    results: list[T] = []
    errors: list[MinidxError] = []
    pending: list[list[int]] = [[]]
    for _ in range(MOST_RUNS):
        token = _current.set(_Run(pending.pop(), pending))
        try:
            results.append(rule())
        except (ShapeError, DataError) as error:
            errors.append(error)
        except ConfigError:
            pass  # no layer has such arguments
        except (TypeError, ValueError) as error:  # the rule needs a concrete value
            raise Undecided from error
        finally:
            _current.reset(token)
        if not pending:
            if results:
                return tuple(results)
            raise errors[0] if errors else Undecided
    raise Undecided


class Unknown:
    """Any value. Arithmetic on it is unknown too, and a comparison can go either way."""

    def _either(self, other: object = None) -> bool:
        return choose((False, True))

    def _unknown(self, other: object = None) -> Unknown:
        return Unknown()

    def __eq__(self, other: object) -> bool:
        # To a rule, None marks an open size.
        return other is not None and self._either()

    def __ne__(self, other: object) -> bool:
        return other is None or self._either()

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "?"

    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = _either
    __add__ = __sub__ = __mul__ = __floordiv__ = __mod__ = __neg__ = _unknown
    __radd__ = __rsub__ = __rmul__ = __rfloordiv__ = __rmod__ = _unknown

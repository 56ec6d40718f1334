"""Rules for the values of fields and arguments, and the types that carry them."""

import dataclasses
import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from minidx.errors import ConfigError

_LONGEST_VALUE = 100
MOST_AXES = 30
"""NumPy broadcasts up to 32, and a batch adds one."""


@dataclass(frozen=True)
class Rule:
    """The values that a field accepts. It goes in the field's `Annotated` type."""

    wants: str
    accepts: Callable[[Any], bool]

    def check(self, name: str, value: object) -> None:
        if not self.accepts(plain(value)):
            raise ConfigError(f"{name} must be {self.wants}, not {_shown(value)}")


def _shown(value: object) -> str:
    """An invalid value, shortened for an error message."""
    if isinstance(value, type) and dataclasses.is_dataclass(value):
        return f"a class; call it: {value.__name__}(...)"
    text = " ".join(map(str.strip, repr(value).splitlines()))
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return abs(value) <= sys.float_info.max


def optional(rule: Rule) -> Rule:
    return Rule(f"{rule.wants}, or None", lambda value: value is None or rule.accepts(value))


def one_of(*choices: object) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda value: value in choices)


INTEGER = Rule("a whole number", is_whole)
COUNT = Rule("a whole number of 1 or more", lambda v: is_whole(v) and v >= 1)
WHOLE = Rule("a whole number of 0 or more", lambda v: is_whole(v) and v >= 0)
NUMBER = Rule("a finite number", is_number)
POSITIVE = Rule("a number above 0", lambda v: is_number(v) and v > 0)
NON_NEGATIVE = Rule("a number of 0 or more", lambda v: is_number(v) and v >= 0)
BELOW_ONE = Rule("a number of 0 or more, and below 1", lambda v: is_number(v) and 0 <= v < 1)
FRACTION = Rule("a number from 0 to 1", lambda v: is_number(v) and 0 <= v <= 1)
FLAG = Rule("True or False", lambda v: isinstance(v, bool))
SHAPE = Rule(
    f"a tuple of up to {MOST_AXES} sizes, each {COUNT.wants}",
    lambda v: isinstance(v, tuple) and len(v) <= MOST_AXES and all(map(COUNT.accepts, v)),
)


def _is_value_shape(shape: object) -> bool:
    if not isinstance(shape, tuple):
        return False
    return SHAPE.accepts(shape) or (len(shape) > 1 and all(map(_is_value_shape, shape)))


VALUE_SHAPE = Rule(f"{SHAPE.wants}, or a tuple of two or more shapes", _is_value_shape)

Count: TypeAlias = Annotated[int, COUNT]
Whole: TypeAlias = Annotated[int, WHOLE]
Positive: TypeAlias = Annotated[float, POSITIVE]
NonNegative: TypeAlias = Annotated[float, NON_NEGATIVE]
BelowOne: TypeAlias = Annotated[float, BELOW_ONE]
Fraction: TypeAlias = Annotated[float, FRACTION]


def plain(value: object) -> object:
    """Convert lists and arrays of any library to tuples, so that a config hashes and serializes."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value


def instance_of(cls: type) -> Rule:
    noun = cls.__name__.removeprefix("Any")
    return Rule(f"an instance of {noun}", lambda value: isinstance(value, cls))

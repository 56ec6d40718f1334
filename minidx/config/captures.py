"""Telling apart the classes that one piece of code makes with different values."""

import contextlib
import hashlib
import inspect
import numbers
from types import FunctionType

import numpy as np

_DEEPEST = 4


def _described(value: object, depth: int = 0) -> object:
    """Plain data that is equal in every process, or `None` for a value that has none."""
    value = getattr(value, "__func__", value)
    if isinstance(value, numbers.Number | str | bytes | np.ndarray):
        return np.asarray(value).tolist()
    if depth > _DEEPEST:
        return None
    if isinstance(value, FunctionType):
        return value.__qualname__, _captured(value, depth + 1)
    if isinstance(value, dict):
        value = [*value.items()]
    if isinstance(value, tuple | list):
        return [_described(member, depth + 1) for member in value]
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
        return type(value).__name__, _described(vars(value), depth + 1)
    return None


def _captured(function: FunctionType, depth: int) -> list[object]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not assigned yet
            values.append(cell.cell_contents)
    return [found for value in values if (found := _described(value, depth)) is not None]


def stamp_of(cls: type) -> str:
    """A hash of any values that `forward`, or a local class, holds beside the fields."""
    is_local, fields, found = "<locals>" in cls.__qualname__, inspect.get_annotations(cls), []
    for name, member in vars(cls).items():
        if name == "forward" or (is_local and name not in fields and not name.startswith("__")):
            member = getattr(member, "__func__", member)
            own = _captured(member, 0) if isinstance(member, FunctionType) else _described(member)
            found += [] if own in (None, []) else [(name, own)]
    return f"#{hashlib.sha256(repr(found).encode()).hexdigest()[:12]}" if found else ""

"""The variables through which a user's function reaches models, trainers and containers."""

import functools
import operator
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from minidx.compiler.arenas import Arena
from minidx.compiler.tracer import Tracer
from minidx.errors import ConfigError
from minidx.gradients import Gradients
from minidx.layers.trace import PARAMS
from minidx.models.model import Model, engine_of
from minidx.training.trainer import Trainer


class Capture(NamedTuple):
    name: str
    value: object
    get: Callable[[], object]
    set: Callable[[Any], None]


def _names(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names(nested))]


def captures(f: object) -> Iterator[Capture]:
    """The global and enclosing variables that `f` names, and the attributes of its `self`."""
    attributes = getattr(getattr(f, "__self__", None), "__dict__", {})
    spaces = [(attributes, [*attributes])]
    variables: list[tuple[str, Any, Any, tuple[object, str]]] = []
    if isinstance(f := getattr(f, "__func__", f), types.FunctionType):
        spaces.append((f.__globals__, [*dict.fromkeys(_names(f.__code__))]))
        for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            variables.append((name, getattr, setattr, (cell, "cell_contents")))
    variables += [(n, dict.get, dict.__setitem__, (s, n)) for s, names in spaces for n in names]
    for name, get, put, where in variables:
        with suppress(ValueError):  # an empty cell
            if isinstance(value := get(*where), Model | Trainer | Gradients):
                yield Capture(
                    name, value, functools.partial(get, *where), functools.partial(put, *where)
                )


@contextmanager
def watching(tracer: Tracer, f: object) -> Iterator[None]:
    """Trace `f` in this block. It is traced again if one of its variables gets another value."""
    found = [*captures(f)]
    getters, values = [capture.get for capture in found], [capture.value for capture in found]
    if found:
        tracer.assumptions[object()] = lambda: all(
            map(operator.is_, map(operator.call, getters), values)
        )
    for capture in found:
        if isinstance(capture.value, Model):
            tracer.names.setdefault(engine_of(capture.value).arenas[PARAMS], capture.name)
    try:
        yield
    finally:
        for capture in (changed := [c for c in found if c.get() is not c.value]):
            capture.set(capture.value)
    if changed:
        raise ConfigError(
            f"the function assigns to {changed[0].name!r}, which would happen only once, while "
            "it is traced; change a container in place, as with assign, merge or +="
        )


def check_picklable(f: object) -> None:
    for name, value, *_ in captures(f):
        if isinstance(value, Gradients) and any(
            Arena.holding(leaf.array) for leaf in value.leaves()
        ):
            raise ConfigError(
                f"{name!r} holds a model's parameters, and would be pickled as a copy that is "
                "apart from the model; write model.params inside the compiled function"
            )

"""How JSON names a class: by "type" and, where that alone is ambiguous, by "$from"."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minidx.config import REGISTRY, USERS_CLASSES, Config, field_types, is_built_in
from minidx.errors import ConfigError
from minidx.upgrade import FIRST_NAMES

ORIGIN, BUILT_IN, _SCRIPT = "$from", "minidx", "__main__"


def origin_of(cls: type[Config]) -> str:
    if cls._class_facts.is_abstract:
        raise ConfigError(f"{cls.__name__} has no JSON form")
    return BUILT_IN if is_built_in(cls) else cls._class_facts.origin


def known_classes() -> dict[str, type[Config]]:
    """A class for each name that JSON may have."""
    own = (cls for cls in USERS_CLASSES if not cls._class_facts.is_abstract)
    return {cls.__name__: cls for cls in own} | REGISTRY


def classes_in(value: object) -> Iterator[type[Config]]:
    if isinstance(value, Config):
        yield type(value)
        value = tuple(getattr(value, name) for name in field_types(type(value)))
    if isinstance(value, tuple):
        for member in value:
            yield from classes_in(member)


def _module(origin: str) -> str:
    return origin.partition("#")[0].partition(":")[0]


def _with_same_values(
    name: str, origin: str, found: dict[str, type[Config]]
) -> dict[str, type[Config]]:
    """Those of `found` that captured what the saved class did. Files of 0.1 don't say what."""
    place, _, stamp = origin.partition("#")
    same = {here: cls for here, cls in found.items() if not stamp or here.endswith(f"#{stamp}")}
    if not same or sum(here.partition("#")[0] == place for here in same) > 1:
        raise ConfigError(
            f"this {name} was made with values from its surrounding code, and they "
            f"{'are ambiguous' if same else 'differ'} here; before loading, make it once, with the "
            "values that it was saved with"
        )
    return same


def _by_origin(name: str, classes: Sequence[type[Config]]) -> dict[str, type[Config]]:
    """The latest of each origin, as when a notebook's cell has run twice."""
    named = [c for c in classes if c.__name__ == name and not c._class_facts.is_abstract]
    filled = {_module(c._class_facts.origin) for c in named if not c._class_facts.is_empty}
    return {
        facts.origin: cls
        for cls in named
        if not ((facts := cls._class_facts).is_empty and _module(facts.origin) in filled)
    }


@dataclass(frozen=True)
class ClassFinder:
    """Finds the class for a JSON type name, looking among `expected` first.

    A built-in class states its origin, unless it `is_inside_built_in`, which has stated it.
    Hand-written JSON may leave the origin out, but not JSON that minidx wrote (`is_saved`).
    """

    expected: Sequence[type[Config]] = ()
    is_saved: bool = False
    is_inside_built_in: bool = False

    def find(self, name: str, origin: str | None) -> type[Config] | None:
        implied = REGISTRY if self.is_inside_built_in else FIRST_NAMES
        if origin == BUILT_IN or (origin is None and name in implied):
            return REGISTRY.get(name)
        expected = _by_origin(name, [cls for cls in self.expected if not is_built_in(cls)])
        found = _by_origin(name, USERS_CLASSES) | expected
        if origin in found:
            return found[origin]
        if len(expected) == 1:
            return expected.popitem()[1]
        if not found:
            return None if origin or self.is_saved else REGISTRY.get(name)
        found = _with_same_values(name, origin, found) if origin else found
        for here, cls in found.items():
            if here.partition("#")[0] == origin:
                return cls
        advice = "pass like=net to choose"
        if len(found) > 1 and origin is None:
            raise ConfigError(f"{' and '.join(found)} each have a class {name}; {advice}")
        here, cls = found.popitem()
        if origin is None:
            return cls
        # A class often moves between a script and a module, but two modules' are seldom the same.
        modules = {_module(origin), _module(here)}
        if found or len(modules - {_SCRIPT}) > 1:
            raise ConfigError(
                f"this {name} is from {origin}, but the one imported is from {here}; import its "
                f"module first or, if it has moved, {advice}"
            )
        warnings.warn(
            f"{name} was saved from {origin}, and is read as that of {here}", stacklevel=2
        )
        return cls

"""From JSON to a config object, or to a list of errors with their JSON paths."""

from __future__ import annotations

import dataclasses
import difflib
import json
import typing
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeGuard, TypeVar, overload

from minidx.config import Config, default_of, field_types, rule_for
from minidx.config.rules import is_number
from minidx.errors import ConfigError, MinidxError, ShapeError
from minidx.layers.base import AnyLayer
from minidx.layers.mismatch import MismatchError
from minidx.serialization import limits
from minidx.serialization.class_names import (
    BUILT_IN,
    ORIGIN,
    ClassFinder,
    classes_in,
    known_classes,
)
from minidx.serialization.compare import check_like
from minidx.serialization.fields import Section, described_class, json_model
from minidx.serialization.text import parse

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails


C = TypeVar("C", bound=Config)
L = TypeVar("L", bound=AnyLayer)
_MOST_FAULTS = 100
_ANY_CLASS = ClassFinder()


class FieldError(ConfigError):
    """Each line starts with the path of a field inside the description that is being checked."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """Advice on a misspelt name."""
    names = {candidate.lower(): candidate for candidate in valid}
    close = difflib.get_close_matches(name[:100].lower(), names, 1)
    return f"; did you mean {names[close[0]]!r}?" if close else ""


def noun_for(kind: type[Config]) -> str:
    return kind.__name__.removeprefix("Any").lower().replace("config", "description")


def _class_of(data: object, kind: type[Config], path: str, classes: ClassFinder) -> type[Config]:
    if issubclass(kind, Section):
        if not isinstance(data, dict):
            raise ConfigError(f"{path}: this must be an object, not {_brief(data)}")
        return kind
    noun = noun_for(kind)
    if not isinstance(data, dict) or not isinstance(name := data.get("type"), str):
        raise ConfigError(f'{path}: this needs to be an object whose "type" names the {noun} class')
    origin = str(data[ORIGIN]) if ORIGIN in data else None
    try:
        found = classes.find(name, origin)
    except ConfigError as error:
        raise ConfigError(f"{path}.type: {error}") from None
    if found is None:
        others = (n for n, cls in known_classes().items() if issubclass(cls, kind) and n != name)
        advice = "" if origin else nearest(name, others)
        advice += " If" if advice else "; if"
        advice += " it is your own class, import its module first"
        source = f" from {origin}" if origin else ""
        raise ConfigError(f"{path}.type: there is no {noun} {name!r}{source}{advice}")
    if not issubclass(found, kind):
        raise ConfigError(f"{path}: {name} is not a valid {noun}")
    return found


def _brief(value: object) -> str:
    return "an object" if isinstance(value, dict) else json.dumps(value, ensure_ascii=False)[:60]


def _holds_objects(value: object) -> TypeGuard[list[object]]:
    return isinstance(value, list) and any(isinstance(member, dict) for member in value)


def _outline(value: object) -> object:
    """A field's value, with every nested object replaced by an empty one."""
    if _holds_objects(value):
        return [member if is_number(member) else {} for member in value]
    return {} if isinstance(value, dict) else value


def _checked_fields(
    cls: type[Config], data: dict[str, object], path: str, faults: list[MinidxError]
) -> dict[str, object]:
    """The given fields as Python values. Nested configs are left empty, to be read in turn."""
    import pydantic

    hints = field_types(cls)
    outline = {n: _outline(v) if described_class(hints.get(n)) else v for n, v in data.items()}
    try:
        checked = json_model(cls).model_validate_json(json.dumps(outline))
    except pydantic.ValidationError as error:
        found: dict[str, ConfigError] = {}
        # A misspelt field comes first, since it explains the missing one.
        order = {"missing": 1, "value_error": 2}
        for fault in sorted(error.errors()[:_MOST_FAULTS], key=lambda f: order.get(f["type"], 0)):
            name = str(fault["loc"][0]) if fault["loc"] else ""
            where = f"{path}.{name}" if name.isidentifier() else f"{path}[{json.dumps(name)}]"
            found.setdefault(name, ConfigError(f"{where}: {_explain(cls, name, data, fault)}"))
        faults += found.values()
        return {}
    return {n: getattr(checked, f"field_{k}") for k, n in enumerate(hints) if n in data}


def _explain(cls: type[Config], name: str, data: dict[str, object], fault: ErrorDetails) -> str:
    hints = field_types(cls)
    if fault["type"] == "extra_forbidden":
        advice = nearest(name, hints) or f"; it has {', '.join(hints) or 'none'}"
        return f"{cls.__name__} has no such field{advice}"
    if name not in data:
        return f"{cls.__name__} needs this field" if name else fault["msg"]
    value, rule = data[name], rule_for(hints.get(name))
    wants = f"must be {rule.wants}" if rule else fault["msg"].removeprefix("Input ")
    is_choice = typing.get_origin(hints.get(name)) is Literal and isinstance(value, str)
    advice = nearest(str(value), map(str, typing.get_args(hints[name]))) if is_choice else ""
    return f"{wants}, not {_brief(value)}{advice}"


def _read(
    data: Any, kind: type[Config], path: str, faults: list[MinidxError], classes: ClassFinder
) -> Config | None:
    """The description in `data`, or `None` with all of its faults added to `faults`."""
    before = len(faults)
    if before >= _MOST_FAULTS:
        return None
    try:
        cls = _class_of(data, kind, path, classes)
    except ConfigError as error:
        faults.append(error)
        return None
    if ORIGIN in data:
        classes = dataclasses.replace(classes, is_inside_built_in=data[ORIGIN] == BUILT_IN)
    values = {field.name: default_of(field) for field in dataclasses.fields(cls)}
    values |= _checked_fields(cls, data, path, faults)
    for name, hint in field_types(cls).items():
        given, inner = data.get(name), described_class(hint)
        if inner and isinstance(given, dict):
            values[name] = _read(given, inner, f"{path}.{name}", faults, classes)
        elif inner and _holds_objects(given):
            members = enumerate(given)
            values[name] = [
                m if is_number(m) else _read(m, inner, f"{path}.{name}[{k}]", faults, classes)
                for k, m in members
            ]
    if len(faults) > before:
        return None
    try:
        return cls._from_fields(values)
    except MinidxError as error:
        faults.append(_with_path(error, cls, path))
        return None


def _with_path(error: MinidxError, cls: type[Config], path: str) -> MinidxError:
    """`error`, with the JSON path of the part at fault in front."""
    if isinstance(error, FieldError):
        return ConfigError("\n".join(f"{path}.{line}" for line in str(error).splitlines()))
    if (
        isinstance(error, MismatchError)
        and "layers" in field_types(cls)
        and error.mismatch.layer.position
    ):
        path += f".layers[{error.mismatch.layer.position[0]}]"
    return (ShapeError if isinstance(error, ShapeError) else ConfigError)(f"{path}: {error}")


def from_data(data: object, kind: type[C], path: str = "$", classes: ClassFinder = _ANY_CLASS) -> C:
    """The description in parsed JSON. An error has a line for each fault, led by its JSON path."""
    faults: list[MinidxError] = []
    try:
        found = _read(data, kind, path, faults, classes)
        if isinstance(found, AnyLayer):
            limits.check_net(found)
    except RecursionError:
        raise limits.too_deep() from None
    if faults:
        family = ShapeError if all(isinstance(f, ShapeError) for f in faults) else ConfigError
        raise family("\n".join(map(str, faults[:_MOST_FAULTS])))
    return typing.cast(C, found)


@overload
def from_json(text: str | bytes, *, like: L) -> L: ...
@overload
def from_json(text: str | bytes, *, kind: type[C]) -> C: ...
@overload
def from_json(text: str | bytes) -> Any: ...
def from_json(
    text: str | bytes, *, like: AnyLayer | None = None, kind: type[Config] = Config
) -> Config:
    """Read a layer, loss, optimizer, schedule or solver from the JSON that `to_json` writes.

    Reading never imports or runs code. If the JSON names classes of your own, import their module
    first.

    Args:
        text: The JSON text, not a path.
        like: The net that you expect. The JSON must have the same layers and sizes, and the result
            has the type of `like`.
        kind: The class that you expect: `Layer`, `Loss`, `Optimizer`, `Schedule` or `Solver`. The
            result has that type. `kind` is ignored if `like` is given.

    Raises:
        ConfigError: The JSON is invalid, has an unknown class or field, or exceeds a size limit.
            The message lists the errors with their JSON paths.
        ShapeError: The layers don't fit together, or the net differs from `like`.
    """
    if not isinstance(kind, type) or not issubclass(kind, Config):
        raise ConfigError(f"kind must be Layer, Loss, Optimizer or Schedule, not {kind!r}")
    if like is None:
        return from_data(parse(text), kind)
    net = from_data(parse(text), AnyLayer, "$", ClassFinder([*classes_in(like)]))
    check_like(net, like, "the JSON")
    return net

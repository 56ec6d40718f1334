"""JSON for layers, losses, optimizers and schedules. pydantic checks each object strictly."""

from __future__ import annotations

import dataclasses
import difflib
import enum
import functools
import json
import operator
import types
import typing
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, overload

from minidx.config import REGISTRY, Config, cached_by_class, field_types, is_size_variable
from minidx.errors import ConfigError, MinidxError, ShapeError
from minidx.layers.base import AnyLayer, G, In, Layer, Out

if TYPE_CHECKING:
    import pydantic

T = TypeVar("T")
C = TypeVar("C", bound=Config)


def to_data(value: object) -> object:
    """A description as plain dicts and lists."""
    if isinstance(value, Config):
        name = type(value).__name__
        known = REGISTRY.get(name)
        if known is None or known.__module__ != type(value).__module__:
            raise ConfigError(f"another class has the JSON type name {name!r}; rename this one")
        fields = dataclasses.fields(value)
        return {"type": name} | {f.name: to_data(getattr(value, f.name)) for f in fields}
    if isinstance(value, tuple):
        return [to_data(member) for member in value]
    return value.value if isinstance(value, enum.Enum) else value


def to_json(value: Config, *, indent: int | None = 2) -> str:
    """The JSON text of a layer, loss, optimizer or schedule. Its "type" field names the class."""
    if not isinstance(value, Config):
        raise ConfigError(f"to_json takes a layer, loss, optimizer or schedule, not {value!r}")
    try:
        return json.dumps(to_data(value), indent=indent)
    except TypeError as error:
        raise ConfigError(f"{value!r} has a field that JSON can't hold: {error}") from error


def nearest(name: str, valid: Iterable[str]) -> str:
    """Advice on a misspelt name."""
    names = {candidate.lower(): candidate for candidate in valid}
    close = difflib.get_close_matches(name.lower(), names, 1)
    return f"; did you mean {names[close[0]]!r}?" if close else ""


def _is_config(hint: object) -> bool:
    cls = typing.get_origin(hint) or hint
    return isinstance(cls, type) and issubclass(cls, Config)


def _json_type(hint: Any) -> Any:
    """A field's type as pydantic sees it. Inner descriptions stay dicts, to be read in turn."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _json_type(arguments[0])
    if _is_config(hint):
        return dict[str, Any]
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, map(_json_type, arguments))
    if origin is tuple:
        return types.GenericAlias(tuple, tuple(map(_json_type, arguments)))
    return int if is_size_variable(hint) else hint


@cached_by_class
def json_model(cls: type[Config]) -> type[pydantic.BaseModel]:
    """The pydantic model of one class. Fields go by alias, so that any name is free to use."""
    import pydantic

    fields: dict[str, Any] = {"type": (Literal[cls.__name__], ...)}
    for index, field in enumerate(dataclasses.fields(cls)):
        default = ... if _default(field) is dataclasses.MISSING else None
        hint = _json_type(field_types(cls)[field.name])
        fields[f"field_{index}"] = (hint, pydantic.Field(default, alias=field.name))
    settings = pydantic.ConfigDict(extra="forbid", strict=True)
    return pydantic.create_model(cls.__name__, __config__=settings, **fields)


def _default(field: dataclasses.Field[object]) -> object:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def _class_of(data: object, kind: type[Config], path: str) -> type[Config]:
    noun = kind.__name__.removeprefix("Any").lower().replace("config", "description")
    name = data.get("type") if isinstance(data, dict) else None
    if not isinstance(name, str):
        raise ConfigError(f'{path}: a {noun} is an object with a "type" field that names its class')
    if name not in REGISTRY:
        advice = nearest(name, (n for n, cls in REGISTRY.items() if issubclass(cls, kind)))
        advice = advice or "; if it is your own class, import its module first"
        raise ConfigError(f"{path}.type: there is no {noun} {name!r}{advice}")
    if not issubclass(REGISTRY[name], kind):
        raise ConfigError(f"{path}: {name} is not a {noun}")
    return REGISTRY[name]


def _checked_fields(cls: type[Config], data: object, path: str) -> dict[str, object]:
    import pydantic

    try:
        checked = json_model(cls).model_validate_json(json.dumps(data))
    except pydantic.ValidationError as error:
        faults: dict[str, str] = {}
        for fault in error.errors():
            name = str(fault["loc"][0]) if fault["loc"] else ""
            if fault["type"] == "extra_forbidden":
                text = f"{cls.__name__} has no such field{nearest(name, field_types(cls))}"
            elif fault["type"] == "missing":
                text = f"{cls.__name__} needs this field"
            else:
                text = f"{fault['msg'].lower()}, not {json.dumps(fault['input'])[:60]}"
            faults.setdefault(name, f"{path}.{name}: {text}")
        raise ConfigError("\n".join(faults.values())) from None
    aliases = {name: info.alias for name, info in type(checked).model_fields.items()}
    return {a: getattr(checked, n) for n in checked.model_fields_set if (a := aliases[n])}


def _inner_kind(hint: Any) -> type[Config] | None:
    if _is_config(hint):
        cls: type[Config] = typing.get_origin(hint) or hint
        return cls
    return next(filter(None, map(_inner_kind, typing.get_args(hint))), None)


def _inner(value: object, kind: type[Config] | None, path: str) -> object:
    if kind and isinstance(value, tuple):
        return tuple(_inner(member, kind, f"{path}[{k}]") for k, member in enumerate(value))
    return from_data(value, kind, path) if kind and isinstance(value, dict) else value


def from_data(data: object, kind: type[C], path: str = "$") -> C:
    """The description in parsed JSON. An error names the JSON path, which starts with `path`."""
    cls = _class_of(data, kind, path)
    given, hints = _checked_fields(cls, data, path), field_types(cls)
    values = {field.name: _default(field) for field in dataclasses.fields(cls)}
    for name in filter(given.__contains__, hints):
        values[name] = _inner(given[name], _inner_kind(hints[name]), f"{path}.{name}")
    try:
        return typing.cast(C, cls._from_fields(values))
    except MinidxError as error:
        family = ShapeError if isinstance(error, ShapeError) else ConfigError
        raise family(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"the field {name!r} appears twice in one object")
        found[name] = value
    return found


def parse(text: str | bytes) -> object:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"this is not valid JSON: {error}") from None


def parse_as(cls: type[T], text: str) -> T:
    """Read JSON strictly into a plain dataclass."""
    import pydantic

    try:
        return pydantic.TypeAdapter(cls).validate_json(text, strict=True)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise ConfigError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None


def _first_difference(found: object, wanted: object) -> tuple[object, object] | None:
    if isinstance(found, tuple) and isinstance(wanted, tuple) and len(found) == len(wanted):
        return next(filter(None, map(_first_difference, found, wanted)), None)
    if isinstance(found, Config) and type(found) is type(wanted):
        for name in field_types(type(found)).keys() - {"input"}:
            if inner := _first_difference(getattr(found, name), getattr(wanted, name)):
                return inner if isinstance(inner[0], Config) else (found, wanted)
        return None
    is_option = isinstance(found, float | str) or isinstance(wanted, float | str)
    return None if is_option or found == wanted else (found, wanted)


def check_like(net: AnyLayer, like: AnyLayer, source: str) -> None:
    """Refuse a net whose layers or sizes differ from `like`'s. Rates, slopes and the like may."""
    if not isinstance(like, AnyLayer):
        raise ConfigError(f"like takes a net, not {like!r}; for a model, pass model.net")
    if difference := _first_difference(net, like):
        raise ShapeError(f"{source} has {difference[0]!r} where `like` has {difference[1]!r}")
    if (shape := net.input_shape()) != like.input_shape():
        raise ShapeError(f"{source} takes shape {shape}, but `like` takes {like.input_shape()}")


@overload
def from_json(text: str | bytes, *, like: Layer[In, Out, G]) -> Layer[In, Out, G]: ...
@overload
def from_json(text: str | bytes, *, like: AnyLayer) -> AnyLayer: ...
@overload
def from_json(text: str | bytes, *, kind: type[C]) -> C: ...
@overload
def from_json(text: str | bytes) -> Any: ...
def from_json(
    text: str | bytes, *, like: AnyLayer | None = None, kind: type[Config] = Config
) -> Config:
    """Read what `to_json` wrote. Unknown fields are errors, and nothing is imported or run.

    `kind` (`Layer`, `Loss`, `Optimizer` or `Schedule`) says what the text must hold. With
    `like=net` it must hold that net's layers and sizes. Either types the result.
    """
    if not isinstance(kind, type) or not issubclass(kind, Config):
        raise ConfigError(f"kind must be Layer, Loss, Optimizer or Schedule, not {kind!r}")
    if like is None:
        return from_data(parse(text), kind)
    net = from_data(parse(text), AnyLayer)
    check_like(net, like, "the JSON")
    return net

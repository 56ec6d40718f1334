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
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeGuard, TypeVar, overload

from minidx import limits
from minidx.config import (
    REGISTRY,
    Config,
    cached_by_class,
    field_types,
    is_built_in,
    is_number,
    is_size_variable,
    rule_for,
)
from minidx.errors import ConfigError, MinidxError, ShapeError
from minidx.layers.base import AnyLayer, Sequential
from minidx.layers.misfit import MisfitError

if TYPE_CHECKING:
    import pydantic
    from pydantic_core import ErrorDetails

T = TypeVar("T")
C = TypeVar("C", bound=Config)
L = TypeVar("L", bound=AnyLayer)

_MOST_FAULTS = 100
_SYNTAX_ADVICE = {
    **dict.fromkeys("/#", "; JSON has no comments"),
    **dict.fromkeys("]}", "; is there a trailing comma before it?"),
    **dict.fromkeys("'\u201c\u201d", '; JSON needs plain double quotes, "'),
    "": "; the text ends too soon",
}


class Section(Config, abstract=True):
    """A part of a config whose place says what it is, so that its JSON has no "type" field."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__(abstract=True)


class FieldError(ConfigError):
    """Each line starts with the path of a field inside the description that is being checked."""


def to_data(value: object, *, defaults: bool = True) -> object:
    """A description as plain dicts and lists, with or without the fields that have defaults."""
    if isinstance(value, tuple):
        return [to_data(member, defaults=defaults) for member in value]
    if not isinstance(value, Config):
        return value.value if isinstance(value, enum.Enum) else value
    data: dict[str, object] = {}
    if not isinstance(value, Section):
        name = data["type"] = type(value).__name__
        known = REGISTRY.get(name)
        if known is None or known.__module__ != type(value).__module__:
            raise ConfigError(f"another class has the JSON type name {name!r}; rename this one")
        if not is_built_in(known):
            json_model(type(value))  # refuses now what could not be read back
    for field in dataclasses.fields(value):
        if defaults or getattr(value, field.name) != default_of(field):
            data[field.name] = to_data(getattr(value, field.name), defaults=defaults)
    return data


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


def described_class(hint: Any) -> type[Config] | None:
    """The kind of description that a field of this type can hold, alone or in a tuple."""
    cls = typing.get_origin(hint) or hint
    if isinstance(cls, type) and issubclass(cls, Config):
        return cls
    return next(filter(None, map(described_class, typing.get_args(hint))), None)


def _json_type(hint: Any) -> Any:
    """A field's type as pydantic sees it. Inner descriptions stay dicts, to be read in turn."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _json_type(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, map(_json_type, arguments))
    if origin is tuple:
        return types.GenericAlias(tuple, tuple(map(_json_type, arguments)))
    if described_class(hint):
        return dict[str, Any]
    return int if is_size_variable(hint) else hint


@cached_by_class
def json_model(cls: type[Config]) -> type[pydantic.BaseModel]:
    """The pydantic model of one class. Fields go by alias, so that any name is free to use."""
    import pydantic

    fields: dict[str, Any] = {}
    if not issubclass(cls, Section):
        fields["type"] = (Literal[cls.__name__], ...)
    for index, field in enumerate(dataclasses.fields(cls)):
        default = ... if default_of(field) is dataclasses.MISSING else None
        hint = _json_type(field_types(cls)[field.name])
        fields[f"field_{index}"] = (hint, pydantic.Field(default, alias=field.name))
    settings = pydantic.ConfigDict(extra="forbid", strict=True)
    try:
        return pydantic.create_model(cls.__name__, __config__=settings, **fields)
    except pydantic.PydanticSchemaGenerationError as error:
        raise ConfigError(
            f"{cls.__name__} has a field whose type JSON can't give; annotate its fields as "
            "numbers, text, layers or tuples of them, and an array as tuple[float, ...]"
        ) from error


def default_of(field: dataclasses.Field[object]) -> object:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def noun_for(kind: type[Config]) -> str:
    return kind.__name__.removeprefix("Any").lower().replace("config", "description")


def _class_of(data: object, kind: type[Config], path: str) -> type[Config]:
    if issubclass(kind, Section):
        if not isinstance(data, dict):
            raise ConfigError(f"{path}: this must be an object, not {_brief(data)}")
        return kind
    noun, name = noun_for(kind), data.get("type") if isinstance(data, dict) else None
    if not isinstance(name, str):
        raise ConfigError(f'{path}: this needs to be an object whose "type" names the {noun} class')
    if name not in REGISTRY:
        advice = nearest(name, (n for n, cls in REGISTRY.items() if issubclass(cls, kind)))
        advice += " If" if advice else "; if"
        advice += " it is your own class, import its module first"
        raise ConfigError(f"{path}.type: there is no {noun} {name!r}{advice}")
    if not issubclass(REGISTRY[name], kind):
        raise ConfigError(f"{path}: {name} is no {noun}")
    return REGISTRY[name]


def _brief(value: object) -> str:
    return "an object" if isinstance(value, dict) else json.dumps(value, ensure_ascii=False)[:60]


def _holds_objects(value: object) -> TypeGuard[list[object]]:
    return isinstance(value, list) and any(isinstance(member, dict) for member in value)


def _hollow(value: object) -> object:
    """A field's value without the insides of the objects that it holds."""
    if _holds_objects(value):
        return [{} for _ in value]
    return {} if isinstance(value, dict) else value


def _checked_fields(
    cls: type[Config], data: dict[str, object], path: str, faults: list[MinidxError]
) -> dict[str, object]:
    """The given fields as Python values, with inner descriptions left hollow."""
    import pydantic

    hints = field_types(cls)
    outline = {n: _hollow(v) if described_class(hints.get(n)) else v for n, v in data.items()}
    try:
        checked = json_model(cls).model_validate_json(json.dumps(outline))
    except pydantic.ValidationError as error:
        found: dict[str, ConfigError] = {}
        # A misspelt field comes first, since it explains the missing one.
        for fault in sorted(error.errors()[:_MOST_FAULTS], key=lambda f: f["type"] == "missing"):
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
    value, rule = data[name], rule_for(hints[name])
    wants = f"must be {rule.wants}" if rule else fault["msg"].removeprefix("Input ")
    is_choice = typing.get_origin(hints[name]) is Literal and isinstance(value, str)
    advice = nearest(str(value), map(str, typing.get_args(hints[name]))) if is_choice else ""
    return f"{wants}, not {_brief(value)}{advice}"


def _check_rules(
    cls: type[Config], data: dict[str, object], path: str, faults: list[MinidxError]
) -> None:
    """Note the numbers that are out of range, which pydantic's types don't cover."""
    for name, hint in field_types(cls).items():
        value, rule = data.get(name), rule_for(hint)
        # JSON doesn't tell 2 from 2.0, so a float's rule sees the float.
        is_float = _json_type(hint) is float
        if rule and is_number(value) and not rule.accepts(float(str(value)) if is_float else value):
            fault = f"{path}.{name}: "
            if not any(str(known).startswith(fault) for known in faults):
                faults.append(ConfigError(f"{fault}must be {rule.wants}, not {_brief(value)}"))


def _read(data: Any, kind: type[Config], path: str, faults: list[MinidxError]) -> Config | None:
    """The description in `data`, or `None` with all of its faults added to `faults`."""
    before = len(faults)
    if before >= _MOST_FAULTS:
        return None
    try:
        cls = _class_of(data, kind, path)
    except ConfigError as error:
        faults.append(error)
        return None
    values = {field.name: default_of(field) for field in dataclasses.fields(cls)}
    values |= _checked_fields(cls, data, path, faults)
    _check_rules(cls, data, path, faults)
    for name, hint in field_types(cls).items():
        given, inner = data.get(name), described_class(hint)
        if inner and isinstance(given, dict):
            values[name] = _read(given, inner, f"{path}.{name}", faults)
        elif inner and _holds_objects(given):
            members = enumerate(given)
            values[name] = [_read(m, inner, f"{path}.{name}[{k}]", faults) for k, m in members]
    if len(faults) > before:
        return None
    try:
        return cls._from_fields(values)
    except MinidxError as error:
        faults.append(_placed(error, cls, path))
        return None


def _placed(error: MinidxError, cls: type[Config], path: str) -> MinidxError:
    """`error`, with the JSON path of the part at fault in front."""
    if isinstance(error, FieldError):
        return ConfigError("\n".join(f"{path}.{line}" for line in str(error).splitlines()))
    if isinstance(error, MisfitError) and cls is Sequential and error.misfit.layer.position:
        path += f".layers[{error.misfit.layer.position[0]}]"
    return (ShapeError if isinstance(error, ShapeError) else ConfigError)(f"{path}: {error}")


def from_data(data: object, kind: type[C], path: str = "$") -> C:
    """The description in parsed JSON. An error has a line for each fault, led by its JSON path."""
    faults: list[MinidxError] = []
    try:
        found = _read(data, kind, path, faults)
        if isinstance(found, AnyLayer):
            limits.check_net(found)
    except RecursionError:
        raise limits.too_deep() from None
    if faults:
        family = ShapeError if all(isinstance(f, ShapeError) for f in faults) else ConfigError
        raise family("\n".join(map(str, faults[:_MOST_FAULTS])))
    return typing.cast(C, found)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"the field {name!r} appears twice in one object")
        found[name] = value
    return found


def parse(text: str | bytes) -> object:
    """JSON text as plain dicts and lists, within the limits on size, depth and layer count."""
    if not isinstance(text, str | bytes):
        raise ConfigError(f"JSON is text or bytes, not a {type(text).__name__}")
    limits.check_size(len(text))
    try:
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise limits.too_deep() from None
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :][:20].partition("\n")[0]
        advice = _SYNTAX_ADVICE.get(rest[:1], "")
        raise ConfigError(f"this is not valid JSON: {error}, at {rest!r}{advice}") from None
    except ValueError as error:
        raise ConfigError(f"this is not valid JSON: {error}") from None
    limits.check_structure(data)
    if isinstance(data, dict):
        data.pop("$schema", None)  # for editors
    return data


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
def from_json(text: str | bytes, *, like: L) -> L: ...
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

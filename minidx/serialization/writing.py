"""From a description to JSON."""

from __future__ import annotations

import dataclasses
import enum
import json

from minidx.config import REGISTRY, Config, is_built_in
from minidx.errors import ConfigError
from minidx.serialization.fields import Section, default_of, json_model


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

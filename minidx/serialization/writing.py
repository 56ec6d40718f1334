"""From a description to JSON."""

import dataclasses
import enum
import json

from minidx.config import Config, default_of, is_built_in
from minidx.errors import ConfigError
from minidx.serialization.class_names import BUILT_IN, ORIGIN, origin_of
from minidx.serialization.fields import Section, json_model


def to_data(value: object, *, defaults: bool = True, outer: str | None = None) -> object:
    """A description as plain dicts and lists. `defaults` includes the fields that are at theirs.
    `outer` is the origin of the description that holds it."""
    if isinstance(value, tuple):
        return [to_data(member, defaults=defaults, outer=outer) for member in value]
    if not isinstance(value, Config):
        return value.value if isinstance(value, enum.Enum) else value
    origin = None if isinstance(value, Section) else origin_of(type(value))
    data: dict[str, object] = {"type": type(value).__name__} if origin else {}
    if not is_built_in(type(value)):
        json_model(type(value))  # refuses now what could not be read back
    for field in dataclasses.fields(value):
        given = getattr(value, field.name)
        if (defaults and not field.metadata.get("is_new")) or given != default_of(field):
            data[field.name] = to_data(given, defaults=defaults, outer=origin)
    return data if origin is None or origin == outer == BUILT_IN else data | {ORIGIN: origin}


def to_json(value: Config, *, indent: int | None = 2) -> str:
    """Return the JSON text of a layer, loss, optimizer, schedule or solver.

    The `"type"` field of each object names its class. The JSON of a net has no weights;
    `Model.save` saves those.

    Args:
        value: The object to write.
        indent: The indentation in spaces, or `None` for a single line.
    """
    if not isinstance(value, Config):
        raise ConfigError(f"to_json takes a layer, loss, optimizer or schedule, not {value!r}")
    try:
        return json.dumps(to_data(value), indent=indent)
    except TypeError as error:
        raise ConfigError(f"{value!r} has a field that JSON can't hold: {error}") from error

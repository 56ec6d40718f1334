"""The JSON Schema of a run config, with which editors complete and check one."""

import dataclasses
import inspect
from typing import Any

from minidx.config import Config, default_of, field_types, rule_for, rules
from minidx.serialization.class_names import known_classes
from minidx.serialization.fields import Section, described_class, json_model
from minidx.serialization.writing import to_data
from minidx.tables.config import RunConfig
from minidx.training.upgrade import VERSION

_BOUNDS = {
    rules.COUNT: {"minimum": 1},
    rules.WHOLE: {"minimum": 0},
    rules.POSITIVE: {"exclusiveMinimum": 0},
    rules.NON_NEGATIVE: {"minimum": 0},
    rules.BELOW_ONE: {"minimum": 0, "exclusiveMaximum": 1},
    rules.FRACTION: {"minimum": 0, "maximum": 1},
}


def run_config_schema() -> dict[str, Any]:
    """It covers every layer, loss, optimizer and schedule that is imported."""
    definitions: dict[str, Any] = {}
    schema = _object(RunConfig, definitions)
    schema["properties"]["$schema"] = {"type": "string"}
    schema["properties"]["version"] = {"enum": [1, VERSION]}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **schema, "$defs": dict(sorted(definitions.items()))}


def _reference(kind: type[Config], definitions: dict[str, Any]) -> dict[str, str]:
    """Refer to any subclass of `kind`."""
    name = kind.__name__ if issubclass(kind, Section) else f"any.{kind.__name__}"
    if name not in definitions:
        definitions[name] = {}  # taken, since a layer may hold layers
        if issubclass(kind, Section):
            definitions[name] = _object(kind, definitions)
        else:
            known = sorted(known_classes().items())
            classes = {n: cls for n, cls in known if issubclass(cls, kind)}
            for member in classes.keys() - definitions.keys():
                definitions[member] = _object(classes[member], definitions)
            definitions[name] = {"anyOf": [{"$ref": f"#/$defs/{member}"} for member in classes]}
    return {"$ref": f"#/$defs/{name}"}


def _object(cls: type[Config], definitions: dict[str, Any]) -> dict[str, Any]:
    schema = json_model(cls).model_json_schema()
    definitions.update(schema.pop("$defs", {}))
    schema["description"] = (inspect.getdoc(cls) or cls.__name__).partition("\n\nArgs:")[0]
    for field in dataclasses.fields(cls):
        hint, entry = field_types(cls)[field.name], schema["properties"][field.name]
        entry.pop("title", None)
        if (default := default_of(field)) is not dataclasses.MISSING:
            entry["default"] = to_data(default)
        if rule := rule_for(hint):
            entry |= {"description": rule.wants, **_BOUNDS.get(rule, {})}
        if inner := described_class(hint):
            _link(entry, _reference(inner, definitions))
    return schema


def _link(entry: dict[str, Any], reference: dict[str, str]) -> None:
    """Put `reference` where pydantic, which sees an inner description as a dict, allows any."""
    if entry.get("type") == "object":
        entry.pop("additionalProperties", None)
        entry |= reference
    for inner in (*entry.get("anyOf", ()), *entry.get("prefixItems", ()), entry.get("items")):
        if inner:
            _link(inner, reference)

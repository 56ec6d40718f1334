"""The fields of a description as JSON has them, and the pydantic model that checks them."""

from __future__ import annotations

import dataclasses
import functools
import operator
import types
import typing
from typing import TYPE_CHECKING, Annotated, Any, Literal

from minidx.config import (
    Config,
    cached_by_class,
    default_of,
    field_types,
    is_size_variable,
    rule_for,
)
from minidx.config.rules import Rule, is_number
from minidx.errors import ConfigError
from minidx.serialization.class_names import ORIGIN

if TYPE_CHECKING:
    import pydantic


class Section(Config, abstract=True):
    """A part of a config whose class follows from its position, so its JSON has no "type" field."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__(abstract=True)


def described_class(hint: Any) -> type[Config] | None:
    """The kind of description that a field of this type can hold, alone or in a tuple."""
    cls = typing.get_origin(hint) or hint
    if isinstance(cls, type) and issubclass(cls, Config):
        return cls
    return next(filter(None, map(described_class, typing.get_args(hint))), None)


def json_type(hint: Any) -> Any:
    """A field's type as pydantic sees it. Inner descriptions stay dicts, to be read in turn."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return json_type(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, map(json_type, arguments))
    if origin is tuple:
        return types.GenericAlias(tuple, tuple(map(json_type, arguments)))
    if described_class(hint):
        return dict[str, Any]
    return int if is_size_variable(hint) else hint


def _checked(rule: Rule, value: object) -> object:
    """Check a number's range, so that the error names its field. Constructors check the rest."""
    if is_number(value):
        rule.check("", value)
    return value


@cached_by_class
def json_model(cls: type[Config]) -> type[pydantic.BaseModel]:
    """The pydantic model of one class. Fields go by alias, so that any name is free to use."""
    import pydantic

    fields: dict[str, Any] = {}
    if not issubclass(cls, Section):
        fields["type"] = (Literal[cls.__name__], ...)
        fields["origin"] = (str, pydantic.Field(None, alias=ORIGIN))
    for index, field in enumerate(dataclasses.fields(cls)):
        default = ... if default_of(field) is dataclasses.MISSING else None
        declared = field_types(cls)[field.name]
        hint = json_type(declared)
        if rule := rule_for(declared):
            hint = Annotated[hint, pydantic.AfterValidator(functools.partial(_checked, rule))]
        fields[f"field_{index}"] = (hint, pydantic.Field(default, alias=field.name))
    settings = pydantic.ConfigDict(extra="forbid", strict=True)
    try:
        return pydantic.create_model(cls.__name__, __config__=settings, **fields)
    except pydantic.PydanticSchemaGenerationError as error:
        raise ConfigError(
            f"{cls.__name__} has a field whose type JSON can't give; annotate its fields as "
            "numbers, text, layers or tuples of them, and an array as tuple[float, ...]"
        ) from error

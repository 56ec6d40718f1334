"""The base of every immutable description: layers, losses, optimizers and schedules."""

import contextlib
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import (
    Annotated,
    Any,
    ClassVar,
    NamedTuple,
    Self,
    TypeVar,
    dataclass_transform,
)

from minidx.config.captures import stamp_of
from minidx.config.rules import COUNT, FLAG, NUMBER, Rule, instance_of, one_of, plain
from minidx.shapes import Size
from minidx.shapes.nested import T

REGISTRY: dict[str, type["Config"]] = {}
"""The built-in descriptions that have JSON, by name."""

USERS_CLASSES: list[type["Config"]] = []
"""Users' classes, oldest first. Loading looks here and in `REGISTRY`, and imports nothing."""


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "minidx"


def _refuse_change(self: object, name: str, value: object) -> None:
    raise dataclasses.FrozenInstanceError(
        f"{type(self).__name__} is immutable, so {name!r} can't be set; make a new one. A class of "
        "your own declares its arguments as annotated fields, and needs no __init__"
    )


class ClassFacts(NamedTuple):
    """`origin` is a class's module, then a colon and its enclosing scope if it has one, then "#"
    and a hash of any values that it captured there.

    joblib and Dask rebuild a script's class by creating an empty class and then setting its
    attributes. Kept as an attribute, these facts survive that, and `is_empty` identifies the empty
    classes that are left behind.
    """

    origin: str
    is_abstract: bool
    is_empty: bool


_IN_EVERY_CLASS = {"__module__", "__doc__", "__parameters__", "__orig_bases__"}
_IN_EVERY_CLASS |= {"__firstlineno__", "__static_attributes__"}


def new_option(*, default: T, kw_only: bool = True) -> T:
    """Declare a field that is added to a released class.

    JSON omits the field at its default, so the JSON of a config that doesn't use it stays the same.
    """
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"is_new": True})


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, new_option))
class Config:
    """A frozen dataclass, equal by value, whose fields are checked against their annotations.

    A subclass that only serves as a base passes `abstract=True`, and gets no JSON type name.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    _class_facts: ClassVar[ClassFacts]

    def __init_subclass__(cls, *, abstract: bool = False) -> None:
        super().__init_subclass__()
        is_empty = vars(cls).keys() <= _IN_EVERY_CLASS
        scope = cls.__qualname__.rpartition(".")[0]
        module = cls.__module__.replace("__mp_main__", "__main__")
        origin = f"{module}:{scope}".removesuffix(":") + ("" if is_built_in(cls) else stamp_of(cls))
        cls._class_facts = ClassFacts(origin, abstract, is_empty)
        # Now, since the class may later be sent to a process that lacks its module's names.
        with contextlib.suppress(NameError, AttributeError, TypeError):
            cls.__annotations__ = inspect.get_annotations(cls, eval_str=True)
        dataclass(frozen=True, repr=False, init="__init__" not in vars(cls))(cls)
        cls.__setattr__ = _refuse_change  # type: ignore[method-assign]
        if not is_built_in(cls):
            USERS_CLASSES.append(cls)
        elif not abstract:
            REGISTRY[cls.__name__] = cls

    def __post_init__(self) -> None:
        for name, hint in field_types(type(self)).items():
            value = plain(getattr(self, name))
            if rule := rule_for(hint):
                rule.check(f"{type(self).__name__}: {name}", value)
            object.__setattr__(self, name, value)
        self._check()

    def _check(self) -> None:
        """Raise if the fields are each valid, but not in this combination."""

    def _assign(self, values: Mapping[str, object]) -> None:
        vars(self).update(values)
        self.__post_init__()

    @classmethod
    def _from_fields(cls, values: Mapping[str, object]) -> Self:
        """An instance from all of its fields, whatever the form of the constructor."""
        instance = object.__new__(cls)
        instance._assign(values)
        return instance

    def _written_arguments(self) -> Iterator[tuple[str, object]]:
        """The arguments that `repr` shows, each with its prefix: `name=`, or "" if positional."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if default_of(field) is dataclasses.MISSING and not field.kw_only:
                yield "", value
            elif value != field.default:
                yield f"{field.name}=", value

    def __repr__(self) -> str:
        arguments = (f"{keyword}{value!r}" for keyword, value in self._written_arguments())
        return f"{type(self).__name__}({', '.join(arguments)})"


def default_of(field: dataclasses.Field[object]) -> object:
    # By type, since a class that has been to another process has copies of `MISSING`.
    if callable(field.default_factory):
        return field.default_factory()
    return (
        dataclasses.MISSING if type(field.default) is type(dataclasses.MISSING) else field.default
    )


F = TypeVar("F", bound=Callable[..., object])


def cached_by_class(function: F) -> F:
    """`lru_cache` that keeps the signature, since mypy thinks a dataclass's class unhashable."""
    return typing.cast(F, functools.lru_cache(maxsize=1024)(function))


class cached_property(functools.cached_property[T]):
    """Drops Python 3.11's lock, which all instances share and which can deadlock a forked child."""

    lock = property(lambda self: contextlib.nullcontext(), lambda self, lock: None)


@cached_by_class
def field_types(cls: type[Config]) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def is_size_variable(hint: object) -> bool:
    return isinstance(hint, TypeVar) and hint.__bound__ in (Size, int)


def rule_for(hint: Any) -> Rule | None:
    if typing.get_origin(hint) is Annotated:
        return next((note for note in hint.__metadata__ if isinstance(note, Rule)), None)
    if typing.get_origin(hint) is typing.Literal:
        return one_of(*typing.get_args(hint))
    if is_size_variable(hint):
        return COUNT
    cls = typing.get_origin(hint) or hint
    if isinstance(cls, type) and issubclass(cls, Config):
        return instance_of(cls)
    return {float: NUMBER, bool: FLAG}.get(cls)

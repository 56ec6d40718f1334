"""Converts mypy's types to shapes and sketches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.expandtype import expand_type_by_instance
from mypy.join import join_type_list
from mypy.maptype import map_instance_to_supertype
from mypy.types import (
    Instance,
    ProperType,
    TupleType,
    Type,
    TypeVarType,
    UnionType,
    UnpackType,
    get_proper_type,
    is_named_instance,
)
from mypy.typevars import fill_typevars

from minidx.config import REGISTRY
from minidx.layers import base, sequential
from minidx.mypy.constants import literal
from minidx.mypy.notes import note_on
from minidx.mypy.sketches import Sketch, call_text, from_text, sketch
from minidx.mypy.symbols import ANY, polynomial_of
from minidx.mypy.syntax import name_of
from minidx.shapes import NestedShape, tuple_of
from minidx.shapes.polynomials import Polynomial
from minidx.shapes.symbols import Symbol, symbolic


def full_name(thing: Callable[..., object]) -> str:
    return f"{thing.__module__}.{thing.__name__}"


ANY_LAYER, LAYER, SEQUENTIAL, INPUT = map(
    full_name, (base.AnyLayer, base.Layer, sequential.Sequential, sequential.Input)
)


def is_ours(info: nodes.TypeInfo) -> bool:
    """Whether the class is built into minidx, so that the plugin can instantiate it."""
    cls = REGISTRY.get(info.name)
    return info.fullname == INPUT or bool(cls and full_name(cls) == info.fullname)


def is_layer(typ: Type) -> bool:
    typ = get_proper_type(typ)
    return isinstance(typ, Instance) and typ.type.has_base(ANY_LAYER)


def instance_of(typ: Type) -> Instance | None:
    typ = get_proper_type(typ)
    if isinstance(typ, TypeVarType):
        return instance_of(typ.upper_bound)
    if isinstance(typ, UnionType):
        typ = get_proper_type(join_type_list(typ.items))
    return typ if isinstance(typ, Instance) else None


def arguments_as(base_name: str, typ: Instance | None) -> tuple[Type, ...]:
    """The type arguments of `typ` seen as its base class; none if it has no such base."""
    info = typ and next((i for i in typ.type.mro if i.fullname == base_name), None)
    return map_instance_to_supertype(typ, info).args if typ and info else ()


def definer(typ: Instance | None, method: str) -> str:
    """The full name of the class that `typ` has a method from."""
    return info.fullname if typ and (info := typ.type.get_containing_type_info(method)) else ""


def axes(typ: Type) -> list[Type] | None:
    """The type of each size in a shape of fixed rank."""
    typ = get_proper_type(typ)
    if isinstance(typ, TupleType) and not any(isinstance(i, UnpackType) for i in typ.items):
        return typ.items
    return None


def _is_shape(typ: Type) -> bool:
    typ = get_proper_type(typ)
    return isinstance(typ, TupleType) or is_named_instance(typ, "builtins.tuple")


def size_of(typ: Type) -> int | Symbol | None:
    return symbolic(found) if (found := polynomial_of(typ)) else None


def _constant(typ: Type) -> int | None:
    return size if isinstance(size := size_of(typ), int) else None


def shape_of(typ: Type, read: Callable[[Type], object] = _constant) -> NestedShape | None:
    if (sizes := axes(typ)) is None:
        return None
    if any(map(_is_shape, sizes)):
        return tuple_of(shape_of(member, read) for member in sizes)
    return tuple(map(read, sizes))


@dataclass(frozen=True)
class Field:
    name: str
    type: ProperType
    is_required: bool


def fields_of(typ: Instance) -> list[Field]:
    """The dataclass fields of a layer, in order, with its type arguments filled in."""
    fields = []
    for described in typ.type.metadata.get("dataclass", {}).get("attributes", ()):
        name = described["name"]
        owner, symbol = typ.type.get_containing_type_info(name), typ.type.get(name)
        if owner and symbol and symbol.type and name != "_":  # `_` is the KW_ONLY marker
            filled = expand_type_by_instance(symbol.type, map_instance_to_supertype(typ, owner))
            fields.append(Field(name, get_proper_type(filled), not described["has_default"]))
    return fields


@dataclass(frozen=True)
class Roles:
    """The fields of a layer's class that matter to its type."""

    sizes: Mapping[str, str]
    """For each type variable that is the whole type of a field, that field's name."""
    layers: frozenset[str]


_OUR_ROLES: dict[str, Roles] = {}  # only built-in classes: users' may change under dmypy


def roles(info: nodes.TypeInfo) -> Roles:
    if found := _OUR_ROLES.get(info.fullname):
        return found
    generic = instance_of(fill_typevars(info))
    fields = fields_of(generic) if generic else []
    found = Roles(
        {f.type.name: f.name for f in reversed(fields) if isinstance(f.type, TypeVarType)},
        frozenset(f.name for f in fields if is_layer(f.type)),
    )
    if is_ours(info):
        _OUR_ROLES[info.fullname] = found
    return found


def has_plain_init(info: nodes.TypeInfo) -> bool:
    """Whether the constructor's arguments are the fields."""
    return all(init.plugin_generated for c in info.mro[:-1] if (init := c.names.get("__init__")))


def _value(typ: Type) -> object:
    return size if isinstance(size := size_of(typ), Symbol) else literal(typ)


def sketch_of_type(
    typ: Instance | None, given: Mapping[str, object] | None = None, name: str | None = None
) -> Sketch:
    """The sketch of a layer that is known only by its type.

    Messages show the constructor arguments in `given`, or the `name` that the source uses.
    """
    if typ is None or not typ.type.has_base(ANY_LAYER):
        return sketch("Declared", f"`{name}`" if name else "?")
    info, fields = typ.type, fields_of(typ)
    if is_ours(info) and has_plain_init(info):
        values = {
            f.name: sketch_of_type(instance_of(f.type)) if is_layer(f.type) else _value(f.type)
            for f in fields
        }
        return sketch(info.name, **values)
    text = f"`{name}`" if name else f"{info.name}(...)"
    if has_plain_init(info) and not info.fullname.startswith("minidx."):
        known = {f.name: _value(f.type) for f in fields if f.is_required} | dict(given or {})
        required = [known.pop(f.name) for f in fields if f.is_required]
        text = call_text(info.name, required, known, repr).replace("...", "?")
    rule_owner = definer(typ, "output_shape")
    if rule_owner == full_name(base.SameShape):
        return sketch("Keeping", text)
    if not (declared := arguments_as(LAYER, typ)):
        return sketch("Declared", text)
    own_rule = rule_owner not in (ANY_LAYER, SEQUENTIAL)
    generic = arguments_as(LAYER, instance_of(fill_typevars(info)))
    if any(axes(shape) is None for shape in generic[:2]) or info.has_type_var_tuple_type:
        takes, gives = (shape_of(shape, size_of) for shape in declared[:2])
        return sketch("Declared", text, takes, gives, (), own_rule)
    # As at run time: a variable has its field's name, and one without a field comes from the input.
    field_of = roles(info).sizes
    names = {v.name: field_of.get(v.name, f"~{v.name}") for v in info.defn.type_vars}
    given_sizes = {name: v for name, v in (given or {}).items() if isinstance(v, Symbol | int)}
    sizes = tuple(
        (field, size_of(argument) or given_sizes.get(field))
        for variable, argument in zip(info.defn.type_vars, typ.args, strict=False)
        if (field := field_of.get(variable.name))
    )

    def pattern(size: Type) -> Polynomial | None:
        return (found := polynomial_of(size)) and found.renamed(names)

    takes, gives = (shape_of(shape, pattern) for shape in generic[:2])
    return sketch("Declared", text, takes, gives, sizes, own_rule)


@dataclass(frozen=True)
class Member:
    """A layer passed to a container or to `>>`. It `is_noted` if its sketch comes from a note."""

    type: Instance | None
    sketch: Sketch
    is_noted: bool = False

    @classmethod
    def of(cls, typ: Type, expr: nodes.Expression | None, api: TypeChecker) -> Member:
        instance = instance_of(typ)
        if note := note_on(typ, expr, api):
            return cls(instance, from_text(note), is_noted=True)
        callee = name_of(expr.callee) if isinstance(expr, nodes.CallExpr) else None
        name = f"{callee}(...)" if callee else name_of(expr)
        return cls(instance, sketch_of_type(instance, name=name))

    def is_a(self, name: str) -> bool:
        return self.type is not None and self.type.type.has_base(name)

    @cached_property
    def declared(self) -> tuple[Type, ...]:
        """`In`, `Out` and `G`, if the type has them."""
        return arguments_as(LAYER, self.type)

    @property
    def shapes(self) -> tuple[Type, ...]:
        """`In` and `Out`, without the cost of expanding a long chain's `G`."""
        return (arguments_as(SEQUENTIAL, self.type) or self.declared or (ANY, ANY))[:2]

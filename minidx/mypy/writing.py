"""Converts shapes and sketches to mypy's types."""

from __future__ import annotations

import functools
import re
from contextlib import suppress

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.erasetype import erase_typevars
from mypy.maptype import map_instance_to_supertype
from mypy.subtypes import is_subtype
from mypy.types import (
    Instance,
    LiteralType,
    TupleType,
    Type,
    TypeVarType,
    UnionType,
    get_proper_type,
)
from mypy.typevars import fill_typevars

from minidx import gradients
from minidx.compiler.graph.program import feeds
from minidx.errors import ShapeError
from minidx.layers.gradient_types import marker_of
from minidx.layers.scope import Scope
from minidx.layers.trace import Structure
from minidx.mypy.notes import with_note
from minidx.mypy.reading import (
    LAYER,
    SEQUENTIAL,
    Member,
    arguments_as,
    axes,
    full_name,
    instance_of,
    shape_of,
)
from minidx.mypy.sketches import Sketch
from minidx.mypy.symbols import (
    ANY,
    evaluated,
    has_arithmetic,
    signatures_around,
    type_of,
    variables_in_scope,
    with_any_for,
)
from minidx.mypy.syntax import bindings
from minidx.shapes import NestedShape, is_tuple
from minidx.shapes.symbols import Symbol, with_symbols
from minidx.shapes.unknowns import Undecided, explore, only_sizes


def instance(name: str, args: list[Type], api: TypeChecker) -> Instance:
    module, _, cls = name.rpartition(".")
    info = api.modules[module].names[cls].node
    assert isinstance(info, nodes.TypeInfo)
    return Instance(info, args)


def any_tuple(api: TypeChecker) -> Instance:
    return instance("builtins.tuple", [ANY], api)


def tuple_type(items: list[Type], api: TypeChecker) -> TupleType:
    return TupleType(items, any_tuple(api))


def int_type(api: TypeChecker) -> Instance:
    return instance("builtins.int", [], api)


def tuple_grads(members: list[Type], api: TypeChecker) -> TupleType:
    return TupleType(members, instance(full_name(gradients.TupleGrads), members, api))


def erased(info: nodes.TypeInfo) -> Instance:
    """The class with `Any` for each of its arguments."""
    typ = get_proper_type(erase_typevars(fill_typevars(info)))
    assert isinstance(typ, Instance)
    return typ


def exact_size_type(size: object, api: TypeChecker) -> Type | None:
    if not isinstance(size, Symbol):
        return LiteralType(size, int_type(api)) if type(size) is int else None
    return type_of(size.polynomial, variables_in_scope(api), functools.partial(instance, api=api))


def size_type(size: object, api: TypeChecker) -> Type | None:
    """The type of a size. `Plus` and `Times` are used only inside a function whose annotations use
    them, since elsewhere they would not match an annotation that says `int`."""
    found = exact_size_type(size, api)
    is_plain = not isinstance(get_proper_type(found), Instance)
    return found if is_plain or any(map(has_arithmetic, signatures_around(api))) else None


def simplified(typ: Type, api: TypeChecker) -> Type:
    return evaluated(typ, functools.partial(instance, api=api), ANY)


def shape_type(shape: NestedShape | None, api: TypeChecker, like: Type = ANY) -> Type:
    """Sizes that are not known are taken from the last axes of `like`, which may name them."""
    if shape is None:
        return like if isinstance(get_proper_type(like), TypeVarType) else any_tuple(api)
    if is_tuple(shape):
        likes = axes(like) if is_tuple(shape_of(like)) else None
        likes = likes if likes and len(likes) == len(shape) else [ANY] * len(shape)
        members = [
            shape_type(member, api, named) for member, named in zip(shape, likes, strict=True)
        ]
        return tuple_type(members, api)
    like = ANY if is_tuple(shape_of(like)) else like
    named = ([ANY] * len(shape) + (axes(like) or []))[-len(shape) :]
    sizes = [size_type(n, api) or name for n, name in zip(shape, named, strict=False)]
    return tuple_type(sizes, api)


def grads_type(member: Member, api: TypeChecker) -> Type:
    """The member's `G`. If its class doesn't fix the shapes, as in Conv, they come from tracing."""
    if not (declared := member.declared):
        return ANY
    is_leaf = member.sketch.is_certain and not member.sketch.layer._parts()
    is_open = is_leaf and member.type and _leaves_grads_open(member.type.type)
    if is_open and (structure := _structure(member.sketch)) is not None:
        return _structure_type(structure, api)
    return declared[2]


@functools.lru_cache(maxsize=256)
def _leaves_grads_open(info: nodes.TypeInfo) -> bool:
    grads = arguments_as(LAYER, instance_of(fill_typevars(info)))[2]
    return re.search(r"\*|\bint\b", str(get_proper_type(grads))) is not None


@functools.lru_cache(maxsize=1024)
def _structure(leaf: Sketch) -> Structure | None:
    shape = leaf.layer.input_shape() or ()

    def traced(shape: NestedShape) -> Structure:
        return explore(lambda: leaf.layer._trace(feeds("x", shape), Scope(training=False)))[0][1]

    with only_sizes(), suppress(Undecided, ShapeError):
        return traced(with_symbols(shape))
    # A layer that loops over a sequence has the same parameters for one step.
    with suppress(Undecided, ShapeError):
        return traced(tuple(size or 1 for size in shape))
    return None


def _structure_type(structure: Structure, api: TypeChecker) -> Type:
    if isinstance(structure, tuple):
        return tuple_grads([_structure_type(member, api) for member in structure], api)
    shape = shape_type(structure.tensor.shape, api)
    array = instance(full_name(gradients.ArrayGrads), [shape], api)
    if marker := marker_of(structure):
        args: list[Type] = [array, instance(full_name(marker), [], api)]
        return instance(full_name(gradients.ClassWrapper), args, api)
    return array


def is_shared(expr: nodes.Context, api: TypeChecker) -> bool:
    """Whether mypy will use the inferred type of `expr` for other values too.

    That is so for the first value of a name that is reassigned, and for the items of a list.
    """
    name, later = bindings(api).defined_by(expr)
    is_annotated = isinstance(get_proper_type(api.type_context[-1]), Instance | UnionType)
    return bool(name and later) or (expr in bindings(api).collected and not is_annotated)


def _class_key(expr: object) -> object:
    """A key that identifies the class of the layer that `expr` constructs."""
    if getattr(expr, "op", None) == ">>":
        return SEQUENTIAL
    return getattr(getattr(expr, "callee", None), "fullname", None)


def result(typ: Instance, note: str | None, expr: nodes.Context, api: TypeChecker) -> Type:
    """`typ` as the type of `expr`, widened where the exact type would reject a valid program."""
    if is_shared(expr, api):
        _, later = bindings(api).defined_by(expr)
        is_one_class = later and all(_class_key(value) == _class_key(expr) for value in later)
        if typ.type.has_base(LAYER) and not is_one_class:
            return erased(instance(LAYER, [], api).type)
        return erased(typ.type)
    wanted = get_proper_type(api.type_context[-1])
    if isinstance(wanted, Instance) and wanted.args and not is_subtype(typ, wanted):
        # An annotation may say `int` for a size that is known, or spell a size in another way.
        is_base = typ.type.has_base(wanted.type.fullname)
        seen = map_instance_to_supertype(typ, wanted.type) if is_base else typ
        if is_subtype(simplified(seen, api), with_any_for(simplified(wanted, api), "builtins.int")):
            return wanted
    return with_note(typ, note, expr, api) if note else typ

"""Infers the shape of an array, where the source proves it."""

from __future__ import annotations

import ast
from typing import Any

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.nodes import CallExpr, Expression, MemberExpr, RefExpr, Var
from mypy.types import TupleType, Type, get_proper_type, is_named_instance

from minidx.compiler.graph.tensor import zeros
from minidx.errors import ShapeError
from minidx.models.model import Model
from minidx.mypy.calls import has_star
from minidx.mypy.constants import fold
from minidx.mypy.notes import note_on
from minidx.mypy.reading import arguments_as, full_name, instance_of, shape_of
from minidx.mypy.sketches import agreed
from minidx.mypy.symbols import ANY
from minidx.mypy.syntax import bindings, name_of, origin, type_of_name
from minidx.shapes import PartialShape
from minidx.shapes.symbols import with_symbols
from minidx.shapes.unknowns import Undecided, explore, only_sizes

NDARRAY = "numpy.ndarray"
_UNKNOWN_KEY = object()

# NumPy's types have no sizes, so they are read from the call: the keyword and position of `shape`.
_SHAPE_ARGUMENT = {
    **dict.fromkeys(("zeros", "ones", "empty", "full"), ("shape", 0)),
    **dict.fromkeys(("random", "standard_normal"), ("size", 0)),
    **dict.fromkeys(("normal", "uniform", "integers"), ("size", 2)),
}


def shapes_of_array(expr: Expression, typ: Type, api: TypeChecker) -> tuple[PartialShape, ...]:
    """The shapes that an array may have. Empty if nothing is known."""
    if is_named_instance(typ, NDARRAY) and (note := note_on(typ, expr, api)):
        return tuple(ast.literal_eval(note))
    shape = (
        _literal_shape(expr, api)
        or _constructed_shape(expr, api)
        or _annotated_shape(expr, typ, api)
        or _sliced_shape(expr, api)
    )
    return (shape,) if shape else ()


def _type_of(expr: Expression, api: TypeChecker) -> Type:
    return type_of_name(expr) or api.lookup_type_or_none(expr) or ANY


def _sliced_shape(expr: Expression, api: TypeChecker) -> PartialShape | None:
    """The shape of an array of known shape, indexed by constants."""
    expr = origin(expr, api)
    if not isinstance(expr, nodes.IndexExpr):
        return None
    if isinstance(expr.base, nodes.ListExpr | nodes.TupleExpr):
        return None
    shapes = shapes_of_array(expr.base, _type_of(expr.base, api), api)
    parts = expr.index.items if isinstance(expr.index, nodes.TupleExpr) else [expr.index]
    key = tuple(_key(part, api) for part in parts)
    if len(shapes) != 1 or _UNKNOWN_KEY in key:
        return None
    shape = with_symbols(shapes[0])
    try:
        with only_sizes():
            found = explore(lambda: zeros(shape)[key].shape)
    except (ShapeError, Undecided):
        return None
    return agreed(tuple(n if type(n) is int else None for n in each) for each in found)


def _key(part: Expression, api: TypeChecker) -> Any:
    if isinstance(part, nodes.SliceExpr):
        ends = [end and fold(end, api) for end in (part.begin_index, part.end_index, part.stride)]
        return slice(*ends) if all(isinstance(n, int | None) for n in ends) else _UNKNOWN_KEY
    if isinstance(part, nodes.EllipsisExpr):
        return ...
    return index if type(index := fold(part, api)) is int or index is None else _UNKNOWN_KEY


def _is_output(expr: Expression, api: TypeChecker) -> bool:
    """Whether `expr` is a member of a model's output, whose type the plugin has written."""
    expr = origin(expr, api)
    if isinstance(expr, nodes.IndexExpr):
        is_tuple = isinstance(get_proper_type(_type_of(expr.base, api)), TupleType)
        return is_tuple and _is_output(expr.base, api)
    call = bindings(api).unpacked_from(expr) or expr
    model = isinstance(call, CallExpr) and type_of_name(call.callee)
    return bool(model and is_named_instance(model, full_name(Model)))


def _annotated_shape(expr: Expression, typ: Type, api: TypeChecker) -> PartialShape | None:
    """Only a user's annotation counts, since NumPy's stubs give `x.T` the shape of `x`."""
    source = expr.callee if isinstance(expr, CallExpr) else expr
    node = source.node if isinstance(source, RefExpr) else None
    if isinstance(node, Var) and node.type and not node.is_inferred:
        typ = node.type
    elif not _is_output(expr, api) and (not isinstance(node, nodes.FuncDef) or _is_numpy(source)):
        return None
    declared = arguments_as(NDARRAY, instance_of(typ))
    return shape_of(declared[0]) if declared else None


def _literal_shape(expr: Expression, api: TypeChecker) -> PartialShape | None:
    """The shape of a nested literal of numbers. A list in a variable may have been mutated."""
    if not isinstance(expr, nodes.ListExpr | nodes.TupleExpr):
        return () if isinstance(fold(expr, api), int | float) else None
    row = agreed(_literal_shape(item, api) for item in expr.items) if expr.items else None
    return None if row is None else (len(expr.items), *row)


def _is_numpy(expr: Expression) -> bool:
    """Whether `expr` is a NumPy object, or an attribute or a call of one."""
    if isinstance(expr, CallExpr):
        return _is_numpy(expr.callee)
    if isinstance(expr, RefExpr) and expr.fullname.startswith("numpy."):
        return True
    if isinstance(expr, RefExpr) and isinstance(expr.node, Var) and expr.node.type:
        held = instance_of(expr.node.type)
        return held is not None and held.type.fullname.startswith("numpy.")
    return isinstance(expr, MemberExpr) and _is_numpy(expr.expr)


def _constructed_shape(expr: Expression, api: TypeChecker) -> PartialShape | None:
    """The shape of the array that a NumPy call creates."""
    call = origin(expr, api)
    if not isinstance(call, CallExpr) or not _is_numpy(call.callee) or has_star(call):
        return None
    callee, name = call.callee, name_of(call.callee)
    named = dict(zip(call.arg_names, call.args, strict=True))
    placed = [arg for arg, key in zip(call.args, call.arg_names, strict=True) if key is None]
    method_of = callee.expr if isinstance(callee, MemberExpr) and not callee.fullname else None
    if name in ("array", "asarray") and placed and "ndmin" not in named:
        return _literal_shape(placed[0], api)
    if name in ("astype", "copy") and method_of:
        return _constructed_shape(method_of, api)
    if name == "reshape" and method_of and placed:
        sizes = tuple(fold(arg, api) for arg in placed)
        return _as_shape(sizes if len(sizes) > 1 else sizes[0])
    if name in _SHAPE_ARGUMENT:
        keyword, place = _SHAPE_ARGUMENT[name]
        argument = placed[place] if place < len(placed) else named.get(keyword)
        return _as_shape(fold(argument, api)) if argument else None
    return None


def _as_shape(value: object) -> PartialShape | None:
    sizes = (value,) if isinstance(value, int) else value
    if not isinstance(sizes, tuple):
        return None
    return tuple(size if isinstance(size, int) and size > 0 else None for size in sizes)

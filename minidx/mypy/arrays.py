"""The shape of an array, where the program proves it."""

from __future__ import annotations

import ast

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.nodes import CallExpr, Expression, MemberExpr, RefExpr, Var
from mypy.types import Type

from minidx.mypy.notes import note_on
from minidx.mypy.reading import arguments_as, instance_of, shape_of
from minidx.mypy.sketches import agreed
from minidx.mypy.syntax import bindings, fold, name_of
from minidx.shapes import PartialShape

NDARRAY = "numpy.ndarray"

# NumPy's types give no sizes, so they are read from the call: its argument by name and by place.
_SHAPE_ARGUMENT = {
    **dict.fromkeys(("zeros", "ones", "empty", "full"), ("shape", 0)),
    **dict.fromkeys(("random", "standard_normal"), ("size", 0)),
    **dict.fromkeys(("normal", "uniform", "integers"), ("size", 2)),
}


def shapes_of_array(expr: Expression, typ: Type, api: TypeChecker) -> tuple[PartialShape, ...]:
    """The shapes that an array may have; none if it may have any."""
    if note := note_on(typ, expr, api):
        return tuple(ast.literal_eval(note))
    shape = _written_out(expr, api) or _made(expr, api) or _annotated(expr, typ)
    return (shape,) if shape else ()


def _annotated(expr: Expression, typ: Type) -> PartialShape | None:
    """Only a user's annotation counts: to NumPy's own types, `x.T` has the shape of `x`."""
    source = expr.callee if isinstance(expr, CallExpr) else expr
    node = source.node if isinstance(source, RefExpr) else None
    if isinstance(node, Var) and node.type and not node.is_inferred:
        typ = node.type
    elif not isinstance(node, nodes.FuncDef) or _is_numpy(source):
        return None
    declared = arguments_as(NDARRAY, instance_of(typ))
    return shape_of(declared[0]) if declared else None


def _written_out(expr: Expression, api: TypeChecker) -> PartialShape | None:
    """The shape of a display of numbers. A list in a variable may have grown since."""
    if not isinstance(expr, nodes.ListExpr | nodes.TupleExpr):
        return () if isinstance(fold(expr, api), int | float) else None
    row = agreed(_written_out(item, api) for item in expr.items) if expr.items else None
    return None if row is None else (len(expr.items), *row)


def _is_numpy(expr: Expression) -> bool:
    """Whether `expr` is something of NumPy's, or is called or taken from such a thing."""
    if isinstance(expr, CallExpr):
        return _is_numpy(expr.callee)
    if isinstance(expr, RefExpr) and expr.fullname.startswith("numpy."):
        return True
    if isinstance(expr, RefExpr) and isinstance(expr.node, Var) and expr.node.type:
        held = instance_of(expr.node.type)
        return held is not None and held.type.fullname.startswith("numpy.")
    return isinstance(expr, MemberExpr) and _is_numpy(expr.expr)


def _made(expr: Expression, api: TypeChecker) -> PartialShape | None:
    """The shape that a call of NumPy asks for."""
    *_, call = bindings(api).origins(expr)
    if not isinstance(call, CallExpr) or not _is_numpy(call.callee):
        return None
    if any(kind.is_star() for kind in call.arg_kinds):
        return None
    callee, name = call.callee, name_of(call.callee)
    named = dict(zip(call.arg_names, call.args, strict=True))
    placed = [arg for arg, key in zip(call.args, call.arg_names, strict=True) if key is None]
    method_of = callee.expr if isinstance(callee, MemberExpr) and not callee.fullname else None
    if name in ("array", "asarray") and placed and "ndmin" not in named:
        return _written_out(placed[0], api)
    if name in ("astype", "copy") and method_of:
        return _made(method_of, api)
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

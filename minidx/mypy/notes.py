"""Notes: what the plugin knows about a value beyond its type, in a hidden attribute of the type.

mypy copies a type wherever a value may flow, such as into a list that later holds other values, or
a name that is reassigned. So a note names its expression or variable, and is valid only there.
"""

from __future__ import annotations

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.types import Instance, LiteralType, Type, get_proper_type

from minidx.mypy.syntax import bindings, name_of

_ATTRIBUTE = "<minidx>"


def _place(expr: nodes.Context) -> str:
    return f"{expr.line}:{expr.column}-{expr.end_line}:{expr.end_column}"


def with_note(typ: Instance, note: str, expr: nodes.Context, api: TypeChecker) -> Instance:
    """`typ`, the type of `expr`, with `note` attached."""
    name, later = bindings(api).defined_by(expr)
    if later:
        return typ
    text = LiteralType(f"{name or _place(expr)} {note}", api.named_type("builtins.str"))
    return typ.copy_with_extra_attr(_ATTRIBUTE, text)


def note_on(typ: Type, expr: nodes.Expression | None, api: TypeChecker) -> str | None:
    """The note on `expr`, which has the type `typ`."""
    typ = get_proper_type(typ)
    if expr is None or not isinstance(typ, Instance) or not typ.extra_attrs:
        return None
    text = get_proper_type(typ.extra_attrs.attrs.get(_ATTRIBUTE))
    if not isinstance(text, LiteralType):
        return None
    subject, _, note = str(text.value).partition(" ")
    origins = bindings(api).origins(expr)
    if "Size(" in note and any(isinstance(e, nodes.MemberExpr) for e in origins):
        return None  # each object has its own values for the symbols
    is_about = any(subject in (name_of(e), _place(e)) for e in origins)
    return note if is_about else None

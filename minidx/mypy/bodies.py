"""What minidx's names and annotations mean inside a function on tensors."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.types import CallableType, Instance, Type, get_proper_type, is_named_instance
from mypy.typevars import fill_typevars

from minidx import ops
from minidx.compiler.graph.tensor import Tensor, zeros
from minidx.errors import ShapeError
from minidx.layers.annotations import wrong_output
from minidx.layers.base import with_leading
from minidx.layers.scope import Scope
from minidx.models.calling import as_tensors, stacked_samples
from minidx.models.model import Model
from minidx.models.traced import INPUT
from minidx.mypy import reading
from minidx.mypy.arrays import shapes_of_array
from minidx.mypy.constants import fold
from minidx.mypy.interpreter import (
    FLAG,
    UNKNOWN,
    Function,
    Interpreter,
    NumpyArray,
    has_value,
    merged,
    operand,
)
from minidx.mypy.reading import LAYER, Member, arguments_as, full_name, shape_of, size_of
from minidx.mypy.scopes import ScopeStandIn
from minidx.mypy.signatures import TENSOR, Sizes, blank_tensors, known_shape, pattern_of
from minidx.mypy.sketches import Sketch, has_unknown, sketch
from minidx.mypy.symbols import ANY, polynomial_of
from minidx.mypy.syntax import origin, type_of_name
from minidx.mypy.writing import erased
from minidx.shapes import nested
from minidx.shapes.polynomials import Polynomial
from minidx.shapes.symbols import Symbol
from minidx.shapes.unknowns import Undecided
from minidx.training.compiled import CompiledFunction, compile


def _numpy_array(shape: Any, *_: object, **__: object) -> Any:
    if not has_value(shape):
        return UNKNOWN
    return NumpyArray(zeros(tuple(shape) if isinstance(shape, tuple | list) else (shape,)))


def _on_known(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **keywords: Any) -> Any:
        is_ready = has_value((*args, *keywords.values()))
        found = function(*map(operand, args), **keywords) if is_ready else UNKNOWN
        return _on_known(found) if callable(found) else found

    return call


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{full_name(f): f for name in ops.__all__ if (f := getattr(ops, name)) is not Tensor},
    **{f"builtins.{n}": getattr(builtins, n) for n in ("abs", "len", "range", "sum", "tuple")},
    **{f"math.{name}": lambda _: math.nan for name in ("sqrt", "log", "exp")},
    full_name(ops.constant): lambda x: x if isinstance(x, Tensor) else ops.constant(x),
    "builtins.zip": lambda *lists, strict=False: [*zip(*map(tuple, lists), strict=strict)],
    "builtins.enumerate": lambda items, start=0: [*enumerate(tuple(items), start)],
    "math.prod": math.prod,
}


@dataclass(frozen=True)
class Object:
    """An instance of a user's class."""

    type: Instance


def _model(model: Instance, x: Any, **_: object) -> Any:
    takes, gives = (blank_tensors(shape_of(shape, size_of)) for shape in model.args[:2])
    if not has_value((takes, gives, x)):
        return UNKNOWN
    takes, gives = nested.shape_of(takes), nested.shape_of(gives)
    count = stacked_samples(takes, as_tensors(INPUT, takes, operand(x)))
    return blank_tensors(with_leading((count,), gives) if count else gives)


def _layer(info: nodes.TypeInfo, *args: Any, **keywords: Any) -> Any:
    """The hooks on constructors and on `>>` report their mistakes."""

    def argument(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(argument, value))
        return value if isinstance(value, int | Symbol | str | Sketch | None) else ...

    args, keywords = argument(args), {name: argument(x) for name, x in keywords.items()}
    if not reading.is_ours(info):
        made = erased(info)
        names = (f.name for f in reading.fields_of(made))
        given = dict(zip(names, args, strict=False)) | keywords
        return reading.sketch_of_type(made, given if reading.has_plain_init(info) else {})
    with suppress(ShapeError):
        return sketch(info.name, *args, **keywords)
    return UNKNOWN


def compiled_function(expr: nodes.Expression | None, api: TypeChecker) -> nodes.FuncDef | None:
    """The function that `expr` names, if `compile` is all that was done to it."""
    source = expr and origin(expr, api)
    node = getattr(source, "node", None)
    if isinstance(source, nodes.CallExpr) and source.args:
        is_compiled = getattr(source.callee, "fullname", "") == full_name(compile)
        node = getattr(source.args[0], "node", None) if is_compiled else None
    elif isinstance(node, nodes.Decorator) and len(node.decorators) < 2:
        is_compiled = is_named_instance(node.type or ANY, full_name(CompiledFunction))
        node = node.func if is_compiled else None
    return node if isinstance(node, nodes.FuncDef) and not node.info else None


class Body(Interpreter):
    """One run of a function, and of what it calls in its own module."""

    def __init__(self, api: TypeChecker) -> None:
        super().__init__()
        self._api, self._scope = api, ScopeStandIn(self)

    def check(self, node: nodes.FuncItem) -> None:
        """Run a function on its own annotations, and a `forward` on its class's."""
        values = {v.name: self._of_type(v.type, v) for v in (a.variable for a in node.arguments)}
        names, sizes = [*values], Sizes(self._api)
        own = reading.instance_of(fill_typevars(node.info)) if node.info else None
        if own and names and not (node.is_static or node.is_class):
            values[names[0]] = Object(own)
        declared = arguments_as(LAYER, own) if node.name == "forward" and len(names) == 3 else ()
        is_declared = bool(declared) and reading.definer(own, "output_shape") == reading.ANY_LAYER
        if is_declared:
            x = blank_tensors(shape_of(declared[0], size_of))
            if values[names[1]] is UNKNOWN:
                values[names[1]] = x
        if own and declared:
            self._scope = values[names[2]] = ScopeStandIn(self, own.type.name, declared[2])
        with suppress(Undecided):
            for statement, value in self.run(Function(self, node), values, None):
                if not is_declared:
                    self._returned_fits(node, statement, value, sizes)
                elif not sizes.fits(value, pattern := shape_of(declared[1], polynomial_of)):
                    layer = reading.sketch_of_type(own).layer
                    shapes = sizes.filled(pattern), known_shape(x), known_shape(value)
                    self.fail(statement, str(wrong_output(layer, *shapes)))
            self._scope.close(node)

    def _returned_fits(
        self, node: nodes.FuncItem, where: nodes.ReturnStmt, value: Any, sizes: Sizes
    ) -> None:
        pattern = pattern_of(node.type.ret_type) if isinstance(node.type, CallableType) else None
        # mypy itself compares the annotations of a variable and of the result.
        is_typed = pattern_of(type_of_name(where.expr) or ANY)
        if not is_typed and not sizes.fits(value, pattern):
            self.fail(where, f"{node.name} is declared to give {sizes.misfit(value, pattern)}")

    def annotated(self, value: Any, typ: Type, statement: nodes.AssignmentStmt) -> Any:
        if (pattern := pattern_of(typ)) is None:
            return value
        sizes = Sizes(self._api)
        if not sizes.fits(value, pattern):
            misfit = sizes.misfit(value, pattern)
            return self.fail(statement, f"the variable is declared with {misfit}")
        return blank_tensors(sizes.filled(pattern))

    def apply(self, function: Function, args: list[Any], keywords: dict[str, Any]) -> Any:
        """Check a call against the annotations. If they don't give the result, run the body."""
        node, call = function.node, self.call
        signature = node.type if isinstance(node.type, CallableType) else None
        kinds, names = (signature or node).arg_kinds, (signature or node).arg_names
        # Another module's functions may come from the cache, which has no bodies.
        module = node.info.module_name if node.info else node.fullname.rpartition(".")[0]
        is_local = function.variables is not None or module == self._api.tree.fullname
        if any(kind.is_star() for kind in kinds) or len(args) > len(kinds):
            return self._gave_up(args, keywords)
        names = [a.variable.name for a in node.arguments] if is_local else names
        keys = [str(name or k) for k, name in enumerate(names)]
        values = dict(zip(keys, args, strict=False)) | keywords
        types = dict(zip(keys, signature.arg_types if signature else (), strict=False))
        sizes = Sizes(self._api, signature.variables if signature else ())
        if misfit := sizes.bind(types, values):
            return self.fail(call, f"{node.name} takes {misfit}")
        pattern = signature and pattern_of(signature.ret_type)
        # With all its shapes stated, a function is checked once, where it is defined.
        takes = [pattern_of(t) for t in types.values() if is_named_instance(t, TENSOR)]
        is_stated = pattern is not None or (bool(takes) and None not in takes)
        if not is_local or (is_stated and function.variables is None):
            self._gave_up(args, keywords)
            return blank_tensors(sizes.filled(pattern))
        for argument in (a for a in node.arguments if a.variable.name not in values):
            default = argument.initializer
            values[argument.variable.name] = UNKNOWN if default is None else self.value(default)
        try:
            returned = self.run(function, values, call if function.variables is None else None)
        except Undecided:
            return self._gave_up([*args, function], keywords)
        for statement, value in returned:
            self._returned_fits(node, statement, value, sizes)
        return functools.reduce(merged, [value for _, value in returned] or [UNKNOWN])

    def _gave_up(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        self.escaped(*args, *keywords.values())
        return UNKNOWN

    def escaped(self, *values: Any) -> None:
        super().escaped(*values)
        for value in values:
            if isinstance(value, Function):  # it may use any variable around it
                super().escaped(*(value.variables or {}).values())
            if isinstance(value, Function | ScopeStandIn):
                self._scope.lose_count()

    def _of_type(self, typ: Type | None, var: nodes.Var) -> Any:
        if typ is None:
            return UNKNOWN
        if (size := size_of(typ)) is not None:
            return size
        if (pattern := pattern_of(typ)) is not None:
            return blank_tensors(Sizes(self._api).filled(pattern))
        if not isinstance(typ := get_proper_type(typ), Instance):
            return UNKNOWN
        if reading.is_layer(typ):
            return reading.sketch_of_type(typ, name=var.name)
        return {
            "builtins.int": Symbol(Polynomial.of(f"{var.name}@{max(var.line, 0)}")),
            "builtins.float": math.nan,
            "builtins.bool": FLAG,
            full_name(Scope): self._scope,
            full_name(Model): functools.partial(_model, typ),
        }.get(typ.type.fullname, UNKNOWN)

    def outer(self, expr: nodes.RefExpr) -> Any:
        node, name = expr.node, expr.fullname
        if name in _FUNCTIONS:
            return _on_known(_FUNCTIONS[name])
        if name.rpartition(".")[2] in ("reveal_type", "assert_type"):
            return lambda x, *_: x
        if name.startswith("numpy.") and name.rpartition(".")[2] in ("zeros", "ones", "full"):
            return _numpy_array
        function = node if isinstance(node, nodes.FuncDef) else compiled_function(expr, self._api)
        if function:
            return Function(self, function)
        if isinstance(node, nodes.TypeInfo) and (node.has_base(LAYER) or name == reading.INPUT):
            return functools.partial(_layer, node)
        if not isinstance(node, nodes.Var):
            return UNKNOWN
        if not has_unknown(constant := fold(expr, self._api)):
            return constant
        if node.type and reading.is_layer(node.type):
            return Member.of(node.type, expr, self._api).sketch
        if len(shapes := shapes_of_array(expr, node.type or ANY, self._api)) == 1:
            return NumpyArray(blank_tensors(shapes[0]))
        return self._of_type(node.type, node)

    def member(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Tensor) and name in ("shape", "T"):
            return getattr(owner, name)
        if isinstance(owner, list) and name == "append" and not self.is_optional:
            return owner.append
        if isinstance(owner, ScopeStandIn) and name in ScopeStandIn.PUBLIC:
            return getattr(owner, name)
        if isinstance(owner, Object):
            found = owner.type.type.get(name)
            if found and isinstance(found.node, nodes.FuncDef):
                return Function(self, found.node, (owner,))
            for own in reading.fields_of(owner.type):
                if own.name == name and found and isinstance(found.node, nodes.Var):
                    return self._of_type(own.type, found.node)
        self.escaped(owner)
        return UNKNOWN

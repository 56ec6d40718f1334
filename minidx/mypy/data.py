"""Checks the arrays passed to a model or a trainer, and infers the types of those returned."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from mypy import nodes
from mypy.checker import TypeChecker
from mypy.plugin import MethodContext
from mypy.subtypes import is_subtype
from mypy.types import TupleType, Type, get_proper_type, is_named_instance

from minidx.compiler.graph.tensor import Tensor
from minidx.errors import DataError, ShapeError
from minidx.functions.arrays import is_one_sample, user_arrays
from minidx.losses.base import Target
from minidx.models.dataset import check_length, check_like_output
from minidx.models.objective import TARGET
from minidx.models.passes import OUTPUT_GRADS
from minidx.models.traced import INPUT
from minidx.mypy import tensors, writing
from minidx.mypy.arrays import NDARRAY, shapes_of_array
from minidx.mypy.calls import SHAPE, Argument, argument, checker
from minidx.mypy.losses import loss_of
from minidx.mypy.models import ModelNote
from minidx.mypy.notes import with_note
from minidx.mypy.reading import arguments_as, axes, full_name, instance_of, shape_of
from minidx.mypy.sketches import has_unknown
from minidx.mypy.symbols import ANY
from minidx.shapes import NestedShape, PartialShape, Shape, is_known, is_tuple
from minidx.shapes.nested import Nested, T, array_shapes, nested_as
from minidx.shapes.symbols import with_symbols
from minidx.shapes.unknowns import explore

_ANY_ROWS: list[PartialShape] = [(), (None,)]


@dataclass(frozen=True)
class DataCheck:
    """Checks one `(x, y)` against input and output shapes. `place` prefixes its messages."""

    ctx: MethodContext
    takes: NestedShape | None
    gives: NestedShape | None
    place: str = ""

    def check(self, x: Argument, y: Argument | None) -> list[PartialShape]:
        """The batch shapes that `x` may have, each `()` or `(rows,)`. Empty if `x` is wrong."""
        rows = self._rows(x, self.takes)
        if rows and y and is_known(self.gives):
            self._check_targets(y, rows, self.gives)
        return rows

    def _rows(
        self, x: Argument, takes: NestedShape | None, name: str = INPUT
    ) -> list[PartialShape]:
        if is_tuple(takes):
            if (members := self._members(x, len(takes), name)) is None:
                return []
            found = [self._rows(item, takes[k], f"{name}[{k}]") for k, item in enumerate(members)]
            return min(found, key=len, default=_ANY_ROWS)
        shapes = shapes_of_array(*x, checker(self.ctx))
        if takes is None or not shapes:
            return _ANY_ROWS
        checks = (
            partial(is_one_sample, name, with_symbols(takes), with_symbols(s)) for s in shapes
        )
        if self._fails(checks, x[0]):
            return []
        return [s[: len(s) - len(takes)] for s in shapes if len(s) - len(takes) in (0, 1)]

    def _members(self, value: Argument, count: int, name: str) -> list[Argument] | None:
        """The members of a value that must be a tuple of `count`, or `None` after an error. The
        list is empty unless the value is a tuple literal."""
        expr, typ = value
        types = axes(typ)
        found = np.zeros(()) if is_named_instance(typ, NDARRAY) else types
        check = partial(user_arrays, name, (0,) * count, found)
        if found is not None and self._fails([check], expr):
            return None
        if types and isinstance(expr, nodes.TupleExpr) and len(expr.items) == count:
            return list(zip(expr.items, types, strict=True))
        return []

    def _check_targets(self, y: Argument, rows: list[PartialShape], gives: Shape) -> None:
        if (loss := loss_of(self.ctx, gives)) is None:
            return
        try:
            allowed = loss._targets(gives)
        except ShapeError:
            return  # the trainer's own line is at fault

        def check(count: Shape, forms: list[Target], name: str, shape: Shape) -> None:
            shape = shape if count else (1, *shape)
            if not has_unknown((*count, *shape[:1])):
                check_length(name, shape, *count or (1,))
            loss._form(name, shape, forms, gives)

        self._check_each(self._arrays_in(y, allowed, TARGET), rows, check)

    def check_output_grads(self, given: Argument, rows: list[PartialShape]) -> None:
        def check(count: Shape, gives: list[int], name: str, shape: Shape) -> None:
            check_like_output(name, shape, (*count, *gives))

        if is_known(self.gives):
            outputs = nested_as(self.gives, map(list, array_shapes("", self.gives).values()))
            self._check_each(self._arrays_in(given, outputs, OUTPUT_GRADS), rows, check)

    def _check_each(
        self,
        arrays: Iterable[tuple[str, T, Argument]],
        rows: list[PartialShape],
        check: Callable[[Shape, T, str, Shape], None],
    ) -> None:
        """Report the first array that fits none of the batch shapes in `rows`."""
        for name, like, member in arrays:
            shapes = shapes_of_array(*member, checker(self.ctx))
            pairs = ((with_symbols(n), with_symbols(s)) for n in reversed(rows) for s in shapes)
            if self._fails((partial(check, n, like, name, s) for n, s in pairs), member[0]):
                return

    def _arrays_in(
        self, value: Argument, like: Nested[T], name: str
    ) -> Iterator[tuple[str, T, Argument]]:
        """The arrays in a value that must be nested like `like`, as far as the source shows."""
        if not isinstance(like, tuple):
            yield name, like, value
            return
        for k, item in enumerate(self._members(value, len(like), name) or ()):
            yield from self._arrays_in(item, like[k], f"{name}[{k}]")

    def _fails(self, checks: Iterable[Callable[[], object]], expr: nodes.Expression) -> bool:
        """If every one of `checks` fails, report the first error and return `True`."""
        errors = []
        for check in checks:
            try:
                explore(check)
            except (ShapeError, DataError) as error:
                errors.append(str(error))
            else:
                return False
        if errors:
            self.ctx.api.fail(self.place + errors[0], expr, code=SHAPE)
        return bool(errors)


def data_hook(ctx: MethodContext) -> Type:
    """Check the `x` and `y` passed to a model or a trainer, and infer the type of `model(x)`."""
    api, owner = checker(ctx), instance_of(ctx.type)
    x, y, validation = (argument(ctx, name) for name in ("x", "y", "validation"))
    is_call = ctx.callee_arg_names[:2] == ["x", "training"]
    is_backprop = "output_grads" in ctx.callee_arg_names
    if full_name(Tensor) in str(ctx.default_return_type)[:100]:
        return tensors.body_hook(ctx)  # the overload for compiled functions
    # Without `y`, `fit` treats any iterable other than an array as chunks of data.
    if not (owner and x and (y or is_call or is_backprop or is_named_instance(x[1], NDARRAY))):
        return ctx.default_return_type
    takes, gives = map(shape_of, owner.args[:2])
    data = DataCheck(ctx, takes, gives)
    rows = data.check(x, y)
    if validation and isinstance(validation[0], nodes.TupleExpr):
        held_x, held_y, *_ = ((item, api.lookup_type(item)) for item in validation[0].items)
        DataCheck(ctx, takes, gives, "in validation, ").check(held_x, held_y)
    if rows and (output_grads := argument(ctx, "output_grads")):
        data.check_output_grads(output_grads, rows)
    made = get_proper_type(ctx.default_return_type)
    if is_backprop and isinstance(made, TupleType):
        array = _in_dtype(made.items[0], ctx)
        for_x = _array_types(array, owner.args[0], [], api) if is_tuple(takes) else array
        return made.copy_modified(items=[for_x, made.items[1]])
    return output_type(ctx, rows, owner.args[1]) if is_call else made


def _in_dtype(like: Type, ctx: MethodContext) -> Type:
    """`like` with the dtype of the called model. A model's type doesn't include its dtype, so if
    that is unknown, any float dtype that the context expects is accepted."""
    api, array = checker(ctx), instance_of(like)
    if array is None or (dtype := instance_of(array.args[1])) is None:
        return like
    wanted = arguments_as(NDARRAY, instance_of(api.type_context[-1] or ANY))
    if ModelNote.of_receiver(ctx).dtype == "float64":
        dtype = dtype.copy_modified(args=[writing.instance("numpy.float64", [], api)])
    elif wanted and is_subtype(wanted[1], dtype, ignore_promotions=True):
        return array.copy_modified(args=[array.args[0], wanted[1]])
    return array.copy_modified(args=[array.args[0], dtype])


def _array_types(like: Type, shape: Type, rows: list[PartialShape], api: TypeChecker) -> Type:
    """The type of a value of `shape`, from the array type `like` and its possible batch shapes."""
    array, sizes = instance_of(like), axes(shape)
    if sizes is not None and is_tuple(shape_of(shape)):
        return writing.tuple_type([_array_types(like, member, rows, api) for member in sizes], api)
    if sizes is None or array is None:
        return ANY
    if len(rows) != 1:
        return array
    sizes = [writing.int_type(api)] * len(rows[0]) + sizes
    return array.copy_modified(args=[writing.tuple_type(sizes, api), array.args[1]])


def output_type(ctx: MethodContext, rows: list[PartialShape], out: Type) -> Type:
    """The call's return type: samples of shape `out`, with one of the batch shapes in `rows`."""
    api, gives = checker(ctx), shape_of(out)
    if is_tuple(gives):
        return _array_types(_in_dtype(ctx.default_return_type, ctx), out, rows, api)
    if writing.is_shared(ctx.context, api):
        return ctx.default_return_type
    like = _in_dtype(ctx.default_return_type, ctx)
    array = instance_of(_array_types(like, out, rows, api))
    if not rows or gives is None or array is None:
        return like
    return with_note(array, repr([(*count, *gives) for count in reversed(rows)]), ctx.context, api)

"""Checks layer constructors and `>>`, and infers their types."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.plugin import FunctionContext, FunctionSigContext, MethodContext
from mypy.types import (
    AnyType,
    CallableType,
    Instance,
    Type,
    TypeVarLikeType,
    TypeVarTupleType,
    TypeVarType,
    UnpackType,
    get_proper_type,
)

from minidx.errors import MinidxError, ShapeError
from minidx.layers import base
from minidx.layers.branching import Parallel
from minidx.layers.mismatch import MismatchError
from minidx.mypy import writing
from minidx.mypy.calls import SHAPE, checker, receiver
from minidx.mypy.constants import fold
from minidx.mypy.places import offender, offending_argument
from minidx.mypy.reading import (
    ANY_LAYER,
    INPUT,
    LAYER,
    SEQUENTIAL,
    Member,
    arguments_as,
    full_name,
    instance_of,
    is_layer,
    is_ours,
    roles,
    sketch_of_type,
)
from minidx.mypy.sketches import Sketch, agreed, followed_by, sketch
from minidx.mypy.stand_ins import possible
from minidx.mypy.symbols import ANY
from minidx.mypy.writing import any_tuple, erased, grads_type, instance, int_type, shape_type


def constructor_signature(ctx: FunctionSigContext) -> CallableType:
    """Accept any size and any layer here. `constructor_hook` checks them, with better messages."""
    api, signature = checker(ctx), ctx.default_signature
    made = instance_of(signature.ret_type)
    if made is None or not is_ours(made.type):
        return signature
    # mypy joins layers of different shapes to `object`, as in a comprehension that mixes them.
    is_unpacking = nodes.ARG_STAR in getattr(ctx.context, "arg_kinds", ())

    def loosened(formal: Type) -> Type:
        if isinstance(get_proper_type(formal), TypeVarType):
            return int_type(api)
        if is_unpacking and made.type.has_type_var_tuple_type:
            return ANY
        return instance(ANY_LAYER, [], api) if is_layer(formal) else formal

    formals = list(map(loosened, signature.arg_types))
    return signature.copy_modified(arg_types=formals, ret_type=erased(made.type), variables=[])


@dataclass
class _Arguments:
    """The arguments of a constructor: constants, `...` for the unknown, and sketches."""

    args: list[object] = field(default_factory=list)
    keywords: dict[str, object] = field(default_factory=dict)
    by_formal: dict[str, tuple[object, Type]] = field(default_factory=dict)
    members: list[Member] = field(default_factory=list)
    is_complete: bool = True

    @classmethod
    def read(cls, ctx: FunctionContext, made: Instance) -> _Arguments:
        api, call = checker(ctx), cls()
        seen: set[nodes.Expression] = set()
        inner = roles(made.type).layers
        takes_only_layers = is_ours(made.type) and made.type.has_type_var_tuple_type
        for formal, *actuals in zip(
            ctx.callee_arg_names, ctx.args, ctx.arg_types, ctx.arg_kinds, ctx.arg_names, strict=True
        ):
            for expr, typ, kind, name in zip(*actuals, strict=True):
                is_starred = kind.is_star()
                if is_starred and expr in seen:
                    continue
                seen.add(expr)
                value: object
                if takes_only_layers or formal in inner:
                    call.members.append(Member.of(ANY if is_starred else typ, expr, api))
                    value = call.members[-1].sketch
                else:
                    value = fold(expr, api, symbols=True)
                if kind == nodes.ARG_STAR and isinstance(value, tuple):
                    call.args += value
                elif name:
                    call.keywords[name] = value
                else:
                    call.args.append(value)
                    call.is_complete &= not is_starred
                if formal and not is_starred:
                    call.by_formal[formal] = value, typ
        return call


def constructor_hook(ctx: FunctionContext) -> Type:
    """Check a call of a layer's class or of `Input`, and infer its exact type."""
    api, made = checker(ctx), instance_of(ctx.default_return_type)
    if made is None or not isinstance(ctx.context, nodes.CallExpr):
        return ctx.default_return_type
    info = made.type
    call = _Arguments.read(ctx, made)
    if not is_ours(info):
        made = _with_sizes(made, call, None, api)
        given = {name: value for name, (value, _) in call.by_formal.items()}
        shown = {k: v.layer if isinstance(v, Sketch) else v for k, v in given.items()}
        return writing.result(made, sketch_of_type(made, shown).text, ctx.context, api)
    sketched = None
    if call.is_complete or info.fullname == SEQUENTIAL:
        try:
            sketched = sketch(info.name, *call.args, **call.keywords)
        except MinidxError as error:
            where = offending_argument(ctx.context, _position(error), call.members)
            if isinstance(error, ShapeError) or not _has_error(ctx.context, api):
                api.fail(str(error), where, code=SHAPE)
            if not info.has_type_var_tuple_type:
                return erased(info)  # any of its sizes may be the wrong one
    if info.type_vars:
        made = _with_sizes(made, call, sketched, api)
    if call.members:
        grads = [grads_type(member, api) for member in call.members if not member.is_a(INPUT)]
        made = _container_type(
            made, call.members, grads if call.is_complete else None, sketched, api
        )
    return writing.result(made, sketched.text if sketched else None, ctx.context, api)


def _has_error(call: nodes.Context, api: TypeChecker) -> bool:
    """Whether mypy has just rejected an argument by its type."""
    if any(watcher.has_new_errors() for watcher in api.errors._watchers[-1:]):
        return True
    reported = api.errors.error_info_map.get(api.errors.file, [])[-1:]
    return any(call.line <= found.line <= (call.end_line or call.line) for found in reported)


def _position(error: MinidxError) -> tuple[int | str, ...]:
    return error.mismatch.layer.position if isinstance(error, MismatchError) else ()


def _with_sizes(
    made: Instance, call: _Arguments, sketched: Sketch | None, api: TypeChecker
) -> Instance:
    """`made` with a literal for each size that is constant."""
    if made.type.has_type_var_tuple_type:
        return made
    fields = roles(made.type).sizes

    def argument(variable: TypeVarLikeType, inferred: Type) -> Type:
        if variable.name not in fields:
            if is_size(variable) and not is_ours(made.type):
                return ANY  # it comes from the input
            return variable.default if is_ours(made.type) and variable.has_default() else inferred
        name = fields[variable.name]
        unpacked: object = getattr(sketched.layer, name, ...) if sketched else ...
        value, typ = call.by_formal.get(name, (unpacked, ANY))
        if is_size(variable) and (size := writing.size_type(value, api)):
            return size
        if not is_ours(made.type):
            return inferred
        is_named = isinstance(get_proper_type(typ), TypeVarType | AnyType)
        return typ if is_named else int_type(api)

    def is_size(variable: TypeVarLikeType) -> bool:
        bound = instance_of(variable.upper_bound)
        return bound is not None and bound.type.fullname == "builtins.int"

    return made.copy_modified(args=list(map(argument, made.type.defn.type_vars, made.args)))


def _container_type(
    made: Instance,
    members: Sequence[Member],
    grads: list[Type] | None,
    sketched: Sketch | None,
    api: TypeChecker,
) -> Instance:
    """The container type `made`, with the shapes and gradient types that `members` imply."""
    setters = [m.shapes for m in members if not m.sketch.layer._keeps_shape() or m.is_a(INPUT)]
    takes = gives = None
    if sketched:
        gives = agreed(sketched.gives)
        # A shape-preserving layer like BatchNorm accepts any rank, whatever its `input_shape`.
        takes = agreed(possible(sketched.layer.input_shape)) if sketched.gives != (None,) else None
    # A size that is not constant may still have a name, such as `N`, in the outer members' types.
    named_in: Type = ANY
    named_out: Type = ANY
    if sketched and setters:
        is_joining = made.type.has_type_var_tuple_type and made.type.fullname != SEQUENTIAL
        named_in = ANY if made.type.fullname == full_name(Parallel) else setters[0][0]
        named_out = ANY if is_joining else setters[-1][1]
    fields, args = roles(made.type).sizes, []
    for variable, known in zip(made.type.defn.type_vars, made.args, strict=False):
        if variable.name == base.In.__name__:
            args.append(shape_type(takes, api, named_in))
        elif variable.name == base.Out.__name__:
            args.append(shape_type(gives, api, named_out))
        elif isinstance(variable, TypeVarTupleType):
            args += [UnpackType(any_tuple(api))] if grads is None else grads
        else:
            args.append(known if variable.name in fields or not grads else grads[0])
    return Instance(made.type, args)


def rshift_hook(ctx: MethodContext) -> Type:
    """Check `left >> right`, and infer its exact type."""
    api, made = checker(ctx), instance_of(ctx.default_return_type)
    right_expr = ctx.args[0][0]
    left = Member.of(ctx.type, receiver(ctx.context), api)
    right = Member.of(ctx.arg_types[0][0], right_expr, api)
    if made is None or not (right.type is None or right.is_a(ANY_LAYER)):
        return ctx.default_return_type
    before = _grads_before(left, api)
    if left.is_a(SEQUENTIAL) and not left.is_noted and before:
        # Pad with placeholders, so that messages give the right positions of layers.
        padding = [sketch("Keeping", "?")] * (len(before) - 1)
        left = replace(left, sketch=functools.reduce(followed_by, [*padding, left.sketch]))
    sketched = None
    try:
        sketched = followed_by(left.sketch, right.sketch)
    except ShapeError as error:
        where = offender(right_expr, _position(error)[1:], right.sketch.layer)
        api.fail(str(error), where, code=SHAPE)
    grads = None if before is None else [*before, grads_type(right, api)]
    made = _container_type(made, (left, right), grads, sketched, api)
    return writing.result(made, sketched.text if sketched else None, ctx.context, api)


def _grads_before(left: Member, api: TypeChecker) -> list[Type] | None:
    """The gradient types that `left` adds to a chain, or `None` if their number is unknown."""
    if left.is_a(INPUT):
        return []
    if left.is_a(SEQUENTIAL):
        grads = list(arguments_as(SEQUENTIAL, left.type)[2:])
        return None if any(isinstance(g, UnpackType) for g in grads) else grads
    may_be_sequential = left.type is None or left.type.type.fullname in (ANY_LAYER, LAYER)
    return None if may_be_sequential else [grads_type(left, api)]

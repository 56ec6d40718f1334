"""The mypy plugin. Turn it on with `plugins = ["minidx.mypy"]`.

It builds the program's layers from their constant arguments and runs the ordinary shape rules on
them, so its errors are the run-time errors. Users' code is never imported.
"""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from mypy.nodes import FuncDef, TypeInfo
from mypy.options import Options
from mypy.plugin import (
    AnalyzeTypeContext,
    AttributeContext,
    FunctionContext,
    FunctionSigContext,
    MethodContext,
    MethodSigContext,
    Plugin,
    ReportConfigContext,
)
from mypy.types import FunctionLike, Type

import minidx
from minidx.errors import MinidxError
from minidx.models.stream import Stream
from minidx.mypy import arithmetic, data, derived, losses, models, nets, tensors
from minidx.mypy.calls import default_type
from minidx.mypy.reading import ANY_LAYER, INPUT, full_name
from minidx.mypy.symbols import PLUS, TIMES, has_arithmetic
from minidx.shapes.unknowns import Undecided
from minidx.training.compiled import CompiledFunction

_Call = TypeVar("_Call", FunctionContext, MethodContext, AttributeContext)

_FLAG = "MINIDX_PLUGIN"
"""Hides the overloads of `>>`, which are slow on long chains and reject what they can't prove."""

_MODEL, _TRAINER = full_name(minidx.Model), full_name(minidx.Trainer)
_SHAPES = (f"{_MODEL}.input_shape", f"{_MODEL}.output_shape")
_ON_TENSORS = ("minidx.ops.", f"{full_name(minidx.Tensor)}.", f"{full_name(minidx.Scope)}.")
_LOADERS = {full_name(minidx.load), full_name(minidx.from_json)}
_METHODS: dict[str, Callable[[MethodContext], Type]] = {
    f"{_TRAINER}.load": models.load_hook,
    f"{_MODEL}.part": models.part_hook,
    f"{_MODEL}.to": models.to_hook,
    f"{_MODEL}.derive": derived.derive_hook,
    f"{_MODEL}.jacobian": derived.jacobian_hook,
    f"{_MODEL}.stream": derived.stream_hook,
    f"{full_name(Stream)}.__call__": derived.stream_call_hook,
    f"{full_name(CompiledFunction)}.__call__": tensors.compiled_call_hook,
    f"{full_name(CompiledFunction)}.fit": tensors.compiled_call_hook,
}


def _or_default(hook: Callable[[_Call], Type]) -> Callable[[_Call], Type]:
    """Fall back on mypy's own type if the rules can't decide, or reject an argument.

    A bug in the plugin falls back too, so that mypy never crashes. Tests set
    `MINIDX_PLUGIN_RAISES`.
    """

    def guarded(ctx: _Call) -> Type:
        try:
            return hook(ctx)
        except Exception as error:
            is_bug = not isinstance(error, Undecided | MinidxError)
            if is_bug and os.environ.get("MINIDX_PLUGIN_RAISES"):
                raise
        return default_type(ctx)

    return guarded


@functools.cache
def _rules_digest() -> str:
    sources = sorted(Path(minidx.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class _ShapePlugin(Plugin):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._arithmetic: dict[Type | None, bool] = {}
        if _FLAG not in options.always_true:
            options.always_true.append(_FLAG)

    def report_config_data(self, ctx: ReportConfigContext) -> str:
        # Changing a shape rule changes no signature, so mypy's cache must be invalidated here.
        return _rules_digest()

    def _class(self, fullname: str) -> TypeInfo | None:
        symbol = self.lookup_fully_qualified(fullname) if "." in fullname else None
        return symbol.node if symbol and isinstance(symbol.node, TypeInfo) else None

    def _function(self, fullname: str) -> Type | None:
        symbol = self.lookup_fully_qualified(fullname) if "." in fullname else None
        return symbol.node.type if symbol and isinstance(symbol.node, FuncDef) else None

    def _has_arithmetic(self, fullname: str) -> bool:
        if (signature := self._function(fullname)) not in self._arithmetic:
            self._arithmetic[signature] = has_arithmetic(signature)
        return self._arithmetic[signature]

    def _may_state_shapes(self, fullname: str) -> bool:
        """A nested function has no full name to look up."""
        return "." not in fullname or tensors.states_shapes(self._function(fullname))

    def _is_layer_class(self, fullname: str) -> bool:
        return fullname == INPUT or bool((c := self._class(fullname)) and c.has_base(ANY_LAYER))

    def _is_inherited(self, fullname: str, method: str) -> bool:
        """Whether `fullname` is a layer's `method`, as minidx defines it."""
        owner, _, name = fullname.rpartition(".")
        info = self._class(owner) if name == method and self._is_layer_class(owner) else None
        definer = info and info.get_containing_type_info(name)
        return bool(definer and definer.module_name.startswith("minidx.layers."))

    def get_function_signature_hook(
        self, fullname: str
    ) -> Callable[[FunctionSigContext], FunctionLike] | None:
        if self._may_state_shapes(fullname):
            return tensors.signature_hook
        if self._has_arithmetic(fullname):
            return arithmetic.loosen_signature
        return nets.constructor_signature if self._is_layer_class(fullname) else None

    def get_method_signature_hook(
        self, fullname: str
    ) -> Callable[[MethodSigContext], FunctionLike] | None:
        return tensors.signature_hook if self._may_state_shapes(fullname) else None

    def get_type_analyze_hook(self, fullname: str) -> Callable[[AnalyzeTypeContext], Type] | None:
        if fullname in (PLUS, TIMES):
            return functools.partial(arithmetic.analyze_type, fullname)
        return None

    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], Type] | None:
        if fullname.startswith(_ON_TENSORS) or self._may_state_shapes(fullname):
            return _or_default(tensors.body_hook)
        if fullname in _LOADERS:
            return _or_default(models.load_hook)
        if fullname == full_name(minidx.ensemble):
            return _or_default(derived.ensemble_hook)
        if self._has_arithmetic(fullname):
            return _or_default(arithmetic.simplify_result)
        if fullname == _TRAINER:
            return _or_default(losses.trainer_hook)
        return _or_default(nets.constructor_hook) if self._is_layer_class(fullname) else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        if fullname.startswith(_ON_TENSORS) or self._may_state_shapes(fullname):
            return _or_default(tensors.body_hook)
        if fullname in _METHODS:
            return _or_default(_METHODS[fullname])
        if fullname.rpartition(".")[0] in (_MODEL, _TRAINER):
            return _or_default(data.data_hook)
        if self._is_inherited(fullname, "__rshift__"):
            return _or_default(nets.rshift_hook)
        return _or_default(models.build_hook) if self._is_inherited(fullname, "build") else None

    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        if fullname in _SHAPES:
            return functools.partial(models.shape_hook, _SHAPES.index(fullname))
        return _or_default(tensors.body_hook) if fullname.startswith(_ON_TENSORS) else None


def plugin(version: str) -> type[Plugin]:
    """The entry point that mypy calls."""
    return _ShapePlugin

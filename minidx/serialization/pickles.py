"""Pickles name classes by module. Public classes use their public path; old paths still import."""

import importlib
import inspect
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

DEFINED_IN: dict[object, str] = {}
"""The module that holds the source of each public class and function."""

# The modules that a release's pickles name and that are gone, with where their classes are now.
_MOVED = {
    "minidx.data.table": "minidx.tables",
    "minidx.layers.combining": "minidx",
    "minidx.layers.misfit": "minidx.layers.mismatch",
    "minidx.layers.normalising": "minidx",
    "minidx.layers.spatial": "minidx",
    "minidx.optimizers.usual": "minidx",
    "minidx.sklearn.arithmetic": "minidx.sklearn.solvers",
    "minidx.training.fitting": "minidx",
    "minidx.training.state": "minidx.training.progress",
}
_RENAMED = {"Mismatch": "Misfit", "MismatchError": "MisfitError", "BestSoFar": "Watch"}


def publish(module: str) -> None:
    """Make `module` the home of the classes and functions in its `__all__`."""
    namespace = vars(sys.modules[module])
    for value in map(namespace.__getitem__, namespace["__all__"]):
        if (inspect.isclass(value) or inspect.isfunction(value)) and value not in DEFINED_IN:
            DEFINED_IN[value], value.__module__ = value.__module__, module


class _OldModules:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, value in vars(importlib.import_module(_MOVED[module.__name__])).items():
            if inspect.isclass(value):
                setattr(module, _RENAMED.get(name, name), value)


sys.meta_path.append(_OldModules())

"""What the pickles and JSON of earlier releases need in order to open today."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Fields(dict[str, object]):
    """Reads an object that 63d1ae4 pickled as the dict that later releases pickle in its place."""

    def __setstate__(self, fields: dict[str, object]) -> None:
        self.update(fields)


class _Values(list[object]):
    """The same, for an object that later releases pickle as a tuple."""

    def __setstate__(self, fields: dict[str, object]) -> None:
        self.extend(fields.values())


# Modules that are gone, with the module that has their classes now.
_MOVED_MODULES = {
    "minidx.data.table": "minidx.tables",
    "minidx.layers.combining": "minidx",
    "minidx.layers.misfit": "minidx.layers.mismatch",
    "minidx.layers.normalising": "minidx",
    "minidx.layers.spatial": "minidx",
    "minidx.optimizers.usual": "minidx",
    "minidx.sklearn.arithmetic": "minidx.sklearn.solvers",
    "minidx.training.checkpoint": "minidx",
    "minidx.training.fitting": "minidx",
    "minidx.training.state": "minidx",
}
# Classes that were renamed or moved alone, with their paths now or what reads them.
_MOVED_CLASSES: dict[str, dict[str, str | type]] = {
    "minidx.layers.base": {"Input": "minidx.Input", "Sequential": "minidx.Sequential"},
    "minidx.layers.misfit": {
        "Misfit": "minidx.layers.mismatch.Mismatch",
        "MisfitError": "minidx.layers.mismatch.MismatchError",
    },
    "minidx.models.model": {"Placement": _Values},
    "minidx.training.checkpoint": {"Progress": _Fields},
    "minidx.training.state": {"Position": _Fields, "Watch": _Fields},
}


def _add_moved_classes(module: ModuleType) -> None:
    for name, now in _MOVED_CLASSES.get(module.__name__, {}).items():
        if isinstance(now, str):
            home, _, new_name = now.rpartition(".")
            now = getattr(importlib.import_module(home), new_name)
        setattr(module, name, now)


class _OldModules:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        members = vars(importlib.import_module(_MOVED_MODULES[module.__name__])).items()
        vars(module).update((name, value) for name, value in members if isinstance(value, type))
        _add_moved_classes(module)


def accept_old_pickles() -> None:
    """Make the old path of each class importable. Call it once the package has loaded."""
    sys.meta_path.append(_OldModules())
    for name in _MOVED_CLASSES.keys() - _MOVED_MODULES.keys():
        _add_moved_classes(sys.modules[name])


FIRST_NAMES = """
    AdaBelief Adagrad Adam AdamW AvgPool1d AvgPool2d BCE BCEWithLogits BatchNorm Bias CReLU Concat
    Conv1d Conv2d Cosine CosineDecay CosineDistance CrossEntropy Dense Diag Dropout DyT ELU Flatten
    Frozen GELU GLU GlobalAvgPool Huber L1 LRScale LayerNorm LeakyReLU Linear LinearDecay MSE
    MaxPool1d MaxPool2d Momentum PairwiseMul Quantile RMSMomentum RMSNorm RMSProp ReLU Reshape
    Residual SCReLU SGD ScalarScale Sequential SiLU Sigmoid Sine Slice Softmax Softplus
    SparseLinear Standardize StepDecay Swish Tanh TrainParams Unstandardize
""".split()  # noqa: SIM905
"""The classes that 63d1ae4 and bd6dd4b wrote without a "$from" field."""


def without_origins(data: object) -> object:
    """JSON data as the stamp on a table's checkpoint hashes it: without its "$from" fields, or the
    `InUnits` that an old config gains."""
    if isinstance(data, dict) and data.get("type") == "InUnits":
        return without_origins(data["loss"])
    if isinstance(data, dict):
        return {name: without_origins(v) for name, v in data.items() if name != "$from"}
    return [*map(without_origins, data)] if isinstance(data, list) else data

"""How JSON names a class: by "type" and, where that alone is ambiguous, by "$from"."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minidx.config import REGISTRY, USERS_CLASSES, Config, field_types, is_built_in
from minidx.errors import ConfigError

ORIGIN, BUILT_IN, _SCRIPT = "$from", "minidx", "__main__"

# The first release wrote no origins. In its files these names are ours, and any other a user's.
_FIRST_NAMES = """
    AdaBelief Adagrad Adam AdamW AvgPool1d AvgPool2d BCE BCEWithLogits BatchNorm Bias CReLU Concat
    Conv1d Conv2d Cosine CosineDecay CosineDistance CrossEntropy Dense Diag Dropout DyT ELU Flatten
    Frozen GELU GLU GlobalAvgPool Huber L1 LRScale LayerNorm LeakyReLU Linear LinearDecay MSE
    MaxPool1d MaxPool2d Momentum PairwiseMul Quantile RMSMomentum RMSNorm RMSProp ReLU Reshape
    Residual SCReLU SGD ScalarScale Sequential SiLU Sigmoid Sine Slice Softmax Softplus
    SparseLinear Standardize StepDecay Swish Tanh TrainParams Unstandardize
""".split()  # noqa: SIM905


def naming(cls: type[Config]) -> dict[str, str]:
    """The fields of a JSON object that name `cls`."""
    name, is_reserved = cls.__name__, cls.__name__ in _FIRST_NAMES
    if cls._class_facts.is_abstract:
        raise ConfigError(f"{name} has no JSON form")
    if is_built_in(cls):
        return {"type": name} if is_reserved else {"type": name, ORIGIN: BUILT_IN}
    if is_reserved:
        raise ConfigError(f"a built-in class has the JSON type name {name!r}; rename this one")
    return {"type": name, ORIGIN: cls._class_facts.origin}


def known_classes() -> dict[str, type[Config]]:
    """What each name without an origin means, or last meant."""
    own = (cls for cls in USERS_CLASSES if not cls._class_facts.is_abstract)
    return REGISTRY | {cls.__name__: cls for cls in own if cls.__name__ not in _FIRST_NAMES}


def classes_in(value: object) -> Iterator[type[Config]]:
    if isinstance(value, Config):
        yield type(value)
        value = tuple(getattr(value, name) for name in field_types(type(value)))
    for member in value if isinstance(value, tuple) else ():
        yield from classes_in(member)


def _module(origin: str) -> str:
    return origin.partition(":")[0]


def _by_origin(name: str, classes: Sequence[type[Config]]) -> dict[str, type[Config]]:
    """The latest of each origin, as when a notebook's cell has run twice."""
    named = [c for c in classes if c.__name__ == name and not c._class_facts.is_abstract]
    filled = {_module(c._class_facts.origin) for c in named if not c._class_facts.is_empty}
    return {
        facts.origin: cls
        for cls in named
        if not ((facts := cls._class_facts).is_empty and _module(facts.origin) in filled)
    }


@dataclass(frozen=True)
class ClassFinder:
    """Finds the class for a JSON type name, looking among `expected` first.

    If minidx wrote the JSON (`is_saved`), a name outside `_FIRST_NAMES` is a built-in class only if
    its origin says so. Hand-written JSON may leave the origin out.
    """

    expected: Sequence[type[Config]] = ()
    is_saved: bool = False

    def find(self, name: str, origin: str | None) -> type[Config] | None:
        if origin == BUILT_IN or name in _FIRST_NAMES:
            return REGISTRY.get(name) if origin in (None, BUILT_IN) else None
        expected = _by_origin(name, [cls for cls in self.expected if not is_built_in(cls)])
        found = _by_origin(name, USERS_CLASSES) | expected
        if origin in found:
            return found[origin]
        if len(expected) == 1:
            return expected.popitem()[1]
        if not found:
            return None if origin or self.is_saved else REGISTRY.get(name)
        advice = "pass like=net to choose"
        if len(found) > 1 and origin is None:
            raise ConfigError(f"{' and '.join(found)} each have a class {name}; {advice}")
        here, cls = found.popitem()
        if origin is None:
            return cls
        # A class often moves between a script and a module, but two modules' are seldom the same.
        modules = {_module(origin), _module(here)}
        if found or len(modules - {_SCRIPT}) > 1:
            raise ConfigError(
                f"this {name} is from {origin}, but the one imported is from {here}; import its "
                f"module first or, if it has moved, {advice}"
            )
        warnings.warn(
            f"{name} was saved from {origin}, and is read as that of {here}", stacklevel=2
        )
        return cls

"""`import_rust` and `export_rust`: the saved parameters of the Rust crate minidx 0.1.10."""

import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from minidx.config.rules import WHOLE, optional
from minidx.errors import CheckpointError, ConfigError, DataError, ShapeError
from minidx.export.graph import exportable, finite_state
from minidx.files import PathLike, encoding_of, failing_to, write_file
from minidx.functions.arrays import as_numbers
from minidx.layers import activations
from minidx.layers.base import AnyLayer
from minidx.layers.convolution import Conv1d
from minidx.layers.dense import Bias, Dense, Diag, Linear, ScalarScale
from minidx.layers.gated import GLU
from minidx.layers.normalization import Dropout, DyT, RMSNorm
from minidx.layers.sequential import Sequential
from minidx.layers.shaping import Flatten, Reshape
from minidx.layers.wrappers import FakeQuantize, Frozen, LRScale, Residual
from minidx.models.loading import blaming
from minidx.models.model import Model
from minidx.shapes import Array

# For each layer that the crate has, what each of our parameters adds to the layer's key.
_SUFFIXES: dict[type, dict[str, str]] = {
    Linear: {"weight": ".0", "bias": ".1"},
    Dense: {"weight": ""},
    Bias: {"bias": ""},
    Diag: {"weight": ""},
    ScalarScale: {"weight": ""},
    Conv1d: {"weight": ""},
    DyT: {"alpha": ".0", "weight": ".2", "bias": ".3"},
    RMSNorm: {"weight": ".1"},
    GLU: {
        "gate_linear.weight": ".gate_connections",
        "gate_linear.bias": ".gate_bias",
        "signal_linear.weight": ".sig_connections",
        "signal_linear.bias": ".sig_bias",
    },
    activations.Swish: {"beta": ""},
    activations.ReLU: {},
    activations.LeakyReLU: {},
    activations.Sigmoid: {},
    activations.Tanh: {},
    activations.SiLU: {},
    activations.Softplus: {},
    activations.Sine: {},
    activations.Cosine: {},
    activations.Softmax: {},
}

# The crate's values are flat and it has no training mode, so these have no place in its tuples.
_ABSENT = (Reshape, Flatten, Dropout)

_SNAPSHOT = "Snapshot"
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class _Names:
    """A parameter's name here and its key there. The crate's `LRDiv` neither saves nor loads."""

    name: str = ""
    key: str = ""
    in_lr_div: bool = False

    def then(self, name: str, key: str) -> "_Names":
        return replace(self, name=f"{self.name}.{name}".removeprefix("."), key=self.key + key)


def _unsupported(layer: AnyLayer, at: _Names, advice: str) -> ConfigError:
    where = f" (layer {at.name})" if at.name else ""
    return ConfigError(f"the Rust crate has no layer like {layer!r}{where}; {advice}")


def _names_in(layer: AnyLayer, at: _Names) -> Iterator[_Names]:
    if isinstance(layer, Sequential):
        members = [(name, m) for name, m in layer._parts() if type(m) not in _ABSENT]
        for index, (name, member) in enumerate(members):
            yield from _names_in(member, at.then(name, f".{index}"))
    elif isinstance(layer, Residual):
        yield from _names_in(layer.inner, at.then("inner", ".inner"))
    elif isinstance(layer, LRScale):
        yield from _names_in(layer.inner, replace(at, in_lr_div=True))
    elif isinstance(layer, Frozen | FakeQuantize):
        yield from _names_in(layer.inner, at)
    elif type(layer) not in _SUFFIXES:
        raise _unsupported(layer, at, f"it has {', '.join(kind.__name__ for kind in _SUFFIXES)}")
    elif isinstance(layer, Conv1d) and not _is_plain_filter(layer):
        raise _unsupported(layer, at, "its convolution is Conv1d(1, 1, kernel_size, bias=False)")
    else:
        yield from (at.then(name, key) for name, key in _SUFFIXES[type(layer)].items())
        if isinstance(layer, GLU):
            yield from _names_in(layer.gate, at.then("gate", ".activation"))


def _is_plain_filter(conv: Conv1d[Any, Any]) -> bool:
    found = (conv.in_channels, conv.out_channels, *conv._window()[1:], conv.bias)
    return found == (1, 1, (1,), (0,), (0,), (1,), False)


def _objects(path: PathLike) -> Iterator[dict[str, Any]]:
    """The file's JSON objects, which follow each other with no separator."""
    try:
        with failing_to(f"read {path}"):
            text = (content := Path(path).read_bytes()).decode(encoding_of(content))
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text, as the crate's JSON is") from error
    decoder, end = json.JSONDecoder(), 0
    while (gap := _SPACE.match(text, end)) and (start := gap.end()) < len(text):
        try:
            found, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # Every record closes with two braces. A run that is stopped leaves its last one open.
            if not end or "}}" in text[start:] or text[start] != "{":
                raise CheckpointError(f"{path} is not valid JSON: {error}") from error
            warnings.warn(f"{path} ends in an unfinished record, which is left out", stacklevel=4)
            return
        if not isinstance(found, dict):
            raise CheckpointError(f"{path} holds a JSON {type(found).__name__}, not an object")
        yield found


def _saved_dict(path: PathLike, step: int | None) -> Mapping[str, object]:
    """The file's only object, if that is a dict of parameters; else one of its snapshots."""
    count, steps, chosen, record = 0, [], None, dict[str, Any]()
    for record in _objects(path):
        count += 1
        if _SNAPSHOT in record:
            match record[_SNAPSHOT]:
                case {"step": int(taken), "params": dict(params)}:
                    steps.append(taken)
                    chosen = params if step in (None, taken) else chosen
                case _:
                    raise CheckpointError(f"{path}: record {count} lacks its step or its params")
    if chosen is not None:
        return chosen
    if steps:
        raise ConfigError(f"{path} has no snapshot of step {step}, only of the steps {steps}")
    if count != 1 or any(isinstance(value, dict) for value in record.values()):
        raise CheckpointError(f"{path} holds neither a dict of parameters nor a snapshot")
    if step is not None:
        raise ConfigError(f"{path} is one dict of parameters, not a recording; leave step out")
    return record


def _restored(
    saved: Mapping[str, object], params: list[_Names], state: Mapping[str, Array]
) -> dict[str, Array]:
    """Our arrays for the crate's flat lists, in which matrices are `[in][out]`."""
    known = {param.key for param in params}
    arrays, faults = {}, [f"{key!r} is not in the net" for key in sorted(saved.keys() - known)]
    for param in params:
        shape = state[param.name].shape
        ours = f"{param.name!r} {shape}"
        if param.key not in saved:
            if not param.in_lr_div:
                faults.append(f"{param.key!r}, for {ours}, is missing")
            continue
        flat = as_numbers(repr(param.key), saved[param.key])
        if flat.ndim != 1:
            raise DataError(f"{param.key!r} must be a flat list of numbers")
        if flat.size != math.prod(shape):
            faults.append(f"{param.key!r} has {flat.size} numbers, which don't fill {ours}")
        else:
            arrays[param.name] = flat.reshape(shape[::-1]).T
    if faults:
        raise ShapeError(f"the parameters don't fit the net: {'; '.join(faults)}")
    return arrays


def import_rust(model: Model[Any, Any, Any], path: PathLike, *, step: int | None = None) -> None:
    """Load parameters that the Rust crate minidx saved into a model, in place.

    If there is an error, the model is unchanged.

    Args:
        model: A model with the same layers and nesting as the Rust net.
        path: The crate's parameter dict as JSON, or a file written by its `Recorder`.
        step: For a `Recorder` file, the step of the snapshot to load. The default is the last.

    Raises:
        ConfigError: The crate has no equivalent of a layer, or there is no snapshot of `step`.
        CheckpointError: The file can't be read, or its parameters don't fit the model.
    """
    state = exportable(model).state_dict()
    optional(WHOLE).check("step", step)
    params = list(_names_in(model.net, _Names()))
    saved = _saved_dict(path, step)
    with blaming(path):
        arrays = _restored(saved, params, state)
        model.load_state_dict(state | arrays)
    if kept := [name for name in state if name not in arrays]:
        warnings.warn(f"the crate's LRDiv saves nothing, so {kept} are unchanged", stacklevel=2)


def export_rust(model: Model[Any, Any, Any], path: PathLike) -> None:
    """Export a model's parameters as the JSON dict that the Rust crate minidx loads.

    The Rust net must have the same layers and nesting.

    Raises:
        ConfigError: The crate has no equivalent of a layer.
    """
    inner = exportable(model)
    params, state = list(_names_in(model.net, _Names())), finite_state(inner)
    write_file(path, json.dumps({p.key: state[p.name].T.ravel().tolist() for p in params}).encode())
    if any(param.in_lr_div for param in params):
        warnings.warn(
            "the crate's LRDiv loads nothing, so declare the net there without it", stacklevel=2
        )

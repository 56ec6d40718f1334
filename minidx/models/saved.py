"""The contents of a model file, and the checks on a state dict that is loaded."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from minidx.compiler.precision import Precision
from minidx.config import Config
from minidx.errors import ConfigError, DataError, ShapeError
from minidx.functions.arrays import as_numbers
from minidx.models.derived import Derived
from minidx.models.engine import Engine
from minidx.models.file import Contents
from minidx.models.traced import TracedNet
from minidx.serialization.writing import to_json
from minidx.shapes import Array, NestedShape

NET, HEADER = "net", "model"


@dataclasses.dataclass(frozen=True)
class Header:
    """The section of a model file with the input shape, the dtype and the column names."""

    input_shape: NestedShape
    dtype: Precision
    columns: tuple[str, ...] | None


def contents_of(engine: Engine) -> Contents:
    traced = engine.traced
    if isinstance(traced.net, Derived):
        raise ConfigError(
            "a derived model can't be saved, since it contains a Python function; save the model "
            "that it came from, and derive it again after loading. To keep the optimizer's state "
            "too, train it in a function under @minidx.compile, and save that"
        )
    header = Header(traced.input_shape, traced.precision, engine.columns)
    net = to_json(cast(Config, traced.net), indent=None)
    sections = {NET: net, HEADER: json.dumps(dataclasses.asdict(header))}
    return Contents(engine.state_dict(), sections | engine.attachments)


def check_names_and_shapes(traced: TracedNet, arrays: Mapping[str, Array]) -> None:
    shapes = {name: variable.tensor.shape for name, variable in traced.variables.items()}
    faults = [
        f"{name!r} {shape} is missing" for name, shape in shapes.items() if name not in arrays
    ]
    for name, array in arrays.items():
        if name not in shapes:
            faults.append(f"{name!r} {array.shape} is not in the net")
        elif array.shape != shapes[name]:
            faults.append(f"{name!r} has shape {array.shape}, but the net needs {shapes[name]}")
    if faults:
        raise ShapeError(f"the arrays don't fit the net: {'; '.join(faults)}")


def fitted(name: str, array: Array, like: Array, *, may_be_unset: bool = False) -> Array:
    """A saved array in the dtype of `like`, if it fits there."""
    if array.shape != like.shape:
        raise ShapeError(f"{name!r} has shape {array.shape}, but needs {like.shape}")
    with np.errstate(over="ignore"):
        array = array.astype(like.dtype)
    if not np.isfinite(array).all() and not (may_be_unset and np.isnan(array).all()):
        raise DataError(f"{name!r} holds NaN or a number too large for {like.dtype}")
    return array


def checked_state(
    traced: TracedNet, dtype: np.dtype[Any], state: Mapping[str, object]
) -> dict[str, Array]:
    """The arrays of a state dict, in `dtype`, if all of them fit the net."""
    if not isinstance(state, Mapping):
        raise DataError(f"a state dict maps names to arrays, but this is a {type(state).__name__}")
    with np.errstate(over="ignore"):
        arrays = {
            name: as_numbers(repr(name), values).astype(dtype)
            for name, values in state.items()
            if str(name).rpartition(".")[2] != "num_batches_tracked"
        }
    check_names_and_shapes(traced, arrays)
    unset: set[str] = set()
    for moments in traced.inference.trace.moments:
        mean, std = (v.place.name.removeprefix(traced.prefix) for v in (moments.mean, moments.std))
        if np.isnan(arrays[mean]).all() and np.isnan(arrays[std]).all():
            unset |= {mean, std}
        elif moments.estimate != "bins" and (arrays[std] <= 0).any():
            raise DataError(f"{std!r} must be above 0; use 1 for a constant column")
    for name, array in arrays.items():
        if name not in unset and not np.isfinite(array).all():
            raise DataError(f"{name!r} holds NaN or a number too large for {dtype}")
    return arrays

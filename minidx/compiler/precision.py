"""The precisions that a model can have."""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from minidx.errors import ConfigError, needs_extra

Precision: TypeAlias = Literal["float32", "float64", "bfloat16"]

FixedPoint: TypeAlias = Literal["q8", "q16", "q32", "q64"]
"""Signed integers that stand for multiples of a scale, and never wrap. Only exports have them."""

DType: TypeAlias = Literal["float", "int32"] | FixedPoint
"""The type of a tensor's elements. "float" has the precision that the program is compiled for."""


def bfloat16() -> np.dtype[Any]:
    with needs_extra("bfloat16"):
        import ml_dtypes
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def precision_of(dtype: DTypeLike) -> Precision:
    try:
        name = bfloat16().name if str(dtype) == "bfloat16" else np.dtype(dtype).name
    except (TypeError, ValueError):
        name = ""
    match name:
        case "float32" | "float64" | "bfloat16" if dtype is not None:
            return name
    raise ConfigError(f'dtype must be "float32", "float64" or "bfloat16", not {dtype!r}')


def numpy_dtype(dtype: DType, floats: np.dtype[Any]) -> np.dtype[Any]:
    return floats if dtype == "float" else np.dtype(dtype.replace("q", "int"))


def is_fixed_point(dtype: DType) -> bool:
    return dtype[0] == "q"


def arithmetic(precision: Precision) -> np.dtype[Any]:
    """The dtype of accumulators and of the master weights."""
    return np.dtype(np.float64 if precision == "float64" else np.float32)

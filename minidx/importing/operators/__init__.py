"""ONNX's operators in ops, one family in each file. Importing them fills the table."""

from minidx.importing.operators import (
    control,
    elementwise,
    indexing,
    normalization,
    products,
    recurrent,
    reductions,
    resizing,
    shaping,
    windows,
)
from minidx.importing.table import OPERATORS

__all__ = [
    "OPERATORS",
    "control",
    "elementwise",
    "indexing",
    "normalization",
    "products",
    "recurrent",
    "reductions",
    "resizing",
    "shaping",
    "windows",
]

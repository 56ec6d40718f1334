"""ONNX's operators in ops, one family in each file. Importing them fills the table."""

from minidx.importing.operators import (  # noqa: F401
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
from minidx.importing.table import OPERATORS as OPERATORS

"""From the arrays that scikit-learn has validated to the rows that a model reads."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numpy as np
from sklearn.utils.validation import check_array

from minidx.errors import DataError, ShapeError
from minidx.functions.arrays import ArraySpec, as_numbers
from minidx.functions.rows import Rows
from minidx.models.dataset import Dataset
from minidx.models.engine import Engine
from minidx.shapes import Array, Shape

Matrix: TypeAlias = Any
"""An array-like, a data frame or a SciPy sparse matrix, which share no type."""


class _SparseRows:
    """Stands in for the dense form of a CSR matrix, and makes only the rows that are asked for."""

    # Not a model's dtype, so that readers convert it in pieces.
    dtype = np.dtype(object)

    def __init__(self, matrix: Matrix, sample_shape: Shape) -> None:
        self._matrix, self.shape = matrix, (matrix.shape[0], *sample_shape)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: slice | Array) -> Array:
        return np.reshape(self._matrix[rows].toarray(), (-1, *self.shape[1:]))

    def take(self, rows: Array, axis: int) -> _SparseRows:
        return _SparseRows(self._matrix[rows], self.shape[1:])


def checked_inputs(engine: Engine, x: Matrix) -> Rows:
    """Flat rows are folded into the shape that the net takes."""
    (spec,) = engine.signature.inputs
    if x.shape[1:] not in (spec.shape, (math.prod(spec.shape),)):
        raise ShapeError(f"X has shape {x.shape}, but the net takes rows of shape {spec.shape}")
    if isinstance(x, np.ndarray):
        x = x.reshape(len(x), *spec.shape)
        spec.check(x)
        return Rows({spec.name: spec}, {spec.name: x})
    if spec.is_index:
        raise DataError("X is a sparse matrix, but the net takes an array of the active indices")
    matrix = check_array(x, accept_sparse="csr", dtype=engine.traced.precision, input_name="X")
    return Rows({spec.name: spec}, {spec.name: cast(Array, _SparseRows(matrix, spec.shape))})


def checked_weights(sample_weight: object, rows: int) -> Array | None:
    """One weight per row. A scalar is broadcast."""
    if sample_weight is None:
        return None
    weight = as_numbers("sample_weight", sample_weight)
    if weight.shape not in ((), (rows,)):
        raise ShapeError(f"sample_weight has shape {weight.shape}, but needs {(rows,)}")
    weight = np.broadcast_to(weight, rows)
    finite = ArraySpec.finite("sample_weight", (), np.dtype(float))
    replace(finite, low=0, wants="a finite number of 0 or more").check(weight)
    return weight


def converted(data: Dataset) -> Dataset:
    """In the model's dtypes, so that an epoch has nothing left to copy. Sparse rows stay."""
    dense = {n: data.specs[n].ready(a) for n, a in data.arrays.items() if isinstance(a, np.ndarray)}
    return replace(data, arrays={**data.arrays, **dense})


def subset(data: Dataset, chosen: Array) -> Dataset:
    return replace(data, arrays={name: a.take(chosen, axis=0) for name, a in data.arrays.items()})

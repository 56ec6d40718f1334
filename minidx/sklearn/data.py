"""From the arrays that scikit-learn has validated to the rows that a model reads."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numpy as np
from sklearn.utils.validation import check_array

from minidx.aliases import AnyModel
from minidx.errors import DataError, ShapeError
from minidx.losses import Loss
from minidx.models.rows import Field, Rows, as_numbers, training_rows
from minidx.models.traced import INPUT
from minidx.shapes import Array, Shape

Matrix: TypeAlias = Any
"""An array-like, a data frame or a SciPy sparse matrix, which share no type."""

_WEIGHT = "a finite number of 0 or more"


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


def checked_inputs(model: AnyModel, x: Matrix) -> Array:
    """`x` in the model's dtype. Flat rows are folded into the shape that the net takes."""
    field = model._engine.input
    if x.shape[1:] not in (field.shape, (math.prod(field.shape),)):
        raise ShapeError(f"X has shape {x.shape}, but the net takes rows of shape {field.shape}")
    if isinstance(x, np.ndarray):
        x = x.reshape(len(x), *field.shape)
        field.check(x)
        return field.ready(x)
    if model._engine.traced.takes_indices:
        raise DataError("X is a sparse matrix, but the net takes an array of the active indices")
    matrix = check_array(x, accept_sparse="csr", dtype=model.dtype, input_name="X")
    return cast(Array, _SparseRows(matrix, field.shape))


def checked_weights(sample_weight: object, rows: int) -> Array | None:
    """A weight a row, from that or from one number for all."""
    if sample_weight is None:
        return None
    weight = as_numbers("sample_weight", sample_weight)
    if weight.shape not in ((), (rows,)):
        raise ShapeError(f"sample_weight has shape {weight.shape}, but needs {(rows,)}")
    weight = np.broadcast_to(weight, rows)
    replace(Field.finite("sample_weight", (), np.dtype(float)), low=0, wants=_WEIGHT).check(weight)
    return weight


def checked_rows(model: AnyModel, loss: Loss, x: Matrix, y: Array, weight: Array | None) -> Rows:
    """Everything converted once, so that an epoch has nothing left to check or copy."""
    engine, inputs = model._engine, checked_inputs(model, x)
    # The inputs are checked already, and may be sparse, so a column of zeros takes their place.
    blank, data = Field.finite(INPUT, (), engine.dtype), (np.zeros(len(y)), y, weight)
    rest = training_rows(blank, model.output_shape, engine.dtype, loss, data)
    fields, arrays = {**rest.fields, INPUT: engine.input}, {**rest.ready(), INPUT: inputs}
    return replace(rest, fields=fields, arrays=arrays)


def subset(rows: Rows, chosen: Array) -> Rows:
    return replace(rows, arrays={name: a.take(chosen, axis=0) for name, a in rows.arrays.items()})


def outputs(model: AnyModel, inputs: Array) -> Array:
    """The net's outputs for checked inputs."""
    return model._engine.predict(model._engine.traced.inference.output, inputs)

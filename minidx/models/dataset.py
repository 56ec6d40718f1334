"""A net's inputs with their targets and weights, checked against a loss."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minidx.errors import DataError, ShapeError
from minidx.functions.arguments import Arguments
from minidx.functions.arrays import (
    INDEX,
    ArraySpec,
    as_numbers,
    column_names,
    user_arrays,
)
from minidx.functions.rows import Rows
from minidx.losses.base import Loss, Target, Targets
from minidx.models.engine import Engine
from minidx.models.objective import SAMPLE_WEIGHT, TARGET, Objective
from minidx.models.traced import INPUT
from minidx.shapes import Array, NestedShape, Shape
from minidx.shapes.nested import Nested, leaves, map_leaves

LIGHT, HEAVY = 1e-18, 1e18
"""Bounds on the largest sample weight, so that weighted sums stay within float32's range."""

_RESCALE = "divide the weights by their largest"


@functools.lru_cache(maxsize=64)
def _allowed(loss: Loss, output_shape: NestedShape) -> Targets:
    return loss._targets(output_shape)


@dataclass(frozen=True, kw_only=True)
class Dataset(Rows):
    """Inputs with their targets and weights. `columns` are those of the user's data frame."""

    objective: Objective
    forms: Nested[Target]
    columns: tuple[str, ...] | None = None

    @classmethod
    def for_loss(
        cls,
        inputs: Rows,
        output_shape: NestedShape,
        dtype: np.dtype[Any],
        loss: Loss,
        y: object,
        sample_weight: object = None,
    ) -> Dataset:
        """Check targets and weights against checked inputs, a net's output and a loss."""
        allowed, rows, forms = _allowed(loss, output_shape), inputs, []
        given = user_arrays(TARGET, allowed, y).items()
        for (name, values), choices in zip(given, leaves(allowed), strict=True):
            rows, form = with_targets(rows, name, values, choices, loss, output_shape, dtype)
            forms.append(form)
        if sample_weight is not None:
            weights = _same_length(SAMPLE_WEIGHT, sample_weight, inputs)
            if weights.ndim != 1:
                raise ShapeError(
                    f"sample_weight has shape {weights.shape}, but needs {(len(rows),)}"
                )
            wants = f"a number from 0 to {HEAVY}; if some are larger, {_RESCALE}"
            rows = rows.with_array(
                ArraySpec(SAMPLE_WEIGHT, (), dtype, wants, 0, HEAVY, LIGHT), weights
            )
            if not (largest := float(weights.max())):
                raise DataError(
                    "sample_weight is zero in every row, so there is no loss to average"
                )
            if largest < LIGHT:
                raise DataError(f"sample_weight is below {LIGHT} in every row; {_RESCALE}")
        chosen = map_leaves(lambda _: forms.pop(0), allowed)
        return cls(rows.specs, rows.arrays, objective=Objective(loss), forms=chosen)

    def arguments(self, *others: object) -> Arguments:
        """The call `(x, y, sample_weight, objective, *others)`."""
        return Arguments.of(self, (INPUT, TARGET, SAMPLE_WEIGHT), self.objective, *others)


def counted(rows: Rows) -> slice | Array:
    """An index that leaves out the rows of weight 0."""
    return rows.column(SAMPLE_WEIGHT) > 0 if SAMPLE_WEIGHT in rows.arrays else slice(None)


def dataset(engine: Engine, loss: Loss, x: object, y: object, weight: object = None) -> Dataset:
    data = Dataset.for_loss(
        engine.inputs(x), engine.traced.output_shape, engine.dtype, loss, y, weight
    )
    return data if (names := column_names(x)) is None else replace(data, columns=names)


def with_targets(
    rows: Rows,
    name: str,
    values: object,
    choices: list[Target],
    loss: Loss,
    output_shape: NestedShape,
    dtype: np.dtype[Any],
) -> tuple[Rows, Target]:
    """`rows` with one more array of targets, and the one of `choices` that is its form."""
    targets = _same_length(name, values, rows)
    form = loss._form(name, targets.shape, choices, output_shape)
    spec = _target_spec(name, form, output_shape, dtype)
    targets = targets.reshape(len(rows), *spec.shape)
    if form.ignored is not None:  # the range that is checked below has a gap
        counted = np.where(targets == form.ignored, 0, targets)
        replace(spec, low=0, high=form.classes - 1).check(counted)
    return rows.with_array(spec, targets), form


def with_array_like(rows: Rows, output: ArraySpec, values: object) -> Rows:
    array = as_numbers(output.name, values)
    wanted = output.shape if rows.is_single else (len(rows), *output.shape)
    check_like_output(output.name, array.shape, wanted)
    return rows.with_array(output, array.reshape(len(rows), *output.shape))


def check_like_output(name: str, shape: Shape, wanted: Shape) -> None:
    if wanted not in (shape, (*shape, 1)):
        raise ShapeError(f"{name} has shape {shape}, but the output has {wanted}")


def check_length(name: str, shape: Shape, rows: int) -> None:
    if shape[:1] != (rows,):
        found = f"{shape[0]} rows" if shape else "one number"
        raise DataError(f"x has {rows} rows but {name} has {found}; they must be equally long")


def _same_length(name: str, values: object, inputs: Rows) -> Array:
    array = as_numbers(name, values)
    array = array[None] if inputs.is_single else array
    check_length(name, array.shape, len(inputs))
    return array


def _target_spec(
    name: str, form: Target, output_shape: NestedShape, dtype: np.dtype[Any]
) -> ArraySpec:
    if form.kind == "numbers":
        return ArraySpec.finite(name, form.shape, dtype)
    if form.kind != "labels":
        return ArraySpec(name, form.shape, dtype, "a number from 0 to 1", 0, 1)
    wants = f"a label from 0 to {form.classes - 1}"
    wants += "" if form.ignored is None else f" or {form.ignored}"
    if output_shape[:1] == (form.classes,):
        wants += f", since the net has {form.classes} outputs"
    return ArraySpec(name, form.shape, INDEX, wants, *form.span)

"""Users' data, checked once on the way in. What runs on it needs no further checks."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from minidx.errors import DataError, ShapeError
from minidx.losses.base import Loss, Target
from minidx.models import arrays
from minidx.models.arrays import INDEX, ArraySpec, as_batch, as_numbers, user_arrays
from minidx.models.objective import SAMPLE_WEIGHT, TARGET, Objective
from minidx.shapes import Array, NestedShape, Shape
from minidx.shapes.nested import leaves, map_leaves
from minidx.shapes.strides import ceil_div

LIGHT, HEAVY = 1e-18, 1e18
"""Bounds on the largest sample weight, so that weighted sums stay within float32's range."""

_RESCALE = "divide the weights by their largest"


@dataclass(frozen=True)
class Rows:
    """Equally long arrays, by feed name. `chosen` selects a subset of the rows without copying.
    `is_single` means that the user passed one sample, without a batch axis."""

    specs: Mapping[str, ArraySpec]
    arrays: Mapping[str, Array]
    is_single: bool = False
    chosen: Array | None = None

    @classmethod
    def of(cls, specs: Sequence[ArraySpec], values: Iterable[object]) -> Rows:
        """One sample, or a batch of equal rows, for each of `specs`. Only shapes are checked."""
        found = [as_batch(spec, value) for spec, value in zip(specs, values, strict=True)]
        counts = ["is one sample" if is_single else f"has {len(x)} rows" for x, is_single in found]
        for spec, count in zip(specs, counts, strict=True):
            if count != counts[0]:
                raise DataError(
                    f"{specs[0].name} {counts[0]} but {spec.name} {count}; the members must all be "
                    "one sample, or all have the same number of rows"
                )
        batches = {spec.name: x for spec, (x, _) in zip(specs, found, strict=True)}
        return Rows({spec.name: spec for spec in specs}, batches, found[0][1])

    def __len__(self) -> int:
        return self.stored_rows if self.chosen is None else len(self.chosen)

    @property
    def stored_rows(self) -> int:
        return len(next(iter(self.arrays.values())))

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self.specs.values())

    @property
    def is_ready(self) -> bool:
        return all(spec.is_ready(self.arrays[name]) for name, spec in self.specs.items())

    def check(self) -> None:
        for name, spec in self.specs.items():
            spec.check(self.arrays[name])

    def ready(self, stored: slice | Array = slice(None)) -> dict[str, Array]:
        """Some of the stored rows, in the form that back ends read."""
        return {name: spec.ready(self.arrays[name][stored]) for name, spec in self.specs.items()}

    def column(self, name: str, span: slice | Array = slice(None)) -> Array:
        return self.arrays[name][span if self.chosen is None else self.chosen[span]]

    def counted(self) -> slice | Array:
        """An index that leaves out the rows of weight 0."""
        return self.column(SAMPLE_WEIGHT) > 0 if SAMPLE_WEIGHT in self.arrays else slice(None)

    def part(self, span: slice | Array) -> Self:
        return replace(
            self, arrays={name: self.column(name, span) for name in self.arrays}, chosen=None
        )

    @property
    def rows_a_piece(self) -> int:
        return max(1, arrays.PIECE_BYTES // (2 * self.row_bytes))

    def pieces(self, most: int | None = None) -> Iterator[slice]:
        """Slices of about equal size, since a last piece of one row would need its own program."""
        count = ceil_div(len(self), most or self.rows_a_piece)
        return (slice(len(self) * k // count, len(self) * (k + 1) // count) for k in range(count))

    def with_array(self, spec: ArraySpec, array: Array) -> Rows:
        spec.check(array)
        specs = {**self.specs, spec.name: spec}
        return Rows(specs, {**self.arrays, spec.name: array}, self.is_single)

    def fingerprint(self) -> int:
        """A hash of the length and of three rows, which doesn't depend on the model's dtype."""
        sampled = np.array([0, len(self) // 2, -1])
        rows = self.ready(sampled if self.chosen is None else self.chosen[sampled])
        with np.errstate(over="ignore"):
            narrow = [a.astype(np.float32) if a.dtype.kind == "f" else a for a in rows.values()]
        return zlib.crc32(b"".join(array.tobytes() for array in narrow), len(self))


@dataclass(frozen=True, kw_only=True)
class Dataset(Rows):
    """Inputs with their targets and weights. `columns` are those of the user's data frame."""

    objective: Objective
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
        allowed, rows, forms = loss._targets(output_shape), inputs, []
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
            rows = rows.with_array(ArraySpec(SAMPLE_WEIGHT, (), dtype, wants, 0, HEAVY), weights)
            if not (largest := float(weights.max())):
                raise DataError(
                    "sample_weight is zero in every row, so there is no loss to average"
                )
            if largest < LIGHT:
                raise DataError(f"sample_weight is below {LIGHT} in every row; {_RESCALE}")
        chosen = map_leaves(lambda _: forms.pop(0), allowed)
        objective = Objective(loss, chosen, sample_weight is not None)
        return cls(rows.specs, rows.arrays, objective=objective)

    def with_small_arrays_ready(self) -> Dataset:
        """Converts labels and the like once, so that a large input can be read in place."""
        converted = dict(self.arrays)
        for name, spec in self.specs.items():
            if converted[name].size * spec.dtype.itemsize <= arrays.PIECE_BYTES:
                converted[name] = spec.ready(converted[name])
        return replace(self, arrays=converted)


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
    form = _form(name, targets.shape, choices, loss, output_shape)
    spec = _target_spec(name, form, output_shape, dtype)
    return rows.with_array(spec, targets.reshape(len(rows), *spec.shape)), form


def with_array_like(rows: Rows, output: ArraySpec, values: object) -> Rows:
    array = as_numbers(output.name, values)
    wanted = output.shape if rows.is_single else (len(rows), *output.shape)
    if array.shape != wanted and (*array.shape, 1) != wanted:
        raise ShapeError(f"{output.name} has shape {array.shape}, but the output has {wanted}")
    return rows.with_array(output, array.reshape(len(rows), *output.shape))


def _same_length(name: str, values: object, inputs: Rows) -> Array:
    array = as_numbers(name, values)
    array = array[None] if inputs.is_single else array
    if array.shape[:1] != (len(inputs),):
        found = f"{len(array)} rows" if array.ndim else "one number"
        raise DataError(
            f"x has {len(inputs)} rows but {name} has {found}; they must be equally long"
        )
    return array


def _form(
    name: str, y: Shape, forms: list[Target], loss: Loss, output_shape: NestedShape
) -> Target:
    """The target form that matches the shape `y`, exactly or else up to an axis of length 1."""
    given = y[1:]
    fitting = [form for form in forms if form.shape == given]
    fitting += [form for form in forms if {form.shape, given} == {(), (1,)}]
    if not fitting:
        needs = (f"{'labels of shape ' * (f.kind == 'labels')}{(y[0], *f.shape)}" for f in forms)
        raise ShapeError(
            f"{name} has shape {y}, but for outputs of shape {output_shape} {loss!r} needs "
            + ", or ".join(needs)
        )
    return fitting[0]


def _target_spec(
    name: str, form: Target, output_shape: NestedShape, dtype: np.dtype[Any]
) -> ArraySpec:
    if form.kind == "numbers":
        return ArraySpec.finite(name, form.shape, dtype)
    if form.kind != "labels":
        return ArraySpec(name, form.shape, dtype, "a number from 0 to 1", 0, 1)
    reason = f", since the net has {form.classes} outputs" * (output_shape[:1] == (form.classes,))
    return ArraySpec(
        name, form.shape, INDEX, "a label from 0 to {high}" + reason, 0, form.classes - 1
    )

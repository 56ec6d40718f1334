"""Equally long arrays, checked once on the way in. What runs on them needs no further checks."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from minidx.errors import DataError
from minidx.functions import arrays
from minidx.functions.arrays import ArraySpec, as_batch
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div


@dataclass(frozen=True)
class Rows:
    """Equally long arrays, by feed name. `chosen` selects a subset of the rows without copying.
    `is_single` means that the user passed one sample, without a batch axis. Unless the rows are
    `finite`, their floats are unchecked."""

    specs: Mapping[str, ArraySpec]
    arrays: Mapping[str, Array]
    is_single: bool = False
    chosen: Array | None = None
    finite: bool = True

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
        return next(map(len, self.arrays.values()), 1)

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self.specs.values())

    @property
    def is_ready(self) -> bool:
        return all(spec.is_ready(self.arrays[name]) for name, spec in self.specs.items())

    def check(self) -> None:
        for name, spec in self.specs.items():
            if self.finite or spec.is_index:
                spec.check(self.arrays[name])

    def ready(self, stored: slice | Array = slice(None)) -> dict[str, Array]:
        """Some of the stored rows, in the form that back ends read."""
        return {name: spec.ready(self.arrays[name][stored]) for name, spec in self.specs.items()}

    def column(self, name: str, span: slice | Array = slice(None)) -> Array:
        return self.arrays[name][span if self.chosen is None else self.chosen[span]]

    def part(self, span: slice | Array) -> Self:
        return replace(
            self, arrays={name: self.column(name, span) for name in self.arrays}, chosen=None
        )

    @property
    def rows_a_piece(self) -> int:
        return max(1, arrays.PIECE_BYTES // (2 * self.row_bytes or 1))

    def pieces(self, most: int | None = None) -> Iterator[slice]:
        """Slices of about equal size, since a last piece of one row would need its own program."""
        count = ceil_div(len(self), most or self.rows_a_piece)
        return (slice(len(self) * k // count, len(self) * (k + 1) // count) for k in range(count))

    def with_array(self, spec: ArraySpec, array: Array) -> Rows:
        spec.check(array)
        specs = {**self.specs, spec.name: spec}
        return Rows(specs, {**self.arrays, spec.name: array}, self.is_single)

    def with_small_arrays_ready(self) -> Self:
        """Converts labels and the like once, so that a large input can be read in place."""
        converted = dict(self.arrays)
        for name, spec in self.specs.items():
            if converted[name].size * spec.dtype.itemsize <= arrays.PIECE_BYTES:
                converted[name] = spec.ready(converted[name])
        return replace(self, arrays=converted)

    def fingerprint(self) -> int:
        """A hash of the length and of three rows, which doesn't depend on the model's dtype."""
        sampled = np.array([0, len(self) // 2, -1])
        rows = self.ready(sampled if self.chosen is None else self.chosen[sampled])
        with np.errstate(over="ignore"):
            narrow = [a.astype(np.float32) if a.dtype.kind == "f" else a for a in rows.values()]
        return zlib.crc32(b"".join(array.tobytes() for array in narrow), len(self))

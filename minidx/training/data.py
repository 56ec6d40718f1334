"""The data of `fit`: arrays, or chunks of them that are checked as they come."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from minidx.errors import ConfigError, DataError, ShapeError
from minidx.losses import Loss
from minidx.models.model import Model
from minidx.models.objective import TARGET
from minidx.models.rows import PIECE_BYTES, Rows, check_columns, column_names
from minidx.models.statistics import set_unset_moments_from
from minidx.models.traced import INPUT
from minidx.shapes import Array

Chunk: TypeAlias = tuple[ArrayLike, ArrayLike] | tuple[ArrayLike, ArrayLike, ArrayLike]
"""`(x, y)` or `(x, y, sample_weight)`."""

Chunks: TypeAlias = Iterable[Chunk] | Callable[[], Iterable[Chunk]]
Columns: TypeAlias = tuple[str, ...] | None


class Selection(NamedTuple):
    """Checked rows: all of them, or those that `chosen` lists."""

    rows: Rows
    chosen: Array | None = None

    @property
    def length(self) -> int:
        return len(self.rows if self.chosen is None else self.chosen)

    def column(self, name: str, span: slice = slice(None)) -> Array:
        return self.rows.arrays[name][span if self.chosen is None else self.chosen[span]]

    def fingerprint(self) -> int:
        """Tells most data sets apart, from three of their rows, alike for every model's dtype."""
        sampled = np.array([0, self.length // 2, -1])
        arrays = self.rows.ready(sampled if self.chosen is None else self.chosen[sampled])
        with np.errstate(over="ignore"):
            narrow = [a.astype(np.float32) if a.dtype.kind == "f" else a for a in arrays.values()]
        return zlib.crc32(b"".join(array.tobytes() for array in narrow), self.length)

    def pieces(self) -> Iterator[tuple[Array, Array]]:
        size = max(1, PIECE_BYTES // (2 * self.rows.row_bytes))
        for start in range(0, self.length, size):
            span = slice(start, start + size)
            yield self.column(INPUT, span), self.column(TARGET, span)


@contextmanager
def _faults_in(where: str) -> Iterator[None]:
    try:
        yield
    except (DataError, ShapeError) as error:
        raise type(error)(f"in {where}, {error}") from None


def checked_chunk(
    model: Model[Any, Any, Any], loss: Loss, chunk: object, where: str, columns: Columns
) -> Rows:
    if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
        found = f" of {len(chunk)}" if isinstance(chunk, tuple | list) else ""
        raise DataError(
            f"{where} must be (x, y) or (x, y, sample_weight), but is a "
            f"{type(chunk).__name__}{found}"
        )
    x, y, weights = (*chunk, None)[:3]
    with _faults_in(where):
        check_columns(columns, x)
        return model._rows(x, y, loss, weights).with_small_arrays_ready()


def adopt(
    model: Model[Any, Any, Any], columns: Columns, data: Callable[[], Iterable[Selection]]
) -> None:
    """Learn from the first training data what is learned once: statistics and column names."""
    engine = model._engine

    def parts() -> Iterator[tuple[Array, Array]]:
        for index, selection in enumerate(data()):
            if not index:
                selection.rows.objective.mean(engine.traced.training)  # refuses unfit targets
            yield from selection.pieces()

    if engine.unset_statistic():
        set_unset_moments_from(engine, parts)
    if model._columns is None:
        model._columns = columns


class Stream:
    """Chunks from an iterable, or from a function that gives one. The first is read at once."""

    def __init__(self, model: Model[Any, Any, Any], loss: Loss, chunks: Any, epochs: int) -> None:
        if hasattr(chunks, "shape") or not (isinstance(chunks, Iterable) or callable(chunks)):
            raise DataError("fit needs y, unless x is an iterable of chunks (x, y)")
        if isinstance(chunks, tuple) and chunks and hasattr(chunks[0], "shape"):
            raise DataError("fit takes x and y as two arguments, not as one tuple: fit(x, y)")
        self._is_single_use = isinstance(chunks, Iterator)
        if self._is_single_use and epochs > 1:
            raise ConfigError(
                f"an iterator of chunks can be read only once, but epochs is {epochs}; pass a "
                "list, or the function that makes the iterator"
            )
        self._model, self._loss, self._chunks = model, loss, chunks
        self.columns: Columns = None
        self._opened: tuple[Selection, Iterator[Selection]] | None = None
        self._opened = self._open()

    def _read(self) -> Iterator[Selection]:
        chunks = self._chunks if isinstance(self._chunks, Iterable) else self._chunks()
        if not isinstance(chunks, Iterable):
            raise DataError(f"the function must give chunks, not a {type(chunks).__name__}")
        for index, chunk in enumerate(chunks):
            if not _is_empty(chunk):
                rows = checked_chunk(self._model, self._loss, chunk, f"chunk {index}", self.columns)
                self.columns = self.columns or column_names(chunk[0])
                yield Selection(rows)

    def _open(self) -> tuple[Selection, Iterator[Selection]]:
        if self._opened is not None:
            return self._opened
        rest = self._read()
        if (first := next(rest, None)) is None:
            raise DataError("there are no chunks with rows; an iterator can be read only once")
        return first, rest

    def __iter__(self) -> Iterator[Selection]:
        (first, rest), self._opened = self._open(), None
        yield first
        del first
        yield from rest

    def for_statistics(self) -> Iterable[Selection]:
        """Every chunk or, if that would use them up, the first."""
        return self._open()[:1] if self._is_single_use else self


def _is_empty(chunk: object) -> bool:
    """Whether a chunk is arrays without rows, as a filter may leave."""
    parts = chunk if isinstance(chunk, tuple | list) else ()
    return {tuple(getattr(part, "shape", ()))[:1] for part in parts} == {(0,)}

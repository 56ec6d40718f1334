"""Where the batches of `fit` come from: arrays, or chunks that are checked as they come."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from minidx.errors import ConfigError, DataError, ShapeError
from minidx.functions.arguments import Arguments
from minidx.functions.arrays import check_columns
from minidx.functions.function import Function
from minidx.models.dataset import Dataset, dataset
from minidx.models.model import Data
from minidx.shapes.nested import leaves
from minidx.shapes.strides import ceil_div
from minidx.training.batches import Batches
from minidx.training.model_run import ModelRun
from minidx.training.progress import Position
from minidx.training.run import Run

Chunk: TypeAlias = tuple[Data, Data] | tuple[Data, Data, ArrayLike]
"""`(x, y)` or `(x, y, sample_weight)`."""

Chunks: TypeAlias = Iterable[Chunk] | Callable[[], Iterable[Chunk]]


def checked_chunk(
    run: ModelRun, chunk: object, where: str, columns: tuple[str, ...] | None
) -> Dataset:
    if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
        found = f" of {len(chunk)}" if isinstance(chunk, tuple | list) else ""
        raise DataError(
            f"{where} must be (x, y) or (x, y, sample_weight), but is a "
            f"{type(chunk).__name__}{found}"
        )
    try:
        check_columns(columns, chunk[0])
        return dataset(run.engine, run.required_loss(), *chunk).with_small_arrays_ready()
    except (DataError, ShapeError) as error:
        raise type(error)(f"in {where}, {error}") from None


def _position_in(run: Run, rows: int, fingerprint: int, shuffle: bool) -> Position:
    """The run's position if it was interrupted in this data, and otherwise the epoch's start."""
    position, fingerprint = run.progress.position, 2 * fingerprint + int(shuffle)
    if position.rows == rows and position.fingerprint == fingerprint:
        return position
    return Position(position.epoch, rows=rows, fingerprint=fingerprint)


class ArraySource:
    def __init__(
        self, run: Run, step: Function, data: Arguments, batch_size: int, shuffle: bool
    ) -> None:
        self._run, self._data, self._size, self._shuffle = run, data.rows, batch_size, shuffle
        self._batches, self.fingerprint = Batches(step, data, batch_size), data.rows.fingerprint()

    def _position(self) -> Position:
        return _position_in(self._run, len(self._data), self.fingerprint, self._shuffle)

    def epoch(self) -> Iterable[Batches]:
        self._run.progress.position = self._position()
        if self._shuffle:
            self._batches.arrange(self._run)
        return [self._batches]

    def total_steps(self, epochs: int) -> int | None:
        first = ceil_div(len(self._data) - self._position().row, self._size)
        return max(0, first + (epochs - 1) * ceil_div(len(self._data), self._size))


class ChunkSource:
    """Chunks from an iterable, or from a function that gives one. The first is read at once."""

    fingerprint = None

    def __init__(
        self,
        run: ModelRun,
        step: Function,
        chunks: Any,
        epochs: int,
        batch_size: int,
        shuffle: bool,
    ) -> None:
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
        self._run, self._chunks, self._size, self._shuffle = run, chunks, batch_size, shuffle
        self._step = step
        self.columns: tuple[str, ...] | None = None
        self._opened: tuple[Dataset, Iterator[Dataset]] | None = None
        self._opened = self._open()

    def _read(self) -> Iterator[Dataset]:
        chunks = self._chunks if isinstance(self._chunks, Iterable) else self._chunks()
        if not isinstance(chunks, Iterable):
            raise DataError(f"the function must give chunks, not a {type(chunks).__name__}")
        for index, chunk in enumerate(chunks):
            if not _is_empty(chunk):
                data = checked_chunk(self._run, chunk, f"chunk {index}", self.columns)
                self.columns = self.columns or data.columns
                yield data

    def _open(self) -> tuple[Dataset, Iterator[Dataset]]:
        if self._opened is not None:
            return self._opened
        rest = self._read()
        if (first := next(rest, None)) is None:
            raise DataError("there are no chunks with rows; an iterator can be read only once")
        return first, rest

    def __iter__(self) -> Iterator[Dataset]:
        (first, rest), self._opened = self._open(), None
        yield first
        del first
        yield from rest

    def epoch(self) -> Iterator[Batches]:
        run, chunks = self._run, enumerate(self)
        while True:
            # The user's code makes each chunk, and may use the weights, as self-play does.
            with run.backend.lent():
                index, data = next(chunks, (0, None))
            if data is None:
                return
            if not index:
                run.progress.position = _position_in(
                    run, len(data), data.fingerprint(), self._shuffle
                )
            if index == run.progress.position.chunk:
                batches = Batches(self._step, data.arguments(), self._size)
                if self._shuffle:
                    batches.arrange(run)
                yield batches
                run.progress.position = replace(run.progress.position, chunk=index + 1, row=0)

    def total_steps(self, epochs: int) -> int | None:
        return None

    def for_statistics(self) -> Iterable[Dataset]:
        """Every chunk or, if that would use them up, the first."""
        return self._open()[:1] if self._is_single_use else self


def _is_empty(chunk: object) -> bool:
    """Whether a chunk is arrays without rows, as a filter may leave."""
    parts = leaves(tuple(chunk)) if isinstance(chunk, tuple | list) else ()
    return {tuple(getattr(part, "shape", ()))[:1] for part in parts} == {(0,)}

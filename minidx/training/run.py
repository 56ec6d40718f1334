"""The state of a run, which advances only by whole steps."""

from __future__ import annotations

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from minidx.compiler.backends.base import Backend
from minidx.config import cached_property
from minidx.errors import ConfigError
from minidx.functions.arguments import Arguments
from minidx.models.file import Contents
from minidx.shapes import Array
from minidx.training.progress import BestSoFar, Position, Progress


class Run(ABC):
    """What the epoch loop and its hooks need of a trainer, or of a compiled function.

    `best_weights` are the weights at `progress.stopping.best_epoch`.
    """

    backend: Backend

    def __init__(self, seed: int) -> None:
        self.progress = Progress(seed, 0, 1.0, Position(), BestSoFar(), BestSoFar())
        self.best_weights: dict[str, Array] | None = None
        self._turn = threading.RLock()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For work that spans several native calls, and needs the progress to itself."""
        if not self._turn.acquire(blocking=False):
            raise ConfigError(
                "another thread is fitting or saving this trainer or function; wait for it, or "
                "give each thread its own. To save during a fit, pass checkpoints= or on_epoch="
            )
        try:
            yield
        finally:
            self._turn.release()

    @abstractmethod
    def weights(self) -> dict[str, Array]:
        """Copies, by name."""

    @abstractmethod
    def contents(self) -> Contents:
        """A checkpoint."""

    def rate(self, step: int) -> float | None:
        """The learning rate of the step with this index, if the run has one."""
        return None

    def gradients(self, batch: Arguments) -> dict[str, tuple[Array, ...]]:
        """By layer, the gradients that the next step will see on this batch."""
        return {}

    @cached_property
    def _generator(self) -> np.random.PCG64:
        return np.random.PCG64(0)

    def random_bits(self, epoch: int, chunk: int) -> np.random.PCG64:
        """Random numbers that depend on the seed and the arguments alone."""
        # Setting a generator's state takes a fraction of the time of seeding a new one.
        digest = hashlib.sha256(b"%d %d %d" % (self.progress.seed, epoch, chunk)).digest()
        self._generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": int.from_bytes(digest[:16]), "inc": int.from_bytes(digest[16:]) | 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        return self._generator

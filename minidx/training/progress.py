"""The counters that a run needs, besides its weights, to resume exactly."""

import math
from dataclasses import dataclass
from typing import Any

from minidx.config.rules import NON_NEGATIVE, WHOLE


@dataclass
class Position:
    """The position in the data: after `epoch` whole epochs, `chunk` whole chunks and `row` rows.

    `rows` and `fingerprint` identify the data, so that an epoch is never resumed on other data.
    `loss_sum` and `denominator` accumulate the epoch's mean loss.
    """

    epoch: int = 0
    chunk: int = 0
    row: int = 0
    rows: int = 0
    fingerprint: int = 0
    loss_sum: float = 0.0
    denominator: float = 0.0

    @property
    def mean_loss(self) -> float:
        return self.loss_sum / (self.denominator or 1)


@dataclass(frozen=True)
class BestSoFar:
    """The lowest value of the monitored `subject`, its epoch, and the epochs without a gain."""

    subject: str = ""
    best: float | None = None
    best_epoch: int | None = None
    stalled: int = 0

    def after(self, epoch: int, value: float, min_delta: float) -> "BestSoFar":
        best = math.inf if self.best is None else self.best
        if not -math.inf < value < best:
            return BestSoFar(self.subject, self.best, self.best_epoch, self.stalled + 1)
        return BestSoFar(
            self.subject, value, epoch, 0 if value < best - min_delta else self.stalled + 1
        )


@dataclass
class Progress:
    """A run's counters. `steps` counts the updates, and `rate_scale` scales the learning rate."""

    seed: int
    steps: int
    rate_scale: float
    position: Position
    plateau: BestSoFar
    stopping: BestSoFar

    def check(self) -> None:
        WHOLE.check("steps", self.steps)
        for name in ("epoch", "chunk", "row"):
            WHOLE.check(name, getattr(self.position, name))
        NON_NEGATIVE.check("rate_scale", self.rate_scale)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Progress":
        watched = {name: BestSoFar(**fields[name]) for name in ("plateau", "stopping")}
        return cls(**{**fields, **watched, "position": Position(**fields["position"])})

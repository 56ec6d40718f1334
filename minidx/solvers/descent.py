"""The state of one call of `solve`: its losses, its best weights, and why it stops."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from minidx.shapes import Array
from minidx.solvers.problem import Problem


@dataclass
class Solution:
    """The result of `solve`. The solved weights are in the model.

    Args:
        loss: The total loss after each step. If the weights were already a solution, it holds
            their loss.
        converged: Whether the solver reached a local minimum. It is `False` if it stalled short of
            one, and always for an optimizer.
        reason: Why the solver stopped, in words.
    """

    loss: list[float] = field(default_factory=list)
    converged: bool = False
    reason: str = ""


class Finished(Exception):
    """Raised to stop a solver. `is_stalled` means that it could not lower the loss any further."""

    def __init__(self, reason: str, *, converged: bool = False, is_stalled: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.converged, self.is_stalled = reason, converged, is_stalled


class Halted(Finished):
    """A solver can't go on, which may or may not be because it is at a minimum."""


class Descent:
    """A solver goes on from `vector`, whose loss is `loss`, and reports each step to `advance`."""

    def __init__(
        self, problem: Problem, steps: int, after_step: Callable[[Solution], object]
    ) -> None:
        self.problem, self.solution = problem, Solution()
        self.vector = problem.vector()
        self.loss = self.first_loss = problem.loss(self.vector)
        self.best, self.unit = (self.loss, self.vector), 1.0
        self.steps, self._after_step = steps, after_step

    def advance(self, vector: Array, loss: float) -> None:
        if not math.isfinite(loss):
            raise Finished(f"the loss became {loss}, so the model has the best weights before that")
        self.vector, self.loss = vector.copy(), loss
        if loss <= self.best[0]:
            self.best = (loss, self.vector)
        self.solution.loss.append(loss)
        self.problem.assign(vector)
        if self._after_step(self.solution):
            raise Finished("on_step returned True")

    def restart(self) -> None:
        # Tolerances and line searches expect a loss near 1, and tiny targets give a far lower one.
        self.unit = min(1, abs(self.loss)) or 1

    def goes_on(self) -> bool:
        return len(self.solution.loss) < self.steps

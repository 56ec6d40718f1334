"""Telling a minimum from a stall, by a measured quadratic model of the loss around a point."""

import math
from collections.abc import Iterator

import numpy as np

from minidx.shapes import Array
from minidx.solvers.problem import Problem

# Up to this many parameters, or free coefficients, each has a direction of its own.
_MOST_PARAMETERS, _MOST_FREE = 40, 200
# A probe should raise the loss by this share: far above rounding, and far below any tolerance.
_RISE = 1e-11


class Quadratic:
    """The loss near `vector`, along each parameter or, in a net, along each array's gradient.

    It doesn't depend on the units of the parameters or of the loss. `step` leads to its minimum,
    which lies `gain` lower. `noise` is the loss's rounding error. `scales` are the parameters'
    natural units, in which the loss curves equally. It `is_flat` on a plateau.
    """

    def __init__(self, problem: Problem, vector: Array) -> None:
        self._problem, self._vector = problem, vector
        self._loss, gradient = problem.loss_and_gradient(vector)
        self._eps = eps = float(np.finfo(problem.engine.dtype).eps)
        jitters = np.random.default_rng(0).uniform(-4 * eps, 4 * eps, (4, len(vector)))
        changes = [abs(problem.loss(vector + vector * jitter) - self._loss) for jitter in jitters]
        self.noise = max([eps * abs(self._loss), *filter(math.isfinite, changes)])
        nudges = np.random.default_rng(0).uniform(-0.01, 0.01, len(vector))
        around = (problem.loss(vector + nudges * unit) for unit in (vector, 1))
        self.is_flat = all(abs(loss - self._loss) <= eps * abs(self._loss) for loss in around)
        self._rise = max(_RISE * abs(self._loss), 100 * self.noise)
        self.scales, steps, bends = np.ones(len(vector)), [], []
        for part, direction in self._directions(gradient):
            step, bend = self._probe(direction)
            self.scales[part] = np.linalg.norm(step) * math.sqrt(abs(self._loss) / self._rise)
            steps.append(step)
            bends.append(bend)
        basis = np.array(steps)
        hessian, slopes = basis @ np.transpose(bends) / self._rise, basis @ gradient / self._rise
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        # A valley's curvature is lost in the error of the differences below this.
        floor = eps ** (2 / 3) * max(1, np.abs(curvatures).max())
        along = -(slopes @ axes) / np.maximum(np.abs(curvatures), floor)
        self.step, self.gain = axes @ along @ basis, -self._rise * (slopes @ axes @ along) / 2

    def _directions(self, gradient: Array) -> Iterator[tuple[slice, Array]]:
        problem = self._problem
        is_few = problem.is_free.sum() <= _MOST_FREE
        for part in problem.parts:
            if problem.size <= _MOST_PARAMETERS or (is_few and problem.is_free[part.start]):
                for k in range(part.start, part.stop):
                    yield slice(k, k + 1), np.eye(1, problem.size, k)[0]
            else:
                direction = np.zeros(problem.size)
                direction[part] = gradient[part] if gradient[part].any() else 1
                yield part, direction / np.abs(direction).max()

    def _probe(self, direction: Array) -> tuple[Array, Array]:
        """A step over which the loss curves by about `_rise`, and the gradient's change over it."""
        size = float(np.abs(self._vector * direction).max())
        length, least = math.sqrt(self._eps) * (size or 1), 4 * self._eps * size
        found, most = (length * direction, 0 * direction), 1e3 * max(size, 1)
        for _ in range(12):
            step = length * direction
            ahead, behind = (
                self._problem.loss_and_gradient(self._vector + way)[1] for way in (step, -step)
            )
            rise = abs(float(step @ (bend := (ahead - behind) / 2)))
            if math.isfinite(rise):
                found, factor = (step, bend), math.sqrt(self._rise / rise) if rise else 1e4
            else:  # the step leaves the loss's domain
                most, factor = length / 10, 1e-3
            wanted = max(least, min(length * min(factor, 1e4), most))
            if 0.2 < wanted / length < 5:
                break
            length = wanted
        return found

"""Quasi-Newton solvers, which estimate the curvature from gradients and work with any loss."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from minidx.config.rules import Count
from minidx.errors import ConfigError, needs_extra
from minidx.shapes import Array
from minidx.solvers.descent import Descent
from minidx.solvers.methods import Solver, stalled
from minidx.solvers.problem import Problem

# Of L-BFGS's history, in float64 numbers: 4 GB.
_MOST_HISTORY = 1 << 29


class _ForLineSearch:
    """The loss and its gradient at a point in scaled parameters, cached for the latest point."""

    def __init__(self, descent: Descent, scales: Array | None) -> None:
        if scales is None:  # a coefficient that is far from 1 suggests its own unit
            sizes = np.abs(descent.vector)
            is_far = (sizes > 0) & ((sizes < 1e-2) | (sizes > 1e2))
            scales = np.where(descent.problem.is_free & is_far, sizes, 1)
        self._descent, self._origin, self._scales = descent, descent.vector, scales
        self.start = self._point = np.zeros(len(scales))
        # NaN is not replaced at the starting point, since the solver must report it.
        self._loss, self.gradient = descent.problem.loss_and_gradient(descent.vector)

    def vector(self, point: Array) -> Array:
        return np.asarray(self._origin + self._scales * point)

    def __call__(self, point: Array) -> tuple[float, Array]:
        if not np.array_equal(point, self._point):
            loss, gradient = self._descent.problem.loss_and_gradient(self.vector(point))
            if not (math.isfinite(loss) and np.isfinite(gradient).all()):
                # A line search would end on NaN, but backs away from a high loss.
                loss, gradient = self._descent.loss + (10 * abs(self._descent.loss) or 1), 0 * point
            self._point, self._loss, self.gradient = point.copy(), loss, gradient
        return self._loss, self._scales * self.gradient

    def near_one(self, point: Array) -> tuple[float, Array]:
        loss, gradient = self(point)
        return loss / self._descent.unit, gradient / self._descent.unit


def run_lbfgs(
    evaluate: Callable[[Array], tuple[float, Array]],
    start: Array,
    after_step: Callable[[Array], None],
    **options: float,
) -> Any:
    """SciPy's L-BFGS-B on a loss and its gradient. Gives its `OptimizeResult`."""
    with needs_extra("solvers"):
        from scipy.optimize import minimize
    return minimize(
        evaluate, start, jac=True, method="L-BFGS-B", callback=after_step, options=options
    )


class LBFGS(Solver):
    """The limited-memory BFGS (L-BFGS) solver with a line search, for any loss and for large nets.

    Args:
        history_size: The number of past steps from which the curvature is estimated. Each takes two
            float64 numbers per parameter, and the total is limited to 4 GB.
        tolerance_grad: See `Solver`.
        tolerance_change: See `Solver`.
    """

    history_size: Count = 50

    def _check_problem(self, problem: Problem) -> None:
        if (most := _MOST_HISTORY // (2 * self.history_size + 12)) < problem.size:
            raise ConfigError(
                f"{self!r} takes up to {most:,} parameters, not {problem.size:,}; lower "
                "history_size, or use an optimizer such as Adam"
            )

    def _minimise(self, descent: Descent, scales: Array | None) -> None:
        evaluate = _ForLineSearch(descent, scales)

        def after_step(point: Array) -> None:
            self._advance(descent, evaluate.vector(point), evaluate(point)[0])
            self._check_gradient(descent, evaluate.gradient)

        self._check_gradient(descent, evaluate.gradient)
        steps = descent.steps - len(descent.solution.loss)
        limits = {"maxiter": steps, "maxfun": 2**31 - 1, "maxls": 50, "ftol": 0, "gtol": 0}
        run_lbfgs(evaluate.near_one, evaluate.start, after_step, maxcor=self.history_size, **limits)
        if descent.goes_on():
            raise stalled()


class SSBroyden(Solver):
    """Al-Baali's self-scaled Broyden solver, for any loss.

    Like BFGS, it keeps a full estimate of the inverse Hessian, which it also rescales in every
    step. On physics-informed nets it keeps improving long after L-BFGS has stalled. It is limited
    to 10,000 parameters.

    Args:
        tolerance_grad: See `Solver`.
        tolerance_change: See `Solver`.
    """

    def _check_problem(self, problem: Problem) -> None:
        self._check_dense(problem)

    def _minimise(self, descent: Descent, scales: Array | None) -> None:
        with needs_extra("solvers"):
            from scipy.linalg import blas
            from scipy.optimize import line_search
        evaluate, size = _ForLineSearch(descent, scales), descent.problem.size
        self._check_gradient(descent, evaluate.gradient)
        gradient = evaluate(point := evaluate.start)[1]
        # The upper triangle of the inverse Hessian's estimate.
        inverse, is_fresh = np.empty((size, size), order="F"), True
        while descent.goes_on():
            if is_fresh:
                inverse[...] = 0
                # A step of length 1, or the shorter one that would take a linear loss to 0.
                norm = float(np.linalg.norm(gradient))
                np.fill_diagonal(inverse, min(1, (abs(descent.loss) or 1) / norm) / norm)
            direction = -blas.dsymv(1, inverse, gradient)
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                length, *_, slope = line_search(
                    lambda point: evaluate(point)[0],
                    lambda point: evaluate(point)[1],
                    point,
                    direction,
                    gradient,
                    descent.loss,
                    maxiter=50,
                )
            if slope is None:  # it found no step
                if is_fresh:
                    raise stalled()
                is_fresh = True
                continue
            step, before, is_fresh = length * direction, gradient, False
            loss, gradient = evaluate(point := point + step)
            self._advance(descent, evaluate.vector(point), loss)
            self._check_gradient(descent, evaluate.gradient)
            change = gradient - before
            scale, vectors, factors = _broyden_update(
                step, change, blas.dsymv(1, inverse, change), -length * float(step @ before)
            )
            blas.dsyr2k(0.5, vectors * factors, vectors, scale, inverse, overwrite_c=1)


def _broyden_update(s: Array, y: Array, hy: Array, sbs: float) -> tuple[float, Array, Array]:
    """The new inverse Hessian is the first result times the old one H, plus the outer square of
    each column of the second times its factor in the third.

    `s` is the step, `y` the gradient's change, `hy` is Hy and `sbs` is sᵀH⁻¹s.
    """
    ys, yhy = y @ s, y @ hy
    b, h = sbs / ys, yhy / ys
    theta, tau = 0.0, min(1, 1 / b)
    if (a := b * h - 1) > 1e-12:  # otherwise Hy lies along s, and the whole family agrees
        rho = min(1, h * (1 - math.sqrt(a / (1 + a))))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        root = abs(sigma := 1 + theta * a) ** (1 / (1 - len(s)))
        tau = tau * min(root, 1 / theta) if theta > 0 else min(tau * root, sigma)
    phi = (1 - theta) / (1 + a * theta)
    vectors = np.stack([hy, s / ys - hy / yhy, s], 1)
    return 1 / tau, vectors, np.array([-1 / (tau * yhy), phi * yhy / tau, 1 / ys])

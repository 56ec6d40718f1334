"""What solvers share, Levenberg-Marquardt, and any optimizer as a solver."""

import itertools
import math
from contextlib import nullcontext
from dataclasses import KW_ONLY

import numpy as np

from minidx.config import Config
from minidx.config.rules import NonNegative, Positive
from minidx.errors import ConfigError, DivergenceError, needs_extra
from minidx.functions.function import Function
from minidx.models.objective import trainable
from minidx.optimizers.base import Optimizer
from minidx.shapes import Array
from minidx.solvers.blas import one_thread
from minidx.solvers.descent import Descent, Finished, Halted
from minidx.solvers.problem import Problem
from minidx.solvers.quadratic import Quadratic
from minidx.training.model_run import ModelRun

# Two float64 matrices of this side take 1.6 GB, and one factorisation several seconds.
_MOST_DENSE = 10_000
# From this many parameters on, the dense solvers' products are worth several threads.
_LEAST_THREADED = 3_000


class Solver(Config, abstract=True):
    """The base class of `LBFGS`, `LevenbergMarquardt` and `SSBroyden`.

    Use it in type annotations and as the `kind` of `from_json`. All solvers have its arguments.
    When a tolerance is met, the solver measures the loss's curvature. If that shows the minimum to
    be further down, it rescales the parameters and goes on.

    Args:
        tolerance_grad: Stop when no element of the gradient is larger than this in magnitude. If
            the initial loss is below 1, the tolerance is multiplied by it.
        tolerance_change: Stop when a step lowers the loss by at most this fraction of the loss.
    """

    _: KW_ONLY
    tolerance_grad: NonNegative = 1e-12
    tolerance_change: NonNegative = 1e-10

    def _check_problem(self, problem: Problem) -> None:
        """Raise `ConfigError` if the problem would take too much time or memory."""

    def _check_dense(self, problem: Problem) -> None:
        if problem.size > _MOST_DENSE:
            raise ConfigError(
                f"{type(self).__name__} takes up to {_MOST_DENSE:,} parameters, since it keeps a "
                f"dense Hessian estimate, but this net has {problem.size:,}; use LBFGS"
            )

    def _minimise(self, descent: Descent, scales: Array | None) -> None:
        """Take steps until none are left, or raise `Halted`. After that, `scales` are measured."""
        raise NotImplementedError

    def _solve(self, descent: Descent) -> None:
        scales, is_large = None, descent.problem.size >= _LEAST_THREADED
        with nullcontext() if is_large else one_thread(), np.errstate(all="ignore"):
            while descent.goes_on():
                before = descent.loss
                descent.restart()
                try:
                    return self._minimise(descent, scales)
                except Halted as halt:
                    # A looser tolerance than the default is taken at its word.
                    if not halt.is_stalled and self.tolerance_grad > Solver.tolerance_grad:
                        raise
                    scales = self._look_around(descent, halt, None if scales is None else before)

    def _look_around(self, descent: Descent, halt: Halted, restarted_at: float | None) -> Array:
        """Finish at a minimum, or if a restart gained nothing. Otherwise take a Newton step, and
        return the parameters' scales."""
        if not descent.loss and not halt.is_stalled:
            raise halt
        near = Quadratic(descent.problem, descent.vector)
        if near.is_flat:
            raise Finished("stalled: the loss doesn't change with any parameter here")
        negligible = max(100 * self.tolerance_change * abs(descent.loss), 10 * near.noise)
        if near.gain <= negligible:
            raise halt
        for length in 0.25 ** np.arange(20 * descent.goes_on()):
            vector = descent.vector + length * near.step
            if (loss := descent.problem.loss(vector)) < descent.loss:
                descent.advance(vector, loss)
                break
        if restarted_at is not None and restarted_at - descent.loss <= negligible:
            raise Finished(
                "stalled: no step lowers the loss, though it is not at a smooth minimum",
                is_stalled=True,
            )
        return near.scales

    def _check_gradient(self, descent: Descent, gradient: Array) -> None:
        if not np.isfinite(largest := np.abs(gradient).max()):
            raise Finished(f"the gradient became {largest}")
        if largest <= self.tolerance_grad * descent.unit:
            raise Halted("the gradient is within tolerance_grad", converged=True)

    def _advance(self, descent: Descent, vector: Array, loss: float) -> None:
        gain = descent.loss - loss
        descent.advance(vector, loss)
        if gain <= self.tolerance_change * abs(loss):
            raise Halted(
                "the loss changes by less than tolerance_change", converged=True, is_stalled=True
            )


def stalled() -> Halted:
    return Halted("no step lowers the loss any further", converged=True, is_stalled=True)


class LevenbergMarquardt(Solver):
    """The Levenberg-Marquardt solver, for terms whose loss is `MSE`.

    Each step solves (JᵀJ + λD) d = -Jᵀr, where r are the residuals and J is their Jacobian. The
    damping λ grows until the step lowers the loss, and is then divided by 3. This solver usually
    needs the fewest steps. It is limited to 10,000 parameters.

    For a coefficient, such as a `Parameter`, the diagonal D has the largest diagonal element of JᵀJ
    so far, as in MINPACK, so its units don't matter. For all weights of a net it has 1, or their
    largest element of JᵀJ if that is less.

    Args:
        damping: The initial value of λ.
        tolerance_grad: See `Solver`.
        tolerance_change: See `Solver`.
    """

    damping: Positive = 1e-2

    def _check_problem(self, problem: Problem) -> None:
        for k, summand in enumerate(problem.summands):
            if not summand.goal.loss._is_squares():
                raise ConfigError(
                    f"LevenbergMarquardt needs MSE terms, but term {k} has {summand.goal.loss!r}; "
                    "use LBFGS"
                )
        self._check_dense(problem)

    def _minimise(self, descent: Descent, scales: Array | None) -> None:
        with needs_extra("solvers"):
            from scipy.linalg import blas, lapack
        problem, damping = descent.problem, self.damping
        normal, factor = (np.empty((problem.size,) * 2, order="F") for _ in range(2))
        is_free, diagonal = problem.is_free | (scales is not None), np.zeros(problem.size)
        while descent.goes_on():
            normal[...], slope = 0, np.zeros(problem.size)
            for summand in problem.summands:
                for share, residual, jacobian in summand.linearised(problem.variables):
                    blas.dsyrk(share, jacobian.T, 1.0, normal, lower=1, overwrite_c=1)
                    blas.dgemv(share, jacobian.T, residual, 1.0, slope, overwrite_y=1)
            self._check_gradient(descent, 2 * slope)
            if not diagonal[~is_free].any():
                diagonal[~is_free] = min(1, normal.diagonal()[~is_free].max(initial=0))
            diagonal[is_free] = np.maximum(diagonal, normal.diagonal())[is_free]
            unit = np.where(diagonal, diagonal, 1)
            for attempt in itertools.count():
                factor[...] = normal
                factor[np.diag_indices_from(factor)] += damping * unit
                *_, step, failed = lapack.dposv(factor, slope, lower=1, overwrite_a=1)
                if not failed and (loss := problem.loss(descent.vector - step)) < descent.loss:
                    break
                if not damping < (normal.diagonal() / unit).max() * 1e12:
                    raise stalled()
                damping *= 2 if attempt < 10 else 10
            damping = max(damping / 3, np.finfo(float).tiny)
            self._advance(descent, descent.vector - step, loss)


def descend(optimizer: Optimizer, descent: Descent) -> None:
    """Steps of an optimizer, each on all rows."""
    problem = descent.problem
    engines = (summand.engine for summand in problem.summands)
    engine = max(engines, key=lambda engine: len(trainable(engine.traced.inference)))
    run = ModelRun(engine, None, optimizer, 0)
    if {v.place for v in run.rule.variables} != {v.place for v in problem.variables}:
        raise ConfigError("an optimizer needs a term whose model has all of the parameters")
    grads = engine.traced.tree(flat := engine.zero_grads())
    apply = Function(run.apply)
    loss, gradient = problem.loss_and_gradient(descent.vector)
    while descent.goes_on():
        with np.errstate(over="ignore"):
            flat[problem.offsets] = gradient
        try:
            apply.call(grads, loss)
            loss, gradient = problem.loss_and_gradient(problem.vector())
        except DivergenceError:
            loss = math.nan
        descent.advance(problem.vector(), loss)

"""`solver="lbfgs"`: SciPy's routine, with the settings that scikit-learn gives it."""

import warnings

from sklearn.exceptions import ConvergenceWarning

from minidx.models.dataset import Dataset
from minidx.models.engine import Engine
from minidx.shapes import Array
from minidx.sklearn.policy import FittedAttributes
from minidx.solvers.problem import Problem, Summand
from minidx.solvers.quasi_newton import run_lbfgs


def fit_by_lbfgs(estimator: FittedAttributes, engine: Engine, data: Dataset) -> None:
    # The penalty is divided by the number of rows, so they all make one batch.
    problem = Problem([Summand(engine, data, is_whole=True)])
    vector = problem.vector()

    def keep(found: Array) -> None:
        vector[...] = found

    limits = {"maxfun": estimator.max_fun, "maxiter": estimator.max_iter, "gtol": estimator.tol}
    try:
        result = run_lbfgs(problem.loss_and_gradient, vector.copy(), keep, **limits)
        keep(result.x)
    finally:
        problem.assign(vector)
    estimator.n_iter_, estimator.loss_ = min(result.nit, estimator.max_iter), float(result.fun)
    if result.status:
        warnings.warn(
            f"lbfgs did not converge in {estimator.n_iter_} iterations ({result.message}); raise "
            "max_iter, or scale the data",
            ConvergenceWarning,
            stacklevel=3,
        )

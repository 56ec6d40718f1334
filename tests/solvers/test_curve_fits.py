"""Curves of the kinds in NIST's nonlinear regression set, against SciPy, in any units."""

import numpy as np
import pytest
from scipy.optimize import least_squares
from threadpoolctl import threadpool_info, threadpool_limits

import minidx as mx
from minidx import ops

SOLVERS = [mx.LevenbergMarquardt(), mx.LBFGS(), mx.SSBroyden()]


def peak(m, t, height, center, width):
    return height * m.exp(-(((t - center) / width) ** 2))


# name: (the curve in `ops` or NumPy, the range of t, its parameters, a far start as factors)
CURVES = {
    "saturation": (lambda m, t, p: p[0] * (1 - m.exp(-p[1] * t)), (70, 800), [240, 5e-4], [2, 0.2]),
    "decay over a line": (
        lambda m, t, p: m.exp(-p[0] * t) / (p[1] + p[2] * t),
        (0.5, 6),
        [0.2, 6e-3, 1e-2],
        [0.5, 1.7, 2],
    ),
    "three exponentials": (
        lambda m, t, p: sum(p[k] * m.exp(-p[k + 1] * t) for k in (0, 2, 4)),
        (0, 3),
        [0.4, 0.5, 0.9, 3, 1.5, 9],
        [3, 0.6, 5, 1.8, 4, 1.5],
    ),
    "two peaks": (
        lambda m, t, p: p[0] * m.exp(-p[1] * t) + peak(m, t, *p[2:5]) + peak(m, t, *p[5:]),
        (1, 250),
        [99, 0.01, 100, 67, 23, 72, 179, 18],
        [0.9, 0.8, 1.1, 0.9, 0.8, 0.9, 1.04, 0.9],
    ),
    "power": (lambda m, t, p: p[0] * t ** p[1], (1.3, 1.7), [0.77, 3.9], [1.3, 1.3]),
    "cubic over cubic": (
        lambda m, t, p: (
            (p[0] + p[1] * t + p[2] * t**2 + p[3] * t**3)
            / (1 + p[4] * t + p[5] * t**2 + p[6] * t**3)
        ),
        (15, 850),
        [1, -0.12, 4e-3, -1.4e-6, -5.8e-3, 2.4e-4, -1.2e-7],
        [9, 8, 12, 7, 8.6, 4, 8],
    ),
    "quadratic over quadratic": (
        lambda m, t, p: p[0] * (t**2 + t * p[1]) / (t**2 + t * p[2] + p[3]),
        (0.06, 4),
        [0.19, 0.19, 0.12, 0.14],
        [13, 20, 34, 28],
    ),
    "thermistor": (
        lambda m, t, p: p[0] * m.exp(p[1] / (t + p[2])),
        (50, 125),
        [5.6e-3, 6200, 345],
        [3.6, 0.65, 0.72],
    ),
    "sigmoid": (
        lambda m, t, p: p[0] / (1 + m.exp(p[1] - p[2] * t)) ** (1 / p[3]),
        (1, 15),
        [700, 5.3, 0.76, 1.3],
        [0.14, 1.9, 1.3, 0.8],
    ),
    "narrow peak": (
        lambda m, t, p: peak(m, t, p[0] / p[1], p[2], p[1]),
        (400, 500),
        [1.5, 5.8, 451],
        [0.65, 2.5, 1.05],
    ),
    "shifted root": (
        lambda m, t, p: p[0] * (p[1] + t) ** (-1 / p[2]),
        (7, 13),
        [-2500, 47, 0.93],
        [0.8, 1.07, 0.86],
    ),
    "volts and farads": (
        lambda m, t, p: p[0] * m.exp(-t / (1e6 * p[1])) + p[2],
        (0, 2e-5),
        [5, 4e-12, 2e-3],
        [0.2, 4, 50],
    ),
    "root of a parameter": (lambda m, t, p: m.sqrt(p[0] * t) + p[1], (1, 5), [1e-3, 1], [900, 6]),
}


def solved(function, t, y, start, solver, loss=mx.MSE()):  # noqa: B008
    holder = (mx.Input(1) >> mx.Parameter(len(start))).build(dtype="float64")
    holder.params.assign(np.array(start, float))
    model = holder.derive(lambda net, t: function(ops, t, net(t)))
    solution = mx.solve(mx.Term(model, t[:, None], y, loss=loss), solver=solver, steps=2000)
    return solution, holder.params.to_vector()


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
@pytest.mark.parametrize("is_far", [False, True])
@pytest.mark.parametrize("name", CURVES)
def test_a_fit_is_as_good_as_scipys_or_is_not_called_converged(name, is_far, solver):
    function, span, truth, far = CURVES[name]
    t, rng = np.linspace(*span, 60), np.random.default_rng(len(name))
    y = function(np, t, truth)
    y = y + 1e-3 * y.std() * rng.normal(size=len(t))
    start = np.multiply(truth, far if is_far else rng.uniform(0.98, 1.02, len(truth)))

    def reference(start):
        with np.errstate(all="ignore"):
            exact = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "x_scale": "jac"}
            found = least_squares(lambda p: function(np, t, p) - y, start, jac="cs", **exact)
        return np.mean(found.fun**2)

    solution, found = solved(function, t, y, start, solver)
    if isinstance(solver, mx.LevenbergMarquardt) or not is_far:
        assert solution.converged, solution.reason
        assert solution.loss[-1] <= reference(start) * (1 + 1e-6)
    elif solution.converged:
        assert solution.loss[-1] <= reference(found) * (1 + 1e-6)


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
@pytest.mark.parametrize("seconds", [1e-9, 1, 1e9])
@pytest.mark.parametrize("volts", [1e-12, 1, 1e12])
def test_units_do_not_matter(volts, seconds, solver):
    t, truth = np.linspace(-5, 5, 50) * seconds, [3 * volts, 0.5 * seconds, 1.2 * seconds]

    def function(m, t, p):
        return peak(m, t, *p)

    start = [volts, 0, 2 * seconds]
    solution, found = solved(function, t, function(np, t, truth), start, solver)
    assert solution.converged, solution.reason
    np.testing.assert_allclose(found, truth, rtol=1e-6)


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_a_plateau_is_not_a_minimum(solver):
    t = np.linspace(-1, 1, 20)
    solution, _ = solved(lambda m, t, p: peak(m, t, *p), t, np.exp(-t * t), [1, 900, 1], solver)
    assert not solution.converged and "doesn't change with any parameter" in solution.reason


def test_a_minimum_at_a_kink_is_found():
    y = np.random.default_rng(0).normal(size=21)
    solution, found = solved(lambda m, t, p: p + 0 * t, y, y, [3.0], mx.LBFGS(), mx.L1())
    assert solution.converged and found == pytest.approx(np.median(y), abs=1e-6)


def test_a_small_problem_has_one_blas_thread_and_gives_the_others_back():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    x, seen = np.linspace(0, 1, 9)[:, None], []
    term = mx.Term(mx.Linear(1, 1).build(dtype="float64"), x, x**2)
    with threadpool_limits(2, "blas"):
        before = threads()
        mx.solve(term, steps=1, on_step=lambda _: seen.append(threads()))
        assert (seen, threads()) == ([{1}], before)

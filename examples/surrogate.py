"""Fit a surrogate to a simulator's values and gradients, and then minimize it with SciPy.

A simulator with an adjoint computes a gradient for about the cost of a value. Here the simulator is
the Branin function, whose minimum is 5 / (4π). Needs the "solvers" extra.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

import minidx as mx
from minidx import ops

BOUNDS = np.array([[-5.0, 10.0], [0.0, 15.0]])
rng = np.random.default_rng(0)


def simulate(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    a, b = points.T
    bend, wave = 5.1 / (4 * np.pi**2), 10 * (1 - 1 / (8 * np.pi))
    valley = b - bend * a**2 + 5 / np.pi * a - 6
    by_a = 2 * valley * (5 / np.pi - 2 * bend * a) - wave * np.sin(a)
    return valley**2 + wave * np.cos(a) + 10, np.stack([by_a, 2 * valley], -1)


def slope(net: Callable[[mx.Tensor], mx.Tensor], point: mx.Tensor) -> mx.Tensor:
    return ops.grad(net(point), point)


runs, fresh = (rng.uniform(BOUNDS[:, 0], BOUNDS[:, 1], (count, 2)) for count in (40, 1000))
values, gradients = simulate(runs)
net = mx.Standardize(2) >> mx.Linear(2, 16) >> mx.Tanh() >> mx.Linear(16, 1) >> mx.Unstandardize(1)

for name in ("values alone", "values and gradients"):
    model = net.build(seed=0, dtype="float64")
    model.update_statistics(runs, values)
    terms = [mx.Term(model, runs, values)]
    if name == "values and gradients":
        terms.append(mx.Term(model.derive(slope), runs, gradients))
    mx.solve(*terms, solver=mx.LevenbergMarquardt(), steps=300)
    error = model(fresh)[:, 0] - simulate(fresh)[0]
    print(f"{name}: RMS error {np.sqrt(np.mean(error**2)):.3f} on fresh points")

best = minimize(
    lambda point: model(point)[0],
    runs[values.argmin()],
    jac=lambda point: model.jacobian(point)[0],
    bounds=BOUNDS,
)
print(f"the best of the {len(runs)} runs gave {values.min():.4f}")
print(f"at the surrogate's minimum the simulator gives {simulate(best.x)[0]:.4f}")
print(f"the true minimum is {5 / (4 * np.pi):.4f}")

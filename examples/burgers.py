"""A physics-informed net for Burgers' equation, compared with the exact solution.

    python examples/burgers.py [SSBROYDEN_STEPS]

The equation is u_t + u u_x = (0.01 / π) u_xx, for x from -1 to 1 and t from 0 to 1. The initial
condition is u(x, 0) = -sin(πx), and u is 0 at both boundaries. The net trains on the equation alone
and never sees the solution. Needs the "solvers" and "plot" extras.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure

import minidx as mx
from minidx import ops

VISCOSITY = 0.01 / np.pi
FINAL_STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 12_000
Net = Callable[[mx.Tensor], mx.Tensor]


def solution(net: Net, point: mx.Tensor) -> mx.Tensor:
    """This form satisfies the initial and boundary conditions exactly, for any net."""
    x, t = point
    return -ops.sin(np.pi * x) + t * (1 - x * x) * net(point)[0]


def residual(solution: Net, point: mx.Tensor) -> mx.Tensor:
    u = solution(point)
    u_x, u_t = ops.grad(u, point)
    return u_t + u * u_x - VISCOSITY * ops.grad(u_x, point)[0]


def cole_hopf(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The exact solution is a ratio of two integrals, computed by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(150)
    angle = np.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t)[..., None] * nodes)
    heat = weights * np.exp(-np.cos(angle) / (2 * np.pi * VISCOSITY))
    return np.asarray(-(heat * np.sin(angle)).sum(-1) / heat.sum(-1))


hidden = mx.Linear(16, 16, init="glorot") >> mx.Tanh()
net = mx.Sequential(mx.Linear(2, 16, init="glorot"), mx.Tanh(), hidden, hidden, mx.Linear(16, 1))
u = net.build(seed=0, dtype="float64", threads=1).derive(solution)
equation, rng = u.derive(residual), np.random.default_rng(0)


def collocation(count: int) -> mx.Term:
    """The residual at random collocation points. Half are drawn where the solution is steep."""
    candidates = rng.uniform([-1, 0], [1, 1], (50_000, 2))
    steepness = abs(u.jacobian(candidates)[:, 0])
    chances = steepness + steepness.mean()
    return mx.Term(
        equation, rng.choice(candidates, count, replace=False, p=chances / chances.sum())
    )


began = time.perf_counter()
for _ in range(3):
    mx.solve(collocation(2000), solver=mx.LevenbergMarquardt(), steps=40)
mx.solve(collocation(6000), solver=mx.SSBroyden(), steps=FINAL_STEPS)
print(f"trained in {time.perf_counter() - began:.1f} s")

x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101))
exact, found = cole_hopf(x, t), u(np.column_stack([x.ravel(), t.ravel()])).reshape(x.shape)
print(f"relative L2 error: {np.linalg.norm(found - exact) / np.linalg.norm(exact):.7f}")

figure = Figure(figsize=(9, 3.2), layout="constrained")
left, right = figure.subplots(1, 2)
for row in (0, 25, 50, 100):
    left.plot(x[row], found[row], label=f"t = {t[row, 0]:g}")
    left.plot(x[row, ::8], exact[row, ::8], "k.", markersize=3)
left.set(xlabel="x", ylabel="u", title="The net (lines) and the exact solution (dots)")
left.legend()
figure.colorbar(right.pcolormesh(t, x, abs(found - exact)))
right.set(xlabel="t", ylabel="x", title="Absolute error")
figure.savefig("burgers.png", dpi=90)

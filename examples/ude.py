"""Recover a pendulum's g / L from its swings, although the law of its friction is unknown.

This is a universal differential equation: the known physics has a free constant, and a small net
stands for the rest.
"""

import numpy as np
from scipy.integrate import solve_ivp

import minidx as mx
from minidx import Tensor, ops

G_OVER_L, TIMES = 9.81 / 1.3, np.linspace(0, 2, 21)


def swing(start: np.ndarray) -> np.ndarray:
    """The angle and its rate at each of `TIMES`, with dry friction and air drag."""

    def rates(t: float, y: np.ndarray) -> list[float]:
        friction = 0.3 * np.tanh(2 * y[1]) + 0.08 * y[1] * abs(y[1])
        return [y[1], -G_OVER_L * np.sin(y[0]) - friction]

    return np.asarray(solve_ivp(rates, TIMES[[0, -1]], start, t_eval=TIMES, rtol=1e-9).y.T)


class Pendulum(mx.Layer[mx.AnyShape, mx.AnyShape, mx.Gradients]):
    def forward(self, start: Tensor, scope: mx.Scope) -> Tensor:
        g_over_l = scope.parameter("g_over_l", (), 5.0)
        net = mx.Linear(1, 8) >> mx.Tanh() >> mx.Linear(8, 1)

        def rates(t: Tensor, y: Tensor) -> Tensor:
            friction = scope.layer("friction", net, y[1:])[0]
            return ops.stack([y[1], -g_over_l * ops.sin(y[0]) - friction])

        return ops.odeint(rates, start, TIMES, substeps=2)


def main() -> None:
    rng = np.random.default_rng(0)
    starts = rng.uniform(-1.5, 1.5, (40, 2))
    measured = np.stack([*map(swing, starts)]) + rng.normal(0, 0.02, (40, len(TIMES), 2))

    model = (mx.Input(2) >> Pendulum()).build(seed=0, dtype="float64")
    mx.solve(mx.Term(model, starts, measured), steps=300)
    print(f"g / L: {model.state_dict()['0.g_over_l']:.3f}, and the true value is {G_OVER_L:.3f}")


if __name__ == "__main__":
    main()

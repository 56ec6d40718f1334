"""Type annotations for your own code: a generic block, a custom layer and a typed model.

Run `mypy examples/typed.py`, then change a size and run it again.
"""

import tempfile
from pathlib import Path
from typing import Final, TypeVar

import numpy as np

import minidx as mx

N = TypeVar("N", bound=mx.Size)
I = TypeVar("I", bound=mx.Size)
O = TypeVar("O", bound=mx.Size)

WIDTH: Final = 16


class Valve(mx.Layer[tuple[N], tuple[N], mx.ArrayGrads[tuple[N]]]):
    """Scales each feature by a learned gate. The base class gives mypy the shapes."""

    features: N

    def forward(self, x: mx.Tensor, scope: mx.Scope) -> mx.Tensor:
        return x * mx.ops.sigmoid(scope.parameter("logit", (self.features,), 0.0))


def block(n: N) -> mx.Block[N, N]:
    """A residual block of any width."""
    return mx.Residual(mx.LayerNorm(n) >> mx.Linear(n, 32) >> mx.GELU() >> mx.Linear(32, n))


def rms_error(model: mx.BlockModel[I, O], x: np.ndarray, y: np.ndarray) -> float:
    return float(np.sqrt(np.mean((model(x) - y) ** 2)))


def main() -> None:
    net = mx.Linear(2, WIDTH) >> block(WIDTH) >> Valve(WIDTH) >> mx.Linear(WIDTH, 1)
    x = np.random.default_rng(0).uniform(-1, 1, (512, 2))
    y = x[:, :1] * x[:, 1:]

    model = net.build(seed=0)
    mx.Trainer(model, mx.MSE(), mx.Adam(1e-2)).fit(x, y, epochs=20)

    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "product.safetensors"))
        loaded = mx.load(path, like=net)

    # mypy knows that member 2 is the valve's one array, and that there is no member 4.
    shares = 1 / (1 + np.exp(-loaded.params[2].array))
    print(f"error of x0 * x1: {rms_error(loaded, x, y):.3f}")
    print(f"the valve lets through {shares.min():.0%} to {shares.max():.0%} of each feature")


if __name__ == "__main__":
    main()

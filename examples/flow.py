"""A normalizing flow learns the density of points on a ring, and then samples new ones.

Each block is a learned invertible matrix and an affine coupling, as in Glow.
"""

import math

import numpy as np

import minidx as mx
from minidx import Tensor, ops

BLOCKS = 6


def ring(count: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    angle, radius = rng.uniform(0, 2 * np.pi, count), rng.normal(2, 0.15, count)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])


class Flow(mx.Layer[mx.AnyShape, mx.AnyShape, mx.Gradients]):
    """From a point to its log-density or, if it `samples`, from normal noise to a point."""

    samples: bool = False

    def forward(self, x: Tensor, scope: mx.Scope) -> Tensor:
        def rotation(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
            return np.asarray(np.linalg.qr(rng.normal(size=shape)).Q)

        hidden = mx.Linear(1, 32) >> mx.Tanh() >> mx.Linear(32, 2, init="zeros")
        volume = ops.constant(0)
        for k in range(BLOCKS)[:: -1 if self.samples else 1]:
            matrix = scope.parameter(f"matrix{k}", (2, 2), rotation)
            x = x if self.samples else matrix @ x
            shift, log_scale = scope.layer(f"coupling{k}", hidden, x[:1])
            if self.samples:
                x = ops.solve(matrix, ops.stack([x[0], (x[1] - shift) * ops.exp(-log_scale)]))
            else:
                x = ops.stack([x[0], x[1] * ops.exp(log_scale) + shift])
                volume += log_scale + ops.slogdet(matrix)[1]
        return x if self.samples else volume - ops.sum(x**2) / 2 - math.log(2 * math.pi)


def main() -> None:
    density = (mx.Input(2) >> Flow()).build(seed=0)
    optimizer = mx.Adam(mx.CosineDecay(0.01, 0, 8000), clip_norm=1.0)
    trainer = mx.Trainer(density, optimizer=optimizer)

    @mx.compile
    def update(x: Tensor) -> Tensor:
        return trainer.minimize(-density(x))

    update.fit(ring(25_600, 0), epochs=40, batch_size=128, progress=False)
    best = -math.log(4 * math.pi * 0.15 * math.sqrt(2 * math.pi * math.e))
    print(f"log-density: {density(ring(5000, 1)).mean():.3f}, and the best possible is {best:.3f}")

    sampler = (mx.Input(2) >> Flow(samples=True)).build()
    sampler.load_state_dict(density.state_dict())
    radii = np.linalg.norm(sampler(np.random.default_rng(2).normal(size=(5000, 2))), axis=1)
    print(f"samples within 0.45 of the ring: {100 * np.mean(abs(radii - 2) < 0.45):.1f}%")


if __name__ == "__main__":
    main()

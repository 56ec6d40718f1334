"""A small GAN that learns to draw points from a ring. Both nets have BatchNorm."""

import numpy as np

import minidx as mx
from minidx import Tensor, ops

LATENT, RADIUS, WIDTH = 4, 2.0, 0.1


def mlp(inputs: int, outputs: int) -> mx.AnyLayer:
    first = mx.Linear(inputs, 64) >> mx.LeakyReLU(0.2)
    return (
        first >> mx.Dense(64, 64) >> mx.BatchNorm(64) >> mx.LeakyReLU(0.2) >> mx.Linear(64, outputs)
    )


def gan(
    generator: mx.AnyModel, critic: mx.AnyModel, optimizer: mx.Optimizer
) -> mx.CompiledFunction:
    train_generator, train_critic = (
        mx.Trainer(m, optimizer=optimizer) for m in (generator, critic)
    )
    bce = mx.BCEWithLogits()

    @mx.compile
    def update(real: Tensor) -> tuple[Tensor, Tensor]:
        fake = generator(ops.normal((LATENT,)), training=True)
        told_apart = bce(critic(real, training=True), 1) + bce(critic(fake, training=True), 0)
        critic_loss = train_critic.minimize(told_apart)
        return critic_loss, train_generator.minimize(bce(critic(fake, training=True), 1))

    return update


def main() -> None:
    rng = np.random.default_rng(0)
    angle, radius = rng.uniform(0, 2 * np.pi, 25_600), rng.normal(RADIUS, WIDTH, 25_600)
    ring = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1)

    generator, critic = mlp(LATENT, 2).build(seed=0), mlp(2, 1).build(seed=1)
    optimizer = mx.Adam(mx.CosineDecay(1e-3, 0.0, steps=10_000), betas=(0.5, 0.999))
    gan(generator, critic, optimizer).fit(ring, epochs=100, batch_size=256, progress=False)

    x, y = generator(rng.normal(size=(10_000, LATENT))).T
    shares = np.histogram(np.arctan2(y, x), 8, (-np.pi, np.pi))[0] / len(x)
    print(
        f"radius: {np.hypot(x, y).mean():.2f} ± {np.hypot(x, y).std():.2f}, for {RADIUS} ± {WIDTH}"
    )
    print(f"share in each eighth of the ring: {shares.min():.1%} to {shares.max():.1%}")


if __name__ == "__main__":
    main()

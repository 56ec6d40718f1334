"""A variational autoencoder on scikit-learn's 8x8 digits. Needs the sklearn extra."""

from typing import Generic, TypeVar

import numpy as np
from sklearn.datasets import load_digits

import minidx as mx
from minidx import ops

N = TypeVar("N", bound=mx.Size)
LATENT = 6


class Sample(mx.Layer[tuple[tuple[N], tuple[N]], tuple[N], mx.NoGrads], Generic[N]):
    """Takes `(mean, std)`. Returns a random sample in training, and the mean at inference."""

    features: N

    def forward(self, x: tuple[mx.Tensor, mx.Tensor], scope: mx.Scope) -> mx.Tensor:
        mean, std = x
        return mean + std * scope.normal(std.shape) if scope.training else mean


@mx.loss_function(target_shape=(64,))
def negative_elbo(
    output: tuple[mx.Tensor, tuple[mx.Tensor, mx.Tensor]], pixels: mx.Tensor
) -> mx.Tensor:
    logits, (mean, std) = output
    divergence = 0.5 * (mean**2 + std**2 - 1) - ops.log(std)
    # A pixel has 17 gray levels, about four bits, so the reconstruction term has a weight of 4.
    return 4 * ops.sum(mx.BCEWithLogits().forward(logits, pixels)) + ops.sum(divergence)


heads = mx.Fork(mx.Linear(128, LATENT), mx.Linear(128, LATENT) >> mx.Softplus())
encoder = mx.Linear(64, 128) >> mx.SiLU() >> heads
decoder = mx.Linear(LATENT, 128) >> mx.SiLU() >> mx.Linear(128, 64)
net = mx.Sequential(encoder, mx.Fork(mx.Sequential(Sample(LATENT), decoder), mx.Identity()))
model = net.build(seed=0)

rng = np.random.default_rng(0)
pixels = rng.permutation(load_digits(return_X_y=True)[0] / 16)
train, held = pixels[:1500], pixels[1500:]
mx.Trainer(model, negative_elbo, mx.Adam(3e-3)).fit(train, train, epochs=100, batch_size=50)

logits, (means, _) = model(held)
error = np.mean((1 / (1 + np.exp(-logits)) - held) ** 2)
axes = np.linalg.svd(train - train.mean(0), full_matrices=False).Vh[:LATENT]
linear_error = np.mean(((held - train.mean(0)) @ (np.eye(64) - axes.T @ axes)) ** 2)
print(f"held-out squared error: {error:.4f}, where PCA of the same size has {linear_error:.4f}")
print(f"standard deviation of the codes: {means.std():.2f}, where the prior has 1")

dreamt = model.part(1).part(0).part(1)(rng.normal(size=(8, LATENT))).reshape(8, 8, 8)
for row in np.digitize(dreamt, [-1.5, 0, 1.5]).transpose(1, 0, 2):
    print("  ".join("".join(" .+#"[shade] for shade in digit) for digit in row))
assert error < linear_error and 0.7 < means.std() < 1.3

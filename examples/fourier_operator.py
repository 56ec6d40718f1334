"""A Fourier neural operator for Burgers' equation, trained on one grid and run on a finer one.

Its weights act on frequencies, and not on grid points, so they fit any resolution.
"""

import numpy as np

import minidx as mx
from minidx import Tensor, ops

WIDTH, MODES, VISCOSITY, DURATION = 12, 10, 0.2, 0.5


def waves(count: int, seed: int, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Random periodic waves, and each after `DURATION`, by the Cole-Hopf transform."""
    real, imag = np.random.default_rng(seed).normal(size=(2, count, 4))
    spectrum, k = np.zeros((count, 129), complex), np.arange(129)
    spectrum[:, 1:5] = 64 * (real + 1j * imag) / k[1:5]
    potential = np.fft.irfft(spectrum / (1j * np.maximum(k, 1)))
    heat = np.fft.rfft(np.exp(-potential / (2 * VISCOSITY))) * np.exp(-VISCOSITY * k**2 * DURATION)
    later = -2 * VISCOSITY * np.fft.irfft(1j * k * heat) / np.fft.irfft(heat)
    return np.fft.irfft(spectrum)[:, :: 256 // points, None], later[:, :: 256 // points, None]


class FourierLayer(mx.SameShape[mx.Gradients]):
    def forward(self, x: Tensor, scope: mx.Scope) -> Tensor:
        a, b = (
            scope.parameter(name, (MODES, WIDTH, WIDTH), lambda rng, s: rng.normal(0, 0.05, s))
            for name in ("real", "imag")
        )

        def mixed(modes: Tensor, weight: Tensor) -> Tensor:
            return ops.einsum("ki,koi->ko", modes[:MODES], weight)

        real, imag = ops.rfft(x, axis=0)
        spectrum = mixed(real, a) - mixed(imag, b), mixed(real, b) + mixed(imag, a)
        local = scope.layer("local", mx.Linear(WIDTH, WIDTH), x)
        return local + ops.irfft(spectrum, x.shape[0], axis=0)


def operator(points: int) -> mx.AnyModel:
    layers = [FourierLayer(), mx.GELU()] * 3
    net = mx.Sequential(mx.Input(points, 1), mx.Linear(1, WIDTH), *layers, mx.Linear(WIDTH, 1))
    return net.build(seed=0)


def main() -> None:
    model = operator(32)
    trainer = mx.Trainer(model, mx.MSE(), mx.Adam(mx.CosineDecay(0.01, 0, 3200)))
    trainer.fit(*waves(1024, 0, 32), epochs=100, progress=False)

    finer = operator(128)
    finer.params.assign(model.params)
    for points, each in ((32, model), (128, finer)):
        x, y = waves(200, 1, points)
        error = np.linalg.norm(each(x) - y) / np.linalg.norm(y)
        print(f"relative error on {points} points: {error:.4f}")


if __name__ == "__main__":
    main()

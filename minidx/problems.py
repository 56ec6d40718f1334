"""Toy data sets. Each function returns `(x, y)` with `rows` random rows, determined by `seed`.

Inputs and regression targets are float32. Labels are integers. They suit `CrossEntropy` with one
output per class or, if there are two classes, `BCE` with one output.
"""

import numpy as np

from minidx.config.rules import COUNT, WHOLE
from minidx.shapes import Array

__all__ = ["ax_plus_b", "modular_addition", "parity", "xor"]


def xor(rows: int, *, seed: int = 0) -> tuple[Array, Array]:
    """Generate the XOR problem: two random bits, labeled 1 if they differ.

    Returns:
        float32 inputs of shape `(rows, 2)`, and integer labels of shape `(rows,)`.
    """
    return parity(rows, 2, seed=seed)


def parity(rows: int, bits: int, *, seed: int = 0) -> tuple[Array, Array]:
    """Generate the parity problem: random bits, labeled 1 if an odd number of them are set.

    Returns:
        float32 inputs of shape `(rows, bits)`, and integer labels of shape `(rows,)`.
    """
    COUNT.check("bits", bits)
    x = _generator(rows, seed).integers(0, 2, (rows, bits))
    return x.astype(np.float32), x.sum(1) % 2


def ax_plus_b(rows: int, *, seed: int = 0) -> tuple[Array, Array]:
    """Generate a regression problem: predict `a * x + b` from `(a, x, b)`, uniform in [-1, 1].

    Returns:
        float32 inputs of shape `(rows, 3)`, and float32 targets of shape `(rows, 1)`.
    """
    inputs = _generator(rows, seed).uniform(-1, 1, (rows, 3)).astype(np.float32)
    a, x, b = inputs.T
    return inputs, (a * x + b)[:, None]


def modular_addition(rows: int, modulus: int = 10, *, seed: int = 0) -> tuple[Array, Array]:
    """Generate a classification problem: predict `(a + b) % modulus` from `a` and `b`.

    Returns:
        float32 inputs of shape `(rows, 2 * modulus)`, which hold the one-hot encodings of `a` and
            `b`, and integer labels of shape `(rows,)`.
    """
    COUNT.check("modulus", modulus)
    terms = _generator(rows, seed).integers(0, modulus, (rows, 2))
    one_hot = terms[..., None] == np.arange(modulus)
    return one_hot.reshape(rows, -1).astype(np.float32), terms.sum(1) % modulus


def _generator(rows: int, seed: int) -> np.random.Generator:
    COUNT.check("rows", rows)
    WHOLE.check("seed", seed)
    return np.random.default_rng(seed)

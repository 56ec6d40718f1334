"""Toy problems. Each gives `(x, y)` with `rows` random rows, which depend on `seed` alone.

Inputs and real targets are float32. Labels are integers, ready for `CrossEntropy` with an output
for each class or, where there are two classes, for `BCE` with one output.
"""

import numpy as np

from minidx.config import COUNT, WHOLE
from minidx.shapes import Array

__all__ = ["ax_plus_b", "modular_addition", "parity", "xor"]


def xor(rows: int, *, seed: int = 0) -> tuple[Array, Array]:
    """Two bits, labelled 1 where they differ."""
    return parity(rows, 2, seed=seed)


def parity(rows: int, bits: int, *, seed: int = 0) -> tuple[Array, Array]:
    """`bits` bits, labelled 1 where an odd number of them are set."""
    COUNT.check("bits", bits)
    x = _generator(rows, seed).integers(0, 2, (rows, bits))
    return x.astype(np.float32), x.sum(1) % 2


def ax_plus_b(rows: int, *, seed: int = 0) -> tuple[Array, Array]:
    """Rows `(a, x, b)`, each uniform in -1..1, with the target `a * x + b` of shape `(rows, 1)`."""
    inputs = _generator(rows, seed).uniform(-1, 1, (rows, 3)).astype(np.float32)
    a, x, b = inputs.T
    return inputs, (a * x + b)[:, None]


def modular_addition(rows: int, modulus: int = 10, *, seed: int = 0) -> tuple[Array, Array]:
    """Two numbers below `modulus`, one-hot and side by side, labelled with their modular sum."""
    COUNT.check("modulus", modulus)
    terms = _generator(rows, seed).integers(0, modulus, (rows, 2))
    one_hot = terms[..., None] == np.arange(modulus)
    return one_hot.reshape(rows, -1).astype(np.float32), terms.sum(1) % modulus


def _generator(rows: int, seed: int) -> np.random.Generator:
    COUNT.check("rows", rows)
    WHOLE.check("seed", seed)
    return np.random.default_rng(seed)

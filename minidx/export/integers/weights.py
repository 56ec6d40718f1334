"""A product's weights as matrices, and rounding them to integers."""

import math

import numpy as np

from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor
from minidx.shapes import Array

_WIDEST_SEARCHED, _WIDEST_COMPENSATED = 256, 2048


class Matrices:
    """Any product with fixed weights, as a matrix for each group times a vector for each place."""

    def __init__(self, node: Tensor, op: opset.Contract) -> None:
        shapes = node.inputs[0].shape + node.inputs[1].shape
        self._sizes, self._result = dict(zip(op.left + op.right, shapes, strict=True)), op.result
        self._input, self._weights = op.left, op.right
        if not node.inputs[0].batched:
            self._input, self._weights = op.right, op.left
        self._groups = [c for c in op.result if c in self._input and c in self._weights]
        self._outputs = [c for c in op.result if c not in self._input]
        self._places = [c for c in op.result if c not in self._weights]
        self._summed = [c for c in self._weights if c not in op.result]
        self._order = [*map(self._weights.index, self._groups + self._outputs + self._summed)]

    def _count(self, letters: list[str]) -> int:
        return math.prod(self._sizes[c] for c in letters)

    def of_weights(self, weights: Array) -> Array:
        """`(groups, outputs, inputs)`."""
        shape = [*map(self._count, (self._groups, self._outputs, self._summed))]
        return weights.transpose(self._order).reshape(shape)

    def as_weights(self, matrices: Array) -> Array:
        shape = [self._sizes[self._weights[axis]] for axis in self._order]
        return matrices.reshape(shape).transpose(np.argsort(self._order))

    def of_inputs(self, rows: Array, most: int) -> Array:
        """`(groups, vectors, inputs)`, with up to `most` values, but one vector at least."""
        groups, places, summed = (
            [self._input.index(c) + 1 for c in letters]
            for letters in (self._groups, self._places, self._summed)
        )
        shape = self._count(self._groups), -1, self._count(self._summed)
        vectors = rows.transpose([*groups, 0, *places, *summed]).reshape(shape)
        return vectors[:, :: vectors.size // most | 1].astype(float)

    def as_outputs(self, values: Array) -> Array:
        """From `(groups, outputs)`, to broadcast with the result."""
        letters = self._groups + self._outputs
        values = values.reshape([self._sizes[c] for c in letters])
        values = values.transpose([letters.index(c) for c in self._result if c in letters])
        return values.reshape([self._sizes[c] if c in letters else 1 for c in self._result])


def widened(matrix: Array, reach: Array) -> Array:
    """The widest range for each input that leaves every row's largest term as it is.

    That costs the weights no precision, and gives room to inputs that calibration seldom saw move.
    """
    largest = np.abs(matrix * reach).max(1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        free = np.where(largest > 0, largest / np.abs(matrix), np.inf).min(0)
    return np.asarray(np.maximum(reach, np.where(np.isfinite(free), free, 1)))


def _compensated(steps: Array, inputs: Array, most: int) -> Array:
    """Later weights make up for each one's rounding, as far as their inputs move with its own.

    This is the method of GPTQ (Frantar and others, 2022).
    """
    count, width = inputs.shape
    inputs = inputs - inputs.mean(0)
    covariance = inputs.T @ inputs
    # With few rows, chance correlations must not be trusted.
    variances = np.diag(covariance) + 0.01 * np.diag(covariance).mean() + 1e-9
    covariance += np.diag(variances * (0.02 + 2 * width / count))
    factor, steps = np.linalg.cholesky(np.linalg.inv(covariance)), steps.T.copy()
    for k in range(width):
        whole = np.rint(steps[k]).clip(-most, most)
        steps[k:] -= np.outer(factor[k:, k] / factor[k, k], steps[k] - whole)
    return np.asarray(np.rint(steps.T))


def _best_scales(matrices: Array, most: int, variances: Array | float) -> Array:
    """By chance, a slightly coarser scale often rounds a short row much better."""
    finest = np.abs(matrices).max(-1, keepdims=True) / most
    tries = 32 if matrices.shape[-1] <= _WIDEST_SEARCHED else 1
    scales = [finest * (1 + k / 256) for k in range(tries)]
    errors = [
        ((np.rint(matrices / np.where(s, s, 1)) * s - matrices) ** 2 * variances).sum(-1)
        for s in scales
    ]
    best = np.argmin(errors, 0)[..., None]
    return np.take_along_axis(np.concatenate(scales, -1), best, -1)[..., 0]


def rounded(matrices: Array, dtype: str, inputs: Array | None = None) -> tuple[Array, Array]:
    """Symmetric integers and each row's scale, for a stack of matrices and of typical inputs."""
    most = int(np.iinfo(dtype).max)
    scales = _best_scales(matrices, most, 1 if inputs is None else inputs.var(1, keepdims=True))
    steps = matrices / np.where(scales > 0, scales, 1)[..., None]
    if inputs is not None and matrices.shape[-1] <= _WIDEST_COMPENSATED:
        steps = np.stack([_compensated(*pair, most) for pair in zip(steps, inputs, strict=True)])
    return np.rint(steps).astype(dtype), scales

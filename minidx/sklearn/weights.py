"""A model's parameters as scikit-learn lays them out and draws them."""

import math
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from minidx.errors import ShapeError
from minidx.functions.arrays import as_numbers
from minidx.gradients import GradClass
from minidx.models.aliases import AnyModel
from minidx.shapes import Array


class LiveArrays(list[Array]):
    """Views of a model's parameters. Assigning to an item writes into the model."""

    def __setitem__(self, index: SupportsIndex | slice, value: Any) -> None:
        if isinstance(index, slice):
            assign(self[index], value)
        else:
            assign([self[index]], [value])


def assign(views: list[Array], values: Iterable[ArrayLike]) -> None:
    """Copy in all of `values` or, if one doesn't fit, none."""
    arrays = [as_numbers("the new weights", value).copy() for value in values]
    wanted, given = ([array.shape for array in group] for group in (views, arrays))
    if given != wanted:
        raise ShapeError(f"the new weights have shapes {given}, but the net's have {wanted}")
    for view, array in zip(views, arrays, strict=True):
        view[...] = array


def of_class(model: AnyModel, grad_class: GradClass) -> LiveArrays:
    """Matrices come as `(inputs, outputs)`; other arrays, such as filters, as they are."""
    arrays = (leaf.array for leaf in model.params.leaves() if leaf.grad_class is grad_class)
    return LiveArrays(array.T if array.ndim == 2 else array for array in arrays)


def draw(model: AnyModel, activation: str, rng: np.random.RandomState) -> None:
    """Glorot uniform initialization, for the biases too, drawn in scikit-learn's order."""
    matrices, biases = of_class(model, GradClass.CONNECTIVE), of_class(model, GradClass.BIAS)
    for matrix, bias in zip(matrices, biases, strict=True):
        bound = math.sqrt((2 if activation == "logistic" else 6) / sum(matrix.shape))
        for array in (matrix, bias):
            array[...] = rng.uniform(-bound, bound, array.shape)

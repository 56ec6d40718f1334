"""Numerical gradients, the oracle for the symbolic ones. Use them on float64 models."""

import numpy as np


def slope(function, direction, step=1e-6):
    """How fast the scalar `function(shift)` grows along `direction`, by central differences."""
    return (function(step * direction) - function(-step * direction)) / (2 * step)


def numerical_gradient(function, point):
    """The gradient of the scalar `function` at the array `point`."""
    axes = np.eye(point.size).reshape(point.size, *point.shape)
    slopes = [slope(lambda shift: function(point + shift), axis) for axis in axes]
    return np.reshape(slopes, point.shape)


def numerical_parameter_gradient(model, function):
    """The gradient of `function()` for the model's parameters, as a vector."""

    def at(vector):
        model.params.assign(vector)
        return function()

    start = model.params.to_vector()
    gradient = numerical_gradient(at, start)
    model.params.assign(start)
    return gradient


def assert_gradients_agree(symbolic, numerical):
    np.testing.assert_allclose(symbolic, numerical, rtol=1e-6, atol=2e-8)

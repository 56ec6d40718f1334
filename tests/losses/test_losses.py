import pickle

import numpy as np
import pandas as pd
import pytest

import minidx as mx
from tests.finite_differences import assert_gradients_agree, numerical_gradient

RNG = np.random.default_rng(0)
OUTPUTS = RNG.uniform(0.05, 0.95, (5, 3))
TARGETS = RNG.dirichlet(np.ones(3), 5)
LABELS = np.array([2, 0, 0, 1, 2])
SAMPLE_WEIGHT = np.array([0.5, 0, 2, 1, 3])
W = np.array([0.5, 2, 1])


def log_softmax(o):
    return o - np.log(np.exp(o).sum(1, keepdims=True))


def bce(p, t, pos_weight=1):
    return -(pos_weight * t * np.log(p) + (1 - t) * np.log(1 - p))


def unit(v):
    return v / np.linalg.norm(v, axis=1, keepdims=True)


# The mean of each row of a formula's result is that row's loss.
FORMULAS = {
    mx.MSE(): lambda o, t: (o - t) ** 2,
    mx.L1(): lambda o, t: abs(o - t),
    mx.InUnits(mx.L1(), "original"): lambda o, t: abs(o - t),
    mx.Huber(0.3): lambda o, t: np.where((e := abs(o - t)) < 0.3, e * e / 2, 0.3 * (e - 0.15)),
    mx.Quantile(0.8): lambda o, t: np.maximum(0.8 * (t - o), 0.2 * (o - t)),
    mx.BCE(): bce,
    mx.BCE(weight=W): lambda o, t: W * bce(o, t),
    mx.BCEWithLogits(2, pos_weight=W): lambda o, t: 2 * bce(1 / (1 + np.exp(-o)), t, W),
    mx.CrossEntropy(): lambda o, t: -(t * log_softmax(o)).sum(1, keepdims=True),
    mx.CrossEntropy(W): lambda o, t: -(W * t * log_softmax(o)).sum(1, keepdims=True),
    mx.CrossEntropy(label_smoothing=0.3): lambda o, t: -3 * (0.7 * t + 0.1) * log_softmax(o),
    mx.Focal(): lambda o, t: -3 * t * (1 - np.exp(log_softmax(o))) ** 2 * log_softmax(o),
    mx.Focal(0.5, weight=W): lambda o, t: (
        -3 * W * t * (1 - np.exp(log_softmax(o))) ** 0.5 * log_softmax(o)
    ),
    mx.KLDiv(): lambda o, t: 3 * t * (np.log(t) - log_softmax(o)),
    mx.Hinge(): lambda o, t: t * np.maximum(1 - o, 0) + (1 - t) * np.maximum(1 + o, 0),
    mx.CosineDistance(): lambda o, t: 1 - (unit(o) * unit(t)).sum(1, keepdims=True),
}
OF_PAIRS = {
    mx.GaussianNLL(): lambda a, b, t: np.log(s := np.maximum(b, 1e-3)) + ((t - a) / s) ** 2 / 2,
    mx.MultiLoss(mx.MSE(), mx.L1(), weights=(2, 0.5)): lambda a, b, t: (
        2 * (a - t) ** 2 + abs(b - t) / 2
    ),
}


def loss_and_slopes(loss, outputs, y, dtype="float64", backend="numpy", **options):
    """The loss of `outputs`, and its gradient for them, through a net that gives them as rows."""
    rows, *shape = np.shape(outputs)
    net = mx.Dense(rows, np.prod(shape)) >> mx.ScalarScale() >> mx.Reshape(*shape)
    model = net.build(dtype=dtype, backend=backend)
    model.params[0].array = np.reshape(outputs, (rows, -1)).T
    value, grads = model.loss_and_grads(np.eye(rows), y, loss, **options)
    return value, grads[0].array.T.reshape(rows, *shape)


def assert_matches(formula, loss, y, outputs=OUTPUTS, **options):
    value, slopes = loss_and_slopes(loss, outputs, y, **options)
    assert value == pytest.approx(formula(outputs), rel=1e-10)
    assert_gradients_agree(slopes, numerical_gradient(formula, outputs))


def test_no_loss_is_missing_from_the_table():
    exported = (getattr(mx, name) for name in mx.__all__)
    losses = {c for c in exported if isinstance(c, type) and issubclass(c, mx.Loss)}
    assert losses - set(map(type, FORMULAS | OF_PAIRS)) == {mx.Loss}


@pytest.mark.parametrize("loss", OF_PAIRS, ids=repr)
def test_a_loss_of_a_pair(loss):
    net = mx.Parallel(mx.Diag(3), mx.Diag(3))
    y = TARGETS if loss == mx.GaussianNLL() else (TARGETS, TARGETS)
    first, second = OUTPUTS.copy(), OUTPUTS[::-1].copy()
    first[0], second[0] = TARGETS[0] + 1e-3, 1e-4  # below GaussianNLL's floor
    model = net.build(dtype="float64", backend="numpy")
    value, grads = model.loss_and_grads((first, second), y, loss)

    def formula(gains):
        return OF_PAIRS[loss](first * gains[:3], second * gains[3:], TARGETS).mean()

    assert value == pytest.approx(formula(np.ones(6)), rel=1e-10)
    assert_gradients_agree(grads.to_vector(), numerical_gradient(formula, np.ones(6)))


@pytest.mark.parametrize("loss", FORMULAS, ids=repr)
@pytest.mark.parametrize("weights", [None, SAMPLE_WEIGHT], ids=["plain", "weighted"])
def test_values_and_gradients(loss, weights):
    def mean(o):
        return np.average(FORMULAS[loss](o, TARGETS).mean(1), weights=weights)

    assert_matches(mean, loss, TARGETS, sample_weight=weights)


@pytest.mark.parametrize("loss", FORMULAS, ids=repr)
def test_a_loss_is_a_value(loss):
    read = mx.from_json(mx.to_json(loss), kind=mx.Loss)
    assert {read, eval(repr(loss), dict(vars(mx))), pickle.loads(pickle.dumps(loss))} == {loss}


@pytest.mark.parametrize("class_weight", [None, W])
@pytest.mark.parametrize("weights", [None, SAMPLE_WEIGHT])
def test_labels_are_averaged_by_their_class_weight_times_their_sample_weight(class_weight, weights):
    shares = np.ones(5) if class_weight is None else class_weight[LABELS]
    shares = shares if weights is None else shares * weights

    def mean(o):
        return np.average(-log_softmax(o)[range(5), LABELS], weights=shares)

    assert_matches(mean, mx.CrossEntropy(class_weight), LABELS, sample_weight=weights)


def test_cross_entropy_has_the_classes_on_the_first_axis():
    outputs, labels = RNG.normal(size=(2, 3, 4, 2)), RNG.integers(0, 3, (2, 4, 2))

    def mean(o):
        chosen = np.take_along_axis(log_softmax(o), labels[:, None], 1)[:, 0]
        return np.average(-chosen, weights=W[labels])

    assert_matches(mean, mx.CrossEntropy(W), labels, outputs)


@pytest.mark.parametrize(
    ("loss", "output", "target", "value", "slopes"),
    [
        (mx.CrossEntropy(), [-500, 0, 500], 0, 1000, [-1, 0, 1]),
        (mx.Focal(), [-500, 0, 500], 0, 1000, [-1, 0, 1]),
        (mx.Focal(0.5), [-500, 0, 500], 2, 0, [0, 0, 0]),
        (mx.KLDiv(), [-500, 0, 500], 0, 1000, [-1, 0, 1]),
        (mx.Hinge(), [3, 3, -0.5, -2], [1, 0, 1, 0], 5.5 / 4, [0, 0.25, -0.25, 0]),
        (mx.BCEWithLogits(), [0], [0], np.log(2), [0.5]),
        (mx.BCEWithLogits(), [-50], [1], 50, [-1]),
        (mx.BCEWithLogits(), [3000], [0], 3000, [1]),
        (mx.BCE(), [0, 1], [0, 1], 0, [0, 0]),
        (mx.BCE(), [0, 1], [1, 0], 100, [-5e11, 5e11]),
        (mx.CosineDistance(), [0, 0], [0, 0], 1, [0, 0]),
    ],
)
def test_extreme_float32_outputs(loss, output, target, value, slopes, backend):
    found, gradient = loss_and_slopes(loss, [output], [target], "float32", backend)
    np.testing.assert_allclose([found, *gradient[0]], [value, *slopes], rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("outputs", [[-0.5, 0.5], [1.5, 0.5]])
def test_bce_of_what_is_not_a_probability_is_nan(outputs, backend):
    assert np.isnan(loss_and_slopes(mx.BCE(), [outputs], [[1, 0]], "float32", backend)[0])


def test_targets_may_lack_a_last_axis_of_one():
    flat, column = (loss_and_slopes(mx.MSE(), OUTPUTS[:, :1], y) for y in (LABELS, LABELS[:, None]))
    np.testing.assert_equal(flat, column)
    assert flat[0] == pytest.approx(np.mean((OUTPUTS[:, 0] - LABELS) ** 2))


@pytest.mark.parametrize("shape", [(5,), (5, 1), (5, 3, 1), (5, 1, 3)])
def test_nothing_else_is_broadcast(shape):
    with pytest.raises(mx.ShapeError, match=r"y has shape.*needs \(5, 3\)"):
        loss_and_slopes(mx.MSE(), OUTPUTS, np.zeros(shape))


def test_a_batch_of_classes_that_weigh_nothing_has_no_loss():
    value, slopes = loss_and_slopes(mx.CrossEntropy([0, 1, 1]), OUTPUTS, np.zeros(5, int))
    assert value == 0
    assert not slopes.any()


def test_weights_come_from_any_kind_of_array():
    assert mx.CrossEntropy(pd.Series(W)) == mx.CrossEntropy(W) == mx.CrossEntropy([0.5, 2, 1])


@pytest.mark.parametrize("loss", [mx.CrossEntropy([1, 2]), mx.BCEWithLogits(pos_weight=[1, 2])])
def test_weights_must_fit_the_output(loss):
    with pytest.raises(mx.ShapeError, match=r"2 values in .*weight.*\(3,\)"):
        loss_and_slopes(loss, OUTPUTS, TARGETS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: mx.Huber(0),
        lambda: mx.Quantile(1.5),
        lambda: mx.BCE(weight=[1, -1]),
        lambda: mx.BCE(weight=[]),
        lambda: mx.CrossEntropy({0: 1.0}),
        lambda: mx.Huber(10**400),
        lambda: mx.loss_function(target_shape=2),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises(mx.ConfigError, match="must be"):
        make()


@pytest.mark.parametrize(
    ("last", "loss", "advice"),
    [
        (mx.Softmax(), mx.CrossEntropy(), "remove the Softmax"),
        (mx.Sigmoid(), mx.BCEWithLogits(), "remove the final Sigmoid"),
        (mx.Linear(3, 1), mx.CrossEntropy(), "always 0"),
        (mx.Linear(3, 3), mx.BCE(), "use BCEWithLogits"),
    ],
)
def test_a_known_mismatch_with_the_last_layer_is_pointed_out(last, loss, advice):
    model = (mx.Linear(3, 3) >> (mx.Tanh() >> last)).build(backend="numpy")
    with pytest.warns(UserWarning, match=advice) as caught:
        mx.Trainer(model, loss, mx.SGD())
        model.loss_and_grads(OUTPUTS, TARGETS[:, : model.output_shape[0]], loss)
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_a_classifier_of_each_step_is_told_to_transpose(recwarn):
    net = mx.Input(3, 2) >> mx.GRU(2, 4) >> mx.Linear(4, 3)
    mx.Trainer((net >> mx.Transpose()).build(backend="numpy"), mx.CrossEntropy(), mx.SGD())
    assert not recwarn
    with pytest.warns(UserWarning, match=r"end the net in Transpose\(\)"):
        mx.Trainer(net.build(backend="numpy"), mx.CrossEntropy(), mx.SGD())


@pytest.mark.parametrize(
    ("loss", "advice"), [(mx.MSE, "call it"), (lambda o, t: o, "loss_function"), ("mse", "not a")]
)
def test_what_is_not_a_loss(loss, advice):
    with pytest.raises(mx.ConfigError, match=advice):
        loss_and_slopes(loss, OUTPUTS, TARGETS)

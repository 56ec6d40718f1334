"""Each layer against its formula in NumPy, and the way that its parameters start."""

import math

import numpy as np
import pytest

import minidx as mx
from tests.layer_table import ready_model

X = np.random.default_rng(0).normal(size=(3, 2, 4))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def unit_rms(x, eps):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


# layer: (its formula in the input and the parameters, the parameters' classes by initial letter)
FORMULAS = {
    mx.Linear(4, 3): (lambda x, w, b: x @ w.T + b, "CB"),
    mx.Dense(4, 3): (lambda x, w: x @ w.T, "C"),
    mx.Bias(4): (lambda x, b: x + b, "B"),
    mx.Diag(4): (lambda x, w: x * w, "O"),
    mx.ScalarScale(): (lambda x, w: x * w, "O"),
    mx.ReLU(): (lambda x: np.maximum(x, 0), ""),
    mx.LeakyReLU(): (lambda x: np.maximum(x, 0.01 * x), ""),
    mx.Sigmoid(): (sigmoid, ""),
    mx.Tanh(): (np.tanh, ""),
    mx.SiLU(): (lambda x: x * sigmoid(x), ""),
    mx.GELU(): (lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2, ""),
    mx.ELU(0.5): (lambda x: np.where(x > 0, x, 0.5 * (np.exp(x) - 1)), ""),
    mx.Softplus(): (lambda x: np.logaddexp(x, 0), ""),
    mx.Sine(): (np.sin, ""),
    mx.Cosine(): (np.cos, ""),
    mx.Exp(): (np.exp, ""),
    mx.Clamp(-0.5): (lambda x: x.clip(-0.5), ""),
    mx.CReLU(): (lambda x: x.clip(0, 1), ""),
    mx.SCReLU(): (lambda x: x.clip(0, 1) ** 2, ""),
    mx.Softmax(2.0): (lambda x: np.exp(x / 2) / np.exp(x / 2).sum(-1, keepdims=True), ""),
    mx.Swish(4): (lambda x, beta: x * sigmoid(beta * x), "A"),
    mx.GLU(4, 3): (lambda x, w, b, v, c: sigmoid(x @ w.T + b) * (x @ v.T + c), "CBCB"),
    mx.GLU(4, 3, gate=mx.Swish(3)): (
        lambda x, w, b, beta, v, c: (g := x @ w.T + b) * sigmoid(beta * g) * (x @ v.T + c),
        "CBACB",
    ),
    mx.RMSNorm(4): (lambda x, gain: unit_rms(x, 1e-6) * gain, "O"),
    mx.LayerNorm(4): (lambda x, g, b: unit_rms(x - x.mean(-1)[..., None], 1e-5) * g + b, "OB"),
    mx.DyT(4): (lambda x, alpha, gain, b: np.tanh(alpha * x) * gain + b, "OOB"),
    mx.Dropout(0.5): (lambda x: x, ""),
    mx.Conv1d(2, 3, 2): (
        lambda x, w, b: w[..., 0] @ x[..., :-1] + w[..., 1] @ x[..., 1:] + b[:, None],
        "CB",
    ),
    mx.MaxPool1d(2): (lambda x: x.reshape(3, 2, 2, 2).max(-1), ""),
    mx.AvgPool1d(2): (lambda x: x.reshape(3, 2, 2, 2).mean(-1), ""),
    mx.GlobalAvgPool(): (lambda x: x.mean(-1), ""),
    mx.Flatten(): (lambda x: x.reshape(3, 8), ""),
    mx.Reshape(4, 1, 2): (lambda x: x.reshape(3, 4, 1, 2), ""),
    mx.PairwiseMul(): (lambda x: x[..., :2] * x[..., 2:], ""),
    mx.Slice(1, 3): (lambda x: x[..., 1:3], ""),
    mx.Residual(mx.Dense(4, 4)): (lambda x, w: x + x @ w.T, "C"),
    mx.Concat(mx.Bias(4), mx.Dense(4, 1)): (lambda x, b, w: np.dstack([x + b, x @ w.T]), "BC"),
}


@pytest.mark.parametrize("layer", FORMULAS, ids=repr)
def test_values_and_classes(layer):
    formula, classes = FORMULAS[layer]
    model = ready_model(mx.Input(2, 4) >> layer, dtype="float64", backend="numpy")
    leaves = list(model.params.leaves())
    expected = formula(X, *(leaf.array for leaf in leaves))
    np.testing.assert_allclose(model(X), expected, rtol=1e-11, strict=True)
    assert "".join(leaf.grad_class.name[0] for leaf in leaves) == classes


@pytest.mark.parametrize(
    ("layer", "values"),
    [
        (mx.Bias(2), [0, 0]),
        (mx.Diag(2), [1, 1]),
        (mx.ScalarScale(), [1]),
        (mx.Swish(2), [1, 1]),
        (mx.RMSNorm(2), [1, 1]),
        (mx.LayerNorm(2), [1, 1, 0, 0]),
        (mx.BatchNorm(2), [1, 1, 0, 0]),
        (mx.DyT(2), [0.5, 1, 1, 0, 0]),
        (mx.Linear(2, 1, init="zeros"), [0, 0, 0]),
    ],
    ids=repr,
)
def test_fixed_starting_values(layer, values):
    assert list((mx.Input(2) >> layer).build(backend="numpy", scale=3).params.iter()) == values


@pytest.mark.parametrize(
    ("init", "variance"), [("default", 1 / 3 / 36), ("glorot", 2 / (36 + 200)), ("he", 2 / 36)]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda init: mx.Linear(36, 200, init=init),
        lambda init: mx.SparseLinear(36, 200, 3, init=init),
        lambda init: mx.GLU(36, 200, init=init),
        lambda init: mx.Input(9, 2, 2) >> mx.Conv2d(9, 50, 2, init=init),
    ],
)
def test_initialisers(make, init, variance):
    weight, bias, *_ = (leaf.array for leaf in make(init).build(backend="numpy").params.leaves())
    assert np.mean(weight**2) == pytest.approx(variance, rel=0.06)
    assert abs(weight.mean()) < 0.06 * variance**0.5
    assert (0.15 < abs(bias).max() <= 1 / 6) if init == "default" else not bias.any()


@pytest.mark.parametrize(
    ("layer", "x", "outputs", "slopes"),
    [
        (mx.Softplus(), [100, -200, 0, 3e38], [100, 0, math.log(2), 3e38], [1, 0, 0.5, 1]),
        (mx.Sigmoid(), [-200, 88, 89, 3000], [0, 1, 1, 1], [0, 0, 0, 0]),
        (mx.Tanh(), [-3000, 45, 89, 3e38], [-1, 1, 1, 1], [0, 0, 0, 0]),
        (mx.SiLU(), [-3000, -200, 89, 3000], [0, 0, 89, 3000], [0, 0, 1, 1]),
        (mx.GELU(), [-1e30, -200, 89, 1e30], [0, 0, 89, 1e30], [0, 0, 1, 1]),
        (mx.ELU(), [-3e38, -200, 89, 3e38], [-1, -1, 89, 3e38], [0, 0, 1, 1]),
        (mx.Softmax(), [-3000, 0, 89, 3000], [0, 0, 0, 1 / 9], [0, 0, 0, 0]),
    ],
    ids=lambda value: repr(value) if isinstance(value, mx.AnyLayer) else "",
)
def test_extreme_float32_inputs_in_a_vectors_body_and_tail(layer, x, outputs, slopes, backend):
    model = (mx.Input(36) >> layer).build(backend=backend)
    np.testing.assert_allclose(model(x * 9), outputs * 9, rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose(model.backprop(x * 9, np.ones(36))[0], slopes * 9, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mx.Linear(0, 3), "Linear: in_features must be a whole number of 1 or more, not 0"),
        (lambda: mx.Dense(3, -1), "out_features"),
        (lambda: mx.Linear(2.0, 3), "in_features"),
        (lambda: mx.Bias(True), "num_features"),
        (lambda: mx.Linear(2, 3, init="xavier"), "'glorot' or 'he'"),
        (lambda: mx.Softmax(-1), "not an axis"),
        (lambda: mx.Softmax(1), "not an axis"),
        (lambda: mx.Softmax(0.0), "above 0"),
        (lambda: mx.LeakyReLU(math.nan), "finite"),
        (lambda: mx.Dropout(1.5), "from 0 to 1"),
        (lambda: mx.RMSNorm(3, eps=-1), "eps"),
        (lambda: mx.GLU(2, 3, gate=mx.Sigmoid), "gate"),
        (lambda: mx.Conv2d(1, 1, 0), "kernel_size"),
        (lambda: mx.Conv1d(4, 6, 3, groups=4), r"Conv1d: groups=4 must divide .*\(4, 6\)"),
        (lambda: mx.ConvTranspose1d(1, 1, 3, 2, 0, (1, 1)), "1d: output_padding needs one size"),
        (lambda: mx.ConvTranspose1d(1, 1, 3, 2, 0, 2), "1d: output_padding must be less"),
        (lambda: mx.AdaptiveAvgPool1d((2, 2)), "AdaptiveAvgPool1d: output_size needs one size"),
        (lambda: mx.SparseLinear(5, 3, 0), "nnz"),
        (lambda: mx.Slice(2, 2), "empty"),
        (lambda: mx.Input(3, 0), "Input"),
        (lambda: mx.LRScale(mx.ReLU(), -1), "factor"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(mx.ConfigError, match=message):
        make()


def test_a_convolutions_bias_is_keyword_only():
    with pytest.raises(TypeError):
        mx.Conv2d(1, 1, 3, 1, 0, False)


def test_numpy_numbers_become_pythons():
    assert repr(mx.Linear(np.int64(2), np.uint8(3)) >> mx.Dropout(np.float32(0.25))) == (
        "Sequential(Linear(2, 3), Dropout(p=0.25))"
    )


def test_lifting_starts_as_the_haar_wavelet():
    model = (mx.Input(1, 4, 4) >> mx.LiftPool2d(4, 4)).build(backend="numpy")
    channels = model(np.arange(1.0, 17).reshape(1, 4, 4)).reshape(4, 4)
    assert channels.tolist() == [[3.5, 5.5, 11.5, 13.5], [1] * 4, [4] * 4, [0] * 4]


def test_a_parameter_ignores_its_input_and_gets_no_weight_decay():
    model = mx.Fork(mx.Linear(4, 1), mx.Parameter(2, -0.5)).build()
    x, y = X[:, 0], (np.ones((3, 1)), np.full((3, 2), -0.5))
    trainer = mx.Trainer(model, mx.MultiLoss(mx.MSE(), mx.MSE()), mx.AdamW(weight_decay=1.0))
    trainer.step(x, y)
    assert model(x)[1].tolist() == y[1].tolist()
    trainer.step(x, (y[0], y[1] + 1))
    assert (model.state_dict()["1.weight"] > -0.5).all()

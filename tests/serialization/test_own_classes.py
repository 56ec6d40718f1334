"""Users' own layers, losses, optimizers and schedules."""

import dataclasses
import pickle
import subprocess
import sys
import typing
from typing import Literal, TypeVar

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from minidx.config import USERS_CLASSES
from tests.finite_differences import assert_gradients_agree, numerical_parameter_gradient

N = TypeVar("N", bound=mx.Size)


class SnakeUnit(mx.Layer[tuple[N], tuple[N], mx.ArrayGrads[tuple[N]]]):
    features: N
    start: float = 1.0

    def forward(self, x, scope):
        a = scope.parameter("a", (self.features,), self.start)
        return x + ops.sin(a * x) ** 2 / a


class LionRule(mx.Optimizer):
    lr: mx.Rate
    betas: tuple[float, float] = (0.9, 0.99)

    def change(self, weight, step):
        (fast, slow), momentum = self.betas, weight.state("momentum")
        weight.keep("momentum", slow * momentum + (1 - slow) * weight.grad)
        return -step.learning_rate(self.lr) * ops.sign(fast * momentum + (1 - fast) * weight.grad)


class Harmonic(mx.Schedule):
    start: float

    def at(self, t):
        return self.start / (t + 1)


@mx.loss_function
def quartic(output, target):
    return (output - target) ** 4


@mx.loss_function(target_shape=(2,))
def reinforce(logits, target):
    action, reward = target[0], target[1]
    return -reward * ops.sum(ops.one_hot(action, logits.shape[0]) * ops.log_softmax(logits))


NET = mx.Linear(2, 3) >> SnakeUnit(3, start=0.7)
X, Y = np.random.default_rng(0).normal(size=(5, 2)), np.random.default_rng(1).normal(size=(5, 3))


def test_all_four_train_together(backend):
    model = NET.build(dtype="float64", backend=backend)
    reference = NET.build(dtype="float64", backend="numpy")
    weight, bias, a = (leaf.array for leaf in reference.params.leaves())

    def loss():
        hidden = X @ weight.T + bias
        return np.mean((hidden + np.sin(a * hidden) ** 2 / a - Y) ** 4)

    trainer, momentum = mx.Trainer(model, quartic, LionRule(Harmonic(0.1))), 0
    for t in range(8):
        assert trainer.step(X, Y) == pytest.approx(loss(), rel=1e-10)
        grad = numerical_parameter_gradient(reference, loss)
        change = -0.1 / (t + 1) * np.sign(0.9 * momentum + 0.1 * grad)
        reference.params.assign(reference.params.to_vector() + change)
        momentum = 0.99 * momentum + 0.01 * grad


def test_a_loss_with_a_target_shape_of_its_own():
    model = NET.build(dtype="float64", backend="numpy")
    actions, rewards = np.array([0, 2, 1, 1, 0]), Y[:, 0]

    def loss():
        powers = np.exp(model(X))
        return -np.mean(rewards * np.log(powers[range(5), actions] / powers.sum(1)))

    value, grads = model.loss_and_grads(X, np.column_stack([actions, rewards]), reinforce)
    assert value == pytest.approx(loss())
    assert_gradients_agree(grads.to_vector(), numerical_parameter_gradient(model, loss))
    with pytest.raises(mx.ShapeError, match=r"reinforce needs \(5, 2\)"):
        model.loss_and_grads(X, Y, reinforce)


class Tagged(mx.SameShape[mx.NoGrads]):
    mode: Literal["a", "b"] = "a"
    sizes: tuple[int, ...] = dataclasses.field(default_factory=tuple)


@pytest.mark.parametrize(
    "value", [NET, LionRule(Harmonic(0.1)), quartic, reinforce, Tagged("b", (1, 2))], ids=repr
)
def test_they_are_values(value):
    written = eval(repr(value), vars(mx) | globals())
    assert {written, mx.from_json(mx.to_json(value)), pickle.loads(pickle.dumps(value))} == {value}


def test_a_layers_sizes_are_checked_as_a_built_in_ones_are():
    with pytest.raises(mx.ShapeError, match=r"SnakeUnit\(4\).*features=3 would fit"):
        mx.Linear(2, 3) >> SnakeUnit(4)
    with pytest.raises(mx.ConfigError, match="SnakeUnit: features must be"):
        SnakeUnit(0)


def test_a_file_loads_only_once_its_layer_is_imported(tmp_path):
    model = NET.build(backend="numpy")
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(mx.load(tmp_path / "model", backend="numpy")(X), model(X))
    command = [sys.executable, "-c", "import minidx, sys; minidx.load(sys.argv[1])"]
    error = subprocess.run([*command, tmp_path / "model"], capture_output=True, text=True).stderr
    assert "CheckpointError" in error
    assert "no layer 'SnakeUnit'" in error
    assert "import its module first" in error


def test_a_class_never_takes_over_a_built_in_name():
    class ReLU(mx.SameShape[mx.NoGrads]):
        pass

    assert mx.from_json('{"type": "ReLU"}') == mx.ReLU()
    for net in (ReLU(), mx.ReLU() >> ReLU()):
        assert mx.from_json(mx.to_json(net)) == net


def model_of(function, base=mx.Layer[mx.AnyShape, mx.AnyShape, mx.Gradients]):
    class Own(base, abstract=True):
        forward = staticmethod(function)

    return (mx.Input(2) >> Own()).build(dtype="float64", backend="numpy")


def test_a_shared_scalar_an_inner_layer_and_a_statistic():
    def forward(x, scope):
        scale = scope.parameter("scale", (), 2.0, mx.GradClass.ACTIVATION)
        seen = scope.statistic("seen", (), 0.0)
        scope.update(seen, seen + ops.batch_size())
        return scale * scope.layer("mix", mx.Dense(2, 3), scale * x)

    model = model_of(forward)
    _, grads = model.loss_and_grads(X, Y, mx.MSE())
    expected = numerical_parameter_gradient(model, lambda: np.mean((model(X) - Y) ** 2))
    assert_gradients_agree(grads.to_vector(), expected)
    mx.Trainer(model, mx.MSE(), mx.Adam()).fit(X, Y, epochs=2, batch_size=2)
    assert list(model.state_dict()) == ["0.scale", "0.seen", "0.mix.weight"]
    assert model.state_dict()["0.seen"] == 10


def declare_twice(x, scope):
    return x * scope.parameter("a", (2,), 1.0) * scope.parameter("a", (2,), 1.0)


def update_by_rows(x, scope):
    return scope.update(scope.statistic("last", (2,), 0.0), x)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x, scope: None, "must return a batched tensor"),
        (lambda x, scope: ops.batch_mean(x), r"must return a batched tensor.* in ops\.splat"),
        (lambda x, scope: (x, ops.batch_mean(x)), r"must return a batched tensor.* in ops\.splat"),
        (lambda x, scope: x[:1], r"declared to give shape \(2,\).*gives \(1,\)"),
        (lambda x, scope: x * scope.uniform((2,)), "test scope.training"),
        (lambda x, scope: x * scope.parameter("a", (0,), 1.0), "shape of '0.a'"),
        (lambda x, scope: x * scope.parameter("a", 2, 1.0), "shape of '0.a' must be a tuple"),
        (
            lambda x, scope: x * scope.parameter("a", (2,), lambda r, s: [1] * 3),
            "its initial value has shape",
        ),
        (lambda x, s: x * s.parameter("a", (2,), 1.0, mx.GradClass.CONNECTIVE), "rank 1"),
        (lambda x, s: x * s.parameter("a", (2,), 1.0) if s.training else x, "in both training"),
        (lambda x, scope: scope.layer("inner", mx.ReLU, x), "'0.inner' is .*not a layer"),
        (declare_twice, "declared twice"),
        (update_by_rows, "its update is"),
    ],
)
def test_mistakes_in_a_layer(forward, message):
    with pytest.raises(mx.MinidxError, match=message):
        model_of(forward, mx.SameShape[mx.Gradients]).loss_and_grads(X, X, mx.MSE())


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (mx.Loss, {}, "must define forward"),
        (mx.Loss, {"forward": lambda self, o, t: ops.batch_mean(o)}, "a value for each row"),
        (mx.Optimizer, {}, "must define change"),
        (mx.Optimizer, {"change": lambda self, w, step: None}, "the change of '0.weight'"),
        (mx.Optimizer, {"changes": lambda self, w, step: []}, "0 changes for 3 weights"),
        (mx.Optimizer, {"change": lambda self, w, step: w.state("a b")}, "identifier"),
    ],
)
def test_mistakes_in_a_loss_or_an_optimizer(base, members, message):
    own = type("Own", (base,), members, abstract=True)()
    loss, optimizer = (own, mx.SGD()) if base is mx.Loss else (mx.MSE(), own)
    with pytest.raises(mx.MinidxError, match=message):
        mx.Trainer(NET.build(backend="numpy"), loss, optimizer).step(X, Y)


def test_an_init_that_sets_attributes_is_told_of_fields():
    class Gain(mx.SameShape[mx.NoGrads], abstract=True):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

    with pytest.raises(dataclasses.FrozenInstanceError, match=r"Gain .*'factor'.*annotated fields"):
        Gain(2)


def test_a_field_annotated_as_an_array_is_told_of_tuples(request):
    class Mask(mx.SameShape[mx.NoGrads]):
        values: np.ndarray

    request.addfinalizer(lambda: USERS_CLASSES.remove(Mask))
    with pytest.raises(mx.ConfigError, match=r"Mask has a field.*tuple\[float, \.\.\.\]"):
        mx.to_json(Mask(np.ones(2)))


class Ordinal(mx.Loss):
    target_shape = ()

    def target_classes(self, output_shape):
        return 4

    def forward(self, output, target):
        return (output[0] - ops.one_hot(target, 4) @ ops.constant([0, 1, 4, 9])) ** 2


def test_a_loss_can_ask_for_integer_labels(backend):
    model, labels = NET.build(backend=backend), np.array([0, 3, 1, 2, 2])
    loss, _ = model.loss_and_grads(X, labels, Ordinal())
    assert loss == pytest.approx(np.mean((model(X)[:, 0] - labels**2) ** 2), rel=1e-5)
    for wrong in (4, -1, 0.5):
        with pytest.raises(mx.DataError, match="row 1, but needs a label from 0 to 3"):
            model.loss_and_grads(X, [0, wrong, 1, 1, 1], Ordinal())


N, T = (typing.TypeVar(name, bound=mx.Size) for name in "NT")
ONE = typing.Literal[1]
BIAS = mx.ClassWrapper[mx.ArrayGrads[tuple[N]], mx.ClassBias]


def affine(grads):
    class Affine(mx.Layer[tuple[N], tuple[N], grads], abstract=True):
        size: N

        def forward(self, x, scope):
            weight = scope.parameter("weight", (2 * self.size, 1), 1.0)
            return x * weight[0] + scope.parameter("bias", (self.size,), 0.0, mx.GradClass.BIAS)

    return Affine(3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "grads",
    [
        mx.TupleGrads[mx.ArrayGrads[tuple[mx.Plus[N, N], ONE]], BIAS],
        mx.TupleGrads[mx.ArrayGrads[tuple[int, ONE]], BIAS],
        mx.TupleGrads[mx.ArrayGrads[mx.AnyShape], mx.Gradients],
        mx.TupleGrads[mx.ArrayGrads, mx.ClassWrapper],
        mx.TupleGrads[*tuple[typing.Any, ...]],
        mx.Gradients,
    ],
)
def test_a_gradient_type_may_be_exact_or_open(grads):
    assert affine(grads).build(backend="numpy").params.size == 9


@pytest.mark.parametrize(
    "grads",
    [
        mx.NoGrads,
        mx.ArrayGrads[tuple[N]],
        mx.TupleGrads[mx.ArrayGrads[tuple[N, ONE]], BIAS],
        mx.TupleGrads[mx.ArrayGrads[tuple[int]], BIAS],
        mx.TupleGrads[mx.ArrayGrads[tuple[int, ONE]], mx.ArrayGrads[tuple[N]]],
        mx.TupleGrads[mx.ArrayGrads, mx.ClassWrapper[mx.ArrayGrads, mx.ClassActivation]],
    ],
)
def test_a_wrong_gradient_type_gets_a_warning_with_the_right_one(grads):
    with pytest.warns(UserWarning, match="Affine") as caught:
        affine(grads).build(backend="numpy")
    assert str(caught[0].message).partition("write ")[2] == (
        "mx.TupleGrads[mx.ArrayGrads[tuple[int, Literal[1]]], "
        "mx.ClassWrapper[mx.ArrayGrads[tuple[N]], mx.ClassBias]]"
    )


def test_a_declared_size_from_the_input_is_checked():
    class Summed(mx.Layer[tuple[T, N], tuple[N], mx.NoGrads], abstract=True):
        def forward(self, x, scope):
            return ops.sum(x, -1)

    with pytest.raises(mx.ShapeError, match=r"declared to give shape \(3,\).* gives \(5,\)"):
        mx.Input(5, 3) >> Summed()

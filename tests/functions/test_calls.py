"""Arguments, results and random numbers of compiled functions, and mistakes in them."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidx as mx
from minidx import ops

X = np.random.default_rng(0).normal(size=(6, 3))


def test_each_kind_of_argument_and_result(backend):
    def f(pair, scale, squares, name, nothing):
        x, k = pair
        y = scale * (x**2 if squares else x)
        assert (name, nothing, k.dtype) == ("a", None, "int32")
        return y, (ops.batch_sum(y), ops.batch_mean(ops.sum(y))), k, ops.take(x, k), None, 2

    k = np.array([0, 2, 1, 1, 0, 2**24 + 1])
    compiled = mx.compile(f, dtype="float64", backend=backend)
    for scale in (2, 0.5, np.float32(3)):
        y, (total, mean), same, taken, nothing, two = compiled((X, k), scale, True, "a", None)
        np.testing.assert_allclose(y, scale * X**2)
        np.testing.assert_allclose(total, y.sum(0))
        assert type(mean) is float
        assert mean == pytest.approx(y.sum(1).mean())
        assert (same.tolist(), nothing, two) == (k.tolist(), None, 2)
        np.testing.assert_array_equal(taken[:5], X[range(5), k[:5]])


def test_it_is_traced_once_for_each_combination_of_shapes_and_flags():
    traces = []

    @mx.compile
    def f(x, scale, flag=False):
        traces.append((x.shape, flag))
        return x * scale

    for x, scale in ((X, 1), (X[:2], 2.5), (X.tolist(), 0), (np.float32(X), True + 1), (X, 7)):
        np.testing.assert_allclose(f(x, scale), np.multiply(x, scale), rtol=1e-6)
    (
        f(X[:, :2], 1),
        f(X, 1, True),
        f(X, 2, True),
        f(X, flag=False, scale=3),
        f(X, flag=False, scale=4),
    )
    assert traces == [((3,), False), ((2,), False), ((3,), True), ((3,), False)]


def test_results_are_never_overwritten_and_large_batches_go_in_pieces():
    f = mx.compile(lambda x: (x + 1, ops.batch_sum(x)))
    first, _ = f(X), f(X * 0)
    np.testing.assert_allclose(first[0], X + 1, rtol=1e-6)
    np.testing.assert_allclose(first[1], X.sum(0), rtol=1e-5)
    large = np.random.default_rng(0).random((400_000, 3))
    np.testing.assert_allclose(f(large)[1], large.sum(0), rtol=1e-3)
    np.testing.assert_allclose(mx.compile(lambda x, s: x * s)(large, 2), 2 * large, rtol=1e-6)


def test_a_function_without_arrays_or_results(backend):
    assert mx.compile(lambda a, b: a * b + 1, backend=backend)(2, 3) == 7
    assert mx.compile(lambda x: None, backend=backend)(X) is None


def test_a_compiled_function_inside_another_and_as_a_method():
    class Scaler:
        def __init__(self, seed):
            self.model = mx.Linear(3, 1).build(seed)

        @mx.compile
        def twice(self, x):
            return 2 * self.model(x)

    a, b = Scaler(0), Scaler(1)
    both = mx.compile(lambda x: a.twice(x) + b.twice(x))
    np.testing.assert_allclose(both(X), 2 * (a.model(X) + b.model(X)), rtol=1e-5)
    np.testing.assert_allclose(b.twice(X), 2 * b.model(X), rtol=1e-6)


def test_methods_with_super_copies_and_new_attributes():
    class Base:
        model = None

        @mx.compile
        def f(self, x):
            return sum(self.model(x) for _ in "a")

    class Child(Base):
        def f(self, x):
            return super().f(x) * 10

    a = Child()
    for owner, seed in ((a, 0), (a, 1), (None, 2)):
        owner = owner or copy.copy(a)
        owner.model = mx.Linear(3, 1).build(seed)
        for _ in range(2):
            np.testing.assert_allclose(owner.f(X), 10 * owner.model(X), rtol=1e-6)


def test_a_gradient_by_a_number_through_the_batchs_mean():
    assert mx.compile(lambda x, k: ops.grad(ops.batch_mean(x[0] * k**2), k))(X, 3) == pytest.approx(
        6 * X[:, 0].mean()
    )


def test_a_value_too_large_for_a_narrower_container():
    narrow = mx.ArrayGrads(np.ones(2, np.float32))
    with pytest.raises(mx.DivergenceError):
        mx.compile(lambda: narrow.scale(1e60), dtype="float64")()
    assert narrow.array.tolist() == [1, 1]


def test_threads_share_a_function():
    total = mx.Gradients.of(np.zeros(3))

    @mx.compile(dtype="float64")
    def add(x):
        total.array += ops.batch_sum(x)

    double = mx.compile(lambda x: 2 * x)

    def work(k):
        add(np.ones((2, 3)))
        return double(np.full((500, 3), k, np.float32)).mean()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(400))) == [2 * k for k in range(400)]
    assert total.array.tolist() == [800] * 3


class TestRandomNumbers:
    ROWS = np.zeros(20_000)

    def test_their_distributions(self, backend):
        logits = ops.constant([0, math.log(3), -np.inf, math.log(4)])
        draw = mx.compile(
            lambda _: (ops.normal((2,)), ops.uniform(), ops.categorical(logits)), backend=backend
        )
        normal, uniform, classes = draw(self.ROWS)
        np.testing.assert_allclose(np.cov(normal.T), np.eye(2), atol=0.04)
        assert np.mean(normal**4) == pytest.approx(3, abs=0.15)
        np.testing.assert_allclose(np.histogram(uniform, 4, (0, 1))[0] / 5000, 1, atol=0.06)
        np.testing.assert_allclose(
            np.bincount(classes) / 20_000, [1 / 8, 3 / 8, 0, 1 / 2], atol=0.015
        )
        assert 2 not in classes
        assert abs(np.corrcoef(uniform, draw(self.ROWS)[1])[0, 1]) < 0.03

    def test_they_are_seeded_and_the_same_on_every_back_end(self, backend):
        def draws(**options):
            f = mx.compile(lambda _: (ops.uniform((2,)), ops.uniform((2,), shared=True)), **options)
            return [f(X) for _ in range(3)]

        np.testing.assert_equal(draws(backend=backend), draws(backend="numpy"))
        assert [shared.shape for _, shared in draws()] == [(2,)] * 3
        assert len({shared[0] for seed in (0, 1) for _, shared in draws(seed=seed)}) == 6

    def test_each_step_of_a_scan_draws_anew(self, backend):
        def walk(steps, move):
            return ops.scan(
                lambda s, _: (s + move(), s), ops.constant(0), ops.constant([0] * steps)
            )[0]

        f = mx.compile(
            lambda _: (walk(25, ops.normal), walk(4, lambda: walk(3, ops.normal))), backend=backend
        )
        flat, nested = f(self.ROWS[:5000])
        assert (flat.var(), nested.var()) == pytest.approx((25, 12), rel=0.08)

    def test_no_class_is_drawn_from_nan(self):
        assert mx.compile(ops.categorical)([[np.nan, 0], [-np.inf, -np.inf]]).tolist() == [-1, -1]


MODEL, WIDE = mx.Linear(3, 1).build(), mx.Linear(3, 1).build(dtype="float64")
TRAINER = mx.Trainer(MODEL, optimizer=mx.SGD(0.1))
OTHER, KEPT = mx.Linear(3, 1).build(), []
mx.compile(KEPT.append)(X)


def with_if(x):
    return x if x[0] > 0 else -x


def storing_in_a_scan(x):
    return ops.scan(lambda s, v: (s, TRAINER.minimize(MODEL(x) * v)), x[0], x)


def assigning(x):
    global AVERAGE
    AVERAGE = AVERAGE + MODEL.params


def through_leaves(x):
    for _, array, _ in MODEL.params.leaves():
        array *= 2


AVERAGE, FIXED = MODEL.params.copy(), mx.ArrayGrads(np.broadcast_to(1.0, 3))
MISTAKES = [
    (assigning, mx.ConfigError, "assigns to 'AVERAGE'"),
    (through_leaves, mx.ConfigError, "can't change a container"),
    (lambda x: x if x[0] == 1 else -x, mx.ConfigError, "use ops.equal"),
    (lambda x: copy.deepcopy(MODEL.params), mx.ConfigError, "its copy"),
    (lambda x: mx.ArrayGrads(np.ones(3)).scale(2), mx.ConfigError, "made inside"),
    (lambda x: FIXED.scale(2), mx.ConfigError, "read-only"),
    (with_if, mx.ConfigError, r"use ops.where.*\n.*line \d+: return x if x\[0\] > 0 else -x"),
    (lambda x: math.sqrt(x[0]), mx.ConfigError, "minidx.ops in place of math"),
    (lambda x: MODEL(x) + WIDE(x), mx.ConfigError, r'one dtype.*model.to\(dtype="float32"\)'),
    (lambda x: MODEL.params.merge(WIDE.params, 0.5), mx.ConfigError, "one dtype"),
    (lambda x: x + KEPT[0], mx.ConfigError, r"kept from another trace.*\n.*x \+ KEPT"),
    (lambda x: KEPT[0] * 2, mx.ConfigError, "kept from another trace"),
    (lambda x: MODEL(x[:2]), mx.ShapeError, r"shape \(2,\) in each row.*\n.*MODEL\(x\[:2\]\)"),
    (lambda x: TRAINER.minimize(OTHER(x)), mx.ConfigError, "doesn't depend on any trainable"),
    (lambda x: TRAINER.minimize(MODEL(x) * x), mx.ShapeError, "take its ops.mean"),
    (lambda x: TRAINER.apply(ops.grad(MODEL(x), MODEL.params)), mx.ConfigError, "differ by row"),
    (lambda x: MODEL.params.scale(x[0]), mx.ConfigError, "differs by row"),
    (lambda x: ops.grad(OTHER(x), MODEL.params), mx.ConfigError, "not computed from this"),
    (lambda x: TRAINER.step(x, x[0]), mx.ConfigError, "trainer.minimize"),
    (storing_in_a_scan, mx.ConfigError, "the step of a scan can't change"),
    (lambda x: x * TRAINER.steps, mx.ConfigError, "would run only once"),
    (lambda x: MODEL.state_dict(), mx.ConfigError, "would run only once"),
    (lambda x: list(MODEL.params.iter()), mx.ConfigError, "would run only once"),
    (lambda x: {"y": x}, mx.ConfigError, "not a dict"),
]


@pytest.mark.parametrize(("f", "kind", "message"), MISTAKES)
def test_a_mistake_shows_the_line_and_changes_nothing(f, kind, message):
    before = MODEL.params.copy()
    with pytest.raises(kind, match=message) as caught:
        mx.compile(f)(X)
    assert f"at {__file__}, line " in str(caught.value)
    assert (MODEL.params, AVERAGE, TRAINER.steps) == (before, before, 0)


def test_bad_arguments():
    add = mx.compile(lambda state, action: state + action)
    with pytest.raises(mx.DataError, match=r"state has 6 rows but action has 2.*\n.*add\(X, X"):
        add(X, X[:2])
    for value, message in (
        ({}, "action is a dict"),
        (X[:0], "action is empty"),
        (KEPT[0], "is a tensor"),
    ):
        with pytest.raises(mx.MinidxError, match=message):
            add(X, value)
    with pytest.raises(mx.DataError, match="action has 4294967296 in row 0"):
        add(X, np.full(6, 2**32))
    with pytest.raises(mx.ConfigError, match="one backend, numpy, but this model has native"):
        mx.compile(lambda x: MODEL(x), backend="numpy")(X)
    with pytest.raises(mx.ConfigError, match="only inside a function under"):
        TRAINER.minimize(1.0)
    with pytest.raises(mx.ConfigError, match=r"trainer\.minimize"):
        TRAINER.fit(X, X[:, 0])

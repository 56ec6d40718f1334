"""Inside a compiled function, models, trainers and containers do what they do outside."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from minidx.compiler.loops.lowering import lower
from minidx.shapes.nested import leaves, map_leaves
from tests.layer_table import ready_model, rows_for
from tools.stages import program_in

MLP = mx.Linear(3, 5) >> mx.Tanh() >> mx.Linear(5, 2)
NORMED = mx.Linear(3, 4) >> mx.BatchNorm(4) >> mx.Tanh() >> mx.Linear(4, 2)
NETS = {
    "dense": MLP,
    "frozen": mx.Frozen(mx.Linear(3, 3)) >> mx.LayerNorm(3) >> mx.Concat(mx.Parameter(1), MLP),
    "scaled": mx.Standardize(3) >> NORMED >> mx.Unstandardize(2),
    "convolution": mx.Input(2, 6)
    >> mx.Conv1d(2, 3, 3, padding=1)
    >> mx.MaxPool1d(2)
    >> mx.Flatten(),
    "recurrent": mx.Input(4, 2) >> mx.GRU(2, 3) >> mx.Last(),
    "embedding": mx.Input(3) >> mx.Embedding(6, 2) >> mx.Flatten() >> mx.Tanh(),
    "tuple": mx.Input((3,), (2,)) >> mx.Parallel(MLP, mx.Linear(2, 2)) >> mx.Multiply(),
}
X, Y = rows_for(MLP.build(), 5)


def built(net, backend="native", seed=0, dtype="float64"):
    model = ready_model(net, backend=backend, dtype=dtype)
    model.params.scale(1 + seed / 4)
    return model


def close(found, expected):
    for a, b in zip(*(leaves(map_arrays(v)) for v in (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-10)


def map_arrays(value):
    if isinstance(value, mx.Gradients):
        return value.to_vector()
    if isinstance(value, dict):
        return tuple(value.values())
    return tuple(map(map_arrays, value)) if isinstance(value, tuple) else value


def row(x, k):
    return map_leaves(lambda a: a[k], x)


@pytest.mark.parametrize("name", NETS)
class TestEachKindOfNet:
    def test_on_rows_on_a_shared_sample_and_on_several_samples_a_row(self, name, backend):
        model = built(NETS[name], backend)
        x, _ = rows_for(model, 6)
        stacked = map_leaves(lambda a: a.reshape(2, 3, *a.shape[1:]), x)
        close(mx.compile(lambda x: model(x))(x), model(x))
        close(mx.compile(lambda: (model(row(x, 1)), model(x)))(), (model(x)[1], model(x)))
        close(mx.compile(lambda x: model(x))(stacked), model(x).reshape(2, 3, -1))

    def test_each_rows_gradient_and_each_rows_parameters(self, name, backend):
        model = built(NETS[name], backend)
        x, _ = rows_for(model, 3)

        @mx.compile
        def f(x):
            y = ops.sum(model(x))
            grads = ops.grad(y, model.params)
            slope = ops.jvp(y, model.params, grads)
            return grads, grads.norm(), slope, model(x, params=model.params - 0.1 * grads)

        grads, norms, slopes, stepped = f(x)
        for k in range(3):
            _, own = model.backprop(row(x, k), np.ones(model.output_shape))
            close(
                tuple(leaf.array[k] for leaf in grads.leaves()),
                tuple(leaf.array for leaf in own.leaves()),
            )
            close((norms[k], slopes[k]), (own.norm(), own.dot(own)))
            close(stepped[k], model(row(x, k), params=model.params - 0.1 * own))

    def test_inside_the_step_of_a_scan(self, name):
        if name == "embedding":
            pytest.skip("a step can't look up indices")
        model = built(NETS[name])
        x, _ = rows_for(model, 6)
        stacked = map_leaves(lambda a: a.reshape(2, 3, *a.shape[1:]), x)

        @mx.compile
        def f(xs):
            total, ys = ops.scan(
                lambda s, x: (s + ops.sum(model(x)), model(x)), ops.constant(0), xs
            )
            return ys, ops.grad(ops.batch_sum(total), model.params)

        close(
            f(stacked), (model(x).reshape(2, 3, -1), model.backprop(x, np.ones_like(model(x)))[1])
        )

    def test_the_other_methods(self, name):
        model = built(NETS[name])
        x, y = rows_for(model, 4)

        def f(x, y, w):
            with_grads = model.loss_and_grads(x, y, mx.Huber(), sample_weight=w)
            return with_grads, model.backprop(x, y), model.jacobian(x), model.jacobian(x, "params")

        close(mx.compile(f)(x, y, np.arange(4.0)), f(x, y, np.arange(4.0)))


def test_params_outside_leaves_the_model_and_checks_the_structure():
    model, other = built(MLP), built(MLP, seed=1)
    before = model(X)
    for params in (other.params, copy.deepcopy(other.params)):
        for x in (X, X[0], X):
            close(model(x, params=params), other(x))
    close(model(X), before)
    with pytest.raises(mx.ShapeError, match="structures differ"):
        model(X, params=other.params[0])


def test_a_shared_sample_is_computed_once():
    trunk = built(MLP)
    f = mx.compile(lambda x: x[:2] * trunk(X))
    f(X)
    products = [
        node for node in program_in(f._function).nodes() if type(node.op).__name__ == "Contract"
    ]
    assert [node.batched for node in products] == [False, False]


@pytest.mark.parametrize(
    "optimizer", [mx.Adam(mx.StepDecay(0.1, 0.5, 2)), mx.TrainParams(0.1).momentum(0.5)], ids=repr
)
@pytest.mark.parametrize(
    "net",
    [NORMED >> mx.Dropout(0.3), mx.Input(2) >> mx.Embedding(9, 2, 0, sparse=True) >> mx.Flatten()],
    ids=["dropout", "sparse"],
)
def test_effects_happen_in_order(net, optimizer, backend):
    if "Embedding" in repr(net) and not isinstance(optimizer, mx.Adam):
        optimizer = mx.Adagrad(0.1)

    def run(wrap):
        model, target = built(net, backend), built(net, backend, 1)
        trainer, average = mx.Trainer(model, mx.MSE(), optimizer, seed=3), model.params.zeros_like()

        def f(x, y, rate):
            before = model(x)
            first = trainer.step(x, y)
            target.params.merge(model.params, rate)
            second = trainer.step(x, target(x) + model(x))
            loss, grads = model.loss_and_grads(x, y, mx.L1(), seed=5)
            trainer.apply(sum([grads, grads / 4]), loss)
            average.add(model.params.map(lambda a, b: a * b, target.params))
            return before, first, second, model(x), target.params.cosine_similarity(average)

        f, found = wrap(f), []
        for k in range(3):
            found.append(f(*rows_for(model, 4, seed=k), 0.1 * k))
            model.params.scale(0.9)
            trainer.step(*rows_for(model, 2))
        return tuple(found), model.state_dict(), target.params, average, trainer.steps

    close(run(mx.compile), run(lambda f: f))


def test_minimize_is_a_step_and_stores_the_statistics_of_the_passes_that_it_used(backend):
    model, twin, other = built(NORMED, backend), built(NORMED, backend), built(NORMED, backend)
    trainer, by_steps = (
        mx.Trainer(model, optimizer=mx.Adam(0.1)),
        mx.Trainer(twin, mx.MSE(), mx.Adam(0.1)),
    )
    untouched = other.state_dict()

    @mx.compile
    def f(x, y):
        unused = model(x + 9, training=True)
        return trainer.minimize(
            mx.MSE()(model(x, training=True), y) + 0 * other(x, training=True)[0]
        ), unused

    for _ in range(3):
        close(f(X, Y)[0], by_steps.step(X, Y))
    close((model.state_dict(), other.state_dict()), (twin.state_dict(), untouched))


def test_a_loss_from_before_an_update_has_the_gradient_at_its_own_weights():
    model, twin = built(MLP), built(MLP)
    trainer, by_hand = (mx.Trainer(m, optimizer=mx.SGD(0.1)) for m in (model, twin))

    @mx.compile
    def f(x, y):
        first, second = mx.MSE()(model(x), y), mx.L1()(model(x), y)
        trainer.minimize(first)
        trainer.minimize(second)

    f(X, Y)
    for _, grads in [twin.loss_and_grads(X, Y, loss) for loss in (mx.MSE(), mx.L1())]:
        by_hand.apply(grads)
    close(model.params, twin.params)


def test_a_loss_gives_rows_whose_mean_is_the_trainers():
    model, labels = built(MLP), np.array([0, 1, 1, 1, 0])
    loss = mx.CrossEntropy(weight=(1, 5))
    f = mx.compile(lambda x, y: loss(model(x), y))
    for y in (labels, labels.astype(float), np.eye(2)[labels]):
        close(f(X, y).mean(), model.loss_and_grads(X, y, loss)[0])
    with pytest.raises(mx.DataError, match="y has 2 in row 1"):
        f(X, labels * 2)
    assert np.isnan(f(X, labels / 2)).any()


def test_indices_are_checked_or_give_nan(backend):
    model = built(mx.Input(2) >> mx.Embedding(4, 1), backend)
    direct, shifted = mx.compile(lambda i: model(i)), mx.compile(lambda i: model(i + 1))
    close(shifted([[0, 2]]), direct([[1, 3]]))
    direct(np.array([[1, 3]]))
    with pytest.raises(mx.DataError, match="i has 4 in row 0, column 1"):
        direct(np.array([[1, 4]]))
    assert np.isnan(shifted([[0, 2], [0, 3]])).any((1, 2)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("y", "weight", "message"),
    [(-1, 1, "not from 0 to 1"), (1, -1, "negative"), (1, 0, "zero in every")],
)
def test_a_step_inside_checks_its_data(y, weight, message):
    trainer = mx.Trainer(built(MLP), mx.BCEWithLogits(), mx.SGD())
    with pytest.raises(mx.DataError, match=message):
        mx.compile(lambda x, y, w: trainer.step(x, y, sample_weight=w))(X, 0 * Y + y, weight)
    assert trainer.steps == 0


def test_a_frames_columns_are_checked():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=[*"abc"])
    mx.Trainer(model := built(MLP), mx.MSE(), mx.SGD()).fit(frame, Y)
    f = mx.compile(lambda x: model(x))
    close(f(frame), model(X))
    with pytest.raises(mx.DataError, match="another order"):
        f(frame[[*"cba"]])


def test_threads_share_a_trainer_between_functions(backend):
    def run(workers):
        trainer = mx.Trainer(built(MLP, backend), mx.MSE(), mx.Adam(0.01))
        calls = [mx.compile(lambda x, y: trainer.step(x, y)), trainer.step] * 60
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda call: call(X, Y), calls))
        return trainer.model.params, trainer.steps

    close(run(4), run(1))


def test_changes_between_calls_count():
    model = built(MLP)
    trainer = mx.Trainer(model, optimizer=mx.SGD(0))
    f = mx.compile(lambda x: trainer.minimize(model(x)[0] ** 2))
    assert f(X) == f(X)
    trainer.optimizer = mx.SGD(0.01, 0.9)
    assert f(X) > f(X)
    model.params.scale(0)
    assert f(X) == 0
    model = built(MLP, seed=1)
    trainer = mx.Trainer(model, optimizer=mx.SGD(0))
    close(f(X), np.mean(model(X)[:, 0] ** 2))


def test_unset_statistics_are_an_error_until_they_are_set():
    model = (mx.Standardize(3) >> MLP).build()
    f, unset = mx.compile(lambda x: model(x)), model.state_dict()
    for _ in range(2):
        with pytest.raises(mx.ConfigError, match="update_statistics"):
            f(X)
        model.update_statistics(X)
        np.testing.assert_array_equal(f(X), model(X))
        model.load_state_dict(unset)


@pytest.mark.parametrize(
    ("y", "share", "factor", "kind", "message"),
    [
        (np.nan, 0.5, 1, mx.DivergenceError, "has a loss of nan"),
        (0, 1.5, 1, mx.ConfigError, "weight from 0 to 1, not 1.5"),
        (0, 0.5, np.inf, mx.DivergenceError, "in a container, so it changed nothing"),
    ],
)
def test_effects_happen_all_or_none(y, share, factor, kind, message, backend):
    first, second, target = (built(NORMED, backend, k, "float32") for k in range(3))
    trainers = [mx.Trainer(model, mx.MSE(), mx.Adam()) for model in (first, second)]
    precise = mx.Gradients.of(np.full(2, 0.1))

    @mx.compile
    def f(x, y, share, factor):
        trainers[0].step(x, x[:2])
        target.params.merge(first.params, share)
        precise.scale(factor)
        trainers[1].step(x, x[:2] + y)
        return ops.uniform()

    def state():
        kept = [trainer.__getstate__()[3:] for trainer in trainers]
        return kept, [m.state_dict() for m in (first, second, target)], precise.array.copy()

    before = state()
    with pytest.raises(kind, match=message):
        f(X, y, share, factor)
    np.testing.assert_equal(state(), before)
    np.testing.assert_equal(f(X, 0, 0.5, 1), mx.compile(lambda _: ops.uniform())(X))


def test_containers_as_arguments_and_results():
    model = built(MLP)
    f = mx.compile(lambda a, b: (a + 2 * b, a[0] * a.dot(b), a.to_vector()), dtype="float64")
    for other in (model.params * 3, copy.deepcopy(model.params)):
        total, part, vector = f(model.params, other)
        assert type(total[0][1]) is mx.ClassWrapper
        close((total, part), (model.params + 2 * other, model.params[0] * model.params.dot(other)))
        close(vector, model.params)
    with pytest.raises(mx.ConfigError, match="passed as an argument"):
        mx.compile(lambda a: a.scale(2))(model.params)


def test_a_zero_container_has_a_cosine_and_a_norm_of_zero_with_finite_gradients():
    zero, model = built(MLP), built(MLP)
    zero.params.scale(0)

    @mx.compile
    def f():
        y = zero.params.cosine_similarity(model.params) + zero.params.norm()
        return y, ops.grad(y, zero.params).norm()

    assert f() == (0, 0)


def test_overlapping_containers_are_refused():
    model = built(MLP)
    half = mx.ArrayGrads(model.params[0][0].array[:2])
    with pytest.raises(mx.ConfigError, match="overlaps"):
        mx.compile(lambda x: (half.scale(2), model(x)))(X)


def test_a_second_derivative_that_is_rightly_zero():
    model = built(mx.Linear(3, 1))
    f = mx.compile(lambda x: ops.grad(ops.grad(model(x), model.params).norm(), model.params).norm())
    assert not f(X).any()


def test_clipping_each_row_holds_no_matrix_for_each_row():
    model = (mx.Linear(40, 50) >> mx.ReLU() >> mx.Linear(50, 30)).build()
    trainer = mx.Trainer(model, optimizer=mx.SGD(0.1))

    @mx.compile
    def f(x):
        grads = ops.grad(ops.sum(model(x)), model.params)
        trainer.apply((grads / ops.maximum(grads.norm(), 1)).map(ops.batch_mean))

    f(np.ones((4, 40)))
    written = [access.buffer for nest in lower(program_in(f._function)) for access in nest.writes]
    assert max(buffer.size for buffer in written if buffer.batched) == 50


def test_a_model_is_freed_without_a_collection():
    gc.disable()
    try:
        trainer = mx.Trainer(built(NORMED), mx.MSE(), mx.Adam())
        trainer.fit(X, Y, validation=0.4), trainer.step(X, Y), trainer.model(X), trainer.model(X[0])
        weights = weakref.ref(trainer.model._engine.arenas["params"])
        del trainer
        assert weights() is None
    finally:
        gc.enable()

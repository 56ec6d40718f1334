"""`fit`, `save`, `restore` and pickles of compiled functions."""

import pickle

import cloudpickle
import joblib
import numpy as np
import pytest

import minidx as mx
from minidx import ops

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(50, 3)), RNG.normal(size=(50, 2))


class Setup:
    """A derived model with statistics, dropout, a target net, a container and random numbers."""

    def __init__(self, backend="native", width=4, optimizer=mx.Adam):
        net = mx.Standardize(3) >> mx.Linear(3, width) >> mx.BatchNorm(width) >> mx.Dropout(0.2)
        self.model = model = (net >> mx.Linear(width, 2)).build(backend=backend)
        self.target, self.average = target, average = model.to(), model.params.zeros_like()
        self.trainer = trainer = mx.Trainer(model, optimizer=optimizer(0.01))

        def update(x, y, rate, merges=True):
            output = model(x + 0.1 * ops.normal((3,)), training=True)
            loss = trainer.minimize(ops.mean((output - y) ** 2))
            if merges:
                target.params.merge(model.params, rate)
            else:
                average.add(model.params)
            return loss, output

        self.update = mx.compile(update, seed=4)

    def ready(self):
        self.model.update_statistics(X)
        return self

    def state(self):
        arrays = [self.target.params.to_vector(), self.average.to_vector()]
        return self.model.state_dict(), arrays, self.trainer.__getstate__()[2:]


def test_fit_is_a_loop_of_calls(backend):
    fitted, called = Setup(backend).ready(), Setup(backend).ready()
    history = fitted.update.fit(X, Y, 0.1, epochs=2, batch_size=20, shuffle=False)
    losses = [called.update(X[k : k + 20], Y[k : k + 20], 0.1)[0] for k in [0, 20, 40] * 2]
    np.testing.assert_allclose(
        history.loss, np.reshape(losses, (2, 3)) @ [0.4, 0.4, 0.2], rtol=1e-5
    )
    np.testing.assert_allclose(*(s.target.params.to_vector() for s in (fitted, called)), atol=1e-4)
    assert fitted.trainer.steps == 6


def test_fit_shuffles_every_row_once_and_calls_on_epoch():
    seen = mx.Gradients.of(np.zeros(10))

    @mx.compile
    def count(k):
        seen.array += ops.batch_sum(ops.one_hot(k, 10))
        return ops.batch_sum(k * (seen.array[0] < 1))

    history = count.fit(np.arange(10), epochs=9, batch_size=3, on_epoch=lambda h: len(h.loss) == 4)
    assert (seen.array.tolist(), history.stopped_early) == ([4] * 10, True)
    assert history.loss[0] > 0  # 0 did not come in the first batch


def test_clocks_at_different_steps_cross_their_windows():
    def run(fits):
        models = [mx.Linear(3, 1).build(k, dtype="float64") for k in range(2)]
        a, b = (mx.Trainer(m, mx.MSE(), mx.SGD(mx.CosineDecay(1e-3, 0, 9000))) for m in models)
        b.fit(X, Y[:, 0], epochs=7, batch_size=1)
        f = mx.compile(lambda x, y: a.step(x, y) + a.step(x, y) + b.step(x, y))
        if fits:
            f.fit(X, Y[:, 0], epochs=80, batch_size=1, shuffle=False)
        for k in range(0 if fits else 4000):
            f(X[k % 50][None], Y[k % 50, :1])
        return [model.params for model in models], a.steps, b.steps

    assert run(True) == run(False)


def test_fit_stops_at_the_step_that_diverges():
    setup, y = Setup().ready(), Y.copy()
    y[33] = np.inf
    with pytest.raises(mx.DivergenceError, match="step 6 has a loss of inf"):
        setup.update.fit(X, y, 0.1, batch_size=5, shuffle=False)
    assert setup.trainer.steps == 6


def test_restore_before_the_first_call_resumes_bit_for_bit(backend, tmp_path):
    def go_on(setup):
        history = setup.update.fit(X, Y, 0.2, epochs=2, batch_size=16)
        return history.loss, setup.update(X, Y, 0.3, merges=False), setup.state()

    first, second = Setup(backend).ready(), Setup(backend)
    first.trainer.optimizer = mx.Adam(0.02, amsgrad=True)
    go_on(first)
    first.update.save(tmp_path / "state")
    second.update.restore(tmp_path / "state")
    second.update.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "state").read_bytes()
    np.testing.assert_equal(go_on(second), go_on(first))


def test_checkpoints_resume_within_an_epoch_and_a_record_is_kept(tmp_path):
    unbroken, resumed = Setup().ready(), Setup()
    options = {"checkpoints": mx.Checkpoints(tmp_path / "run", 7, keep=9), "batch_size": 10}
    record = mx.Recording(tmp_path / "record", 5, weights_every=10)
    history = unbroken.update.fit(X, Y, 0.1, epochs=3, record=record, **options)
    resumed.update.restore(tmp_path / "run" / "step-000000007.safetensors")
    assert resumed.update.fit(X, Y, 0.1, epochs=2, batch_size=10).loss == history.loss[1:]
    np.testing.assert_equal(resumed.state(), unbroken.state())
    resumed.update.restore(tmp_path / "run")
    assert resumed.trainer.steps == 15
    log = mx.read_record(tmp_path / "record")
    assert [line.loss for line in log.epochs] == history.loss
    assert [line.loss for line in log.steps] == pytest.approx(history.loss)
    assert [snapshot.step for snapshot in log.snapshots] == [0, 10, 15]


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    saved = Setup().ready()
    with pytest.raises(mx.ConfigError, match="call it first"):
        saved.update.save(tmp_path / "state")
    saved.update(X, Y, 0.1)
    saved.update.save(tmp_path / "state")
    saved.trainer.save(tmp_path / "trainer")
    for setup, name, message in (
        (Setup(width=5), "state", "has shape"),
        (Setup(optimizer=mx.SGD), "state", "has Adam"),
        (Setup(), "trainer", "holds a model"),
    ):
        before = setup.state()
        with pytest.raises(mx.CheckpointError, match=message):
            setup.update.restore(tmp_path / name)
        np.testing.assert_equal(setup.state(), before)
    with pytest.raises(mx.CheckpointError, match="from another function"):
        mx.compile(lambda x, y, rate: saved.model(x)).restore(tmp_path / "state")
    with pytest.raises(mx.CheckpointError, match="read it with its restore"):
        mx.Trainer.load(tmp_path / "state")
    assert mx.Trainer.load(tmp_path / "trainer").loss is None


def test_restore_refuses_other_layers_another_order_and_state_that_the_file_lacks(tmp_path):
    a, b = ((mx.Linear(3, 1) >> mx.Tanh()).build(seed) for seed in (0, 1))
    other, trainer = (mx.Linear(3, 1) >> mx.ReLU()).build(), mx.Trainer(a, optimizer=mx.Adam())
    saved = mx.compile(lambda x, learns: trainer.minimize(a(x)) if learns else a(x) - b(x))
    saved(X, False)
    saved.save(tmp_path / "state")
    saved(X, True)
    for f, message in (
        (saved, "only the function has 'trainer 0"),
        (mx.compile(lambda x, _: -b(x) + a(x)), "another order"),
        (mx.compile(lambda x, _: other(x) - b(x)), "has the layers Linear, Tanh"),
        (mx.compile(lambda x: a(x) - b(x)), "other arguments"),
    ):
        with pytest.raises(mx.CheckpointError, match=message):
            f.restore(tmp_path / "state")


def test_a_view_of_a_models_parameters_is_not_pickled_apart_from_it():
    first = (model := mx.Linear(3, 1).build()).params[0]
    with pytest.raises(mx.ConfigError, match="'first' holds a model's parameters"):
        cloudpickle.dumps(mx.compile(lambda x: model(x) * first.norm()))


def residual_update():
    model = (mx.Linear(3, 4) >> mx.Tanh() >> mx.Linear(4, 1)).build()
    slope = model.derive(lambda net, x: ops.grad(net(x), x))
    trainer = mx.Trainer(slope, optimizer=mx.Adam(0.1))
    return mx.compile(
        lambda x: (trainer.minimize(ops.sum((slope(x) - ops.normal()) ** 2)), model(x))
    )


def test_a_derived_model_is_saved_and_goes_to_a_worker(tmp_path):
    update, restored = residual_update(), residual_update()
    update(X)
    update.save(tmp_path / "state")
    restored.restore(tmp_path / "state")
    sent = joblib.Parallel(2)(joblib.delayed(lambda f: [f(X), f(X)])(update) for _ in "ab")
    expected = [update(X), update(X)]
    np.testing.assert_equal([[restored(X), restored(X)], *sent], [expected] * 3)


class Learner:
    def __init__(self):
        self.trainer = mx.Trainer(mx.Linear(3, 1).build(), optimizer=mx.Adam(0.1))

    @mx.compile
    def update(self, x):
        return self.trainer.minimize((self.trainer.model(x) - ops.normal()) ** 2)


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_an_object_with_a_compiled_method_is_pickled(pickler):
    learner = Learner()
    learner.update(X)
    copy, method = (pickle.loads(pickler.dumps(x)) for x in (learner, learner.update))
    assert [copy.update(X), method(X)] == [learner.update(X)] * 2
    assert copy.trainer.steps == learner.trainer.steps == 2

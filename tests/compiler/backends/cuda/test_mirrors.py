"""During `fit` the weights stay on the device, and Python sees the latest whenever it looks."""

import sys

import numpy as np
import pytest

import minidx as mx
from minidx.functions import arrays
from tests.compiler.backends.cuda.emulator import DEVICE_TO_HOST, HOST_TO_DEVICE
from tests.layer_table import rows_for

NET = mx.Linear(300, 40)


def trainer_on(backend, rate=0.01):
    return mx.Trainer(NET.build(backend=backend, dtype="float64"), mx.MSE(), mx.Adam(rate))


X, Y = rows_for(trainer_on("numpy").model, 40)


def weights(trainer):
    return trainer.model.params.to_vector()


def assert_as_on_numpy(run):
    """`run(trainer)` gives what it saw. That, and where the run goes from there, must agree."""
    seen = {}
    for backend in ("numpy", "cuda"):
        trainer = trainer_on(backend)
        seen[backend] = [*run(trainer), weights(trainer)]
        trainer.step(X, Y)
        seen[backend].append(weights(trainer))
    for found, expected in zip(seen["cuda"], seen["numpy"], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("x", [X, np.float32(X)], ids=["ready", "to be converted"])
def test_data_weights_and_state_cross_once(x, machine, monkeypatch):
    monkeypatch.setattr(arrays, "PIECE_BYTES", 1000)
    trainer = trainer_on("cuda")
    trainer.fit(x, Y, epochs=5, batch_size=8, validation=(X[:20], Y[:20]))
    large = [kind for kind, size in machine.copies if size > 2000]
    assert large.count(HOST_TO_DEVICE) == 7  # x and y, twice; the weights; Adam's two states
    assert large.count(DEVICE_TO_HOST) == 3


def test_data_that_does_not_fit_goes_in_pieces(machine, monkeypatch):
    monkeypatch.setattr(arrays, "PIECE_BYTES", 1 << 17)
    machine.memory = 4 << 20
    x, y = np.tile(X, (50, 1)), np.tile(Y, (50, 1))
    assert x.nbytes > machine.memory
    assert_as_on_numpy(lambda trainer: trainer.fit(x, y, batch_size=40).loss)


@pytest.fixture(params=["emulator", pytest.param("device", marks=pytest.mark.device)])
def anywhere(request):
    request.getfixturevalue("cuda" if request.param == "device" else "machine")


@pytest.mark.usefixtures("anywhere")
class TestWhatPythonSees:
    def test_on_epoch_reads_and_changes_the_weights(self):
        def run(trainer):
            def halve(history):
                seen.extend([weights(trainer), trainer.model(X)])
                trainer.model.params.assign(weights(trainer) / 2)

            seen = []
            trainer.fit(X, Y, epochs=3, batch_size=16, on_epoch=halve)
            return seen

        assert_as_on_numpy(run)

    def test_a_metric_reads_the_weights(self):
        def run(trainer):
            options = {"validation": 0.2, "metric": lambda outputs, y: weights(trainer).sum()}
            return trainer.fit(X, Y, epochs=2, **options).metric

        assert_as_on_numpy(run)

    def test_a_generator_of_chunks_reads_the_weights(self):
        def run(trainer):
            return trainer.fit((X, Y + weights(trainer).sum()) for _ in range(3)).loss

        assert_as_on_numpy(run)

    def test_early_stopping_brings_back_the_best_weights(self):
        def run(trainer):
            stopping = mx.EarlyStopping(2)
            history = trainer.fit(X, Y, epochs=9, validation=(X, -Y), early_stopping=stopping)
            assert history.stopped_early
            return history.validation_loss

        assert_as_on_numpy(run)

    def test_checkpoints_and_records_hold_the_latest(self, tmp_path):
        def run(trainer):
            folder, path = (tmp_path / f"{trainer.model.backend} {k}" for k in range(2))
            saving, record = mx.Checkpoints(folder, 2), mx.Recording(path, 3, weights_every=2)
            trainer.fit(X, Y, batch_size=8, checkpoints=saving, record=record)
            resumed = mx.Trainer.load(min(folder.iterdir()), backend="numpy")
            resumed.step(X, Y)
            snapshots = mx.read_record(path).snapshots
            return [weights(resumed), *(snapshot.weights["bias"] for snapshot in snapshots)]

        assert_as_on_numpy(run)

    @pytest.mark.parametrize(
        "target", [1e150, 1e200], ids=["an infinite state", "an infinite loss"]
    )
    def test_divergence_leaves_the_last_finite_weights(self, target):
        def run(trainer):
            x, y = X.copy(), Y.copy()
            x[33], y[33] = x[33] * 1e10, target
            with pytest.raises(mx.DivergenceError, match="step 4") as error:
                trainer.fit(x, y, batch_size=8, shuffle=False)
            return [trainer.steps, "state overflow" in str(error.value)]

        assert_as_on_numpy(run)

    def test_ctrl_c_leaves_whole_steps(self, monkeypatch):
        interrupted = trainer_on("cuda")
        run = sys.modules["minidx.compiler.backends.cuda.executable"]._BoundProgram
        one_batch, calls = run._one_batch, iter(range(1000))

        def interrupting(self):
            one_batch(self)
            if next(calls) == 7:
                raise KeyboardInterrupt

        monkeypatch.setattr(run, "_one_batch", interrupting)
        with pytest.raises(KeyboardInterrupt):
            interrupted.fit(X, Y, epochs=2, batch_size=8)
        interrupted.fit(X, Y, epochs=2 - interrupted.epochs, batch_size=8)
        unbroken = trainer_on("cuda")
        unbroken.fit(X, Y, epochs=2, batch_size=8)
        assert weights(interrupted).tobytes() == weights(unbroken).tobytes()

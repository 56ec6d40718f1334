"""Runs that end before their time: by Ctrl-C, or by leaving the finite numbers."""

import itertools
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import minidx as mx
from minidx.functions import effects
from minidx.training import batches
from minidx.training.progress import Progress
from tests.training.runs import X, Y, bits, labelled, new_trainer

TRAINING = (str(Path(batches.__file__).parent), effects.__file__)


def interrupt_at_line(count, work):
    """Raise KeyboardInterrupt before the training code's `count`th line. Gives whether it did."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(TRAINING) else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.parametrize("data", [(X, Y), ([(X[:30], Y[:30]), (X[30:], Y[30:])],)])
def test_an_interrupt_all_through_fit_resumes_bit_for_bit(data):
    rules = {"plateau": mx.Plateau(1, min_delta=9), "early_stopping": mx.EarlyStopping(9)}
    # Wrong labels make the first epoch the best, so that its weights must come back.
    options = {"batch_size": 20, "validation": (X, 2 - Y), **rules}
    trainer = new_trainer("native")
    trainer.fit(*data, epochs=0, **options)
    start = trainer.__getstate__()[3:], trainer.model.state_dict()

    def rewind():
        trainer._run.resume(Progress.from_dict(start[0][0]), start[0][1])
        for traced in trainer._step.traces.values():
            traced.paces.clear()
        trainer.model.load_state_dict(start[1])

    def finish():
        return trainer.fit(*data, epochs=3 - trainer.epochs, **options)

    assert finish().best_epoch == 0
    unbroken, stops = (bits(trainer), trainer.learning_rate), set()
    for count in itertools.count(0, 3):
        rewind()
        if not interrupt_at_line(count, finish):
            break
        stops.add(trainer.steps)
        finish()
        assert (bits(trainer), trainer.learning_rate) == unbroken, count
    assert len(stops) >= 5


def test_an_interrupted_step_is_whole_or_absent():
    def after(steps):
        trainer = new_trainer(net=mx.Linear(4, 3))
        for _ in range(steps):
            trainer.step(X, Y)
        return trainer

    three = bits(after(3))
    for count in itertools.count():
        trainer = after(1)
        if not interrupt_at_line(count, lambda t=trainer: t.step(X, Y)):
            break
        while trainer.steps < 3:
            trainer.step(X, Y)
        assert bits(trainer) == three
    assert count > 20


def test_a_real_ctrl_c_leaves_a_checkpoint_that_resumes(tmp_path):
    (x, y), trainer, unbroken = labelled(20_000), new_trainer("native"), new_trainer("native")
    alarm = threading.Timer(0.01, signal.raise_signal, [signal.SIGINT])
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(
                x,
                y,
                epochs=10**6,
                batch_size=4,
                checkpoints=mx.Checkpoints(tmp_path),
                on_epoch=lambda history: len(history.loss) == 1 and alarm.start(),
            )
    finally:
        signal.signal(signal.SIGINT, earlier)
    resumed = mx.Trainer.load(tmp_path, backend="native")
    assert bits(resumed) == bits(trainer)
    resumed.fit(x, y, batch_size=4)
    unbroken.fit(x, y, epochs=resumed.epochs, batch_size=4)
    assert bits(resumed) == bits(unbroken)


def test_calls_to_the_back_end_are_sized_to_stay_brief(monkeypatch):
    trainer, calls, take = new_trainer(), [], effects.Effects.run

    def noting(self, bound, memory, size, start, stop, *others):
        calls.append(stop - start)
        return take(self, bound, memory, size, start, stop, *others)

    monkeypatch.setattr(effects.Effects, "run", noting)
    monkeypatch.setattr(time, "perf_counter", lambda: trainer.steps * batches.SECONDS_A_CALL / 4.5)
    trainer.fit(X, Y, batch_size=3)
    assert calls == [3, 12, 12, 12, 11]


def test_divergence_names_the_step_and_keeps_the_weights_before_it(backend):
    net, targets = mx.Linear(4, 1), X[:, 0] * 3
    fitted, stepped = (mx.Trainer(net.build(backend=backend), mx.MSE(), mx.SGD(3.0)) for _ in "ab")
    with pytest.raises(mx.DivergenceError) as by_step:
        for row in itertools.cycle(range(0, 50, 2)):
            stepped.step(X[row : row + 2], targets[row : row + 2])
    with pytest.raises(mx.DivergenceError, match="learning rate, 3, may be too high") as by_fit:
        fitted.fit(X, targets, epochs=100, batch_size=2, shuffle=False)
    assert str(by_fit.value).split("for row")[0] == str(by_step.value).split("for row")[0]
    assert f"step {stepped.steps} " in str(by_fit.value)
    assert stepped.steps > 5
    assert bits(fitted) == bits(stepped)
    assert np.isfinite(fitted.model.params.to_vector()).all()


@pytest.mark.parametrize(
    ("size", "message"),
    [(1e30, "finite weights. The first infinity arose"), (1e11, "state overflow")],
)
def test_divergence_from_huge_data(size, message):
    trainer = mx.Trainer(mx.Linear(4, 1).build(backend="numpy"), mx.MSE(), mx.Adam())
    before = bits(trainer)
    with pytest.raises(mx.DivergenceError, match=message):
        trainer.fit(X * size, Y)
    assert bits(trainer) == before
    assert trainer.fit(X, Y, epochs=2).loss[1] < 10


def test_weights_that_were_never_finite_are_blamed():
    trainer = new_trainer(net=mx.Linear(4, 3))
    trainer.model.params[0].array[0, 0] = np.nan
    with pytest.raises(mx.DivergenceError, match="not finite before"):
        trainer.fit(X, Y)

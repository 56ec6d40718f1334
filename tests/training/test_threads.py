"""One stream or trainer in two threads is right, or is refused."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidx as mx


def test_a_stream_takes_whole_blocks_in_turn():
    model = (mx.Input(2, 9) >> mx.Conv1d(2, 32, 1) >> mx.Conv1d(32, 1, 2, padding="causal")).build()
    blocks, stream = np.random.default_rng(0).normal(size=(2, 2, 5000)), model.stream()
    expected = [model.stream()(block)[:, 1:] for block in blocks]
    with ThreadPoolExecutor(2) as pool:
        for k, found in enumerate(pool.map(stream, [*blocks] * 30)):
            np.testing.assert_array_equal(found[:, 1:], expected[k % 2])


def test_steps_from_two_threads_all_count():
    x, y = mx.problems.ax_plus_b(64)
    shared, alone = (mx.Trainer(mx.Linear(3, 1).build(), mx.MSE(), mx.Adam()) for _ in range(2))
    with ThreadPoolExecutor(2) as pool:
        [*pool.map(lambda _: shared.step(x, y), range(200))]
    for _ in range(200):
        alone.step(x, y)
    assert shared.steps == 200
    np.testing.assert_array_equal(shared.model.params.to_vector(), alone.model.params.to_vector())


def test_a_trainer_that_is_fitting_refuses_other_threads(tmp_path):
    x, y = mx.problems.ax_plus_b(64)
    trainer, errors = mx.Trainer(mx.Linear(3, 1).build(), mx.MSE(), mx.Adam()), []

    def intrude():
        for action in (lambda: trainer.fit(x, y), lambda: trainer.save(tmp_path / "other")):
            with pytest.raises(mx.ConfigError, match="another thread is fitting") as caught:
                action()
            errors.append(caught.value)

    def on_epoch(history):
        trainer.save(tmp_path / "own")
        (thread := threading.Thread(target=intrude)).start()
        thread.join()

    trainer.fit(x, y, on_epoch=on_epoch)
    assert (len(errors), trainer.steps, [p.name for p in tmp_path.iterdir()]) == (2, 2, ["own"])

import tracemalloc

import numpy as np
import pytest

import minidx as mx
from minidx.functions import arrays, effects
from tests.training.runs import X, Y, bits, labelled, new_trainer

CHUNKS = [(X[:20], Y[:20]), (X[20:40], Y[20:40]), (X[40:], Y[40:])]


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_only_the_order_grows_with_the_rows():
    trainer = mx.Trainer(mx.Linear(2, 1).build(backend="native"), mx.MSE(), mx.SGD())

    def peak(count):
        x, y = np.zeros((count, 2), np.float32), np.zeros((count, 1), np.float32)
        return peak_bytes(lambda: trainer.fit(x, y, batch_size=256)) - 8 * count

    peak(1000)
    assert peak(1_000_000) < peak(100_000) + 200_000


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_memory_is_flat_at_ten_times_the_rows(dtype, tmp_path):
    net = mx.Standardize(256) >> mx.Linear(256, 3)

    def peak(count):
        # A file of zeros takes no room on disk.
        x = np.memmap(tmp_path / str(count), dtype, "w+", shape=(count, 256))
        trainer, y = new_trainer("native", net=net), np.arange(count) % 3
        return peak_bytes(lambda: trainer.fit(x, y, batch_size=64, validation=0.25))

    peak(100)
    small, large = peak(16_000), peak(160_000)
    assert large - small < 40 * 144_000  # a few indices a row, where a copy would take 1,024 bytes


def test_memory_is_flat_at_ten_times_the_chunks():
    trainer = new_trainer("native")
    trainer.fit(X, Y)

    def peak(count):
        # Small batches, so that both runs refill the per-step table, which takes some scratch.
        chunks = (labelled(10_000, k) for k in range(count))
        return peak_bytes(lambda: trainer.fit(chunks, batch_size=6))

    assert peak(30) < 1.2 * peak(3)


def test_reading_in_pieces_gives_the_bits_of_a_clean_copy(backend, monkeypatch, tmp_path):
    x = np.random.default_rng(0).integers(256, size=(700, 4)).astype(np.uint8)
    y, net = x[:, 0] // 100, mx.Linear(4, 8) >> mx.Dropout(0.2) >> mx.Linear(8, 3)
    np.save(tmp_path / "x.npy", x)
    options = {"epochs": 2, "validation": 0.4, "metric": mx.metrics.accuracy}
    clean, mapped = new_trainer(backend, net=net), new_trainer(backend, net=net)
    history = clean.fit(x.astype(np.float32), y, **options)
    monkeypatch.setattr(arrays, "PIECE_BYTES", 1500)
    assert mapped.fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y, **options) == history
    assert bits(mapped) == bits(clean)


def test_a_bad_value_in_a_late_piece_is_found(monkeypatch):
    monkeypatch.setattr(arrays, "PIECE_BYTES", 100)
    x = X.copy()
    x[47, 2] = -np.inf
    with pytest.raises(mx.DataError, match="-inf in row 47, column 2"):
        new_trainer().fit(x, Y)


def test_steps_run_on_across_the_per_step_tables_window(monkeypatch):
    wide, narrow = new_trainer(), new_trainer()
    history = wide.fit(X, Y, epochs=2, batch_size=7)
    monkeypatch.setattr(effects, "WINDOW", 3)
    assert narrow.fit(X, Y, epochs=2, batch_size=7) == history
    assert bits(narrow) == bits(wide)


@pytest.mark.parametrize("chunks", [CHUNKS, lambda: iter(CHUNKS), [(X[:0], Y[:0]), *CHUNKS]])
def test_chunks_train_as_the_arrays_that_they_make_up(chunks):
    whole, chunked = new_trainer(), new_trainer()
    options = {"epochs": 3, "batch_size": 10, "shuffle": False, "validation": (X, Y)}
    assert chunked.fit(chunks, **options) == whole.fit(X, Y, **options)
    assert bits(chunked) == bits(whole)


def test_an_iterator_is_read_once_and_its_first_chunk_sets_the_statistics():
    trainer = new_trainer()
    with pytest.raises(mx.ConfigError, match="only once"):
        trainer.fit(iter(CHUNKS), epochs=2)
    trainer.fit(iter(CHUNKS), batch_size=10)
    assert trainer.steps == 5
    assert np.allclose(trainer.model.state_dict()["0.mean"], X[:20].mean(0))


def test_each_chunk_is_checked_as_it_comes_and_the_epoch_can_go_on():
    trainer, unbroken = new_trainer(net=mx.Linear(4, 3)), new_trainer(net=mx.Linear(4, 3))
    spoilt = [*CHUNKS[:2], (X[40:], np.full(10, 3))]
    with pytest.raises(mx.DataError, match="in chunk 2, y has 3 in row 0"):
        trainer.fit(spoilt, batch_size=10)
    assert trainer.steps == 4
    assert trainer.fit(CHUNKS, batch_size=10) == unbroken.fit(CHUNKS, batch_size=10)
    assert bits(trainer) == bits(unbroken)


@pytest.mark.parametrize(
    ("chunks", "options", "message"),
    [
        (X, {}, "fit needs y"),
        (X.tolist(), {}, r"chunk 0 must be \(x, y\)"),
        ((X, Y), {}, "two arguments, not as one tuple"),
        ([], {}, "no chunks"),
        (lambda: 3, {}, "must give chunks"),
        (CHUNKS, {"validation": 0.1}, "can't be split"),
        (CHUNKS, {"sample_weight": Y}, "put the weights in each chunk"),
    ],
)
def test_what_is_not_chunks_is_refused(chunks, options, message):
    with pytest.raises(mx.MinidxError, match=message):
        new_trainer().fit(chunks, **options)


class TestTheShortPathOfStep:
    def test_it_has_the_bits_of_the_full_one_for_every_form(self):
        short, full = new_trainer(), new_trainer()
        batches = [(X[:n], Y[:n], None) for n in range(2, 12)]
        batches += [(X[0], Y[0:1].reshape(()), None), (X[::-2], Y[::-2, None], Y[:25] + 0.5)]
        batches += [(X.astype(float), np.eye(3)[Y], None), (X, Y.astype(float), None)]
        for x, y, weights in batches:
            for _ in range(2):
                listed = None if weights is None else weights.tolist()
                loss = full.step(x.tolist(), y.tolist(), sample_weight=listed)
                assert short.step(x, y, sample_weight=weights) == loss
        assert bits(short) == bits(full)

    @pytest.mark.parametrize(
        ("which", "value"),
        [(0, np.nan), (0, -np.inf), (0, 1e39), (1, 3), (1, -1), (1, 2**32), (2, -1), (2, np.nan)],
    )
    def test_it_refuses_bad_values(self, which, value):
        trainer, arrays = new_trainer(), [X.astype(float), Y.copy(), np.ones(len(X))]
        trainer.step(*arrays[:2], sample_weight=arrays[2])
        before, arrays[which][9] = bits(trainer), value
        with pytest.raises(mx.DataError, match="row 9"):
            trainer.step(*arrays[:2], sample_weight=arrays[2])
        assert bits(trainer) == before

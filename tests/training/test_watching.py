import io
import json
import subprocess
import sys
import time
import types
from datetime import timedelta

import numpy as np
import pytest

import minidx as mx
from tests.training.runs import X, Y, bits, new_trainer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def untimed(lines):
    return [{**vars(line), "time": None} for line in lines]


def test_recording_changes_no_bit(backend, path):
    plain, recorded = new_trainer(backend), new_trainer(backend)
    options = {"epochs": 3, "batch_size": 8, "validation": 0.2, "metric": mx.metrics.accuracy}
    history = plain.fit(X, Y, **options)
    assert recorded.fit(X, Y, record=mx.Recording(path, 4, 7), **options) == history
    assert bits(recorded) == bits(plain)
    record = mx.read_record(path)
    assert [line.step for line in record.steps] == [4, 8, 12]
    assert [line.step for line in record.snapshots] == [0, 7, 14, 15]
    for name in ("loss", "validation_loss", "metric"):
        assert [getattr(line, name) for line in record.epochs] == getattr(history, name)
    for name, array in plain.model.state_dict().items():
        assert (record.snapshots[-1].weights[name].astype(np.float32) == array).all()


@pytest.mark.parametrize("every", [1, 3])
def test_the_gradients_are_those_that_the_steps_took(every, path):
    """Plain SGD moves by the rate times the gradient, so its steps show it, masks and all."""
    net = mx.Linear(4, 8) >> mx.Dropout(0.5) >> mx.Frozen(mx.Linear(8, 8)) >> mx.Linear(8, 3)
    recorded, stepped = (
        new_trainer(optimizer=mx.SGD(mx.StepDecay(1, 0.5, 1)), net=net) for _ in "ab"
    )
    recorded.fit(X[:48], Y[:48], batch_size=8, shuffle=False, record=mx.Recording(path, every))
    grads, losses = [], []
    for step in range(6):
        before = stepped.model.params.copy()
        losses.append(stepped.step(X[8 * step :][:8], Y[8 * step :][:8]))
        grads.append((before - stepped.model.params) * 2**step)
    lines = mx.read_record(path).steps
    assert len(lines) == 6 // every
    for line in lines:
        last = grads[line.step - 1]
        cosine = last.cosine_similarity(grads[line.step - 2]) if line.step > 1 else None
        assert line.grad_norms == pytest.approx({"0": last[0].norm(), "3": last[3].norm()}, 1e-4)
        assert line.cosine == pytest.approx(cosine, abs=1e-4)
        assert line.rate == pytest.approx(0.5 ** (line.step - 1))
        assert line.loss == pytest.approx(np.mean(losses[line.step - every : line.step]))


def test_intervals_of_time(path, monkeypatch):
    trainer = new_trainer()
    monkeypatch.setattr(time, "monotonic", lambda: float(trainer.steps))
    recording = mx.Recording(path, timedelta(seconds=3), timedelta(seconds=4))
    trainer.fit(X, Y, epochs=11, batch_size=50, record=recording)
    record = mx.read_record(path)
    assert [line.step for line in record.steps] == [5, 10]
    assert all(line.cosine is not None for line in record.steps)
    assert [line.step for line in record.snapshots] == [0, 4, 8, 11]


def test_a_resumed_record_reads_as_the_unbroken_one(path, tmp_path):
    options = {"batch_size": 10, "record": mx.Recording(path, 4)}
    new_trainer().fit(X, Y, epochs=4, checkpoints=mx.Checkpoints(tmp_path, 8), **options)
    unbroken = mx.read_record(path)
    path.write_bytes(path.read_bytes()[:-20])  # as a kill leaves it
    assert len(mx.read_record(path).epochs) == 3
    resumed = mx.Trainer.load(tmp_path / "step-000000008.safetensors", backend="numpy")
    resumed.fit(X, Y, epochs=4 - resumed.epochs, **options)
    record = mx.read_record(path)
    assert untimed(record.steps) == untimed(unbroken.steps)
    assert untimed(record.epochs) == untimed(unbroken.epochs)
    new_trainer().fit(X, Y, **options)
    assert len(mx.read_record(path).epochs) == 1


def test_every_line_is_strict_json_even_after_a_nan(path):
    options = {"validation": 0.2, "metric": lambda outputs, y: np.nan}
    new_trainer().fit(X, Y, record=mx.Recording(path, 1), **options)
    lines = [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]
    assert [line["kind"] for line in lines] == ["start", "step", "step", "epoch"]
    assert lines[-1]["metric"] is None


def test_another_file_is_not_written_to(path):
    path.write_text("a,b\n1,2\n")
    with pytest.raises(mx.ConfigError, match="not a minidx record"):
        new_trainer().fit(X, Y, record=mx.Recording(path))
    assert path.read_text() == "a,b\n1,2\n"
    with pytest.raises(mx.DataError, match="can't write the record"):
        new_trainer().fit(X, Y, record=mx.Recording(path / "below"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "record format 2"),
        ('"kind": "step"', '"kind" "step"', "line 2 is not JSON"),
        ('"kind": "step"', '"kind": "stop"', 'line 2 needs a "kind"'),
        ('"rate":', '"pace":', "line 2, rate: field required"),
        ('"metric": null}', '"metric": null,}', "line 4 is not JSON"),
        ("minidx-record", "other", "not a minidx record"),
    ],
)
def test_a_damaged_record_says_where(path, old, new, message):
    new_trainer().fit(X, Y, record=mx.Recording(path, 1))
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(mx.DataError, match=message):
        mx.read_record(path)


def test_a_record_saved_on_windows_reads_the_same(path):
    new_trainer().fit(X, Y, record=mx.Recording(path, 1))
    clean = mx.read_record(path)
    path.write_text(path.read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert mx.read_record(path) == clean


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "notebook", "progress", "shown"),
    [
        (io.StringIO, False, None, False),
        (io.StringIO, False, True, True),
        (io.StringIO, True, None, True),
        (Terminal, False, None, True),
        (Terminal, False, False, False),
    ],
)
def test_the_bar_shows_where_someone_watches(stream, notebook, progress, shown, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    if notebook:
        shell = types.SimpleNamespace(kernel=object(), config={})
        monkeypatch.setitem(
            sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell)
        )
    history = new_trainer().fit(X, Y, epochs=3, validation=0.2, progress=progress)
    last = sys.stderr.getvalue().rpartition("\r")[2]
    assert bool(last) == shown
    for text in ("epoch 3/3: 100%", "6/6", f"validation={history.validation_loss[-1]:.4g}"):
        assert (text in last) == shown


def test_a_plain_fit_imports_nothing_that_it_does_not_use():
    program = (
        "import sys, minidx as mx; model = mx.Linear(1, 1).build(backend='numpy');"
        "mx.Trainer(model, mx.MSE(), mx.SGD()).fit([[0], [1]], [0, 1], validation=0.5);"
        "print({'tqdm', 'pydantic', 'matplotlib'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("set()\n", "")

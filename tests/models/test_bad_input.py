"""Bad input gets an error that names the place and the cause, before any program runs."""

import numpy as np
import pytest
import safetensors.numpy

import minidx as mx
from minidx.functions.executable import Executable

NET = mx.Standardize(3) >> mx.Linear(3, 8)
X, LABELS, TARGETS = np.arange(12.0).reshape(4, 3), np.array([0, 7, 3, 1]), np.zeros((4, 8))
CE, MSE = mx.CrossEntropy(), mx.MSE()


def spoiled(array, value):
    """With `value` at the end of row 2."""
    array = array.astype(object if isinstance(value, str | None) else type(value))
    array.reshape(4, -1)[2, -1] = value
    return array


CASES = {
    "wrong width": (CE, X[:, :2], LABELS, None, mx.ShapeError, r"x has shape \(4, 2\).*\(3,\)"),
    "ragged": (CE, [[1, 2, 3], [1, 2]], [0, 1], None, mx.DataError, "x is ragged"),
    "empty list": (CE, [], [], None, mx.DataError, "x is empty"),
    "no rows": (CE, X[:0], LABELS[:0], None, mx.DataError, "x is empty"),
    "NaN": (CE, spoiled(X, np.nan), LABELS, None, mx.DataError, "x has nan in row 2, column 2"),
    "infinity": (MSE, X, spoiled(TARGETS, -np.inf), None, mx.DataError, "y has -inf in row 2"),
    "past float32": (CE, spoiled(X, 1e39), LABELS, None, mx.DataError, "row 2.*finite float32"),
    "None": (CE, spoiled(X, None), LABELS, None, mx.DataError, r"x\[2, 2\] is None"),
    "text": (CE, spoiled(X, "1"), LABELS, None, mx.DataError, r"x\[2, 2\] is '1'"),
    "complex": (CE, X * 1j, LABELS, None, mx.DataError, "real numbers"),
    "masked": (CE, np.ma.masked_equal(X, 5), LABELS, None, mx.DataError, "masked"),
    "text labels": (CE, X, list("abcd"), None, mx.DataError, "y must hold real numbers, not text"),
    "label 8": (CE, X, spoiled(LABELS, 8), None, mx.DataError, "y has 8 in row 2.*0 to 7"),
    "label -1": (CE, X, spoiled(LABELS, -1), None, mx.DataError, "y has -1 in row 2"),
    "label 2**32": (CE, X, spoiled(LABELS, 2**32), None, mx.DataError, "row 2"),
    "label 0.5": (CE, X, spoiled(LABELS, 0.5), None, mx.DataError, "y has 0.5 in row 2"),
    "labels for MSE": (MSE, X, LABELS, None, mx.ShapeError, r"y has shape \(4,\).*\(4, 8\)"),
    "target 2": (
        mx.BCEWithLogits(),
        X,
        spoiled(TARGETS, 2.0),
        None,
        mx.DataError,
        "row 2.*from 0 to 1",
    ),
    "unequal lengths": (CE, X, LABELS[:3], None, mx.DataError, "4 rows but y has 3"),
    "short weights": (CE, X, LABELS, [1, 1], mx.DataError, "4 rows but sample_weight has 2"),
    "negative weight": (CE, X, LABELS, [1, 1, -1, 1], mx.DataError, "-1 in row 2"),
    "no weight": (CE, X, LABELS, [0, 0, 0, 0], mx.DataError, "zero in every row"),
    "huge weight": (CE, X, LABELS, [1, 3e38, 3e38, 1], mx.DataError, "row 1.*by their largest"),
    "tiny weights": (CE, X, LABELS, [0, 1e-39, 1e-60, 0], mx.DataError, "below 1e-18 in every"),
    "weight matrix": (CE, X, LABELS, X, mx.ShapeError, r"sample_weight has shape \(4, 3\)"),
    "class weights": (mx.CrossEntropy([1, 2]), X, LABELS, None, mx.ShapeError, "2 values"),
}


@pytest.mark.parametrize("name", CASES)
def test_training_data(name, monkeypatch):
    loss, x, y, weights, error, message = CASES[name]
    fresh, ready = NET.build(backend="numpy"), NET.build(backend="numpy")
    ready.update_statistics(X)
    trainer, before = mx.Trainer(fresh, loss, mx.SGD(0.1)), fresh.state_dict()
    monkeypatch.setattr(Executable, "__init__", lambda *_: pytest.fail("a program was compiled"))
    for call in (trainer.fit, trainer.step, lambda *a, **k: ready.loss_and_grads(*a, loss, **k)):
        with pytest.raises(error, match=message):
            call(x, y, sample_weight=weights)
    np.testing.assert_equal(fresh.state_dict(), before)
    assert trainer.steps == 0


def test_a_misspelt_json_field():
    text = mx.to_json(NET).replace("out_features", "out_featurs")
    with pytest.raises(mx.ConfigError, match=r"layers\[1\]\.out_featurs.*'out_features'"):
        mx.from_json(text)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: b"", "truncated"),
        (lambda content: content[:40], "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
        (lambda content: b"a,b\n1,2\n" * 9, "not a safetensors file"),
        (lambda content: safetensors.numpy.save({"w": X}), "minidx did not save it"),
    ],
)
def test_a_truncated_or_foreign_model_file(tmp_path, spoil, message):
    path = tmp_path / "model.safetensors"
    NET.build(backend="numpy").save(path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(mx.CheckpointError, match=rf"model\.safetensors.*{message}"):
        mx.load(path)


@pytest.mark.parametrize("error", [mx.ShapeError, mx.ConfigError, mx.DataError])
def test_errors_of_input_are_value_errors_too(error):
    assert issubclass(error, mx.MinidxError)
    assert issubclass(error, ValueError)


@pytest.mark.parametrize(
    ("takes", "given", "ending"),
    [
        ((1,), (5,), "; try x.reshape(-1, 1)"),
        ((1, 4, 6), (5, 4, 6), "; try x.reshape(-1, 1, 4, 6)"),
        ((24,), (5, 4, 6), "; try x.reshape(-1, 24)"),
        ((3, 4, 6), (5, 4, 6, 3), "pass np.moveaxis(x, -1, 1)"),
        ((4, 6), (5, 6, 4), "(rows, 4, 6)"),
        ((4,), (5, 3), "(rows, 4)"),
    ],
)
def test_rows_in_another_shape_get_advice_unless_it_would_scramble_them(takes, given, ending):
    with pytest.raises(mx.ShapeError) as raised:
        (mx.Input(*takes) >> mx.ReLU()).build(backend="numpy")(np.zeros(given))
    assert str(raised.value).endswith(ending)


def test_an_object_that_is_no_array_is_named_without_an_index():
    with pytest.raises(mx.DataError, match="x is None, not a number"):
        mx.Linear(1, 1).build(backend="numpy")(None)


def test_calling_a_net_points_to_build():
    with pytest.raises(mx.ConfigError, match=r"net\.build\(\).*scope\.layer"):
        NET(X)


def test_an_optimizer_class_must_be_called():
    with pytest.raises(mx.ConfigError, match=r"call it: Adam\("):
        mx.Trainer(NET.build(backend="numpy"), MSE, mx.Adam)


def test_a_large_refused_value_is_cut_short():
    with pytest.raises(mx.ConfigError, match=r"^Adam: lr must be .{1,150}\.\.\.$"):
        mx.Adam(NET.build(backend="numpy").params)

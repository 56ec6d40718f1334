"""A padded sequence gives what it gives alone, and a state carries a signal across windows."""

import numpy as np
import pytest

import minidx as mx
from tests.layer_table import flat, ready_model

X = np.random.default_rng(0).normal(size=(3, 6, 4))
LENGTHS = np.array([6, 1, 4])
NETS = [
    mx.GRU(4, 3, 2, bidirectional=True) >> mx.Last(bidirectional=True),
    mx.LSTM(4, 3, bidirectional=True) >> mx.MeanPool(),
    mx.MultiheadAttention(4, 2) >> mx.Last(),
    mx.PositionalEncoding(4) >> mx.TransformerEncoderLayer(4, 2, 8, 0.0) >> mx.MeanPool(),
    mx.TransformerEncoderLayer(4, 2, 8, norm_first=True) >> mx.RNN(4, 2) >> mx.Last(),
]


@pytest.mark.parametrize("net", NETS, ids=repr)
def test_padding_changes_no_output_and_no_gradient(net, backend):
    model = ready_model(mx.Input((6, 4), ()) >> net, dtype="float64", backend=backend)
    x = np.where(np.arange(6)[:, None] < LENGTHS[:, None, None], X, 1e300)
    found = model((x, LENGTHS))
    grads, expected = model.backprop((x, LENGTHS), found)[1].to_vector(), 0
    for steps, length, y in zip(X, LENGTHS, found, strict=True):
        alone = (mx.Input(length, 4) >> net).build(dtype="float64", backend="numpy")
        alone.params.assign(model.params.to_vector())
        np.testing.assert_allclose(y, alone(steps[:length]), atol=1e-12)
        expected += alone.backprop(steps[:length], y)[1].to_vector()
    np.testing.assert_allclose(grads, expected, atol=1e-12)


def test_a_decoder_ignores_the_padding_of_both_sequences():
    layer = mx.TransformerDecoderLayer(4, 2, 5)
    padded = ready_model(mx.Input(((6, 4), ()), ((6, 4), ())) >> layer, dtype="float64")
    alone = (mx.Input((4, 4), (2, 4)) >> layer).build(dtype="float64")
    alone.params.assign(padded.params)
    found, length = padded(((X[0], 4), (X[1], 2)))
    np.testing.assert_allclose(found[:4], alone((X[0, :4], X[1, :2])))
    assert length == 4 and not found[4:].any()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(mx.GRU(4, 3), (3,)), (mx.RNN(4, 3), (1, 3)), (mx.LSTM(4, 3, 2), ((2, 3), (2, 3)))],
    ids=repr,
)
def test_windows_with_a_state_give_the_whole_signal(layer, shape):
    whole = ready_model(mx.Input(6, 4) >> layer, dtype="float64")
    window = (mx.Input((3, 4), shape) >> layer).build(dtype="float64")
    window.params.assign(whole.params)
    state = np.zeros((2, 3, 2, 3)) if isinstance(layer, mx.LSTM) else np.zeros((3, *shape))
    first, state = window((X[:, :3], (*state,) if isinstance(layer, mx.LSTM) else state))
    second, _ = window((X[:, 3:], state))
    np.testing.assert_allclose(np.concatenate([first, second], 1), flat(whole(X)))


def test_a_state_of_another_shape_is_refused():
    with pytest.raises(mx.ShapeError, match=r"a state of shape \(\(3,\), \(3,\)\)"):
        mx.Input((5, 4), (3,)) >> mx.LSTM(4, 3)


def along_time(layer):
    return mx.Transpose() >> layer >> mx.Transpose()


@pytest.mark.parametrize(
    ("layer", "remedy"),
    [
        (mx.TransformerEncoderLayer(4, 2, 8), r"TransformerEncoderLayer.*give it \(steps, length"),
        (mx.GRU(4, 2, bidirectional=True), r"give it \(steps, length\)"),
        (along_time(mx.Conv1d(4, 4, 3, padding="same")), 'padding="causal"'),
        (along_time(mx.BatchNorm(4)), "use LayerNorm"),
    ],
)
def test_padding_that_reaches_a_real_step_gets_a_warning(layer, remedy):
    with pytest.warns(UserWarning, match=remedy):
        (mx.Input((6, 4), ()) >> mx.Parallel(layer, mx.Identity()) >> mx.MeanPool()).build()


@pytest.mark.filterwarnings("error")
def test_causal_layers_get_none():
    layer = along_time(mx.Conv1d(4, 4, 3, padding="causal")) >> mx.MultiheadAttention(
        4, 1, causal=True
    )
    model = (mx.Input((6, 4), ()) >> mx.Parallel(layer, mx.Identity()) >> mx.Last()).build()
    np.testing.assert_array_equal(model((X[0], 2)), model((np.vstack([X[0, :2], X[1, 2:]]), 2)))


def test_last_after_a_bidirectional_layer_warns():
    with pytest.warns(UserWarning, match=r"Last\(bidirectional=True\)"):
        (mx.Input(6, 4) >> mx.GRU(4, 2, bidirectional=True) >> mx.Last()).build()


@pytest.mark.parametrize("ignored", [-100, 1])
def test_an_ignored_label_does_not_count(ignored, backend):
    model, x = mx.Linear(4, 3).build(backend=backend), X[0]
    labels, options = np.array([0, ignored, 2, 2, ignored, 0]), {"label_smoothing": 0.1}
    loss = mx.CrossEntropy((1, 2, 3), ignore_index=ignored, **options)
    found = model.loss_and_grads(x, labels, loss)
    kept = labels != ignored
    expected = model.loss_and_grads(x[kept], labels[kept], mx.CrossEntropy((1, 2, 3), **options))
    assert found[0] == pytest.approx(expected[0]) and (found[1] - expected[1]).norm() < 1e-6
    with pytest.raises(mx.DataError, match=f"a label from 0 to 2 or {ignored}"):
        mx.Trainer(model, loss, mx.Adam()).fit(x, labels - 1)

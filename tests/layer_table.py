"""One small net for every layer. The tests that every layer must pass all read this table."""

import numpy as np

import minidx as mx
from minidx.shapes import is_tuple
from minidx.shapes.nested import leaves, map_leaves, nested_as

TOWER = mx.Conv2d(1, 3, 3) >> mx.BatchNorm(3) >> mx.Tanh() >> mx.Flatten() >> mx.Linear(18, 4)

NETS = {
    "Linear": mx.Linear(5, 3),
    "Linear on a leading axis": mx.Input(2, 5) >> mx.Linear(5, 17),
    "Dense": mx.Dense(17, 3),
    "Bias": mx.Bias(5),
    "Diag": mx.Diag(5),
    "Parameter": mx.Fork(mx.Linear(3, 2), mx.Parameter(2, -0.5)),
    "Parameter of a tuple": mx.Input((2, 3), ()) >> mx.Parameter(4) >> mx.Linear(4, 2),
    **{
        type(layer).__name__: mx.Linear(5, 9) >> layer
        for layer in (
            mx.ScalarScale(),
            mx.ReLU(),
            mx.LeakyReLU(0.1),
            mx.Sigmoid(),
            mx.Tanh(),
            mx.SiLU(),
            mx.GELU(),
            mx.ELU(0.7),
            mx.SELU(),
            mx.SoftClip(0.7),
            mx.Mish(),
            mx.PReLU(1),
            mx.Softplus(),
            mx.Sine(),
            mx.Cosine(),
            mx.Exp(),
            mx.Clamp(-0.2, 0.4),
            mx.CReLU(),
            mx.ReLU6(),
            mx.SCReLU(),
            mx.Softmax(0.5),
            mx.Swish(9),
            mx.RMSNorm(9),
            mx.DyT(9),
            mx.LayerNorm(9),
            mx.BatchNorm(9),
            mx.Dropout(0.25),
            mx.GaussianNoise(0.3),
            mx.Identity(),
            mx.Unstandardize(9),
            mx.Reshape(3, 3),
            mx.Slice(2, 7),
        )
    },
    "GLU": mx.GLU(5, 3),
    "SwiGLU": mx.GLU(5, 3, gate=mx.Swish(3)),
    "Standardize": mx.Standardize(5) >> mx.Linear(5, 3),
    "BatchNorm on images": mx.Input(2, 4, 5) >> mx.Conv2d(2, 3, 2) >> mx.BatchNorm(3),
    "Conv1d": mx.Input(2, 11) >> mx.Conv1d(2, 3, 3) >> mx.Conv1d(3, 2, 4, stride=2, padding=1),
    "Conv2d": mx.Input(2, 7, 6) >> mx.Conv2d(2, 3, 3, padding=1) >> mx.Conv2d(3, 5, (3, 2), 2),
    "Conv2d without bias": mx.Input(1, 5, 5) >> mx.Conv2d(1, 2, 3, bias=False),
    **{
        type(pool).__name__: mx.Input(2, 10) >> mx.Conv1d(2, 3, 2) >> pool
        for pool in (mx.MaxPool1d(3, 2, 1), mx.AvgPool1d(2))
    },
    **{
        type(layer).__name__: mx.Input(2, 6, 7) >> mx.Conv2d(2, 3, 2) >> layer
        for layer in (mx.MaxPool2d(2), mx.AvgPool2d(3, 2, 1), mx.GlobalAvgPool(), mx.Flatten())
    },
    "SparseLinear": mx.SparseLinear(13, 5, 4),
    "SparseLinear on two perspectives": mx.Input(2, 3) >> mx.SparseLinear(11, 18, 3),
    "PairwiseMul": mx.Linear(5, 6) >> mx.PairwiseMul(),
    "Sequential": mx.Sequential(mx.Linear(5, 4) >> mx.Tanh(), mx.Sequential(mx.Linear(4, 2))),
    "Residual": mx.Linear(3, 5) >> mx.Residual(mx.Linear(5, 5) >> mx.Tanh()),
    "Concat": mx.Linear(3, 5) >> mx.Concat(mx.Linear(5, 3), mx.Tanh(), mx.Dense(5, 1)),
    "Frozen": mx.Linear(3, 5) >> mx.Frozen(mx.Linear(5, 4) >> mx.BatchNorm(4)) >> mx.Linear(4, 2),
    "LRScale": mx.LRScale(mx.Linear(5, 4), 0.5) >> mx.Linear(4, 2),
    "PReLU by channel": mx.Input(3, 4) >> mx.Diag(4) >> mx.PReLU(3),
    "Standardize, robust": mx.Standardize(5, robust=True) >> mx.Linear(5, 3),
    "PiecewiseLinear": mx.Input(2, 5) >> mx.PiecewiseLinear(5, 3, 2, columns=(0, 1, 4)),
    "Average": mx.Ensemble(mx.Linear(3, 4), mx.Dense(3, 4)) >> mx.Average(logits=True),
    "Projection": mx.Input(3, 4, 2) >> mx.Projection(0, 3, 5) >> mx.Projection(-2, 4, 3),
    "LiftPool2d": mx.Input(2, 4, 6) >> mx.LiftPool2d(4, 6),
    # So fine that finite differences see a slope; test_quantization.py has coarse ones.
    "FakeQuantize": mx.FakeQuantize(mx.Linear(5, 4), 2.0**60) >> mx.Tanh(),
    "Fork": mx.Linear(4, 5)
    >> mx.Tanh()
    >> mx.Fork(mx.Linear(5, 2), mx.Linear(5, 1), mx.Identity()),
    "Join": mx.Input((2, 3), (2, 1)) >> mx.Join() >> mx.Linear(4, 2),
    "Parallel": mx.Parallel(mx.Linear(3, 2), mx.Linear(5, 2) >> mx.Tanh()) >> mx.Stack(),
    "Add": mx.Fork(mx.Linear(3, 5), mx.Dense(3, 5), mx.GLU(3, 5)) >> mx.Add(),
    "Each": mx.Input((1, 5, 4), (1, 5, 4)) >> mx.Each(TOWER) >> mx.Multiply(),
    "Pick": mx.Input((3,), (2,)) >> mx.Pick(1) >> mx.Linear(2, 2),
    "nested tuples": mx.Input(((3,), (3,)), (2,), ())
    >> mx.Parallel(mx.Each(mx.Linear(3, 2)), mx.Fork(mx.Bias(2), mx.Sine()), mx.ScalarScale())
    >> mx.Fork(mx.Pick(-1), mx.Fork(mx.Pick(1) >> mx.Add(), mx.Pick(0)), mx.Pick(2)),
    "Embedding": mx.Input(2, 3) >> mx.Embedding(7, 5),
    "Embedding beside measurements": mx.Input((), (3,))
    >> mx.Parallel(mx.Embedding(6, 9, padding_idx=2), mx.Identity())
    >> mx.Join()
    >> mx.Linear(12, 2),
    "Select": mx.Input((4,), ()) >> mx.Parallel(mx.Linear(4, 6), mx.Identity()) >> mx.Select(3),
    "Conv1d, causal": mx.Input(2, 9) >> mx.Conv1d(2, 3, 3, padding="causal", dilation=2),
    "Conv2d in groups": mx.Input(4, 5, 6) >> mx.Conv2d(4, 6, (2, 3), padding="same", groups=2),
    "Conv3d": mx.Input(2, 4, 5, 3) >> mx.Conv3d(2, 3, 2, dilation=(1, 2, 1)),
    "ConvTranspose1d": mx.Input(2, 5) >> mx.ConvTranspose1d(2, 3, 3, 2, 1, 1),
    "ConvTranspose2d": mx.Input(4, 3, 2) >> mx.ConvTranspose2d(4, 2, 2, groups=2, dilation=(2, 1)),
    "MaxPool3d": mx.Input(1, 4, 3, 4) >> mx.Diag(4) >> mx.MaxPool3d(2),
    "AdaptiveAvgPool1d": mx.Input(2, 7) >> mx.Diag(7) >> mx.AdaptiveAvgPool1d(3),
    "AdaptiveAvgPool2d": mx.Input(2, 4, 5) >> mx.Diag(5) >> mx.AdaptiveAvgPool2d(2),
    "Transpose": mx.Input(2, 3) >> mx.Transpose() >> mx.Linear(2, 4),
    "RNN": mx.Input(5, 1) >> mx.RNN(1, 3, 2),
    "GRU": mx.Input(4, 3) >> mx.GRU(3, 5, bidirectional=True),
    "LSTM": mx.Input(6, 2) >> mx.LSTM(2, 3) >> mx.Last(),
    "Last": mx.Input((4, 2), ()) >> mx.Parallel(mx.GRU(2, 1), mx.Identity()) >> mx.Last(),
    "MultiheadAttention": mx.Input(3, 6) >> mx.MultiheadAttention(6, 2, causal=True),
    "cross-attention": mx.Input((2, 4), (3, 4)) >> mx.MultiheadAttention(4, 1),
    "TransformerEncoderLayer": mx.Input(3, 4) >> mx.TransformerEncoderLayer(4, 2, 5, 0.0),
    "encoder with dropout": mx.Input(2, 3)
    >> mx.TransformerEncoderLayer(3, 3, 4, activation=mx.Swish(4), norm_first=True, causal=True),
    "padded sequence": mx.Input((4, 3), ())
    >> mx.PositionalEncoding(3)
    >> mx.TransformerEncoderLayer(3, 1, 4, 0.0)
    >> mx.LSTM(3, 2, bidirectional=True)
    >> mx.Fork(mx.Last(bidirectional=True), mx.MeanPool()),
    "recurrent state": mx.Input((3, 2), ((2, 3), (2, 3))) >> mx.LSTM(2, 3, 2),
    "TransformerDecoderLayer": mx.Input((3, 4), ((2, 4), ()))
    >> mx.TransformerDecoderLayer(4, 2, 3),
    **{
        type(layer).__name__: mx.Input((10, 3), (2, 14)) >> layer >> mx.Pick(0)
        for layer in (mx.GCNConv(3, 2), mx.SAGEConv(3, 9), mx.GATConv(3, 2, 2, dropout=0.2))
    },
    "Conv2d, same with a stride": mx.Input(2, 6, 5) >> mx.Conv2d(2, 3, 3, 2, "same"),
    "Conv1d, circular": mx.Input(2, 6) >> mx.Conv1d(2, 3, 3, 1, ((2, 1),), padding_mode="circular"),
    "PositionalEncoding": mx.Input(3, 5)
    >> mx.PositionalEncoding(5)
    >> mx.PositionalEncoding(5, learned=True),
    "Ensemble": mx.Ensemble(*[mx.Fork(mx.Linear(3, 2), mx.Linear(3, 1) >> mx.Softplus())] * 2),
}


def rows_for(model, count, seed=0):
    """Random `(x, y)` that `model` takes: valid indices, and targets like its output."""
    rng, signature = np.random.default_rng(seed), model._engine.signature

    def drawn(spec):
        shape = (count, *spec.shape)
        if not spec.is_index:
            return rng.normal(size=shape)
        return rng.integers(max(-1, int(np.max(spec.low))), int(np.min(spec.high)) + 1, shape)

    x = nested_as(model.input_shape, map(drawn, signature.inputs))
    return x, nested_as(model.output_shape, map(drawn, signature.outputs))


def mse_for(shape):
    """The sum of the mean squared errors of the arrays in an output of this shape."""
    return mx.MultiLoss(*map(mse_for, shape)) if is_tuple(shape) else mx.MSE()


def flat(value):
    """An array as it is, or all the numbers in a tuple as one vector."""
    return np.concatenate(leaves(value), axis=None) if isinstance(value, tuple) else value


def rows_at(value, key):
    return map_leaves(lambda array: array[key, ...], value)


def ready_model(net, **options):
    """A model with its statistics set, and with no parameter at a special value such as 0 or 1."""
    model = net.build(seed=0, **options)
    noise = np.random.default_rng(1).normal(0, 0.2, model.params.size)
    model.params.assign(model.params.to_vector() + noise)
    model.update_statistics(*rows_for(model, 8, seed=2))
    return model

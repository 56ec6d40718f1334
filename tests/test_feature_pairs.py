"""Kinds of model by operations. Each pair gives the right numbers, or raises a `ConfigError`."""

import ctypes
import dataclasses
import functools
import pickle

import numpy as np
import pytest

import minidx as mx
from minidx import ops, tables
from minidx.models.model import engine_of
from minidx.shapes import is_tuple
from minidx.shapes.nested import leaves, map_leaves, nested_as
from tests.export.compiling import compile_c
from tests.finite_differences import slope

# "+" works, "-" is refused, and "." is left out to save time.
PAIRS = """
                jacobian derive lbfgs lm broyden stream ensemble c int c_stream onnx save resume fit
gru                 +      +      +   +     +      +       +     +  +     +      +    +     +    +
bidirectional       +      .      .   +     .      -       .     .  +     -      +    .     .    .
attention           +      +      .   .     .      -       .     .  +     .      +    .     +    .
causal_conv         +      +      .   +     .      +       +     .  +     +      .    .     .    .
transposed_conv     +      +      .   +     .      -       .     .  +     .      +    +     .    .
tuples              +      +      +   +     +      -       +     .  +     .      +    +     +    +
sparse_sequence     +      .      .   +     .      +       +     .  +     +      +    .     +    +
sparse_shared       +      .      +   +     .      -       +     .  +     .      +    +     .    +
noisy               +      +      +   .     .      -       +     .  .     .      +    .     +    +
standardized        +      +      +   +     .      -       +     .  .     .      +    +     +    .
frozen_quantized    +      +      .   +     .      .       +     .  .     .      +    +     .    +
gru_ensemble        +      .      .   .     .      +       .     .  +     +      .    +     .    .
gru_part            +      .      +   .     .      +       +     .  .     .      .    +     +    .
gru_derivative      +      .      .   +     .      +       -     +  .     .      +    -     -    +
table               .      +      .   .     .      -       +     +  .     .      +    .     .    .
"""

STEPS, ROWS = 7, 6  # no other axis has the length STEPS
WEIGHTS = np.arange(1.0, ROWS + 1)

NETS = {
    "gru": mx.Input(STEPS, 2) >> mx.GRU(2, 3) >> mx.Linear(3, 1),
    "bidirectional": mx.Input(3, 2)
    >> mx.RNN(2, 2, bidirectional=True)
    >> mx.Last(bidirectional=True),
    "attention": mx.Input(3, 2) >> mx.MultiheadAttention(2, 1, dropout=0.2, causal=True),
    "causal_conv": mx.Sequential(
        mx.Input(2, STEPS), mx.Conv1d(2, 4, 3, padding="causal", dilation=2, groups=2), mx.Tanh()
    ),
    "transposed_conv": mx.Input(2, 3) >> mx.ConvTranspose1d(2, 2, 3, 2, groups=2) >> mx.Tanh(),
    "tuples": mx.Sequential(
        mx.Input((), (3,)),
        mx.Parallel(mx.Embedding(5, 2), mx.Tanh()) >> mx.Join(),
        mx.Fork(mx.Linear(5, 1), mx.Fork(mx.Linear(5, 2), mx.Identity())),
    ),
    "sparse_sequence": mx.Input(STEPS) >> mx.Embedding(5, 2, sparse=True) >> mx.LSTM(2, 2),
    "sparse_shared": mx.Input((3,), (3,)) >> mx.Each(mx.SparseLinear(6, 2, 3)) >> mx.Multiply(),
    "noisy": mx.Linear(3, 4) >> mx.BatchNorm(4) >> mx.Dropout(0.3) >> mx.GaussianNoise(0.1),
    "standardized": mx.Standardize(3) >> mx.Linear(3, 2) >> mx.Tanh() >> mx.Unstandardize(2),
    "frozen_quantized": mx.Sequential(
        mx.Frozen(mx.FakeQuantize(mx.Linear(3, 4), 16)), mx.Tanh(), mx.Linear(4, 2)
    ),
}


def data(model, rows=ROWS):
    """Random inputs and targets."""
    rng, signature = np.random.default_rng(rows), engine_of(model).signature

    def made_up(spec):
        size = (rows, *spec.shape)
        return rng.integers(5, size=size) if spec.is_index else rng.normal(0.5, 2, size)

    x = nested_as(model.input_shape, map(made_up, signature.inputs))
    return x, nested_as(model.output_shape, map(made_up, signature.outputs))


@functools.cache
def table_model():
    a = np.linspace(-2, 2, 40)
    table = {"a": a, "kind": ["east", "west"] * 20, "y": np.sin(9 * a) + 10}
    config = tables.suggest(table, "y", small=True, report=print)
    config = dataclasses.replace(config, epochs=1, members=2)
    return tables.train(config, table, backend="numpy", report=print).model


def build(kind, seed=0):
    match kind:
        case "gru_ensemble":
            return mx.ensemble([build("gru", seed), build("gru", seed + 10)])
        case "gru_part":
            return build("gru", seed).part(0)
        case "gru_derivative":
            return build("gru", seed).derive(along_input)
        case "table":
            return table_model().to(dtype="float64")
    model = NETS[kind].build(seed, dtype="float64", backend="numpy")
    model.update_statistics(*data(model, 20))
    return model


def along_input(net, x):
    return ops.jvp(net(x), x, x)


def flat(value):
    return np.concatenate([np.ravel(array) for array in leaves(value)])


def assert_close(found, expected, tolerance=1e-6):
    assert [np.shape(a) for a in leaves(found)] == [np.shape(a) for a in leaves(expected)]
    np.testing.assert_allclose(flat(found), flat(expected), rtol=tolerance, atol=tolerance)


def floats(x):
    return [array.dtype.kind == "f" for array in leaves(x)]


def slope_by_input(model, x):
    """Of the flat output, as every float of the input grows in proportion to itself."""
    return slope(
        lambda h: flat(model(map_leaves(lambda a: a * (1 + h) if floats(a)[0] else a, x))), 1.0
    )


def mse(model, x, y):
    pairs = zip(leaves(model(x)), leaves(y), strict=True)
    return sum(
        np.average(((a - b) ** 2).reshape(ROWS, -1).mean(1), None, WEIGHTS) for a, b in pairs
    )


def trainer_of(model):
    def loss(shape):
        return mx.MultiLoss(*map(loss, shape)) if is_tuple(shape) else mx.MSE()

    return mx.Trainer(model, loss(model.output_shape), mx.Adam(0.01))


def first_row(x):
    return map_leaves(lambda a: a[0, ...], x)


def in_time(x, start, stop):
    return map_leaves(lambda a: a.take(range(start, stop), a.shape.index(STEPS)), x)


def as_exported(x):
    return [a.astype("f4" if a.dtype.kind == "f" else "i4", order="C") for a in leaves(x)]


def compiled(header, prefix="net"):
    flags = ["-shared", "-fPIC", f"-D{prefix.upper()}_API=", "-lm"]
    return ctypes.CDLL(str(compile_c("gcc", header, *flags)))


def call_c(function, x, like, *state):
    outputs = [np.zeros(np.shape(a), np.float32) for a in leaves(like)]
    function(*state, *(a.ctypes for a in as_exported(x) + outputs))
    return tuple(outputs)


def jacobian(kind, _):
    """By the input and by the parameters, against finite differences, and `backprop` too."""
    model = build(kind)
    x, y = map(first_row, data(model))
    blocks, found = iter(leaves(model.jacobian(x))), []
    for _ in leaves(y):
        found.append(sum(np.tensordot(next(blocks), a, a.ndim) for a in leaves(x)))
    assert_close(flat(tuple(found)), slope_by_input(model, x))

    by_params = np.vstack([j.reshape(-1, j.shape[-1]) for j in leaves(model.jacobian(x, "params"))])
    assert_close(model.backprop(x, y)[1].to_vector(), flat(y) @ by_params)
    start = model.params.to_vector()
    direction = np.cos(np.arange(start.size))
    direction[: model.params[0].size if kind == "frozen_quantized" else 0] = 0

    def shifted(shift):
        model.params.assign(start + shift)
        return flat(model(x))

    assert_close(by_params @ direction, slope(shifted, direction))


def derive(kind, _):
    model = build(kind)
    x = first_row(data(model)[0])

    def growth(net, sample):
        square = sum(ops.sum(y * y) for y in leaves(net(sample)))
        varied = [a for a, is_float in zip(leaves(sample), floats(x), strict=True) if is_float]
        return square + sum(ops.sum(ops.grad(square, a) * a) for a in varied)

    y = flat(model(x))
    assert_close(model.derive(growth)(x), y @ y + 2 * y @ slope_by_input(model, x))


def solve(solver, kind, _):
    model = build(kind)
    x, y = data(model)
    before = mse(model, x, y)
    solution = mx.solve(
        mx.Term(model, x, y, sample_weight=WEIGHTS, standardized=False), solver=solver, steps=2
    )
    assert before > solution.loss[-1] == pytest.approx(mse(model, x, y))


def stream(kind, _):
    model = build(kind)
    x, streamed = first_row(data(model)[0]), model.stream()
    for block in [(0, 1), (1, 4), (4, STEPS)]:
        assert_close(streamed(in_time(x, *block)), in_time(model(x), *block))


def ensemble(kind, _):
    members = [build(kind, seed) for seed in range(2)]
    x = data(members[0])[0]
    outputs = zip(*(leaves(member(x)) for member in members), strict=True)
    assert_close(mx.ensemble(members)(x), tuple(np.stack(each, 1) for each in outputs))


def c(kind, folder, integers=None):
    model = build(kind)
    rows = data(model, 40)[0]
    mx.export_c(model, folder / "net.h", integers=integers, calibration=integers and rows)
    prefix, x = "net_int16" if integers else "net", first_row(rows)
    forward = compiled(folder / "net.h", prefix)[f"{prefix}_forward"]
    assert_close(call_c(forward, x, model(x)), model(x), 2e-3 if integers else 1e-5)


def c_stream(kind, folder):
    model = build(kind)
    report = mx.export_c(model, folder / "net.h", stream=True)
    library, state = compiled(folder / "net.h"), np.ones(report.state_bytes, np.uint8).ctypes
    library.net_reset(state)
    x = first_row(data(model)[0])
    for t in range(STEPS):
        y = in_time(model(x), t, t + 1)
        assert_close(call_c(library.net_step, in_time(x, t, t + 1), y, state), y, 1e-5)


def onnx(kind, folder):
    runtime, model = pytest.importorskip("onnxruntime"), build(kind)
    mx.export_onnx(model, folder / "net.onnx")
    session, x = runtime.InferenceSession(folder / "net.onnx"), data(model)[0]
    feeds = dict(zip((given.name for given in session.get_inputs()), as_exported(x), strict=True))
    assert_close(tuple(session.run(None, feeds)), model(x), 1e-5)


def save(kind, folder):
    """Also the other ways to copy a model, which work even where saving doesn't."""
    model, other = build(kind), build(kind, 1)
    x = data(model)[0]
    other.load_state_dict(model.state_dict())
    assert_close(other(x), model(x), 0)
    assert_close(pickle.loads(pickle.dumps(model))(x), model(x), 0)
    assert_close(model.to(dtype="float32")(x), model(x), 1e-5)
    assert model.summary().split()[-1] == f"{model.params.size:,}"
    model.save(folder / "model")
    assert_close(mx.load(folder / "model", backend="numpy")(x), model(x), 0)


def resume(kind, folder):
    """From the middle of an epoch."""
    model = build(kind)
    x, y = data(model)
    trainer_of(model).fit(x, y, batch_size=3, checkpoints=mx.Checkpoints(folder, every=1))
    resumed = mx.Trainer.load(min(folder.glob("step-*1.safetensors")), backend="numpy")
    resumed.fit(x, y, batch_size=3)
    assert_close(resumed.model(x), model(x), 0)


def fit(kind, _):
    model = build(kind)
    x, y = data(model)
    before = mse(model, x, y)
    history = trainer_of(model).fit(x, y, sample_weight=WEIGHTS, validation=(x, y, WEIGHTS))
    assert before != history.validation_loss[0] == pytest.approx(mse(model, x, y))


OPERATIONS = {
    **{f.__name__: f for f in (jacobian, derive, stream, ensemble, c, c_stream, onnx)},
    **{f.__name__: f for f in (save, resume, fit)},
    "lbfgs": functools.partial(solve, mx.LBFGS()),
    "lm": functools.partial(solve, mx.LevenbergMarquardt()),
    "broyden": functools.partial(solve, mx.SSBroyden()),
    "int": functools.partial(c, integers="int16"),
}


def cases():
    names, *rows = map(str.split, PAIRS.strip().splitlines())
    for kind, *marks in rows:
        for name, mark in zip(names, marks, strict=True):
            if mark != ".":
                yield pytest.param(kind, OPERATIONS[name], mark == "+", id=f"{kind}-{name}")


@pytest.mark.parametrize(("kind", "operation", "works"), [*cases()])
def test_a_pair_works_or_is_refused(kind, operation, works, tmp_path):
    if works:
        operation(kind, tmp_path)
    else:
        with pytest.raises(mx.ConfigError):
            operation(kind, tmp_path)

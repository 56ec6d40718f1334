import dataclasses
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import minidx as mx
from minidx.compiler.backends.native.batching import Planner
from minidx.compiler.backends.native.target import host
from minidx.models import file, passes
from minidx.models.model import engine_of
from minidx.serialization import limits
from minidx.training.trainer import step_of
from tools.stages import program_in

RELU = '{"type": "ReLU"}'
LINEAR = '{"type": "Linear", "in_features": %d, "out_features": %d}'
POOL = '{"type": "AvgPool2d", "kernel_size": %d, "stride": %d, "padding": %d}'
EMBEDDING = mx.to_json(mx.Embedding(2, 1))


def nested(depth, inner=LINEAR % (2, 2)):
    return '{"type": "Sequential", "layers": [' * (depth - 1) + inner + "]}" * (depth - 1)


def chain(*layers, shape=None):
    return f'{{"type": "Sequential", "input": {json.dumps(shape)}, "layers": [{",".join(layers)}]}}'


BEYOND = {
    "size": (lambda: RELU + " " * limits.CONFIG_BYTES, "limit of 16 MiB"),
    "depth": (lambda: nested(limits.DEPTH + 1), "limit on depth is 250"),
    "depth past the parser's": (lambda: nested(100_000), "limit on depth is 250"),
    "layers": (lambda: chain(*[RELU] * limits.LAYERS), "limit of 50,000"),
    "parameters": (lambda: LINEAR % (100_000, 10_000), "1,000,010,000 parameters"),
    "parameters in all": (lambda: chain(*[LINEAR % (20_000, 20_000)] * 3), "limit is 1,000,000"),
    "statistics": (
        lambda: '{"type": "Standardize", "num_features": 600000000}',
        "1,200,000,000 parameters",
    ),
    "input": (lambda: chain(RELU, shape=[10**6, 10**6]), "the input has shape"),
    "output": (lambda: chain(LINEAR % (1, 10**5), shape=[10**5, 1]), "output of layer 0"),
    "padding": (lambda: chain(POOL % (1_000_001, 1, 500_000), shape=[1, 2, 2]), "padded input"),
    "windows": (lambda: chain(POOL % (1000, 1, 0), shape=[1, 2000, 2000]), "limit is 100,000,000,"),
    "indices": (lambda: chain(EMBEDDING, shape=[20_000_000]), "20,000,000 indices"),
    "axes": (lambda: chain(RELU, shape=[1] * 100), "up to 30"),
}


@pytest.fixture(params=BEYOND)
def beyond(request):
    text, message = BEYOND[request.param]
    return text(), message


def test_json_beyond_a_limit_is_refused_before_anything_is_allocated(beyond):
    mx.from_json(chain(LINEAR % (1, 1)))
    tracemalloc.start()
    try:
        with pytest.raises(mx.ConfigError, match=beyond[1]):
            mx.from_json(beyond[0])
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def tampered(path, **sections):
    mx.Linear(2, 2).build(backend="numpy").save(path)
    contents = file.read(path)
    file.write(path, dataclasses.replace(contents, sections={**contents.sections, **sections}))
    return path


def test_the_limits_hold_inside_a_model_file(beyond, tmp_path):
    with pytest.raises(mx.CheckpointError, match=beyond[1]):
        mx.load(tampered(tmp_path / "model", net=beyond[0]))


def test_a_net_just_inside_the_parameter_limit_is_read():
    assert mx.from_json(LINEAR % (99_999, 10_000)) == mx.Linear(99_999, 10_000)


@pytest.mark.parametrize(
    "text", [nested(200), chain(*[LINEAR % (2, 2), RELU] * 600)], ids=["deep", "long"]
)
def test_a_deep_or_long_net_loads_again(text, tmp_path):
    model = mx.from_json(text).build(backend="numpy")
    model.save(tmp_path / "model")
    assert (mx.load(tmp_path / "model", backend="numpy")([1, 2]) == model([1, 2])).all()


def test_a_model_files_input_shape_is_bounded_too(tmp_path):
    header = {"input_shape": [10**6, 10**6, 2], "dtype": "float32", "columns": None}
    with pytest.raises(mx.CheckpointError, match="values a sample"):
        mx.load(tampered(tmp_path / "model", model=json.dumps(header)))


def test_the_most_axes_work(backend):
    model = (mx.Input(*[1] * 29, 2) >> mx.Linear(2, 3) >> mx.Softmax()).build(backend=backend)
    assert model(np.ones(model.input_shape)).sum() == pytest.approx(1)


REFUSALS = """
import resource, sys
import minidx as mx
from minidx import data, tables

resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
huge, model = sys.argv[1], mx.Linear(2, 2).build(backend="numpy")
for refused in [
    lambda: mx.load(huge),
    lambda: mx.Trainer.load(huge),
    lambda: mx.import_torch(model, huge),
    lambda: mx.import_rust(model, huge),
    lambda: mx.read_record(huge),
    lambda: data.read_idx(huge),
    lambda: mx.Input(*[1] * 100_000),
    lambda: mx.from_json('{"type": "Reshape", "dims": %s}' % ([1] * 100_000)),
    lambda: mx.from_json('{"type": "%s"}' % ("x" * 10_000_000)),
    lambda: mx.from_json('{"type": "ReLU", "%s": 1}' % ("x " * 5_000_000)),
    lambda: (mx.Input(1, 2, 2) >> mx.AvgPool2d(30_001, padding=15_000)).build()(
        [[[[1, 2], [3, 4]]]] * 2
    ),
]:
    try:
        refused()
    except mx.MinidxError as error:
        print(len(str(error)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and sparse files")
def test_refusals_are_short_and_fit_under_a_cap_on_memory_and_time(tmp_path):
    with open(tmp_path / "huge", "wb") as huge:
        huge.truncate(8 << 30)
    command = [sys.executable, "-c", REFUSALS, huge.name]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    lengths = [*map(int, done.stdout.split())]
    assert len(lengths) == REFUSALS.count("lambda"), done.stderr
    assert max(lengths) < 1500


@pytest.mark.parametrize("training", [False, True])
def test_long_causal_attention_needs_the_memory_of_a_few_rows(training):
    model = (mx.Input(1500, 8) >> mx.MultiheadAttention(8, 4, causal=True)).build(backend="numpy")
    x, trainer = np.zeros((1, 1500, 8)), mx.Trainer(model, mx.MSE(), mx.Adam())
    trainer.step(x, x) if training else model(x)
    function = step_of(trainer) if training else engine_of(model).function(passes.forward)
    planner, scores = Planner(program_in(function), host(), 4), 4 * 1500**2 * 4
    for rows in (2, 32, 500):
        scratch = planner.plan(planner.choose(rows)).scratch_bytes(rows, 1)
        assert scratch < 8 * scores + 8 * rows * x.nbytes

"""What can be seen of the CUDA back end without a device, in a few seconds."""

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from tests.compiler.backends.cuda import emulator
from tests.compiler.backends.cuda.nets import EVERY_KIND
from tests.layer_table import ready_model, rows_for
from tests.random_nets import OPTIMIZERS, assert_same_behaviour, behaviour


@pytest.mark.parametrize("name", EVERY_KIND)
def test_results_are_right_in_whatever_order_threads_run(name, machine):
    def run(backend):
        return behaviour(EVERY_KIND[name], OPTIMIZERS[1], (33,), backend=backend)

    forwards = run("cuda")
    assert_same_behaviour(forwards, run("numpy"), "float32")
    machine.backwards = True
    np.testing.assert_equal(run("cuda"), forwards)


class SlicedIndices(mx.AnyLayer):
    def forward(self, x, scope):
        table = scope.parameter("table", (4, 11), lambda rng, shape: rng.normal(size=shape))
        return ops.sparse_linear(x[1:3], table)


def test_a_scatter_reads_only_its_slice_of_the_indices(machine):
    def run(backend):
        return behaviour(mx.Input(4, 3) >> SlicedIndices(), OPTIMIZERS[0], (5,), backend=backend)

    assert_same_behaviour(run("cuda"), run("numpy"), "float32")


def test_other_batch_sizes_and_rates_compile_nothing(machine):
    def train(rate, size):
        trainer = mx.Trainer(mx.Linear(5, 3).build(backend="cuda"), mx.MSE(), mx.Adam(rate))
        trainer.fit(*rows_for(trainer.model, 50), batch_size=size)
        return set(machine.sources)

    assert train(0.01, 8) == train(0.02, 13)


def test_steps_replay_one_graph(machine):
    trainer = mx.Trainer(mx.Linear(5, 3).build(backend="cuda"), mx.MSE(), mx.Adam())
    trainer.fit(*rows_for(trainer.model, 50), batch_size=8, epochs=3)
    assert (machine.counts["captures"], machine.counts["replays"]) == (1, trainer.steps - 1)


def test_auto_never_picks_cuda(machine):
    assert mx.Linear(5, 3).build(backend="cuda").backend == "cuda"
    assert mx.Linear(5, 3).build().backend == "native"


def test_no_cupy():
    with emulator.replacing_cupy(None), pytest.raises(ImportError, match=r"cupy.*\[cuda"):
        mx.Linear(5, 3).build(backend="cuda")


def test_no_device(machine):
    machine.devices = 0
    with pytest.raises(mx.ConfigError, match=r"no CUDA device .*cudaErrorNoDevice"):
        mx.Linear(5, 3).build(backend="cuda")


def test_a_gpu_before_turing(machine):
    machine.compute_capability = 61
    with pytest.raises(mx.ConfigError, match=r"gpu-architecture .* 7\.5 \(Turing\)"):
        mx.Linear(5, 3).build(backend="cuda")(np.zeros(5))


def test_too_little_memory_for_the_weights(machine):
    model = mx.Linear(1024, 1024).build(backend="cuda")
    machine.memory = 1 << 20
    with pytest.raises(mx.ConfigError, match=r"too little memory for the weights: 4.\d MiB are"):
        model(np.zeros(1024))


def test_too_little_memory_for_a_batch_changes_nothing(machine):
    trainer = mx.Trainer(ready_model(mx.Linear(5, 3), backend="cuda"), mx.MSE(), mx.Adam())
    (x, y), before = rows_for(trainer.model, 50_000), trainer.model.params.to_vector()
    machine.memory = 3 << 20
    with pytest.raises(mx.ConfigError, match="too little memory for a batch of 50,000 rows"):
        trainer.fit(x, y, batch_size=len(x))
    assert trainer.steps == 0
    np.testing.assert_array_equal(trainer.model.params.to_vector(), before)
    trainer.fit(x[:50], y[:50])
    assert trainer.steps == 2


def test_a_batch_past_32_bit_indices_is_refused(machine):
    model = (mx.Linear(1, 50_000) >> mx.Linear(50_000, 1)).build(backend="cuda")
    x = np.zeros((50_000, 1))
    with pytest.raises(mx.ConfigError, match="allows 42,928 rows, not 50,000"):
        model.loss_and_grads(x, x, mx.MSE())


def launched(body):
    """What a block of four threads leaves in `out`."""
    source = f'typedef float real;\nextern "C" __global__ void test(int *out) {{\n  {body}\n}}\n'
    kernel, out = emulator.RawModule(source).get_function("test"), np.zeros(4, np.int32)
    (stream := emulator.Stream(non_blocking=True)).use()
    kernel((1, 1), (4,), (np.uint64(out.ctypes.data),))
    stream.synchronize()
    return out.tolist()


def test_the_emulator_shows_a_missing_or_divergent_barrier(machine):
    mirror = "__shared__ int s[4]; s[threadIdx.x] = threadIdx.x + 1; {} out[threadIdx.x] = s[3];"
    assert launched(mirror.format("__syncthreads();")) == [4, 4, 4, 4]
    assert launched(mirror.format("")) == [0, 0, 0, 4]
    with pytest.raises(AssertionError, match="only some threads"):
        launched(mirror.format("if (threadIdx.x) __syncthreads();"))


def test_the_users_stream_stays_current(machine):
    (own := emulator.Stream(non_blocking=False)).use()
    mx.Linear(2, 1).build(backend="cuda")([0.0, 1.0])
    assert machine.stream is own

"""Code for processors that the host is not: AArch64 runs under qemu, and AVX-512 must compile."""

import shutil
import subprocess

import numpy as np
import pytest

import minidx as mx
from minidx.compiler import backends
from minidx.compiler.backends.native import executable, jit
from minidx.compiler.backends.native.target import Target
from minidx.compiler.backends.numpy import NumpyBackend
from minidx.compiler.graph.program import ORDER
from tests.layer_table import rows_for
from tests.random_nets import OPTIMIZERS, assert_same_behaviour, behaviour, random_net
from tools.stages import program_in

ARM = Target.of("aarch64-unknown-linux-gnu", "generic", "+neon")

# Reads the arrays from standard input, calls the code on three threads, and writes them back.
HARNESS = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
void run(int64_t *frame, int threads, int start, int stop, int step);
int main(void) {
    int64_t head[5], sizes[64], frame[64];
    if (fread(head, 8, 5, stdin) != 5 || fread(sizes, 8, head[4], stdin) != head[4]) return 1;
    frame[0] = head[0];
    for (int k = 0; k < head[4]; k++) {
        void *array = aligned_alloc(64, sizes[k] / 64 * 64 + 192);
        if (k > 0 && fread(array, 1, sizes[k], stdin) != sizes[k]) return 1;
        frame[k + 1] = k == 1 && sizes[k] == 0 ? 0 : (int64_t)array;
    }
    run(frame, 3, head[1], head[2], head[3]);
    for (int k = 2; k < head[4]; k++) fwrite((void *)frame[k + 1], 1, sizes[k], stdout);
    volatile double tiny = 1e-323;
    return tiny * 2 == 0;
}
"""


class Emulated(NumpyBackend):
    """A back end that links each program for AArch64, and runs it under qemu."""

    name = "emulated"

    def __init__(self, folder, program=None, dtype=None):
        self.folder, self.program, self.dtype, self.built = folder, program, dtype, {}

    def compile(self, program, dtype):
        return Emulated(self.folder, program, dtype)

    def build(self, one_row):
        plan, source = executable.generate(
            self.program, ARM, self.dtype.itemsize, "one row" if one_row else "tiles"
        )
        binary = self.folder / str(len(list(self.folder.iterdir())))
        binary.with_suffix(".o").write_bytes(jit.object_code(source, ARM))
        command = ["aarch64-linux-gnu-gcc", "-static", "-xc", "-", "-xnone", f"{binary}.o", "-lm"]
        subprocess.run([*command, "-o", binary], input=HARNESS.encode(), check=True)
        return plan, binary

    def bind(self, arrays, batch_size):
        if (batch_size == 1) not in self.built:
            self.built[batch_size == 1] = self.build(batch_size == 1)
        plan, binary = self.built[batch_size == 1]
        used = [arrays[name] for name in executable.array_names(self.program)]

        def run(start, stop, step):
            sent = [arrays.get(ORDER, np.zeros(0)), *used]
            sizes = [plan.scratch_bytes(batch_size, 3), *(array.nbytes for array in sent)]
            head = np.array([batch_size, start, stop, step, len(sizes), *sizes], np.int64)
            request = b"".join(array.tobytes() for array in (head, *sent))
            reply = subprocess.check_output(["qemu-aarch64", binary], input=request)
            for array in used:
                if array.flags.writeable:
                    array.reshape(-1)[...] = np.frombuffer(reply[: array.nbytes], array.dtype)
                else:
                    assert reply[: array.nbytes] == array.tobytes()
                reply = reply[array.nbytes :]

        return run


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
@pytest.mark.parametrize("seed", range(8))
def test_aarch64_agrees_with_numpy(seed, tmp_path, monkeypatch):
    dtype = "float32" if seed % 3 else "float64"
    arguments = random_net(seed), OPTIMIZERS[seed % 4], (1, 33)
    expected = behaviour(*arguments, backend="numpy", dtype=dtype)
    monkeypatch.setattr(backends, "choose", lambda *_: Emulated(tmp_path))
    assert_same_behaviour(behaviour(*arguments, dtype=dtype), expected, dtype)
    assert list(tmp_path.glob("*.o"))


def training_source(seed, target):
    model = random_net(seed).build(backend="numpy")
    trainer = mx.Trainer(model, mx.MSE(), mx.Adam())
    trainer.step(*rows_for(model, 2))
    program = program_in(trainer._step)
    return executable.generate(program, target, 4)[1]


@pytest.mark.parametrize(
    ("triple", "cpu", "start"),
    [
        ("arm64-apple-darwin23", "apple-m1", b"_pthread_create"),
        ("x86_64-apple-darwin23", "haswell", b"_pthread_create"),
        ("x86_64-pc-windows-msvc", "haswell", b"CreateThread"),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_code_for_other_systems_compiles_and_starts_threads(triple, cpu, start, seed):
    target = Target.of(triple, cpu, "")
    assert start in jit.object_code(training_source(seed, target), target)


@pytest.mark.parametrize("cpu", ["znver4", "skylake-avx512"])
@pytest.mark.parametrize("seed", range(4))
def test_avx512_code_uses_whole_registers(cpu, seed):
    target = Target.of("x86_64-unknown-linux-gnu", cpu, "+avx512f")
    source = training_source(seed, target)
    lines = jit._machine(target).emit_assembly(jit.llvm.parse_assembly(source)).splitlines()
    products = [line for line in lines if "vfmadd" in line and "ps" in line]
    assert sum("zmm" in line for line in products) > 0.9 * len(products) > 0

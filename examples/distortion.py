"""Train an LSTM to imitate a guitar pedal's diode clipper, and run it in C. Needs `cc`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import minidx as mx

RATE, LENGTH = 48_000, 256
MAIN = r"""
#include <stdio.h>
#include <time.h>
#include "pedal.h"

static float dry[COUNT], wet[COUNT];

int main(void) {
    pedal_state state;
    clock_t began;
    int t, pass;
    for (t = 0; t < COUNT; t++)
        if (scanf("%f", &dry[t]) != 1) return 1;
    began = clock();
    for (pass = 0; pass < 20; pass++) {
        pedal_reset(&state);
        for (t = 0; t < COUNT; t++) pedal_step(&state, &dry[t], &wet[t]);
    }
    printf("%g\n", (double)(clock() - began) / CLOCKS_PER_SEC / 20);
    for (t = 0; t < COUNT; t++) printf("%g\n", wet[t]);
    return 0;
}
"""

compiler = shutil.which("cc") or sys.exit("this example needs a C compiler on the path as `cc`")
rng = np.random.default_rng(0)


def chords(count: int, length: int) -> np.ndarray:
    """Each row is a sum of five tones, with an amplitude from almost 0 to a few volts."""
    pitch, phase = 80 * 50 ** rng.random((count, 5, 1)), rng.uniform(0, 2 * np.pi, (count, 5, 1))
    tones = np.sin(2 * np.pi * pitch * np.arange(length) / RATE + phase)
    return np.asarray(rng.random((count, 1)) * tones.sum(1))


def circuit(volts: np.ndarray) -> np.ndarray:
    """Simulate 2.2 kΩ into 10 nF and two diodes, by backward Euler with Newton's method."""
    ohms, farads, saturation, thermal = 2200, 10e-9, 2.52e-9, 0.0453
    leak, outputs = 1 / (ohms * farads * RATE), [np.zeros(len(volts))]
    for given in volts.T:
        v = before = outputs[-1]
        for _ in range(12):
            diodes = 2 * saturation * ohms * leak
            excess = v - before - leak * (given - v) + diodes * np.sinh(v / thermal)
            slope = 1 + leak + diodes / thermal * np.cosh(v / thermal)
            v = v - np.clip(excess / slope, -0.1, 0.1)
        outputs.append(v)
    return np.stack(outputs[1:], 1)


dry = chords(512, LENGTH)
model = (mx.Input(LENGTH, 1) >> mx.LSTM(1, 16) >> mx.Linear(16, 1)).build(seed=0)
trainer = mx.Trainer(model, mx.MSE(), mx.Adam(mx.CosineDecay(0.02, 0.0, steps=960)))
trainer.fit(dry[..., None], circuit(dry)[..., None], epochs=30, batch_size=16)

# The test signal is 16 chords in a row, 32 times as long as a training sequence.
song = chords(16, 2 * LENGTH).ravel()
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    print(mx.export_c(model, folder / "pedal.h", "pedal", stream=True))
    (folder / "main.c").write_text(MAIN)
    flags = ["-O3", "-march=native", f"-DCOUNT={len(song)}"]
    subprocess.run([compiler, *flags, "main.c", "-lm", "-o", "main"], cwd=folder, check=True)
    answer = subprocess.check_output([folder / "main"], input=" ".join(map(str, song)), text=True)

seconds, *wet = map(float, answer.split())
true = circuit(song[None])[0]
print(f"error-to-signal ratio in C: {np.sum((wet - true) ** 2) / np.sum(true**2):.5f}")
print(f"speed: {len(song) / RATE / seconds:.1f} times real time at 48 kHz")

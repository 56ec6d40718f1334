"""A surrogate with error bars: an ensemble whose nets predict a mean and a standard deviation.

The nets train in parallel threads. The ensemble is then exported as one C function. Needs `cc`.
"""

import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import minidx as mx

MAIN = r"""
#include <stdio.h>
#include "range.h"

int main(void) {
    float launch[RANGE_INPUT_SIZE], means[RANGE_OUTPUT_0_SIZE], stds[RANGE_OUTPUT_1_SIZE];
    while (scanf("%f %f", &launch[0], &launch[1]) == 2) {
        const int members = RANGE_OUTPUT_0_SIZE;
        float mean = 0, variance = 0;
        range_forward(launch, means, stds);
        for (int k = 0; k < members; k++) mean += means[k] / members;
        /* Total variance: the noise that the members predict, plus their disagreement. */
        for (int k = 0; k < members; k++)
            variance += (stds[k] * stds[k] + (means[k] - mean) * (means[k] - mean)) / members;
        printf("%f %f\n", mean, sqrtf(variance));
    }
    return 0;
}
"""

compiler = shutil.which("cc") or sys.exit("this example needs a C compiler on the path as `cc`")
rng = np.random.default_rng(0)


def shots(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Launch speeds and angles, and ranges in metres. Wind makes the longer flights noisier."""
    launch = rng.uniform([10, 0.2], [60, 1.3], (count, 2))
    speed, angle = launch.T
    seconds = 2 * speed * np.sin(angle) / 9.81
    return launch, (speed * np.cos(angle) + rng.normal(0, 1.5, count)) * seconds


x, y = shots(2000)
net = mx.Sequential(
    mx.Standardize(2),
    mx.Linear(2, 32) >> mx.SiLU() >> mx.Linear(32, 32) >> mx.SiLU(),
    mx.Fork(mx.Linear(32, 1), mx.Linear(32, 1) >> mx.Softplus()),
    mx.Unstandardize(1),
)


def member(seed: int) -> mx.AnyModel:
    model, optimizer = net.build(seed, threads=1), mx.Adam(mx.CosineDecay(0.01, 0.0, steps=4000))
    trainer = mx.Trainer(model, mx.GaussianNLL(), optimizer, seed)
    trainer.fit(x, y, epochs=100, batch_size=50, progress=False)
    return model


with ThreadPoolExecutor() as pool:
    ensemble = mx.ensemble(pool.map(member, range(5)))

fresh, ranges = shots(5000)
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    print(mx.export_c(ensemble, folder / "range.h", "range"))
    (folder / "main.c").write_text(MAIN)
    subprocess.run([compiler, "-O2", "main.c", "-lm", "-o", "main"], cwd=folder, check=True)
    lines = "".join(f"{speed} {angle}\n" for speed, angle in fresh)
    answers = subprocess.check_output([folder / "main"], input=lines, text=True)

mean, std = np.loadtxt(answers.splitlines()).T
coverage = np.mean(abs(ranges - mean) < 1.645 * std)
print(f"the 90% intervals from C cover {coverage:.1%} of fresh shots")
print(f"their half-widths go from {1.645 * std.min():.1f} m to {1.645 * std.max():.1f} m")
assert 0.85 <= coverage <= 0.95

"""A warm `MLPClassifier.fit` on the digits: scikit-learn's time over minidx's, on one core.

Both sides get the same arguments and the same float32 rows, which is scikit-learn's faster dtype.
"""

import statistics
import warnings

import numpy as np
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from benchmarks.timing import seconds
from minidx.sklearn import MLPClassifier

CASES = {"default": {}, "batch_size=32": {"batch_size": 32}}
TARGETS = {"default": 5, "batch_size=32": 10}


def _ratio(x, y, options, repeats):
    ours = MLPClassifier(random_state=0, threads=1, **options)
    theirs = neural_network.MLPClassifier(random_state=0, **options)
    # These fits compile, and show that both sides do the same work.
    curves = [estimator.fit(x, y).loss_curve_ for estimator in (ours, theirs)]
    np.testing.assert_allclose(curves[0][:5], curves[1][:5], rtol=0.01)
    times = [[seconds(estimator.fit, x, y) for estimator in (ours, theirs)] for _ in range(repeats)]
    mine, peer = (statistics.median(column) for column in zip(*times, strict=True))
    print(
        f"{options or 'default'}: minidx {1e3 * mine:.0f} ms for {ours.n_iter_} epochs, "
        f"scikit-learn {1e3 * peer:.0f} ms for {theirs.n_iter_}"
    )
    # Rounding may stop the two runs at different epochs, and that must not count as speed.
    return (peer / theirs.n_iter_) / (mine / ours.n_iter_)


def ratios(repeats=5):
    """How many times as fast minidx is in each of `CASES`: medians of interleaved fits."""
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32)
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return {name: _ratio(x, y, options, repeats) for name, options in CASES.items()}


def main():
    for name, ratio in ratios().items():
        print(f"{name}: {ratio:.1f} times as fast (target {TARGETS[name]})")

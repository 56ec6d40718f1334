"""A cross-validated grid search on the digits, on this machine's cores or on a Dask cluster.

    python examples/sweep.py
    python examples/sweep.py tcp://127.0.0.1:8786

Needs the "sklearn" extra and, for a cluster, `dask[distributed]`.
"""

import argparse
from contextlib import ExitStack

import joblib
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split

from minidx.sklearn import MLPClassifier

# Only the layer sizes affect the machine code, so these twelve settings compile two programs.
GRID: dict[str, list[object]] = {
    "hidden_layer_sizes": [(32,), (64, 32)],
    "learning_rate_init": [3e-3, 1e-2],
    "alpha": [1e-4, 1e-2, 1e-1],
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Search for a good classifier of digits.")
    parser.add_argument("address", nargs="?", help="a Dask scheduler (default: local processes)")
    address = parser.parse_args().address

    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x / 16, y, random_state=0, stratify=y)
    # The search runs one fit on each core, so each fit uses one thread.
    classifier = MLPClassifier(batch_size=64, early_stopping=True, random_state=0, threads=1)
    search = GridSearchCV(classifier, GRID, cv=3, n_jobs=-1, error_score="raise")

    with ExitStack() as stack:
        if address:
            from distributed import Client

            stack.enter_context(Client(address))
            stack.enter_context(joblib.parallel_config(backend="dask"))
        search.fit(x_train, y_train)

    results = search.cv_results_
    for score, setting in zip(results["mean_test_score"], results["params"], strict=True):
        print(f"{score:.4f}  {setting}")
    print(f"best: {search.best_params_}")
    print(f"test accuracy: {search.score(x_test, y_test):.4f}")


if __name__ == "__main__":
    main()

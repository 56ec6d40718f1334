"""The estimators with their default arguments: scikit-learn's checks, and its scores."""

import numpy as np
import pytest
from sklearn import neural_network
from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import minidx.sklearn
from minidx.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ROUNDING = "asks for a relative error of 1e-7, which is float32's last bit; passes in float64"
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": ROUNDING,
    "check_sample_weight_equivalence_on_sparse_data": ROUNDING,
}


@parametrize_with_checks(
    [MLPClassifier(), MLPRegressor()], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
def test_check_estimator(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("name", "load", "options", "least"),
    [
        ("MLPClassifier", load_digits, {}, 0.96),
        ("MLPRegressor", load_diabetes, {"max_iter": 1500}, 0.3),
    ],
    ids=["digits", "diabetes"],
)
def test_scores_match_scikit_learns(name, load, options, least):
    scores = np.zeros((3, 2))
    for seed in range(3):
        x, x_test, y, y_test = train_test_split(*load(return_X_y=True), random_state=seed)
        for side, module in enumerate((minidx.sklearn, neural_network)):
            estimator = getattr(module, name)(random_state=seed, **options)
            pipeline = make_pipeline(StandardScaler(), estimator).fit(x, y)
            scores[seed, side] = pipeline.score(x_test, y_test)
    print(f"{name}: minidx {scores[:, 0].mean():.4f}, scikit-learn {scores[:, 1].mean():.4f}")
    np.testing.assert_allclose(scores[:, 0], scores[:, 1], atol=0.01)
    assert scores[:, 0].mean() > least

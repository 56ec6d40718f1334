"""scikit-learn's own checks of an estimator. In float64 none is expected to fail."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from minidx.sklearn import MLPClassifier, MLPRegressor

QUICK = {"hidden_layer_sizes": (12,), "learning_rate_init": 0.05, "max_iter": 15}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [cls(**QUICK, dtype="float64", backend="numpy") for cls in (MLPClassifier, MLPRegressor)]
)
def test_check_estimator(estimator, check):
    check(estimator)

"""scikit-learn estimators. They need the "sklearn" extra.

`MLPClassifier` and `MLPRegressor` replace those of `sklearn.neural_network`. `TableClassifier` and
`TableRegressor` take data frames with text, dates and missing values.
"""

from minidx.errors import needs_extra

with needs_extra("sklearn"):
    import sklearn  # noqa: F401  (first, so that it is the package that a failure names)

from minidx.sklearn.classifier import MLPClassifier
from minidx.sklearn.regressor import MLPRegressor
from minidx.sklearn.tables import TableClassifier, TableRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TableClassifier", "TableRegressor"]

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

class GridSearchCV(BaseEstimator):
    cv_results_: dict[str, Any]
    best_params_: dict[str, Any]
    best_score_: float
    def __init__(
        self,
        estimator: BaseEstimator,
        param_grid: Mapping[str, Sequence[object]],
        *,
        n_jobs: int | None = None,
        cv: int | None = None,
        error_score: float | str = ...,
    ) -> None: ...
    def fit(self, X: object, y: ArrayLike | None = None) -> Self: ...
    def score(self, X: object, y: ArrayLike | None = None) -> float: ...

def train_test_split(
    *arrays: NDArray[Any],
    test_size: float | None = None,
    train_size: float | None = None,
    random_state: int | np.random.RandomState | None = None,
    shuffle: bool = True,
    stratify: ArrayLike | None = None,
) -> list[NDArray[Any]]: ...

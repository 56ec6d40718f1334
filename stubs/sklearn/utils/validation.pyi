from typing import Any

from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

def check_array(array: object, *, accept_sparse: str, dtype: str, input_name: str) -> Any: ...
def check_is_fitted(estimator: BaseEstimator) -> None: ...
def column_or_1d(y: ArrayLike, *, warn: bool = False) -> NDArray[Any]: ...
def validate_data(
    _estimator: BaseEstimator,
    /,
    X: object = ...,
    y: object = ...,
    reset: bool = True,
    **check_params: Any,
) -> Any: ...

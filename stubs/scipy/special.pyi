from typing import Any

import numpy as np
from numpy.typing import NDArray

def log_expit(x: NDArray[Any], /) -> NDArray[np.floating[Any]]: ...
def log_softmax(x: NDArray[Any], axis: int | None = None) -> NDArray[np.floating[Any]]: ...

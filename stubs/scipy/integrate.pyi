from collections.abc import Callable
from typing import Any

def solve_ivp(fun: Callable[..., Any], t_span: Any, y0: Any, **options: Any) -> Any: ...

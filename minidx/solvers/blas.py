"""One BLAS thread for a small problem. More spin on its small products, which is very slow when
other processes keep the cores busy."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from minidx.errors import needs_extra

# The setting belongs to the process, so the last solver to end restores it.
_lock, _solvers, _limit = threading.Lock(), set[object](), ExitStack()


@functools.cache  # finding the libraries takes milliseconds
def _libraries() -> Any:
    with needs_extra("solvers"):
        import scipy.linalg  # noqa: F401  # it loads a BLAS of its own
        from threadpoolctl import ThreadpoolController
    return ThreadpoolController()


@contextmanager
def one_thread() -> Iterator[None]:
    with _lock:
        if not _solvers:
            _limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _solvers.add(own := object())
    try:
        yield
    finally:
        with _lock:
            _solvers.remove(own)
            if not _solvers:
                _limit.close()

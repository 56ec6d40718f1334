"""Back ends run programs. They know ops, never layers."""

import functools
import warnings

from numpy.typing import DTypeLike

from minidx.compiler.backends.base import Backend, Placement
from minidx.compiler.backends.locks import COMPILING
from minidx.compiler.backends.numpy import NumpyBackend
from minidx.compiler.precision import precision_of
from minidx.config.rules import COUNT, one_of, optional
from minidx.errors import ConfigError


def placement(dtype: DTypeLike, backend: str, threads: int | None) -> Placement:
    return Placement(precision_of(dtype), backend, threads, choose(backend, threads))


def choose(name: str, threads: int | None) -> Backend:
    one_of("auto", "native", "numpy", "cuda").check("backend", name)
    optional(COUNT).check("threads", threads)
    if name == "cuda":
        from minidx.compiler.backends.cuda.executable import CudaBackend

        return CudaBackend(functools.partial(choose, "auto", None))
    if name == "numpy":
        return NumpyBackend()
    try:
        with COMPILING:
            from minidx.compiler.backends.native import NativeBackend, jit

            jit.check_execution()
    except (ImportError, OSError) as error:
        problem = f"LLVM does not load here ({error})"
        if name == "native":
            raise ConfigError(f'{problem}; use backend="numpy"') from error
        _warn_once(f"{problem}, so minidx runs on NumPy, slowly")
        return NumpyBackend()
    return NativeBackend(threads)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)

import functools
import gc
import os
import sys

import pytest

# Before NumPy loads. The workers of `-n` fill the cores already, and idle BLAS threads spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import minidx as mx
from tests.compiler.backends.cuda import emulator


def pytest_configure(config):
    os.environ["MINIDX_PLUGIN_RAISES"] = "1"
    config.addinivalue_line(
        "markers", "device: runs on the CUDA device, and is skipped without one"
    )


def pytest_collection_finish():
    # The collector would otherwise scan every test and imported library again and again.
    gc.freeze()


@functools.cache
def _why_no_device():
    try:
        mx.Linear(1, 1).build(backend="cuda")
    except mx.MinidxError as error:
        return str(error)
    return None


@pytest.fixture
def cuda(monkeypatch):
    """Skips a test without a device, unless MINIDX_TEST_CUDA is "emulated" or "sanitized".

    With "apart", it prepares the device's memory for compute-sanitizer.
    """
    mode = os.environ.get("MINIDX_TEST_CUDA")
    if mode in ("emulated", "sanitized"):
        folder, strict = os.environ.get("MINIDX_TEST_CUDA_SOURCES"), mode == "sanitized"
        with emulator.emulating(sanitize=strict, backwards=strict, source_folder=folder):
            yield
        return
    if reason := _why_no_device():
        pytest.skip(reason)
    if mode == "apart":
        emulator.keep_values_apart(monkeypatch)
        sys.modules["cupy"].cuda.set_allocator(None)
    yield


@pytest.fixture(params=["numpy", "native", pytest.param("cuda", marks=pytest.mark.device)])
def backend(request):
    """The name of each back end in turn."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache. The workers of `-n` share one."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIDX_CACHE_DIR", str(folder / "cache"))
        yield

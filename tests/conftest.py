import pytest


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    """The name of each back end in turn."""
    return request.param


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIDX_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield

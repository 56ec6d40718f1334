import pytest


@pytest.fixture(params=["numpy"])
def backend(request):
    """The name of each back end in turn."""
    return request.param

import os

import pytest

from tests import backends


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keeps the tests' kernels and tuning records away from the user's."""
    with pytest.MonkeyPatch.context() as patch:
        folder = os.environ.get("AKG_COMPARE_TEST_HOME") or tmp_path_factory.mktemp("home")
        patch.setenv("AKG_COMPARE_HOME", str(folder))
        yield folder


@pytest.fixture(params=backends.NAMES)
def backend(request):
    """Runs a test on each target: `backend.run(function, *numpy_operands, **options)`."""
    return backends.named(request.param)


@pytest.fixture
def cuda():
    """The CUDA backend alone."""
    return backends.Cuda()

import collections
import os
import re

import pytest

from akg_compare.runtime import worker
from tests import backends, processes


def pytest_addoption(parser):
    parser.addoption(
        "--only-hardware-skips",
        action="store_true",
        help="fail if a test skips for want of anything but a GPU or an x86 CPU",
    )


# The emulator compiles each kernel twice, so a plain run takes every fourth case of these sweeps.
SWEEPS = ("api/", "trace/", "diffing/test_diff", "schedules/test_choices", "export/test_found")
SAMPLE = 4


def pytest_collection_modifyitems(config, items):
    if backends.RUNS_ALL:
        return
    emulated = collections.defaultdict(list)
    for item in items:
        is_sweep = item.nodeid.removeprefix("tests/").startswith(SWEEPS)
        if is_sweep and re.search(r"[\[-]cuda[\]-]", item.name):
            emulated[item.path, item.originalname].append(item)
    long = [cases for cases in emulated.values() if len(cases) >= SAMPLE]
    left = {item for cases in long for item in cases if cases.index(item) % SAMPLE}
    left |= {item for item in items if item.get_closest_marker("exhaustive")}
    config.hook.pytest_deselected(items=[*left])
    items[:] = [item for item in items if item not in left]


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and session.config.getoption("--only-hardware-skips"):
        for report in reporter.stats.get("skipped", ()):
            if not re.search("GPU|x86", reason := report.longrepr[2]):
                reporter.write_line(f"\n{report.nodeid} must run. {reason}", red=True)
                session.exitstatus = pytest.ExitCode.TESTS_FAILED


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


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    """Starts from no kernels and no tuning records, and leaves none in memory."""
    monkeypatch.setenv("AKG_COMPARE_HOME", str(tmp_path))
    processes.forget_kernels()
    yield tmp_path
    processes.forget_kernels()


@pytest.fixture
def compiles(own_home, monkeypatch):
    """Lists the arguments of each request that reaches the compiler."""
    requests, call = [], worker.call
    monkeypatch.setattr(worker, "call", lambda name, *r: requests.append(r) or call(name, *r))
    return requests

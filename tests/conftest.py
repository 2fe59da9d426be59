import os
import re
import shutil
from importlib.util import find_spec

import pytest

import akg_compare as ac
from akg_compare.frontend import whole
from akg_compare.runtime import source, worker
from benchmarks.other_functions import import_torchvision
from tests import backends, processes, sampling, strict

# ONNX Runtime reads this at its import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--only-hardware-skips",
        action="store_true",
        help="fail if a test skips for want of anything but a GPU or an x86 CPU",
    )


def pytest_collection_modifyitems(config, items):
    if backends.RUNS_ALL:
        if find_spec("transformers"):
            # It imports torchvision wherever that is installed.
            import_torchvision()
        return
    left = sampling.left_out(items)
    config.hook.pytest_deselected(items=[*left])
    items[:] = [item for item in items if item not in left]


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and session.config.getoption("--only-hardware-skips"):
        for report in reporter.stats.get("skipped", ()):
            if not re.search("GPU|x86", reason := report.longrepr[2]):
                reporter.write_line(f"\n{report.nodeid} must run. {reason}", red=True)
                session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_configure(config):
    """Keeps the tests' kernels away from the user's, and for the next run of the same compiler."""
    if not os.environ.get("AKG_COMPARE_TEST_HOME"):
        homes = config.rootpath / ".pytest_cache" / "homes"
        for old in homes.glob("*"):
            if not old.name.startswith(source.as_first_seen()[:16]):
                shutil.rmtree(old, ignore_errors=True)
        # The emulator's quick images are of no use to a GPU, or to a run that checks NVRTC's.
        is_real = backends.RUNS_ALL or os.path.exists("/dev/nvidiactl")
        home = homes / f"{source.as_first_seen()[:16]}-{'real' if is_real else 'quick'}"
        shutil.rmtree(home / "tuning", ignore_errors=True)
        os.environ["AKG_COMPARE_TEST_HOME"] = str(home)
    os.environ["AKG_COMPARE_HOME"] = os.environ["AKG_COMPARE_TEST_HOME"]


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
def all_strict(monkeypatch):
    """Makes `ac.fuse` strict in the examples and the benchmarks, which use the default."""
    monkeypatch.setattr(ac, "fuse", strict.fuse)


@pytest.fixture
def traces(monkeypatch):
    """Lists the dtypes and ranks of each trace that a fused function finishes."""
    finished, trace = [], whole.Version.trace

    def noting(self, options, operands, shapes):
        results = trace(self, options, operands, shapes)
        finished.append([(each.dtype, each.rank) for each in operands])
        return results

    monkeypatch.setattr(whole.Version, "trace", noting)
    return finished


@pytest.fixture
def compiles(own_home, monkeypatch):
    """Lists the arguments of each request that reaches the compiler."""
    requests, call = [], worker.call
    monkeypatch.setattr(worker, "call", lambda name, *r: requests.append(r) or call(name, *r))
    return requests

import collections
import os
import re
import shutil
from importlib.util import find_spec

import pytest

import akg_compare as ac
from akg_compare.frontend import whole
from akg_compare.runtime import source, worker
from benchmarks.other_functions import import_torchvision
from tests import backends, processes, strict

# ONNX Runtime reads this at its import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--only-hardware-skips",
        action="store_true",
        help="fail if a test skips for want of anything but a GPU or an x86 CPU",
    )


# Each case of a sweep compiles its own kernels, and the emulator compiles them twice. So a plain
# run takes every sixth CUDA case of these tests,
EMULATED = (
    "api/",
    "frontend/",
    "verify/test_diff",
    "schedules/test_choices",
    "compiler/export/test_found",
)
# and of these, whose other cases differ only in a dtype, a layout or a size, one in so many.
SAMPLED = {
    "api/test_aggregates.py::test_any_strides": 2,
    "api/test_aggregates.py::test_every_total": 3,
    "api/test_aggregates.py::test_no_total": 2,
    "api/test_aggregates.py::test_special": 4,
    "api/test_aggregates.py::test_sums_have": 2,
    "api/test_dtype_pairs.py::test_arithmetic": 3,
    "api/test_dtype_pairs.py::test_python_scalars_compare": 5,
    "api/test_dtype_pairs.py::test_six": 2,
    "api/test_exactness.py::test_false_identities_on_te": 2,
    "api/test_lookups.py::test_isin_is": 3,
    "compiler/codegen/test_cuda_code.py::test_wide": 2,
    "compiler/export/test_found_lengths.py::test_no_choice": 4,
    "frontend/dispatch/test_dask.py::test_operators": 3,
    "frontend/dispatch/test_dask_faults.py::test_only": 3,
    "frontend/stepwise/test_any_function.py::test_the_corpus": 12,
    "frontend/test_corpus.py": 5,
    "frontend/test_functions.py::test_as_numpy": 2,
    "frontend/test_tensors.py::test_as_torch": 2,
    "frontend/test_views.py::test_arrays": 2,
    "frontend/test_views.py::test_compiled": 3,
    "interop/test_cuda_graphs.py::test_a_re": 2,
    "interop/test_cuda_holding.py::test_a_host": 2,
    "interop/test_cuda_holding.py::test_an_operand": 2,
    "interop/test_cuda_holding.py::test_operands_that": 4,
    "interop/test_imitations.py::test_numbers": 2,
    "interop/test_nulls.py::test_operators": 3,
    "interop/test_times.py::test_dates": 2,
    "interop/test_torch_tracing.py::test_an_exported_program_runs": 2,
    "runtime/test_cuda_calls.py::test_every_tuned": 2,
    "schedules/test_choices.py::test_no_valid": 4,
    "schedules/test_raising.py::test_an_error_keeps": 2,
    "te/test_checks.py::test_a_check_holds": 2,
    "verify/test_diff.py::test_every_figure": 4,
}


def pytest_collection_modifyitems(config, items):
    if backends.RUNS_ALL:
        if find_spec("transformers"):
            # It imports torchvision wherever that is installed.
            import_torchvision()
        return
    sweeps = collections.defaultdict(list)
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        if name.startswith(EMULATED) and re.search(r"[\[-]cuda[\]-]", item.name):
            sweeps[item.path, item.originalname, 0, 6].append(item)
        elif step := next((SAMPLED[n] for n in SAMPLED if name.startswith(n)), None):
            # From the second on, so that the two targets take different cases.
            sweeps[item.path, item.originalname, 1, step].append(item)
    left = set()
    for (*_, first, step), cases in sweeps.items():
        left |= {*cases} - {*(cases[first::step] or cases)}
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

"""Kernels share a process politely: with its threads, its children and its settings."""

import concurrent.futures
import contextlib
import ctypes
import os
import platform
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import akg_compare as ac
from tests.oracle import assert_same
from tests.processes import PATIENCE, in_fork, run_python, threads
from tests.strict import fuse

LARGE = np.random.default_rng(0).random(2_000_000, "float32")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86's MXCSR register")
FLUSH_TO_ZERO, ROUND_UP, STATUS_FLAGS = 0x8040, 0x4000, 0x3F


@pytest.fixture(autouse=True)
def _several_threads():
    with threads(3):
        yield


def check_a_threaded_call():
    assert_same(ac.less(LARGE, 0.5), LARGE < 0.5)


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def test_one_kernel_from_several_threads():
    function = fuse(lambda x, limit: (x < limit, ac.count(x < limit)))
    start = threading.Barrier(6)

    def work(seed):
        rng = np.random.default_rng(seed)
        # All arrive together at a function that has not been traced or compiled.
        start.wait(PATIENCE)
        for _ in range(60):
            x, limit = LARGE[: int(10 ** rng.uniform(1, 6))], rng.random()
            mask, count = function(x, limit)
            assert_same(mask, x < limit)
            assert count == mask.sum()

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_a_fault_in_one_thread_does_not_reach_another():
    ones = np.ones(100_000, "int32")

    def raises(divisor):
        try:
            ac.divide(ones, ones * divisor, "floor")
        except ac.DivisionByZeroError:
            return True
        return False

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(raises, [0, 1] * 50)) == [True, False] * 50


def test_a_call_during_another_threads_trace_is_not_traced():
    results, below = [], fuse(lambda x: x < 0.5)

    @fuse
    def outer(x):
        other = threading.Thread(target=lambda: results.append(below(LARGE)))
        other.start()
        other.join(PATIENCE)
        return x < 0.5

    outer(LARGE)
    assert_same(results[0], LARGE < 0.5)


def test_a_fork_after_a_threaded_call_runs_threads_and_compiles():
    def child():
        with threads(3):
            check_a_threaded_call()
        assert len(thread_ids()) >= 3
        assert_same(fuse(lambda x: x * x * x > x)(LARGE), LARGE * LARGE * LARGE > LARGE)

    check_a_threaded_call()
    assert in_fork(child) == 0
    check_a_threaded_call()


def test_a_fork_while_another_thread_is_in_a_kernel():
    check_a_threaded_call()
    stop = threading.Event()

    def keep_calling():
        while not stop.is_set():
            ac.less(LARGE, 0.5)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        calling = pool.submit(keep_calling)
        try:
            assert [in_fork(check_a_threaded_call) for _ in range(5)] == [0] * 5
        finally:
            stop.set()
        calling.result()


def test_the_gil_is_released():
    out = np.zeros(LARGE.size, bool)
    ac.less(LARGE, 0.5, out=out)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    interval = sys.getswitchinterval()
    # The other thread now gets the GIL only if this one lets go of it.
    sys.setswitchinterval(10 * PATIENCE)
    try:
        go.set()
        for _ in range(2000):
            if not ran:
                ac.less(LARGE, 0.5, out=out)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_the_first_compile_leaves_the_process_as_it_was(tmp_path):
    code = """
        import os, signal, sys
        import numpy as np
        import akg_compare as ac

        def state():
            signals = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGFPE)]
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            tiny = float(np.float32(1e-45) * np.float32(1))
            return os.sched_getaffinity(0), sys.excepthook, signals, blocked, np.geterr(), tiny

        sys.excepthook = lambda *error: sys.__excepthook__(*error)
        before = state()
        ac.less(np.zeros(4_000_000, "float32"), 0.5)
        assert state() == before, (state(), before)
        print(len(os.listdir(os.environ["AKG_COMPARE_HOME"] + "/kernels")))
    """
    assert run_python(code, AKG_COMPARE_HOME=tmp_path) == "1"


def test_no_worker_is_pinned():
    def child():
        os.sched_setaffinity(0, range(os.cpu_count()))
        cores = os.sched_getaffinity(0)
        with threads(3):
            check_a_threaded_call()
        assert [os.sched_getaffinity(int(each)) for each in thread_ids()] == [cores] * 3

    check_a_threaded_call()
    assert in_fork(child) == 0


@pytest.mark.parametrize("limit", ["setting", "affinity"])
def test_threads_are_capped(limit):
    def child():
        if limit == "setting":
            os.environ["AKG_COMPARE_NUM_THREADS"] = "1"
        else:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        before = thread_ids()
        check_a_threaded_call()
        assert thread_ids() == before

    check_a_threaded_call()
    assert in_fork(child) == 0


def test_a_thread_setting_that_means_nothing_is_refused(monkeypatch):
    monkeypatch.setenv("AKG_COMPARE_NUM_THREADS", "many")
    with pytest.raises(ac.OptionError, match="AKG_COMPARE_NUM_THREADS"):
        fuse(lambda x: x < 0.5)(LARGE)


def test_idle_workers_sleep():
    def state(worker):
        return Path(f"/proc/self/task/{worker}/stat").read_text().rpartition(")")[2].split()[0]

    def child():
        before = thread_ids()
        with threads(3):
            check_a_threaded_call()
        workers = thread_ids() - before
        assert len(workers) == 2
        for _ in range(100 * PATIENCE):
            if all(state(each) == "S" for each in workers):
                break
            time.sleep(0.01)
        assert [state(each) for each in workers] == ["S", "S"]

    check_a_threaded_call()
    assert in_fork(child) == 0


def float_environment():
    """Returns glibc's `fenv_t`, whose last word is MXCSR."""
    words = (ctypes.c_uint32 * 8)()
    assert ctypes.CDLL("libm.so.6").fegetenv(words) == 0
    return words


@contextlib.contextmanager
def float_mode(bits):
    saved, changed = float_environment(), float_environment()
    changed[7] = changed[7] & ~STATUS_FLAGS | bits
    ctypes.CDLL("libm.so.6").fesetenv(changed)
    try:
        yield
    finally:
        ctypes.CDLL("libm.so.6").fesetenv(saved)


@on_x86
@pytest.mark.parametrize("mode", [0, FLUSH_TO_ZERO, ROUND_UP])
def test_floating_point_flags_and_modes_are_left_as_they_were(mode):
    a, b = np.resize(np.float32([0, 1, 1e38]), 10**6), np.resize(np.float32([0, 1e-38]), 10**6)
    ac.divide(a, b)
    with float_mode(mode):
        before = float_environment()[7]
        ac.divide(a, b)
        assert float_environment()[7] == before


@on_x86
@pytest.mark.parametrize("mode", [FLUSH_TO_ZERO, ROUND_UP])
def test_the_callers_floating_point_mode_does_not_change_results(mode):
    x = np.resize(np.float32([1e-45, 1e-40, 0.1, 1]), 10**6)
    expected = x * 0.7, x > 1e-44

    def child():
        # New workers inherit the mode of the thread that starts them.
        with float_mode(mode), threads(3):
            unaffected = x * 0.7
            results = ac.multiply(x, 0.7), ac.greater(x, 1e-44)
        assert not np.array_equal(unaffected, expected[0])
        for result, wanted in zip(results, expected, strict=True):
            assert_same(result, wanted)

    ac.multiply(x, 0.7), ac.greater(x, 1e-44)
    assert in_fork(child) == 0


def test_calls_keep_no_reference_to_their_operands():
    x, out = LARGE[:100].copy(), np.zeros(100, bool)
    function = fuse(lambda x, limit: x < limit)
    before = sys.getrefcount(x), sys.getrefcount(out)
    for _ in range(10):
        ac.less(x, x, out=out)
        function(x, limit=0.5)
        with contextlib.suppress(ac.ShapeError):
            ac.less(x, x[:3], out=out)
    assert (sys.getrefcount(x), sys.getrefcount(out)) == before

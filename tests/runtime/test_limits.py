"""Calls keep within what the machine allows: a thread's stack, a container's cores and memory."""

import ctypes
import subprocess
import threading

import numpy as np
import pytest

import akg_compare as ac
from tests.oracle import assert_same
from tests.processes import ROOT, in_fork


@pytest.mark.parametrize("kibibytes", [64, 512])
def test_a_kernel_that_needs_more_stack_than_its_thread_has(kibibytes):
    a, b = np.random.default_rng(0).random((2, 600, 600))
    assert_same(ac.less(a, b.T), a < b.T)

    def child():
        results = []
        threading.stack_size(kibibytes * 1024)
        thread = threading.Thread(target=lambda: results.append(ac.less(a, b.T)))
        thread.start()
        thread.join()
        assert_same(results[0], a < b.T)

    assert in_fork(child) == 0


@pytest.fixture(scope="module")
def limits(tmp_path_factory):
    library = tmp_path_factory.mktemp("limits") / "limits.so"
    source = ROOT / "akg_compare/runtime/native/limits.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return ctypes.CDLL(library)


def limit_of(function, folder, groups, files):
    for name, content in {**files, "groups": groups}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")
    function.restype = ctypes.c_long
    return function(bytes(folder / "groups"), bytes(folder))


def version_1(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 0),
        ("0::/a/b", {"a/b/cpu.max": "300000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("0::/a/b", {"a/c/cpu.max": "100000 100000"}, 0),
        ("5:cpuset:/x\n4:cpu,cpuacct:/a\n0::/", version_1("cpu/a", 200_000), 2),
        ("4:cpu,cpuacct:/docker/mounted-as-the-root", version_1("cpu", 50_000), 1),
        ("4:cpu:/", version_1("cpu", -1), 0),
        ("nonsense", {}, 0),
    ],
)
def test_the_cpu_quota(limits, tmp_path, groups, files, cores):
    assert limit_of(limits.akg_own_quota, tmp_path, groups, files) == cores


@pytest.mark.parametrize(
    ("groups", "files", "size"),
    [
        ("0::/", {"memory.max": "max", "memory.high": "max"}, 0),
        ("0::/a/b", {"a/memory.max": 5 << 30, "a/b/memory.max": 6 << 30}, 5 << 30),
        ("0::/", {"memory.max": 2 << 30, "memory.high": 1 << 30}, 1 << 30),
        ("4:cpu:/b\n3:memory:/a", {"memory/a/memory.limit_in_bytes": 1 << 30}, 1 << 30),
    ],
)
def test_the_memory_limit(limits, tmp_path, groups, files, size):
    assert limit_of(limits.akg_own_memory_limit, tmp_path, groups, files) == size

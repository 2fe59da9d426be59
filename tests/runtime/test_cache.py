"""The kernel cache: what is compiled again, and what it survives."""

import concurrent.futures
import multiprocessing
import os
import platform
import shutil
import signal
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.frontend.dispatch import runner
from akg_compare.runtime import cache, source, worker
from tests.oracle import assert_same
from tests.processes import PATIENCE, in_fork, run_python
from tests.processes import forget_kernels as forget
from tests.strict import fuse

X = np.arange(100, dtype="float32")


def check():
    assert_same(ac.less(X, 50.0), X < 50)


def test_new_sizes_and_scalars_reuse_the_kernel(compiles):
    for size, limit in [(100, 50.0), (1, -1.0), (7, float("nan")), (3_000_000, 1e30), (0, 0.0)]:
        x = np.resize(X, size)
        assert_same(ac.less(x, limit), x < limit)
    assert_same(ac.less(X.reshape(4, 5, 5), 9.5), X.reshape(4, 5, 5) < 9.5)
    assert len(compiles) == 1


def test_python_ints_of_any_size_reuse_the_kernel(compiles):
    x = np.uint8([0, 7, 255])
    for limit in (7, 0, -1, 300, 2**70):
        assert_same(ac.less(x, limit), x < limit)
    assert len(compiles) == 1


def test_arithmetic_among_scalars_stays_on_the_native_path():
    function = fuse(lambda x, middle, width: abs(x - middle) < width / 2 + 1)
    function(X, 1.0, 1)
    for middle, width in [(50.0, 7), (-3.5, 2**40)]:
        with mock.patch.object(runner.Runner, "on_host", side_effect=AssertionError):
            assert_same(function(X, middle, width), abs(X - middle) < width / 2 + 1)


def test_new_sizes_of_a_broadcast_and_new_captured_values_reuse_the_kernel(compiles):
    limits = [0.0]
    function = fuse(lambda x, row: ac.count(x + row < limits[0]))
    for shape, limits[0] in [((4, 25), 30.0), ((300, 517), 70.5), ((2, 2), 1.0)]:
        x, row = np.resize(X, shape), np.resize(X, shape[1])
        assert function(x, row) == np.sum(x + row < limits[0])
    assert len(compiles) == 1


def test_what_changes_the_code_gets_an_entry_of_its_own(compiles):
    def calls():
        for name, x in [
            ("less", X),
            ("greater", X),
            ("less", X.astype("int32")),
            ("less", X[::-1]),
        ]:
            assert_same(getattr(ac, name)(x, 50), getattr(np, name)(x, 50))

    calls()
    forget()
    calls()
    assert len(compiles) == len(cache.entries()) == 4


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names levels of x86")
def test_the_cpu_level_is_in_the_key(compiles, monkeypatch):
    for level, expected in [("x86-64-v2", 1), ("x86-64", 2), ("x86-64-v2", 2)]:
        monkeypatch.setenv("AKG_COMPARE_CPU", level)
        forget()
        check()
        assert len(compiles) == len(cache.entries()) == expected


def test_an_unknown_cpu_level_is_refused(compiles, monkeypatch):
    monkeypatch.setenv("AKG_COMPARE_CPU", "abacus")
    with pytest.raises(ac.TargetError, match="AKG_COMPARE_CPU"):
        check()


def test_an_entry_from_another_tvm_is_compiled_again(compiles, monkeypatch):
    check()
    monkeypatch.setattr(cache, "_compiler_digest", lambda: "another")
    forget()
    check()
    assert len(compiles) == 2


def test_a_warm_process_never_imports_tvm(compiles):
    code = """
        import sys
        import numpy as np
        import akg_compare as ac

        x = np.arange(100, dtype="float32")
        in_range = ac.fuse(lambda x, low, high: ac.count((x >= low) & (x < high)), strict=True)
        assert (ac.less(x, 50.0).sum(), in_range(x, 2.0, 9.0)) == (50, 7)
        assert ac.diff(x, -x).unequal == 99
    """
    exec(textwrap.dedent(code), {})
    # Three more locate the pairs that fail.
    assert len(compiles) == 6
    assert run_python(code + "    print([m for m in sys.modules if m.startswith('tvm')])") == "[]"


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-4000] + bytes([content[-4000] ^ 1]) + content[-3999:],
        lambda content: bytes(len(content)),
    ],
    ids=["empty", "cut off", "one bit", "zeros"],
)
def test_a_damaged_entry_is_compiled_again_and_replaced(compiles, damage):
    check()
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    check()
    for _ in range(2):
        forget()
        check()
    assert len(compiles) == 2


def test_an_entry_under_another_entrys_name_is_not_used(compiles):
    check()
    (entry,) = cache.entries()
    ac.greater(X, 50.0)
    (other,) = set(cache.entries()) - {entry}
    other.replace(entry)
    forget()
    check()
    assert len(compiles) == 3


def test_a_folder_that_cannot_be_written_costs_only_a_compile(compiles, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AKG_COMPARE_HOME", str(tmp_path / "file" / "home"))
    check()
    assert_same(ac.less(X[:9], 2.0), X[:9] < 2)
    assert len(compiles) == 1


def test_a_writer_killed_halfway_leaves_nothing_that_is_used(compiles):
    def child():
        def write_half(path, content):
            with path.open("wb") as file:
                file.write(content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

        Path.write_bytes = write_half
        check()

    assert in_fork(child) == -signal.SIGKILL
    for _ in range(2):
        forget()
        check()
    assert len(compiles) == 1


def test_concurrent_writers_leave_one_whole_entry(compiles, monkeypatch):
    context = multiprocessing.get_context("fork")
    together, build = context.Barrier(4), worker.call

    def build_and_wait(*request):
        binary = build(*request)
        together.wait(PATIENCE)
        return binary

    with monkeypatch.context() as patch:
        patch.setattr(worker, "call", build_and_wait)
        writers = [context.Process(target=check) for _ in range(4)]
        for each in writers:
            each.start()
        for each in writers:
            each.join()
    assert [each.exitcode for each in writers] == [0] * 4
    check()
    assert (len(compiles), len(cache.entries())) == (0, 1)


def test_plans_in_memory_are_evicted_one_at_a_time(compiles, monkeypatch):
    monkeypatch.setattr(runner, "PLANS_REMEMBERED", 50)
    function, held = fuse(lambda x, y: x < y), []
    for columns in range(2, 202):
        # No family of calls has such an `out`, so each has a plan of its own.
        x, out = np.resize(X, (3, columns)), np.empty((3, columns + 1), bool)[:, 1:]
        assert_same(function(x, x[1], out=out), x < x[1])
        held.append(len(function._current.table))
    assert held == [*range(1, 50), *[50] * 151]
    assert len(compiles) == 1


def test_the_cache_keeps_the_most_recently_used_within_its_bound(own_home, monkeypatch):
    monkeypatch.setenv("AKG_COMPARE_CACHE_MB", "1")
    built = []

    def use(number):
        cache.fetch(number, lambda: built.append(number) or (bytes(40_000), None))

    for number in range(1, 80):
        use(0), use(number)
        assert sum(status.st_size for status in cache.entries().values()) <= 10**6
    assert len(cache.entries()) > 20
    use(79), use(1)
    assert built == [*range(80), 1]


def test_a_bound_that_means_nothing_is_refused(compiles, monkeypatch):
    monkeypatch.setenv("AKG_COMPARE_CACHE_MB", "lots")
    with pytest.raises(ac.OptionError, match="AKG_COMPARE_CACHE_MB is 'lots'"):
        check()


@pytest.mark.parametrize("file", ["ir/comparing.py", "dtypes.py", "compiler/lowering/nest.py"])
def test_any_edit_of_the_source_changes_the_keys(file, monkeypatch, tmp_path):
    copy = shutil.copytree(Path(ac.__file__).parent, tmp_path / "copy")
    monkeypatch.setattr(source, "__file__", str(copy / "runtime/cache.py"))
    before = source.on_disk()
    (copy / file).write_text((copy / file).read_text() + "#")
    assert source.on_disk() != before


def test_threads_that_miss_together_compile_once(compiles):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check(), range(4)))
    assert len(compiles) == 1


def test_a_missing_linker_says_what_to_install(compiles, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    with pytest.raises(ac.TargetError, match="install"):
        check()
    assert not cache.entries()

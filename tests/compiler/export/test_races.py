"""Loads and exports of one folder at the same time."""

import errno
import fcntl
import functools
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import akg_compare as ac
from tests.processes import PATIENCE

FORK = multiprocessing.get_context("fork")
POOLS = [ThreadPoolExecutor, functools.partial(ProcessPoolExecutor, mp_context=FORK)]


@functools.cache
def kernels():
    return [ac.compile(each, ac.Spec(("n",), "float32"), 0.0) for each in (ac.less, ac.greater)]


@pytest.fixture
def folder(tmp_path):
    return kernels()[0].export(tmp_path / "parent" / "rule")


def export_often(folder, which):
    return {kernels()[which].export(folder) for _ in range(100)}


def load_often(folder):
    return {repr(ac.load(folder)) for _ in range(100)}


def assert_is_one_export(folder):
    assert repr(ac.load(folder)) in map(repr, kernels())
    assert (os.listdir(folder.parent), len(os.listdir(folder))) == ([folder.name], 3)


def race(pool_type, folder, loaded_as):
    with pool_type(4) as pool:
        exports = [pool.submit(export_often, folder, which) for which in (0, 1)]
        loads = [pool.submit(load_often, path) for path in loaded_as]
        assert [each.result(PATIENCE) for each in exports] == [{folder}, {folder}]
        assert all(each.result(PATIENCE) <= set(map(repr, kernels())) for each in loads)
    assert_is_one_export(folder)


def at_the_swap(monkeypatch, action):
    """Calls `action` once, when an export has moved the earlier one away."""
    rename = Path.rename

    def interrupted(path, target):
        if path.suffix == ".draft":
            monkeypatch.setattr(Path, "rename", rename)
            action()
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)


@pytest.mark.parametrize("pool_type", POOLS, ids=["threads", "processes"])
def test_loads_and_exports_at_once(folder, tmp_path, pool_type):
    (tmp_path / "link").symlink_to(folder)
    race(pool_type, folder, [folder / "manifest.json", tmp_path / "link"])


def test_first_exports_at_once(tmp_path):
    kernels()
    race(ThreadPoolExecutor, tmp_path / "new" / "rule", [])


def test_a_parent_that_cannot_be_listed(folder, monkeypatch):
    # Permissions would not stop root.
    def refusing(path, *arguments, real=os.open, **keywords):
        if path == folder.parent:
            raise PermissionError(errno.EACCES, "cannot be listed")
        return real(path, *arguments, **keywords)

    monkeypatch.setattr(os, "open", refusing)
    race(ThreadPoolExecutor, folder, [folder])


def test_two_exports_with_no_lock_between_them(folder, monkeypatch):
    def refusing(*_):
        raise OSError(errno.ENOLCK, "no locks available")

    monkeypatch.setattr(fcntl, "flock", refusing)
    at_the_swap(monkeypatch, lambda: kernels()[1].export(folder))
    kernels()[0].export(folder)
    assert_is_one_export(folder)
    assert repr(ac.load(folder)) == repr(kernels()[1])


def test_a_load_waits_for_an_export_but_not_for_a_child_forked_during_it(folder, monkeypatch):
    child = FORK.Process(target=threading.Event().wait, args=[3 * PATIENCE])
    loads = []

    def fork_and_load():
        child.start()
        loads.append(pool.submit(ac.load, folder))
        # Gives a load that does not wait the time to fail.
        wait(loads, timeout=0.2)

    with ThreadPoolExecutor(1) as pool:
        at_the_swap(monkeypatch, fork_and_load)
        try:
            kernels()[1].export(folder)
            assert repr(loads[0].result(PATIENCE)) == repr(kernels()[1])
        finally:
            child.kill()
            child.join()


def test_a_load_writes_nothing(folder):
    places = (folder, folder.parent)
    for place in places:
        os.utime(place, (0, 0))
    assert load_often(folder) == {repr(kernels()[0])}
    assert [place.stat().st_mtime for place in places] == [0, 0]

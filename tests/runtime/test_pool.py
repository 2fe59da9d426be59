"""Large results reuse the memory of dropped ones, and stay ordinary arrays and tensors."""

import concurrent.futures
import gc
import io
import pickle
import re
import resource
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.runtime import _native
from tests.processes import PATIENCE, in_fork, run_python
from tests.strict import fuse

MIB = 2**20
X = np.random.default_rng(0).integers(0, 100, 8 * MIB, np.uint8)
BYTE = np.dtype("uint8")


@pytest.fixture(autouse=True)
def _empty_pool():
    gc.collect(0)  # JAX drops its arrays' owners only now.
    _native.release_pool()


def filled(size, value):
    array = _native.empty(size, BYTE)
    array[:] = value
    return array


def status_bytes(file, name):
    return int(re.search(rf"{name}: *\t? *(\d+)", Path("/proc/self", file).read_text())[1]) * 1024


def wait_until(is_done):
    deadline = time.monotonic() + PATIENCE
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("way", ["operator", "fused", "compiled"])
@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_a_dropped_result_serves_the_next(way, library):
    compiled = way == "compiled" and ac.compile(ac.less, ac.Spec(("n",), "uint8"), 0)
    less = compiled or (ac.less if way == "operator" else fuse(lambda x, t: x < t))
    x = pytest.importorskip(library).asarray(X)
    # A compile may outlast what the pool holds.
    results = [less(x, 0)]
    for bound in (10, 50, 90):
        spare = filled(X.size, 255).ctypes.data
        results.append(np.from_dlpack(less(x, bound)))
        assert results[-1].ctypes.data == spare
        assert np.array_equal(results[-1].view("uint8"), bound > X)


def test_selections_of_other_lengths_reuse_it_too():
    select = fuse(lambda x, t: x[x < t])
    select(X, 0)
    spare = filled(X.size, 255).ctypes.data
    for bound in (90, 55, 99, 70):
        kept = select(X, bound)
        assert kept.ctypes.data == spare
        assert np.array_equal(kept, X[bound > X])
        del kept


@pytest.mark.parametrize("is_compiled", [False, True])
def test_temporaries_go_to_the_pool(is_compiled):
    def select(x, t):
        return x[x < t]

    x = np.zeros(40 * MIB, "uint8")
    assert not (ac.compile(select, x, 0) if is_compiled else fuse(select))(x, 0).size
    # Those are the mask's bits.
    assert _native.release_pool() >= x.size / 8


def test_held_pages_are_kept_when_a_longer_result_comes():
    filled(6 * MIB, 7)
    longer = _native.empty(9 * MIB, BYTE)
    # Memory is never held beside new pages, whether or not this system could move it.
    assert _native.release_pool() == 0
    assert (longer[: 6 * MIB] == longer[0]).all()


@pytest.mark.parametrize(
    "view", [lambda a: a[1:], memoryview, np.from_dlpack, lambda a: np.frombuffer(a.data, bool)]
)
def test_no_view_sees_its_memory_reused(view):
    seen = view(ac.less(X, 100))
    assert not ac.less(X, 0).any()
    assert np.asarray(seen).all()


def test_an_array_is_ordinary():
    ac.less(X, 50)
    tracemalloc.start()
    result = ac.less(X, 50)
    traced = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert traced >= X.size
    assert result.flags.owndata
    assert np._core.multiarray.get_handler_name() == "default_allocator"
    assert np.array_equal(pickle.loads(pickle.dumps(result)), X < 50)
    for size in (3 * X.size, 5, 0, X.size):
        before = result.copy()
        result.resize(size, refcheck=False)
        assert np.array_equal(result[: before.size], before[:size])
        assert not result[before.size :].any()


@pytest.mark.parametrize("size", [0, 16, X.size])
def test_a_tensor_is_ordinary(size):
    torch = pytest.importorskip("torch")
    x, less = torch.from_numpy(X[:size]), fuse(lambda x: x < 50)
    filled(2 * X.size, 255)
    # The first call goes through Python, and the others do not.
    for _ in range(2):
        result, saved = less(x), io.BytesIO()
        assert result.untyped_storage().nbytes() == size
        torch.save(result, saved)
        assert torch.equal(torch.load(io.BytesIO(saved.getvalue())), x < 50)
        assert torch.equal(result.resize_(size + 99)[:size], x < 50)
    for each in (fuse(lambda x: x < 50), less):
        assert torch.equal(each(x).share_memory_(), x < 50)


def test_no_view_of_a_tensor_sees_its_memory_reused():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    views = (lambda t: t[1:], torch.Tensor.numpy, np.from_dlpack)
    seen = [view(ac.less(x, 100)) for view in views]
    storage = ac.less(x, 100).untyped_storage()
    assert not ac.less(x, 0).any()
    assert all(each.all() for each in (*seen, torch.empty(0, dtype=torch.bool).set_(storage)))


def test_blocks_never_overlap_across_threads():
    def work(seed):
        rng, live = np.random.default_rng(seed), {}
        for turn in range(60):
            slot, mark = rng.integers(3), seed * 60 + turn
            if slot in live:
                assert (live[slot][0][::4096] == live[slot][1]).all()
            live[slot] = _native.empty(int(rng.integers(4 * MIB, 12 * MIB)), BYTE), mark
            if turn % 7 == 0:
                live[slot][0].resize(int(rng.integers(1, 12 * MIB)), refcheck=False)
            live[slot][0][::4096] = mark

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_more_blocks_than_the_table_holds():
    blocks = [_native.empty(4 * MIB, BYTE) for _ in range(300)]
    del blocks
    assert 4 * MIB <= _native.release_pool() < 260 * 4 * MIB


def test_a_child_holds_nothing_and_has_its_own_pool():
    def child():
        assert _native.release_pool() == 0
        assert kept.all()
        before = status_bytes("smaps_rollup", "LazyFree")
        filled(16 * MIB, 1)
        wait_until(lambda: status_bytes("smaps_rollup", "LazyFree") > before + 8 * MIB)

    kept = ac.less(X, 100)
    ac.less(X, 0)
    assert in_fork(child) == 0


@pytest.mark.exhaustive
def test_idle_memory_is_unmapped_while_small_results_go_on():
    filled(256 * MIB, 1)
    before = status_bytes("status", "VmSize")
    wait_until(lambda: ac.less(X, 100).all() and status_bytes("status", "VmSize") < before - 2e8)
    assert _native.release_pool() < 2 * X.size


def test_memory_is_given_up_when_there_is_none():
    def child():
        filled(64 * MIB, 1)
        with pytest.raises(MemoryError):
            _native.empty(2**60, BYTE)
        assert _native.release_pool() == 0
        filled(64 * MIB, 1)
        limit = status_bytes("status", "VmSize") + 32 * MIB
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        assert filled(80 * MIB, 2)[-1] == 2

    assert in_fork(child) == 0


@pytest.mark.parametrize(
    ("setting", "limit", "held"), [("0", -1, 0), ("20", -1, 20), ("", 4 * 10**9, 500)]
)
def test_the_bound(setting, limit, held):
    code = f"""
        import resource
        import numpy as np
        from akg_compare.runtime import _native

        resource.setrlimit(resource.RLIMIT_DATA, ({limit}, {limit}))
        kept = _native.empty(10**7, np.dtype(bool))
        _native.empty(6 * 10**8, np.dtype(bool))
        print(round(_native.release_pool() / 1e6))
        _native.empty(10**7, np.dtype(bool))
    """
    assert run_python(code, AKG_COMPARE_POOL_MB=setting, OPENBLAS_NUM_THREADS=1) == str(held)


def test_a_bound_that_means_nothing_is_refused(monkeypatch):
    monkeypatch.setenv("AKG_COMPARE_POOL_MB", "-1")
    with pytest.raises(ac.OptionError, match=r"AKG_COMPARE_POOL_MB .* from 0"):
        fuse(lambda x: x < 50)(X)

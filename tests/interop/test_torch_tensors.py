"""torch tensors that are not plain, and what a call leaves of those that are."""

import sys
import warnings

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.frontend.dispatch.function import Function
from tests import gpu_libraries, oracle, processes
from tests.strict import fuse

torch = pytest.importorskip("torch")
FUSED = fuse(lambda x, limit: x < limit)


@pytest.fixture(scope="module")
def ways():
    """Each way in, already planned, so that the C dispatcher meets the tensor first."""
    kernel = ac.compile(ac.less, ac.Spec(("n",), "float32"), 0.0)
    found = {"operator": ac.less, "fused": FUSED, "kernel": kernel}
    found["diff"] = lambda x, _: ac.diff(x, x)
    for way in [*found.values()] * 2:
        way(torch.arange(4.0), 2.0)
    return found


def test_a_call_leaves_tensors_resizable(ways):
    x, out = torch.arange(4.0), torch.zeros(4, dtype=torch.bool)
    for way in ways.values():
        way(x, 2.0)
    ac.less(x, 2.0, out=out)
    assert x.resize_(8000)[:4].tolist() == [0, 1, 2, 3]
    assert out.resize_(8000)[:4].tolist() == [True, True, False, False]


def test_a_dask_graph_outlives_a_tensors_memory():
    array, x = pytest.importorskip("dask.array"), torch.arange(4.0)
    lazy = ac.less(array.ones(4, chunks=2), x)
    x.zero_().untyped_storage().resize_(0)
    assert lazy.compute().tolist() == [False, False, True, True]


@pytest.mark.parametrize("dtype", ["bool", "uint16", "bfloat16", "complex64", *oracle.FLOAT8])
def test_a_repeated_call_runs_no_python_of_the_route(dtype):
    values = oracle.lefts(dtype)[:12].reshape(3, 4).copy()
    x = torch.from_numpy(values.view("uint8")).view(getattr(torch, dtype))[1:, ::2].T
    out = torch.zeros(2, 2, dtype=torch.bool)

    def calls():
        return ac.equal(x, x[:1]), ac.isnan(x, out=out), ac.astype(out, "bfloat16")

    calls()
    called, version = [], out._version
    sys.setprofile(lambda frame, *_: called.append(frame.f_code))
    try:
        mask, written, numbers = calls()
    finally:
        sys.setprofile(None)
    assert Function.route.__code__ not in called
    own = values[1:, ::2].T
    oracle.assert_same(mask.numpy(), own == own[:1])
    assert written is out
    assert out._version > version
    assert (numbers.dtype, numbers.tolist()) == (torch.bfloat16, np.isnan(own).tolist())
    ac.add(numbers, 1, out=torch.zeros_like(numbers))
    with pytest.raises(ac.DTypeError, match="out needs gradients"):
        ac.add(numbers, 1, out=torch.zeros_like(numbers, requires_grad=True))


def test_repeated_calls_see_lazy_signs_and_give_every_form():
    z = torch.tensor([1 + 2j, 3 - 4j])
    for _ in range(3):
        assert ac.equal(z, 1 + 2j).tolist() == ac.equal(z.conj(), 1 - 2j).tolist() == [True, False]
        assert ac.equal(z, z).all()
        assert not ac.equal(z.conj(), z).any()
        assert ac.less(z.imag, 0).tolist() == ac.greater(z.conj().imag, 0).tolist() == [False, True]
        assert ac.less(z.conj().imag, 0).tolist() == [True, False]
        assert [each.tolist() for each in ac.nonzero(z.real[None] > 2)] == [[0], [1]]
        assert ac.flatnonzero(z.real > 9).shape == (0,)
        torch.testing.assert_close(ac.count(z), torch.tensor(2))


@pytest.mark.parametrize("size", [0, 20])
@pytest.mark.parametrize("start", [0, 2])
def test_freed_or_shrunk_storage_is_refused(ways, size, start):
    x = torch.arange(8.0)[start:][: 6 if not start else 4]
    for way in ways.values():
        way(x, 2.0)
    x.untyped_storage().resize_(size)
    for way in (*ways.values(), lambda x, _: ac.add(np.ones(len(x), "float32"), 1, out=x)):
        with pytest.raises(ac.DTypeError, match="freed or shrunk"):
            way(x, 2.0)


def test_fake_and_meta_tensors_give_their_own_kind(ways):
    from torch._subclasses import FakeTensorMode

    fake = FakeTensorMode().from_tensor(torch.zeros(4))
    for x in (fake, torch.empty(4, device="meta")):
        for name in ("operator", "fused"):
            mask = ways[name](x, 2.0)
            assert (type(mask), mask.device, mask.dtype) == (type(x), x.device, torch.bool)
            assert mask.shape == (4,)
        for refused in (ways["kernel"], ways["diff"], lambda x, _: ac.flatnonzero(x)):
            with pytest.raises(ac.Error):
                refused(x, 2.0)
    with pytest.raises(ac.TargetError, match="input2 is on meta but input1 is on cpu"):
        ac.less(torch.zeros(4), torch.empty(4, device="meta"))


def test_subclasses(ways):
    class Tagged(torch.Tensor):
        pass

    class Holder(torch.Tensor):
        def __new__(cls, inner):
            made = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            made.inner = inner
            return made

        @classmethod
        def __torch_dispatch__(cls, op, types, given, named=None):
            given = torch.utils._pytree.tree_map_only(Holder, lambda each: each.inner, given)
            return op(*given, **named or {})

    class Closed(Holder):
        @classmethod
        def __torch_dispatch__(cls, op, types, given, named=None):
            return NotImplemented

    x = torch.arange(4.0)
    for name in ("operator", "fused"):
        for wrapped in (x.as_subclass(Tagged), Holder(x), torch._to_functional_tensor(x)):
            assert torch.equal(ways[name](wrapped, 2.0), x < 2)
        with pytest.raises(ac.DTypeError, match=r"Closed.*plain tensors"):
            ways[name](Closed(x), 2.0)
    for name in ("kernel", "diff"):
        for call in (
            lambda way: way(Holder(x), 2.0),
            lambda way: torch.vmap(way, (0, None))(x, 2.0),
        ):
            with pytest.raises(ac.DTypeError, match="wrap"):
                call(ways[name])


def test_modes_that_only_watch_change_nothing():
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.arange(4.0)
    for mode in (FlopCounterMode(display=False), torch.device("meta"), torch.inference_mode()):
        with mode:
            assert ac.allclose(x, x) is True
            assert ac.less(x, 2.0).tolist() == [True, True, False, False]


def test_a_lost_gradient_warns_once_for_each_line():
    weight = torch.nn.Parameter(torch.tensor([1.0, 5.0]))
    captures, plain = fuse(lambda x: x * weight), weight.detach()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            ac.less(weight, 3.0), ac.argmax(weight), ac.where(plain > 2, plain, 0.0)
            with torch.no_grad():
                ac.where(plain > 2, weight, 0.0)
        assert not caught
        for _ in range(3):
            ac.where(plain > 2, weight, 0.0)
            ac.add(weight, 1, out=torch.zeros(2))
            captures(plain)
            with torch.autograd.forward_ad.dual_level():
                ac.negative(torch.autograd.forward_ad.make_dual(plain, plain))
    ours = [each for each in caught if each.category is ac.GradientWarning]
    assert [each.filename for each in ours] == [__file__] * 4
    assert len({each.lineno for each in ours}) == 4


def test_running_out_of_gpu_memory_is_a_memory_error(cuda, monkeypatch):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    if not cuda.emulator:
        pytest.skip("the stand-in needs the emulator, not a GPU")
    library = gpu_libraries.StandIn("torch")
    library.module.empty_strided = refuse
    monkeypatch.setitem(sys.modules, "torch", library.module)
    with pytest.raises(MemoryError, match="CUDA out of memory"):
        ac.less(library.zeros(4, "float32"), 1.0)


@pytest.mark.exhaustive
def test_distributed_tensors_on_two_ranks(tmp_path):
    code = """
        import os, pytest, torch, torch.distributed as dist, akg_compare as ac
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
        rank, store = int(os.environ["OWN_RANK"]), dist.FileStore(os.environ["STORE"], 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(15.0).reshape(5, 3)
        every = DTensor.from_local(whole, mesh, [Replicate()])
        rows, columns = (every.redistribute(mesh, [Shard(axis)]) for axis in (0, 1))
        halves = DTensor.from_local(whole / 2, mesh, [Partial()])
        rises = ac.fuse(lambda x: int((x[1:] > x[:-1]).sum()), strict=True)
        for x in (every, rows, columns, halves):
            assert torch.equal(ac.less(x, 7).full_tensor(), whole < 7)
            assert ac.equal(x, rows).full_tensor().all()
            assert ac.count(x).full_tensor() == 14 and rises(x) == 12
            assert ac.filter(x, whole > 12).full_tensor().tolist() == [13, 14]
            assert ac.allclose(x, whole) is True
            assert ac.diff(x, whole.flip(0)).max_abs == 12
        assert ac.less(rows, 7).placements == (Shard(0),)
        assert torch.equal(ac.add(rows, columns, out=torch.zeros(5, 3)), 2 * whole)
        assert torch.equal(ac.negative(rows, out=columns).full_tensor(), -whole)
        with pytest.raises(ac.DivisionByZeroError):
            ac.divide(1, rows.int(), "floor")
        with pytest.raises(ac.DTypeError, match="distributed"):
            ac.compile(ac.isnan, whole)(rows)
        dist.destroy_process_group()
        print("done")
    """
    shared = {"STORE": tmp_path / "store", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [processes.start_python(code, OWN_RANK=rank, **shared) for rank in range(2)]
    try:
        assert [*map(processes.output_of, ranks)] == ["done"] * 2
    finally:
        ranks[1].kill()

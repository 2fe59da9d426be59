"""JAX arrays: at once, under its transforms, on several devices and on an emulated GPU."""

import sys
import types

import numpy as np
import pytest

import akg_compare as ac
from tests import backends, processes
from tests.interop import calls
from tests.strict import fuse

jax = pytest.importorskip("jax")
jnp = jax.numpy
WIDE = np.int64([2**32 + 5, 0])


def check(results, wanted):
    calls.check(results, wanted, jax.Array, jax.dtypes.canonicalize_dtype)


def test_every_call_at_once():
    given = calls.operands(4, 6)
    results = calls.ours(calls.EVERY)(*map(jnp.asarray, given))
    assert [results.pop(name) for name in ("allclose", "array_equal")] == [False, False]
    check(results, calls.expected({name: calls.EVERY[name] for name in results}, *given))


def test_every_call_of_fixed_size_under_jit():
    function = jax.jit(calls.ours(calls.FIXED))
    for seed in range(2):
        given = calls.operands(4, 6, seed=seed)
        check(function(*given), calls.expected(calls.FIXED, *given))


def test_every_sort_of_call_under_vmap():
    axes, given = calls.BATCH_AXES, calls.batches()
    results = jax.jit(jax.vmap(calls.ours(calls.MAPPED), axes))(*given)
    check(results, calls.expected_for_each(calls.MAPPED, given, axes))


def test_vmap_in_vmap_scan_and_closures():
    x, k = jnp.arange(6.0).reshape(2, 3), jnp.array([[1, 2], [3, 0]])
    outer = jax.vmap(jax.vmap(ac.less, (None, 0)), (0, None))
    assert jnp.array_equal(outer(x, x[0] * 2), x[:, None] < 2 * x[0, :, None])
    among = jax.vmap(jax.vmap(ac.isin, (None, 0)), (0, None))
    assert jnp.array_equal(among(x, k), (x[:, None, :, None] == k[:, None]).any(-1))
    assert jax.lax.scan(lambda total, row: (total + ac.count(row), None), 0, x)[0] == 5
    low = x[1] - 2
    assert jnp.array_equal(jax.vmap(lambda row: fuse(lambda t: t < row)(low))(x), low < x)


@pytest.mark.parametrize("name", calls.FOUND)
def test_a_tracer_refuses_a_length_that_the_data_decides(name):
    with pytest.raises(ac.TraceError, match="needs fixed sizes"):
        jax.jit(calls.FOUND[name][0])(*calls.operands(4, 6))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_floats_and_a_python_number_through_jit(dtype):
    x = jnp.array([0.1, 0.3, 5], dtype)
    assert jax.jit(ac.equal)(x, 0.3).tolist() == [False, True, False]
    result = jax.jit(ac.maximum)(x, 1)
    assert (result.dtype, result.tolist()) == (x.dtype, [1, 1, 5])


def test_containers_and_steps_in_place_under_jit():
    @fuse
    def clean(batch, *, low):
        x = batch["x"]
        x += jnp.where(x < low, low - x, 0)
        return {"x": x, "total": float(x.sum())}

    x = jnp.arange(4.0)
    for function in (clean, jax.jit(clean)):
        result = function({"x": x}, low=2)
        assert (result["x"].tolist(), result["total"], x[0]) == ([2, 2, 2, 3], 9, 0)


def test_nothing_is_narrowed_unless_it_is_exact():
    small, third = jnp.array([1, 2]), fuse(lambda k: ac.divide(k, 3))
    for call in (lambda k: ac.maximum(k, WIDE), third, lambda k: ac.sum(k * 2**29 + 2**29)):
        with pytest.raises(ac.DTypeError, match="jax_enable_x64"):
            call(small)
        # The values are known only when it runs, so the error is one of XLA's.
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"DTypeError.*jax_enable_x64"):
            jax.jit(call)(small).block_until_ready()
    for wrap in (lambda f: f, jax.jit):
        assert wrap(lambda k: ac.less(k, WIDE - 4))(small).tolist() == [True, False]
        assert wrap(lambda k: ac.divide(k, 2))(small).tolist() == [0.5, 1]
        with backends.jax_x64():
            assert wrap(lambda k: ac.maximum(k, WIDE))(small).tolist() == [2**32 + 5, 2]
    assert ac.maximum(small, WIDE, out=np.empty_like(WIDE)).tolist() == [2**32 + 5, 2]
    assert fuse(lambda k: int(np.add(k, WIDE).sum()))(small) == 2**32 + 8


@pytest.mark.filterwarnings("error::akg_compare.GradientWarning")
def test_results_are_constants_to_grad():
    x = jnp.array([-1.0, 2.0])
    for wrap in (lambda f: f, jax.jit):
        assert jax.grad(wrap(lambda x: (x * x * ac.greater(x, 0)).sum()))(x).tolist() == [0, 4]
        with pytest.raises(ac.GradientWarning):
            jax.grad(wrap(lambda x: ac.sum(x)))(x)
        with pytest.raises(ac.TraceError, match="stop_gradient"):
            jax.grad(wrap(fuse(lambda x: (x * x).sum())))(x)
    squares = fuse(lambda x: x * x)
    assert jax.grad(lambda x: x @ squares(jax.lax.stop_gradient(x)))(x).tolist() == [1, 4]
    assert jax.grad(lambda x: (x * ac.abs(jax.lax.stop_gradient(x))).sum())(x).tolist() == [1, 2]


def test_what_cannot_be_read_or_written_is_refused():
    x, gone = jnp.zeros(4), jnp.ones(4)
    kernel = ac.compile(ac.less, x, x)
    assert kernel(x, gone).all()
    gone.delete()
    for call in (ac.less, kernel, ac.diff):
        with pytest.raises(ac.DTypeError, match="deleted or donated"):
            call(x, gone)
    for call in (kernel, ac.diff, lambda a, b: ac.add(a, b, out=np.zeros(4, "float32"))):
        with pytest.raises(ac.DTypeError, match="trace"):
            jax.jit(call)(x, x)
    with pytest.raises(ac.DTypeError, match="input1 has the unsupported dtype key"):
        ac.isnan(jax.random.key(0))
    with pytest.raises(ac.ShapeError, match=r"input2 of shape \(2,\)"):
        jax.jit(ac.less)(x, x[:2])


def test_sharded_arrays():
    code = """
        import jax, numpy as np, akg_compare as ac
        from jax.sharding import PartitionSpec as P
        whole = np.arange(24, dtype="float32").reshape(8, 3)
        rises = ac.fuse(lambda x: np.count_nonzero(x[1:] > x[:-1]), strict=True)
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
            for spec in (P(), P("rows")):
                x = jax.device_put(whole, jax.NamedSharding(mesh, spec))
                for wrap in (lambda f: f, jax.jit):
                    mask = wrap(ac.less)(x, 7)
                    assert np.array_equal(mask & (x > 2), (whole < 7) & (whole > 2))
                    assert wrap(rises)(x) == 21
                assert ac.less(x, 7).sharding == x.sharding
                assert ac.filter(x, whole > 21).tolist() == [22, 23]
                assert ac.diff(x, whole[::-1]).max_abs == 21
            total = lambda part: jax.lax.psum(ac.count(part), "rows")
            assert jax.shard_map(total, mesh=mesh, in_specs=spec, out_specs=P())(x) == 23
            mixed = lambda part, all: jax.vmap(ac.isin)(ac.add(part, whole[1]), all[:2] * 5)
            mixed = jax.shard_map(mixed, mesh=mesh, in_specs=(spec, P()), out_specs=spec)
            found = jax.jit(mixed)(x, whole)
            assert np.argwhere(np.asarray(found)).tolist() == [[0, 1], [5, 1]]
        third = jax.devices()[2]
        print(ac.count(jax.device_put(whole, third)).devices() == {third})
    """
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    assert processes.run_python(code, **flags) == "True"


@pytest.fixture
def on_gpu(cuda, monkeypatch):
    """Puts an array on the GPU as a stand-in for JAX's, which narrows what it imports."""

    def imported(tensor):
        values = np.asarray(cuda.get(tensor))
        return put(values.astype(jax.dtypes.canonicalize_dtype(values.dtype)))

    class Array(backends.Tensor):
        sharding = types.SimpleNamespace(device_set={"GPU"})
        is_fully_addressable = committed = True

        def devices(self):
            return {"GPU"}

        def is_deleted(self):
            return False

        def __array_namespace__(self):
            return types.SimpleNamespace(from_dlpack=imported, asarray=lambda x, copy: imported(x))

    def put(values):
        tensor = cuda.put(values)[0]
        return Array(tensor.storage, tensor.offset, values)

    monkeypatch.setitem(sys.modules, "jax", types.SimpleNamespace(**vars(jax) | {"Array": Array}))
    return put


def test_on_a_gpu_diff_has_the_true_maxima_and_results_are_exact(cuda, on_gpu):
    report = ac.diff(on_gpu(np.float32([1, 2.5, 300])), on_gpu(np.float32([1, 2, 290])))
    assert (report.max_abs, report.max_abs_index) == (10, (2,))
    assert (report.max_rel, report.max_rel_index) == (0.25, (1,))
    k = on_gpu(np.int32([2**31 - 1, 1, 0]))
    count = ac.count(k)
    assert (type(count), count.dtype, cuda.get(count)) == (type(k), np.int32, 2)
    with pytest.raises(ac.DTypeError, match="jax_enable_x64"):
        ac.sum(k)


def test_nulls_and_times_beside_jax_arrays_stay_numpys():
    k, masked = jnp.array([1, 2]), np.ma.array([2**40, 0], mask=[0, 1])
    assert ac.multiply(k, np.timedelta64(2**33, "s")).astype("int64").tolist() == [2**33, 2**34]
    assert ac.add(k, masked).tolist() == [2**40 + 1, None]
    assert jax.jit(fuse(lambda x: ac.count(ac.less(x, masked))))(k) == 1
    for refused in (lambda x: ac.less(x, masked), lambda x: ac.isin(x, [x[0], 2])):
        with pytest.raises(ac.DTypeError, match="traced"):
            jax.jit(refused)(k)

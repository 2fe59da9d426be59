"""XLA's custom call: its declarations, its plans' lives, and its handler for CUDA."""

import concurrent.futures
import ctypes
import gc
import hashlib
import pickle
import re
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest

import akg_compare as ac
from akg_compare import dtypes
from akg_compare.api.frameworks import xla_plans
from akg_compare.runtime import _native
from tests import backends, gpu_streams, processes
from tests.interop import calls
from tests.strict import fuse

jax = pytest.importorskip("jax")
serialize_executable = pytest.importorskip("jax.experimental.serialize_executable")
export, jnp = pytest.importorskip("jax.export"), jax.numpy
HERE = Path(__file__).parent
X, K = np.float32([0.1, 1.5, -3, 4]), np.int32([7, 0, -2, 2**31 - 1])


@pytest.fixture(scope="module")
def xla(tmp_path_factory):
    """Building it checks our declarations against this jaxlib's."""
    path = tmp_path_factory.mktemp("xla") / "xla.so"
    folders = [jax.ffi.include_dir(), Path(_native.__file__).with_name("native")]
    command = ["g++", "-shared", "-fPIC", "-std=c++17", "-o", path, HERE / "xla_frame.cpp"]
    subprocess.run([*command, *(f"-I{each}" for each in folders)], check=True)
    library = ctypes.CDLL(path)
    library.call.restype = ctypes.c_char_p
    return library


def call_handler(xla, platform, text, operands, results, device=0, stream=0):
    """Each buffer is an address and an array like it. Returns the error's message, if any."""
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    handler = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(
        xla_plans.HANDLERS[platform], None
    )
    buffers = b"".join(
        np.int64([address, xla_plans._CODES[like.dtype.name], like.ndim, *like.shape]).tobytes()
        for address, like in (*operands, *results)
    )
    counts = len(operands), len(results), device
    error = xla.call(
        ctypes.c_void_p(handler), text.encode(), buffers, *counts, ctypes.c_void_p(stream)
    )
    return error and error.decode()


def calls_in(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "ffi_call":
            yield equation
        elif inner := equation.params.get("call_jaxpr") or equation.params.get("call"):
            yield from calls_in(inner.jaxpr)


def attribute_of(function, *given):
    """Returns the text of a function's one call, and its results' shapes and dtypes."""
    (equation,) = calls_in(jax.make_jaxpr(function)(*given).jaxpr)
    return dict(equation.params["attributes"])["call"], [each.aval for each in equation.outvars]


@pytest.fixture
def on_gpu(xla, cuda):
    """Queues a traced function's one call as XLA would. Gives what then fetches its results."""

    def queue(function, *given, captured=(), device=0, stream=0):
        text, promised = attribute_of(function, *given)
        arrays = [*(np.array(jnp.asarray(each)) for each in given), *captured]
        results = [np.full(each.shape, 99, each.dtype) for each in promised]
        held = cuda.put(*arrays, *results, device=device)
        buffers = [
            *zip((n.storage.address + n.offset for n in held), arrays + results, strict=True)
        ]
        parts = buffers[: len(arrays)], buffers[len(arrays) :]
        if error := call_handler(xla, "CUDA", text, *parts, device, stream):
            raise RuntimeError(error)

        def fetch():
            if stream:
                gpu_streams.call("cuStreamSynchronize", ctypes.c_void_p(stream))
            assert not cuda.emulator or not cuda.emulator.emulated_take_fault()
            return [cuda.get(each).tolist() for each in held[len(arrays) :]]

        return fetch

    return queue


@pytest.fixture
def planned(monkeypatch):
    """Lists a weak reference to what each plan keeps, as it is made."""
    made, plan = [], xla_plans._plan

    def noted(*call):
        *native, keep = plan(*call)
        made.append(weakref.ref(holder := lambda: keep))
        return *native, holder

    monkeypatch.setattr(xla_plans, "_plan", noted)
    return made


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_lowering_gives_our_call_and_no_callback(platform):
    text = jax.jit(ac.less).trace(X, X).lower(lowering_platforms=(platform,)).as_text()
    assert re.findall(r"custom_call @(\w+)", text) == ["akg_compare"]


def test_an_executable_needs_neither_its_function_nor_python(planned):
    table = np.int64([2**40, 3, 5, 7])
    compiled = jax.jit(fuse(lambda k, n: ac.less(k, table) & (k > n))).lower(K, 0).compile()
    table[:] = 0
    jax.clear_caches(), processes.forget_kernels(), gc.collect()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda limit: compiled(K, limit).tolist(), [*range(-4, 9)] * 8)
        assert [*found] == [[n < 7, n < 0, n < -2, False] for n in range(-4, 9)] * 8
    assert len(planned) == 1


def test_plans_are_bounded_and_come_back(xla, planned):
    compiled = jax.jit(lambda x: ac.less(x, 1)).lower(X).compile()
    text, out = attribute_of(lambda x: ac.less(x, 1), X)[0][64:], np.zeros(4, bool)
    buffers = [(X.ctypes.data, X)], [(out.ctypes.data, out)]
    # Only the start of a digest picks the bucket.
    start = hashlib.sha256(text.encode()).hexdigest()[:8]
    for number in range(20):
        assert not call_handler(xla, "cpu", f"{start}{number:56}{text}", *buffers)
    assert (len(planned), sum(each() is not None for each in planned)) == (21, 8)
    assert compiled(X).tolist() == out.tolist() == [True, False, True, False]
    assert len(planned) == 22


def test_a_damaged_call_is_refused(xla):
    text, result = attribute_of(ac.isnan, X)[0], np.zeros(4, bool)
    operand, out = [(X.ctypes.data, X)], [(result.ctypes.data, result)]
    later = "0" * 64 + text[64:].replace("[1,", "[99,", 1)
    for each in (("", operand), (later, operand), (text, [])):
        assert re.match("FormatError.*damaged", call_handler(xla, "cpu", *each, out))
    assert "traced for" in call_handler(xla, "cpu", text, [(X.ctypes.data, X[:3])], out)


def test_a_jaxpr_refuses_other_operands_than_it_was_traced_for():
    x = jnp.ones((2, 3))
    traced = jax.make_jaxpr(lambda x: ac.count(x, axis=0))(x)
    for other in (x.astype("float16"), x.astype("int32"), x.T, x[:1]):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="other dtypes or sh"):
            jax.block_until_ready(jax.core.eval_jaxpr(traced.jaxpr, traced.consts, other))


def test_every_dtype_has_xlas_number():
    arrays = [np.ones(2, dtypes.to_numpy(each)) for each in dtypes.DTYPES]
    with backends.jax_x64(True):
        assert jax.jit(fuse(lambda *each: ac.count(each[0])))(*arrays) == 2


@pytest.mark.parametrize("has_x64", [False, True])
def test_vmap_keeps_the_dtypes_of_the_trace(has_x64):
    @jax.jit
    def inner(k):
        with backends.jax_x64(has_x64):
            return ac.divide(k, 3 if has_x64 else 2)

    with backends.jax_x64(not has_x64):
        alone, batch = inner(K[:3]), jax.vmap(inner)(K[None, :3])
    assert alone.dtype == batch.dtype == ("float64" if has_x64 else "float32")
    assert batch.tolist() == [alone.tolist()]


def test_errors_have_our_messages_and_spoil_nothing():
    divide, k = jax.jit(lambda a, b: ac.divide(a, b, "floor")), jnp.asarray(K)
    for _ in range(2):
        with pytest.raises(
            jax.errors.JaxRuntimeError, match=r"DivisionByZeroError: .* input2 of shape \(4,\)"
        ):
            divide(k, k).block_until_ready()
        assert divide(k, k | 1).tolist() == (K // (K | 1)).tolist()
    small = K.astype("int8")
    with pytest.raises(jax.errors.JaxRuntimeError, match="ScalarOverflowError"):
        jax.jit(ac.add)(small, 300).block_until_ready()
    either = jax.jit(lambda take, k: jax.lax.cond(take, lambda: ac.add(k, 300), lambda: k))
    assert either(False, small).tolist() == small.tolist()
    # JAX's fast path gives the second, if it ran the program in the calling thread.
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="300, which does not fit"):
        either(True, small).block_until_ready()


@pytest.mark.parametrize("has_x64", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_traced_scalars_have_pythons_values(has_x64):
    def check(function, array, *scalars):
        for each in scalars:
            assert jax.jit(function)(array, each).tolist() == function(array, each).tolist()

    with backends.jax_x64(has_x64):
        check(ac.less, K.astype("int8"), -(2**31), -2, 300)
        check(ac.add, X * np.float32(2.0**-140), -(2.0**-140), np.inf)
        check(ac.equal, X.astype("complex64") * -1j, -1.5j)
        check(fuse(lambda k, n: ac.less(k, n * n // 3 - 5)), K, -4, 40000)
        check(fuse(lambda x, z: ac.equal(x, z * z)), X.astype("complex64"), 2 + 0j)
        batch = jax.vmap(ac.less, (None, 0))(X, jnp.full(2, 1.0))
        assert batch.tolist() == [[True, False, True, False]] * 2


@pytest.mark.parametrize(("x", "scalar"), [(np.float16([0.3, 1]), 0.3), (np.int8([100, 1]), 100)])
def test_a_traced_scalar_that_is_captured_stays_weak(x, scalar):
    def steps(wrap, x, s):
        return wrap(lambda t: (t == s, t + s * s, ac.equal(t, s), ac.add(t, s)))(x)

    fused, plain = (jax.jit(steps, static_argnums=0)(f, x, scalar) for f in (fuse, lambda f: f))
    assert repr(fused) == repr(plain)


def test_empty_arrays_and_batches():
    assert jax.jit(ac.count)(X[:0]) == 0
    assert jax.jit(ac.less)(X[:0], np.float32([])).shape == (0,)
    assert jax.vmap(ac.isin, (None, 0))(X, jnp.zeros((0, 2))).shape == (0, 4)


def test_a_saved_export_runs_in_a_process_that_traced_nothing(tmp_path):
    checks = [export.DisabledSafetyCheck.custom_call("akg_compare")]
    function = jax.jit(lambda k: ac.less(k, np.int64([2**40, 3, -5, 7])))
    exported = export.export(function, disabled_checks=checks)(K)
    saved = serialize_executable.serialize(jax.jit(exported.call).lower(K).compile())
    (tmp_path / "saved").write_bytes(pickle.dumps(saved))
    code = f"""
        import pickle, akg_compare, numpy
        from jax.experimental.serialize_executable import deserialize_and_load
        loaded = deserialize_and_load(*pickle.load(open({str(tmp_path / "saved")!r}, "rb")))
        print(loaded(numpy.int32({K.tolist()})).tolist())
    """
    assert processes.run_python(code) == "[True, True, False, False]"


@pytest.mark.exhaustive
def test_the_persistent_cache_serves_another_process(tmp_path):
    code = """
        import os, jax, akg_compare as ac
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        x = jax.device_put(jax.numpy.array([1.0, 2, 3]))
        hits.clear()
        limits = map(float, os.environ["LIMITS"])
        print([jax.jit(lambda x: ac.less(x, n))(x).tolist().count(True) for n in limits], sum(hits))
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    assert processes.run_python(code, LIMITS="23", **cache) == "[1, 2] 0"
    assert processes.run_python(code, LIMITS="432", **cache) == "[3, 2, 1] 2"


def test_on_a_gpu_it_is_queued_in_xlas_stream_with_no_wait(on_gpu, cuda):
    table = np.int64([2**40, 3, 5, 7])
    function = fuse(lambda x, k, low, n: ac.greater(x, low) & ac.less(k, n) & ac.less(k, table))
    given, stream = (X, K, 0.1, 8), gpu_streams.new_stream()
    options = {"captured": [table.view("uint8")], "stream": stream}
    assert on_gpu(function, *given, **options)() == [[False, True, False, False]]
    if cuda.emulator:
        with gpu_streams.paused(stream) as backlog:
            fetch = on_gpu(function, X, K, -3.5, 7, **options)
            assert backlog() == 1
        assert fetch() == [[False, True, True, False]]


def test_on_a_gpu_results_are_narrowed_and_errors_are_ours(on_gpu):
    function = fuse(lambda k, n: ac.sum(ac.divide(k, n - 1, "floor")))
    assert on_gpu(function, K, -1)() == [(K // -2).sum()]
    for n, error in ((1, "DivisionByZeroError: "), (2, "DTypeError: .*jax_enable_x64")):
        with pytest.raises(RuntimeError, match=error):
            on_gpu(function, K, n)


def test_a_gpu_that_is_not_there(xla, cuda):
    error = call_handler(xla, "CUDA", attribute_of(ac.isnan, X)[0], [], [], device=63)
    assert error.startswith("TargetError: CUDA")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["views", "a patch", "a reduced selection", "a result of one operand"]
)
def test_several_passes_and_results_on_a_gpu(on_gpu, name):
    given, case = calls.operands(4, 6), {name: calls.FIXED[name]}
    wanted = [each.tolist() for each in calls.expected(case, *given)[name]]
    assert on_gpu(case[name][0], *given)() == wanted


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_x64", [False, True])
@pytest.mark.parametrize("scalar", [-2, 300, 1.5])
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "float16", "float32"])
def test_traced_scalars_on_a_gpu(on_gpu, dtype, scalar, has_x64):
    function = fuse(lambda k, n: (ac.less(k, n), ac.equal(n, k)))
    with backends.jax_x64(has_x64):
        array = np.asarray(jnp.asarray(np.int16([7, 0, -2, 300]).astype(dtype)))
        assert on_gpu(function, array, scalar)() == [n.tolist() for n in function(array, scalar)]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "scalar"),
    [
        ("float32", 2**60 + 2**36 + 1),
        ("bfloat16", 2**30 + 2**22 + 1),
        ("bfloat16", 1 + 2**-8 + 2**-40),
        ("float16", 1 + 2**-11 + 2**-40),
        ("float32", 2.0**-140),
    ],
)
def test_a_traced_scalar_is_rounded_on_a_gpu_as_on_the_host(on_gpu, dtype, scalar):
    zeros = np.zeros(1, dtypes.to_numpy(dtype))
    with backends.jax_x64(True):
        assert on_gpu(ac.add, zeros, scalar)() == [ac.add(zeros, scalar).tolist()]

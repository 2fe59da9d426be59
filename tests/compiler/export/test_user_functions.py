"""`ac.compile` of a user's own TE, against NumPy."""

import pickle
import subprocess

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi

import akg_compare as ac
from akg_compare.schedules import schedule
from tests import backends, processes, te_builds
from tests.job_oracle import assert_agrees
from tests.jobs import OPERANDS, jobs
from tests.strict import fuse

exhaustive = pytest.mark.exhaustive
N, M = te.var("n", "int64"), te.var("m")
X = np.random.default_rng(0).integers(-4, 5, (37, 70)).astype("float32")


def tensor(name, *shape, dtype="float32"):
    return te.placeholder(shape, dtype, name)


def compiled(backend, *arguments, **options):
    return ac.compile(te.create_prim_func(list(arguments)), target=backend.name, **options)


def above_the_row_sum():
    """Our stages, then TOPI's, then ours again."""
    x, scale = tensor("x", N, M), te.var("scale", "float32")
    scaled = te.compute(x.shape, lambda i, j: x[i, j] * scale)
    mask = ac.greater(scaled, topi.sum(x, 1, True))
    return te.create_prim_func([x, scale, mask, ac.count(mask)])


def test_our_stages_and_theirs_at_any_strides(backend, tmp_path):
    kernel = ac.compile(above_the_row_sum(), target=backend.name)
    assert kernel.inputs == (ac.Spec(("n", "m"), "float32"), float)
    assert kernel.outputs == (ac.Spec(("n", "m"), "bool"), ac.Spec((), "int64"))
    loaded = pickle.loads(pickle.dumps(ac.load(kernel.export(tmp_path / "above"))))
    for x in X, X.T, X[::-2, 1::3], X[1:], X[:0], X[:, :0], np.broadcast_to(X[0], (3, 70)):
        mask, count = backend.run(loaded, x, 2.5)
        np.testing.assert_array_equal(mask, x * 2.5 > x.sum(1, keepdims=True))
        assert count == mask.sum()


@exhaustive
def test_every_pass_shows_both_kinds_of_kernel():
    kernel = ac.compile(above_the_row_sum())
    for form in "te", "schedule", "tir":
        assert "x_red" in kernel.source(form)
        assert "T.Select" in kernel.source(form) or form == "tir"
    assert kernel.source("llvm").count("define dllexport") == 3
    with pytest.raises(ac.OptionError, match="no 'ptx' source"):
        kernel.source("ptx")


def count_of_nan(*shape):
    x = tensor("x", *shape)
    return te.create_prim_func([x, ac.count(ac.not_equal(x, x))])


def test_a_count_is_one_kernel_with_the_choices_of_arrays():
    spec = ac.Spec(("n",), "float32")
    on_arrays = ac.compile(lambda x: ac.count(x != x), spec, schedule={"lanes": 8})
    kernel = ac.compile(count_of_nan(N), schedule={"lanes": 8})
    assert kernel.choices == on_arrays.choices
    assert kernel.choices["lanes"] == 8
    out = np.array(77)
    assert kernel(np.tile(np.float32([1, np.nan, 2]), 100_001), out=out) is out
    assert out == 100_001


@exhaustive
def test_torch_tensors_and_a_strided_out():
    torch = pytest.importorskip("torch")
    x = tensor("x", N, M)
    kernel = ac.compile([x, topi.sum(x, 1)])
    found = kernel(torch.from_numpy(X).T)
    assert torch.equal(found, torch.from_numpy(X.sum(0)))
    out = np.zeros(74, "float32")
    kernel(X, out=out[::2])
    np.testing.assert_array_equal(out.reshape(-1, 2), np.stack([X.sum(1), 0 * X[:, 0]], 1))
    kernel(own := X.copy(), out=own.reshape(-1)[:37])
    np.testing.assert_array_equal(own[0, :37], X.sum(1))


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=exhaustive)])
def test_checks_raise_and_the_data_decides_lengths(name):
    backend = backends.named(name)
    a, b = tensor("a", N, dtype="int32"), tensor("b", M, dtype="int32")
    kernel = compiled(backend, a, b, fuse(lambda a, b: (c := a // b)[c > 1])(a, b))
    values = np.arange(-300, 300, dtype="int32")
    found = backend.run(kernel, values, np.int32([7]))
    np.testing.assert_array_equal(found, (values // 7)[values >= 14])
    assert backend.run(kernel, values, 1000 + values).shape == (0,)
    with pytest.raises(ac.DivisionByZeroError):
        backend.run(kernel, values, values)
    with pytest.raises(ac.ShapeError, match="do not broadcast"):
        backend.run(kernel, values, values[:2])


@exhaustive
def test_a_check_in_each_element(backend):
    a, at = tensor("a", N, dtype="int32"), tensor("at", M, dtype="int32")
    kernel = compiled(backend, a, at, fuse(lambda a, at: 100 // a[at])(a, at))
    values, out = np.int32([5, 0, 7]), np.int32([9, 9])
    np.testing.assert_array_equal(backend.run(kernel, values, np.int32([-1, 0])), [14, 20])
    for index, error in (3, ac.BoundsError), (1, ac.DivisionByZeroError):
        with pytest.raises(error):
            backend.run(kernel, values, np.int32([0, index]), out=out)
        assert out.tolist() == [9, 9]


@exhaustive
def test_a_check_inside_loops_that_tvm_builds(backend):
    a, k = tensor("a", N, M, dtype="int32"), te.reduce_axis((0, M))
    quotient = fuse(lambda x: 100 // x)
    total = te.compute((N,), lambda i: te.sum(quotient(a[i, k]).astype("float32"), axis=k))
    kernel, values = compiled(backend, a, total), X.astype("int32")
    np.testing.assert_array_equal(backend.run(kernel, values + 5), (100 // (values + 5)).sum(1))
    with pytest.raises(ac.DivisionByZeroError):
        backend.run(kernel, values)


@exhaustive
def test_bins_and_gates(backend):
    a = tensor("a", N, dtype="int16")
    kernel = compiled(backend, a, ac.bincount(a), ac.max(a))
    values = X.ravel().astype("int16")
    bins, highest = backend.run(kernel, values[::2] + 4)
    np.testing.assert_array_equal(bins, np.bincount(values[::2] + 4))
    assert highest == 8
    with pytest.raises(ac.BinError):
        backend.run(kernel, values)
    with pytest.raises(ac.ShapeError, match="no element"):
        backend.run(kernel, values[:0])


@exhaustive
def test_every_job(backend):
    def run(function, *operands):
        given = [tensor("x", *each.shape, dtype=each.dtype.name) for each in operands]
        return backend.run(compiled(backend, *given, *function(*given)), *operands)

    assert_agrees(run, jobs, *OPERANDS)


@exhaustive
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_their_arithmetic_in_narrow_floats(backend, dtype):
    x, values = tensor("x", N, dtype=dtype), X[0].astype(getattr(ml_dtypes, dtype, dtype))
    two, lowest = tirx.const(2, dtype), tirx.const(-np.inf, dtype)
    y = te.compute((N,), lambda i: tirx.Select(x[i] > two, lowest, te.max(x[i], two) * x[i] + two))
    expected = np.where(X[0] > 2, -np.inf, 2 * X[0] + 2)
    found = backend.run(compiled(backend, x, y), values)
    np.testing.assert_array_equal(found.astype("float32"), expected)


@exhaustive
def test_float8_is_moved_and_converted_only_by_our_rules(backend):
    x = tensor("x", 256, dtype="float8_e5m2")
    values = np.arange(256, dtype="uint8").view(ml_dtypes.float8_e5m2)
    moved = te.compute(x.shape, lambda i: x[i * 3 % 256])
    kernel = compiled(
        backend, x, moved, topi.sum(topi.reshape(ac.astype(x, "float32"), (256, 1)), 1)
    )
    found, wide = backend.run(kernel, values)
    np.testing.assert_array_equal(found.view("uint8"), np.arange(256) * 3 % 256)
    np.testing.assert_array_equal(wide, values.astype("float32"))
    for wrong in x.astype("float32"), x + x:
        with pytest.raises(ac.DTypeError, match=r"ac\.astype"):
            compiled(backend, x, wrong)


@exhaustive
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_their_reductions_of_integers(backend, dtype):
    x, values = tensor("x", N, M, dtype=dtype), (X * 30).astype("int64").astype(dtype)
    kernel = compiled(backend, x, topi.sum(x, 0), topi.max(x, 1), topi.min(topi.transpose(x)))
    expected = values.sum(0, dtype), values.max(1), values.min()
    for found, answer in zip(backend.run(kernel, values), expected, strict=True):
        np.testing.assert_array_equal(found, answer, strict=True)


@exhaustive
def test_sizes_and_steps_that_scalars_give(backend):
    x, (start, step, count) = tensor("x", N), (te.var(n) for n in ("start", "step", "count"))
    picked = te.compute((count,), lambda i: x[start + i * step])
    kernel = compiled(backend, x, start, step, count, picked)
    np.testing.assert_array_equal(backend.run(kernel, X[0], 60, -3, 21), X[0, 60::-3])
    # TVM would read outside the array.
    with pytest.raises(ac.BoundsError):
        backend.run(kernel, X[0], 60, -3, 22)
    with pytest.raises(ac.ShapeError):
        backend.run(kernel, X[0], 0, 1, -1)
    with pytest.raises(ac.ScalarOverflowError, match="start"):
        backend.run(kernel, X[0], 2**31, 1, 1)


@exhaustive
def test_a_size_is_found_from_an_expression(backend):
    x, flip = tensor("x", N + 2, 2 * M), te.var("flip", "bool")
    y = te.compute((N, M), lambda i, j: tirx.Select(flip, x[i, 2 * j], x[i + 2, 2 * j + 1]))
    kernel = compiled(backend, x, flip, y)
    np.testing.assert_array_equal(backend.run(kernel, X, True), X[:-2, ::2])
    np.testing.assert_array_equal(backend.run(kernel, X, False), X[2:, 1::2])
    for unfit in X[:1], X[:, 1:]:
        with pytest.raises(ac.ShapeError):
            backend.run(kernel, unfit, True)


@exhaustive
def test_a_schedule_of_ones_own_is_kept(backend):
    x = tensor("x", N, N)
    sch = tvm.s_tir.Schedule(
        te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[j, i] + 1)])
    )
    rows, columns = sch.get_loops(sch.get_sblock("compute"))
    if backend.name == "cpu":
        sch.parallel(rows)
        sch.vectorize(sch.split(columns, [None, 8])[1])
        with pytest.raises(ac.TargetError, match="schedule"):
            ac.compile(sch.mod, target="cuda")
    else:
        for loop, axis in (rows, "y"), (columns, "x"):
            outer, inner = sch.split(loop, [None, 8])
            sch.bind(outer, f"blockIdx.{axis}")
            sch.bind(inner, f"threadIdx.{axis}")
    kernel = ac.compile(sch.mod, target=backend.name)
    assert kernel.choices == {}
    np.testing.assert_array_equal(backend.run(kernel, X[:, :37]), X[:, :37].T + 1)


PROGRAM = """
#include <stdio.h>
#include "above.h"
float x[5000][2];
uint8_t mask[5000][2];
int main(void) {
  int64_t count;
  for (int row = 0; row < 5000; row++) x[row][0] = 1, x[row][1] = row % 2 * 3;
  int status = above(*x, 2.5, *mask, &count, 5000, 2);
  printf("%d %ld %d%d%d%d", status, count, mask[0][0], mask[0][1], mask[1][0], mask[1][1]);
}
"""


@exhaustive
def test_the_export_needs_no_other_library(tmp_path):
    folder = ac.compile(above_the_row_sum()).export(tmp_path / "above", "above")
    (tmp_path / "main.c").write_text(PROGRAM)
    flags = [f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-labove"]
    subprocess.run(["cc", "main.c", *flags], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True) == "0 5000 1001"


def count_threads():
    import os

    x = tensor("x", N, M)
    kernel, values = ac.compile([x, topi.sum(x, 1)]), np.ones((50_000, 40), "float32")
    before = len(os.listdir("/proc/self/task"))
    assert (kernel(values) == 40).all()
    assert len(os.listdir("/proc/self/task")) - before == min(len(os.sched_getaffinity(0)), 2) - 1
    # TVM's own pool hangs here.
    if not (child := os.fork()):
        os._exit(int((kernel(values) != 40).any()))
    assert os.waitpid(child, 0)[1] == 0


@exhaustive
def test_their_loops_run_on_our_threads():
    code = f"import sys; sys.modules['torch'] = None; from {__name__} import *; count_threads()"
    processes.run_python(code, AKG_COMPARE_NUM_THREADS=2)


def in_place(x):
    def body(_, outs):
        return tirx.BufferStore(outs[0], tirx.BufferLoad(outs[0], [0]) + 1, [0])

    return [x, te.extern(x.shape, [x], body, "total", "float32")]


def by_address(x):
    def body(ins, outs):
        return tirx.call_extern("int32", "memcpy", outs[0].data, ins[0].data, 36)

    return [x, te.extern(x.shape, [x], body, "copied", "float32"), x + 1]


def unbound(x):
    return [x, te.compute((te.var("other"),), lambda _: x[0])]


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda x: x + 1, ac.DTypeError, r"a Tensor.*te\.create_prim_func"),
        (lambda x: [x + 1], ac.DTypeError, "list every placeholder"),
        (lambda x: [x], ac.DTypeError, "writes none"),
        (in_place, ac.DTypeError, "total.*both input and output"),
        (by_address, ac.DTypeError, "address of x.*an input or an output"),
        (unbound, ac.ShapeError, "no input gives the value of other"),
        (lambda x: [x, x * te.var("k", "float32")], ac.ShapeError, "value of k"),
        (lambda x: [x, topi.sort(x)], ac.TargetError, "tvm.contrib.sort"),
        (lambda x: [x, x.astype("int4")], ac.DTypeError, "dtype int4"),
        (lambda _: schedule(count_of_nan(9)), ac.DTypeError, "as it was before"),
        (
            lambda _: tvm.IRModule(
                {n: count_of_nan(9).with_attr("global_symbol", n) for n in "ab"}
            ),
            ac.DTypeError,
            r"'a', 'b'.*module\[name\]",
        ),
    ],
)
def test_what_is_not_a_usable_function(make, error, text):
    with pytest.raises(error, match=text):
        ac.compile(make(tensor("x", 9)))


@pytest.mark.parametrize(
    ("specs", "options", "error", "text"),
    [
        ([X, X], {}, ac.DTypeError, "takes x, but got 2"),
        ([X.astype("int8")], {}, ac.DTypeError, "takes float32 of rank 2"),
        ([X], {}, ac.ShapeError, "needs 37 in place of 70"),
        ([], {"axis": 0}, ac.OptionError, "no option such as axis"),
    ],
)
def test_specs_must_fit(specs, options, error, text):
    with pytest.raises(error, match=text):
        ac.compile(count_of_nan(N, N), *specs, **options)


def test_a_lone_extern_stage_and_one_with_no_results(backend):
    x = tensor("x", N, M)
    kernel = compiled(backend, x, topi.cumsum(x, 1))
    # TOPI's loop writes the first column, even if there is none.
    for values in X, X[:, :0], X[:0]:
        np.testing.assert_array_equal(backend.run(kernel, values), values.cumsum(1))


def scattered_on_a_gpu():
    from tvm.topi import gpu

    x, at, rows = tensor("x", 6, 3), tensor("at", 1, 2, dtype="int64"), tensor("rows", 2, 3)
    with tvm.target.Target({"kind": "cuda", "arch": "sm_80"}):
        return [x, at, rows, topi.sum(gpu.scatter_nd(x, at, rows, "update"), 1)]


def test_a_gpus_threads_are_refused_on_the_cpu():
    with pytest.raises(ac.TargetError, match="bound to a GPU's threads"):
        ac.compile(scattered_on_a_gpu())


@exhaustive
def test_an_extern_stage_keeps_its_own_threads(cuda):
    kernel = ac.compile(scattered_on_a_gpu(), target="cuda")
    found = cuda.run(kernel, X[:6, :3], np.int64([[1, 4]]), X[6:8, :3])
    np.testing.assert_array_equal(found, X[[0, 6, 2, 3, 7, 5], :3].sum(1))


@exhaustive
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_their_reductions_of_narrow_floats(backend, dtype):
    x, values = tensor("x", N, M, dtype=dtype), X.astype(getattr(ml_dtypes, dtype, dtype))
    sums, maxima = backend.run(compiled(backend, x, topi.sum(x, 1), topi.max(x, 0)), values)
    np.testing.assert_array_equal(sums.astype("float32"), X.sum(1))
    np.testing.assert_array_equal(maxima.astype("float32"), X.max(0))


@exhaustive
def test_constants_of_tir(backend):
    x, half = tensor("x", N), tirx.const(-0.5, "float32")
    below = te.compute((N,), lambda i: ac.less(x[i], half))
    bits = te.compute(
        (N,), lambda i: tirx.reinterpret("int32", x[i]) ^ tirx.reinterpret("int32", half)
    )
    found = backend.run(compiled(backend, x, below, bits), X[0])
    np.testing.assert_array_equal(found[0], X[0] < -0.5)
    np.testing.assert_array_equal(found[1], X[0].view("int32") ^ np.float32(-0.5).view("int32"))


@pytest.mark.parametrize("option", ["where", "init"])
def test_options_that_tvm_drops_are_refused(option):
    x, k = tensor("x", 3, 4), te.reduce_axis((0, 4))
    given = {option: k < 2 if option == "where" else tirx.const(7, "float32")}
    total = te.compute((3,), lambda i: te.sum(x[i, k], axis=k, **given), "total")
    with pytest.raises(ac.DTypeError, match="total reduces with where= or init="):
        ac.compile([x, total + 1.0])


def test_a_tensor_that_is_listed_twice_is_refused():
    x = tensor("x", 3)
    y = topi.negative(x)
    for listed in [x, x, y], [x, y, y]:
        with pytest.raises(ac.DTypeError, match="twice"):
            ac.compile(listed)


def test_stages_that_are_passed_by_address_are_stored():
    def body(ins, outs):
        return tirx.call_extern("int32", "memcpy", outs[0].data, ins[0].data, 36)

    x = tensor("x", 9)
    kernel = ac.compile([x, te.extern((9,), [x + 1.0], body, "copied", "float32") * 2.0])
    np.testing.assert_array_equal(kernel(X[0, :9]), (X[0, :9] + 1) * 2)


def test_schedule_keeps_the_stage_that_a_sort_reads():
    x, found = tensor("x", 70), np.zeros(70, "float32")
    module = schedule(te.create_prim_func([x, topi.sort(ac.maximum(x, 0))]))
    te_builds.call(tirx.build(module, "llvm"), [X[0]], [found])
    np.testing.assert_array_equal(found, np.sort(np.maximum(X[0], 0)))

"""`akg_compare.schedules.schedule`, for a user's own TE."""

import re
from functools import partial

import numpy as np
import pytest
import tvm
from tvm import relax, te

import akg_compare as ac
from akg_compare.schedules import schedule
from tests import expressions, oracle, processes, te_builds
from tests.api.test_exactness import SEEDS
from tests.strict import fuse

RNG = np.random.default_rng(0)


def mask(ops, a, b):
    return ops.not_equal(ops.maximum(a, b), b)


def counts(ops, a, b):
    return ops.count(ops.less(a, b), axis=-1)


def verdict(ops, a, b):
    # False, which neither an output left unwritten nor the initial value is.
    return ops.all(ops.less(a, b))


def check_on_cpu():
    run = te_builds.runner(lambda function: tvm.tirx.build(schedule(function), te_builds.HOST))
    for steps, left, right in [
        (mask, (), ()),
        (mask, (0, 3), (3,)),
        (mask, (70_001,), (1,)),
        (mask, (17, 4099), (4099,)),
        (mask, (151, 149, 3), (3,)),
        (counts, (70_001, 3), (3,)),
        (verdict, (9, 5), (9, 1)),
    ]:
        a, b = (np.asarray(oracle.sample(RNG, "float32", shape)) for shape in (left, right))
        oracle.assert_same(run(lambda a, b, f=steps: f(ac, a, b), a, b), steps(oracle, a, b))

    shape = te.var("n", "int64"), te.var("m", "int64")
    x, y = (te.placeholder(shape, "float32") for _ in "xy")
    module = tvm.tirx.build(schedule(te.create_prim_func([x, y, mask(ac, x, y)])), te_builds.HOST)
    for sizes in ((0, 5), (3, 1), (2, 4096), (3, 8193)):
        (a, b), out = oracle.sample(RNG, "float32", (2, *sizes)), np.ones(sizes, bool)
        te_builds.call(module, [a, b], [out])
        oracle.assert_same(out, mask(oracle, a, b))


def check_in_relax():
    x = relax.Var("x", relax.TensorType((tvm.tirx.Var("n", "int64"), 301), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            negated = builder.emit(relax.op.negative(x))
            counted = builder.emit_te(lambda x: counts(ac, x, 0.5), negated)
            results = builder.emit_output((counted, builder.emit(relax.op.sum(x > negated))))
        builder.emit_func_output(results)
    values = RNG.normal(size=(700, 301)).astype("float32")
    for module in (builder.get(), relax.get_pipeline("zero")(builder.get())):
        before = module.script()
        scheduled = schedule(module)
        assert "akg_" in scheduled.script()
        assert module.script() == before
        assert schedule(scheduled).script() == scheduled.script()
        machine = relax.VirtualMachine(tvm.compile(scheduled, target="llvm"), tvm.cpu())
        counted, _ = machine["main"](tvm.runtime.tensor(values))
        oracle.assert_same(counted.numpy(), (-values < 0.5).sum(-1))


def check_own_te():
    """Stages that the operators did not write, beside ones that no rule recognises."""
    x, y = te.placeholder((300, 257), "int32", "x"), te.placeholder((257, 300), "int32", "y")
    k, j = te.reduce_axis((0, 257)), te.reduce_axis((0, 300))
    total = te.compute((300, 257), lambda r, c: x[r, c] + y[c, r] * 3)
    rising = te.compute((300, 256), lambda r, c: total[r, c + 1] > total[r, c])
    backwards = te.compute((300,), lambda r: te.max(total[299 - r, k], axis=k))
    least = te.compute((257,), lambda c: te.min(total[j, c], axis=j))
    halves = te.compute((300, 257), lambda r, c: total[r, c].astype("float32") * 0.5)
    real_sums = te.compute((300,), lambda r: te.sum(halves[r, k], axis=k))
    triangle = te.compute((300, 256), lambda r, c: tvm.tirx.all(r < c, rising[r, c]))
    results = [rising, backwards, least, real_sums, ac.count(triangle), ac.less(real_sums, 0.0)]
    module = schedule(te.create_prim_func([x, y, *results]))
    assert module.script().count("akg.embedded") == 6
    a, b = RNG.integers(-99, 99, (300, 257), "int32"), RNG.integers(-99, 99, (257, 300), "int32")
    t = a + b.T * 3
    up, sums = t[:, 1:] > t[:, :-1], (t * 0.5).sum(1).astype("float32")
    expected = [up, t.max(1)[::-1], t.min(0), sums, np.triu(up, 1).sum(), sums < 0]
    outputs = [np.ones_like(each) for each in expected]
    te_builds.call(tvm.tirx.build(module, "llvm"), [a, b], outputs)
    for output, wanted in zip(outputs, expected, strict=True):
        oracle.assert_same(output, wanted)


def check_named_sizes():
    n, m, k = (te.var(name) for name in "nmk")
    x, y = te.placeholder((n, m), "float32"), te.placeholder((k,), "float32")

    def steps(ops, a, b):
        below = ops.less(a, b)
        return ops.any(below, axis=0), ops.count(below), ops.all(below, axis=1), ops.packbits(below)

    module = tvm.tirx.build(schedule(te.create_prim_func([x, y, *steps(ac, x, y)])), "llvm")
    for left, right in [((5, 70), 70), ((300, 1), 999), ((999, 300), 1), ((0, 4), 4), ((3, 0), 0)]:
        a, b = oracle.sample(RNG, "float32", left), oracle.sample(RNG, "float32", right)
        expected = steps(oracle, a, b)
        outputs = [np.full_like(each, 77) for each in expected]
        te_builds.call(module, [a, b], outputs)
        for output, wanted in zip(outputs, expected, strict=True):
            oracle.assert_same(output, wanted, left)
    module = tvm.tirx.build(schedule(te.create_prim_func([x, y, ac.count(ac.less(x, y))])), "llvm")
    with pytest.raises(ac.ShapeError, match="do not broadcast"):
        te_builds.call(module, [np.ones((2, 3), "float32"), np.ones(4, "float32")], [np.array(0)])


def check_totals_that_feed_other_stages():
    def steps(ops, a, b):
        below = ops.less(a, b)
        columns = ops.count(ops.greater(ops.count(below, axis=0), ops.count(ops.any(below, 1))))
        return ops.count(ops.all(below, axis=-1)), columns, ops.less(a, ops.count(below))

    run = te_builds.runner(lambda function: tvm.tirx.build(schedule(function), "llvm"))
    for shape in ((70_001, 3), (5, 3), (3, 2100)):
        a, b = RNG.integers(0, 99, shape, "int32"), RNG.integers(50, 99, shape[1:], "int32")
        for result, wanted in zip(run(partial(steps, ac), a, b), steps(oracle, a, b), strict=True):
            oracle.assert_same(result, np.asarray(wanted))


def check_bits_that_rows_share():
    n, m = te.var("n", "int64"), te.var("m", "int64")
    x, y = te.placeholder((n, m), "float32"), te.placeholder((m,), "float32")
    function = te.create_prim_func([x, y, ac.packbits(ac.less(x, y))])
    a, b, out = RNG.random((37, 13), "float32"), RNG.random(13, "float32"), np.full(61, 255, "u1")
    te_builds.call(tvm.tirx.build(schedule(function), "llvm"), [a, b], [out])
    oracle.assert_same(out, np.packbits(a < b, bitorder="little"))


def check_indices_that_are_not_linear():
    run = te_builds.runner(lambda function: tvm.tirx.build(schedule(function), "llvm"))
    a, at = RNG.integers(0, 99, 8, "int32"), np.arange(8)
    for index, wanted in [
        (lambda x, i: i // 2, at // 2),
        (lambda x, i: x[i] % 8, a % 8),
        (lambda x, i: tvm.tirx.min(i + 1, 7), np.minimum(at + 1, 7)),
    ]:
        found = run(lambda x, f=index: ac.less(te.compute((8,), lambda i: x[f(x, i)]), x), a)
        oracle.assert_same(found, a[wanted] < a)


def check_every_dtype():
    run = te_builds.runner(lambda function: tvm.tirx.build(schedule(function), "llvm"))
    for dtype in ("bool", "uint8", "int64", "float16", "bfloat16", "float8_e5m2", "complex64"):
        a, b = oracle.sample(RNG, dtype, (37, 211)), oracle.sample(RNG, dtype, (211,))
        oracle.assert_same(run(ac.less_equal, a, b), oracle.less_equal(a, b), dtype)
        if dtype != "float8_e5m2":
            oracle.assert_same(run(ac.maximum, a, b), oracle.maximum(a, b), dtype)


def check_random_trees():
    run = te_builds.runner(lambda function: tvm.tirx.build(schedule(function), te_builds.HOST))
    for seed in SEEDS[: len(SEEDS) // 3 or 1]:
        operands, steps = expressions.batch(10**7 + seed, 4)
        oracle.assert_agrees(run, steps, *operands)


CHECKS = [value for name, value in dict(globals()).items() if name.startswith("check_")]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_the_cpu(check):
    # In a process of its own, because TVM's thread pool pins the caller to one core.
    code = f"from {__name__} import *; {check.__name__}()"
    processes.run_python(f"import sys; sys.modules['torch'] = None; {code}", TVM_NUM_THREADS=2)


def test_a_reduction_is_one_parallel_vectorised_loop_with_no_mask():
    x, y = (te.placeholder((1_000_003,), "float32") for _ in "xy")
    function = te.create_prim_func([x, y, ac.any(ac.logical_not(ac.less(x, y)))])
    assert "alloc_buffer" in function.script()
    module = schedule(function)
    assert module.script().count(".parallel(") == 1
    assert "alloc_buffer" not in module.script()
    code = tvm.tirx.build(module, te_builds.HOST).inspect_source("ll")
    assert re.search(r"fcmp \w+ <\d+ x float>", code)


def float_sums(ops, a, b):
    if ops is oracle:
        return (a * b).sum(1)
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute(a.shape[:1], lambda row: te.sum(a[row, k] * b[k], axis=k))


def scan(ops, a, b):
    return a.cumsum(0) if ops is oracle else fuse(lambda x: x.cumsum(0))(a)


def histogram(ops, a, b):
    def counted(x):
        return np.histogram(x, 5, (1, 7))[0]

    return (counted if ops is oracle else fuse(counted))(a)


@pytest.mark.parametrize("steps", [mask, counts, verdict, float_sums, scan, histogram])
def test_on_cuda(cuda, steps):
    a, b = (RNG.integers(0, 9, shape).astype("float32") for shape in ((301, 70), 70))
    expected = np.asarray(steps(oracle, a, b))
    x, y = te.placeholder(a.shape, "float32", "A"), te.placeholder(b.shape, "float32", "B")
    module = schedule(te.create_prim_func([x, y, steps(ac, x, y)]), "cuda")
    found = np.full_like(expected, 77)
    text = te_builds.call_on_cuda(cuda, module, [a, b], found)
    assert ("namespace akg_" in text) == (steps in (mask, counts, verdict))
    assert "threadIdx.x) < 1)" not in text
    oracle.assert_same(found, expected)


def test_bad_arguments():
    x = te.placeholder((4,), "int32")
    function = te.create_prim_func([x, ac.divide(1, x, rounding_mode="floor")])
    with pytest.raises(ac.DTypeError, match="prim_func is a Tensor"):
        schedule(x)
    with pytest.raises(ac.TargetError, match="target is 'metal'"):
        schedule(function, "metal")
    with pytest.raises(ac.TargetError, match="no way to report an integer division by zero"):
        schedule(function, "cuda")


def test_deeply_nested_comparisons_are_stored_on_the_way():
    # Inlined whole, these would take TVM days to simplify.
    def steps(ops, a, b):
        for _ in range(10):
            a = ops.where(ops.less(a, b), b, ops.negative(b))
        return a

    run = te_builds.runner(lambda function: tvm.tirx.build(schedule(function), te_builds.HOST))
    a, b = (oracle.sample(RNG, "float32", (99,)) for _ in range(2))
    oracle.assert_same(run(lambda a, b: steps(ac, a, b), a, b), steps(oracle, a, b))

"""Operators and fused functions on TE tensors, built with TVM's own pipeline."""

import functools
import math

import numpy as np
import pytest
import tvm
from tvm import te

import akg_compare as ac
from tests import oracle, te_builds
from tests.oracle import assert_agrees, assert_same, lefts, rights
from tests.strict import fuse
from tests.te_builds import call, prim_func, runner, unscheduled

run = runner(unscheduled)
each_build = pytest.mark.parametrize(
    "build", [unscheduled, te_builds.inlined, te_builds.vectorised]
)


def numbers(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).integers(0, 9, shape), dtype)


def comparisons(ops, a, b):
    return {name: getattr(ops, name)(a, b) for name in oracle.COMPARISONS}


def called(module, inputs, shape, dtype=bool):
    out = np.zeros(shape, dtype)
    call(module, inputs, [out])
    return out


def test_an_operator_gives_a_tensor_of_the_broadcast_shape():
    result = ac.less(te.placeholder((4, 1), "float32"), te.placeholder((3,), "int8"))
    assert isinstance(result, te.Tensor)
    assert ([int(size) for size in result.shape], str(result.dtype)) == ([4, 3], "bool")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("float32", "float32"),
        ("bool", "bool"),
        ("int32", "uint32"),
        ("int64", "uint64"),
        ("int32", "float16"),
        ("bfloat16", "float16"),
        ("float8_e4m3fn", "float8_e5m2"),
        ("complex64", "float64"),
    ],
)
def test_six_comparisons(left, right):
    assert_agrees(run, comparisons, lefts(left), rights(right))


@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16", "float64", "complex64"])
def test_every_other_operator(dtype):
    def steps(ops, a, b):
        binary = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "isclose"]
        unary = ["negative", "abs", "isnan", "isinf", "isfinite", "logical_not"]
        return {
            **{name: getattr(ops, name)(a, b) for name in [*binary, "logical_xor"]},
            **{name: getattr(ops, name)(a) for name in unary},
            "where": ops.where(a, b, 7),
            "clip": ops.clip(a, 1, b),
            "tolerance": ops.equal(a, b, 1.5, equal_nan=True),
        }

    assert_agrees(run, steps, lefts(dtype), rights(dtype))


@pytest.mark.parametrize(
    ("dtype", "scalar"),
    [
        ("uint8", -1),
        ("uint64", 2**64 - 1),
        ("int64", -(2**63)),
        ("int64", 2**70),
        ("float32", 0.07),
        ("float32", float("nan")),
        ("float16", 1e39),
        ("float32", 1 + 1j),
        ("float32", np.float64(0.07)),
    ],
)
def test_a_scalar_on_either_side(dtype, scalar):
    def steps(ops, x):
        return {"right": ops.less_equal(x, scalar), "left": ops.not_equal(scalar, x)}

    assert_agrees(run, steps, oracle.special(dtype))


@pytest.mark.parametrize(
    ("left", "right"), [((5, 1, 3), (4, 1)), ((), (3,)), ((), ()), ((0, 3), (3,)), ((1,), (1, 1))]
)
def test_static_shapes_broadcast(left, right):
    a, b = numbers(left), numbers(right, seed=1)
    assert_same(run(ac.less, a, b), a < b)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_dtype_gives_ones_and_zeros(dtype):
    a, b = numbers(9), numbers(9, seed=1)
    assert_same(run(lambda x, y: ac.less(x, y, dtype=dtype), a, b), oracle.astype(a < b, dtype))


@each_build
def test_one_build_serves_every_symbolic_size(build):
    rows, columns = te.var("rows"), te.var("columns")
    x, bound = te.placeholder((rows, columns), "float32"), te.placeholder((columns,), "float32")
    module = build(prim_func(x, bound, ac.less(x, bound)))
    for shape in [(3, 4), (1, 1), (0, 5), (17, 131)]:
        a, b = numbers(shape), numbers(shape[1], seed=1)
        assert_same(called(module, [a, b], shape), a < b, shape)


@pytest.mark.parametrize("build", [unscheduled, te_builds.inlined])
@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_two_symbolic_sizes_broadcast_or_are_refused_at_the_call(build, index_type):
    x, y = (te.placeholder((te.var(name, index_type),), "float32") for name in "nm")
    module = build(prim_func(x, y, ac.less(x, y)))
    for n, m in [(9, 9), (9, 1), (1, 9), (1, 1), (0, 1)]:
        a, b = numbers(n), numbers(m, seed=1)
        assert_same(called(module, [a, b], (a < b).shape), a < b, (n, m))
    for size in (9, 4):
        with pytest.raises((ValueError, RuntimeError), match="shape"):
            called(module, [numbers(9), numbers(4)], size)


def test_a_symbolic_size_against_a_fixed_one():
    x, y = te.placeholder((te.var("n"),), "float32"), te.placeholder((4,), "float32")
    module = unscheduled(prim_func(x, y, ac.less(x, y)))
    b = np.float32([0, 2, 4, 6])
    for a in (np.float32([3]), np.float32([-1, 3, 3, 7])):
        assert_same(called(module, [a, b], 4), a < b)
    with pytest.raises((ValueError, RuntimeError), match="shape"):
        called(module, [numbers(3), numbers(4)], 4)


def test_clashing_symbolic_sizes_are_refused_under_a_reduction():
    x, y = (te.placeholder((te.var(name),), "float32") for name in "nm")
    module = unscheduled(prim_func(x, y, ac.count(ac.less(x, y))))
    assert called(module, [numbers(9), np.float32([99])], (), "int64") == 9
    with pytest.raises((ValueError, RuntimeError), match="do not broadcast"):
        called(module, [numbers(9), numbers(4)], (), "int64")


@pytest.mark.parametrize(
    ("build", "shape"),
    [(unscheduled, (5, 301)), (te_builds.inlined, (5, 301)), (unscheduled, (0, 3))],
)
def test_reductions(build, shape):
    def steps(ops, x):
        mask = ops.less(x, 8)
        return {
            "any": ops.any(ops.greater(x, 8)),
            "any of a column": ops.any(ops.greater(x, 7), 0),
            "all": ops.all(mask, 0),
            "count": ops.count(mask, -1, keepdims=True),
            "no axes": ops.count(mask, ()),
            "bits": ops.packbits(mask),
            "fed on": ops.add(x, ops.count(mask, 0)),
        }

    assert_agrees(runner(build), steps, numbers(shape))


def test_reductions_of_symbolic_sizes():
    x = te.placeholder((te.var("n"), te.var("m")), "float32")
    module = unscheduled(prim_func(x, ac.count(x, axis=1), ac.packbits(x)))
    for shape in [(3, 5), (2, 8), (0, 4), (4, 0)]:
        a = numbers(shape)
        outputs = [np.full(shape[0], 99, "int64"), np.full((a.size + 7) // 8, 99, "uint8")]
        call(module, [a], outputs)
        assert_same(outputs[0], oracle.count(a, 1))
        assert_same(outputs[1], oracle.packbits(a))


def test_allclose_and_array_equal_give_tensors():
    a = numbers((3, 4))

    def both(x, *others):
        return tuple(f(x, y) for y in others for f in (ac.allclose, ac.array_equal))

    verdicts = run(both, a, a, a * np.float32(1 + 1e-6), a + 1)
    assert verdicts == (True, True, True, False, False, False)
    assert not run(ac.array_equal, np.ones((3, 4)), np.ones(4))


def test_array_equal_does_not_guess_whether_two_symbolic_sizes_are_equal():
    x, y = (te.placeholder((te.var(name),), "float64") for name in "nm")
    with pytest.raises(ac.UndeterminedError, match="same sizes"):
        ac.array_equal(x, y)


@pytest.mark.parametrize("build", [unscheduled, te_builds.inlined])
def test_division_by_zero_raises_and_the_lowest_value_wraps(build):
    x, y = te.placeholder((3,), "int32"), te.placeholder((3,), "int32")
    module = build(prim_func(x, y, ac.divide(x, y, "floor")))
    a = np.int32([-7, -(2**31), 5])
    assert_same(called(module, [a, np.int32([2, -1, 5])], 3, "int32"), np.int32([-4, -(2**31), 1]))
    with pytest.raises(ac.DivisionByZeroError):
        called(module, [a, np.int32([2, 0, 5])], 3, "int32")


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: ac.divide(a, 0, "trunc"),
        lambda a, b: ac.greater(ac.divide(a, b, "floor"), 0),
        lambda a, b: ac.count(ac.divide(a, b, "floor")),
        fuse(lambda a, b: (a // b).astype("bfloat16")),
    ],
    ids=["a constant", "compared", "reduced", "converted"],
)
def test_division_by_zero_raises_through_later_steps(function):
    with pytest.raises(ac.DivisionByZeroError):
        run(function, np.int32([6, 6]), np.int32([3, 0]))


def test_where_hides_a_zero_divisor_fused_or_not():
    def guarded(a, b):
        return ac.where(ac.not_equal(b, 0), ac.divide(a, b, "floor"), -1)

    for function in (guarded, fuse(guarded)):
        assert_same(run(function, np.int32([6, 6]), np.int32([3, 0])), np.int32([2, -1]))


def test_chained_operators_keep_each_rounding_when_inlined():
    def steps(ops, x, y):
        return ops.not_equal(ops.subtract(ops.multiply(x, x), y), ops.subtract(x, x))

    x = oracle.sample(np.random.default_rng(0), "float32", 999)
    y = oracle.multiply(x, x)
    result = runner(te_builds.fully_inlined)(functools.partial(steps, ac), x, y)
    assert_same(result, steps(oracle, x, y))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("multiply", "float32"), ("add", "float64"), ("subtract", "int32"), ("maximum", "int64")],
)
def test_inlining_a_chain_of_operators_grows_it_linearly(name, dtype):
    def chain(ops, x, y, length):
        return functools.reduce(getattr(ops, name), [y] * length, x)

    def size(length):
        x, y = te.placeholder((9,), dtype), te.placeholder((9,), dtype)
        sch = te_builds.inline(prim_func(x, y, chain(ac, x, y, length)), math.inf)
        return te_builds.node_count(sch.mod["main"].body)

    assert 1 < size(4) / size(2) <= 2.5
    a, b = lefts(dtype), rights(dtype)
    result = runner(te_builds.fully_inlined)(lambda x, y: chain(ac, x, y, 3), a, b)
    assert_same(result, chain(oracle, a, b, 3))


def test_a_fused_function_may_return_an_operand_or_one_result_twice():
    a = numbers(5)
    results = run(fuse(lambda x: (x, x < 3, x < 3)), a)
    for result, expected in zip(results, (a, a < 3, a < 3), strict=True):
        assert_same(result, expected)


def test_a_users_own_stages_and_schedule():
    x, y = te.placeholder((67, 131), "float32", "x"), te.placeholder((131,), "float32", "y")
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2.0, "doubled")
    mask = ac.not_equal(doubled, y)
    picked = te.compute(x.shape, lambda i, j: tvm.tirx.Select(mask[i, j], 1, 5), "picked")
    sch = tvm.s_tir.Schedule(prim_func(x, y, picked))
    *earlier, last = sch.get_child_blocks(sch.get_sblock("root"))
    row, column = sch.get_loops(last)
    row_tile, row = sch.split(row, [None, 8])
    column_tile, column = sch.split(column, [None, 16])
    sch.reorder(row_tile, column_tile, row, column)
    for block in reversed(earlier):
        sch.compute_at(block, column_tile)
    sch.unroll(row)
    rng = np.random.default_rng(0)
    a, b = oracle.sample(rng, "float32", (67, 131)), oracle.sample(rng, "float32", 131)
    result = called(tvm.tirx.build(sch.mod, target="llvm"), [a, b], a.shape, "int32")
    assert_same(result, np.where(oracle.multiply(a, 2) != b, 1, 5).astype("int32"))


def test_relax_emits_an_operator():
    from tvm import relax

    builder = relax.BlockBuilder()
    x, y = (relax.Var(name, relax.TensorType((3, 4), "float32")) for name in "xy")
    with builder.function("main", [x, y]):
        builder.emit_func_output(builder.emit_te(ac.not_equal, x, y))
    machine = relax.VirtualMachine(tvm.compile(builder.get(), target="llvm"), tvm.cpu())
    a, b = numbers((3, 4)), numbers((3, 4), seed=1)
    a[0] = np.nan
    assert_same(machine["main"](tvm.runtime.tensor(a), tvm.runtime.tensor(b)).numpy(), a != b)


def test_bad_operands_are_refused_by_name():
    x = te.placeholder((4,), "float32")
    with pytest.raises(ac.ShapeError, match=r"input1.*\(4,\).*input2.*\(3,\)"):
        ac.less(x, te.placeholder((3,), "float32"))
    with pytest.raises(ac.DTypeError, match=r"input2.*input1.*te\.placeholder"):
        ac.less(x, numbers(4))
    with pytest.raises(ac.DTypeError, match=r"input1.*te\.placeholder"):
        ac.less(numbers(4), x)
    with pytest.raises(ac.DTypeError, match=r"input2.*int4"):
        ac.less(x, te.placeholder((4,), "int4"))
    with pytest.raises(ac.DTypeError, match="out="):
        ac.less(x, x, out=np.zeros(4, bool))
    with pytest.raises(OverflowError, match="300"):
        ac.add(te.placeholder((4,), "uint8"), 300)
    with pytest.raises(ac.DTypeError, match="input1"):
        ac.less(ac.Complex(x, te.placeholder((4,), "float64")), 0)
    with pytest.raises(ac.ShapeError, match="input1"):
        ac.less(ac.Complex(x, te.placeholder((5,), "float32")), 0)

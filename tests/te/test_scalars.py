"""Operators and fused functions on scalar expressions, inside a user's own TE."""

import functools
import itertools

import numpy as np
import pytest
import tvm
from tvm import te, tirx

import akg_compare as ac
from akg_compare.schedules import schedule
from akg_compare.te.tir.expressions import all_of, substitute
from tests import oracle, te_builds
from tests.oracle import assert_agrees, assert_same, lefts, rights
from tests.strict import fuse


def scheduled(function):
    return tvm.tirx.build(schedule(function, "cpu"), te_builds.HOST)


BUILDS = [te_builds.unscheduled, te_builds.vectorised, scheduled]
rarely = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
each_build = pytest.mark.parametrize("build", [BUILDS[0], *map(rarely, BUILDS[1:])])


def _element(operand, index):
    if isinstance(operand, ac.Complex):
        return ac.Complex(operand.real[index], operand.imag[index])
    return operand[index] if isinstance(operand, te.Tensor) else operand


def in_compute(function, length, *operands):
    """Return a stage for each result of a function of the operands' elements."""

    index = tirx.Var("index", "int32")
    returned = function(*(_element(each, index) for each in operands))
    made = returned if isinstance(returned, tuple) else (returned,)

    def at(value):
        return te.compute((length,), lambda i: substitute(value, {index: i}))

    return tuple(
        ac.Complex(at(each.real), at(each.imag)) if isinstance(each, ac.Complex) else at(each)
        for each in made
    )


def runner(build):
    def run(function, *operands):
        arrays = [each for each in operands if isinstance(each, np.ndarray)]
        shape = np.broadcast_shapes(*(each.shape for each in arrays))
        flat = [
            np.broadcast_to(n, shape).ravel() if isinstance(n, np.ndarray) else n for n in operands
        ]
        staged = functools.partial(in_compute, function, int(np.prod(shape)))
        return tuple(each.reshape(shape) for each in te_builds.runner(build)(staged, *flat))

    return run


def agrees(build, steps, *operands):
    """Each operator is called by itself, and takes the expressions that the others gave."""

    def unfused(_, *given):
        return runner(build)(lambda *elements: tuple(steps(ac, *elements).values()), *given)

    assert_agrees(unfused, steps, *operands)


def comparisons(ops, a, b):
    return {name: getattr(ops, name)(a, b) for name in oracle.COMPARISONS}


def others(ops, a, b):
    binary = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "isclose"]
    unary = ["negative", "abs", "isnan", "isinf", "isfinite", "logical_not"]
    return {
        **{name: getattr(ops, name)(a, b) for name in [*binary, "logical_xor"]},
        **{name: getattr(ops, name)(a) for name in unary},
        "where": ops.where(a, b, 7),
        "clip": ops.clip(a, 1, b),
        "tolerance": ops.equal(a, b, 1.5, equal_nan=True),
        "astype": ops.astype(ops.add(a, b), "complex128"),
    }


PAIRS = [("float32", "float32"), ("int64", "uint64"), ("bfloat16", "float16")]
PAIRS += [("float8_e4m3fn", "float8_e5m2"), ("complex64", "float64"), ("bool", "int8")]
REST = itertools.product(["bool", "uint8", "int32", "uint64", "float16", "float64"], repeat=2)


@pytest.mark.parametrize(
    ("left", "right", "build"),
    [
        *((*pair, build) for pair, build in zip(PAIRS, BUILDS * 2, strict=True)),
        *(
            pytest.param(*pair, build, marks=pytest.mark.exhaustive)
            for pair in [*PAIRS, *REST]
            for build in BUILDS
        ),
    ],
)
def test_six_comparisons(left, right, build):
    agrees(build, comparisons, lefts(left), rights(right))


@pytest.mark.parametrize(
    ("dtype", "build"),
    [
        ("bfloat16", te_builds.unscheduled),
        *(
            pytest.param(dtype, build, marks=pytest.mark.exhaustive)
            for dtype in ["int8", "int64", "uint32", "float16", "bfloat16", "float32", "complex64"]
            for build in BUILDS
        ),
    ],
)
def test_every_other_operator(dtype, build):
    agrees(build, others, lefts(dtype), rights(dtype))


@pytest.mark.parametrize(
    ("dtype", "scalar"), [("uint8", -1), ("int64", 2**70), ("float32", np.float64(0.07))]
)
def test_a_scalar_on_either_side(dtype, scalar):
    def steps(ops, x):
        return {"right": ops.less_equal(x, scalar), "left": ops.not_equal(scalar, x)}

    agrees(te_builds.unscheduled, steps, oracle.special(dtype))


@each_build
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_false_identities_are_not_applied(build, dtype):
    def steps(ops, a, b):
        return {
            "x == x": ops.equal(a, a),
            "x - x": ops.subtract(a, a),
            "x * 0": ops.multiply(a, 0),
            "x + 1 > x": ops.greater(ops.add(a, 1), a),
            "a - b < 0": ops.less(ops.subtract(a, b), 0),
            "either": ops.logical_or(ops.less(a, b), ops.less_equal(b, a)),
            "unfused": ops.subtract(ops.multiply(a, b), ops.multiply(a, b)),
        }

    agrees(build, steps, lefts(dtype), rights(dtype))


@each_build
def test_a_user_may_go_on_with_tvms_own_operators(build):
    def steps(a, b):
        less, most = ac.less(a, b), ac.less_equal(b, a)
        return (
            ~less,
            tirx.Not(ac.equal(a, b)),
            tirx.any(less, most) & (less | most),
            tirx.Select(tirx.Not(less), 1, 2),
            tirx.if_then_else(ac.not_equal(a, a), 1, tirx.if_then_else(ac.equal(a, a), 2, 3)),
            less.astype("int32"),
            ac.less(a, b, dtype="bfloat16").astype("float32"),
            ac.logical_not(a < b),
            ac.logical_or(a < b, b <= a),
            ac.add(a * b, ac.negative(ac.multiply(a, b))),
        )

    a, b = np.broadcast_arrays(lefts("float32"), rights("float32"))
    either, less = (a < b) | (b <= a), a < b
    with np.errstate(all="ignore"):
        expected = [~less, a != b, either, np.int32(1) + less, np.int32(1) + (a == a)]
        expected += [np.int32(less), np.float32(less), ~less, either, a * b + -(a * b)]
    for at, pair in enumerate(zip(runner(build)(steps, a, b), expected, strict=True)):
        assert_same(*pair, note=at)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_float_that_tvm_computes(dtype):
    def steps(x):
        return ac.less(x + x, tirx.const(5, dtype)), ac.equal(x.astype("float32").astype(dtype), x)

    x = oracle.astype(np.float32([1, 2.5, 300, -0.0, np.nan]), dtype)
    found = runner(te_builds.unscheduled)(steps, x)
    assert [each.tolist() for each in found] == [[1, 0, 0, 1, 0], [1, 1, 1, 1, 0]]


def chain(ops, a, b, depth=5):
    highest = chosen = a
    for step in range(depth):
        highest = ops.maximum(ops.negative(highest), b)
        chosen = ops.where(ops.less(chosen, b), step, a)
    return {"highest": highest, "chosen": chosen}


@each_build
def test_nested_operators(build):
    agrees(build, chain, lefts("float32"), rights("float32"))


@pytest.mark.parametrize("dtype", ["float32", rarely("int64"), rarely("uint8")])
def test_on_cuda(cuda, dtype):
    def steps(ops, a, b):
        highest, chosen = chain(ops, a, b, 3).values()
        return ops.where(
            ops.not_equal(highest, chosen), ops.astype(ops.less(ops.add(a, b), a), "int8"), 2
        )

    a, b = (each.ravel() for each in np.broadcast_arrays(lefts(dtype), rights(dtype)))
    x, y = (te.placeholder(a.shape, dtype, name) for name in "AB")
    stage = te.compute(a.shape, lambda i: steps(ac, x[i], y[i]))
    found = np.full(a.shape, 77, "int8")
    te_builds.call_on_cuda(
        cuda, schedule(te.create_prim_func([x, y, stage]), "cuda"), [a, b], found
    )
    assert_same(found, steps(oracle, a, b))


def test_an_expression_grows_linearly_with_its_depth():
    a, b = (te.placeholder((4,), "float32") for _ in "ab")
    sizes = [
        te_builds.node_count([*chain(ac, a[0], b[0], depth).values()]) for depth in (8, 16, 24)
    ]
    assert sizes[2] - sizes[1] <= 1.1 * (sizes[1] - sizes[0])


def test_schedule_builds_a_chain_that_is_far_too_deep_to_expand():
    agrees(scheduled, functools.partial(chain, depth=20), lefts("float32"), rights("float32"))


@each_build
def test_a_fused_function(build):
    def steps(ops, a, b):
        gap = ops.abs(ops.subtract(a, b))
        return {"near": ops.less(gap, 2), "bent": ops.where(ops.less(gap, b), gap, ops.add(gap, a))}

    assert_agrees(runner(build), steps, lefts("int64"), rights("int64"))


def test_a_fused_function_of_numpy_code():
    def steps(a, b):
        return np.where(np.isnan(a), np.zeros_like(b), np.floor(a) * 2 + b)

    a, b = np.broadcast_arrays(lefts("float32"), rights("int8"))
    with np.errstate(all="ignore"):
        assert_same(*runner(te_builds.unscheduled)(fuse(steps), a, b), steps(a, b))


@each_build
def test_a_stage_that_is_inlined_at_two_indices(build):
    def staged(x):
        first = te.compute((17,), lambda i: ac.clip(ac.clip(ac.clip(x[i], 0, 300), 2, 200), 4, 250))
        return te.compute((16,), lambda i: ac.subtract(first[i + 1], first[i]))

    x = np.arange(17, dtype="float32") ** 2

    def inlined(function):
        assert all_of(function.body, tirx.Let)
        module = te_builds.inline(function, np.inf).mod
        return build(tirx.transform.ConvertSSA()(module)["main"])

    assert_same(te_builds.runner(inlined)(staged, x), np.diff(np.clip(x, 4, 200)))


@pytest.mark.parametrize("build", [te_builds.unscheduled, scheduled])
def test_reductions_indices_and_extern_stages(build):
    highest = te.comm_reducer(ac.maximum, lambda dtype: tirx.const(-np.inf, dtype))

    def first_two(ins, outs):
        is_less = ac.less(ins[0][0, 0], ins[0][1, 1])
        return tirx.BufferStore(outs[0], is_less.astype("int8"), [0])

    def staged(x):
        j, k, m, n = (te.reduce_axis((0, 5)) for _ in range(4))
        return (
            te.compute((3,), lambda i: te.sum(ac.not_equal(x[i, j], 2, dtype="int32"), axis=j)),
            te.compute((3,), lambda i: te.max(ac.where(ac.isnan(x[i, k]), k, -1), axis=k)),
            te.compute((3,), lambda i: highest(x[i, m], axis=m)),
            te.compute((3,), lambda i: te.sum(ac.less(n, i, dtype="int32"), axis=n)),
            te.compute((3,), lambda i: x[i, ac.clip(ac.multiply(i, 4), 1, 4)]),
            te.extern((1,), [x], first_two, dtype="int8"),
        )

    x = np.arange(15, dtype="float32").reshape(3, 5)
    x[2, 1] = np.nan
    expected = np.int32([4, 5, 5]), np.int32([-1, -1, 1]), x.max(1), np.int32([0, 1, 2])
    expected += x[[0, 1, 2], [1, 4, 4]], np.int8([1])
    for pair in zip(te_builds.runner(build)(staged, x), expected, strict=True):
        assert_same(*pair)


def test_a_deep_expression_may_be_used_twice_in_any_loop():
    def staged(x):
        k = te.reduce_axis((0, 4))
        deep = chain(ac, x[k], x[0])["highest"]
        return te.compute((), lambda: te.sum(deep * deep, axis=k))

    x = np.float32([-3, 1, -2, 5])
    expected = (chain(oracle, x, x[0])["highest"] ** 2).sum()
    assert_same(te_builds.runner(scheduled)(staged, x), expected)


@each_build
def test_a_zero_divisor_raises_unless_it_is_hidden(build):
    def quotient(a, b):
        return ac.divide(a, b, rounding_mode="floor")

    def hidden(a, b):
        own = tirx.if_then_else(b != 0, quotient(a, b), tirx.const(0, "int32"))
        return ac.where(ac.not_equal(b, 0), ac.add(quotient(a, b), 0), 0), own

    a, b = np.int32([7, -(2**31), -7, 1]), np.int32([0, -1, 2, 1])
    with pytest.raises(ac.DivisionByZeroError):
        runner(build)(lambda x, y: ac.less(quotient(x, y), 1), a, b)
    for each in runner(build)(hidden, a, b):
        assert_same(each, np.int32([0, -(2**31), -4, 1]))


def test_what_is_not_elementwise_is_refused():
    x, i = te.placeholder((4,), "float32"), tirx.Var("i", "int32")
    for call in (ac.sum, ac.any, ac.flatnonzero, lambda n: ac.isin(n, 1)):
        with pytest.raises(ac.DTypeError, match=r"not elementwise.*whole tensor"):
            call(x[i])
    for step in (lambda n: n[n > 0], lambda n: n + np.arange(3), np.count_nonzero):
        with pytest.raises((ac.DTypeError, ac.ShapeError)):
            fuse(step)(x[i])


def test_bad_operands_are_refused_by_name():
    x, i = te.placeholder((4,), "float32"), tirx.Var("i", "int32")
    for other, message in [
        (np.ones(4), "input2 is a ndarray.*scalar expression"),
        ([1, 2], "input2 is a list"),
        (x, "input1 is one element.*whole tensor"),
        (te.placeholder((4, 4))[i], "input2 has 1 of its tensor's 2 indices"),
        (tirx.Broadcast(x[i], 4), "input2.*float32x4"),
        (ac.Complex(x[i], i), "parts of input2"),
    ]:
        with pytest.raises(ac.DTypeError, match=message):
            ac.less(x[i], other)
    with pytest.raises(ac.DTypeError, match="out="):
        ac.less(x[i], 1, out=np.zeros((), bool))


def test_a_placeholder_stands_for_its_spec():
    n = te.var("n")
    a, b = te.placeholder((n, 3), "float32"), te.placeholder((n, 1), "int8")
    assert ac.infer(ac.less_equal, a, b) == ac.Spec(("n", 3), "bool")
    assert ac.infer(ac.add, ac.Complex(a, a), input2=b) == ac.Spec(("n", 3), "complex64")
    x, y = np.float32([[1, np.nan, 3]] * 2), np.int8([[1], [3]])
    assert_same(ac.compile(ac.less_equal, a, b)(x, y), x <= y)


def test_two_variables_of_one_name_are_two_sizes():
    a, b = te.placeholder((te.var("n"), 1)), te.placeholder((te.var("n"),))
    assert ac.infer(ac.less, a, b).shape == ("n", "n_2")
    odd = te.placeholder((te.var("2 é"), te.var("m"), te.var("m"), 1))
    assert ac.infer(ac.less, odd, ac.Spec("m_2", "int8")).shape == ("_2___2", "m", "m_3", "m_2")


def test_a_size_may_be_an_expression():
    n = te.var("n")
    a, b = te.placeholder((n, 1)), te.placeholder((2 * n + 1,))
    kernel, x = ac.compile(ac.less, a, b), np.float32([[1], [3]])
    assert_same(kernel(x, np.arange(5, dtype="float32")), x < np.arange(5))
    with pytest.raises(ac.ShapeError):
        kernel(x, np.arange(6, dtype="float32"))
    with pytest.raises(ac.ShapeError, match="spec 1 has a Max"):
        ac.infer(ac.isnan, te.placeholder((tirx.max(n, 3),)))
    for other in (ac.negative(a), a[0, 0]):
        with pytest.raises(ac.DTypeError, match=r"spec 1.*not a te\.placeholder"):
            ac.compile(ac.isnan, other)

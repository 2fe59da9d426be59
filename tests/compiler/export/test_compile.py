"""`compile`: one library that serves every call that fits its specs, and refuses the rest."""

import functools
import pickle
import platform

import numpy as np
import pytest

import akg_compare as ac
from tests import oracle
from tests.strict import fuse

ROWS, ROW = ac.Spec(("n", "m"), "float32"), ac.Spec(("k",), "float32")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86-64 targets")


@functools.cache
def less(target="cpu"):
    return ac.compile(ac.less, ROWS, ROW, target=target)


def floats(*shape):
    return oracle.sample(np.random.default_rng(shape), "float32", shape)


def test_any_sizes_and_strides(backend):
    wide = floats(70, 134)
    pairs = [(floats(n, m), floats(m)) for n, m in ((1, 1), (3, 1), (1, 77), (65, 67), (0, 3))]
    pairs += [(floats(5, 40), floats(1)), (floats(5, 1), floats(40)), (floats(3, 0), floats(1))]
    pairs += [(wide[:, 1:], wide[0, 1:]), (wide[::-1, ::2], wide[1, ::-2]), (wide.T, wide[:, 3])]
    pairs += [(np.broadcast_to(wide[0], (4, 134)), wide[2].astype(">f4"))]
    for a, b in pairs:
        oracle.assert_same(backend.run(less(backend.name), a, b), a < b, f"{a.shape} {a.strides}")


def test_out_of_any_layout_and_over_an_input(backend):
    kernel = ac.compile(ac.add, ROW, ROW, target=backend.name)
    a, b = floats(301), floats(300)
    with np.errstate(all="ignore"):
        expected = a[:-1] + b
    for out in (np.empty_like(b), np.empty(600, "float32")[::-2], b, a[1:]):
        before = a.copy(), b.copy()
        assert backend.run(kernel, a[:-1], b, out=out) is out
        oracle.assert_same(out, expected)
        a[:], b[:] = before


def several(ops, x, low):
    mask = ops.greater(x, low)
    above = ops.count(mask, axis=0)
    return ops.packbits(mask), ops.all(mask, axis=1), ops.count(ops.less(x, above)), above


def test_passes_temporaries_and_a_tuple(backend):
    kernel = ac.compile(lambda x, low: several(ac, x, low), ROWS, 0.0, target=backend.name)
    # The last shape has too many results for the CPU's threads to share.
    shapes = [(37, 41), (0, 5), (5, 0), (1, 1)] + [(2, 70_000), (70_000, 2)] * (
        backend.name == "cpu"
    )
    for x in [*(floats(*shape) for shape in shapes), floats(19, 23).T]:
        for got, wanted in zip(backend.run(kernel, x, -9.5), several(oracle, x, -9.5), strict=True):
            oracle.assert_same(got, wanted, str(x.shape))


def test_scalars_are_run_time_values_and_a_zero_divisor_raises(backend):
    spec = ac.Spec(("n",), "int8")
    kernel = ac.compile(ac.divide, spec, 1, rounding_mode="floor", target=backend.name)
    x = np.int8([-128, -7, 0, 7, 127])
    for divisor in (2, -3, True):
        oracle.assert_same(backend.run(kernel, x, divisor), x // np.int8(divisor))
    out = np.full_like(x, 77)
    with pytest.raises(ac.DivisionByZeroError):
        backend.run(kernel, x, 0, out=out)
    assert (out == 77).all()
    with pytest.raises(ac.ScalarOverflowError, match="input2 is 300"):
        backend.run(kernel, x, 300)
    with pytest.raises(ac.DTypeError, match=r"input2 is a Python float.*takes a Python int"):
        backend.run(kernel, x, 2.5)


def test_a_short_last_axis_and_rank_zero(backend):
    specs = ac.Spec(("h", "w", 3), "uint8"), ac.Spec((3,), "uint8"), ac.Spec((), "bool")
    kernel = ac.compile(lambda x, top, on: ac.all(x <= top, -1) & on, *specs, target=backend.name)
    image = np.random.default_rng(0).integers(0, 256, (33, 35, 3), "uint8")
    top = np.uint8([200, 180, 250])
    for x in (image, image[:1, :1], image[..., ::-1]):
        oracle.assert_same(backend.run(kernel, x, top, np.array(True)), (x <= top).all(-1))


def test_a_relation_among_sizes_is_checked_at_the_call():
    n = ac.dim("n")
    specs = ac.Spec((n, 1), "int8"), ac.Spec((2 * n + 1,), "int8")
    kernel = ac.compile(ac.less, *specs)
    a, b = np.int8([[1], [3]]), np.arange(5, dtype="int8")
    oracle.assert_same(kernel(a, b), a < b)
    with pytest.raises(ac.ShapeError, match=r"input2 has shape \(4,\).* with n = 2"):
        kernel(a, b[:4])
    with pytest.raises(ac.ShapeError, match="no input has n alone"):
        ac.compile(ac.isnan, specs[1])


A, B = floats(2, 3), floats(3)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ac.DTypeError, "input1 is an array of float64", lambda k: k(A.astype(float), B)),
        (ac.DTypeError, "input2 is a Python float", lambda k: k(A, 1.0)),
        (ac.DTypeError, "input1, input2 and out, but got 4", lambda k: k(A, B, A, B)),
        (ac.DTypeError, "but got 0", lambda k: k()),
        (ac.DTypeError, "traced values", lambda k: fuse(lambda a, b: k(a, b))(A, B)),
        (ac.ShapeError, "input2 has rank 2", lambda k: k(A, A)),
        (ac.ShapeError, r"input2 of shape \(2,\) do not broadcast", lambda k: k(A, B[:2])),
        (ac.ShapeError, r"out has shape \(3,\)", lambda k: k(A, B, out=B < 0)),
        (ac.DTypeError, "out has dtype float32", lambda k: k(A, B, out=A.copy())),
        (
            ac.OptionError,
            "no 'ptx' source; use te, inline, schedule, .*, tir, llvm, asm",
            lambda k: k.source("ptx"),
        ),
    ],
)
def test_a_call_that_does_not_fit(error, message, call):
    # A call that fits goes first, so that there is a native plan to misuse.
    less()(A, B)
    with pytest.raises(error, match=message):
        call(less())


def test_operands_on_the_other_device(cuda):
    with pytest.raises(ac.TargetError, match="for the CPU"):
        cuda.run(less(), A, B)
    with pytest.raises(ac.TargetError, match="for a GPU"):
        less("cuda")(A, B)


def test_it_describes_itself_and_pickles():
    kernel = less()
    assert kernel.inputs == (ROWS, ROW)
    assert repr(kernel.outputs) == "(Spec(('n', broadcast(k, m)), 'bool'),)"
    assert repr(kernel).startswith("<kernel ac_less(Spec(('n', 'm'), 'float32'), ")
    assert "prim_func" in kernel.source()
    assert "fcmp olt" in kernel.source("llvm")
    oracle.assert_same(pickle.loads(pickle.dumps(kernel))(A, B), A < B)


def test_constants_and_options_are_part_of_a_cached_library():
    x = np.float32([0.5, 1.5, 2.5])
    for limit in (1.0, 2.0):
        kernel = ac.compile(lambda x, limit: x < limit, ROW, limit=limit)
        oracle.assert_same(kernel(x), x < limit)


@on_x86
def test_a_tvm_target_and_its_dict():
    import tvm

    described = {"kind": "llvm", "mcpu": "nehalem", "fast-math": True}
    for target in (described, tvm.target.Target(described)):
        kernel = ac.compile(ac.not_equal, ROW, ROW, target=target)
        assert "ymm" not in kernel.source("asm")
        oracle.assert_same(kernel(floats(99), floats(99)), np.isnan(floats(99)))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("metal", "target is 'metal'"),
        (None, "target is None"),
        ("sm_35", "use one from sm_75"),
        ("sm_99", "sm_99"),
        ({"kind": "cuda", "arch": "hopper"}, "use one from sm_75"),
        ({"kind": "vulkan"}, "of kind llvm or cuda"),
        ({"kind": "llvm", "mcpu": "pentium9"}, "pentium9"),
        ({"kind": "llvm", "colour": "red"}, "colour"),
        ({"kind": "llvm", "mtriple": "riscv64-linux-gnu"}, "riscv64"),
        ({"kind": "llvm", "mtriple": "nonsense"}, "nonsense"),
    ],
)
def test_a_target_that_cannot_be_built(target, message):
    with pytest.raises(ac.TargetError, match=message):
        ac.compile(ac.isnan, ROW, target=target)


def test_out_may_follow_the_inputs():
    kernel, mask = ac.compile(ac.isnan, ac.Spec((2,), "float64")), np.ones(2, bool)
    assert kernel(np.array([0.0, np.nan]), mask) is mask
    assert mask.tolist() == [False, True]

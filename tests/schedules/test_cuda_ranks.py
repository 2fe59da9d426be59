"""The GPU's radix select, against sorting. Its blocks run in any order."""

import functools
import math
import re

import numpy as np
import pytest
from tvm import te

import akg_compare as ac
from akg_compare.compiler.tuning import bench, problems, trials
from akg_compare.frontend import signatures
from akg_compare.ir.plan import calls, digits
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import worker
from akg_compare.runtime.choosing import target_of
from tests import emulator
from tests.oracle import assert_same
from tests.plans import steps_of
from tests.ranks import at_ranks, by_sorting, listed
from tests.strict import fuse

slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
SHARES = digits.Shares(threads=512, elements=32, blocks=512, bins=8192, ranks=8, team=16)
# More than four tiles, and so cut into parts.
LONG = 70_001


@functools.cache
def along(*axes):
    return fuse(lambda x, wanted: at_ranks(x, wanted, axes))


def numbers(shape, dtype="float32"):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def spread(x, axes, count):
    """Return ranks that differ by line, some of them neighbours and some past an end."""
    length = math.prod(x.shape[axis] for axis in axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    wanted = np.random.default_rng(1).integers(-1, length + 1, (count, *shape))
    wanted[1::3] = wanted[:-1:3] + 1
    return wanted


def counted(cuda, function, *operands):
    """Return a warm call's result, and its launches, fills and waits."""
    if not cuda.emulator:
        return cuda.run(function, *operands), None
    given, names = cuda.put(*operands), ("launches", "fills", "waits")
    function(*given)
    before = [emulator.variable(cuda.emulator, name).value for name in names]
    found = function(*given)
    after = [emulator.variable(cuda.emulator, name).value for name in names]
    assert not cuda.emulator.emulated_take_fault()
    # One more launch turns the keys into values.
    return cuda.get(found), tuple(np.subtract(after, before) - (1, 0, 0))


def check(cuda, x, axes, count, work=None):
    wanted = spread(x, axes, count)
    found, asked = counted(cuda, along(*axes), x, wanted)
    assert_same(found, by_sorting(x, wanted, axes))
    assert None in (work, asked) or asked == work


@pytest.mark.parametrize(
    ("shape", "count", "work"),
    [
        ((131, 70), 3, (1, 0, 0)),
        ((17, 1028), 2, (1, 0, 0)),
        ((2, 20_001), 11, (1, 0, 0)),
        ((2, LONG + 3), 3, (4, 1, 0)),
        slow((2, 4 * LONG), 3, (3, 1, 0)),
        slow((3, LONG), 19, (5, 1, 0)),
        slow((5, 4096), 1, (1, 0, 0)),
        slow((3, LONG + 3), 1, (3, 1, 0)),
    ],
    ids=str,
)
def test_rows(cuda, shape, count, work):
    check(cuda, numbers(shape), (1,), count, work)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((300, 37), (0,)),
        ((5000, 19), (0,)),
        slow((20_000, 3), (0,)),
        slow((3, 700, 18), (1,)),
        slow((40, 3, 2001), (0, 2)),
        slow((40, 5, 41, 6), (0, 2)),
        slow((LONG,), (0,)),
        slow((7, 1), (1,)),
        slow((1,), (0,)),
    ],
    ids=str,
)
def test_other_axes(cuda, shape, axes):
    check(cuda, numbers(shape), axes, 3)


@pytest.mark.parametrize(
    "dtype", ["int64", *map(slow, ["int8", "uint8", "float16", "int32", "uint64", "float64"])]
)
@pytest.mark.parametrize("shape", [(9, 100), (2, LONG + 7)], ids=str)
def test_each_width_of_key(cuda, dtype, shape):
    x = numbers(shape, dtype)
    x[:, :2] = (-np.inf, np.inf) if x.dtype.kind == "f" else (x.dtype.type(0), np.iinfo(dtype).max)
    check(cuda, x, (1,), 4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [90, LONG + 3])
@pytest.mark.parametrize(
    "make",
    [np.sort, np.ones_like, np.sign, lambda x: np.where(x > 0, np.nan, x), lambda x: 1 + x / 1e6],
)
def test_any_distribution(cuda, make, length):
    check(cuda, make(numbers((2, length))), (1,), 5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("axes", [(1,), (0, 1)], ids=str)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1:],
        lambda x: x[::-1, ::-1],
        lambda x: x[:, ::2],
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: np.broadcast_to(x[:, :1], x.shape),
    ],
)
def test_any_strides(cuda, view, axes):
    check(cuda, view(numbers((9, 8200))), axes, 2)


def test_a_computed_input_is_not_stored(cuda):
    x, centre = numbers((3, 2052)), numbers((3, 1))
    wanted = listed([1025], x)
    deviation = fuse(lambda x, centre, wanted: at_ranks(abs(x - centre), wanted, (1,)))
    found, asked = counted(cuda, deviation, x, centre, wanted)
    assert_same(found, by_sorting(abs(x - centre), wanted, (1,)))
    assert asked in (None, (1, 0, 0))


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis", [0, 1])
def test_each_choice(cuda, axis):
    x = numbers((9000, 20) if axis == 0 else (2, LONG + 3))
    wanted, function = spread(x, (axis,), 5), along(axis)
    expected, specs = by_sorting(x, wanted, (axis,)), (x, wanted)
    offered = ac.compile(function, *specs, target="cuda").valid_choices
    names = {"threads", "elements", "blocks", "shared_bins", "ranks", "unroll"}
    names |= {"team"} if axis == 0 else {"lanes", "vector_bytes"}
    assert names <= {name.split()[0] for name in offered}
    for end in (0, -1):
        own = {name: values[end] for name, values in offered.items() if name.split()[0] in names}
        kernel = ac.compile(function, *specs, target="cuda", schedule=own)
        assert_same(cuda.run(kernel, x, wanted), expected)


@pytest.mark.exhaustive
def test_the_tuner_checks_it(cuda):
    x = numbers((3, 5000))
    call = signatures.trace(lambda x: ac.median(x, 1), [x], {})
    planned = calls.plan(call.program, [View.dense("float32", x.shape)], on_gpu=True)
    (job,), figures = problems.jobs(call, planned, False), []
    for choices in ({}, {"threads": 128, "ranks": 2}):
        built = worker.call(bench.BUILD, job.step, target_of("cuda"), choices)
        figures.append(trials.solve(built, job.problems)[1:])
    assert figures[0] == figures[1]
    assert len({*figures[0]}) > 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_100"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_loads_vectors_and_fits_in_shared_memory(dtype, architecture):
    x = ac.Spec((64, 1 << 16), dtype)
    ptx = ac.compile(lambda x: ac.median(x, 1), x, target=architecture).source("ptx")
    assert re.search(r"ld\.global\.(v4\.\w32|v2\.\w64)", ptx)
    # The hardware merges a warp's additions only if they are of the constant 1.
    assert set(re.findall(r"atom\.shared\.add\.u32.*, (\S+);", ptx)) == {"1"}


def deviation(x):
    return ac.median(ac.abs(ac.subtract(x, ac.median(x, 1, keepdims=True))), 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("given", ["specs", "tensors"])
def test_compiled_and_exported(backend, given, tmp_path):
    if given == "specs":
        kernel = ac.compile(deviation, ac.Spec(("n", "m"), "float32"), target=backend.name)
    else:
        x = te.placeholder([te.var(name, "int64") for name in "nm"], "float32", "x")
        kernel = ac.compile(te.create_prim_func([x, deviation(x)]), target=backend.name)
    # Only the radix select has this choice.
    assert backend.name == "cpu" or "elements" in {name.split()[0] for name in kernel.choices}
    loaded = ac.load(kernel.export(tmp_path / "deviation"))
    for x in numbers((2, LONG)), numbers((50, 40)), numbers((40, 50)).T, numbers((3, 1)):
        expected = np.median(abs(x - np.median(x, 1, keepdims=True)), 1)
        assert_same(backend.run(kernel, x), expected)
        assert_same(backend.run(loaded, x), expected)
    with pytest.raises(ac.ShapeError):
        backend.run(loaded, numbers((3, 0)))


def cut_of(shape, axis, count=1, dtype="float32", shares=SHARES):
    wanted = View.dense("int64", (count, *[1] * len(shape)))
    step, *_ = steps_of(along(axis), View.dense(dtype, shape), wanted, on_gpu=True)
    scratch, launches = digits.launches(step, shares, 1)
    return digits.Cut(*launches[0][1][2:]), sum(bool(n) for n, _ in launches), scratch.nbytes


@pytest.mark.parametrize(
    ("shape", "axis", "count", "threads", "sweeps"),
    [
        ((1 << 20, 100), 1, 1, 4, 6),
        ((1 << 17, 1000), 1, 1, 32, 4),
        ((256, 151936), 1, 1, 512, 3),
        ((8, 151936), 1, 1, 512 * 10, 3),
        ((1 << 27,), 0, 5, 512 * 512, 3),
        ((16384, 8192), 0, 1, 32, 4),
    ],
    ids=str,
)
def test_the_threads_and_sweeps_of_a_line(shape, axis, count, threads, sweeps):
    found, _, _ = cut_of(shape, axis, count)
    assert (SHARES.threads // found.width * found.parts, found.sweeps) == (threads, sweeps)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_every_cut_fits_its_memory_and_its_launches(dtype):
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    for _ in range(60):
        shape = tuple(int(2 ** rng.uniform(6, most)) for most in rng.permutation([34, 9]))
        shape = shape if rng.random() < 0.6 else (max(shape),)
        choices = (128, 512), (16, 128), (256, 2048), (4096, 8192), (1, 8, 16), (8, 32)
        shares = digits.Shares(*(int(rng.choice(each)) for each in choices))
        axis, count = int(rng.integers(len(shape))), int(2 ** rng.uniform(0, 7))
        found, launches, nbytes = cut_of(shape, axis, count, dtype, shares)
        ranks, bins = found.width * found.together, found.words - digits.STATE_WORDS
        first = 8 * size - (found.sweeps - 1) * found.bits
        assert launches == (found.sweeps if found.parts > 1 else 1)
        assert nbytes < math.prod(shape) * size / 10
        assert found.span < 1 << 32
        assert found.span * found.parts >= shape[axis]
        assert ranks <= shares.threads
        assert 1 << found.bits <= bins <= shares.bins // ranks
        assert 1 < 1 << first <= bins * found.together

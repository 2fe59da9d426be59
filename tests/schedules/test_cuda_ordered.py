"""Selections, scans and scatters, which on a GPU are shared among blocks that run in any order."""

import math

import ml_dtypes
import numpy as np
import pytest

import akg_compare as ac
from akg_compare.compiler.tuning import bench, problems, trials
from akg_compare.frontend import signatures
from akg_compare.ir.plan import calls
from akg_compare.ir.plan.strided import View
from akg_compare.ir.reductions import IN_ORDER
from akg_compare.runtime import worker
from akg_compare.runtime.choosing import target_of
from tests.oracle import assert_same
from tests.strict import fuse

long = pytest.mark.exhaustive


def sweep(name, quick, rest):
    """Each case in `rest` would compile a kernel of its own."""
    cases = [*map(pytest.param, quick), *(pytest.param(each, marks=long) for each in rest)]
    return pytest.mark.parametrize(name, cases, ids=str)


def numbers(shape, dtype="float32", seed=0):
    return (np.random.default_rng(seed).random(shape) * 200 - 100).astype("int64").astype(dtype)


def check(cuda, function, *operands):
    with np.errstate(all="ignore"):
        expected = function(*operands)
    found = cuda.run(FUSED.setdefault(function, fuse(function)), *operands)
    for pair in zip(*(n if type(n) is tuple else [n] for n in (found, expected)), strict=True):
        assert_same(*pair)


FUSED = {}


def below(x, limit):
    return x[x < limit]


@pytest.mark.parametrize("size", [0, 1, 33, 8191, 8192, 3 * 8192 + 1025])
@pytest.mark.parametrize("limit", [-100, -97, 0, 100])
def test_a_selection(cuda, size, limit):
    check(cuda, below, numbers(size), limit)


@long
def test_more_tiles_than_the_last_block_scans_at_once(cuda):
    check(cuda, below, numbers(4100 * 8192 + 5, "int8"), -97)


def places(x):
    return (*np.nonzero(x < 0), x[x < 0])


@sweep("shape", [(2, 3, 9001)], [(3001, 2, 5), (3, 8192, 2)])
def test_the_places_in_an_array_with_gaps(cuda, shape):
    check(cuda, places, numbers([n + 1 for n in shape], "int16")[1:, 1:, 1:])


def rows(x, key):
    return x[key < 0], x[key < 0] * 2


@sweep("shape", [(700, 37), (7, 9000)], [(20_000, 3), (1, 40)])
def test_whole_rows(cuda, shape):
    key = numbers(shape[0], seed=3)
    check(cuda, rows, (numbers(shape) + 1j).astype("complex64"), key - key[0] - 1)


def count_below(x):
    return np.cumsum(x < 0)


@pytest.mark.parametrize("size", [0, 1, 8192, 2 * 8192 + 77])
def test_the_running_count_of_a_mask(cuda, size):
    check(cuda, count_below, numbers(size))


def along_the_middle(x):
    return np.cumsum(x, 1, dtype=x.dtype), np.subtract.accumulate(x, 1)


# Lines, their length and columns: short lines, whole ones, parts, and strips of each width.
SHAPES = [(1, 4096 * 5 + 3, 1), (700, 7, 1), (300, 33, 1), (3, 2049, 1), (2, 13_000, 1)]
SHAPES += [(1, 5000, 3), (1, 700, 40), (1, 3, 600), (1, 40, 130), (2, 0, 3)]


@sweep("shape", SHAPES, [(9, 17, 5), (2, 500, 33), (5, 1, 7), (1, 1, 1)])
def test_a_scan_of_each_shape(cuda, shape):
    check(cuda, along_the_middle, numbers(shape, "int16"))


@long
@pytest.mark.parametrize("axis", range(4))
def test_a_scan_of_operands_with_gaps(cuda, axis):
    x, y = numbers((7, 6, 50, 9), "int64")[:, 1:, ::-1, 1:], numbers((5, 1, 8), "int64")
    check(cuda, lambda x, y: np.cumsum(x * y, axis), x, y)


UFUNCS = [*IN_ORDER]


def cases(dtypes):
    pairs = ((name, dtype) for name in UFUNCS for dtype in dtypes)
    return [pair for pair in pairs if "bitwise" not in pair[0] or "float" not in pair[1]]


def samples(name, dtype, size):
    """Return values for which no order changes a total."""
    x = numbers(size, dtype)
    if "float" not in dtype:
        return x | 1 if name == "multiply" else x
    if name == "multiply":
        return np.sign(x + 0.5) * np.resize([2, 0.5], size).astype(dtype)
    x = np.sign(x) if name in ("add", "subtract") else x
    x[[0, size // 2]] = -0.0, np.nan
    return x


DTYPES = ["int8", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]


@long
@pytest.mark.parametrize(("name", "dtype"), cases(DTYPES))
def test_each_ufunc_accumulates(cuda, name, dtype):
    ufunc = getattr(np, name)
    check(cuda, lambda x: ufunc.accumulate(x, dtype=x.dtype), samples(name, dtype, 13_000))


def running_sum(x):
    return np.cumsum(x)


@long
def test_a_float_scan_is_accurate_and_rests_on_the_sizes_alone(cuda):
    x = np.random.default_rng(0).standard_normal(40_000).astype("float32")
    exact = np.cumsum(x[::2].astype("float64"))
    found = cuda.run(fuse(running_sum), x[::2].copy())
    assert np.all(abs(found - exact) <= np.spacing(abs(found)) * 0.501)
    wide = x.astype("float64") / 3
    runs = [cuda.run(fuse(running_sum), each) for each in (wide[::2], wide[::2].copy())]
    assert runs[0].tobytes() == runs[1].tobytes()


def test_infinities_spread_along_a_scan(cuda):
    x = numbers(20_000)
    x[[5000, 15_000]] = np.inf, -np.inf
    check(cuda, running_sum, x)


def running_product(x):
    return np.cumprod(x)


@long
def test_a_product_of_later_elements_may_leave_the_range(cuda):
    check(cuda, running_product, np.arange(5000.0))
    check(cuda, running_product, np.repeat([0.5, 2.0, -np.inf, 0.0], [1070, 2000, 1, 1]))
    check(cuda, running_product, np.array([5e-324, 2.0**1000, 3.0]))


def assign(x, index, values):
    x = x.copy()
    x[index] = values
    return x


@pytest.mark.parametrize("targets", [1, 50, 9000])
def test_the_last_write_wins(cuda, targets):
    index = np.random.default_rng(0).integers(-targets, targets, 12_000)
    check(cuda, assign, numbers(9000), index, np.arange(12_000, dtype="float32"))


@long
def test_scatters_of_rows_and_of_one_value(cuda):
    x, index = numbers((40, 5), ml_dtypes.bfloat16), np.array([[3, 7, 3], [0, 7, -1]])
    check(cuda, assign, x, index, numbers((3, 1), x.dtype, seed=1))
    check(cuda, assign, x, index, 2.5)
    check(cuda, assign, x, index[:0], 2.5)


@long
def test_a_scatter_of_complex_numbers(cuda):
    x, values = (numbers(2 * n, seed=n).view("complex64") for n in (9, 20))
    check(cuda, assign, x, numbers(20, "int64") % 7, values)


def updating(name):
    def update(x, index, values):
        x = x.copy()
        getattr(np, name).at(x, index, values)
        return x

    return update


@long
@pytest.mark.parametrize(("name", "dtype"), cases(DTYPES))
def test_each_ufunc_updates(cuda, name, dtype):
    index = np.random.default_rng(0).integers(0, 5000, 6000) // np.resize([1, 1, 999], 6000)
    operands = numbers(5000, dtype), index, samples(name, dtype, 6000)
    if name == "multiply" and "float" in dtype:
        with pytest.raises(ac.TargetError, match="run it on the CPU"):
            check(cuda, updating(name), *operands)
    else:
        check(cuda, updating(name), *operands)


add_at = updating("add")


@pytest.mark.parametrize("scale", [1.0, 1e300, 1e-312])
def test_float_updates_are_accurate_in_any_order(cuda, scale):
    rng = np.random.default_rng(0)
    index, values = rng.integers(0, 3, 9000), rng.standard_normal(9000) * scale
    values[index == 1] /= 2**30
    exact = np.array([math.fsum(values[index == n]) for n in range(4)])
    orders = np.arange(9000), rng.permutation(9000)
    one, other = (cuda.run(fuse(add_at), np.zeros(4), index[n], values[n]) for n in orders)
    assert one.tobytes() == other.tobytes()
    assert np.all(abs(one - exact) <= np.spacing(abs(exact)))


def test_a_later_call_with_more_updates_leaves_room_for_them(cuda):
    for count in (1030, 2040, 4000, 1100):
        check(cuda, add_at, np.zeros(3), np.zeros(count, "int64"), np.full(count, 2 - 2.0**-20))


def test_special_values_in_float_updates(cuda):
    special = [0.0, -0.0, 1 / 3, 5e-324, np.inf, -np.inf, np.nan]
    x, one, other = (each.ravel() for each in np.meshgrid(special, special, special))
    check(cuda, add_at, x, np.tile(np.arange(x.size), 2), np.concatenate([one, other]))


@long
def test_weights(cuda):
    weights = numbers(9000)
    weights[[5, 7]] = np.inf, np.nan
    check(cuda, lambda index, weights: np.bincount(index, weights), np.arange(9000) % 77, weights)


def test_a_scan_that_torch_widens_is_stored_once(cuda):
    def widened(x):
        return np.cumsum(x.astype("float64")).astype("float32")

    x = numbers(20_000)
    program = signatures.trace(widened, [x], {}).program
    assert len(calls.plan(program, [View.dense("float32", x.shape)], on_gpu=True).steps) == 1
    check(cuda, widened, x)


def all_kinds(x):
    whole = x.astype("int32")
    return x[x < 0], np.cumsum(x < 0), np.cumsum(whole, 1), add_at(whole[0], whole % 5, whole)


@long
def test_one_compiled_kernel_serves_every_size(cuda):
    kernel = ac.compile(fuse(all_kinds), ac.Spec(("n", "m"), "float32"), target="cuda")
    for shape in [(1, 5), (700, 9), (2, 13_000)]:
        for pair in zip(cuda.run(kernel, numbers(shape)), all_kinds(numbers(shape)), strict=True):
            assert_same(*pair)


@long
def test_the_tuner_checks_each_kind_and_no_choice_changes_an_answer(cuda):
    x = numbers((40, 500))
    call = signatures.trace(all_kinds, [x], {})
    planned = calls.plan(call.program, [View.dense("float32", x.shape)], on_gpu=True)
    jobs = {
        job.step.work.expression.sinks[0].reduction: job
        for job in problems.jobs(call, planned, False)
    }
    for name in ("_marks", "_compact", "_running_count", "_add_scan", "_add_at"):
        figures = []
        for choices in ({}, {"unroll": 2, "blocks": 512}):
            request = jobs[name].step, target_of("cuda"), choices
            figures.append(trials.solve(worker.call(bench.BUILD, *request), jobs[name].problems))
        assert figures[0][1:] == figures[1][1:]
        assert len({*figures[0][1:]}) > 1, name


def weighty(x):
    return np.cumprod(x, 0), np.nonzero(x), add_at(x[0], x.astype("int32"), x)


@long
@pytest.mark.parametrize("architecture", ["sm_75", "sm_100"])
@pytest.mark.parametrize("function", [all_kinds, weighty])
def test_every_kernel_fits_in_registers_and_shared_memory(function, architecture):
    from akg_compare.compiler import building
    from akg_compare.compiler.codegen import nvrtc

    x = numbers((40, 500), "float64")
    program = signatures.trace(function, [x], {}).program
    for step in calls.plan(program, [View.dense("float64", x.shape)], on_gpu=True).steps:
        module = building.generate(step.signature, target_of(architecture), {}).module
        _, ptx, log = nvrtc.compile_source(nvrtc.source_of(module), architecture)
        assert ".local" not in ptx
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log


@long
def test_operands_that_are_shifted_views_of_one_array(cuda):
    def steps(x):
        rises = x[1:] - x[:-1]
        return rises[x[1:] > x[:-1]], np.cumsum(rises, 1), np.cumsum(x[0, 2:] > x[0, :-2])

    check(cuda, steps, numbers((40, 700)))

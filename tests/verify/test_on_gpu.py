"""`diff` on a GPU: its waits, its search at the two ends, and a reference on the host."""

import numpy as np
import pytest

import akg_compare as ac
from akg_compare import dtypes
from akg_compare.api.extension import uploads
from akg_compare.ir.operands import kind_of
from akg_compare.ir.plan.calls import plan
from akg_compare.ir.plan.strided import View
from akg_compare.verify.tensors import blockwise, fast_paths, kernels, measure, on_gpu, surveys
from tests import emulator, oracle
from tests.backends import RUNS_ALL
from tests.oracle import lefts, rights
from tests.verify.test_diff import check, figures, nearly_equal

SHAPE = 6, 9, 20
BASE = np.random.default_rng(0).uniform(1, 2, SHAPE).astype("float32")


@pytest.fixture
def counted(cuda, monkeypatch):
    """Returns the waits of a warm `diff` that is right, and the figures of each of its calls.

    The waits for the shape of an error are counted apart, in `for_shape`.
    """
    if not cuda.emulator:
        pytest.skip("reads the emulator's counters, which a GPU lacks")
    waits, call, scopes = emulator.variable(cuda.emulator, "waits"), kernels.survey.call, []
    monkeypatch.setattr(kernels.survey, "call", lambda *n: scopes.append(n[0].figures) or call(*n))

    def apart(function):
        def run(*given):
            before, result = waits.value, function(*given)
            count.for_shape += waits.value - before
            return result

        return run

    for name in ("with_pattern", "_sums_within"):
        monkeypatch.setattr(measure, name, apart(getattr(measure, name)))

    def count(actual, expected, **options):
        check(cuda, actual, expected, **options)
        pair = cuda.put(actual, expected)
        before, scopes[:], count.for_shape = waits.value, [], 0
        ac.diff(*pair, **options)
        return waits.value - before - count.for_shape, scopes

    count.for_shape = 0
    return count


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(fast_paths, "LARGE", 1)
    monkeypatch.setattr(on_gpu, "WHOLE", 1)
    monkeypatch.setattr(on_gpu, "BLOCK", 100)


def changed(*places, by=1.0):
    actual = BASE.copy()
    for place in places:
        actual[place] += by
    return actual


def test_a_small_pair_takes_one_wait_whether_or_not_it_fails(counted):
    noise = changed(np.random.default_rng(0).random(SHAPE) < 0.1)
    for actual in BASE, changed((3, 4, 5)), noise, BASE * np.nan:
        assert (counted(actual, BASE), counted.for_shape) == ((1, [surveys.GENERAL]), 0)


@pytest.mark.exhaustive
def test_an_error_with_a_shape_takes_a_wait_for_its_slices_and_one_for_each_box(counted):
    assert counted(changed(np.s_[1:5, ::2, 7]), BASE) == (1, [surveys.GENERAL])
    assert counted.for_shape == 2


@pytest.mark.exhaustive
def test_the_values_of_a_strided_pair_take_a_second_wait(counted):
    assert counted(changed(np.s_[1:5, ::2, 7])[:, :, 1:], BASE[:, :, 1:])[0] == 2


@pytest.mark.parametrize(
    ("actual", "calls"),
    [
        (BASE + 1e-7, [surveys.FINITE]),
        (BASE * 1.5, [surveys.FINITE]),
        (changed((3, 4, 5)), [surveys.FINITE]),
        (changed(np.s_[0, 1, 3:9]), [surveys.FINITE]),
        (changed((3, 4, 5), (4, 0, 0)), [surveys.FINITE, surveys.NO_FIGURES]),
        # Only the middle has a mismatch in the first column.
        (changed(np.s_[..., 1:], (3, 4, 0)), [surveys.FINITE, surveys.NO_FIGURES]),
        (changed(np.s_[:5]), [surveys.FINITE, surveys.NO_FIGURES]),
        (changed(np.s_[0, 0, :9], np.s_[1:]), [surveys.FINITE, surveys.NO_FIGURES]),
        pytest.param(
            BASE * np.nan, [surveys.FINITE, surveys.GENERAL], marks=pytest.mark.exhaustive
        ),
        pytest.param(
            changed((3, 4, 5), by=np.inf) * 2,
            [surveys.FINITE, surveys.GENERAL, surveys.NO_FIGURES],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_large_pair_is_read_again_only_if_its_ends_leave_something_open(
    counted, as_if_large, actual, calls
):
    assert counted(actual, BASE) == (len(calls), calls)


def test_the_largest_error_is_not_the_worst_if_it_passes(counted, as_if_large):
    expected = changed((3, 4, 5), by=1e3)
    actual = expected + 1
    actual[3, 4, 5] += 3
    assert counted(actual, expected, rtol=0.01, atol=0)[1][1:] == [surveys.NO_FIGURES]


@pytest.mark.exhaustive
def test_fill_values_are_looked_for_only_if_there_may_be_some(counted, as_if_large):
    expected = changed(np.s_[:, 4], by=-1e9)
    assert counted(expected * 2, expected)[1] == [surveys.FINITE]
    actual = np.where(expected < 0, expected, expected + 2e-7)
    assert counted(actual, expected)[1] == [surveys.FINITE, surveys.FILLED]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "types",
    [("float32",) * 2, ("bfloat16", "float32"), ("int64", "uint8"), ("complex64", "float64")],
)
def test_random_mismatches_in_a_large_pair(cuda, as_if_large, types):
    rng = np.random.default_rng(0)
    for shape in (1500,), (1, 7, 1, 130), (300, 3):
        for share in 0, 0.001, 0.01, 0.2, 0.9:
            values = rng.integers(1, 50, shape)
            errors = rng.integers(1, 9, shape) * (rng.random(shape) < share)
            pair = [*map(oracle.astype, (values + errors, values), types)]
            check(cuda, *pair, rtol=0.1, atol=0)
            check(cuda, *(each.T for each in pair))


@pytest.mark.parametrize(
    ("rule", "figures"),
    [(kernels.figures, surveys.GENERAL), (kernels.finite_figures_on_gpu, surveys.FINITE)],
)
def test_the_kernel_that_is_tuned_is_the_one_that_runs(rule, figures):
    views = [*[View.dense("float32", (50, 70))] * 2, *[View("weak_float", (), ())] * 2]
    kinds = tuple(map(kind_of, (BASE[0], BASE[0], 0.0, 0.0)))

    def signatures(function, option):
        program = function.traced(option, kinds).runner.program
        return [step.signature for step in plan(program, views, on_gpu=True).steps]

    (tuned,) = signatures(rule, None)
    assert tuned in signatures(kernels.survey, surveys.Coverage(figures, False, None, True))


def unaligned(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    copy[...] = array
    copy.flags.writeable = False
    return copy


@pytest.mark.parametrize(
    "held",
    [
        unaligned,
        pytest.param(np.asfortranarray, marks=pytest.mark.exhaustive),
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x[::-1], 2, 1)[::-1, ::2],
    ],
)
def test_a_reference_on_the_host_gives_the_report_of_the_cpu(cuda, monkeypatch, held):
    monkeypatch.setattr(blockwise, "BLOCK_BYTES", 1600)
    actual, expected = nearly_equal((30, 40))
    for pair in (*cuda.put(actual), held(expected)), (held(actual), *cuda.put(expected)):
        report, wanted = ac.diff(*pair), figures(actual, expected)
        assert {name: getattr(report, name) for name in wanted} == wanted


def test_the_reference_is_on_the_gpu_a_block_at_a_time(cuda, monkeypatch):
    sizes, upload = [], uploads._uploaded
    monkeypatch.setattr(blockwise, "BLOCK_BYTES", 1600)
    monkeypatch.setattr(uploads, "_uploaded", lambda *n: sizes.append(n[0].nbytes) or upload(*n))
    expected = np.broadcast_to(np.float32(1e-7), (30, 40))
    # The cap on `atol` comes from the whole tensor, and so each block is measured twice.
    assert ac.diff(*cuda.put(expected * 2), expected).mismatches == 1200
    assert sizes == [1600] * 6


@pytest.mark.exhaustive
def test_lists_numbers_and_empty_arrays_on_the_host(cuda):
    vector, number, empty = cuda.put(np.float64([1, 2]), np.array(2.0), np.zeros((0, 2)))
    assert ac.diff([1.0, 3.0], vector).worst_values == (3.0, 2.0)
    assert ac.diff(number, 2.5).worst_values == (2.0, 2.5)
    assert ac.diff(empty, np.zeros((0, 2))).ok
    with pytest.raises(ac.ShapeError, match="does not broadcast"):
        ac.diff(vector, np.zeros(3))


def test_assertions_files_and_pictures_take_a_reference_on_the_host(cuda, tmp_path, monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK_BYTES", 1600)
    actual, expected = nearly_equal((30, 40))
    np.savez(path := tmp_path / "expected.npz", w=expected)
    (there,) = cuda.put(actual)
    ac.assert_close({"w": there}, {"w": actual})
    with pytest.raises(AssertionError) as on_host:
        ac.assert_close(actual, expected)
    with pytest.raises(AssertionError) as mixed:
        ac.assert_close(there, expected)
    assert str(mixed.value) == str(on_host.value)
    wanted = ac.diff_all({"w": actual}, path)
    result = ac.diff_all({"w": there}, path)
    assert str(result) == str(wanted)
    assert not RUNS_ALL or result._repr_html_() == wanted._repr_html_()


def test_two_gpus_are_refused(cuda):
    if not cuda.emulator:
        pytest.skip("the emulator has a second GPU")
    with pytest.raises(ac.TargetError, match="actual is on GPU 0 but expected is on GPU 1"):
        ac.diff(*cuda.put(BASE), *cuda.put(BASE, device=1))


@pytest.mark.exhaustive
def test_the_quick_kernel_finds_every_ratio_and_distance(cuda, as_if_large):
    """Its bound on the ratio comes of a rough reciprocal, which has no subnormals."""
    a, b = lefts("float32"), rights("float32")
    a, b = (each[np.isfinite(a) & np.isfinite(b)] for each in (a, b))
    check(cuda, a, b)
    rng = np.random.default_rng(0)
    for scale in 1e-41, 1, -1e38:
        expected = (scale * rng.uniform(1, 2, 9000)).astype("float32")
        for factor in 1.3, -0.7, 0:
            check(cuda, expected * np.float32(factor), expected)


@pytest.mark.exhaustive
def test_a_fnuz_reference_with_fill_values(cuda, as_if_large):
    expected = np.tile([1, -0.5, -16384, 3], 50).astype(dtypes.to_numpy("float8_e5m2fnuz"))
    actual = expected.astype("float16")
    actual[1::4] = 2
    wanted = ac.diff(actual, expected.astype("float16"))
    for report in ac.diff(*cuda.put(actual), expected), ac.diff(actual, expected):
        assert (report.mismatches, report.max_abs_values) == (50, (2, -0.5))
        assert report.snr_db == pytest.approx(wanted.snr_db)

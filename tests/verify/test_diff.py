"""Every figure of `ac.diff`, against float64 NumPy and Python's integers."""

import decimal
import math

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.verify.tensors import fast_paths, locating
from tests import oracle
from tests.backends import Cpu
from tests.oracle import lefts, rights, special
from tests.processes import threads
from tests.views import scrambled, view_like

DEFAULTS = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}
COARSE_TO_FINE = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32", "float64")

PAIRS = [
    *((each, each) for each in ("bool", "uint8", "int64", "float16", "float32", "float64")),
    ("int8", "uint32"),
    ("int64", "uint64"),
    ("uint64", "int16"),
    ("bfloat16", "float32"),
    ("float16", "bfloat16"),
    ("float64", "float16"),
    ("float32", "float8_e4m3fn"),
    ("float8_e5m2", "float8_e4m3fn"),
    ("int32", "float32"),
    ("complex64", "complex128"),
    ("float32", "complex64"),
]


def rung(values, dtype):
    """Numbers the floats of a dtype in order, with both zeros at 0, and returns the nearest's."""
    rounded = oracle.astype(values, dtype)
    bits = rounded.view(f"u{rounded.itemsize}").astype(object)
    size = bits % 2 ** (8 * rounded.itemsize - 1)
    return np.where(np.signbit(values), -size, size)


def measure_floats(actual, expected):
    wide = "complex128" if "c" in (actual.dtype.kind, expected.dtype.kind) else "float64"
    a, b = oracle.astype(actual, wide), oracle.astype(expected, wide)
    finite = np.isfinite(a) & np.isfinite(b)
    names = (actual.real.dtype.name, expected.real.dtype.name)
    narrow = next(each for each in COARSE_TO_FINE if each in names)
    ulps = [
        abs(rung(p(a[finite]), narrow) - rung(p(b[finite]), narrow)) for p in (np.real, np.imag)
    ]
    return np.abs(a - b), np.abs(b), finite, a != b, max(np.concatenate(ulps), default=0)


def measure_integers(actual, expected):
    gap = abs(actual.astype(object) - expected.astype(object))
    size = np.abs(expected.astype("float64"))
    return gap, size, np.ones(gap.shape, bool), gap != 0, max(gap, default=0)


def means(actual, expected):
    """The figures of finite pairs, from decimals, which do not overflow."""
    is_complex = "c" in (actual.dtype.kind, expected.dtype.kind)
    is_exact = not (oracle.is_inexact(actual.dtype) or oracle.is_inexact(expected.dtype))

    def parts(array):
        wide = array if is_exact else oracle.astype(array, "complex128")
        both = np.real(wide), np.imag(wide)
        return np.array([[*map(decimal.Decimal, part.tolist())] for part in both], object)

    def root(value):
        return decimal.Decimal(value).sqrt()

    if all(oracle.is_inexact(n.dtype) for n in (actual, expected)) and not is_complex:
        actual, expected = (oracle.astype(n, "float64") for n in (actual, expected))
        is_fill = (actual == expected) & (expected <= -1e4)
        actual, expected = (np.where(is_fill, 0, n) for n in (actual, expected))
    a, b, count = parts(actual), parts(expected), decimal.Decimal(len(actual) or 1)
    error, one, other = (root((each * each).sum()) for each in (a - b, a, b))
    found = {"mean_abs": sum(map(root, ((a - b) ** 2).sum(0))) / count, "rmse": error / root(count)}
    found |= {"rel_l2": 0, "snr_db": math.inf, "cosine": 1}
    if error:
        found["rel_l2"] = error / other if other else math.inf
        found["snr_db"] = -20 * (error / other).log10() if other else -math.inf
        found["cosine"] = (a * b).sum() / one / other if one and other else 0
    slack = {"snr_db": 1e-10, "cosine": 1e-12}
    close = {n: pytest.approx(float(v), 1e-12, slack.get(n, 1e-322)) for n, v in found.items()}
    bias = complex(*(float(each / count) for each in (a - b).sum(1)))
    lost = float(found["mean_abs"] * decimal.Decimal("1e-12")) + 1e-322
    return close | {"bias": pytest.approx(bias if is_complex else bias.real, abs=lost)}


def float64_means(actual, expected):
    a, b = (oracle.astype(each, "float64") for each in (actual, expected))
    error, norm = a - b, np.linalg.norm
    found = {"mean_abs": abs(error).mean(), "rmse": np.sqrt(np.mean(error**2))}
    found |= {"bias": error.mean(), "rel_l2": norm(error) / norm(b)}
    found |= {"snr_db": -20 * np.log10(found["rel_l2"]), "cosine": a @ b / norm(a) / norm(b)}
    return {
        name: pytest.approx(value, 1e-9, 1e-10 * (name == "snr_db"))
        for name, value in found.items()
    }


def places(a, b, wrong, finite, gap, shape):
    def pair(flat):
        return np.unravel_index(flat, shape), a[flat].item(), b[flat].item()

    if not wrong.any():
        return {"worst_index": None, "worst_values": None, "mismatch_ranges": None}
    failing = np.flatnonzero(wrong)
    severe = np.flatnonzero(wrong & ~finite)
    worst = pair(severe[0] if severe.size else failing[np.argmax(gap[failing])])
    axes = np.unravel_index(failing, shape) if shape else ()
    return {
        "worst_index": worst[0],
        "worst_values": Spelled(worst[1:]),
        "first_mismatches": Spelled(tuple(map(pair, failing[:10]))),
        "mismatch_ranges": tuple((axis.min(), axis.max()) for axis in axes),
    }


class Spelled:
    """Equals what prints the same, as NaN then does."""

    def __init__(self, value):
        with np.printoptions(legacy="1.25"):
            self.text = repr(value)

    def __eq__(self, other):
        return repr(other) == self.text

    def __repr__(self):
        return self.text


@np.errstate(all="ignore")
def figures(actual, expected, rtol=None, atol=None, equal_nan=False):
    defaults = [DEFAULTS.get(each.real.dtype.name, (0, 0)) for each in (actual, expected)]
    rtol = max(each[0] for each in defaults) if rtol is None else rtol
    if atol is None:
        wide = oracle.astype(expected, "complex128")
        peak = abs(wide[np.isfinite(wide)]).max(initial=0)
        atol = min(max(each[1] for each in defaults), peak / 100 if peak else math.inf)
    a, b = actual.ravel(), expected.ravel()
    is_inexact = oracle.is_inexact(a.dtype) or oracle.is_inexact(b.dtype)
    gap, size, finite, unequal, ulp = (measure_floats if is_inexact else measure_integers)(a, b)
    unequal &= ~(oracle.isnan(a) & oracle.isnan(b) & equal_nan)
    has_nan = oracle.isnan(a) | oracle.isnan(b)
    wrong = unequal & ~(finite & (gap <= atol + rtol * size))
    found = {
        "shape": actual.shape,
        "size": actual.size,
        "actual_dtype": actual.dtype.name,
        "expected_dtype": expected.dtype.name,
        "rtol": rtol,
        "atol": atol,
        "equal_nan": equal_nan,
        "ok": not wrong.any(),
        "mismatches": wrong.sum(),
        "nan_mismatches": (wrong & has_nan).sum(),
        "inf_mismatches": (wrong & ~finite & ~has_nan).sum(),
        "unequal": unequal.sum(),
        "max_ulp": ulp,
    }
    found |= places(a, b, wrong, finite, gap, actual.shape)
    found |= (means if a.size < 10_000 else float64_means)(a[finite], b[finite])
    ratio = gap.astype("float64") / size
    for name, errors in (("max_abs", gap), ("max_rel", np.where(np.isnan(ratio), 0, ratio))):
        found |= {name: 0, f"{name}_index": None, f"{name}_values": None}
        if finite.any():
            first = np.flatnonzero(finite)[np.argmax(errors[finite])]
            found[name] = errors[first]
            found[f"{name}_index"] = np.unravel_index(first, actual.shape)
            found[f"{name}_values"] = (a[first].item(), b[first].item())
    return found


def check(backend, actual, expected, **options):
    report = backend.run(ac.diff, actual, expected, **options)
    wanted = figures(actual, expected, **options)
    assert {name: getattr(report, name) for name in wanted} == wanted, (actual, expected)
    return report


def nearly_equal(shape, left="float32", right="float32", seed=0):
    rng = np.random.default_rng(seed)
    values = 0.5 + 100 * rng.random(shape)
    noise = 1 + rng.normal(size=shape) * 10 ** rng.uniform(-9, -1.5, shape)
    return oracle.astype(values * noise, left), oracle.astype(values, right)


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_every_figure(backend, left, right):
    a, b = lefts(left), rights(right)
    for options in ({}, {"rtol": 0, "atol": 0}, {"rtol": 0.5, "atol": 2.5}, {"atol": 2.0**64}):
        check(backend, a, b, **options)
    check(backend, *nearly_equal(4201, left, right))
    # Among all pairs only the worst decides a maximum, so take some alone.
    for n in np.random.default_rng(0).integers(0, len(a), 100 if backend.name == "cpu" else 10):
        check(backend, a[n : n + 1], b[n : n + 1])


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_equal_nan(backend, dtype):
    check(backend, lefts(dtype), rights(dtype), equal_nan=True)
    assert check(backend, special(dtype), special(dtype), equal_nan=True).ok


def test_unsigned_values_are_subtracted_without_wrapping(backend):
    report = backend.run(ac.diff, np.uint8([20, 3]), np.uint8([19, 8]))
    assert (report.max_abs, report.max_abs_index) == (5, (1,))


def test_zero_over_zero_and_matching_infinities_hide_no_maximum(backend):
    report = backend.run(ac.diff, np.float64([0, 6, math.inf]), np.float64([0, 4, math.inf]))
    assert (report.mismatches, report.max_abs, report.max_rel) == (1, 2, 0.5)


def test_large_integers_are_exact(backend):
    a, b = np.int64([2**62, -(2**63), -1]), np.uint64([2**62 + 1, 2**64 - 1, 2**64 - 1])
    assert check(backend, a[:1], b[:1]).max_abs == 1
    assert check(backend, a[2:], b[2:]).max_abs == 2**64
    report = check(backend, a, b)
    assert type(report.max_abs) is int
    assert report.max_abs == 2**64 + 2**63 - 1


def test_a_difference_of_exactly_the_tolerance_matches(backend):
    a, b = np.float64([101, np.nextafter(101, 200)]), np.float64([100, 100])
    assert backend.run(ac.diff, a, b, rtol=0.01, atol=0).mismatches == 1
    # The relative tolerance scales with `expected`, not with `actual`.
    assert not backend.run(ac.diff, b[:1], b[:1] / 2, rtol=0.5, atol=0).ok
    assert backend.run(ac.diff, b[:1] / 2, b[:1], rtol=0.5, atol=0).ok


def test_ulps_count_through_zero(backend):
    tiny = np.float32([1e-45])
    assert backend.run(ac.diff, tiny, -tiny).max_ulp == 2
    assert backend.run(ac.diff, np.float32([0.0]), np.float32([-0.0])).max_ulp == 0


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1)])
def test_empty_and_single_elements(backend, shape):
    check(backend, np.full(shape, 2, "float32"), np.full(shape, 3, "float32"))
    check(backend, np.full(shape, 2, "int64"), np.full(shape, 3, "int64"))


def test_random_strides(backend):
    shapes = [(40_001,), (301, 67), (7001, 3), (17, 31, 37)]
    for seed in range(8 if backend.name == "cpu" else 2):
        rng = np.random.default_rng(seed)
        a, b = nearly_equal(shapes[seed % len(shapes)], seed=seed)
        check(backend, scrambled(rng, a), scrambled(rng, b))


def test_broadcast_views(backend):
    a, b = nearly_equal(67)
    check(backend, np.broadcast_to(a, (301, 67)), np.broadcast_to(b, (301, 67)))


@pytest.mark.parametrize(
    "layouts",
    [({}, {}), ({"order": [1, 0]},) * 2, ({}, {"order": [1, 0]}), ({"steps": [-1, -1]},) * 2],
    ids=["flat", "both transposed", "one transposed", "reversed"],
)
def test_ties_go_to_the_first_index_on_any_number_of_threads(backend, layouts):
    expected = np.ones((901, 1001), "float32")
    actual = expected.copy()
    actual[[300, 300, 301, 600, 900], [990, 1000, 0, 3, 1000]] = 3
    a, b = (view_like(each, **how) for each, how in zip((actual, expected), layouts, strict=True))
    for count in range(1, 6 if backend.name == "cpu" else 2):
        with threads(count):
            report = backend.run(ac.diff, a, b)
        assert (report.max_abs_index, report.max_rel_index) == ((300, 990), (300, 990))
        assert (report.mismatches, report.max_abs, report.max_rel) == (5, 2, 2)


@pytest.mark.parametrize("has_specials", [False, True])
def test_the_report_is_the_same_on_any_number_of_threads(has_specials):
    a, b = nearly_equal(600_001, "bfloat16", "float32")
    if has_specials:
        a[::1000], b[7::5000] = math.nan, math.inf
    wanted = check(Cpu(), a, b).to_dict()
    for count in [1, 2, 3, 4, 5] * 3:
        with threads(count):
            assert ac.diff(a, b).to_dict() == wanted, count


def test_errors_that_grow_to_the_last_element(backend):
    expected = np.ones(70_001, "float64")
    assert check(backend, expected + np.arange(70_001), expected).max_abs_index == (70_000,)


def test_lists_scalars_and_big_endian_data():
    assert ac.diff([[1, 2], [3, 9]], [[1, 2], [3, 4]]).max_abs_index == (1, 1)
    assert ac.diff(1.5, 1.0).max_abs_values == (1.5, 1.0)
    a, b = nearly_equal(99)
    check(Cpu(), a.astype(">f4"), b)


@pytest.mark.parametrize("scale", [1e308, 1e200, 1e153, 1e-153, 1e-200, 1e-320])
def test_means_of_huge_and_tiny_values(backend, scale):
    a, b = np.random.default_rng(0).uniform(-1.7, 1.7, (2, 40)) * scale
    for pair in (a, b), (a * (1 - 1e-9), a), (a, b / scale), (a / scale, b), (a, a), (a, 0 * b):
        check(backend, *pair)
    # The error is tiny beside values that are huge and equal.
    check(backend, np.append(a, 1e308), np.append(b, 1e308))


def test_the_worst_pair_is_one_that_fails(backend):
    a, b = np.float32([1000.5, 0.101]), np.float32([1000, 0.001])
    report = check(backend, a, b, rtol=1e-3)
    assert (report.max_abs_index, report.worst_index) == ((0,), (1,))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_large_arrays_that_are_equal_or_nearly(dtype):
    b = nearly_equal(50_000, dtype, dtype)[1]
    for value in (None, 7, math.nan, -math.inf)[: 4 if dtype == "float32" else 2]:
        a = b.copy()
        a[49_998] = a[49_998] if value is None else value
        check(Cpu(), a, b)
        check(Cpu(), b, a, equal_nan=True)
        check(Cpu(), a, a)
    zeros = ac.diff(0 * b, 0 * b)
    assert (zeros.rel_l2, zeros.snr_db, zeros.cosine) == (0, math.inf, 1)
    check(Cpu(), b + 1, b * (b > 50), rtol=math.inf)


@pytest.mark.parametrize("seed", range(30))
def test_mismatches_are_found_among_many_blocks(seed, monkeypatch):
    monkeypatch.setattr(locating, "BLOCK", 200)
    rng = np.random.default_rng(seed)
    shape = [(9000,), (90, 100), (9, 10, 100)][seed % 3]
    b = rng.choice(np.float32([1, 4000]), shape)
    box = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in shape)
    is_wrong = np.zeros(shape, bool)
    is_wrong[box if seed % 4 else ...] = True
    is_wrong &= rng.random(shape) < rng.choice([1e-3, 0.05, 1])
    errors = np.float32([1, 2, 3, 5, math.nan if seed % 5 == 0 else 1][: rng.integers(3, 6)])
    check(Cpu(), b + is_wrong * np.where(is_wrong, rng.choice(errors, shape), 0), b, rtol=1e-3)


def test_a_tolerance_may_be_a_tensor_with_no_axes():
    torch = pytest.importorskip("torch")
    w = torch.tensor([4.0, -8.0], requires_grad=True)
    for atol in 0.125 * w.abs().max(), np.array(1), torch.tensor(1, dtype=torch.bfloat16):
        assert ac.diff(w + 1, w, rtol=0, atol=atol).atol == 1
    for atol in w.abs(), -w.abs().max(), np.array("1"), torch.tensor(1j):
        with pytest.raises(ac.OptionError, match="atol is"):
            ac.diff(w, w, atol=atol)


def test_a_null_is_the_worst_mismatch_and_stays_out_of_the_means():
    pyarrow = pytest.importorskip("pyarrow")
    actual = pyarrow.chunked_array([[1.0, 9.0], [None, 5.0, None]])
    report = ac.diff(actual, pyarrow.array([1.0, 2.0, 3.0, 4.0, None]))
    assert (report.worst_index, report.worst_values) == ((2,), (None, 3.0))
    assert report.first_mismatches == (((1,), 9.0, 2.0), ((2,), None, 3.0), ((3,), 5.0, 4.0))
    assert (report.mismatch_ranges, report.bias) == (((1, 3),), 8 / 3)


def test_dask_gives_the_report_of_the_whole():
    da = pytest.importorskip("dask.array")
    a, b = nearly_equal((60, 70))
    report, wanted = ac.diff(da.from_array(a, (25, 40)), da.from_array(b, (30, 70))), figures(a, b)
    assert {name: getattr(report, name) for name in wanted} == wanted


@pytest.mark.parametrize(("left", "right"), [("float32", "float32"), ("bfloat16", "float32")])
def test_finite_values_take_the_quick_kernel_to_the_same_figures(left, right, monkeypatch):
    monkeypatch.setattr(fast_paths, "LARGE", 1)
    monkeypatch.setattr(fast_paths, "_look_equal", lambda *_: False)
    a, b = lefts(left), rights(right)
    a, b = (each[np.isfinite(a) & np.isfinite(b)] for each in (a, b))
    check(Cpu(), a, b)
    for n in range(0, len(a), 3):
        check(Cpu(), a[n : n + 1], b[n : n + 1])
    check(Cpu(), *nearly_equal(30_001, left, right))


def test_the_quick_kernel_rounds_the_bound_as_numpy_does():
    rtol, atol = 0.3, 0.7
    expected = np.random.default_rng(0).uniform(-2, -1, 2 * fast_paths.LARGE)
    # Pairs that are on the bound: a fused multiply-add would move it past some of them.
    actual = expected + (atol + rtol * abs(expected))
    failing = abs(actual - expected) > atol + rtol * abs(expected)
    assert ac.diff(actual, expected, rtol, atol).mismatches == failing.sum()


def test_arrays_whose_sample_is_not_finite_are_read_once(monkeypatch):
    monkeypatch.setattr(fast_paths.kernels, "finite_figures", None)
    monkeypatch.setattr(fast_paths.kernels, "equal_figures", None)
    actual, expected = nearly_equal((300, 300))
    masked = np.triu(np.ones((300, 300), bool))
    check(Cpu(), *(np.where(masked, -np.inf, each) for each in (actual, expected)))
    check(Cpu(), *[np.where(masked, -np.inf, expected)] * 2)


def test_a_ratio_that_wins_only_in_float64_is_found_in_a_later_tile():
    rng = np.random.default_rng(0)
    for factor in 1.3, -0.7, 3e-9, 9e4:
        expected = rng.uniform(1, 2, 100_000).astype("float32")
        check(Cpu(), (expected * np.float64(factor)).astype("float32"), expected)

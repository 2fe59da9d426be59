"""The libraries' own medians and quantiles give the same under the decorator."""

import numpy as np
import pytest
import torch

import akg_compare as ac
from akg_compare.frontend.stepwise import routing
from akg_compare.frontend.stepwise.tapes import Break, Pass
from akg_compare.ir.quantiles import METHODS
from tests.api.test_quantiles import drawn, quietly, same
from tests.interop import imitations
from tests.strict import fuse

exhaustive = pytest.mark.exhaustive


def function_of(text):
    return eval(f"lambda x, q=None: ({text})", {"np": np, "torch": torch, "ac": ac})


def check(text, *calls):
    plain = function_of(text)
    fused = fuse(plain)
    for operands in calls:
        actual, expected = quietly(fused, *operands), quietly(plain, *operands)
        assert type(actual) is type(expected)
        pairs = [actual, expected] if isinstance(expected, tuple) else [[actual], [expected]]
        for ours, theirs in zip(*pairs, strict=True):
            same(np.asarray(ours), np.asarray(theirs), (text, operands))


def samples(dtype, shape, *rest, seeds=6):
    return [(drawn(dtype, shape, seed), *rest) for seed in range(seeds)]


def test_nanmedian():
    check("np.nanmedian(x, axis=1)", *samples("float32", (9, 21)), *samples("float32", (9, 601)))


@exhaustive
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    "text",
    [
        "np.median(x, 1), np.nanmedian(x, 1), np.nanmedian(x[0])",
        "np.percentile(x, q, 1), np.nanquantile(x, q / 100, 1), np.nanpercentile(x, 100, 1)",
        "np.percentile(x, [2, 98], axis=1, keepdims=True)",
    ],
)
def test_numpy(dtype, text):
    check(text, *samples(dtype, (9, 21), 33.3, seeds=12), *samples(dtype, (9, 620), 50.0))


@exhaustive
@pytest.mark.parametrize(
    "text",
    [
        "np.median(x[x > q]), np.nanmedian(x[x > q])",
        "np.nanmedian(x[x[:, 0] > q], axis=0)",
        "np.median(x[:0]), np.nanmedian(x[:0], 0)",
        "np.quantile(x, 3 / len(x), 1), ac.quantile(x, 3 / len(x), 1)",
        "np.quantile(x, 1, 1), np.quantile(x, True, 1), np.quantile(x, np.float64(0.3), 1)",
        "np.median([x, x * 2, x + 1], axis=0)",
    ],
)
def test_numpys_corners(text):
    check(text, *(n for q in (-1e30, 0.0, np.inf) for n in samples("float32", (700, 20), q)))


@exhaustive
@pytest.mark.parametrize("method", ["linear", "midpoint"])
@pytest.mark.parametrize("q", [1.0, np.float16([0, 0.5, 1])], ids=type)
def test_numpys_index_overflows_in_float16(q, method):
    calls = (samples("float16", length, q, seeds=1) for length in (2000, 40_001, 70_001))
    check(f"np.quantile(x, q, method={method!r})", *(each for (each,) in calls))


@exhaustive
@pytest.mark.parametrize(
    "text",
    ["np.nanpercentile(x, (2, 98), 1)", "np.quantile(x[0], np.float64(0.5))"],
)
def test_a_nan_that_changes_numpys_dtype(text):
    x, plain = drawn("float32", (3, 20), 0), function_of(text)
    check(text, [x])
    x[0] = np.nan
    same(quietly(ac.fuse(plain), x), quietly(plain, x))
    if np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        with pytest.raises(ac.TraceError, match="another dtype or shape"):
            fuse(plain)(x)


@pytest.mark.parametrize(
    "text",
    [
        "np.median(x, overwrite_input=True)",
        "np.median(x, out=np.zeros(()))",
        "np.median(x * 1j)",
        "np.quantile(x, 0.5, method='hazen')",
        "np.quantile(x, 0.5, method='inverted_cdf', weights=x)",
        "np.quantile(x, [[0.5]])",
        "np.nanquantile(x[:0], (0.1, 0.2))",
    ],
)
def test_what_is_refused_runs_in_numpy(text):
    plain = function_of(text)
    with pytest.raises((ac.TraceError, ac.DTypeError)):
        fuse(plain)(np.arange(5.0))
    same(quietly(ac.fuse(plain), np.arange(5.0)), quietly(plain, np.arange(5.0)))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("np.percentile(x, 101)", ValueError),
        ("np.quantile(x[:0], 0.5)", (IndexError, ValueError)),
        ("np.quantile(x > 1, 0.5)", TypeError),
    ],
)
def test_numpys_errors(text, error):
    for function in (plain := function_of(text), ac.fuse(plain), fuse(plain)):
        with pytest.raises(error):
            function(np.arange(41, dtype="float32"))


def tensors(dtype, shape, *rest):
    return [(torch.from_numpy(x), *rest) for (x,) in samples(dtype, shape, seeds=12)]


@exhaustive
@pytest.mark.parametrize("dtype", ["int16", "float16", "float32"])
@pytest.mark.parametrize(
    "text",
    [
        "x.median(1)",
        "torch.median(x, dim=0, keepdim=True)",
        "x.median(), torch.nanmedian(x), x.nanmedian(-1).values, x[0, 0].median(0).values",
    ],
)
def test_torchs_median(dtype, text):
    check(text, *tensors(dtype, (20, 33)))


@exhaustive
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_torchs_quantile(dtype, method):
    shares = torch.tensor([0, 0.1, 0.25, 0.77, 1], dtype=getattr(torch, dtype))
    how = f"interpolation={method!r}"
    text = f"x.quantile(q, 1, {how}), torch.nanquantile(x, 0.3, dim=1, keepdim=True, {how})"
    if method in ("linear", "midpoint") and "AVX" not in torch.backends.cpu.get_cpu_capability():
        pytest.skip("only on x86 is it traced")
    check(text, *tensors(dtype, (37, 23), shares))


def test_what_torch_does_not_say_is_refused():
    x = torch.ones(3, 4)
    for text in ("x.nanmedian(1).indices", "x[:0].median()", "x.half().quantile(0.5)"):
        with pytest.raises((ac.TraceError, ac.DTypeError)):
            fuse(function_of(text))(x)
    with pytest.raises(ac.TraceError, match=r"over 2\*\*24"):
        fuse(function_of("x.quantile(0.5)"))(torch.ones(1).expand(2**24 + 1))
    plain = function_of("torch.quantile(x.bfloat16(), 0.3)")
    with torch.autocast("cpu"):
        same(ac.fuse(plain)(x).numpy(), plain(x).numpy())


@exhaustive
@pytest.mark.parametrize("library", ["pandas", "polars", "nullable", "xarray", "pint"])
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_columns(library, dtype):
    case = imitations.Case(library, dtype, library, dtype, library in imitations.WITH_NULLS)
    forms = [n for n in imitations.OF_ONE if any(map(n.count, ("median", "quantile", "percent")))]
    traced = [each for each in forms if imitations.is_traced(case, each)]
    assert "np.median(a)" in traced
    assert ("a.median()" in traced) == (library in ("pandas", "polars"))
    assert not [*imitations.faults(case, traced, range(10))]


def robust(x):
    low, high = np.percentile(np.log1p(x), [2, 98])
    centre = np.median(x, axis=1)
    return np.exp(centre), low, high


def of_tensors(x):
    centre = x.exp().median(1).values
    return (centre.log(),)


@exhaustive
@pytest.mark.parametrize("function", [robust, of_tensors])
def test_they_are_recorded_between_breaks(function):
    x = abs(drawn("float32", (2**9, 2**9), 0))
    x, told = torch.from_numpy(x / 100) if function is of_tensors else x, []
    routing.observed(function, [x], {}, told.append)
    assert Pass in map(type, told)
    breaks = " ".join(each.step for each in told if type(each) is Break)
    assert "median" not in breaks
    assert "percentile" not in breaks
    for actual, expected in zip(ac.fuse(function)(x), function(x), strict=True):
        same(np.asarray(actual), np.asarray(expected))

"""CuPy's functions and operators under `fuse`.

The values that differ from NumPy's are worked out from CuPy's source. With a GPU, CuPy itself
must give each of them too.
"""

import functools

import numpy as np
import pytest

import akg_compare as ac
from tests import cupy_functions, gpu_libraries, oracle
from tests.strict import fuse

X = np.float32([[1.5, np.nan, -2, 0], [7, 0.25, np.inf, -0.5]])
TINY = 1e-40


@pytest.fixture
def cupy(open_library):
    library = open_library("cupy")
    if isinstance(library, gpu_libraries.StandIn):
        cupy_functions.add_to(library.module)
    return library


def check(cupy, function, operands, expected):
    is_real = not isinstance(cupy, gpu_libraries.StandIn)
    for each in [fuse(function), *[function] * is_real]:
        results = each(*(cupy.put(n.copy()) if isinstance(n, np.ndarray) else n for n in operands))
        for result, wanted in zip(results, expected, strict=True):
            assert type(result) is cupy.type
            oracle.assert_same(cupy.get(result)[()], wanted)


def test_functions_ufuncs_reductions_makers_and_dtypes(cupy):
    def steps(xp, x):
        clean = xp.where(xp.isnan(x), 0, x)
        mask = xp.zeros(x.shape, dtype=xp.int32)
        mask[:, 1:] = xp.greater(clean[:, 1:], xp.asarray([0, 1, -1], dtype=xp.float32))
        counts = xp.sum(mask, axis=0) + xp.arange(4) + xp.add.reduce(mask)
        return mask, counts, xp.max(xp.abs(clean), axis=0)

    cp = cupy.module
    check(cupy, lambda x: steps(cp, x), [X], [each[()] for each in steps(np, X)])


def test_however_it_is_imported(cupy):
    cp, where, isnan = cupy.module, cupy.module.where, cupy.module.isnan

    holder = type("Holder", (), {"isnan": isnan})()

    def inside(x):
        import cupy as own
        from cupy import isnan

        return (own.where(isnan(x), 0, x),)

    def generic(x):
        xp = cp.get_array_module(x)
        is_cupys = xp.__name__ == "cupy" and isinstance(x, cp.ndarray)
        return (xp.where(xp.isnan(x), 0, x) if is_cupys else x,)

    def given(xp, x):
        return (xp.where(xp.isnan(x), 0, x),)

    expected = [np.where(np.isnan(X), 0, X)]
    for function in (
        lambda x: (where(isnan(x), 0, x),),
        lambda x, xp=cp: given(xp, x),
        functools.partial(given, cp),
        lambda x, *, own=where: (own(holder.isnan(x), 0, x),),
        inside,
        generic,
    ):
        check(cupy, function, [X], expected)
    check(cupy, given, [cp, X], expected)


def test_a_warm_call_is_not_traced_again(cupy, monkeypatch):
    cp, x = cupy.module, cupy.put(X)
    clean = fuse(lambda x: cp.where(cp.isnan(x), 0, x))
    clean(x)
    monkeypatch.setattr("akg_compare.frontend.running.run", None)
    oracle.assert_same(cupy.get(clean(x)), np.where(np.isnan(X), 0, X))


def test_an_array_names_its_own_module(cupy):
    cp = cupy.module
    names = fuse(lambda x: (x + 1, cp.get_array_module(x).__name__))
    assert names(X)[1] == "numpy"
    assert fuse(lambda x: x.__array_namespace__().isnan(x))(X).sum() == 1
    has_one = fuse(lambda x: (x + 1, hasattr(x, "__array_namespace__")))
    assert has_one(cupy.put(X))[1] == hasattr(cp.ndarray, "__array_namespace__")


def test_a_float32_subnormal_is_zero_wherever_it_is_computed_with(cupy):
    def steps(x, t):
        return x > 0, x * 1e-10, x < t, np.where(x < 1, x, 0), x.astype("float64"), ac.greater(x, 0)

    x = np.float32([TINY, 1e-30, 0])
    flushed = np.float32([0, 1e-30, 0])
    expected = flushed > 0, np.zeros(3, "float32"), np.zeros(3, bool), x, flushed.astype(float)
    check(cupy, steps, [x, TINY], [*expected, x > 0])


def test_floats_are_divided_clipped_and_compared_as_cupy_does(cupy):
    cp = cupy.module

    def steps(x, y):
        z = x + 0
        z //= y
        return z, x % y, cp.clip(x, y * cp.nan, 2.0), cp.allclose(x, y), cp.isclose(x, y, 0.5)

    x, y = np.float64([1, 7.5, -1]), np.float64([0.1, 6, np.inf])
    # NumPy has 9 and -1 for the quotients, since it starts from the exact remainder.
    quotients, rests = np.float64([10, 1, -0.0]), np.float64([-(2.0**-54), 1.5, np.nan])
    close = np.array([False, True, False])
    check(cupy, steps, [x, y], [quotients, rests, np.float64([1, 2, -1]), np.False_, close])


@pytest.mark.exhaustive
def test_np_asarray_gives_numpys_rules(cupy):
    x, y = cupy.put(np.float64([1])), cupy.put(np.float64([0.1]))
    assert cupy.get(fuse(lambda x, y: np.asarray(x) // np.asarray(y))(x, y)) == 9


@pytest.mark.exhaustive
def test_an_element_is_a_view_and_a_total_is_an_array(cupy):
    def steps(x):
        first, total = x[0], x.sum()
        same = total
        first += 10
        total += 1
        return x + 0, same

    check(cupy, steps, [np.int64([1, 2])], [np.int64([11, 2]), np.int64(4)])


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda cp, x: cp.power(x, 2), "a power of floats"),
        (lambda cp, x: cp.exp(x), "cupy.exp cannot be traced"),
        (lambda cp, x: cp.prod(x), "prod of floats"),
        (lambda cp, x: np.round(x, 1), "round with decimals"),
        (lambda cp, x: abs(x + 1j), "abs of complex"),
        (lambda cp, x: cp.histogram(x, 4), "number of bins"),
        (lambda cp, x: cp.sum(x, where=x > 0), "CuPy refuses this call of sum"),
        (lambda cp, x: cp.add(x, 1, where=x > 0), "no keyword 'where'"),
    ],
)
def test_what_has_other_bits_or_no_meaning_in_cupy_is_refused(cupy, step, words):
    with pytest.raises((ac.TraceError, ac.DTypeError), match=words):
        fuse(functools.partial(step, cupy.module))(cupy.put(X))


SWEPT = """add subtract multiply divide floor_divide remainder maximum minimum fmax less equal
    logical_and logical_xor isclose isin negative absolute square sqrt sign floor rint isnan signbit
    nan_to_num count_nonzero flatnonzero any max diff"""


@pytest.mark.parametrize("dtype", ["int8", "uint32", "float16", "float32", "float64"])
@pytest.mark.parametrize("open_library", ["real"], indirect=True)
def test_each_function_against_cupy_itself(cupy, dtype):
    cp, left, right = cupy.module, oracle.lefts(dtype), oracle.rights(dtype)
    for name in SWEPT.split():
        function = getattr(cp, name)
        count = getattr(function, "nin", 1 + (name in ("isclose", "isin")))
        # An integer zero divisor is an error here.
        kept = (right != 0) | oracle.is_inexact(left.dtype)
        operands = [cupy.put(each[kept]) for each in (left, right)][:count]
        fused = fuse(lambda *given, own=function: own(*given))
        result, expected = (cupy.get(each(*operands)) for each in (fused, function))
        np.testing.assert_array_equal(result, expected, name, strict=True)

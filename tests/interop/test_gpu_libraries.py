"""torch and CuPy tensors on a GPU.

With no GPU those cases are skipped, and the same tests run on stand-ins over the emulator.
"""

import numpy as np
import pytest

import akg_compare as ac
from tests import backends, emulator, oracle
from tests.strict import fuse

RNG = np.random.default_rng(0)
A, B = oracle.sample(RNG, "float32", (2, 203, 203))
NAMES = ("torch", "cupy")


def check(library, result, expected):
    assert type(result) is library.type
    oracle.assert_same(library.get(result)[()], expected)


def test_views_run_in_place_and_results_are_of_the_same_kind(library):
    a, b = library.put(A), library.put(B)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[1:, 1::2], lambda x: x[:0]):
        check(library, ac.less(view(a), view(b)), view(A) < view(B))
    check(library, ac.less(a, b.T), A < B.T)
    check(library, ac.maximum(a[0], 0.5), oracle.maximum(A[0], 0.5))
    assert library.get(ac.less(a.T, b.T).T).flags.c_contiguous


def test_complex_numbers(library):
    values = oracle.sample(RNG, "complex64", (9, 41))
    check(library, ac.negative(library.put(values)[:, 1:].T), -values[:, 1:].T)


def test_reductions_a_temporary_and_a_flag(library):
    def steps(ops, x):
        above = ops.count(ops.greater(x, 0), axis=0)
        return above, ops.any(ops.less(above, x)), ops.packbits(ops.less(ops.count(x), x))

    results = fuse(lambda x: steps(ac, x))(library.put(A))
    for got, wanted in zip(results, steps(oracle, A), strict=True):
        check(library, got, wanted)
    whole = library.put(np.int32([7, -7, 0]))
    check(library, ac.divide(whole, 2, rounding_mode="floor"), np.int32([3, -4, 0]))
    with pytest.raises(ac.DivisionByZeroError):
        ac.divide(2, whole, rounding_mode="floor")


def test_out(library):
    values = library.put(np.arange(5000, dtype="int32"))
    shifted = values[1:]
    version = getattr(shifted, "_version", None)
    assert ac.add(values[:-1], 10, out=shifted) is shifted
    check(library, values, np.int32([0, *range(10, 5009)]))
    # Autograd must learn of the write.
    assert version is None or shifted._version > version


def test_diff(library):
    expected = np.arange(600, dtype="float32").reshape(20, 30)
    actual = expected.astype("float16")
    actual[3, 4], actual[19, 29] = 90, np.nan
    report = ac.diff(library.put(actual), library.put(expected))
    assert (report.mismatches, report.nan_mismatches) == (2, 1)
    assert (report.max_abs, report.max_abs_index, report.max_abs_values) == (4, (3, 4), (90, 94))


def test_the_current_stream(library, tmp_path):
    compiled = ac.compile(ac.greater, ac.Spec(("n",), "float32"), 0.0, target="cuda")
    for function in (ac.greater, ac.load(compiled.export(tmp_path / "out"))):
        x = library.zeros(100_000, "float32")
        # Loading a kernel may wait for the whole device, so that is done first.
        function(x, 0.5)
        with library.busy_stream() as stream:
            x[...] = 1
            result = function(x, 0.5)
        assert library.get(result).all()
        if not backends.has_gpu():
            assert emulator.variable(emulator.start(), "stream").value == stream


@pytest.mark.parametrize("order", [NAMES, NAMES[::-1]], ids="-".join)
def test_two_libraries_in_one_call(open_library, order):
    first, second = map(open_library, order)
    check(first, ac.less(first.put(A), second.put(B).T), A < B.T)


def test_more_than_2_to_the_31_elements(library):
    size = 2**31 + 4099
    if not backends.has_gpu() or library.free_bytes() < 3 * size:
        pytest.skip("needs a GPU with 6 GiB of free memory")
    x = library.zeros(size, "uint8")
    x[-2:] = 9
    mask = ac.greater(x, 5)
    check(library, mask[-3:], np.array([False, True, True]))
    check(library, ac.count(mask), np.int64(2))
    check(library, ac.any(mask), np.True_)
    check(library, ac.packbits(mask)[-2:], np.uint8([0, 0b110]))
    report = ac.diff(x, mask)
    assert (report.mismatches, report.max_abs_index) == (2, (size - 2,))

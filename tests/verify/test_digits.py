"""Reports print a value with the fewest digits that give it back."""

import ml_dtypes
import numpy as np
import pytest

import akg_compare as ac
from akg_compare.verify.tensors.digits import format_values


def test_reports_and_tables_print_float32_as_numpy_does():
    actual, expected = np.float32([0.1, 1e-7]), np.float32([0.3, 1e-7])
    details = ac.diff(actual, expected).details()
    for label in ("worst", "max abs", "max rel"):
        assert details[label].endswith("at (0,): actual 0.1, expected 0.3")
    assert "actual 0.1, expected 0.3\n" in str(ac.diff_all({"w": actual}, {"w": expected}))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float32"])
def test_every_text_reads_back(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    values = np.frombuffer(np.random.default_rng(0).bytes(2000), dtype)
    with np.errstate(invalid="ignore"):
        values = values.astype(float)
    for value in values[np.isfinite(values)].tolist():
        text, _ = format_values((value, None), (name, name))
        assert float(dtype.type(float(text))) == value
        assert len(text) <= len(repr(value))


@pytest.mark.parametrize(
    ("values", "types", "texts"),
    [
        ((0.10009765625, 0.30078125), ("bfloat16", "bfloat16"), ("0.1", "0.3")),
        ((448.0, 65504.0), ("float8_e4m3fn", "float16"), ("448.0", "65504.0")),
        ((0.10009765625, 0.10000000149011612), ("bfloat16", "float32"), ("0.100097656", "0.1")),
        ((0.10000000149011612, 0.1), ("float32", "float64"), ("0.10000000149011612", "0.1")),
        ((0.10000000149011612 + 1j, 3), ("complex64", "int8"), ("(0.1+1j)", "3")),
        ((1e300, 0.1), ("float32", "float16"), ("1e+300", "0.1")),
        ((None, np.nan), ("float32", "float32"), ("null", "nan")),
    ],
)
def test_values_that_differ_look_different(values, types, texts):
    assert format_values(values, types) == texts

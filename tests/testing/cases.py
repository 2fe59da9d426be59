"""Seeded operands for the sweeps: special values, and pairs on the edge of a tolerance."""

import warnings

import numpy as np
import torch

from akg_compare import dtypes

NUMPY_DTYPES = [n for n in dtypes.DTYPES if n not in ("bfloat16", *dtypes.FLOAT8)]
RTOLS = (0, 0.0, 1e-7, 1.3e-6, 1e-3, 0.016, 0.1, 0.3371, 0.5, 1, 3.0, 1e6)
ATOLS = (0, 0.0, 1e-42, 1e-8, 1e-5, 0.001, 0.1, 0.3371, 1, 2.5, 7e4, 1e39)
SPECIAL = [0.0, -0.0, np.nan, np.inf, -np.inf, 1, 6e-8, 1e-45, 5e-324, 65504, -65504, 3.4e38]
SPECIAL += [-3.4e38, 1.7e308, -1.7e308, 2**24 + 1, 2**53]
# A vector and a tail, on every processor.
LENGTH = 67


def outcome(function, *operands, **options):
    """Return the type of what an assertion raises, or None."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            function(*operands, **options)
        except Exception as error:
            return type(error)
    return None


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def cast(values, dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return values.astype(dtypes.to_numpy(dtype))


def numbers(rng, dtype, size):
    if dtype == "bool":
        return rng.random(size) < 0.5
    if dtype in dtypes.INTEGERS:
        low, high = dtypes.integer_range(dtype)
        anywhere = rng.integers(low, high, size, dtype, endpoint=True)
        edges = rng.choice(np.array([low, high, high - 1, 0], dtype), size)
        return np.where(
            rng.random(size) < 0.15, edges, anywhere >> rng.integers(0, 64, size, dtype)
        )
    values = rng.normal(size=size) * 10.0 ** rng.integers(-6, 5, size)
    values = np.where(rng.random(size) < 0.2, rng.choice(SPECIAL, size), values)
    if dtype in dtypes.COMPLEX:
        values = values.astype(complex)
        values.imag = numbers(rng, "float64", size) * (rng.random(size) < 0.8)
    return cast(values, dtype)


def nudged(rng, values):
    """Move each element by a few representable steps, or none."""
    if values.dtype == bool:
        return values
    part = dtypes.itemsize(dtypes.part_of(values.dtype.name))
    bits = values.view(f"i{part}")
    return (bits + rng.choice(np.int8([-2, -1, 0, 0, 0, 1, 2]), bits.shape)).view(values.dtype)


@np.errstate(all="ignore")
def pairs(rng, types, rtol, atol, size):
    """Return two arrays whose pairs lie on the edge of the tolerance, are equal, or unrelated."""
    expected = numbers(rng, types[1], size)
    wide = expected.astype(complex if types[1] in dtypes.COMPLEX else float)
    turns = rng.random(size) if types[0] in dtypes.COMPLEX else rng.integers(0, 2, size) / 2
    edge = wide + np.exp(2j * np.pi * turns) * (float(atol) + float(rtol) * abs(wide))
    edge = nudged(rng, cast(edge if types[0] in dtypes.COMPLEX else edge.real, types[0]))
    same = cast(expected, types[0])
    choices = np.stack([edge, same, nudged(rng, same), numbers(rng, types[0], size)])
    return choices[rng.choice(4, size, p=[0.6, 0.1, 0.1, 0.2]), np.arange(size)], expected


def among_zeros(rng, pair):
    """Yield each pair alone among equal ones, so that it decides the verdict."""
    for values in zip(*pair, strict=True):
        arrays, at = [np.zeros(LENGTH, each.dtype) for each in pair], rng.integers(LENGTH)
        arrays[0][at], arrays[1][at] = values
        yield arrays


def tensor(array):
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(array.view("uint8")).view(dtype)

"""Each shape of a CUDA tile, on sizes that end its rows, steps and parts in every way."""

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.runtime import driver, records
from tests import oracle
from tests.backends import RUNS_ALL
from tests.strict import fuse

# Kernels take their sizes at run time, so many shapes cost little more than one.
ROWS = [(1,), (2,), (1023,), (4096,), (4097,), (70_001,)]
PLANES = [(2, 17), (3, 4096), (5, 3601), (64, 64), (65, 128), (131, 133), (700, 20), (37, 1024)]
STACKS = [(3, 5, 20), (2, 70, 68), (300, 2, 17), (5, 3, 1100)]
PIXELS = [(5462, 3), (8192, 3), (9001, 3)]
IMAGES = [(2, 4096, 3), (3, 2001, 3), (1400, 4, 3)]


def column(x):
    return x[..., :1].copy()


def row(x):
    return x[..., :1, :].copy()


def transposed(x):
    return np.swapaxes(np.swapaxes(x[..., ::-1], -1, -2).copy(), -1, -2)


def along(*axes):
    def steps(ops, a):
        place = [a.argmax(axes[0])] if len(axes) == 1 else []
        return (a > 3).sum(axes), (a > 0).all(axes), a.max(axes), a.sum(axes), *place

    return steps


def whole(ops, a, b):
    return a < b, (a < b).sum(), np.minimum(a, b).max(), (a + b).argmax()


def less(ops, a, b):
    return (a < b,)


def cross(ops, a):
    centre = a[1:-1, 1:-1]
    peaks = (centre > a[:-2, 1:-1]) & (centre >= a[2:, 1:-1]) & (centre > a[1:-1, 2:])
    return peaks, (centre + a[2:, 2:]).argmax()


def stops(ops, a, b):
    return ((a + b > 15).any(),)


def bits(ops, a, b):
    return ops.packbits(a < b), (a < b).sum(), a + b


# The steps, the dtype, the shapes, and how any second operand is made from a dense one.
CASES = {
    "one row": (whole, "float32", ROWS, np.flip),
    "bytes": (less, "uint8", ROWS, np.copy),
    "early exit": (stops, "int16", ROWS, np.copy),
    "row": (whole, "int16", PLANES, row),
    "outer": (lambda ops, a, b: (a[:, :1] < b,), "float32", PLANES, row),
    "column": (less, "float64", PLANES, column),
    "stack": (whole, "float32", STACKS, row),
    "stencil": (lambda ops, a: (a[1:, 1:] > a[:-1, :-1],), "float32", PLANES[1:], None),
    "rows shared": (cross, "int16", [(40, 2050), (700, 22), (67, 130)], None),
    "transposed": (whole, "float32", PLANES, transposed),
    "transposed bytes": (less, "int8", [*PLANES, (256, 256), (8, 700), (9, 700)], transposed),
    "transposed stack": (lambda ops, a, b: (a * b,), "complex64", STACKS, transposed),
    "transposed exit": (stops, "float32", PLANES, transposed),
    "transposed rows": (lambda ops, a, b: ((a < b).sum(1),), "int32", PLANES, transposed),
    "transposed columns": (lambda ops, a, b: ((a + b).argmax(0),), "int64", PLANES, transposed),
    "channels": (whole, "uint8", PIXELS, row),
    "channels of each": (less, "float32", IMAGES, row),
    "bits": (bits, "float32", [*PLANES, *STACKS], column),
    "bits of a row": (bits, "uint8", [*PLANES, *PIXELS], row),
    "by row": (along(1), "float32", [*PLANES, (1500, 64)], None),
    "by column": (along(0), "int16", [*PLANES, (3000, 32)], None),
    "by plane": (along(0, 2), "int32", STACKS, None),
    "by stack": (along(1), "float32", STACKS, None),
    "by layer": (lambda ops, a, b: ((a < b).sum((1, 2)),), "float32", STACKS, row),
    "of layers": (lambda ops, a, b: ((a + b).argmax(0),), "float32", STACKS, row),
    "by pixel": (lambda ops, a, b: ((a < b).all(1), (a < b).sum(1)), "uint8", PIXELS, row),
    "by channel": (along(0), "uint8", PIXELS, None),
    "by image": (lambda ops, a, b: ((a + b).argmax(1), (a < b).sum(1)), "int16", IMAGES, row),
}
NAMES = "threads", "lanes", "unroll", "steps", "blocks", "team", "tile", "interleave"
# Between them these take the ends of each choice's range.
CHOICES = [
    (64, 2, 2, 4, 256, 8, 32, 0),
    (512, 16, 1, 64, 256, 32, 128, 1),
    (64, 1, 4, 8, 256, 1, 128, 1),
]
# One case of each shape of tile. The rest are for the full run.
QUICK = {
    **dict.fromkeys(("bytes", "early exit", "outer", "rows shared", "transposed rows"), ()),
    **dict.fromkeys(("channels", "channels of each", "bits", "by row", "by pixel"), ()),
    "of layers": CHOICES[0],
    "transposed bytes": CHOICES[2],
}
SWEPT = [
    pytest.param(name, choices, marks=[pytest.mark.exhaustive] * (QUICK.get(name) != choices))
    for choices in [(), *CHOICES]
    for name in CASES
]


def offset(x, elements):
    """Returns a copy that starts so many elements past a multiple of 16 bytes."""
    memory = np.empty(x.size + 32, x.dtype)
    start = (-memory.ctypes.data % 16) // x.itemsize + elements
    placed = memory[start : start + x.size].reshape(x.shape)
    placed[...] = x
    return placed


@pytest.mark.parametrize(("name", "choices"), SWEPT, ids=str)
def test_every_tile_gives_numpys_answer(cuda, monkeypatch, name, choices):
    steps, dtype, shapes, second = CASES[name]
    monkeypatch.setattr(records, "choices_for", lambda *_: dict(zip(NAMES, choices, strict=False)))
    fused, rng = fuse(lambda *operands: steps(ac, *operands)), np.random.default_rng(0)
    for turn, shape in enumerate(shapes):
        for skew in (0, 1) if RUNS_ALL or turn % 3 == 0 else (0,):
            a, b = (rng.integers(0, 9, shape).astype(dtype) for _ in range(2))
            operands = [offset(a, skew), *([second(b)] if second else [])]
            for got, wanted in zip(
                cuda.run(fused, *operands), steps(oracle, *operands), strict=True
            ):
                oracle.assert_same(got, wanted)


def test_rows_that_only_seemed_shared(cuda):
    # One family of calls, in which the two operands are at first a row apart, and then more.
    fused = fuse(lambda a: a[-40:, 1:] > a[:40, 1:])
    for rows in (41, 43):
        a = np.random.default_rng(0).random((rows, 300), "float32")
        oracle.assert_same(cuda.run(fused, a), a[-40:, 1:] > a[:40, 1:])


def test_the_first_hit_is_found_in_any_part(cuda):
    mask = np.zeros(70_001, bool)
    for hit in (70_000, 66_000, 20_000, 4097, 0):
        mask[hit] = True
        assert cuda.run(ac.first, mask) == hit


@pytest.mark.parametrize(
    "shape", [(70_001, 3), pytest.param((9, 8001, 3), marks=pytest.mark.exhaustive)]
)
def test_one_channels_answer_does_not_end_the_search_in_the_others(cuda, shape):
    mask = np.zeros(shape, bool)
    mask[..., 0] = mask.reshape(-1, 3)[40_000, 1] = mask.reshape(-1, 3)[69_000, 2] = True
    # Without its first pixels, an image's rows cannot be taken as one.
    found = cuda.run(ac.any, mask[..., 1:, :], axis=tuple(range(mask.ndim - 1)))
    assert found.tolist() == [True] * 3


def test_a_float_sum_has_the_same_bits_at_any_alignment(cuda):
    values = np.random.default_rng(0).standard_normal((9, 4096)) * 10.0 ** np.arange(9)[:, None]
    fused = fuse(lambda x: ac.sum(x, 0))
    sums = {cuda.run(fused, offset(values, skew)).tobytes() for skew in (0, 1)}
    assert len(sums) == 1


def test_only_the_imaginary_parts_are_read(cuda):
    def rises(z, w):
        imag = z.conj().imag
        return imag[1:] > imag[:-1], imag > w.conj().imag

    z, w = np.random.default_rng(0).random((2, 70, 140), "float32").view("complex64")
    for pair in zip(cuda.run(fuse(rises), z, w.T), rises(z, w.T), strict=True):
        oracle.assert_same(*pair)


@pytest.mark.exhaustive
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (1, 2)], ids=str)
def test_a_compiled_reduction_takes_any_strides(cuda, axes):
    def steps(a):
        return (a > 3).sum(axes), *([a.argmax(axes[0])] if len(axes) == 1 else [])

    kernel = ac.compile(steps, ac.Spec(("l", "m", "n"), "int16"), target=driver.target_of(0).name)
    for shape in [*STACKS, (1, 1, 1), (600, 1, 3), (1, 600, 1)]:
        a = np.random.default_rng(0).integers(0, 9, shape, "int16")
        for view in (a[::-1, :, ::2], np.asfortranarray(a), np.broadcast_to(a[:, :1], shape)):
            for pair in zip(cuda.run(kernel, view), steps(view), strict=True):
                oracle.assert_same(*pair)


@pytest.mark.exhaustive
def test_a_float_sum_has_the_same_bits_with_any_batch(cuda):
    # The batch decides which rows are short, and those have a tile of their own.
    spec, target = ac.Spec(("m", "n"), "float64"), driver.target_of(0).name
    kernels = [
        ac.compile(lambda x: ac.sum(x, 1), spec, target=target, schedule=choices)
        for choices in ({"unroll": 1, "vector_bytes": 4}, {"unroll": 4})
    ]
    rng = np.random.default_rng(0)
    for columns in (17, 30, 64, 65, 3000):
        values = rng.standard_normal((70, columns)) * 10.0 ** rng.integers(0, 30, columns)
        assert len({cuda.run(kernel, values).tobytes() for kernel in kernels}) == 1

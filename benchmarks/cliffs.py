"""The cliffs group: a search for sizes, dtypes and layouts at which NumPy is faster."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import akg_compare as ac
from benchmarks.contest import Case, measure
from benchmarks.operands import KI, MI, Array, Fill, Operand, Shape
from benchmarks.peers import PEERS
from benchmarks.results import NUMPY, Goal, Group, Settings
from benchmarks.rows import Row, operator

_SECONDS = 0.06
_SIZES = (64 * KI, 4 * MI)
_ODD_SIZES = (65_537, 100_003, 131_071, 262_145, 524_287, 1_000_003, 2_097_153, 10_000_019)
_SHORT_AXES = (*range(2, 18), 20, 24, 28, 31, 32, 33, 40, 48, 56, 63, 64)
_DTYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
    *("complex64", "complex128"),
)
_MIXED_PAIRS = (
    ("bool", "float32"),
    ("int8", "uint8"),
    ("uint8", "float32"),
    ("int32", "uint32"),
    ("int32", "int64"),
    ("int64", "uint64"),
    ("int64", "float64"),
    ("float16", "float32"),
    ("bfloat16", "float32"),
    ("float32", "float64"),
    ("float32", "complex64"),
)
_SCALAR_PAIRS = (("uint8", 50), ("int32", 49.5), ("int64", 50), ("float16", 0.1), ("float32", 49.9))
_BINARY = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "isclose")


def run(settings: Settings) -> Group:
    group = Group("cliffs", [NUMPY], [], only_misses=True)
    for row in rows(settings.scale):
        if settings.wants_row(row.name):
            result = measure(Case.on_host(row), {NUMPY: PEERS[NUMPY]}, settings.seconds or _SECONDS)
            result.goals.append(Goal("x NumPy", result.speedup(NUMPY), 1.0))
            group.results.append(result)
    return group


def rows(scale: float = 1.0) -> Iterator[Row]:
    for size in _ODD_SIZES:
        yield _less("float32, odd size", *[_floats(math.ceil(size * scale))] * 2)
    for size in _SIZES:
        for family in (_dtypes, _broadcasts, _layouts, _arithmetic, _reductions):
            yield from family(math.ceil(size * scale))


def _less(detail: str, *operands: Operand) -> Row:
    return operator("less", detail, *operands)


def _floats(*shape: int, layout: str = "contiguous") -> Array:
    return Array("float32", shape, layout=layout)


def _leading(size: int, *trailing: int) -> Shape:
    """Return the shape of at least `size` elements that ends in these axes."""
    return (math.ceil(size / math.prod(trailing)), *trailing)


def _square(size: int) -> Shape:
    return _leading(size, math.isqrt(size) + 1)


def _dtypes(size: int) -> Iterator[Row]:
    for dtype in _DTYPES:
        yield _less(dtype, *[Array(dtype, (size,))] * 2)
    for first, second in _MIXED_PAIRS:
        yield _less(f"{first} with {second}", Array(first, (size,)), Array(second, (size,)))
    for dtype, scalar in _SCALAR_PAIRS:
        yield _less(f"{dtype} with {scalar}", Array(dtype, (size,)), scalar)
    yield _less("49.9 with float32", 49.9, _floats(size))
    yield _less("float32 with a 0-d array", _floats(size), _floats())


def _broadcasts(size: int) -> Iterator[Row]:
    for dtype in ("float32", "uint8"):
        for width in _SHORT_AXES:
            matrix = Array(dtype, _leading(size, width))
            yield _less(f"{dtype} with a row", matrix, Array(dtype, (width,)))
            yield _less(f"{dtype} with a column", matrix, Array(dtype, (matrix.shape[0], 1)))
    shape = _leading(size, 5, 7, 9, 11)
    for first, second in (("11111", "10101"), ("11111", "01010"), ("10101", "01010")):
        # A 1 marks an axis that the operand has in full.
        pair = (
            _floats(*(n if kept == "1" else 1 for n, kept in zip(shape, axes, strict=True)))
            for axes in (first, second)
        )
        yield _less(f"float32, axes {first} with {second}", *pair)


def _layouts(size: int) -> Iterator[Row]:
    for dtype in ("float32", "uint8", "float64"):
        for shape, layouts in (
            ((size,), ("strided", "reversed", "offset")),
            (_square(size), ("strided", "offset", "transposed")),
            (_leading(size, 3), ("transposed",)),
            (_leading(size, 33, 35), ("transposed",)),
        ):
            for layout in layouts:
                view = Array(dtype, shape, layout=layout)
                yield _less(f"{dtype}, both {layout}", view, view)
                yield _less(f"{dtype}, one {layout}", Array(dtype, shape), view)


def _arithmetic(size: int) -> Iterator[Row]:
    mask = Array("bool", (size,))
    for dtype in ("float32", "float64", "float16", "int32", "uint8"):
        x = Array(dtype, (size,))
        yield from (operator(name, dtype, x, x) for name in _BINARY)
        yield from (operator(name, dtype, x) for name in ("negative", "abs"))
        yield operator("clip", dtype, x, 25, 75)
        yield operator("where", dtype, mask, x, x, takes_out=False)
        floor_divide = partial(ac.divide, rounding_mode="floor")
        yield Row(f"floor divide {dtype}", floor_divide, "floor_divide", (x, x))
    yield from (operator(name, "float32", _floats(size)) for name in ("isnan", "isinf", "isfinite"))
    yield from (operator(f"logical_{name}", "bool", mask, mask) for name in ("and", "or", "xor"))
    yield operator("logical_not", "bool", mask)


def _true_with_chance(chance: float) -> Fill:
    return lambda rng, array, earlier: rng.random(array.shape) < chance


def _reduce(xp: Any, mask: np.ndarray, name: str, axis: int | None) -> Any:
    return getattr(xp, name)(mask, axis=axis)


def _packbits(xp: Any, mask: np.ndarray) -> np.ndarray:
    return xp.packbits(mask, bitorder="little")


def _reductions(size: int) -> Iterator[Row]:
    for shape, axis in (
        ((size,), None),
        *((_square(size), axis) for axis in (0, -1)),
        *((_leading(size, width), axis) for width in (3, 16) for axis in (0, -1)),
        *((_leading(size, 3)[::-1], axis) for axis in (0, -1)),
        (_leading(size, 33, 35), 1),
    ):
        # So rare that about half of the lines have no element that decides them early.
        rare = 0.7 / shape[axis or 0]
        for ours, name, chance in (
            ("any", "any", rare),
            ("all", "all", 1 - rare),
            ("count", "count_nonzero", 0.5),
        ):
            yield Row(
                f"{ours} over axis {axis}",
                partial(getattr(ac, ours), axis=axis),
                partial(_reduce, name=name, axis=axis),
                (Array("bool", shape, _true_with_chance(chance)),),
                takes_out=False,
            )
    packed = Row("packbits", ac.packbits, _packbits, (), takes_out=False)
    for shape in ((size + 3,), _leading(size, 3), _leading(size, 13), _square(size)):
        for layout in ("contiguous", "offset"):
            mask = Array("bool", shape, layout=layout)
            yield replace(packed, title=f"packbits {layout}", operands=(mask,))

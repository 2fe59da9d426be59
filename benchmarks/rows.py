"""The CPU's comparisons, fused functions and diffs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import akg_compare as ac
from benchmarks import formulas
from benchmarks.checks import DiffFacts
from benchmarks.operands import (
    KI,
    MI,
    Array,
    Operand,
    Shape,
    between,
    constant,
    describe,
    first_operand,
)

# An axis up to this length (channels, a batch) is part of the workload and is never resized.
SHORT_AXIS = 16


@dataclass(frozen=True)
class Row:
    """One workload."""

    title: str
    ours: Callable[..., Any]
    # The name of a NumPy function, or a function of an array module and the operands.
    formula: str | Callable[..., Any]
    operands: tuple[Operand, ...]
    # The goal, as a multiple of the memory limit. None where memory does not bound the row.
    limit_goal: float | None = 1.05
    # The goal, as a multiple of the fastest peer's speed.
    peer_goal: float = 1.0
    takes_out: bool = True
    # The function of `numba_loops` that computes the row.
    loop: str | None = None
    exits_early: bool = False
    # Gives the right answer from NumPy operands, where the formula says too little.
    reference: Callable[..., Any] | None = None

    @property
    def arrays(self) -> list[Array]:
        return [operand for operand in self.operands if isinstance(operand, Array)]

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(*(array.shape for array in self.arrays))

    @property
    def name(self) -> str:
        return f"{self.title}, {describe(self.shape)}"

    @property
    def operation(self) -> str:
        formula = getattr(self.formula, "func", self.formula)
        return formula if isinstance(formula, str) else formula.__name__

    def written_for(self, xp: Any) -> Callable[..., Any]:
        """Return the row as a function of that module's arrays."""
        if isinstance(self.formula, str):
            return getattr(xp, self.formula)
        return partial(self.formula, xp)

    def expected(self, operands: list[Any]) -> Any:
        """Return NumPy's answer."""
        return (self.reference or self.written_for(np))(*operands)

    def scaled(self, scale: float) -> Row:
        """Return the row with about `scale` times the elements, grown evenly on its long axes."""
        long_axes = sum(size > SHORT_AXIS for size in self.shape)
        if scale == 1 or not long_axes:
            return self
        growth = scale ** (1 / long_axes)
        # Rounding up each of many short sizes would grow the row too much.
        step = 16 if long_axes < 3 else 1

        def resized(operand: Operand) -> Operand:
            if not isinstance(operand, Array):
                return operand
            shape = tuple(
                step * math.ceil(size * growth / step) if size > SHORT_AXIS else size
                for size in operand.shape
            )
            return replace(operand, shape=shape)

        return replace(self, operands=tuple(map(resized, self.operands)))


def operator(name: str, detail: str, *operands: Operand, **options: Any) -> Row:
    """Return a row for a function that has the same name here and in NumPy."""
    return Row(f"{name} {detail}", getattr(ac, name), name, operands, **options)


def _pair(dtype: str, size: int, **options: Any) -> Row:
    array = Array(dtype, (size,))
    return operator("less_equal", dtype, array, array, loop="less_equal", **options)


def _verdict(name: str, detail: str, other: Array, **options: Any) -> Row:
    return operator(name, detail, _FLOATS, other, takes_out=False, loop=name, **options)


def _near(dtype: str = "float32", **change: Any) -> Array:
    return Array(dtype, _FLOATS.shape, first_operand(**change))


def _diff(detail: str, expected: Array, rtol: float, limit_goal: float) -> Row:
    # The peers are given the tolerances that `ac.diff` takes by default for these dtypes.
    return Row(
        f"diff {detail}",
        ac.diff,
        partial(formulas.assertion_passes, rtol=rtol, atol=1e-5),
        (_FLOATS, expected),
        limit_goal,
        takes_out=False,
        reference=partial(DiffFacts.of, rtol=rtol, atol=1e-5),
    )


def _positions(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
    return np.arange(math.prod(array.shape)).reshape(array.shape)


def _lengths(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
    return rng.integers(earlier[0].size // 2, earlier[0].size, array.shape)


def _causal(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
    return np.tril(np.ones(array.shape, bool))


def _cents(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
    return rng.integers(0, 11, array.shape, dtype=np.uint8) / np.float32(100)


_FLOATS = Array("float32", (32 * MI,))
_COMPLEX = Array("complex64", (16 * MI,))
_MATRIX = Array("float32", (4096, 4096))
_VECTOR = Array("float32", (4096,))
_LOGITS = Array("float32", (512, 50257))
_FEATURES = Array("float32", (48, 67, 91, 93))
_IMAGE = Array("uint8", (2160, 3840, 3), between(0, 256))
_DARK = Array("uint8", (3,), constant([20, 30, 40]))
_BRIGHT = Array("uint8", (3,), constant([200, 220, 240]))
_LINE_ITEMS = (
    Array("int32", (6_000_000,), between(8036, 10562)),  # days since 1970, from 1992 to 1998
    Array("float32", (6_000_000,), _cents),
    Array("float32", (6_000_000,), between(1, 51)),
    *(8766, 9131, 0.05, 0.07, 24.0),
)
_SEQUENCES = (
    Array("int32", (2048, 1), _positions),
    Array("int32", (2048,), _positions),
    Array("int32", (8, 1, 1), _lengths),
    512,
)
# The left, top, right and bottom of one set of boxes down the rows, and of another across.
_EDGES = tuple(
    Array("float32", shape, between(low, low + 100), layout="column")
    for shape in ((3000, 1), (3000,))
    for low in (0, 0, 100, 100)
)

SMALL_CALL = _pair("float32", 16, limit_goal=None, takes_out=False)

COMPARISONS = (
    _pair("float32", 32 * MI),
    _pair("float32", MI, limit_goal=None),
    _pair("float32", 64 * KI, limit_goal=None),
    _pair("float16", 32 * MI),
    _pair("bfloat16", 32 * MI),
    operator(
        "less_equal", "int32 with float32", Array("int32", (32 * MI,)), _FLOATS, loop="less_equal"
    ),
    operator(
        "equal",
        "complex64",
        _COMPLEX,
        replace(_COMPLEX, fill=first_operand(changed=0.5)),
        loop="equal",
    ),
    operator("less_equal", "uint8 with (3,)", _IMAGE, _BRIGHT, loop="with_channels"),
    operator("less_equal", "float32 with a row", _MATRIX, _VECTOR, loop="with_row"),
    operator(
        "less_equal",
        "float32 outer",
        Array("float32", (4096, 1)),
        _VECTOR,
        loop="outer",
    ),
    operator(
        "less_equal",
        "float32 with a transposed view",
        _MATRIX,
        replace(_MATRIX, layout="transposed"),
        limit_goal=1.6,
        loop="with_transposed",
    ),
    operator(
        "greater", "float32 with a column", _LOGITS, Array("float32", (512, 1)), loop="with_column"
    ),
    operator(
        "greater", "float32 by channel", _FEATURES, Array("float32", (67, 1, 1)), loop="by_channel"
    ),
)

FUSED = (
    operator("add", "float32", _FLOATS, _FLOATS, peer_goal=1 / 0.9, loop="add"),
    # Noise of twice the default rtol leaves about half of the pairs close.
    operator("isclose", "float32", _FLOATS, _near(noise=2e-5), loop="isclose"),
    _verdict("allclose", "float32, all close", _near(noise=5e-7)),
    Row(
        "count in range float32",
        formulas.fused_count_in_range,
        formulas.count_in_range,
        (_FLOATS, 25.1, 75.1),
        takes_out=False,
        loop="count_in_range",
    ),
    Row(
        "image in range uint8",
        formulas.fused_pixels_in_range,
        formulas.pixels_in_range,
        (_IMAGE, _DARK, _BRIGHT),
        loop="pixels_in_range",
    ),
    Row("TPC-H Q6 mask", formulas.fused_query6, formulas.query6, _LINE_ITEMS, loop="query6"),
    Row(
        "TPC-H Q6 packed bits",
        formulas.fused_query6_bits,
        formulas.query6_bits,
        _LINE_ITEMS,
        loop="query6_bits",
    ),
    Row(
        "attention mask",
        formulas.fused_attention,
        formulas.attention,
        _SEQUENCES,
        loop="attention",
    ),
    Row(
        "additive attention mask bfloat16",
        formulas.fused_additive_mask,
        formulas.additive_mask,
        (
            Array("bool", (8, 2048, 2048), _causal),
            *(Array("bfloat16", (1,), constant([n])) for n in (0.0, -255 * 2.0**120)),
        ),
    ),
    Row(
        "pairwise IoU from columns",
        formulas.fused_overlaps,
        formulas.overlaps,
        (*_EDGES, 0.5),
        limit_goal=None,
        loop="overlaps",
    ),
    *(
        _verdict(name, "early mismatch", _near(changed_at=997), limit_goal=None, exits_early=True)
        for name in ("allclose", "array_equal")
    ),
)

DIFFS = (
    _diff("float32, all close", _near(noise=5e-7), rtol=1.3e-6, limit_goal=1.5),
    _diff("float32, 1% different", _near(noise=5e-7, changed=0.01), rtol=1.3e-6, limit_goal=1.5),
    _diff("float32, equal", _near(), rtol=1.3e-6, limit_goal=1.1),
    _diff("float32 with bfloat16", _near("bfloat16"), rtol=1.6e-2, limit_goal=2.0),
)

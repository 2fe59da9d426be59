"""Operands described without memory, and the random data that fills them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, ...]
# Makes values from a generator, the operand, and the values of the operands before it.
Fill = Callable[[np.random.Generator, "Array", list[Any]], np.ndarray]

KI, MI = 2**10, 2**20
_NOT_IN_NUMPY = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}

# Each keeps the shape and the values, and changes where they lie in memory.
LAYOUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "contiguous": lambda x: x,
    "transposed": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "column": lambda x: np.stack([x] * 4, axis=-1)[..., 0],
    "reversed": lambda x: x[..., ::-1].copy()[..., ::-1],
    "offset": lambda x: np.concatenate([x[..., :1], x], axis=-1)[..., 1:],
}


def between(low: int, high: int) -> Fill:
    """Fill with uniform values from `low` up to, but without, `high`."""

    def fill(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
        if array.dtype == "bool":
            return rng.integers(0, 2, array.shape, dtype=bool)
        if "int" in array.dtype:
            return rng.integers(low, high, array.shape, dtype=array.dtype)
        parts = 2 if "complex" in array.dtype else 1
        values = rng.random((*array.shape, parts), dtype=np.float32)
        values *= high - low
        values += low
        return (values.view(np.complex64) if parts == 2 else values).reshape(array.shape)

    return fill


def constant(values: Sequence[float]) -> Fill:
    """Fill with exactly these values."""
    return lambda rng, array, earlier: np.array(values)


def first_operand(noise: float = 0.0, changed: float = 0.0, changed_at: int | None = None) -> Fill:
    """Fill with the first operand: with relative noise, and a share or one index made larger."""

    def fill(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
        values = earlier[0].copy()
        if noise:
            values *= 1 + noise * rng.random(array.shape, dtype=np.float32)
        if changed:
            values[rng.random(array.shape, dtype=np.float32) < changed] += 1
        if changed_at is not None:
            values.flat[min(changed_at, values.size - 1)] += 1
        return values

    return fill


@dataclass(frozen=True)
class Array:
    """An array operand. Any other operand is a Python scalar that stands for itself."""

    dtype: str
    shape: Shape
    fill: Fill = between(1, 100)  # noqa: RUF009
    layout: str = "contiguous"

    @property
    def nbytes(self) -> int:
        """Return the bytes that the elements take."""
        itemsize = _NOT_IN_NUMPY.get(self.dtype) or np.dtype(self.dtype).itemsize
        return itemsize * int(np.prod(self.shape))


Operand = Array | int | float


def draw(operands: Sequence[Operand]) -> list[Any]:
    """Return NumPy data."""
    rng = np.random.default_rng(0)
    drawn: list[Any] = []
    for operand in operands:
        if isinstance(operand, Array):
            values = _cast(operand.fill(rng, operand, drawn), operand.dtype)
            drawn.append(LAYOUTS[operand.layout](values))
        else:
            drawn.append(operand)
    return drawn


def _cast(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype in _NOT_IN_NUMPY:
        import ml_dtypes

        return values.astype(getattr(ml_dtypes, dtype))
    return values.astype(dtype, copy=False)


def describe(shape: Shape) -> str:
    """Return a shape as the tables show it: 32Mi, 6,000,000 or (4096, 4096)."""
    if len(shape) != 1:
        return str(shape)
    for unit, suffix in ((MI, "Mi"), (KI, "Ki")):
        if shape[0] % unit == 0:
            return f"{shape[0] // unit}{suffix}"
    return f"{shape[0]:,}"

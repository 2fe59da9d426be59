"""Decoding GGUF's quantised blocks, to the very bits that `gguf.quants.dequantize` gives.

A block is a record. Its fields have axes of length 1 where they repeat, so that they broadcast to
the block's elements, in order.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from akg_compare.trace.fusion import unwatched

# A byte holds two elements of four bits, which lie one run apart.
_NIBBLES = np.array([[0], [4]], np.uint8)
_BITS_OF_16 = np.arange(16, dtype=np.uint16)
_BITS_OF_8 = np.arange(8, dtype=np.uint8).reshape(2, 2, 2, 1)
_PAIRS_OF_BITS = np.arange(0, 8, 2, dtype=np.uint8).reshape(2, 2, 1, 1)
_IS_SECOND_HALF = np.array([False, True]).reshape(2, 1, 1, 1)


def _real(x: Any) -> Any:
    return x.astype(np.float32)


def _four_bits(packed: Any) -> Any:
    return (packed >> _NIBBLES) & 15


def _five_bits(fifth: Any, packed: Any) -> Any:
    return _four_bits(packed) | ((fifth >> _BITS_OF_16) & 1) << 4


def _q4_0(scale: Any, packed: Any) -> Any:
    return _real(scale) * (_real(_four_bits(packed)) - 8)


def _q4_1(scale: Any, least: Any, packed: Any) -> Any:
    return _real(scale) * _real(_four_bits(packed)) + _real(least)


def _q5_0(scale: Any, fifth: Any, packed: Any) -> Any:
    return _real(scale) * (_real(_five_bits(fifth, packed)) - 16)


def _q5_1(scale: Any, least: Any, fifth: Any, packed: Any) -> Any:
    return _real(scale) * _real(_five_bits(fifth, packed)) + _real(least)


def _q8_0(scale: Any, levels: Any) -> Any:
    return _real(scale) * _real(levels)


def _in_runs(levels: Any, scale: Any, drop: Any, scales: Any, drops: Any, rest: Any) -> Any:
    """Each of eight runs has two factors of six bits. The last four's are spread over two bytes."""

    def factor(first: Any, low: Any) -> Any:
        return _real(np.where(_IS_SECOND_HALF, first >> 6 << 4 | low, first & 63))

    step, fall = _real(scale) * factor(scales, rest & 15), _real(drop) * factor(drops, rest >> 4)
    return step * _real(levels) - fall


def _q4_k(*fields: Any) -> Any:
    *factors, packed = fields
    return _in_runs(_four_bits(packed), *factors)


def _q5_k(*fields: Any) -> Any:
    *factors, fifth, packed = fields
    return _in_runs(_four_bits(packed) | ((fifth >> _BITS_OF_8) & 1) << 4, *factors)


def _q6_k(low: Any, high: Any, scales: Any, scale: Any) -> Any:
    levels = (low >> _NIBBLES[..., None, None]) & 15 | ((high >> _PAIRS_OF_BITS) & 3) << 4
    return _real(scale) * _real(scales) * (_real(levels) - 32)


class _Format(NamedTuple):
    rule: Callable[..., Any]
    shape: tuple[int, ...]
    # The type and the shape of each of its arguments, as they follow each other in a block.
    fields: str


_SCALE, _PACKED, _FIFTH = "(1,1)<f2", "(1,16)u1", "(2,1)<u2"
_FACTORS = "(1,1,1,1)<f2, (1,1,1,1)<f2, (1,2,2,1)u1, (1,2,2,1)u1, (1,2,2,1)u1"
_FORMATS = {
    "Q4_0": _Format(_q4_0, (2, 16), f"{_SCALE}, {_PACKED}"),
    "Q4_1": _Format(_q4_1, (2, 16), f"{_SCALE}, {_SCALE}, {_PACKED}"),
    "Q5_0": _Format(_q5_0, (2, 16), f"{_SCALE}, {_FIFTH}, {_PACKED}"),
    "Q5_1": _Format(_q5_1, (2, 16), f"{_SCALE}, {_SCALE}, {_FIFTH}, {_PACKED}"),
    "Q8_0": _Format(_q8_0, (32,), "(1,)<f2, (32,)i1"),
    "Q4_K": _Format(_q4_k, (2, 2, 2, 32), f"{_FACTORS}, (2,2,1,32)u1"),
    "Q5_K": _Format(_q5_k, (2, 2, 2, 32), f"{_FACTORS}, (1,1,1,32)u1, (2,2,1,32)u1"),
    "Q6_K": _Format(
        _q6_k, (2, 2, 2, 2, 16), "(2,1,2,2,16)u1, (2,1,1,2,16)u1, (2,2,2,2,1)i1, (1,1,1,1,1)<f2"
    ),
}


@functools.cache
def can_decode(kind: str) -> bool:
    code = gguf.GGMLQuantizationType[kind]
    try:
        gguf.quants.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[code][1], np.uint8), code)
    except NotImplementedError:
        return False
    return True


def decode(kind: str, blocks: NDArray[np.uint8], out: NDArray[np.float32]) -> None:
    """Fill a flat array with the elements of `blocks`, which has a block in each row."""
    if kind in _FORMATS:
        kernel, record, shape = _kernel(kind)
        records = blocks.reshape(-1).view(record)
        kernel(out.reshape(-1, *shape), tuple(records[name] for name in record.names))
        return
    # The package works on 16 rows at a time, so short rows are slow and long ones leave the cache.
    code, width = gguf.GGMLQuantizationType[kind], out.size // len(blocks)
    step = (1 << 15) // width
    with np.errstate(all="ignore"):
        for start in range(0, len(blocks), step):
            row = blocks[start : start + step].reshape(-1)
            out[start * width : (start + step) * width] = gguf.quants.dequantize(row, code)


@functools.cache
def _kernel(kind: str) -> tuple[Callable[..., Any], Any, tuple[int, ...]]:
    rule, shape, fields = _FORMATS[kind]
    record: Any = np.dtype(fields)
    return unwatched(rule, record.names), record, shape

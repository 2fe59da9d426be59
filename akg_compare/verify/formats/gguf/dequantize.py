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

from akg_compare.api.extension import unwatched

# A field of all blocks, or what is computed from it. The rules are traced as NumPy code.
Field = np.ndarray


def _real(x: Field) -> Field:
    return x.astype(np.float32)


def _four_bits(packed: Field, nibble: Field) -> Field:
    return (packed >> nibble) & 15


def _five_bits(fifth: Field, packed: Field, nibble: Field, bit: Field) -> Field:
    return _four_bits(packed, nibble) | ((fifth >> bit) & 1) << 4


def _q4_0(scale: Field, *levels: Field) -> Field:
    return _real(scale) * (_real(_four_bits(*levels)) - 8)


def _q4_1(scale: Field, least: Field, *levels: Field) -> Field:
    return _real(scale) * _real(_four_bits(*levels)) + _real(least)


def _q5_0(scale: Field, *levels: Field) -> Field:
    return _real(scale) * (_real(_five_bits(*levels)) - 16)


def _q5_1(scale: Field, least: Field, *levels: Field) -> Field:
    return _real(scale) * _real(_five_bits(*levels)) + _real(least)


def _q8_0(scale: Field, levels: Field) -> Field:
    return _real(scale) * _real(levels)


def _in_runs(unpack: Callable[..., Field]) -> Callable[..., Field]:
    """Each of eight runs has two factors of six bits. Those of the last four lie in two bytes."""

    def rule(
        scale: Field, drop: Field, scales: Field, drops: Field, rest: Field, *others: Field
    ) -> Field:
        *levels, is_late = others

        def factor(first: Field, low: Field) -> Field:
            return _real(np.where(is_late, first >> 6 << 4 | low, first & 63))

        step = _real(scale) * factor(scales, rest & 15)
        return step * _real(unpack(*levels)) - _real(drop) * factor(drops, rest >> 4)

    return rule


def _q6_k(
    low: Field, high: Field, scales: Field, scale: Field, nibble: Field, pair: Field
) -> Field:
    levels = _four_bits(low, nibble) | ((high >> pair) & 3) << 4
    return _real(scale) * _real(scales) * (_real(levels) - 32)


class _Format(NamedTuple):
    rule: Callable[..., Field]
    # The shape and the type of each of its first arguments, as they follow each other in a block.
    fields: str
    # Its other arguments. Captured, they would keep each call off the native path.
    constants: tuple[np.ndarray, ...] = ()


# A byte holds two elements of four bits, which lie one run apart.
_NIBBLE = np.array([[0], [4]], np.uint8)
_BIT_OF_16 = np.arange(16, dtype=np.uint16)
_BIT_OF_8 = np.arange(8, dtype=np.uint8).reshape(2, 2, 2, 1)
_PAIR = np.arange(0, 8, 2, dtype=np.uint8).reshape(2, 2, 1, 1)
_IS_LATE = np.array([False, True]).reshape(2, 1, 1, 1)
_FACTORS = "(1,1,1,1)<f2, (1,1,1,1)<f2, (1,2,2,1)u1, (1,2,2,1)u1, (1,2,2,1)u1"
_FORMATS = {
    "Q4_0": _Format(_q4_0, "(1,1)<f2, (1,16)u1", (_NIBBLE,)),
    "Q4_1": _Format(_q4_1, "(1,1)<f2, (1,1)<f2, (1,16)u1", (_NIBBLE,)),
    "Q5_0": _Format(_q5_0, "(1,1)<f2, (2,1)<u2, (1,16)u1", (_NIBBLE, _BIT_OF_16)),
    "Q5_1": _Format(_q5_1, "(1,1)<f2, (1,1)<f2, (2,1)<u2, (1,16)u1", (_NIBBLE, _BIT_OF_16)),
    "Q8_0": _Format(_q8_0, "(1,)<f2, (32,)i1"),
    "Q4_K": _Format(_in_runs(_four_bits), f"{_FACTORS}, (2,2,1,32)u1", (_NIBBLE, _IS_LATE)),
    "Q5_K": _Format(
        _in_runs(_five_bits),
        f"{_FACTORS}, (1,1,1,32)u1, (2,2,1,32)u1",
        (_NIBBLE, _BIT_OF_8, _IS_LATE),
    ),
    "Q6_K": _Format(
        _q6_k,
        "(2,1,2,2,16)u1, (2,1,1,2,16)u1, (2,2,2,2,1)i1, (1,1,1,1,1)<f2",
        (_NIBBLE.reshape(2, 1, 1, 1), _PAIR),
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
        _kernel(kind)(blocks, out)
        return
    # A little at a time, so that the package's temporaries stay in the cache.
    code, width = gguf.GGMLQuantizationType[kind], out.size // len(blocks)
    step = (1 << 15) // width
    with np.errstate(all="ignore"):
        for start in range(0, len(blocks), step):
            row = blocks[start : start + step].reshape(-1)
            out[start * width : (start + step) * width] = gguf.quants.dequantize(row, code)


@functools.cache
def _kernel(kind: str) -> Callable[[NDArray[np.uint8], NDArray[np.float32]], None]:
    rule, fields, constants = _FORMATS[kind]
    record: Any = np.dtype(fields)
    shapes = [each.shape for each in (*(record[name] for name in record.names), *constants)]
    call = unwatched(rule, [f"{kind}_{n}" for n in range(len(shapes))])
    shape = np.broadcast_shapes(*shapes)

    def kernel(blocks: NDArray[np.uint8], out: NDArray[np.float32]) -> None:
        records = blocks.reshape(-1).view(record)
        call(out.reshape(-1, *shape), (*(records[name] for name in record.names), *constants))

    return kernel

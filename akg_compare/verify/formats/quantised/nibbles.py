"""Taking apart the words that hold several numbers of four bits.

Each function spreads a word over a wider one, whose bytes are then the elements in their order.
So it is elementwise, and its loop has no short axis.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from akg_compare.api.extension import unwatched
from akg_compare.dtypes import to_numpy
from akg_compare.verify.formats.blocks import Block
from akg_compare.verify.formats.derived import DerivedTensor
from akg_compare.verify.formats.tensors import ByteLayout, StoredTensor


def _nibbles(words: np.ndarray, order: Iterable[int] = range(8)) -> list[np.ndarray]:
    return [(words.astype(np.uint64) >> 4 * place) & 15 for place in order]


def _joined(elements: Iterable[np.ndarray], bits: int = 8) -> np.ndarray:
    return functools.reduce(operator.or_, (each << bits * n for n, each in enumerate(elements)))


def _unsigned(words: np.ndarray) -> np.ndarray:
    return _joined(_nibbles(words))


def _less_one(words: np.ndarray) -> np.ndarray:
    return _joined((each + 1) & 15 for each in _nibbles(words))


def _interleaved(words: np.ndarray) -> np.ndarray:
    return _joined(_nibbles(words, (0, 4, 1, 5, 2, 6, 3, 7)))


def _excess_8(words: np.ndarray) -> np.ndarray:
    return _joined((each + 248) & 255 for each in _nibbles(words))


def _e2m1(pairs: np.ndarray) -> np.ndarray:
    def as_bfloat16(code: np.ndarray) -> np.ndarray:
        # 252 rebiases the exponent. The one subnormal, 0.5, loses its mantissa.
        size = code & 7
        return (code & 8) << 12 | np.where(size < 2, size * 252, size + 252) << 6

    wide = pairs.astype(np.uint32)
    return _joined(map(as_bfloat16, (wide, wide >> 4)), 16)


class Packing(NamedTuple):
    spread: Callable[[np.ndarray], np.ndarray]
    word: str = "int32"
    element: str = "int8"

    @property
    def per_word(self) -> int:
        return 2 * np.dtype(self.word).itemsize


UNSIGNED, LESS_ONE, INTERLEAVED, EXCESS_8 = map(
    Packing, (_unsigned, _less_one, _interleaved, _excess_8)
)
E2M1 = Packing(_e2m1, "uint8", "bfloat16")
_kernel = functools.cache(lambda spread: unwatched(spread, ("words",)))


def unpacked(
    words: StoredTensor, packing: Packing, length: int, label: str, in_blocks: bool = False
) -> StoredTensor:
    """Return the first `length` elements along the last axis, or the last two if `in_blocks`."""
    rank, element = len(words.layout.shape) - 1 - in_blocks, to_numpy(packing.element)
    shape, inner = words.layout.shape[:rank], words.layout.shape[rank + 1 :]
    step = packing.per_word * (inner[0] if inner else 1)

    def region(box: Block) -> Block:
        touched = slice(box[-1].start // step, -(-box[-1].stop // step))
        return *box[:-1], touched, *(slice(0, size) for size in inner)

    def compute(box: Block, part: np.ndarray) -> np.ndarray:
        wide = np.empty(part.shape, f"<u{packing.per_word * element.itemsize}")
        if wide.size:
            _kernel(packing.spread)(wide, (part,))
        rows = wide.view(element).reshape(*part.shape[:rank], part.shape[rank] * step)
        return rows[..., box[-1].start % step :][..., : box[-1].stop - box[-1].start]

    layout = ByteLayout.packed((*shape, length), element, "C")
    return DerivedTensor(words.source, layout, (words,), compute, region, label)

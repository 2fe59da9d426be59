"""Pairs that are measured block by block: chunks, Dask arrays, and a GPU tensor beside an array."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from akg_compare.api.extension import Array, Place, fold_blocks, place_of, uploaded_beside
from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.tensors.report import Index

# The most that is on the GPU at once is twice this. Copying it takes far longer than a call.
BLOCK_BYTES = 32 << 20


T = TypeVar("T")


def fold(
    run: Callable[[Index, Array, Array], T],
    merge: Callable[[T, T], T],
    actual: Array,
    expected: Array,
) -> T | None:
    """Run on each block and merge the results. Return None if one kernel can take it all."""
    is_split = isinstance(actual, np.ndarray) != isinstance(expected, np.ndarray)
    if is_split and place_of(actual, expected) is Place.GPU:
        return functools.reduce(merge, itertools.starmap(run, _uploaded_blocks(actual, expected)))
    return fold_blocks(run, merge, actual, expected)


def _uploaded_blocks(actual: Array, expected: Array) -> Iterator[tuple[Index, Array, Array]]:
    """Yield the start of each block, and its two sides on the GPU."""
    step = 1 if isinstance(expected, np.ndarray) else -1
    (tensor, array), names = (actual, expected)[::step], ("actual", "expected")[::step]
    # Blocks follow the array's memory, so that one with no gaps is not copied on the host.
    is_reversed = array.flags.f_contiguous and not array.flags.c_contiguous
    blocks = Blocks(array.shape, "F" if is_reversed else "C", BLOCK_BYTES // array.itemsize)
    for block in blocks:
        there, copy = uploaded_beside(tensor, array, block, is_reversed, names)
        one, other = (there, copy)[::step]
        yield tuple(each.start for each in block), one, other

"""Pairs that are measured block by block: chunks, Dask arrays, and a GPU tensor beside an array."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from akg_compare.api.extension import Array, Place, fold_blocks, place_of, uploaded_beside
from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.tensors.extras import cut
from akg_compare.verify.tensors.report import Index

# The most that is on the GPU at once is twice this. Copying it takes far longer than a call.
BLOCK_BYTES = 32 << 20


T = TypeVar("T")


def fold(
    run: Callable[..., T],
    merge: Callable[[T, T], T],
    actual: Array,
    expected: Array,
    **extras: Array,
) -> T | None:
    """Run on each block and merge the results. Return None if one kernel can take it all.

    `run` gets a block's start and its two sides, and by name the `extras` that are not None.
    """
    extras = {name: each for name, each in extras.items() if each is not None}
    named = {"actual": actual, "expected": expected, **extras}

    def on_block(start: Index, *parts: Array) -> T:
        return run(start, *parts[:2], **dict(zip(names, parts[2:], strict=True)))

    names = [*extras]
    arrays = [each for each in named.values() if isinstance(each, np.ndarray)]
    if arrays and place_of(*named.values()) is Place.GPU:
        return functools.reduce(merge, (on_block(*n) for n in _uploaded_blocks(named, arrays)))
    return fold_blocks(on_block, merge, named)


def _uploaded_blocks(
    named: Mapping[str, Array], arrays: list[Array]
) -> Iterator[tuple[Index, *tuple[Array, ...]]]:
    """Yield the start of each block, and each operand's part on the GPU."""
    # Blocks follow the array's memory, so that one with no gaps is not copied on the host.
    is_reversed = arrays[0].flags.f_contiguous and not arrays[0].flags.c_contiguous
    limit = BLOCK_BYTES // sum(each.itemsize for each in arrays)
    for block in Blocks(tuple(named["actual"].shape), "F" if is_reversed else "C", limit):
        boxes = [cut(block, each.shape) for each in named.values()]
        yield tuple(each.start for each in block), *uploaded_beside(named, boxes, is_reversed)

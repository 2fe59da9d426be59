"""Comparing stored tensors block by block, in memory that does not grow with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from numpy.typing import NDArray

from akg_compare.diffing.outcome import Outcome, Row, TensorType
from akg_compare.diffing.report import DiffReport, Index, merge_reports
from akg_compare.diffing.selection import Pair
from akg_compare.formats.blocks import Blocks, offset_of
from akg_compare.formats.tensors import StoredTensor

# Large enough to hide the cost of a call; a block is copied if it is byte-swapped or misaligned.
BLOCK_BYTES = 16 << 20

Measure = Callable[[NDArray[Any], NDArray[Any]], DiffReport]


def compare_pairs(
    pairs: Sequence[Pair], measure: Measure, advance: Callable[[int], None]
) -> Outcome:
    """Measure each pair of equal shape, telling `advance` of the elements done."""
    rows = []
    for name, actual, expected in pairs:
        report = None
        if actual and expected and actual.layout.shape == expected.layout.shape:
            parts = _block_reports(actual, expected, measure, advance)
            report = merge_reports(actual.layout.shape, parts)
        rows.append(Row(name, _type_of(actual), _type_of(expected), report))
    return Outcome(rows)


def count_elements(pairs: Sequence[Pair]) -> int:
    """Return the total that `compare_pairs` will tell `advance` of."""
    return sum(
        math.prod(actual.layout.shape)
        for _, actual, expected in pairs
        if actual and expected and actual.layout.shape == expected.layout.shape
    )


def _block_reports(
    actual: StoredTensor, expected: StoredTensor, measure: Measure, advance: Callable[[int], None]
) -> Iterator[tuple[Index, DiffReport]]:
    left, right = actual.layout, expected.layout
    blocks = Blocks(
        left.shape,
        order=left.order if left.order == right.order else None,
        limit=BLOCK_BYTES // max(left.dtype.itemsize, right.dtype.itemsize),
    )
    with closing(actual.read(blocks)) as got, closing(expected.read(blocks)) as wanted:
        # Strict, so that both readers run to their ends, where they check the file once more.
        for block, got_block, wanted_block in zip(blocks, got, wanted, strict=True):
            report = measure(got_block, wanted_block)
            advance(report.size)
            yield offset_of(block), report


def _type_of(tensor: StoredTensor | None) -> TensorType | None:
    return None if tensor is None else TensorType(tensor.layout.dtype.name, tensor.layout.shape)

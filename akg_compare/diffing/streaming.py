"""Comparing stored tensors block by block, in memory that does not grow with them."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from numpy.typing import NDArray

from akg_compare.diffing.outcome import Row
from akg_compare.diffing.report import DiffReport, merge_reports
from akg_compare.diffing.selection import Pair
from akg_compare.formats.blocks import Blocks
from akg_compare.formats.tensors import StoredTensor
from akg_compare.progress import progress_bar

# Large enough to hide the cost of a call; a block is copied if it is byte-swapped or misaligned.
BLOCK_BYTES = 16 << 20

Measure = Callable[[NDArray[Any], NDArray[Any]], DiffReport]


def compare_pairs(pairs: Sequence[Pair], measure: Measure) -> list[Row]:
    """Measure each pair of equal shape, showing the progress of a long run."""
    both = {name: (actual, expected) for name, actual, expected in pairs if actual and expected}
    comparable = {name: (a, b) for name, (a, b) in both.items() if a.layout.shape == b.layout.shape}
    total = sum(math.prod(actual.layout.shape) for actual, _ in comparable.values())
    with progress_bar("comparing", total) as advance:
        reports = {name: _compare(*pair, measure, advance) for name, pair in comparable.items()}
    return [
        Row(name, got.layout if got else None, wanted.layout if wanted else None, reports.get(name))
        for name, got, wanted in pairs
    ]


def _compare(
    actual: StoredTensor, expected: StoredTensor, measure: Measure, advance: Callable[[int], None]
) -> DiffReport:
    left, right = actual.layout, expected.layout
    order = left.order if left.order == right.order else None
    limit = BLOCK_BYTES // max(left.dtype.itemsize, right.dtype.itemsize)
    blocks = Blocks(left.shape, order, limit)
    parts = []
    with closing(actual.read(blocks)) as got, closing(expected.read(blocks)) as wanted:
        # Strict, so that both readers run to their ends, where they check the file once more.
        for block, got_block, wanted_block in zip(blocks, got, wanted, strict=True):
            report = measure(got_block, wanted_block)
            advance(report.size)
            parts.append((tuple(side.start for side in block), report))
    return merge_reports(left.shape, parts)

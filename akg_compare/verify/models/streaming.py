"""Comparing stored tensors block by block, in memory that does not grow with them."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.formats.tensors import StoredTensor
from akg_compare.verify.tensors.measure import capped, measure
from akg_compare.verify.tensors.report import DiffReport, Index, merge_reports

# Large enough to hide the cost of a call; a block is copied if it is byte-swapped or misaligned.
BLOCK_BYTES = 16 << 20


def blocks_of(actual: Any, expected: Any) -> Iterator[tuple[Index, Any, Any]]:
    """Yield the start and the two sides of each block. A tensor in memory is a single block."""
    stored = [each for each in (actual, expected) if isinstance(each, StoredTensor)]
    if len(stored) == 2:
        left, right = actual.layout, expected.layout
        limit = BLOCK_BYTES // max(left.dtype.itemsize, right.dtype.itemsize)
        if math.prod(left.shape) <= limit:
            yield (0,) * len(left.shape), actual.whole(), expected.whole()
            return
        order = left.order if left.order == right.order else None
        blocks = Blocks(left.shape, order, limit)
        with closing(actual.read(blocks)) as got, closing(expected.read(blocks)) as wanted:
            # Strict, so that both readers run to their ends, where they check the file once more.
            for block, *pair in zip(blocks, got, wanted, strict=True):
                yield tuple(side.start for side in block), pair[0], pair[1]
        return
    if stored:
        array = stored[0].whole()
        actual, expected = (array if each is stored[0] else each for each in (actual, expected))
    yield (0,) * len(getattr(actual, "shape", getattr(expected, "shape", (0,)))), actual, expected


def measure_stored(
    actual: Any, expected: Any, options: tuple[Any, ...], advance: Callable[[int], None]
) -> DiffReport:
    """Report on two tensors of one shape, of which either may be in a file."""
    rtol, _, equal_nan = options
    report = _merged(actual, expected, options, advance)
    return capped(
        report, lambda atol: _merged(actual, expected, (rtol, atol, equal_nan), lambda _: None)
    )


def _merged(
    actual: Any, expected: Any, options: tuple[Any, ...], advance: Callable[[int], None]
) -> DiffReport:
    parts = []
    for start, got, wanted in blocks_of(actual, expected):
        parts.append((start, report := measure(got, wanted, *options)))
        advance(report.size)
    return merge_reports(actual.layout.shape, parts) if parts[1:] else report

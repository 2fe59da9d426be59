"""Comparing stored tensors block by block, in memory that does not grow with them."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

from akg_compare.api.extension import Array
from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.formats.tensors import StoredTensor
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.tensors.measure import capped, measure
from akg_compare.verify.tensors.operands import Tolerance
from akg_compare.verify.tensors.report import DiffReport, Index, merge_reports

# Large enough to hide the cost of a call; a block is copied if it is byte-swapped or misaligned.
BLOCK_BYTES = 16 << 20


def stored_blocks(*tensors: StoredTensor) -> Iterator[tuple[Index, *tuple[Array, ...]]]:
    """Yield the start of each block of tensors of one shape, and the data of each there."""
    shape, layouts = tensors[0].layout.shape, [each.layout for each in tensors]
    limit = BLOCK_BYTES // max([each.dtype.itemsize for each in layouts])
    if math.prod(shape) <= limit:
        yield (0,) * len(shape), *[each.whole() for each in tensors]
        return
    orders = {each.order for each in layouts}
    blocks = Blocks(shape, orders.pop() if len(orders) == 1 else None, limit)
    with ExitStack() as stack:
        readers = [stack.enter_context(closing(each.read(blocks))) for each in tensors]
        # Strict, so that the readers run to their ends, where they check the file once more.
        for block, *data in zip(blocks, *readers, strict=True):
            yield tuple(side.start for side in block), *data


def blocks_of(actual: Leaf, expected: Leaf) -> Iterator[tuple[Index, Array, Array]]:
    """Yield the start and the two sides of each block. A tensor in memory is a single block."""
    stored = [each for each in (actual, expected) if isinstance(each, StoredTensor)]
    if len(stored) == 2:
        yield from ((start, one, other) for start, one, other in stored_blocks(*stored))
        return
    if stored:
        array = stored[0].whole()
        actual, expected = (array if each is stored[0] else each for each in (actual, expected))
    yield (0,) * len(getattr(actual, "shape", getattr(expected, "shape", (0,)))), actual, expected


def measure_stored(
    actual: Leaf,
    expected: Leaf,
    tolerance: Tolerance,
    advance: Callable[[int], None] = lambda _: None,
) -> DiffReport:
    """Report on two tensors of one shape, of which either may be in a file."""
    rtol, atol, equal_nan = tolerance

    def merged(atol: float | None, advance: Callable[[int], None] = lambda _: None) -> DiffReport:
        parts = []
        for start, got, wanted in blocks_of(actual, expected):
            parts.append((start, report := measure(got, wanted, (rtol, atol, equal_nan))))
            advance(report.size)
        return merge_reports(actual.layout.shape, parts) if parts[1:] else report

    return capped(merged(atol, advance), merged)

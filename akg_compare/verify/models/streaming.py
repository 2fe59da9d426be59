"""Comparing stored tensors block by block, in memory that does not grow with them."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

import numpy as np

from akg_compare.api.extension import Array
from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.formats.tensors import StoredTensor
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.tensors.extras import cut
from akg_compare.verify.tensors.measure import concluded, measure, measure_whole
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


def blocks_of(*leaves: Leaf) -> Iterator[tuple[Index, *tuple[Array, ...]]]:
    """Yield the start of each block, and each leaf there: the two sides, and then any others.

    A side in memory is a single block. None stays None, and an axis of size 1 stays whole.
    """
    if not all(isinstance(each, StoredTensor) for each in leaves[:2]):
        arrays = [each.whole() if isinstance(each, StoredTensor) else each for each in leaves]
        yield (0,) * len(getattr(arrays[0], "shape", getattr(arrays[1], "shape", (0,)))), *arrays
        return
    for start, *data in stored_blocks(*[n for n in leaves if isinstance(n, StoredTensor)]):
        read, shape = iter(data), data[0].shape
        own = (next(read) if isinstance(n, StoredTensor) else _cut(n, start, shape) for n in leaves)
        yield start, *own


def _cut(leaf: Leaf, start: Index, shape: Index) -> Array:
    if leaf is None or not shape:
        return leaf
    whole = leaf if hasattr(leaf, "shape") else np.asarray(leaf)
    return whole[
        cut(tuple(slice(at, at + n) for at, n in zip(start, shape, strict=True)), whole.shape)
    ]


def measure_stored(
    actual: Leaf,
    expected: Leaf,
    tolerance: Tolerance,
    advance: Callable[[int], None] = lambda _: None,
    *,
    baseline: Leaf = None,
    where: Array = None,
) -> DiffReport:
    """Report on tensors of one shape, of which any may be in a file."""
    if not any(isinstance(each, StoredTensor) for each in (actual, expected, baseline)):
        report = measure_whole(actual, expected, tolerance, baseline, where)
        advance(math.prod(report.shape))
        return report
    # Only the first reading counts as progress.
    tellers = [advance]

    def merged(own: Tolerance) -> DiffReport:
        parts, tell = [], tellers.pop() if tellers else lambda _: None
        for start, got, wanted, known, mask in blocks_of(actual, expected, baseline, where):
            parts.append((start, report := measure(got, wanted, own, baseline=known, where=mask)))
            tell(math.prod(report.shape))
        return merge_reports(actual.layout.shape, parts) if parts[1:] else report

    return concluded(merged, tolerance, baseline is not None)

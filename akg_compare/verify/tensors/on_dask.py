"""`diff` on Dask arrays."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import dask
import dask.array as da
import numpy as np

from akg_compare.frontend.dispatch.blocks import on_one_thread
from akg_compare.frontend.dispatch.on_dask import lazy, taken
from akg_compare.verify.tensors.report import DiffReport, Index, merge_reports

T = TypeVar("T")


def diff(
    measure: Callable[..., DiffReport], actual: Any, expected: Any, *options: Any
) -> DiffReport:
    """Measure each pair of blocks where it lives, and merge the reports."""
    shape, offsets, pairs = _paired(actual, expected)
    reports = dask.compute(*(dask.delayed(on_one_thread)(measure, *n, *options) for n in pairs))
    return merge_reports(shape, zip(offsets, reports, strict=True))


def folded(
    measure: Callable[..., T], merge: Callable[[T, T], T], start: Index, actual: Any, expected: Any
) -> T:
    """Measure each offset and pair of blocks. Results merge as they come, so few are held."""
    _, offsets, pairs = _paired(actual, expected)
    parts = [
        dask.delayed(on_one_thread)(measure, tuple(map(operator.add, start, offset)), *pair)
        for offset, pair in zip(offsets, pairs, strict=True)
    ]
    while parts[1:]:
        odd = parts[-1:] if len(parts) % 2 else []
        parts = [*map(dask.delayed(merge), parts[::2], parts[1::2]), *odd]
    return dask.compute(*parts)[0]


def _paired(actual: Any, expected: Any) -> tuple[Index, Iterator[Index], Iterator[tuple[Any, Any]]]:
    """Return the shape, and the offset and the two delayed sides of each block."""
    actual, expected = lazy(taken(actual, "actual")), lazy(taken(expected, "expected"))
    axes = tuple(range(actual.ndim))
    _, (actual, expected) = da.core.unify_chunks(actual, axes, expected, axes)
    offsets = itertools.product(*(np.cumsum((0, *sizes[:-1])).tolist() for sizes in actual.chunks))
    pairs = zip(actual.to_delayed().flat, expected.to_delayed().flat, strict=True)
    return actual.shape, offsets, pairs

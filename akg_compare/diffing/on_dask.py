"""`diff` on Dask arrays."""

import itertools
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np

from akg_compare.diffing.report import DiffReport, merge_reports
from akg_compare.dispatch.blocks import on_one_thread
from akg_compare.dispatch.on_dask import lazy, taken


def diff(
    measure: Callable[..., DiffReport], actual: Any, expected: Any, *options: Any
) -> DiffReport:
    """Measure each pair of blocks where it lives, and merge the reports."""
    actual, expected = lazy(taken(actual, "actual")), lazy(taken(expected, "expected"))
    axes = tuple(range(actual.ndim))
    _, (actual, expected) = da.core.unify_chunks(actual, axes, expected, axes)
    offsets = itertools.product(*(np.cumsum((0, *sizes[:-1])).tolist() for sizes in actual.chunks))
    pairs = zip(actual.to_delayed().flat, expected.to_delayed().flat, strict=True)
    reports = dask.compute(*(dask.delayed(on_one_thread)(measure, *n, *options) for n in pairs))
    return merge_reports(actual.shape, zip(offsets, reports, strict=True))

"""Running a function on each chunk of two columns or Dask arrays, and merging its results."""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from akg_compare.forks import no_fork
from akg_compare.frontend.dispatch import pieces
from akg_compare.frontend.tracing import Array
from akg_compare.interop.adapter import Place
from akg_compare.interop.columns.column import Column
from akg_compare.interop.kinds import place_of

T = TypeVar("T")
# Takes the index of a block's first element, and its two sides.
OnBlock = Callable[[tuple[int, ...], Array, Array], T]

# Dask merges this many results in one task, so that few are held at once.
_FAN_IN = 16


def fold_blocks(run: OnBlock[T], merge: Callable[[T, T], T], one: Array, other: Array) -> T | None:
    """Return the merged results of the chunks of two operands, or None if they are in one piece."""
    columns = [each for each in (one, other) if isinstance(each, Column)]
    if any(each.chunks[1:] for each in columns) and (bounds := pieces.bounds_of(columns)):
        results = (run(ends[:1], _cut(one, *ends), _cut(other, *ends)) for ends in bounds)
        return functools.reduce(merge, results)
    is_lazy = not columns and place_of(one, other) is Place.DASK
    return _on_dask(run, merge, one, other) if is_lazy else None


def _cut(value: Array, start: int, stop: int) -> Array:
    is_column = isinstance(value, Column)
    return Column([value.cut(start, stop)], value.meaning) if is_column else value[start:stop]


def _on_dask(run: OnBlock[T], merge: Callable[[T, T], T], one: Array, other: Array) -> T:
    with no_fork:
        import dask
        import dask.array as da

        from akg_compare.frontend.dispatch.blocks import on_one_thread
        from akg_compare.frontend.dispatch.on_dask import lazy, taken

    one, other = lazy(taken(one, "actual")), lazy(taken(other, "expected"))
    axes = tuple(range(one.ndim))
    _, (one, other) = da.core.unify_chunks(one, axes, other, axes)
    starts = itertools.product(*(np.cumsum((0, *sizes[:-1])).tolist() for sizes in one.chunks))
    blocks = zip(starts, one.to_delayed().flat, other.to_delayed().flat, strict=True)
    tasks = [dask.delayed(on_one_thread)(run, *block) for block in blocks]
    while len(tasks) > _FAN_IN:
        groups = (tasks[at : at + _FAN_IN] for at in range(0, len(tasks), _FAN_IN))
        tasks = [dask.delayed(functools.reduce)(merge, group) for group in groups]
    return functools.reduce(merge, dask.compute(*tasks))

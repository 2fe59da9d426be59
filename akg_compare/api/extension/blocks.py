"""Running a function on each chunk of two columns or Dask arrays, and merging its results."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from akg_compare.forks import no_fork
from akg_compare.frontend.dispatch import pieces
from akg_compare.frontend.tracing import Array
from akg_compare.interop.adapter import Place
from akg_compare.interop.columns.column import Column
from akg_compare.interop.kinds import place_of

T = TypeVar("T")
# Takes the index of a block's first element, and each operand's part.
OnBlock = Callable[..., T]

# Dask merges this many results in one task, so that few are held at once.
_FAN_IN = 16


def fold_blocks(
    run: OnBlock[T], merge: Callable[[T, T], T], named: Mapping[str, Array]
) -> T | None:
    """Return the merged results of the chunks of some operands, or None if they are in one piece.

    Each has the leading axes of the first, of the same size or of 1.
    """
    operands = [*named.values()]
    columns = [each for each in operands if isinstance(each, Column)]
    whole = [each for each in columns if each.shape == operands[0].shape]
    if any(each.chunks[1:] for each in whole) and (bounds := pieces.bounds_of(whole)):
        results = (run(ends[:1], *(_cut(each, *ends) for each in operands)) for ends in bounds)
        return functools.reduce(merge, results)
    is_lazy = not columns and place_of(*operands) is Place.DASK
    return _on_dask(run, merge, named) if is_lazy else None


def _cut(value: Array, start: int, stop: int) -> Array:
    if value.shape in ((), (1,)):
        return value
    is_column = isinstance(value, Column)
    return Column([value.cut(start, stop)], value.meaning) if is_column else value[start:stop]


def _on_dask(run: OnBlock[T], merge: Callable[[T, T], T], named: Mapping[str, Array]) -> T:
    with no_fork:
        import dask
        import dask.array as da

        from akg_compare.frontend.dispatch.blocks import on_one_thread
        from akg_compare.frontend.dispatch.on_dask import lazy, taken

    arrays = [lazy(taken(each, name)) for name, each in named.items()]
    axes = tuple(range(arrays[0].ndim))
    _, arrays = da.core.unify_chunks(*(n for each in arrays for n in (each, axes[: each.ndim])))
    chunks, counts = arrays[0].chunks, arrays[0].numblocks
    starts = itertools.product(*(np.cumsum((0, *sizes[:-1])).tolist() for sizes in chunks))
    grids = (
        each.to_delayed().reshape((*each.numblocks, *[1] * len(axes))[: len(axes)])
        for each in arrays
    )
    blocks = zip(starts, *(np.broadcast_to(each, counts).flat for each in grids), strict=True)
    tasks = [dask.delayed(on_one_thread)(run, *block) for block in blocks]
    while len(tasks) > _FAN_IN:
        groups = (tasks[at : at + _FAN_IN] for at in range(0, len(tasks), _FAN_IN))
        tasks = [dask.delayed(functools.reduce)(merge, group) for group in groups]
    return functools.reduce(merge, dask.compute(*tasks))

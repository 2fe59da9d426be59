"""The keys at some ranks of a whole Dask array, a few of their bits in each pass over its blocks.

A round counts the next bits of the keys that start as an answer does. So its memory and the number
of rounds depend on the number of ranks and the keys' width, and never on the data.
"""

import functools
from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from akg_compare.errors import DomainError
from akg_compare.frontend.dispatch.blocks import BlockTask, added, on_block
from akg_compare.frontend.dispatch.dask_views import DaskArray
from akg_compare.frontend.dispatch.reloading import ROUND, Key, in_later_pass
from akg_compare.ir import lookups
from akg_compare.ir.aggregates import Over
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import lowest
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import dim

# The bits of a round: fewer for many ranks, so that all their counts take about 2**20 bins.
_MOST_BITS, _FEWEST_BITS, _ALL_BITS = 16, 4, 20
_MERGED_AT_ONCE = 4


class _Known(NamedTuple):
    """The first bits of the answers, unsigned."""

    # Each once, in order, and how many keys start so.
    prefixes: np.ndarray
    counts: np.ndarray
    # For each answer: which is its own, and its rank among those keys.
    slots: np.ndarray
    ranks: np.ndarray


def ranked(keys: DaskArray, ranks: DaskArray) -> DaskArray:
    """Return the keys that would stand at these ranks if all were sorted."""
    width, listed = 8 * keys.itemsize, ranks.ravel().rechunk(-1)
    most = min(max(_ALL_BITS - (listed.size - 1).bit_length(), _FEWEST_BITS), _MOST_BITS)
    none, token = np.zeros(1, f"u{keys.itemsize}"), tokenize(keys, listed)
    left, known = width, listed
    while left:
        is_first = left == width
        left -= (bits := min(_MOST_BITS if is_first else most, left))
        task = on_block(functools.partial(_count, left, bits, is_first), keys, none)
        # The first round needs the ranks only at its end, so it shares a pass with their count.
        blocks = keys if is_first else in_later_pass([keys, known])[0]
        count, before = functools.partial(_counted, task), (known.name, 0)
        name, graph = f"counts{left}-{token}", dict[Key, object]()
        for block in flatten(blocks.__dask_keys__()):
            graph[name, len(graph)] = (task, block, none) if is_first else (count, block, before)
        level = [*graph]
        while len(level) > 1:
            groups = [level[n : n + _MERGED_AT_ONCE] for n in range(0, len(level), _MERGED_AT_ONCE)]
            level = [(name, len(graph) + n) for n in range(len(groups))]
            graph |= {key: (added, 0, *group) for key, group in zip(level, groups, strict=True)}
        counts = HighLevelGraph.from_collections(name, graph, [blocks, known])
        step = functools.partial(_narrowed, bits, none.dtype)
        own = f"{ROUND}{left}-{token}"
        layers = {**counts.layers, own: {(own, 0): (step, before, *level)}}
        whole = HighLevelGraph(layers, {**counts.dependencies, own: {name, known.name}})
        known = da.Array(whole, own, listed.chunks, meta=listed._meta)
    answers = known.map_blocks(_answers, keys.dtype, meta=np.empty(0, keys.dtype))
    return answers.reshape(ranks.shape)


def _count(left: int, bits: int, is_first: bool, keys: Node, prefixes: Node) -> Node:
    """Count the bits above the `left` lowest, with bins for each prefix."""
    top = (keys ^ lowest(keys.dtype)).bitcast(prefixes.dtype).apply(Op.SHIFT_RIGHT, left)
    index, over = (top & (1 << bits) - 1).cast("int32"), Over((*range(keys.rank),), False)
    if not is_first:
        prefix = top.apply(Op.SHIFT_RIGHT, bits)
        slot = lookups.searchsorted(prefixes, prefix)
        over = over._replace(where=lookups.searchsorted(prefixes, prefix, "right") > slot)
        index += slot.cast("int32") * (1 << bits)
    return lookups.bins_below(sizes.times(dim(sizes.of_argument(1, 0)), 1 << bits), index, over)


def _counted(task: BlockTask, block: np.ndarray, known: _Known) -> np.ndarray:
    return task(block, known.prefixes)


def _narrowed(bits: int, dtype: np.dtype, known: _Known | np.ndarray, counts: np.ndarray) -> _Known:
    """Find the bin of each rank. The first round is given just the ranks."""
    totals = counts.reshape(-1, 1 << bits).sum(1)
    if isinstance(known, np.ndarray):
        ranks = np.maximum(np.minimum(known, totals - 1), 0)
        known = _Known(np.zeros(1, dtype), totals, np.zeros_like(ranks), ranks)
    if not np.array_equal(totals, known.counts):
        raise DomainError(
            "the blocks of a Dask array were not the same when they were loaded again, so it has "
            "no quantiles; seed what is random in it, or call .persist() first"
        )
    ends = counts.cumsum()
    places = (totals.cumsum() - totals)[known.slots] + known.ranks
    # With no keys at all, the answer is the highest.
    bins = np.minimum(ends.searchsorted(places, "right"), len(counts) - 1)
    found, slots = np.unique(bins, return_inverse=True)
    longer = known.prefixes[found >> bits].astype(np.uint64) << np.uint64(bits)
    prefixes = (longer | (found % (1 << bits)).astype(np.uint64)).astype(dtype)
    return _Known(prefixes, counts[found], slots, places - ends[bins] + counts[bins])


def _answers(known: _Known, dtype: np.dtype) -> np.ndarray:
    return known.prefixes[known.slots].view(dtype) ^ dtype.type(np.iinfo(dtype).min)

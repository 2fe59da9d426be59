"""Steps on Dask arrays that take blocks one after another, and so keep NumPy's order."""

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from akg_compare.frontend.dispatch.blocks import BlockTask, on_block
from akg_compare.frontend.dispatch.dask_views import DaskArray
from akg_compare.ir import lookups
from akg_compare.ir.faults import MAX_BINS
from akg_compare.ir.nodes import Node, literal, position, select
from akg_compare.ir.reductions import reduce

# How many blocks may be ready ahead of a chain, and after how long with no step it has stalled.
_AHEAD, _STALLED_SECONDS = 2, 0.05
_Key = tuple[str | int, ...]
_Graph = dict[_Key, object]


class _Pace:
    """Keeps Dask's idle threads from loading the whole array while a chain works through it.

    They wait only as long as the chain moves on in another thread, so no order can deadlock.
    """

    def __init__(self) -> None:
        self._moved = threading.Condition()
        self._at, self._thread, self._until = 0, 0, 0.0

    def wait(self, at: int) -> None:
        with self._moved:
            while at > self._at + _AHEAD and self._thread != threading.get_ident():
                if time.monotonic() > self._until:
                    break
                self._moved.wait(_STALLED_SECONDS)

    @contextlib.contextmanager
    def step(self, at: int) -> Iterator[None]:
        with self._moved:
            self._at, self._thread, self._until = at, threading.get_ident(), math.inf
            self._moved.notify_all()
        try:
            yield
        finally:
            self._until = time.monotonic() + _STALLED_SECONDS


@functools.lru_cache(maxsize=1024)
def _pace(_chain: str, _process: int) -> _Pace:
    return _Pace()


def _admitted(chain: str, at: int, *blocks: np.ndarray) -> list[np.ndarray]:
    _pace(chain, os.getpid()).wait(at)
    return [*blocks]


def _stepped(
    run: Callable[..., np.ndarray], chain: str, at: int, state: object, blocks: list[np.ndarray]
) -> np.ndarray:
    with _pace(chain, os.getpid()).step(at):
        return run(state, *blocks)


def _link(
    key: _Key, axis: int, run: Callable[..., np.ndarray], state: object, blocks: Sequence[_Key]
) -> _Graph:
    """Return the tasks that make `key` of a state and blocks. Its chain lies along `axis`."""
    chain, at = str((*key[: axis + 1], *key[axis + 2 :])), key[axis + 1]
    ready = (f"ready-{key[0]}", *key[1:])
    return {ready: (_admitted, chain, at, *blocks), key: (_stepped, run, chain, at, state, ready)}


def _array(name: str, graph: _Graph, like: DaskArray, *inputs: DaskArray) -> DaskArray:
    layers = HighLevelGraph.from_collections(name, graph, inputs)
    return da.Array(layers, name, like.chunks, meta=np.empty((0,) * like.ndim, like.dtype))


def scanned(ufunc: str, array: DaskArray, axis: int) -> DaskArray:
    """Return the running totals along an axis. Each block starts from the last row before it."""

    def scan(block: Node, head: Node) -> Node:
        return lookups.running(ufunc, select(position(block, [axis]) > 0, block, head), axis)

    run = functools.partial(_scan, on_block(scan, array, array), axis)
    name, graph = f"accumulate-{tokenize(ufunc, array, axis)}", _Graph()
    for index in np.ndindex(array.numblocks):
        before = (*index[:axis], index[axis] - 1, *index[axis + 1 :])
        carry = (f"carry-{name}", *before) if index[axis] else None
        graph |= _link((name, *index), axis, run, carry, [(array.name, *index)])
        graph[f"carry-{name}", *index] = (_last_row, axis, carry, (name, *index))
    return _array(name, graph, array, array)


def _scan(task: BlockTask, axis: int, carry: np.ndarray | None, block: np.ndarray) -> np.ndarray:
    if not block.size:
        return block
    head = block.take([0], axis)
    if carry is not None:
        head = task(np.concatenate([carry, head], axis), carry).take([1], axis)
    return task(block, head)


def _last_row(axis: int, carry: np.ndarray | None, totals: np.ndarray) -> np.ndarray | None:
    return totals.take([-1], axis) if totals.size else carry


def scattered(
    ufunc: str, base: DaskArray, index: DaskArray, values: DaskArray, assigns: bool, grows: bool
) -> DaskArray:
    """Return `base`, flat, after each value has updated its index, in C order.

    A base that `grows` is zeros whose length the indices decide, so the chain cannot wait for it.
    """
    base, index, values = (n if n.ndim == 1 else n.ravel() for n in (base, index, values))
    if base.npartitions > 1 and index.npartitions > 1:
        # Each block of one meets every block of the other, so the smaller is held anyway.
        if base.size <= index.size:
            base = base.rechunk(-1)
        elif index.size > 0:
            index, values = index.rechunk(-1), values.rechunk(-1)

    def scatter(own: Node, start: Node, at: Node, given: Node) -> Node:
        # An index outside this block of the base changes nothing.
        target = at - start
        source = literal(-1, "int64") if assigns else target
        return lookups.in_order(ufunc, target, source, given, own)

    task = on_block(scatter, base, np.array(0), index, values)
    highest = on_block(functools.partial(reduce, "_highest"), index) if grows else None
    name, graph = f"scatter-{tokenize(ufunc, base, index, values, assigns)}", _Graph()
    for part, start in enumerate(np.cumsum([0, *base.chunks[0][:-1]])):
        run = functools.partial(_scatter, task, highest, np.array(start))
        state: object = np.zeros(0, base.dtype) if grows else (base.name, part)
        for at in range(index.npartitions):
            key = (f"step-{name}", part, at)
            graph |= _link(key, 1, run, state, [(index.name, at), (values.name, at)])
            state = key
        graph[name, part] = (_as_long_as, state, (base.name, part)) if grows else state
    return _array(name, graph, base, base, index, values)


def _scatter(
    task: BlockTask,
    highest: BlockTask | None,
    start: np.ndarray,
    base: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    # Past the limit, the task that finds the whole length raises.
    if highest and len(base) <= (most := int(highest(index))) < MAX_BINS:
        base = np.pad(base, (0, most + 1 - len(base)))
    return task(base, start, index, values) if base.size else base


def _as_long_as(totals: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    return np.pad(totals, (0, len(zeros) - len(totals)))

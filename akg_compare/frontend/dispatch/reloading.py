"""Loads a Dask array's blocks anew for a later pass. Dask would hold them until then.

Dask's own `bind` does not rename the keys inside its newer tasks, such as those of a rechunk.
"""

import graphlib
from collections.abc import Hashable, Iterator, Sequence

import dask.array as da
import dask.core
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from akg_compare.frontend.dispatch.dask_views import DaskArray
from akg_compare.ir.operands import Operand

# What follows a layer whose name starts so belongs to a later pass.
ROUND = "akg-compare-round"
Key = str | tuple[str | int, ...]


class _Replay:
    """Runs a task of any form on the values of its inputs, which now have other keys."""

    def __init__(self, key: Key, task: object, inputs: Sequence[Key]) -> None:
        self.key, self.task, self.inputs = key, task, inputs

    def __call__(self, *values: object) -> object:
        given = dict(zip(self.inputs, values, strict=False))
        return dask.core.get({self.key: self.task}, [self.key], given)[0]


def in_later_pass(values: Sequence[Operand]) -> list[Operand]:
    """Return the values. If one needs a round's result, no block is loaded before that is known."""
    arrays = [each for each in values if isinstance(each, da.Array)]
    if not any(str(name).startswith(ROUND) for each in arrays for name in each.dask.layers):
        return [*values]
    graph = HighLevelGraph.merge(*(each.dask for each in arrays))
    awaited = dict(_totals(graph))
    for each in (each for each in arrays if each.npartitions == 1):
        awaited |= dict.fromkeys(dask.core.flatten(each.__dask_keys__()), *each.__dask_layers__())
    split = {id(each) for each in arrays if each.npartitions > 1}
    return [_reloaded(n, graph, awaited) if id(n) in split else n for n in values]


def _totals(graph: HighLevelGraph) -> Iterator[tuple[Key, Hashable]]:
    """Yield each lone block that several feed, with its layer."""
    fed = set[Hashable]()
    for name in graphlib.TopologicalSorter(graph.dependencies).static_order():
        keys, is_fed = graph.layers[name].get_output_keys(), graph.dependencies[name] & fed
        if is_fed and len(keys) == 1:
            yield next(iter(keys)), name
        if is_fed or len(keys) > 1:
            fed.add(name)


def _reloaded(array: DaskArray, graph: HighLevelGraph, totals: dict[Key, Hashable]) -> DaskArray:
    """Copy the tasks that make an array's blocks, to run after `totals`. Data is not copied."""
    awaited = sorted(totals, key=str)
    suffix = f"-{tokenize(awaited)}"
    if array.name.endswith(suffix):
        return array
    tasks, layer_of = dict[Key, object](), {**totals}
    for name in graph.cull_layers(array.__dask_layers__()).layers:
        tasks |= (own := dict(graph.layers[name]))
        layer_of |= dict.fromkeys(own, name)

    def renamed(key: Key) -> Key:
        return key + suffix if isinstance(key, str) else (f"{key[0]}{suffix}", *key[1:])

    blocks = [*dask.core.flatten(array.__dask_keys__())]
    pending, copied, kept = [*blocks], dict[Key, list[Key]](), {*awaited}
    while pending:
        if (key := pending.pop()) in copied or key in kept:
            continue
        inputs = [*dask.core.get_dependencies(tasks, key)]
        # A block that was persisted on a cluster is its own input.
        is_data = key in inputs or not (inputs or dask.core.istask(tasks[key]))
        is_copy = str(key if isinstance(key, str) else key[0]).endswith(suffix)
        # An input that is in no graph is data on a cluster.
        if is_data or is_copy or key in totals or not all(map(tasks.__contains__, inputs)):
            kept.add(key)
        else:
            copied[key] = inputs
            pending += inputs
    gate = f"wait{suffix}"
    made: dict[Key, object] = {gate: (len, awaited)} | {renamed(key): key for key in blocks}
    for key, inputs in copied.items():
        given = [renamed(each) if each in copied else each for each in inputs]
        made[renamed(key)] = _Replay(key, tasks[key], inputs), *given, *[gate] * (given == inputs)
    name = array.name + suffix
    needs = {**graph.dependencies, name: {layer_of[key] for key in kept}}
    whole = HighLevelGraph({**graph.layers, name: made}, needs).cull_layers([name])
    return da.Array(whole, name, array.chunks, meta=array._meta)

"""The tasks of a Dask graph, each of which runs a program on blocks in memory."""

import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from akg_compare.frontend.dispatch.runner import Runner
from akg_compare.interop import kinds
from akg_compare.ir.nodes import Node, Nodes
from akg_compare.ir.operands import Operand, argument, kind_of
from akg_compare.ir.program import Program, finish
from akg_compare.ir.reductions import reduce
from akg_compare.runtime import _native

T = TypeVar("T")


class BlockTask:
    """Runs a program on one block of each argument that it uses. It pickles as plain data."""

    def __init__(self, program: Program, used: tuple[int, ...]) -> None:
        self.program, self.used = program, used

    def __dask_tokenize__(self) -> str:
        return repr(self.program)

    def __call__(self, *blocks: Operand) -> np.ndarray:
        operands: list[Operand] = [False] * len(self.program.names)
        for position, block in zip(self.used, blocks, strict=True):
            operands[position] = kinds.take(block, self.program.names[position])
        return on_one_thread(_runner(repr(self.program), self.program).on_host, None, operands)


@functools.lru_cache(maxsize=64)
def _runner(_text: str, program: Program) -> Runner:
    # The text tells apart constants that compare equal, such as 0.0 and -0.0.
    return Runner(program, len(program.results) > 1)


def on_one_thread(function: Callable[..., T], *arguments: object) -> T:
    """Dask runs a block on each core already."""
    before = _native.limit_threads(1)
    try:
        return function(*arguments)
    finally:
        _native.limit_threads(before)


def on_block(rule: Callable[..., Node | Nodes], *models: Operand) -> BlockTask:
    """Return the task that applies a rule to blocks of these dtypes and ranks."""
    node = rule(*(argument(position, kind_of(each)) for position, each in enumerate(models)))
    nodes = node if isinstance(node, tuple) else (node,)
    return BlockTask(finish(nodes, ["a block"] * len(models)), tuple(range(len(models))))


def added(least: int, *counts: np.ndarray) -> np.ndarray:
    """Add up the bins of several blocks, each as long as its own highest value needs."""
    stacked = np.zeros((len(counts), max(least, *map(len, counts))), np.int64)
    for row, each in zip(stacked, counts, strict=True):
        row[: len(each)] = each
    return on_block(lambda rows: reduce("sum", rows, (0,)), stacked)(stacked)

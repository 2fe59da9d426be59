"""Operators, fused functions and `diff` on Dask arrays: one kernel for each block."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np

from akg_compare import dtypes
from akg_compare.api import reductions
from akg_compare.diffing.report import DiffReport, merge_reports
from akg_compare.dispatch import function as dispatch
from akg_compare.dispatch.host import CompilingHostRunner
from akg_compare.errors import DTypeError, ShapeError
from akg_compare.interop import arrays
from akg_compare.ir import nodes
from akg_compare.ir.nodes import REDUCTIONS, Node
from akg_compare.ir.program import Program, finish
from akg_compare.plan import passes
from akg_compare.runtime import _native
from akg_compare.shapes.spec import Spec
from akg_compare.trace import specs

_MERGE = {"any": da.any, "all": da.all, "count": da.sum}


def apply(function: dispatch.Function, options: Any, out: Any, operands: Sequence[Any]) -> Any:
    """Return lazy Dask arrays of the results."""
    if out is not None:
        raise DTypeError("out= cannot take a lazy result; use dask.array.store on it")
    names = list(function.names(options, len(operands)))
    values = [_taken(each, name) for each, name in zip(operands, names, strict=True)]
    results = function.trace(options, [_argument(*each) for each in enumerate(values)])
    names += ["a captured array"] * len(results.captured)
    values += [_taken(each, "a captured array") for each in results.captured]
    passes.resolve(finish(results.nodes, names), [np.shape(each) for each in values])
    graph = _Graph(values, names)
    lazy = tuple(graph.array(graph.without_reductions(node)) for node in results.nodes)
    return results.pack(lazy)


def diff(
    measure: Callable[..., DiffReport], actual: Any, expected: Any, *options: Any
) -> DiffReport:
    """Measure each pair of blocks where it lives, and merge the reports."""
    actual, expected = _taken(actual, "actual"), _taken(expected, "expected")
    axes = tuple(range(actual.ndim))
    _, (actual, expected) = da.core.unify_chunks(_lazy(actual), axes, _lazy(expected), axes)
    starts = [np.cumsum((0, *sizes)).tolist() for sizes in actual.chunks]
    offsets = [
        tuple(start[at] for start, at in zip(starts, block, strict=True))
        for block in np.ndindex(actual.numblocks)
    ]
    pairs = zip(actual.to_delayed().flat, expected.to_delayed().flat, strict=True)
    reports = dask.compute(
        *(dask.delayed(_on_one_thread)(measure, *pair, *options) for pair in pairs)
    )
    return merge_reports(actual.shape, zip(offsets, reports, strict=True))


class _Graph:
    """Turns nodes into Dask arrays. A reduction becomes an argument of whatever uses it."""

    def __init__(self, values: list[Any], names: list[str]) -> None:
        self.values, self.names = values, names
        self._rewritten: dict[Node, Node] = {}

    def without_reductions(self, root: Node) -> Node:
        pending = [root]
        while pending:
            node = pending[-1]
            # Operands of other shapes are never compared, and may not even broadcast.
            needs = node.operands[1:] if node.op == "if_same_shape" else node.operands
            if node.op == "if_same_shape" and all(each in self._rewritten for each in needs):
                shapes = {self._infer(self._rewritten[each]).shape for each in needs}
                needs = node.operands[:1] if len(shapes) == 1 else ()
            if waiting := [each for each in needs if each not in self._rewritten]:
                pending += waiting
            elif pending.pop() not in self._rewritten:
                self._rewritten[node] = self._rewrite(
                    node, tuple(self._rewritten[each] for each in needs)
                )
        return self._rewritten[root]

    def array(self, node: Node) -> Any:
        """Return the lazy value of a node with no reduction under it."""
        if node.op == "argument" and not node.is_weak:
            return _lazy(self.values[node.detail])
        return self._blockwise(node, node, {})

    def _rewrite(self, node: Node, operands: tuple[Node, ...]) -> Node:
        if node.op == "if_same_shape":
            return operands[0] if operands else nodes.literal(0, "bool")
        if node.op not in REDUCTIONS:
            return Node(node.op, operands, node.dtype, node.detail, node.rank)
        (mask,), (axes, keepdims) = operands, node.detail
        if node.op == "packbits":
            value = _packed(self.array(mask))
        else:
            each_block = self._blockwise(
                mask, nodes.reduction(node.op, mask, axes, True), dict.fromkeys(axes, 1)
            )
            value = _MERGE[node.op](each_block, axis=axes, keepdims=keepdims)
        self.values.append(value)
        self.names.append(f"the result of {node.op}")
        return _argument(len(self.values) - 1, value)

    def _infer(self, node: Node) -> Any:
        inputs = [Spec(v.shape, v.dtype) if hasattr(v, "shape") else v for v in self.values]
        return specs.inferred(finish([node], self.names), inputs)[0]

    def _blockwise(self, swept: Node, result: Node, shrunk: dict[int, int]) -> Any:
        """Run `result` on each block of the shape of `swept`, given the inputs that feed it."""
        spec = self._infer(swept)
        program = finish([result], self.names)
        used = sorted({term.detail for term in program.terms if term.op == "argument"})
        feeds = [spec.input_axes(axis) for axis in range(spec.ndim)]
        arguments: list[Any] = []
        for position in used:
            value = self.values[position]
            if not hasattr(value, "shape"):
                arguments += [value, None]
                continue
            # Every block gets the whole of an axis that feeds none, which has size 1.
            fed = {inputs[position]: axis for axis, inputs in enumerate(feeds)}
            index = tuple(fed.get(own, own + spec.ndim - value.ndim) for own in range(value.ndim))
            arguments += [_lazy(value), index]
        dtype = dtypes.to_numpy(program.terms[program.results[0]].dtype)
        run = _Block(program, tuple(used))
        meta = np.empty((0,) * spec.ndim, dtype)
        return da.blockwise(
            run,
            tuple(range(spec.ndim)),
            *arguments,
            dtype=dtype,
            meta=meta,
            adjust_chunks=shrunk,
            token="akg-compare",
        )


class _Block:
    """Runs a program on one block of each argument that it uses. It pickles as plain data."""

    def __init__(self, program: Program, used: tuple[int, ...]) -> None:
        self.program, self.used = program, used

    def __dask_tokenize__(self) -> str:
        return repr(self.program)

    def __call__(self, *blocks: Any) -> Any:
        operands: list[Any] = [False] * len(self.program.names)
        for position, block in zip(self.used, blocks, strict=True):
            operands[position] = arrays.take(block, self.program.names[position])
        return _on_one_thread(_runner(repr(self.program), self.program).run, None, operands)


@functools.lru_cache(maxsize=64)
def _runner(_text: str, program: Program) -> CompilingHostRunner:
    # The text tells apart constants that compare equal, such as 0.0 and -0.0.
    return CompilingHostRunner(program, False, dispatch.build)


def _on_one_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Dask runs a block on each core already."""
    before = _native.limit_threads(1)
    try:
        return function(*arguments)
    finally:
        _native.limit_threads(before)


def _packed(mask: Any) -> Any:
    if not mask.size:
        return da.zeros(0, dtype=np.uint8)
    flat = mask.ravel()
    step = max(8, -(-max(flat.chunks[0]) // 8) * 8)
    flat = flat.rechunk(step)
    chunks = (tuple(-(-size // 8) for size in flat.chunks[0]),)
    pack = functools.partial(_on_one_thread, reductions.packbits)
    return flat.map_blocks(pack, chunks=chunks, dtype=np.uint8, meta=np.empty(0, np.uint8))


def _taken(value: Any, name: str) -> Any:
    if not dispatch.is_dask(value):
        return arrays.take(value, name)
    if any(map(math.isnan, value.shape)):
        raise ShapeError(
            f"{name} has blocks of unknown size; call .compute_chunk_sizes() on it first"
        )
    arrays.take(value._meta, name)
    return value


def _lazy(value: Any) -> Any:
    # With no name, Dask does not read the whole array to hash it.
    return value if dispatch.is_dask(value) else da.from_array(value, chunks=-1, name=False)


def _argument(position: int, value: Any) -> Node:
    if type(value) in dtypes.WEAK_TYPES:
        return nodes.argument(position, dtypes.WEAK_TYPES[type(value)], 0)
    return nodes.argument(position, dtypes.name_of(value.dtype), value.ndim)

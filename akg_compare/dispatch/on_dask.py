"""Operators and fused functions on Dask arrays: one kernel for each block."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np

from akg_compare import dtypes
from akg_compare.dispatch.runner import Runner
from akg_compare.errors import ShapeError
from akg_compare.interop import kinds
from akg_compare.interop.adapter import Place
from akg_compare.ir import inference
from akg_compare.ir.nodes import Node, literal
from akg_compare.ir.operands import argument, kind_of
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.program import Program, finish
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.runtime import _native
from akg_compare.shapes.spec import Spec


def apply(
    trace: Callable[[list[Node]], Any], operands: Sequence[Any], names: Sequence[str], captured: str
) -> Any:
    """Return lazy Dask arrays of the results. `captured` names the arrays that the trace adds."""
    values = list(map(taken, operands, names))
    results = trace([argument(position, kind_of(each)) for position, each in enumerate(values)])
    names = [*names, *[captured] * len(results.captured)]
    values += [taken(each, captured) for each in results.captured]
    inference.resolve(finish(results.nodes, names), [np.shape(each) for each in values])
    graph = _Graph(values, names)
    return results.pack([graph.array(graph.without_reductions(node)) for node in results.nodes])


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
            needs = node.operands[1:] if node.op is Op.IF_SAME_SHAPE else node.operands
            if node.op is Op.IF_SAME_SHAPE and all(each in self._rewritten for each in needs):
                shapes = {self._infer(self._rewritten[each]).shape for each in needs}
                needs = node.operands[:1] if len(shapes) == 1 else ()
            if waiting := [each for each in needs if each not in self._rewritten]:
                pending += waiting
            elif pending.pop() not in self._rewritten:
                operands = tuple(self._rewritten[each] for each in needs)
                self._rewritten[node] = self._rewrite(node, operands)
        return self._rewritten[root]

    def array(self, node: Node) -> Any:
        """Return the lazy value of a node with no reduction under it."""
        if node.op is Op.ARGUMENT and isinstance(node.detail, int) and not node.is_weak:
            return lazy(self.values[node.detail])
        return self._blockwise(node, node, {})

    def _rewrite(self, node: Node, operands: tuple[Node, ...]) -> Node:
        if node.op is Op.IF_SAME_SHAPE:
            return operands[0] if operands else literal(0, "bool")
        if not isinstance(node.detail, Reduce):
            return Node(node.op, operands, node.dtype, node.detail, node.rank)
        (operand,), (name, axes, keepdims) = operands, node.detail
        if REDUCTIONS[name].form is Form.BITS:
            value = _packed(self.array(operand), name)
        else:
            totals = Node(Op.REDUCE, operands, node.dtype, Reduce(name, axes, True), operand.rank)
            value = self._blockwise(operand, totals, dict.fromkeys(axes, 1))
            if axes:
                # Each block has its totals already, so the first step has nothing to do.
                merge, meta = functools.partial(_reduced, name, node.dtype), value._meta
                value = da.reduction(value, _same, merge, axes, keepdims, value.dtype, meta=meta)
        self.values.append(value)
        self.names.append(f"the result of {name}")
        return argument(len(self.values) - 1, kind_of(value))

    def _infer(self, node: Node) -> Any:
        inputs = [Spec(v.shape, v.dtype) if hasattr(v, "shape") else v for v in self.values]
        return inference.inferred(finish([node], self.names), inputs)[0]

    def _blockwise(self, swept: Node, result: Node, shrunk: dict[int, int]) -> Any:
        """Run `result` on each block of the shape of `swept`, given the inputs that feed it."""
        spec = self._infer(swept)
        program = finish([result], self.names)
        used = sorted({term.place for term in program.terms if term.op is Op.ARGUMENT})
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
            arguments += [lazy(value), index]
        dtype = dtypes.to_numpy(program.terms[program.results[0]].dtype)
        run, axes = Block(program, tuple(used)), tuple(range(spec.ndim))
        meta = np.empty((0,) * spec.ndim, dtype)
        output = {"dtype": dtype, "meta": meta, "adjust_chunks": shrunk}
        return da.blockwise(run, axes, *arguments, token="akg-compare", **output)


class Block:
    """Runs a program on one block of each argument that it uses. It pickles as plain data."""

    def __init__(self, program: Program, used: tuple[int, ...]) -> None:
        self.program, self.used = program, used

    def __dask_tokenize__(self) -> str:
        return repr(self.program)

    def __call__(self, *blocks: Any) -> Any:
        operands: list[Any] = [False] * len(self.program.names)
        for position, block in zip(self.used, blocks, strict=True):
            operands[position] = kinds.take(block, self.program.names[position])
        return on_one_thread(_runner(repr(self.program), self.program).on_host, None, operands)


@functools.lru_cache(maxsize=64)
def _runner(_text: str, program: Program) -> Runner:
    # The text tells apart constants that compare equal, such as 0.0 and -0.0.
    return Runner(program)


def on_one_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Dask runs a block on each core already."""
    before = _native.limit_threads(1)
    try:
        return function(*arguments)
    finally:
        _native.limit_threads(before)


def _same(totals: Any, **_: Any) -> Any:
    return totals


def _reduced(name: str, to: str, block: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
    """Apply a reduction's own reducer to a block, such as the totals of other blocks."""
    reduce = Reduce(name, tuple(sorted(axis)), keepdims)
    node = Node(Op.REDUCE, (argument(0, kind_of(block)),), to, reduce)
    return Block(finish([node], ["a block"]), (0,))(block)


def _packed(mask: Any, name: str) -> Any:
    if not mask.size:
        return da.zeros(0, dtype=np.uint8)
    flat = mask.ravel()
    step = max(8, -(-max(flat.chunks[0]) // 8) * 8)
    flat = flat.rechunk(step)
    chunks = (tuple(-(-size // 8) for size in flat.chunks[0]),)
    pack = functools.partial(_reduced, name, "uint8", axis=(0,), keepdims=False)
    return flat.map_blocks(pack, chunks=chunks, dtype=np.uint8, meta=np.empty(0, np.uint8))


def taken(value: Any, name: str) -> Any:
    if kinds.place_of(value) is not Place.DASK:
        return kinds.take(value, name)
    if any(map(math.isnan, value.shape)):
        fix = "call .compute_chunk_sizes() on it first"
        raise ShapeError(f"{name} has blocks of unknown size; {fix}")
    kinds.take(value._meta, name)
    return value


def lazy(value: Any) -> Any:
    # With no name, Dask does not read the whole array to hash it.
    return value if isinstance(value, da.Array) else da.from_array(value, chunks=-1, name=False)

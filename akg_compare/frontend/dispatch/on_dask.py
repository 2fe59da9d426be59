"""Operators and fused functions on Dask arrays: one kernel for each block."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import dask
import dask.array as da
import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError
from akg_compare.frontend.dispatch import chains, dask_views, moments, rounds
from akg_compare.frontend.dispatch.blocks import BlockTask, added, on_block
from akg_compare.frontend.dispatch.dask_views import DaskArray
from akg_compare.frontend.dispatch.reloading import in_later_pass
from akg_compare.interop import kinds
from akg_compare.interop.adapter import Place
from akg_compare.ir import aggregates, arithmetic, faults, inference, lookups, scans, selections
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import (
    Node,
    Nodes,
    checked,
    constant,
    expand,
    in_order,
    literal,
    parts,
    post_order,
    select,
    spread,
    together,
)
from akg_compare.ir.operands import Operand, argument, kind_of
from akg_compare.ir.ops import SHAPING, Fault, Op, Reduce
from akg_compare.ir.plan.layout import dense_strides
from akg_compare.ir.program import finish
from akg_compare.ir.reductions import REDUCTIONS, Form, reduce, reduction, row_of, ufunc_of
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.axes import Inferred
from akg_compare.ir.shapes.dims import Dim, dim
from akg_compare.ir.shapes.spec import Spec
from akg_compare.ir.shapes.views import Permuted

_MERGED_AT_ONCE = 8
_TOKEN = "akg-compare"


def apply(
    trace: Callable[..., Any], operands: Sequence[Operand], names: Sequence[str], captured: str
) -> object:
    """Return lazy Dask arrays of the results. `captured` names the arrays that the trace adds."""
    values = list(map(taken, operands, names))
    nodes = [argument(position, kind_of(each)) for position, each in enumerate(values)]
    results = trace(nodes, [np.shape(each) for each in values])
    names = [*names, *[captured] * len(results.captured)]
    values += [taken(each, captured) for each in results.captured]
    inference.resolve(finish(results.nodes, names), [np.shape(each) for each in values])
    graph = _Graph(values, names, results.nodes)
    return results.pack([graph.array(graph.elementwise(node)) for node in results.nodes])


class _Graph:
    """Turns nodes into Dask arrays. What is not elementwise becomes an argument of its users."""

    def __init__(self, values: list[Operand], names: list[str], results: Sequence[Node]) -> None:
        self.values, self.names = values, names
        self._rewritten: dict[Node, Node] = {}
        self._tables: set[int] = set()
        # Blocks of unknown size line up if the same mask has cut them from the same chunks.
        self._cuts: dict[int, int] = {}
        self._masks: dict[int, tuple[Node, tuple[int, ...]]] = {}
        hiding = (
            n
            for n in in_order(results)
            if n.op in (Op.WHERE, Op.VIEW) or selections.as_selection(n)
        )
        self._may_be_left_out = {*in_order(each for node in hiding for each in node.operands)}
        self._variances = {n: own for n in in_order(results) if (own := _as_variance(n))}
        self._sizes = sizes.of_arguments(map(np.shape, values))

    def elementwise(self, root: Node) -> Node:
        for node, needs in post_order(root, self._needs, self._rewritten):
            operands = tuple(self._rewritten[each] for each in needs)
            is_deferred = node in self._may_be_left_out and _passes_faults_on(node)
            rewrite = self._with_masks if is_deferred else self._rewrite
            rewrite = self._deviations if node in self._variances else rewrite
            self._rewritten[node] = rewrite(node, operands)
        return self._rewritten[root]

    def _needs(self, node: Node) -> Nodes:
        if node in self._variances:
            return self._variances[node]
        if (row := row_of(node)) and row.form is Form.ORDERED:
            (values, target, _), base = node.operands[0].operands, node.operands[1:]
            return (values, target, *base) if base else (values,)
        if node.op is not Op.IF_SAME_SHAPE:
            return tuple(selections.as_selection(node) or node.operands)
        # Operands of other shapes are never compared, and may not even broadcast.
        if any(each not in self._rewritten for each in node.operands[1:]):
            return node.operands[1:]
        shapes = {self._infer(self._rewritten[each]).shape for each in node.operands[1:]}
        return node.operands[:1] if len(shapes) == 1 else ()

    def array(self, node: Node) -> DaskArray:
        """Return the lazy value of an elementwise node."""
        if node.op is Op.ARGUMENT and isinstance(node.detail, int) and not node.is_weak:
            return lazy(self.values[node.detail])
        return self._blockwise(node, node, {}) if self._lines_up(node) else self._whole(node)

    def _with_masks(self, node: Node, operands: Nodes) -> Node:
        """Rewrite a step whose tasks must not raise, as a later step may leave its faults out."""
        rebuilt = node.with_operands(operands)
        spoiled = {fault: faults.spoiled([rebuilt], fault) for fault in Fault}
        masks = {
            n: own[rebuilt] for n, (own, sure) in spoiled.items() if rebuilt in own and not sure
        }
        made = self._rewrite(node, faults.unchecked(rebuilt, masks).operands)
        for fault, mask in masks.items():
            made = checked(made, self.elementwise(faults.unchecked(mask, masks)), fault)
        return made

    def _rewrite(self, node: Node, operands: Nodes) -> Node:
        if node.op is Op.IF_SAME_SHAPE:
            return operands[0] if operands else literal(0, "bool")
        rebuilt, detail = node.with_operands(operands), node.detail
        if node.op in SHAPING:
            rebuilt.detail = sizes.substituted(detail, self._sizes)
            return self._shaped(rebuilt)
        if node.op is Op.MASKED:
            return operands[0]
        if node.op is Op.EXPAND:
            ends = (..., *[None] * (node.rank - operands[0].rank))
            return self._argument(self.array(operands[0])[ends])
        if node.op is Op.TABLE:
            self._tables.add(len(self.values))
            whole = self._argument(self.array(operands[0]))
            return Node(node.op, (whole,), node.dtype, rank=0)
        if node.op is Op.RANGE:
            return self._argument(da.arange(detail, dtype=np.int64))
        if node.op is Op.POSITION and self._has_sizes(operands[0]):
            return self._position(operands[0], cast("tuple[int, ...]", detail))
        if node.op is Op.LOOKUP and detail == "take":
            return self._taken(node) or rebuilt
        if not (isinstance(detail, Reduce) and (row := row_of(node))):
            return rebuilt
        if row.form is Form.RUNS:
            fix = "use dask.array.topk and argtopk, or call it on each block with map_blocks"
            raise DTypeError(f"topk does not take a Dask array, whose lines are in pieces; {fix}")
        if row.form is Form.SELECTION:
            return self._selected(*operands)
        if row.form is Form.ORDERED:
            ordered = self._scattered if operands[1:] else self._scanned
            return ordered(node, ufunc_of(detail.name), *operands)
        has_blocks = self._has_sizes if row.form is Form.BITS else self._lines_up
        if row.form is Form.RANKED and len(detail.axes) + 1 < node.rank:
            has_blocks = self._has_sizes
        if row.form is Form.SET or not has_blocks(operands[0]):
            return self._argument(self._whole(rebuilt))
        if row.form is Form.BITS:
            return self._argument(_packed(self.array(operands[0])))
        if row.form is Form.BINS:
            return self._argument(self._bins(*operands))
        of_blocks = self._ranked if row.form is Form.RANKED else self._totals
        total = of_blocks(operands[0], node.dtype, detail)
        if row.needs_elements and not self._has_sizes(operands[0]):
            some = reduce("any", spread(literal(1, "bool"), operands[0]), *detail[1:])
            return checked(total, ~self.elementwise(some), Fault.EMPTY)
        return total

    def _deviations(self, node: Node, operands: Nodes) -> Node:
        (values, *where), how = operands, cast("Reduce", node.detail)
        if not (self._has_sizes(together(*operands)) and self.array(values).size):
            del self._variances[node]
            return self.elementwise(node)
        kept = self.array(spread(where[0], values)) if where else None
        arrays = (self.array(widen(arithmetic.as_number(each))) for each in parts(values))
        found = (self._argument(moments.deviations(each, kept, *how[1:])) for each in arrays)
        return functools.reduce(Node.__add__, found)

    def _scanned(self, node: Node, ufunc: str, values: Node) -> Node:
        program = finish([node], self.names)
        axis = scans.axis_of(program.terms, program.terms[program.results[0]])
        return self._argument(chains.scanned(ufunc, self.array(values), axis), values)

    def _scattered(self, node: Node, ufunc: str, values: Node, target: Node, base: Node) -> Node:
        _, own, source = node.operands[0].operands
        assigns, words = source is not own, together(values, target)
        # The zeros that a weighted `bincount` starts from.
        start, like = base.operands if base.op is Op.SPREAD else (base, base)
        is_zero = start.op is Op.SCALAR and repr(start.operands[0].detail) in ("0", "0.0")
        grows = is_zero and like.rank == 1 and not self._has_sizes(like)
        if self._has_sizes(words) or (words.rank == 1 and self._lines_up(words)):
            whole = self.array(base)
            if whole.size > 0 or (grows and whole.npartitions == 1):
                given, index = (
                    self._blockwise(words, spread(n, words), {}) for n in words.operands
                )
                flat = chains.scattered(ufunc, whole, index, given, assigns, grows)
                return self._argument(flat if whole.ndim == 1 else flat.reshape(whole.shape))
        words = together(values, target, literal(-1, "int64") if assigns else target)
        return self._argument(self._whole(node.with_operands((words, base))))

    def _taken(self, lookup: Node) -> Node | None:
        """Return `x[indices]` as Dask's own step, or None if every block should get all of `x`."""
        (source,), index = lookup.operands[0].operands, lookup.operands[1]
        spanning, trailing = index, 0
        if [n.op for n in (index, *index.operands)] == [Op.ADD, Op.MULTIPLY, Op.POSITION]:
            # Whole rows are spelled as a flat index for each of their elements.
            (rows, _), (row,) = (each.operands for each in index.operands)
            if row.op is Op.BLANK and rows.op is source.op is Op.VIEW:
                spanning, trailing = rows, row.rank
                (source,), (index,) = source.operands, rows.operands
        if not all(self._has_sizes(self._rewritten[n]) for n in (source, index)):
            return None
        array = self.array(self._rewritten[source])
        count = math.prod(array.shape[: array.ndim - trailing])
        if array.npartitions == 1 or not array.size:
            return None
        at = faults.unchecked(self._rewritten[index], [*Fault]).maximum(0).minimum(count - 1)
        indices = self.array(at)
        is_known = not any(isinstance(self.values[n], da.Array) for n in self._used(index))
        if not indices.size or not (is_known or indices.size < count):
            return None
        flat = indices.ravel().compute(scheduler="sync") if is_known else indices.ravel()
        shape = array.shape[array.ndim - trailing :]
        found = self._argument(array.reshape(count, *shape)[flat].reshape(indices.shape + shape))
        # The index is there for its faults.
        return select(self._rewritten[spanning] >= 0, found, found)

    def _shaped(self, node: Node) -> Node:
        detail: Any = node.detail
        if node.op is Op.SIZE:
            return convert(constant(detail), "int64")
        if node.op is Op.BLANK:
            return self._argument(da.zeros(detail, dtype=dtypes.to_numpy(node.dtype)))
        arrays = [*map(self.array, node.operands)]
        if isinstance(detail, Permuted):
            return self._argument(dask_views.viewed(detail, *arrays), *node.operands)
        unknown = {axis % n.ndim for n in arrays for axis in _unknown_axes(n)}
        free = {detail} if node.op is Op.JOINED else set()
        if unknown - free or not all(each.size for each in arrays):
            return self._argument(self._whole(node))
        if node.op is Op.JOINED:
            return self._argument(da.concatenate(arrays, detail))
        return self._argument(
            (dask_views.patched if arrays[1:] else dask_views.viewed)(detail, *arrays)
        )

    def _argument(self, value: Operand, like: Node | None = None) -> Node:
        """`like` has the same blocks along the axis of unknown size, if there is one."""
        if like and len(_unknown_axes(value)) == 1 and self._lines_up(like):
            self._cuts[len(self.values)] = next(iter(self._unknown(like)))[0]
        self.values.append(value)
        self.names.append(f"a step on {self.names[0]}")
        return argument(len(self.values) - 1, kind_of(value))

    def _position(self, like: Node, axes: tuple[int, ...]) -> Node:
        model, index = self.array(like), literal(0, "int64")
        strides = dense_strides([model.shape[axis] for axis in axes], range(len(axes)))
        for axis, stride in zip(axes, strides, strict=True):
            steps = da.arange(model.shape[axis], chunks=(model.chunks[axis],), dtype=np.int64)
            along = self._argument(steps[(..., *[None] * (like.rank - axis - 1))])
            index = index + along * convert(constant(stride), "int64")
        return spread(index, like)

    def _totals(self, operand: Node, dtype: str, how: Reduce) -> Node:
        consume, merge, finalize, own_dtype = REDUCTIONS[how.name].aggregate
        wide, shrunk = own_dtype or dtype, dict.fromkeys(how.axes, 1)
        words = consume(how._replace(keepdims=True), wide, operand)
        state, *more = (self._blockwise(operand, each, shrunk) for each in words)
        if more:
            # Dask's tree takes one array, so the merge is a graph of its own.
            total = merge(how, wide, *map(self._argument, (state, *more)))
            return finalize(self.elementwise(total), dtype)
        if how.axes:
            # Each block has its state already, so the first step has nothing to do.
            task = functools.partial(_reduced, how.name, wide)
            state = da.reduction(state, _same, task, *how[1:], state.dtype, meta=state._meta)
        return finalize(self._argument(state), dtype)

    def _ranked(self, operand: Node, dtype: str, how: Reduce) -> Node:
        """One line takes several passes over its blocks. Several are each made one block."""
        keys, ranks = (
            self._blockwise(operand.operands[0], operand.operands[0], {}),
            self.array(operand.operands[1]),
        )
        axes = [axis - 1 for axis in how.axes]
        if any(keys.numblocks[axis] > 1 for axis in axes):
            others = (size for axis, size in enumerate(keys.shape) if axis not in axes)
            if all(size == 1 for size in (*others, *ranks.shape[1:])) and ranks.size > 0:
                return self._argument(rounds.ranked(keys, ranks))
            keys = keys.rechunk({n: -1 if n in axes else "auto" for n in range(keys.ndim)})
        words = together(self._argument(keys), self._argument(ranks))
        made = reduction(how.name, words, dtype, *how[1:])
        return self._argument(self._blockwise(words, made, dict.fromkeys(how.axes, 1)))

    def _selected(self, values: Node, mask: Node) -> Node:
        if any(each.op is Op.CHECKED for each in in_order([values])):
            is_kept = self.elementwise(expand(mask, values.rank))
            values = arithmetic.where(is_kept, values, literal(0, "bool"))
        has_blocks = mask.rank and self._has_sizes(values) and self._has_sizes(mask)
        if values.rank == mask.rank == 1 and self._unknown(values) and self._unknown(mask):
            has_blocks = self._lines_up(together(values, mask))
        if not (has_blocks and (rows := self.array(values)).size):
            return self._argument(self._whole(selections.filter(values, mask)))
        # In C order, a block's rows follow those of the last only if it is whole on the other axes.
        chunks = {0: "auto"} | dict.fromkeys(range(1, mask.rank), -1) if mask.rank > 1 else {}
        rows, kept = (each.rechunk(chunks) for each in in_later_pass([rows, self.array(mask)]))
        run, axes = on_block(selections.filter, rows, kept), tuple(range(rows.ndim))
        cut = da.core.unify_chunks(rows, axes, kept, axes[: mask.rank], warn=False)[0][0]
        self._masks[len(self.values)] = mask, cut
        self._cuts[len(self.values)] = next(
            at for at, n in self._masks.items() if n[1] == cut and selections.are_same(n[0], mask)
        )
        own = (0, *axes[mask.rank :])
        output = {"meta": np.empty((0,) * len(own), rows.dtype), "concatenate": True}
        output["adjust_chunks"] = {0: lambda _: math.nan}
        made = da.blockwise(run, own, rows, axes, kept, axes[: mask.rank], token=_TOKEN, **output)
        return self._argument(made)

    def _bins(self, index: Node, length: Node) -> DaskArray:
        blocks = self.array(index)
        count = on_block(lambda x: lookups.bincount(x, constant(0), x >= 0), blocks)
        counts = [dask.delayed(count)(n) for n in blocks.to_delayed(optimize_graph=False).flat]
        while len(counts) > _MERGED_AT_ONCE:
            starts = range(0, len(counts), _MERGED_AT_ONCE)
            counts = [dask.delayed(added)(0, *counts[n : n + _MERGED_AT_ONCE]) for n in starts]
        total = dask.delayed(added)(_gathered(self.array(length)), *counts)
        return da.from_delayed(total, (math.nan,), np.int64, np.empty(0, np.int64))

    def _infer(self, node: Node) -> Inferred:
        def spec(position: int, value: Operand) -> Spec:
            cut, unknown = self._cuts.get(position, position), itertools.count()
            shape = [dim(f"size{cut}_{next(unknown)}") if math.isnan(n) else n for n in value.shape]
            return Spec(shape, value.dtype)

        inputs = [
            spec(*each) if hasattr(each[1], "shape") else each[1] for each in enumerate(self.values)
        ]
        return inference.inferred(finish([node], self.names), inputs)[0]

    def _has_sizes(self, node: Node) -> bool:
        """Say whether the blocks under a node have known sizes."""
        return not self._unknown(node)

    def _unknown(self, node: Node) -> set[tuple[int, tuple[int, ...]]]:
        """Return the cut and the axes of each kind of blocks of unknown size under a node."""
        used = (each for each in self._used(node) if each not in self._tables)
        return {(self._cuts.get(n, n), own) for n in used if (own := _unknown_axes(self.values[n]))}

    def _lines_up(self, node: Node) -> bool:
        """Say whether an elementwise node can be worked out block by block."""
        if len(unknown := self._unknown(node)) != 1:
            return not unknown
        used = (np.shape(self.values[n]) for n in self._used(node) if n not in self._tables)
        met = (own[axis] for own in used for axis in next(iter(unknown))[1] if -axis <= len(own))
        has_positions = any(each.op is Op.POSITION for each in in_order([node]))
        return not has_positions and all(size == 1 or math.isnan(size) for size in met)

    def _used(self, node: Node) -> tuple[int, ...]:
        terms = finish([node], self.names).terms
        return tuple(sorted({term.place for term in terms if term.op is Op.ARGUMENT}))

    def _whole(self, node: Node) -> DaskArray:
        """Run a node as one task, on all the blocks of its inputs."""
        spec, used = self._infer(node), self._used(node)
        task = dask.delayed(BlockTask(finish([node], self.names), used))(
            *(_gathered(self.values[n]) for n in used)
        )
        shape = tuple(math.nan if isinstance(size, Dim) else size for size in spec.shape)
        meta = np.empty((0,) * spec.ndim, dtypes.to_numpy(spec.dtype))
        return da.from_delayed(task, shape, meta.dtype, meta)

    def _blockwise(self, swept: Node, result: Node, shrunk: dict[int, int]) -> DaskArray:
        """Run `result` on each block of the shape of `swept`, given the inputs that feed it."""
        spec, program, used = self._infer(swept), finish([result], self.names), self._used(result)
        feeds = [spec.input_axes(axis) for axis in range(spec.ndim)]
        arguments: list[Operand] = []
        values = in_later_pass([self.values[position] for position in used])
        for position, value in zip(used, values, strict=True):
            if not hasattr(value, "shape"):
                arguments += [value, None]
                continue
            # Every block gets the whole of an axis that feeds none: a table, or one of size 1.
            fed = {inputs[position]: axis for axis, inputs in enumerate(feeds)}
            shift = -1 - position if position in self._tables else spec.ndim - value.ndim
            arguments += [
                lazy(value),
                tuple(fed.get(own, own + shift) for own in range(value.ndim)),
            ]
        dtype = dtypes.to_numpy(program.terms[program.results[0]].dtype)
        meta, axes = np.empty((0,) * spec.ndim, dtype), tuple(range(spec.ndim))
        output = {"dtype": dtype, "meta": meta, "adjust_chunks": shrunk, "concatenate": True}
        return da.blockwise(BlockTask(program, used), axes, *arguments, token=_TOKEN, **output)


def _as_variance(node: Node) -> Nodes:
    """Return the operand of a variance and any `where`. Only two passes can leave a fault out."""
    found = aggregates.as_deviations(node)
    if not found or any(each.op is Op.CHECKED for each in in_order([node])):
        return ()
    return (found[0],) if found[1].where is None else (found[0], found[1].where)


def _gathered(value: Operand) -> Operand:
    """A graph that was optimised apart would load its blocks again for each of its users."""
    if not isinstance(value, da.Array):
        return value
    blocks = value.to_delayed(optimize_graph=False)
    return blocks.item() if blocks.size == 1 else dask.delayed(np.block)(blocks.tolist())


def _unknown_axes(value: Operand) -> tuple[int, ...]:
    """They count from the end, as broadcasting does."""
    shape = np.shape(value)
    return tuple(axis - len(shape) for axis, size in enumerate(shape) if math.isnan(size))


def _passes_faults_on(node: Node) -> bool:
    """Say whether a step gets tasks of its own, and a fault reaches only some of its elements."""
    row = row_of(node)
    return node.op in (Op.VIEW, Op.EXPAND) or bool(row and row.form is Form.TOTALS)


def _same(totals: np.ndarray, **_: object) -> np.ndarray:
    return totals


def _reduced(
    name: str, to: str, block: np.ndarray, axis: tuple[int, ...], keepdims: bool
) -> np.ndarray:
    """Merge a block of other blocks' states."""
    how = Reduce(name, tuple(sorted(axis)), keepdims)
    return on_block(functools.partial(REDUCTIONS[name].aggregate.merge, how, to), block)(block)


def _packed(mask: DaskArray) -> DaskArray:
    if not mask.size:
        return da.zeros(0, dtype=np.uint8)
    flat = mask.ravel()
    step = max(8, -(-max(flat.chunks[0]) // 8) * 8)
    flat = flat.rechunk(step)
    chunks = (tuple(-(-size // 8) for size in flat.chunks[0]),)
    pack = on_block(functools.partial(reduce, "packbits"), flat)
    return flat.map_blocks(pack, chunks=chunks, dtype=np.uint8, meta=np.empty(0, np.uint8))


def taken(value: Operand, name: str) -> Operand:
    if kinds.place_of(value) is not Place.DASK:
        # A graph outlives the call, and torch may move or free a tensor's memory meanwhile.
        array = kinds.take(value, name)
        return array.copy() if kinds.TORCH.recognises(value) else array
    if not isinstance(value := kinds.DASK.readable(value, name), da.core.Array):
        # Those arrays lack most of what the graphs here are built with.
        raise DTypeError(
            f"{name} is a Dask array made with array.query-planning on, which is not supported; "
            "turn that setting off before importing dask.array, or pass its .compute()"
        )
    if any(map(math.isnan, value.shape)):
        fix = "call .compute_chunk_sizes() on it first"
        raise ShapeError(f"{name} has blocks of unknown size; {fix}")
    if np.ma.isMaskedArray(value._meta):
        raise DTypeError(f"{name} is a masked Dask array; pass dask.array.ma.filled(x, value)")
    kinds.take(value._meta, name)
    return value


def lazy(value: Operand) -> DaskArray:
    # With no name, Dask does not read the whole array to hash it.
    return value if isinstance(value, da.Array) else da.from_array(value, chunks=-1, name=False)

"""Runs a program on columns that come in chunks, a piece of their rows at a time.

Totals are found for each piece, and then from those. What needs all the rows at once, such as a
view or a running total, gets the chunks joined.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.dispatch.function import CAPTURED, Function, Options, Results, Shapes
from akg_compare.interop.columns.column import Column, concatenated
from akg_compare.ir import selections
from akg_compare.ir.nodes import Node, Nodes, post_order
from akg_compare.ir.operands import Operand, argument
from akg_compare.ir.ops import SHAPING, Detail, Op, Reduce
from akg_compare.ir.reductions import Form, row_of
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.views import Indexed
from akg_compare.runtime import _native

# With fewer rows to a piece than this, the calls cost more than a copy.
FEWEST_ROWS = 4096
_NEEDS_ALL_ROWS = (*SHAPING, Detail, Op.TABLE, Op.RANGE, Op.EXPAND, Op.IF_SAME_SHAPE)


class Part(NamedTuple):
    """An operand that is one of the `arrays` of a column with several chunks."""

    column: Column
    number: int
    dtype: np.dtype
    shape: tuple[int, ...]


def operands_of(column: Column) -> list[Operand]:
    arrays = column.chunks[0].arrays()
    if len(column.chunks) == 1:
        return arrays
    return [
        Part(column, at, each.dtype, column.shape if each is arrays[-1] else each.shape)
        for at, each in enumerate(arrays)
    ]


def joined(operands: Sequence[Operand]) -> list[Operand]:
    """Return the operands with each column's chunks end to end."""
    whole = {id(n.column): n.column for n in operands if type(n) is Part}
    arrays = {key: column.joined().arrays() for key, column in whole.items()}
    return [arrays[id(n.column)][n.number] if type(n) is Part else n for n in operands]


def bounds_of(columns: Sequence[Column]) -> list[tuple[int, int]]:
    """Return the pieces that lie within one chunk of each column, or none if they are too short."""
    starts, (length,) = sorted({n for each in columns for n in each.starts}), columns[0].shape
    return [*itertools.pairwise([*starts, length])] if length >= FEWEST_ROWS * len(starts) else []


class _Stage(Function):
    def __init__(self, nodes: list[Node], names: Sequence[str]) -> None:
        super().__init__()
        self._nodes, self._names = nodes, names

    def names(self, options: Options, count: int) -> Sequence[str]:
        return [*self._names, *["a step"] * (count - len(self._names))]

    def trace(self, options: Options, operands: list[Node], shapes: Shapes) -> Results:
        return Results(self._nodes, len(self._nodes) > 1)

    def values(self, operands: Sequence[Operand], out: Operand = None) -> Sequence[Operand]:
        found = self.call(None, out, *operands)
        return found if len(self._nodes) > 1 else [found]


class _NeedsAllRowsError(Exception):
    pass


def _is_bitmap(node: Node) -> bool:
    return node.op is Op.LOOKUP and node.detail == "bit"


def _needs(node: Node) -> Nodes:
    return () if _is_bitmap(node) else tuple(selections.as_selection(node) or node.operands)


class _Split:
    """The stages of a program. After the operands come a piece's first row, the sizes, and then
    what the stages find: a total for each piece, or a result's rows."""

    def __init__(
        self, results: tuple[Node, ...], names: tuple[str, ...], cut: frozenset[int]
    ) -> None:
        self._cut, self._count = cut, len(names) + 1
        self._start = argument(len(names), ("int64", 0))
        self._made: dict[Node, Node] = {}
        # The nodes that have an element for each row, and how many stages must come before a node.
        self._of_rows: set[Node] = set()
        self._levels: dict[Node, int] = {}
        self.sizes: dict[int, Detail] = {}
        self._found: list[tuple[int, int, Node]] = []
        final = [self._result(self._rewritten(each)) for each in results]
        self.stages = []
        for level in sorted({level for level, _, _ in self._found}):
            own = [(slot, node) for at, slot, node in self._found if at == level]
            slots, nodes = [slot for slot, _ in own], [node for _, node in own]
            # A lone result with an element for each row is written in place.
            in_place = nodes[0].dtype if not nodes[1:] and nodes[0] in self._of_rows else None
            self.stages.append((slots, _Stage(nodes, names), in_place))
        gathered = {slot for _, slot, _ in self._found}
        self.slots = [
            cast("int", n.detail) if n.op is Op.ARGUMENT and n.detail in gathered else None
            for n in final
        ]
        rest = [node for node, slot in zip(final, self.slots, strict=True) if slot is None]
        self.last, self.count = rest and _Stage(rest, names), self._count

    def _rewritten(self, root: Node) -> Node:
        for node, needs in post_order(root, _needs, self._made):
            operands = tuple(self._made[each] for each in needs)
            self._made[node] = (
                self._bits(node) if _is_bitmap(node) else self._rewrite(node, operands)
            )
        return self._made[root]

    def _bits(self, node: Node) -> Node:
        """A bitmap is read at the piece's own positions, which are quickest."""
        data, index, offset = node.operands
        if index.operands[0].detail not in self._cut:
            raise _NeedsAllRowsError
        if data.operands[0].detail not in self._cut:
            offset = offset + self._start
        self._of_rows.add(made := node.with_operands((data, index, offset)))
        return made

    def _rewrite(self, node: Node, operands: tuple[Node, ...]) -> Node:
        level = max((self._levels.get(each, 0) for each in operands), default=0)
        if node.op is Op.SIZE:
            self.sizes[self._count] = node.detail
            return self._argument("int64", 0)
        has_rows = not self._of_rows.isdisjoint(operands)
        if node.op is Op.IF_SAME_SHAPE and self._of_rows.issuperset(operands[1:]):
            return operands[0]
        # Any other view may name a size, which a piece would take for its own.
        is_item = isinstance(node.detail, Indexed) and {*map(type, node.detail.items)} == {int}
        if node.op in (_NEEDS_ALL_ROWS if has_rows else () if is_item else SHAPING):
            raise _NeedsAllRowsError
        is_selection = selections.as_selection(node) is not None
        made = selections.filter(*operands) if is_selection else node.with_operands(operands)
        self._levels[made] = level
        if node.op is Op.ARGUMENT and node.detail in self._cut and node.rank:
            self._of_rows.add(made)
        if not has_rows:
            return made
        if node.rank > 1 or any(n.rank and n not in self._of_rows for n in operands):
            raise _NeedsAllRowsError
        if is_selection:
            return self._gathered(made, level)
        if node.op is Op.REDUCE:
            return self._total(made, level)
        made = made + self._start if node.op is Op.POSITION else made
        self._levels[made] = level
        self._of_rows.add(made)
        return made

    def _argument(self, dtype: str, rank: int) -> Node:
        self._count += 1
        return argument(self._count - 1, (dtype, rank))

    def _gathered(self, node: Node, level: int) -> Node:
        """Return an array of what a node gives for each piece, end to end."""
        self._found.append((level, self._count, node))
        self._levels[whole := self._argument(node.dtype, 1)] = level + 1
        return whole

    def _total(self, node: Node, level: int) -> Node:
        row, how = row_of(node), node.detail
        if not (row and row.form is Form.TOTALS and isinstance(how, Reduce)):
            raise _NeedsAllRowsError
        consume, merge, finalize, own_dtype = row.aggregate
        wide = own_dtype or node.dtype
        words = consume(how._replace(keepdims=False), wide, node.operands[0])
        states = [self._gathered(each, level) for each in words]
        total = finalize(merge(how, wide, *states), node.dtype)
        self._levels[total] = level + 1
        return total

    def _result(self, node: Node) -> Node:
        return self._gathered(node, self._levels.get(node, 0)) if node in self._of_rows else node


@functools.lru_cache(maxsize=256)
def _split(results: tuple[Node, ...], names: tuple[str, ...], cut: frozenset[int]) -> _Split | None:
    try:
        return _Split(results, names, cut)
    except _NeedsAllRowsError:
        return None


def run(
    results: Results, operands: Sequence[Operand], names: Sequence[str]
) -> list[Operand] | None:
    """Return a value for each of the results' nodes, or None if that takes the chunks joined."""
    columns = {id(n.column): n.column for n in operands if type(n) is Part}
    shape = next(iter(columns.values())).shape
    if any(each.shape != shape for each in columns.values()):
        return None
    operands = [*operands, *results.captured]
    names = [*names, *[CAPTURED] * len(results.captured)]
    cut = {at for at, n in enumerate(operands) if type(n) is Part or np.shape(n) == shape}
    bounds = bounds_of([*columns.values()])
    if not (split := bounds and _split(tuple(results.nodes), tuple(names), frozenset(cut))):
        return None
    values: list[Operand] = [*operands, *[False] * (split.count - len(operands))]
    known = sizes.of_arguments([getattr(each, "shape", ()) for each in operands])
    for slot, size in split.sizes.items():
        values[slot] = np.array(sizes.substituted(size, known))
    for slots, stage, in_place in split.stages:
        found, out = [], _native.empty(shape[0], dtypes.to_numpy(in_place)) if in_place else None
        for start, stop in bounds:
            arrays = {key: each.cut(start, stop).arrays() for key, each in columns.items()}
            piece = values.copy()
            for at in cut:
                own = values[at]
                piece[at] = (
                    arrays[id(own.column)][own.number] if type(own) is Part else own[start:stop]
                )
            piece[len(operands)] = np.array(start)
            found.append(stage.values(piece, None if out is None else out[start:stop]))
        for slot, parts in zip(slots, zip(*found, strict=True), strict=True):
            join = concatenated if parts[0].ndim else np.array
            values[slot] = out if in_place else join(parts)
    rest = [False if at in cut else each for at, each in enumerate(values)]
    last = iter(split.last.values(rest) if split.last else ())
    return [next(last) if slot is None else values[slot] for slot in split.slots]

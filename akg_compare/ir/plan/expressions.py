"""Extracts the expression of one kernel from a program.

Views cost nothing: they only change the indices at which the terms beneath them are read.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from akg_compare.ir import inference, ranks
from akg_compare.ir.inference import Shapes
from akg_compare.ir.nodes import Node, in_order
from akg_compare.ir.operands import argument
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.plan.layout import SHORT_AXIS
from akg_compare.ir.plan.writes import Write
from akg_compare.ir.program import Term
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import Dim, Shape, Size, SizeExpr, same_size
from akg_compare.ir.shapes.rules import MAX_RANK
from akg_compare.ir.shapes.views import Index, along

# For each axis of a term: its index, in terms of the axes of the pass.
#
# Where a reshape reads two axes as one, their indices also move along a negative axis, by steps
# that cancel if the one runs straight on into the other. An array's stride on it must be 0.
Axes = tuple[Index, ...]
_Use = tuple[int, Axes]


class Read(NamedTuple):
    """How a kernel takes an array: an element at a time (INPUT), or whole (TABLE).

    A POSITION has no array. It is the flat index among `axes`.
    """

    op: Op
    axes: Axes
    dtype: str

    @property
    def shape(self) -> Shape:
        """The shape that the array is broadcast to."""
        return tuple(index.size for index in self.axes)


class Sink(NamedTuple):
    """What a pass does with a term: reduce it by a row of the table, or else store it."""

    reduction: str | None
    term: int
    dtype: str


class Expression(NamedTuple):
    """What one kernel computes. Its INPUT, TABLE, POSITION, SCALAR and SIZE terms are numbered."""

    terms: tuple[Term, ...]
    sinks: tuple[Sink, ...]


class MustStore(Exception):
    """A pass cannot read through the term at this position."""

    def __init__(self, position: int) -> None:
        self.position = position


def reshape_of(axis: int) -> int:
    """Return the position of the reshape that a negative axis belongs to."""
    return ~axis // MAX_RANK


NO_ARRAY = -1
# These change only which element is meant.
_VIEWS = (Op.SPREAD, Op.MASKED, Op.EXPAND, Op.VIEW, Op.JOINED)
_LEAVES = (Op.SCALAR, Op.TABLE, Op.POSITION, Op.RANGE)


class KernelBody:
    """The expression that gives these writes. `array_of` numbers the terms that are stored.

    Reductions, and the terms that are `kept`, are read from there.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        shapes: Shapes,
        array_of: Mapping[int, int],
        kept: Collection[int],
        writes: Sequence[Write],
    ) -> None:
        self._terms, self._shapes, self._array_of = terms, shapes, array_of
        self._kept = set(kept).difference(each.end for each in writes if each.end == each.source)
        self._own: list[Term] = []
        # The ranks among the same keys share a network, whose nodes have these positions.
        self._networks: dict[tuple[int, ...], list[Node]] = {}
        self._sorted: dict[Node, int] = {}
        self.inputs: list[int] = []
        self.reads: list[Read] = []
        self.scalars: list[int] = []
        self.numbers: list[Size] = []
        # Pairs of symbolic sizes, of which the first must be 1 or the second.
        self.relations: list[tuple[Size, Size]] = []
        whole = tuple(along(*each) for each in enumerate(writes[0].shape))
        tops = [self._lined_up(each.source, whole) for each in writes]
        needs: dict[_Use, list[_Use]] = {}
        pending: list[_Use] = list(tops)
        while pending:
            if (use := pending.pop()) not in needs:
                pending += needs.setdefault(use, self._needs(*use))
        numbers: dict[_Use, int] = {}
        for use in sorted(needs, key=lambda use: use[0]):
            numbers[use] = self._take(*use, tuple(numbers[each] for each in needs[use]))
        pairs = zip(writes, map(numbers.__getitem__, tops), strict=True)
        sinks = (Sink(n.reduce and n.reduce.name, top, terms[n.end].dtype) for n, top in pairs)
        self.expression = Expression(tuple(self._own), tuple(sinks))

    def _is_stored(self, position: int) -> bool:
        return position in self._kept or self._terms[position].op in (Op.ARGUMENT, Op.REDUCE)

    def _needs(self, position: int, axes: Axes) -> list[_Use]:
        op, operands, _, detail = term = self._terms[position]
        if op in _LEAVES or self._is_stored(position):
            return []
        if op is Op.EXPAND:
            return [(operands[0], axes[: -term.place])]
        if op is Op.VIEW:
            return [(operands[0], self._through(position, self._fitted(position, axes)))]
        if op is Op.JOINED:
            return [self._piece(position, self._fitted(position, axes))]
        if op is not Op.UNROLLED:
            taken = operands[:1] if op in _VIEWS else operands
            return [self._lined_up(each, axes) for each in taken]
        assert isinstance(detail, Reduce)
        (axis,), source = detail.axes, self._terms[operands[0]]
        size, words = self._shapes[operands[0]][axis], source.operands
        before, after = axes[:axis], axes[axis + detail.keepdims :]
        fixed = ((*before, Index(at, (), size), *after) for at in range(size))
        if REDUCTIONS[detail.name].form is Form.RANKED:
            rank = self._lined_up(words[1], (*before, Index(0, (), 1), *after))
            return [*(self._lined_up(words[0], each) for each in fixed), rank]
        words = words if source.op is Op.TUPLE else operands
        return [self._lined_up(word, each) for each in fixed for word in words]

    def _lined_up(self, position: int, axes: Axes) -> _Use:
        return position, axes[len(axes) - len(self._shapes[position]) :]

    def _fitted(self, position: int, axes: Axes) -> Axes:
        """Return the indices into the term's own shape, which are 0 where that is broadcast."""
        fitted = []
        for index, own in zip(axes, self._shapes[position], strict=True):
            if not same_size(own, index.size):
                self.relations.append((own, index.size))
                factor = sizes.is_positive(sizes.minus(own, 1))
                index = Index(0, ((0, factor),), own).after([index])
            fitted.append(index)
        return tuple(fitted)

    def _through(self, position: int, axes: Axes) -> Axes:
        view = inference.mapped(self._terms[position], self._shapes)
        found = [index.after(axes) for index in view.source]
        for run in view.merged:
            for outer, inner in zip(run, run[1:], strict=False):  # noqa: RUF007
                seam = ~(position * MAX_RANK + outer)
                for axis, step in ((outer, 1), (inner, sizes.minus(0, found[inner].size))):
                    found[axis] = found[axis]._replace(moves=(*found[axis].moves, (seam, step)))
        return tuple(found)

    def _piece(self, position: int, axes: Axes) -> _Use:
        """Return the one operand of a join that a fixed index reads."""
        term = self._terms[position]
        axis, (at, moves, _) = term.place, axes[term.place]
        for each in term.operands if not moves else ():
            size = self._shapes[each][axis]
            if Dim in (type(at), type(size)):
                break
            if at < size:
                return each, (*axes[:axis], Index(at, (), size), *axes[axis + 1 :])
            at -= size
        raise MustStore(position)

    def _take(self, position: int, axes: Axes, operands: tuple[int, ...]) -> int:
        op, sources, dtype, detail = self._terms[position]
        if self._is_stored(position):
            return self._read(self._array(position), Read(Op.INPUT, axes, dtype))
        if op in _VIEWS:
            return operands[0]
        if op is Op.TABLE:
            return self._read(self._array(sources[0]), Read(op, (), dtype))
        if op in (Op.POSITION, Op.RANGE):
            own: Shape = detail if isinstance(detail, tuple) else (0,)
            fitted = self._fitted(position, axes)
            return self._position([fitted[n] for n in own], [axes[n] for n in own])
        if op is Op.BLANK:
            return self._add(Term(Op.LITERAL, (), dtype, 0))
        if op is Op.SIZE:
            return self._number(detail)
        if isinstance(detail, Reduce):
            return self._unrolled(detail, dtype, self._shapes[sources[0]][detail.axes[0]], operands)
        if op is Op.SCALAR:
            self.scalars.append(position)
            detail = len(self.scalars) - 1
        return self._add(Term(op, operands, dtype, detail))

    def _position(self, axes: Sequence[Index], given: Sequence[Index]) -> int:
        start: Size = 0
        for index in axes:
            start = sizes.plus(sizes.times(start, index.size), index.start)
        if given and not any(index.moves for index in given):
            if isinstance(start, int) and start < SHORT_AXIS:
                return self._add(Term(Op.LITERAL, (), "int64", start))
            return self._number(start)
        read = Read(Op.POSITION, tuple(index._replace(start=0) for index in axes), "int64")
        moving = self._read(NO_ARRAY, read)
        if same_size(start, 0):
            return moving
        return self._add(Term(Op.ADD, (moving, self._number(start)), "int64"))

    def _number(self, value: SizeExpr) -> int:
        self.numbers.append(value)
        return self._add(Term(Op.SIZE, (), "int64", len(self.numbers) - 1))

    def _array(self, position: int) -> int:
        term = self._terms[position]
        return term.place if term.op is Op.ARGUMENT else self._array_of[position]

    def _read(self, array: int, read: Read) -> int:
        self.inputs.append(array)
        self.reads.append(read)
        return self._add(Term(read.op, (), read.dtype, len(self.inputs) - 1))

    def _add(self, term: Term) -> int:
        self._own.append(term)
        return len(self._own) - 1

    def _unrolled(self, reduce: Reduce, dtype: str, size: int, operands: tuple[int, ...]) -> int:
        words = [argument(n, (self._own[n].dtype, 0)) for n in operands]
        known, row = dict(zip(words, operands, strict=True)), REDUCTIONS[reduce.name]
        if row.form is Form.RANKED:
            if (keys := operands[:-1]) not in self._networks:
                self._networks[keys] = ranks.by_network(words[:-1])
            self._sorted |= known
            return append_node(
                self._own, ranks.picked(self._networks[keys], words[-1]), self._sorted
            )
        width = len(words) // size
        elements = [tuple(words[at : at + width]) for at in range(0, len(words), width)]
        # A count for a network takes the lanes of its keys, and not twice as many vectors.
        is_narrow = reduce.name == "count" and reduce.keepdims
        return append_node(
            self._own, row.unrolled(elements, "int32" if is_narrow else dtype).cast(dtype), known
        )


def append_node(terms: list[Term], root: Node, positions: dict[Node, int]) -> int:
    """Append the terms of a node, and return its position. `positions` has the nodes there are."""
    for node in in_order([root]):
        if positions.setdefault(node, len(terms)) == len(terms):
            operands = tuple(positions[each] for each in node.operands)
            terms.append(Term(node.op, operands, node.dtype, node.detail))
    return positions[root]

"""Cuts the expression of one kernel out of a program."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from akg_compare.ir.inference import Shapes
from akg_compare.ir.nodes import Node, in_order
from akg_compare.ir.operands import argument
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.program import Term
from akg_compare.ir.reductions import REDUCTIONS


class Fixed(NamedTuple):
    """One index of a short axis that is written out, in place of a loop over its `size`."""

    at: int
    size: int


# For each axis of a term: the axis of the pass that runs along it, or the index that it keeps.
Axes = tuple[int | Fixed, ...]
_Use = tuple[int, Axes]


class Read(NamedTuple):
    """How a kernel takes an array: an element at a time (INPUT), or whole (TABLE).

    A POSITION has no array. It is the flat index among `axes`.
    """

    op: Op
    axes: Axes
    dtype: str


class Sink(NamedTuple):
    """What a pass does with a term: reduce it by a row of the table, or else store it."""

    reduction: str | None
    term: int
    dtype: str


class Expression(NamedTuple):
    """What one kernel computes. Its INPUT, TABLE, POSITION and SCALAR terms count its operands."""

    terms: tuple[Term, ...]
    sinks: tuple[Sink, ...]


NO_ARRAY = -1
# These change only which element is meant.
_VIEWS = (Op.SPREAD, Op.MASKED, Op.EXPAND)
_LEAVES = (Op.SCALAR, Op.REDUCE, Op.TABLE, Op.POSITION, Op.RANGE)


class Cut:
    """The expression that gives these terms. `array_of` numbers the terms that are stored."""

    def __init__(
        self, terms: Sequence[Term], shapes: Shapes, array_of: Mapping[int, int], ends: list[int]
    ) -> None:
        self._terms, self._shapes, self._array_of = terms, shapes, array_of
        self._own: list[Term] = []
        self.inputs: list[int] = []
        self.reads: list[Read] = []
        self.scalars: list[int] = []
        self.shape = shapes[source_of(terms, ends[0])]
        tops = [(source_of(terms, end), tuple(range(len(self.shape)))) for end in ends]
        needs: dict[_Use, list[_Use]] = {}
        pending: list[_Use] = list(tops)
        while pending:
            if (use := pending.pop()) not in needs:
                pending += needs.setdefault(use, self._needs(*use))
        numbers: dict[_Use, int] = {}
        for use in sorted(needs, key=lambda use: use[0]):
            numbers[use] = self._take(*use, tuple(numbers[each] for each in needs[use]))
        sinks = (_sink(terms[end], numbers[top]) for end, top in zip(ends, tops, strict=True))
        self.expression = Expression(tuple(self._own), tuple(sinks))

    def _needs(self, position: int, axes: Axes) -> list[_Use]:
        op, operands, _, detail = term = self._terms[position]
        if op is Op.EXPAND:
            return [(operands[0], axes[: -term.place])]
        if op is not Op.UNROLLED:
            taken = () if op in _LEAVES else operands[:1] if op in _VIEWS else operands
            return [self._lined_up(each, axes) for each in taken]
        assert isinstance(detail, Reduce)
        (axis,), source = detail.axes, self._terms[operands[0]]
        size, words = self._shapes[operands[0]][axis], source.operands
        along = ((*axes[:axis], Fixed(at, size), *axes[axis:]) for at in range(size))
        words = words if source.op is Op.TUPLE else operands
        return [self._lined_up(word, each) for each in along for word in words]

    def _lined_up(self, position: int, axes: Axes) -> _Use:
        return position, axes[len(axes) - len(self._shapes[position]) :]

    def _take(self, position: int, axes: Axes, operands: tuple[int, ...]) -> int:
        op, sources, dtype, detail = self._terms[position]
        if op in _VIEWS:
            return operands[0]
        if op in (Op.ARGUMENT, Op.REDUCE):
            return self._read(self._array(position), Read(Op.INPUT, axes, dtype))
        if op is Op.TABLE:
            return self._read(self._array(sources[0]), Read(op, (), dtype))
        if op in (Op.POSITION, Op.RANGE):
            own: Any = detail if op is Op.POSITION else (0,)
            axes = tuple(axes[each] for each in own)
            if axes and isinstance(axes[0], Fixed):
                return self._add(Term(Op.LITERAL, (), dtype, axes[0].at))
            return self._read(NO_ARRAY, Read(Op.POSITION, axes, dtype))
        if isinstance(detail, Reduce):
            return self._unrolled(detail, dtype, self._shapes[sources[0]][detail.axes[0]], operands)
        if op is Op.SCALAR:
            self.scalars.append(position)
            detail = len(self.scalars) - 1
        return self._add(Term(op, operands, dtype, detail))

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
        words, width = (
            [argument(n, (self._own[n].dtype, 0)) for n in operands],
            len(operands) // size,
        )
        elements = [tuple(words[at : at + width]) for at in range(0, len(words), width)]
        numbers: dict[Node, int] = dict(zip(words, operands, strict=True))
        for node in in_order([total := REDUCTIONS[reduce.name].unrolled(elements, dtype)]):
            if node not in numbers:
                taken = tuple(numbers[each] for each in node.operands)
                numbers[node] = self._add(Term(node.op, taken, node.dtype, node.detail))
        return numbers[total]


def source_of(terms: Sequence[Term], position: int) -> int:
    """Return the term that a pass sweeps in order to give this one."""
    return terms[position].operands[0] if terms[position].op is Op.REDUCE else position


def _sink(end: Term, term: int) -> Sink:
    is_reduced = end.op is Op.REDUCE and isinstance(end.detail, Reduce)
    return Sink(end.detail.name if is_reduced else None, term, end.dtype)  # type: ignore[union-attr]

"""Decides which terms are written out inside a pass, and which are stored between passes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from akg_compare.ir.inference import Shapes
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.plan.layout import SHORT_AXIS, SHORT_AXIS_FROM
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import Term, reachable
from akg_compare.ir.reductions import Form, row_of
from akg_compare.ir.shapes.dims import Dim, Shape, same_size, symbols_in
from akg_compare.ir.shapes.views import Reshaped

# A reduction is written out along an axis of up to this size, while the kernel stays short.
_UNROLLED_AXIS, _UNROLLED_TERMS = 8, 1000
# So is the network that sorts an axis of up to that size, if its keys take few terms.
NETWORK_AXIS, _NETWORK_TERMS = 32, 1500
# A step is computed anew for each view of it, until that would take this many loads; or
# under one view, as in many steps of `x + x[::-1]`, this many.
_REPEATED_LOADS, _MOST_LOADS = 48, 192
# A term is stored first if a step of at least so many elements repeats it so many times.
_REPEATED_FROM, _REPEATS = 1 << 16, 16
_NOT_ELEMENTWISE = (Op.TUPLE, Op.TABLE, Op.MASKED, Op.POSITION, Op.PATCHED, Op.JOINED)


def unroll(terms: list[Term], shapes: Shapes, needed: Sequence[int]) -> None:
    """Mark the reductions over a short axis, such as the coordinates of a point."""
    copies: dict[int, int] = {}
    rows = {position: row_of(terms[position]) for position in needed}
    # A program of masks alone keeps the kernels that its stored tuning records name.
    has_more = any(row.unrolls or row.form.is_scatter for row in rows.values() if row)
    has_more |= any(terms[position].op in (Op.VIEW, Op.JOINED) for position in needed)
    feeds = {each for position in needed for each in terms[position].operands if has_more}
    for count, (position, row) in enumerate(rows.items(), 1):
        term = terms[position]
        below = max((copies[each] for each in term.operands), default=1)
        copies[position] = 1 if row else below
        if not (row and isinstance(term.detail, Reduce)) or term.detail.keepdims:
            continue
        is_stack = terms[term.operands[0]].op is Op.JOINED
        if not (row.unrolls or (row.takes_mask and (position in feeds or is_stack))):
            continue
        shape, axes = shapes[term.operands[0]], term.detail.axes
        size = shape[axes[0]] if len(axes) == 1 < len(shape) else 1
        is_large = Dim in map(type, shape) or math.prod(shape) >= SHORT_AXIS_FROM
        is_short = isinstance(size, int) and 1 < size <= _UNROLLED_AXIS
        if is_large and is_short and count * below * size <= _UNROLLED_TERMS:
            terms[position], copies[position] = term._replace(op=Op.UNROLLED), below * size


def take_networks(terms: list[Term], shapes: Shapes, needed: Sequence[int]) -> None:
    """Mark the ranks along a short axis, and the counts along it from which they come."""
    for position in needed:
        if not ((row := row_of(terms[position])) and row.form is Form.RANKED):
            continue
        size, (pair,) = _length(terms[position], shapes), terms[position].operands
        keys, ranks = (reachable(terms, [each]) for each in terms[pair].operands)
        shape = shapes[pair][1:]
        is_large = Dim in map(type, shape) or math.prod(shape) >= SHORT_AXIS_FROM
        steps = _steps(terms, terms[pair].operands[0])
        # Vectors of longer rows than these would be gathered an element at a time.
        most = SHORT_AXIS if same_size(shape[-1], size) else NETWORK_AXIS
        if not (is_large and 1 < size <= most and steps * size <= _NETWORK_TERMS):
            continue
        terms[position] = terms[position]._replace(op=Op.UNROLLED)
        for each in set(ranks).difference(keys):
            term, own = terms[each], row_of(terms[each])
            if own and own.takes_mask and own.form is Form.TOTALS and _length(term, shapes) == size:
                terms[each] = term._replace(op=Op.UNROLLED)
            elif term.op is Op.SIZE and str(term.detail) == str(size):
                # LLVM can then drop the comparisons that a median does not need.
                terms[each] = term._replace(op=Op.LITERAL)


def _length(reduction: Term, shapes: Shapes) -> int:
    """Return the size of the one axis that is reduced, if that is fixed, or else 0."""
    assert isinstance(reduction.detail, Reduce)
    size, *others = [shapes[reduction.operands[0]][n] for n in reduction.detail.axes] or [0]
    return size if isinstance(size, int) and not others else 0


def _steps(terms: Sequence[Term], root: int) -> int:
    """Return about how many terms a kernel takes for one element of a term."""
    times = {root: 1}
    for position in range(root, -1, -1):
        op, operands, _, detail = terms[position]
        is_stored = op is Op.REDUCE or (isinstance(detail, Reduce) and detail.keepdims)
        for each in operands if position in times and not is_stored else ():
            own = times[position] * (_UNROLLED_AXIS if op is Op.UNROLLED else 1)
            times[each] = max(times.get(each, 0), own)
    return sum(times.values())


def take_lengths(terms: list[Term], shapes: Shapes, arguments: Sequence[Shape]) -> None:
    """Put a size in place of each count that the arguments' shapes alone decide."""
    for position, (_, operands, dtype, how) in enumerate(terms):
        if isinstance(how, Reduce) and how.name == "_length" and position in shapes:
            counted = tuple(shapes[operands[0]][axis] for axis in how.axes)
            if symbols_in([counted]) <= symbols_in(arguments):
                terms[position] = Term(Op.SIZE, (), dtype, math.prod(counted))


def take_dense_tables(terms: list[Term], views: Sequence[View]) -> None:
    """Let a lookup read an argument of several axes where it lies, if that has no gaps."""
    for position, term in enumerate(terms if views else ()):
        if term.op is Op.TABLE and isinstance(terms[term.operands[0]].detail, Reshaped):
            (source,) = terms[term.operands[0]].operands
            if terms[source].op is Op.ARGUMENT and views[terms[source].place].is_dense:
                terms[position] = term._replace(operands=(source,))


def to_keep(
    terms: Sequence[Term],
    shapes: Shapes,
    needed: Sequence[int],
    results: Sequence[int],
    on_gpu: bool,
) -> set[int]:
    """Return the terms that are stored whatever the strides: joins aside, which may need no array.

    Those are patched arrays, the steps under many views, such as a stencil of a stencil, and those
    that broadcasting repeats. A GPU keeps those in registers instead.
    """
    uses = Counter([*results, *(each for position in needed for each in terms[position].operands)])
    viewers = Counter(terms[n].operands[0] for n in needed if terms[n].op is Op.VIEW)
    kept = set(() if on_gpu else _repeated(terms, shapes, needed))
    kept.update(_resorted(terms, shapes, needed))
    loads: dict[int, set[object]] = {}
    for position in needed:
        op, operands, _, _ = terms[position]
        own = set[object]().union(*(loads[each] for each in operands))
        own = {(position, each) for each in own} if op is Op.VIEW else own
        most = _REPEATED_LOADS if viewers[position] > 1 else _MOST_LOADS
        is_costly = len(own) * viewers[position] > most
        if op is Op.PATCHED and uses[operands[0]] == 1:
            kept -= {operands[0]} if terms[operands[0]].op is Op.PATCHED else set()
        if op is Op.PATCHED or (is_costly and len(own) > 1 and op is not Op.REDUCE):
            kept.add(position)
        loads[position] = {position} if op in (Op.ARGUMENT, Op.REDUCE) or position in kept else own
    return kept


def _resorted(terms: Sequence[Term], shapes: Shapes, needed: Sequence[int]) -> Iterator[int]:
    """Yield what comes from a network and is broadcast back, as in `x > median(x, 0)`."""
    lengths: dict[int, int] = {}
    for position in needed:
        op, operands, _, detail = term = terms[position]
        if op is Op.UNROLLED and isinstance(detail, Reduce) and detail.name == "_ranked":
            lengths[position] = _length(term, shapes)
            continue
        for each in (n for n in operands if n in lengths and op is not Op.REDUCE):
            pairs = itertools.zip_longest(shapes[each][::-1], shapes[position][::-1], fillvalue=1)
            repeats = [full for own, full in pairs if same_size(own, 1)]
            is_broadcast = op not in (Op.VIEW, Op.EXPAND, Op.PATCHED, Op.JOINED)
            if is_broadcast and (Dim in map(type, repeats) or math.prod(repeats) >= lengths[each]):
                yield each
            else:
                lengths[position] = lengths[each]


def _repeated(terms: Sequence[Term], shapes: Shapes, needed: Sequence[int]) -> Iterator[int]:
    """Yield what a large step would work out many times over: rows taken from views, and means."""
    from_views, from_sums = set[int](), set[int]()
    for position in needed:
        op, operands, _, _ = terms[position]
        if row := row_of(terms[position]):
            from_sums |= {position} if row.fold else set()
        if row or Dim in map(type, shapes[position]):
            continue
        from_views |= {position} if op is Op.VIEW or from_views & {*operands} else set()
        from_sums |= {position} if from_sums & {*operands} else set()
        elements, last = math.prod(shapes[position]), shapes[position][-1:]
        if elements < _REPEATED_FROM or op is Op.VIEW or op in _NOT_ELEMENTWISE:
            continue
        for each in (n for n in operands if terms[n].op not in (Op.REDUCE, *_NOT_ELEMENTWISE)):
            is_row = each in from_views and shapes[each][-1:] == last and last[0] > SHORT_AXIS
            if (is_row or each in from_sums) and math.prod(shapes[each]) * _REPEATS <= elements:
                yield each

"""How each stored term reaches its array: whole, or in pieces that are each written in place."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from akg_compare.ir import inference
from akg_compare.ir.inference import Shapes
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.program import Term
from akg_compare.ir.reductions import base_of
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import Shape
from akg_compare.ir.shapes.views import Index, Reshaped, along

Place = tuple[Index, ...]


class Write(NamedTuple):
    """Loops over `shape` that take the values of `source`, to give all or part of term `end`."""

    end: int
    source: int
    shape: Shape
    # For a part: the index into each of the array's axes.
    place: Place | None = None
    # Whether it gives what the term then patches or updates, and so comes one pass earlier.
    is_beneath: bool = False
    # The reduction that it makes, if it is not a plain store.
    reduce: Reduce | None = None

    @property
    def axes(self) -> tuple[int, ...]:
        return self.reduce.axes if self.reduce else ()


def writes_of(
    terms: Sequence[Term], shapes: Shapes, position: int, kept: Collection[int]
) -> Iterator[Write]:
    """Yield a stored term's writes. Any that overlap must happen in this order."""
    op, operands, _, detail = term = terms[position]
    shape = shapes[position]
    if op is Op.PATCHED:
        chain = [position]
        while terms[base := terms[chain[-1]].operands[0]].op is Op.PATCHED and base not in kept:
            chain.append(base)
        if terms[base].op is not Op.BLANK:
            yield Write(chain[-1], base, shape, is_beneath=True)
        for end in reversed(chain):
            part = inference.mapped(terms[end], shapes)
            yield Write(end, terms[end].operands[1], part.shape, part.source)
    elif op is Op.JOINED:
        place = [along(*each) for each in enumerate(shape)]
        for each in operands:
            yield Write(position, each, shapes[each], tuple(place))
            start = sizes.plus(place[term.place].start, shapes[each][term.place])
            place[term.place] = place[term.place]._replace(start=start)
    elif isinstance(detail, Reshaped) and position in kept and shape:
        own = shapes[operands[0]]
        flat = tuple((axis, sizes.times(*own[axis + 1 :])) for axis in range(len(own)))
        place = [*(Index(0, (), size) for size in shape[:-1]), Index(0, flat, shape[-1])]
        yield Write(position, operands[0], own, tuple(place))
    else:
        if (base := base_of(term)) is not None:
            yield Write(position, base, shape, is_beneath=True)
        reduce = detail if op is Op.REDUCE and isinstance(detail, Reduce) else None
        source = operands[0] if reduce else position
        yield Write(position, source, shapes[source], reduce=reduce)

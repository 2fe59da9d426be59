"""Plans the search for the keys at some ranks."""

from typing import NamedTuple

from akg_compare.ir.ops import Op
from akg_compare.ir.plan.steps import Signature
from akg_compare.ir.program import reachable


class Axes(NamedTuple):
    """The loops that run along a line, those that only list ranks, and those that count lines."""

    reduced: tuple[int, ...]
    listed: tuple[int, ...]
    kept: tuple[int, ...]


def axes_of(signature: Signature) -> Axes:
    """Return what each of a kernel's loops is for. Any kind may be absent."""
    (terms, (sink, *_)), layout = signature
    taken = (terms[each] for each in reachable(terms, terms[sink.term].operands[:1]))
    keys = [layout.accesses[n.place].strides for n in taken if n.op in (Op.INPUT, Op.POSITION)]
    loops = range(layout.rank)
    reduced = tuple(axis for axis in loops if layout.accesses[-1].strides[axis] == 0)
    kept = tuple(a for a in loops if a not in reduced and any(own[a] != 0 for own in keys))
    return Axes(reduced, tuple(axis for axis in loops if axis not in reduced + kept), kept)

"""The loop nest of a pass: axes put in memory order and merged, and what is fixed in the code."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from akg_compare.ir.shapes.dims import Shape, SizeExpr

Ints = Sequence[int]
Group = tuple[int, ...]
Pair = tuple[SizeExpr, SizeExpr]

# A last axis up to this long is compiled in, so that vectors can span rows.
SHORT_AXIS = 16
# Smaller calls gain nothing from that, and share the general kernel.
SHORT_AXIS_FROM = 1 << 14


class Strided(NamedTuple):
    """An array as a pass sees it: a stride for each axis of the pass, zero where it is broadcast.

    Strides count real numbers, so `width` is 2 for a complex array. A reduction's strides are
    zero on the axes that it reduces. If it gives bits or a place, they give the flat index.
    """

    strides: Shape
    width: int = 1
    # How many operands, such as the coordinates of points, are interleaved in its memory, if known.
    interleaved: int | None = None


class Access(NamedTuple):
    """The strides that are compiled in, None for the rest, and whether they leave no gaps."""

    strides: tuple[int | None, ...]
    is_dense: bool


class Shift(NamedTuple):
    """An input that is an earlier one, so many rows further on, as in a stencil."""

    slot: int
    first: int
    rows: int


class Channel(NamedTuple):
    """An input that is interleaved with another of the same array, so many numbers after it."""

    slot: int
    first: int
    start: int


class Layout(NamedTuple):
    """What a kernel is specialised on, beside its expression: inputs first, then outputs."""

    rank: int
    short_axis: int | None
    accesses: tuple[Access, ...]
    # A hint, which a kernel checks before it relies on it.
    shifts: tuple[Shift, ...] = ()
    # A step's guards check these, so one vector load may serve them all.
    channels: tuple[Channel, ...] = ()


class Loops(NamedTuple):
    """A layout, and the axes of the pass that make each of its loops, outermost first."""

    layout: Layout
    groups: tuple[Group, ...]

    def extents(self, shape: Shape) -> list[SizeExpr]:
        """Return how often each loop runs."""
        return [math.prod(shape[axis] for axis in group) for group in self.groups]

    def arguments(self, shape: Shape, operands: Sequence[Strided]) -> list[SizeExpr]:
        """Return the end of a kernel's frame: the extents, then the strides not compiled in."""
        return self.extents(shape) + [
            operand.strides[group[-1]] if group else 0
            for operand, access in zip(operands, self.layout.accesses, strict=True)
            for group, fixed in zip(self.groups, access.strides, strict=True)
            if fixed is None
        ]

    def requirements(self, shape: Shape, operands: Sequence[Strided]) -> Iterator[Pair]:
        """Yield the pairs of numbers that must be equal for other operands to fit these loops."""
        extents, looped = self.extents(shape), sum(self.groups, ())
        yield from ((size, 1) for axis, size in enumerate(shape) if axis not in looped)
        if self.layout.short_axis:
            yield extents[-1], self.layout.short_axis
        for operand, access in zip(operands, self.layout.accesses, strict=True):
            dense = dense_strides(extents, range(len(extents)), operand.width)
            for group, fixed, gapless in zip(self.groups, access.strides, dense, strict=True):
                for outer, inner in itertools.pairwise(group):
                    yield operand.strides[outer], operand.strides[inner] * shape[inner]
                if group and (fixed is not None or access.is_dense):
                    yield operand.strides[group[-1]], gapless if fixed is None else fixed


def dense_strides(shape: Sequence[SizeExpr], order: Ints, width: int = 1) -> Shape:
    """Return the strides of an array with no gaps whose axes lie in `order`, outermost first."""
    strides: list[SizeExpr] = [0] * len(shape)
    step: SizeExpr = width
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def memory_order(shape: Ints, operands: Sequence[Strided]) -> list[int]:
    """Return the axes from the largest stride to the smallest, by the vote of the operands."""
    order: list[int] = []
    for axis in (axis for axis, size in enumerate(shape) if size != 1):
        place = len(order)
        for earlier in range(len(order) - 1, -1, -1):
            pairs = [(each.strides[axis], each.strides[order[earlier]]) for each in operands]
            votes = [1 if abs(own) > abs(other) else -1 for own, other in pairs if own and other]
            if votes and sum(votes) <= 0:
                break
            if votes:
                place = earlier
        order.insert(place, axis)
    return [axis for axis, size in enumerate(shape) if size == 1] + order


def choose(
    shape: Ints,
    order: Ints,
    operands: Sequence[Strided],
    reduced: Ints,
    in_order: bool,
    is_serial: bool = False,
) -> Loops:
    """Return the loops for these operands.

    `reduced` holds the axes of an axis reduction. `in_order` forbids any change to `order`. A
    kernel whose tasks are serial has no vectors, and so gains nothing from a short axis.
    """
    groups: list[Group] = []
    for axis in (axis for axis in order if shape[axis] != 1):
        joins = (n.strides[groups[-1][-1]] == n.strides[axis] * shape[axis] for n in operands)
        if groups and all(joins):
            groups[-1] += (axis,)
        else:
            groups.append((axis,))
    if not groups:
        # One element: look like a long contiguous call, and share its kernel.
        moves = [(each.width * any(each.strides), any(each.strides)) for each in operands]
        accesses = (Access((stride,), is_dense) for stride, is_dense in moves)
        return Loops(Layout(1, None, tuple(accesses)), ((),))
    if len(groups) > 2 and not in_order:
        groups.insert(-1, groups.pop(_row_axis(groups, shape, operands, reduced)))
    extents = [math.prod(shape[axis] for axis in group) for group in groups]
    is_short = len(groups) > 1 and extents[-1] <= SHORT_AXIS and math.prod(shape) >= SHORT_AXIS_FROM
    short_axis = extents[-1] if is_short and not is_serial else None
    accesses = (_access(each, groups, extents, short_axis) for each in operands)
    return Loops(Layout(len(groups), short_axis, tuple(accesses)), tuple(groups))


def general(rank: int, operands: Sequence[Strided]) -> Loops:
    """Return loops that serve any strides. Only a stride that is the number 0 is compiled in."""
    fixed = ([0 if type(s) is int and s == 0 else None for s in each.strides] for each in operands)
    accesses = tuple(Access(tuple(strides) or (0,), False) for strides in fixed)
    return Loops(Layout(max(rank, 1), None, accesses), tuple((a,) for a in range(rank)) or ((),))


def _row_axis(groups: list[Group], shape: Ints, operands: Sequence[Strided], reduced: Ints) -> int:
    """Pick the loop that forms tiles with the innermost one."""
    *outer, column = (group[-1] for group in groups)
    candidates = [place for place, axis in enumerate(outer) if axis in reduced]
    if candidates and column not in reduced:
        return max(candidates, key=lambda place: math.prod(shape[a] for a in groups[place]))
    for operand in operands:
        if abs(operand.strides[column]) > 2 * operand.width:
            for place, axis in enumerate(outer):
                if operand.strides[axis] == operand.width:
                    return place
    return len(outer) - 1


def _access(operand: Strided, groups: list[Group], extents: Ints, short_axis: int | None) -> Access:
    strides, width = [operand.strides[group[-1]] for group in groups], operand.width
    fixed: list[int | None] = [0 if stride == 0 else None for stride in strides]
    if strides[-1] in (width, -width, 2 * width, operand.interleaved):
        fixed[-1] = strides[-1]
    if len(strides) > 1 and strides[-2] in (width, (short_axis or 1) * width):
        fixed[-2] = strides[-2]
    is_dense = tuple(strides) == dense_strides(extents, range(len(extents)), width)
    return Access(tuple(fixed), is_dense)

"""NumPy's views, as maps from each element of the result to one of the source."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from akg_compare.errors import BoundsError, ShapeError
from akg_compare.ir.shapes.dims import Dim, Shape, Size, SizeExpr, same_size
from akg_compare.ir.shapes.piecewise import shortest
from akg_compare.ir.shapes.sizes import (
    differs,
    is_never_negative,
    is_positive,
    larger,
    minus,
    over,
    plus,
    smaller,
    times,
)


class Index(NamedTuple):
    """An index into an axis of this `size`: `start`, plus a step for each of some other axes."""

    start: SizeExpr
    moves: tuple[tuple[int, SizeExpr], ...]
    size: SizeExpr

    def after(self, outer: Sequence[Index]) -> Index:
        """Return it in terms of the axes that the indices in `outer` move along."""
        start, moves = self.start, dict[int, Size]()
        for axis, step in self.moves:
            start = plus(start, times(step, outer[axis].start))
            for further, own in outer[axis].moves:
                moves[further] = plus(moves.get(further, 0), times(step, own))
        kept = (move for move in moves.items() if not same_size(move[1], 0))
        return Index(start, tuple(sorted(kept, key=lambda move: move[0])), self.size)


def along(axis: int, size: Size) -> Index:
    return Index(0, ((axis, 1),), size)


class Condition(NamedTuple):
    """A symbolic size that must turn out to be 0, or else an index or a size is wrong."""

    size: Size
    is_index: bool = False


class Mapped(NamedTuple):
    """A view's shape, and an index for each axis of its source."""

    shape: Shape
    source: tuple[Index, ...]
    conditions: tuple[Condition, ...] = ()
    # Runs of the source's axes that are read as one: the last one's index runs on past its size.
    merged: tuple[tuple[int, ...], ...] = ()


def required(size: Size, error: Exception) -> tuple[Condition, ...]:
    """Raise unless a size is 0, or return the condition if that is not known yet."""
    if isinstance(size, Dim):
        return (Condition(size, isinstance(error, IndexError)),)
    if size:
        raise error
    return ()


class Slice(NamedTuple):
    start: Size | None = None
    stop: Size | None = None
    step: int = 1

    def of(self, size: Size) -> tuple[Size, Size]:
        """Return the first index and the length."""
        start, stop, step = self
        if step < 0:
            mirrored = (None if each is None else minus(-1, each) for each in (start, stop))
            first, length = Slice(next(mirrored), next(mirrored), -step).of(size)
            return minus(minus(size, 1), first), length
        first = larger(_from_the_left(0 if start is None else start, size), 0)
        end = size if stop is None else smaller(size, _from_the_left(stop, size))
        is_tail = isinstance(start, int) and start < 0 and stop is None
        span = smaller(size, minus(0, start or 0)) if is_tail else larger(minus(end, first), 0)
        return first, over(plus(shortest(span), step - 1), step)


WHOLE = Slice()


def _from_the_left(index: Size, size: Size) -> Size:
    wraps = 0 if is_never_negative(index) else is_positive(minus(0, index))
    return plus(index, times(size, wraps))


class Indexed(NamedTuple):
    """An integer or a slice for each axis, and None for each new one."""

    items: tuple[Size | Slice | None, ...]

    def rank(self, _: int) -> int:
        return sum(each is None or isinstance(each, Slice) for each in self.items)

    def of(self, source: Shape) -> Mapped:
        shape, indices, conditions = list[Size](), list[Index](), list[Condition]()
        for item in self.items:
            size = 1 if item is None else source[len(indices)]
            if isinstance(item, Slice):
                first, size_left = item.of(size)
                indices.append(Index(first, ((len(shape), item.step),), size))
                shape.append(size_left)
            elif item is None:
                shape.append(size)
            else:
                at = _from_the_left(item, size)
                cause = f"index {item} is out of bounds for axis {len(indices)} of shape {source}"
                outside = larger(larger(minus(0, at), minus(plus(at, 1), size)), 0)
                conditions += required(outside, BoundsError(f"{cause}; check the axis's size"))
                indices.append(Index(at, (), size))
        return Mapped(tuple(shape), tuple(indices), tuple(conditions))


class Permuted(NamedTuple):
    """The source's axes in their new order."""

    axes: tuple[int, ...]

    def rank(self, source: int) -> int:
        return source

    def of(self, source: Shape) -> Mapped:
        indices = (along(self.axes.index(axis), size) for axis, size in enumerate(source))
        return Mapped(tuple(source[axis] for axis in self.axes), tuple(indices))


class Windows(NamedTuple):
    """Each run of `width` elements along an axis, on a new last axis."""

    axis: int
    width: Size

    def rank(self, source: int) -> int:
        return source + 1

    def of(self, source: Shape) -> Mapped:
        axis, size = self.axis, source[self.axis]
        error = ShapeError(f"a window of {self.width} does not fit shape {source}; narrow it")
        conditions = required(larger(minus(self.width, size), 0), error)
        count = larger(minus(plus(size, 1), self.width), 0)
        indices = [along(*each) for each in enumerate(source)]
        indices[axis] = Index(0, ((axis, 1), (len(source), 1)), size)
        shape = (*source[:axis], count, *source[axis + 1 :], self.width)
        return Mapped(shape, tuple(indices), conditions)


class Reshaped(NamedTuple):
    """The same elements in C order, under these sizes. One may be -1."""

    sizes: tuple[Size, ...]

    def rank(self, _: int) -> int:
        return len(self.sizes)

    def of(self, source: Shape) -> Mapped:
        given = [size for size in self.sizes if not same_size(size, -1)]
        total, known = times(*source), times(*given)
        error = ShapeError(
            f"cannot reshape an array of shape {source} into {self.sizes}; give sizes with the "
            "same product, of which at most one is -1"
        )
        missing = len(self.sizes) - len(given)
        is_negative = any(isinstance(size, int) and size < 0 for size in given)
        if is_negative or missing > (not same_size(known, 0)):
            raise error
        rest = over(total, known) if missing else 1
        if isinstance(rest, Dim) and rest.operator == "//":
            rest = rest.operands[0] // larger(rest.operands[1], 1)
        shape = tuple(rest if same_size(size, -1) else size for size in self.sizes)
        conditions = required(differs(times(*shape), total), error)
        for size in given:
            conditions += () if is_never_negative(size) else required(larger(-size, 0), error)
        indices, merged = [Index(0, (), size) for size in source], []
        for old, new in _runs(source, shape):
            steps = (times(*(shape[inner] for inner in new if inner > axis)) for axis in new)
            indices[old[-1]] = Index(0, tuple(zip(new, steps, strict=True)), source[old[-1]])
            merged += [old] if len(old) > 1 else []
        return Mapped(tuple(larger(n, 0) for n in shape), tuple(indices), conditions, (*merged,))


def _runs(source: Shape, shape: Shape) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Pair the shortest runs of old and of new axes that hold the same elements."""
    old, new = (tuple(a for a, n in enumerate(s) if not same_size(n, 1)) for s in (source, shape))
    runs = []
    while old:
        ends = itertools.product(range(1, len(old)), range(1, len(new)))
        fitting = (
            (i, j)
            for i, j in ends
            if same_size(times(*(source[a] for a in old[:i])), times(*(shape[a] for a in new[:j])))
        )
        i, j = next(fitting, (len(old), len(new)))
        runs.append((old[:i], new[:j]))
        old, new = old[i:], new[j:]
    return runs


Viewing = Indexed | Permuted | Windows | Reshaped


def joined(shapes: Sequence[Shape], axis: int) -> tuple[Shape, tuple[Condition, ...]]:
    """Return the shape of arrays that are put end to end along an axis."""
    shown = " and ".join(dict.fromkeys(map(str, shapes)))
    error = ShapeError(f"cannot join shapes {shown} on axis {axis}; make their other sizes equal")
    shape, conditions = [], list[Condition]()
    for at, sizes in enumerate(zip(*shapes, strict=True)):
        known = next((size for size in sizes if isinstance(size, int)), sizes[0])
        shape.append(shortest(plus(*sizes)) if at == axis else known)
        for size in sizes if at != axis else ():
            conditions += required(differs(size, known), error)
    return tuple(shape), tuple(conditions)

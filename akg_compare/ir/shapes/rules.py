"""NumPy's rules for broadcasting and for `axis` arguments, over fixed and symbolic sizes."""

import operator
from collections.abc import Sequence
from typing import SupportsIndex, TypeVar, cast

import numpy as np

from akg_compare.errors import DTypeError, ShapeError
from akg_compare.ir.shapes.dims import Dim, broadcast_dims

MAX_RANK = 64

# Fixed shapes broadcast to a fixed shape, and the types say so.
SizeT = TypeVar("SizeT", bound=int | Dim)


class AxisError(ShapeError, np.exceptions.AxisError):
    """An axis that the tensor does not have."""

    def __init__(self, axis: int, ndim: int, argument: str = "axis") -> None:
        np.exceptions.AxisError.__init__(self, axis, ndim)
        self.argument = argument

    def __str__(self) -> str:
        rank = self.ndim or 0
        fix = f"use {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        return f"{self.argument} {self.axis} is out of range for rank {rank}; {fix}"

    def __reduce__(self) -> tuple[object, ...]:
        return AxisError, (self.axis, self.ndim, self.argument)


def broadcast(shapes: Sequence[tuple[SizeT, ...]], names: Sequence[str]) -> tuple[SizeT, ...]:
    """Return the shape that `shapes` broadcast to. `names` says whose they are, for errors.

    A symbol beside a fixed size other than 1 gives the fixed size, and two different symbols give
    `broadcast(n, m)`. Either way the real sizes must still be checked at the call.
    """
    rank = max(map(len, shapes), default=0)
    if rank > MAX_RANK:
        name = names[list(map(len, shapes)).index(rank)]
        raise ShapeError(f"{name} has {rank} axes; merge some to have at most {MAX_RANK}")
    merged: list[int | Dim] = [1] * rank
    fixed_by: dict[int, int] = {}
    for position, shape in enumerate(shapes):
        for axis, size in enumerate(shape, -len(shape)):
            known = merged[axis]
            if isinstance(size, Dim):
                if isinstance(known, Dim):
                    merged[axis] = broadcast_dims(known, size)
                elif known == 1:
                    merged[axis] = size
            elif size != 1:
                early = fixed_by.setdefault(axis, position)
                if early != position and known != size:
                    raise ShapeError(
                        f"{names[early]} of shape {shapes[early]} and {names[position]} of shape "
                        f"{shape} do not broadcast: on axis {axis} their sizes are {known} and "
                        f"{size}; shapes line up from the right, so make these sizes equal or add "
                        "an axis of size 1, as in x[..., None]"
                    )
                merged[axis] = size
    return cast("tuple[SizeT, ...]", tuple(merged))


def normalise_axis(axis: object, rank: int, argument: str = "axis") -> int:
    """Return one axis counted from the left."""
    try:
        if isinstance(axis, bool | np.bool_):
            raise TypeError
        position = operator.index(cast("SupportsIndex", axis))
    except TypeError:
        raise DTypeError(f"{argument} must be an integer, not {type(axis).__name__}") from None
    if not -rank <= position < rank:
        raise AxisError(position, rank, argument)
    return position % rank


def normalise_axes(axis: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Return the axes that a reduction's `axis` means, sorted: all for None and none for ()."""
    if axis is None:
        return tuple(range(rank))
    if not isinstance(axis, tuple | list):
        # NumPy's reductions let a scalar be reduced over a bare 0 or -1.
        position = normalise_axis(axis, 1 if rank == 0 and axis in (0, -1) else rank)
        return (position,) if rank else ()
    axes = sorted(normalise_axis(entry, rank) for entry in axis)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"axis {axis} names an axis twice for rank {rank}; list each once")
    return tuple(axes)


def feeding_axes(own_rank: int, rank: int) -> list[int | None]:
    """Return the axis of an operand that feeds each axis of an elementwise result, if any."""
    return [*[None] * (rank - own_rank), *range(own_rank)]


def surviving_axes(rank: int, reduced: Sequence[int], keepdims: bool) -> list[int]:
    """Return the axis of an operand that each axis of a reduction's result stands for."""
    return [axis for axis in range(rank) if keepdims or axis not in reduced]

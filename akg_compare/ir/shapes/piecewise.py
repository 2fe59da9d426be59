"""Rewrites a size of one unknown in a flat form, so that repeated slices and joins do not grow it.

Over the whole numbers, such a size is piecewise linear: a sum of multiples of `max(n - knot, 0)`.
"""

import functools
import itertools
from collections.abc import Iterator

from akg_compare.errors import ShapeError
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import ARITHMETIC, Dim, Size

# A size's value at 0, and by how much its slope changes at each knot.
_Curve = tuple[int, dict[int, int]]


def shortest(size: Size) -> Size:
    """Return a size in its flat form, if it has one and that is shorter."""
    if not isinstance(size, Dim) or size.name:
        return size
    unknown, *others = {str(each): each for each in _unknowns(size)}.values()
    if others or not sizes.is_never_negative(unknown):
        return size
    try:
        start, bends = _curve(size)
    except ShapeError:
        # For some values it does not broadcast, which the call must check.
        return size
    ramps = (sizes.times(by, sizes.larger(sizes.plus(unknown, -at), 0)) for at, by in bends.items())
    flat = sizes.plus(start, *ramps)
    return flat if isinstance(flat, Dim) and len(str(flat)) < len(str(size)) else size


def _is_unknown(size: Dim) -> bool:
    is_scaled = size.operator == "*" and int in map(type, size.operands)
    return not is_scaled and size.operator not in ("+", "-", "max", "min", "broadcast")


def _unknowns(size: Size) -> Iterator[Dim]:
    if isinstance(size, Dim):
        yield from [size] if _is_unknown(size) else itertools.chain(*map(_unknowns, size.operands))


def _at(curve: _Curve, n: int) -> int:
    return curve[0] + sum(by * (n - knot) for knot, by in curve[1].items() if knot < n)


def _curve(size: Size) -> _Curve:
    if not isinstance(size, Dim) or _is_unknown(size):
        return (0, {0: 1}) if isinstance(size, Dim) else (size, {})
    one, other = map(_curve, size.operands)
    knots = {0, *one[1], *other[1]}
    # An operator can change sides only beside where its operands meet each other, or meet 1.
    for knot, (a, b) in itertools.product(
        [*knots], [(one, other), (one, (1, {})), (other, (1, {}))]
    ):
        gap, next_gap = (_at(a, n) - _at(b, n) for n in (knot, knot + 1))
        meeting = knot + (gap // (gap - next_gap) if gap != next_gap else 0)
        knots |= {n for n in range(meeting - 1, meeting + 2) if n >= 0}

    @functools.cache
    def value(n: int) -> int:
        return ARITHMETIC[size.operator](_at(one, max(n, 0)), _at(other, max(n, 0)))

    bends = {n: value(n + 1) - 2 * value(n) + value(n - 1) for n in sorted(knots)}
    return value(0), {knot: by for knot, by in bends.items() if by}

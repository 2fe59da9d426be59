"""Arithmetic on fixed and symbolic sizes that simplifies, so that equal sizes are written alike.

`x[1:]` and `x[:-1]` must be seen to have one length with no proof.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from akg_compare.ir.shapes.dims import ARITHMETIC, Dim, Size, SizeExpr
from akg_compare.ir.shapes.rules import broadcast

# A sum: each part's text with the part and its factor. The constant's part is 1.
_Sum = dict[str, tuple[Size, int]]
# A size in terms of the arguments' own, and the value that it had when a function was traced.
Guard = tuple[Size, int]


class Preferred(int):
    """The value of a guard that only chose the quicker of two ways. Either is right at any size."""


# What each operator of a `Dim` means.
Operators = Mapping[str, Callable[[SizeExpr, SizeExpr], SizeExpr]]


def plus(*sizes: Size) -> Size:
    if Dim not in map(type, sizes):
        return sum(sizes)
    parts: _Sum = {}
    for size in sizes:
        _add_to(parts, size, 1)
    total: SizeExpr = 0
    constant = parts.pop("1", (1, 0))[1]
    for _, (part, factor) in sorted(parts.items(), key=lambda item: (item[1][1] < 0, item[0])):
        if factor < 0 and isinstance(total, Dim):
            total = total - -factor * part
        elif factor:
            total = total + factor * part
    return total - -constant if constant < 0 else total + constant


def _add_to(parts: _Sum, size: Size, factor: int) -> None:
    if not isinstance(size, Dim):
        size, factor = 1, factor * size
    elif size.operator in ("+", "-"):
        _add_to(parts, size.operands[0], factor)
        return _add_to(parts, size.operands[1], factor if size.operator == "+" else -factor)
    elif size.operator == "*" and isinstance(size.operands[0], int):
        return _add_to(parts, size.operands[1], factor * size.operands[0])
    parts[str(size)] = size, parts.get(str(size), (size, 0))[1] + factor
    return None


def minus(one: Size, other: Size) -> Size:
    return plus(one, times(-1, other))


def times(*sizes: Size) -> Size:
    factor, parts = _factors(sizes)
    return plus(factor * math.prod(parts)) if factor else 0


def _factors(sizes: Iterable[Size]) -> tuple[int, list[SizeExpr]]:
    factor, parts = 1, []
    for size in (pending := list(sizes)):
        if not isinstance(size, Dim):
            factor *= size
        elif size.operator == "*":
            pending += size.operands
        else:
            parts.append(size)
    return factor, sorted(parts, key=str)


def over(size: Size, divisor: Size) -> Size:
    """Divide, rounding down. Common factors cancel, so the divisor must not be 0."""
    terms: _Sum = {}
    _add_to(terms, size, 1)
    rest = terms.pop("1", (1, 0))[1]
    if rest and isinstance(divisor, int) and not any(n % divisor for _, n in terms.values()):
        return plus(over(minus(size, rest), divisor), rest // divisor) if terms else rest // divisor
    (above, kept), (below, parts) = _factors([size]), _factors([divisor])
    left = []
    for part in parts:
        twin = next((at for at, each in enumerate(kept) if str(each) == str(part)), None)
        left += [part] if twin is None else []
        kept = [each for at, each in enumerate(kept) if at != twin]
    common = math.gcd(above, below)
    return times(above // common, *kept) // times(below // common, *left)


def larger(one: Size, other: Size) -> Size:
    if is_never_negative(minus(one, other)):
        return one
    if is_never_negative(minus(other, one)):
        return other
    one, other = (other, one) if isinstance(one, int) else (one, other)
    parts: _Sum = {}
    _add_to(parts, one, 1)
    shift = parts.pop("1", (1, 0))[1]
    if isinstance(other, int) and len(parts) == 1:
        ((inner, factor),) = parts.values()
        is_clamped = isinstance(inner, Dim) and inner.operator == "max" and factor == 1
        if is_clamped and isinstance(floor := inner.operands[1], int):  # type: ignore[union-attr]
            return larger(plus(inner.operands[0], shift), max(floor + shift, other))  # type: ignore[union-attr]
    return Dim("max", (one, other))


def smaller(one: Size, other: Size) -> Size:
    if is_never_negative(minus(one, other)):
        return other
    if is_never_negative(minus(other, one)):
        return one
    return Dim("min", (other, one) if isinstance(one, int) else (one, other))


def is_positive(size: Size) -> Size:
    """Return 1 if the size is above 0, and else 0."""
    return smaller(larger(size, 0), 1)


def differs(one: Size, other: Size) -> Size:
    """Return 0 if two sizes are equal, and else 1."""
    return is_positive(larger(minus(one, other), minus(other, one)))


def is_never_negative(size: Size) -> bool:
    """Say whether that is plain from the way it is written."""
    if not isinstance(size, Dim):
        return size >= 0
    signs = [*map(is_never_negative, size.operands)]
    return size.operator != "-" and (any(signs) if size.operator == "max" else all(signs))


OPERATORS: Operators = ARITHMETIC | {
    "+": plus,
    "-": minus,
    "*": times,
    "max": larger,
    "min": smaller,
    "broadcast": lambda one, other: broadcast([(one,), (other,)], ["a size", "another"])[0],
}


def map_dims(value: Any, rule: Callable[[Dim], SizeExpr]) -> Any:
    """Return a size, or nested tuples that hold some, with `rule` applied to each `Dim`."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map_dims(each, rule) for each in value)
    return rule(value) if isinstance(value, Dim) else value


def substituted(
    value: object, sizes: Mapping[str, SizeExpr], operators: Operators = OPERATORS
) -> SizeExpr:
    """Evaluate the `Dim`s in a value by these operators, with `sizes` in place of their symbols."""

    def evaluated(size: Dim) -> SizeExpr:
        if size.name:
            return sizes.get(size.name, size)
        return operators[size.operator](*map_dims(size.operands, evaluated))

    return map_dims(value, evaluated)


def of_argument(position: int, axis: int) -> str:
    """Return the symbol by which a program speaks of the size of an argument's axis."""
    return f"argument{position}_{axis}"


def of_arguments(shapes: Iterable[Iterable[SizeExpr]]) -> dict[str, SizeExpr]:
    """Return what those symbols stand for in a call."""
    return {of_argument(at, n): size for at, own in enumerate(shapes) for n, size in enumerate(own)}

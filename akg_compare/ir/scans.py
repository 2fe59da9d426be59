"""What a parallel scan carries from one element to the next, so that any grouping is accurate."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from akg_compare import dtypes
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import Node, Nodes, literal, select
from akg_compare.ir.ops import Op
from akg_compare.ir.program import Term
from akg_compare.ir.reductions import REDUCTIONS, ufunc_of

_BIAS, _FRACTION_BITS = 1023, 52
_ARITHMETIC = ("add", "subtract", "multiply")


class Accumulator(NamedTuple):
    """A running total of one or two words. Unless `merge` rounds, any order gives it."""

    init: Nodes
    # The words of one element, given whether it is the first of its line.
    consume: Callable[[Node, Node], Nodes]
    merge: Callable[[Nodes, Nodes], Nodes]
    finalize: Callable[..., Node]


def axis_of(terms: Sequence[Term], scan: Term) -> int:
    """A scan's source is the index on its axis. In saved programs it is worked out from that."""
    _, target, *pending = terms[scan.operands[0]].operands
    while pending:
        op, operands, _, detail = terms[position := pending.pop()]
        if op is Op.POSITION and position != target:
            return cast("tuple[int, ...]", detail)[0]
        pending += () if op in (Op.POSITION, Op.REDUCE) else operands
    return 0


def is_chained(name: str) -> bool:
    """Say whether a row of the form `SCAN` is the CPU's."""
    return name.endswith("_chained")


def is_associative(name: str, dtype: str) -> bool:
    """Say whether such a row may group its elements in any way."""
    rounds = dtypes.is_inexact(dtype) and ufunc_of(name) in _ARITHMETIC
    return not (rounds and is_chained(name))


def accumulator(name: str, dtype: str) -> Accumulator:
    """Return the running total of such a row, for elements of a real dtype."""
    if (ufunc := ufunc_of(name)) == "subtract":
        own = accumulator(name.replace(ufunc, "add"), dtype)

        def consume(value: Node, is_first: Node) -> Nodes:
            (word,) = own.consume(value, is_first)
            return (select(is_first, word, -word),)

        return own._replace(consume=consume)
    is_float, is_wide = dtypes.is_inexact(dtype), dtypes.itemsize(dtype) == 8
    row, rounds = REDUCTIONS[name], not (is_associative(name, dtype) or "wide" in name)
    if is_float and ufunc == "multiply" and not rounds:
        return _product(dtype)
    if is_float:
        total = "float64" if is_wide or (ufunc == "add" and not rounds) else "float32"
    else:
        has_sign = dtype in dtypes.SIGNED and ufunc in ("maximum", "minimum")
        # CUDA C wraps only unsigned integers, and LLVM would take their sums for never negative.
        has_sign |= is_chained(name) and ufunc in _ARITHMETIC
        total = f"{'int' if has_sign else 'uint'}{64 if is_wide else 32}"

    def merge(one: Nodes, other: Nodes) -> Nodes:
        exact = row.combine(one[0], other[0])
        return (widen(convert(exact, dtype)) if rounds else exact,)

    return Accumulator(
        (literal(row.identity(total), total),),
        lambda value, _: (convert(value, total),),
        merge,
        lambda word: convert(word, dtype),
    )


def _product(dtype: str) -> Accumulator:
    """Keep the exponent apart: a stretch that overflowed would make NaN of an earlier zero."""

    def consume(value: Node, _: Node) -> Nodes:
        value = convert(widen(value), "float64")
        is_subnormal = exponent_field(value).equals(0)
        value = select(is_subnormal, value * 2.0**64, value)
        exponent = exponent_field(value) - _BIAS
        fraction = scaled(value, -exponent)
        return fraction, select(is_subnormal, exponent - 64, exponent).cast("float64")

    def merge(one: Nodes, other: Nodes) -> Nodes:
        fraction, exponent = one[0] * other[0], one[1] + other[1]
        carries = abs(fraction) >= 2.0
        return select(carries, fraction * 0.5, fraction), select(carries, exponent + 1.0, exponent)

    def finalize(fraction: Node, exponent: Node) -> Node:
        bounded = select(exponent > 2000.0, 2000.0, select(exponent < -2000.0, -2000.0, exponent))
        return convert(scaled(fraction, bounded.cast("int32")), dtype)

    return Accumulator((literal(1, "float64"), literal(0, "float64")), consume, merge, finalize)


def exponent_field(value: Node) -> Node:
    """Return the biased exponent of a float64, as an int32."""
    return value.bitcast("uint64").apply(Op.SHIFT_RIGHT, _FRACTION_BITS).cast("int32") & 2047


def scaled(value: Node, exponent: Node) -> Node:
    """Return a float64 times two to an int32 power of up to 2044 either way, as `ldexp` does."""
    half = exponent.apply(Op.SHIFT_RIGHT, 1)
    for each in (half, exponent - half):
        power = (each + _BIAS).cast("uint64").apply(Op.SHIFT_LEFT, _FRACTION_BITS)
        value *= power.bitcast("float64")
    return value

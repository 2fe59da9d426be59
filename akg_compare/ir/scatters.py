"""Scatters for threads that run in any order.

Each is restated with the `_<ufunc>_at` rows, which combine integers of 32 or 64 bits. No order can
change those, so every run gives the same bits.
"""

import math

from akg_compare import dtypes
from akg_compare.errors import TargetError
from akg_compare.ir import lookups
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import Node, literal, position, select, size, spread, together
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import highest, lowest, reduction
from akg_compare.ir.scans import exponent_field, scaled
from akg_compare.ir.shapes.dims import Size

# The exponent field of NaN and infinity, plus one.
_NOT_FINITE = 2048


def assigned(base: Node, target: Node, values: Node, places: str) -> Node:
    """Return `base` with values at flat indices, of which the last for each index wins.

    `values` is one number, or has one axis with an element for each index. The dtype `places`
    numbers those.
    """
    place = position(target, range(target.rank)).cast(places) + 1
    winner = _at("maximum", _zeros(base, places), target, place).cast("int64")
    return select(winner > 0, lookups.take(values, winner - 1) if values.rank else values, base)


def updated(ufunc: str, base: Node, target: Node, values: Node, count: Size) -> Node:
    """Return `base` after `ufunc.at` of `count` elements."""
    if ufunc == "subtract":
        return updated("add", base, target, -widen(values), count)
    if base.dtype in dtypes.INTEGERS:
        wide = base.dtype if dtypes.itemsize(base.dtype) >= 4 else "int32"
        return _at(ufunc, base.cast(wide), target, values.cast(wide)).cast(base.dtype)
    if ufunc == "multiply":
        raise TargetError(
            f"np.multiply.at of {base.dtype} rounds after each element in turn, which a GPU's "
            "threads cannot share; run it on the CPU, or if no index repeats write x[i] *= v"
        )
    if ufunc == "add":
        return _sums(base, target, convert(values, "float64"), count)
    return convert(_extremes(ufunc, widen(base), target, widen(values)), base.dtype)


def _at(ufunc: str, base: Node, target: Node, values: Node) -> Node:
    node = reduction(f"_{ufunc}_at", together(values, target), base.dtype, length=base)
    node.rank = base.rank
    return node


def _zeros(like: Node, dtype: str) -> Node:
    return spread(literal(0, dtype), like)


def _extremes(ufunc: str, base: Node, target: Node, values: Node) -> Node:
    """Order floats as integers. NaN goes to the end at which it wins, or for `fmax` loses."""
    signed = f"int{8 * dtypes.itemsize(base.dtype)}"
    nan = (highest if ufunc in ("maximum", "fmin") else lowest)(signed)

    def flipped(bits: Node) -> Node:
        return select(bits < 0, bits ^ highest(signed), bits)

    keys = [select(n.apply(Op.ISNAN), nan, flipped(n.bitcast(signed))) for n in (base, values)]
    best = _at("maximum" if "max" in ufunc else "minimum", keys[0], target, keys[1])
    return select(best.equals(keys[0]), base, flipped(best).bitcast(base.dtype))


def _sums(base: Node, target: Node, values: Node, count: Size) -> Node:
    """Add in fixed point, in two words that start at the largest exponent of each target."""
    # Adding -0.0 changes nothing, so it leaves a target at level 0, which means untouched.
    is_neutral = values.bitcast("int64").equals(lowest("int64"))
    levels = select(is_neutral, 0, exponent_field(values) + 1)
    top = _at("maximum", _zeros(base, "int32"), target, levels)
    # The most bits that a word can take from each element and never overflow.
    bits = literal(62 + 1023, "int32") - exponent_field((size(count) + 1).cast("float64"))

    own = lookups.take(top, target)
    fixed = scaled(values, bits + 1023 - own)
    whole = fixed.apply(Op.TRUNC)
    words = whole, scaled(fixed - whole, bits).apply(Op.RINT)
    # Where a value is not finite, the words count the infinities of each sign. A NaN is both.
    counted = ~(values < math.inf), ~(values > -math.inf)
    pairs = zip(words, counted, strict=True)
    added = (select(own < _NOT_FINITE, a.cast("int64"), b.cast("int64")) for a, b in pairs)
    high, low = (_at("add", _zeros(base, "int64"), target, each) for each in added)

    total = scaled(high.cast("float64") + scaled(low.cast("float64"), -bits), top - 1023 - bits)
    infinity = literal(math.inf, "float64")
    special = select(high > 0, infinity, 0.0) - select(low > 0, infinity, 0.0)
    total = convert(base, "float64") + select(top < _NOT_FINITE, total, special)
    return select(top > 0, convert(total, base.dtype), base)

"""The distance between two integers, which can need 65 bits."""

from __future__ import annotations

from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.ir.arithmetic import as_number, promoted
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import Node, literal, select, spread
from akg_compare.ir.ops import Op


class IntegerGap(NamedTuple):
    """The exact distance between two integers: `low`, plus 2**64 where `carry` holds."""

    low: Node
    carry: Node

    @classmethod
    def between(cls, left: Node, right: Node) -> IntegerGap:
        """Return the distance between two integer or bool operands of any types."""
        left, right = as_number(widen(left)), as_number(widen(right))
        if dtypes.promote(left.dtype, right.dtype) in dtypes.INTEGERS:
            dtype, (left, right) = promoted(left, right)
            gap = left.maximum(right) - left.minimum(right)
            low = gap.cast("u" + dtype.removeprefix("u")).cast("uint64")
            return cls(low, spread(literal(0, "bool"), low))
        signed, unsigned = (left, right) if right.dtype == "uint64" else (right, left)
        bits = signed.cast("uint64")
        is_below = (signed < 0) | (bits < unsigned)
        low = select(is_below, unsigned - bits, bits - unsigned)
        return cls(low, (signed < 0) & (low < unsigned))

    def is_zero(self) -> Node:
        return self.low.equals(0) & ~self.carry

    def is_below(self, bound: Node) -> Node:
        """Return where the distance is less than a float64, with no rounding."""
        return self._against(Op.LESS, -(-bound).apply(Op.FLOOR))

    def is_within(self, bound: Node) -> Node:
        """Return where the distance is at most a float64, with no rounding."""
        return self._against(Op.LESS_EQUAL, bound.apply(Op.FLOOR))

    def _against(self, op: Op, whole: Node) -> Node:
        rest = select(self.carry, whole - 2.0**64, whole)
        return (rest >= 2.0**64) | ((rest >= 0) & self.low.apply(op, convert(rest, "uint64")))

"""The distance in steps of a FNUZ float8 type, whose values reach the kernels as float16."""

import functools
from collections.abc import Sequence

from akg_compare.api.extension import (
    Array,
    ColumnPair,
    Node,
    Op,
    comparing,
    convert,
    parts,
    read,
    reduce,
    select,
)
from akg_compare.verify.formats.fnuz import FORMATS, SIGN, least
from akg_compare.verify.tensors.extras import PairKernel
from akg_compare.verify.tensors.report import TOP_STEPS


@functools.cache
def narrower(types: Sequence[str]) -> str | None:
    """Return the dtype in whose steps a pair's distance is counted, if it is one of these."""
    narrowest = next((each for each in TOP_STEPS if each in types), None)
    return narrowest if narrowest in FORMATS else None


def _steps_from_zero(value: Node, name: str) -> Node:
    """Count the steps from 0 to the nearest value, ties to even. An overflow is one step more."""
    mantissa, bias = FORMATS[name]
    size, dropped = abs(value), 52 - mantissa
    bits = size.minimum(2.0**20).bitcast("int64")
    rounded = bits + (bits.apply(Op.SHIFT_RIGHT, dropped) & 1) + ((1 << dropped - 1) - 1)
    normal = rounded.apply(Op.SHIFT_RIGHT, dropped) - (1023 - bias << mantissa)
    # The addition rounds to a whole number, which is then in the low bits.
    small = (size / least(name) + 2.0**52).bitcast("int64") & 0xFF
    steps = select(size < 2.0 ** (1 - bias), small, normal).minimum(SIGN)
    return select(value < 0, -steps, steps)


def _max_ulp(name: str, columns: ColumnPair) -> list[Node]:
    pair, counted = columns[:2], columns.compared
    for each in pair:
        counted = counted & comparing.isfinite(each)
    one, other = (
        [_steps_from_zero(n, name) for n in parts(convert(each, "complex128"))] for each in pair
    )
    steps = Node.maximum(*(a.maximum(b) - a.minimum(b) for a, b in zip(one, other, strict=True)))
    return [reduce("_max", select(counted, steps, 0).cast("uint64"))]


_KERNELS = {name: PairKernel(functools.partial(_max_ulp, name)) for name in FORMATS}


def max_ulp(actual: Array, expected: Array, name: str, **extras: Array) -> int:
    return read(_KERNELS[name](True, actual, expected, **extras)[0])

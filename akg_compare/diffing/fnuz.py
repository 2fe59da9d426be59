"""The FNUZ float8 types, which only `diff` and `check` read. float16 holds all of their values."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from akg_compare.diffing import columns
from akg_compare.diffing.kernels import Rule
from akg_compare.interop import kinds
from akg_compare.ir import comparing
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import Node, parts, select
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import reduce
from akg_compare.trace.fusion import unwatched
from akg_compare.trace.values import fresh

# The bits of the mantissa, and the exponent's bias. They have no infinity, and -0 is the NaN.
_FORMATS = {"float8_e5m2fnuz": (2, 16), "float8_e4m3fnuz": (3, 8)}
_SIGN = 0x80


def name_of(value: Any) -> str | None:
    """Return the dtype of a tensor, if it is one of these."""
    name = str(getattr(value, "dtype", "")).removeprefix("torch.")
    return name if name in _FORMATS else None


def decoded(value: Any, argument: str = "the tensor") -> Any:
    """Return a tensor of such a dtype as float16, on its own device, and any other as it is."""
    if (name := name_of(value)) is None:
        return value
    if isinstance(value, getattr(torch := sys.modules.get("torch"), "Tensor", ())):
        codes = (
            kinds.adapter_of(value).readable(value, argument).detach().view(vars(torch)["uint8"])
        )
    else:
        codes = (value if hasattr(value, "view") else np.asarray(value)).view(np.uint8)
    if isinstance(codes, np.ma.MaskedArray):
        return np.ma.array(_decode.call(name, None, codes.data)[0], mask=codes.mask)
    return _decode.call(name, None, codes)[0]


def _values(name: str, codes: Node) -> list[Node]:
    mantissa, bias = _FORMATS[name]
    size = (codes & (_SIGN - 1)).cast("int32")
    normal = (size * (1 << 23 - mantissa) + (127 - bias << 23)).bitcast("float32")
    value = select(size < 1 << mantissa, size.cast("float32") * _least(name), normal)
    signed = select(codes.equals(_SIGN), math.nan, select(codes > _SIGN, -value, value))
    return [convert(signed, "float16")]


_decode = Rule("codes", _values)


def narrower(types: Sequence[str]) -> str | None:
    """Return the dtype in whose steps a pair's distance is counted, if it is one of these."""
    coarse, fine = _FORMATS
    if coarse in types:
        return coarse
    return fine if fine in types and "float8_e5m2" not in types else None


def _least(name: str) -> float:
    return 2.0 ** (1 - sum(_FORMATS[name]))


def _rung(value: Node, name: str) -> Node:
    """Count the steps from 0 to the nearest value, ties to even. An overflow is one step more."""
    mantissa, bias = _FORMATS[name]
    size, dropped = abs(value), 52 - mantissa
    bits = size.minimum(2.0**20).bitcast("int64")
    rounded = bits + (bits.apply(Op.SHIFT_RIGHT, dropped) & 1) + ((1 << dropped - 1) - 1)
    normal = rounded.apply(Op.SHIFT_RIGHT, dropped) - (1023 - bias << mantissa)
    # The addition rounds to a whole number, which is then in the low bits.
    small = (size / _least(name) + 2.0**52).bitcast("int64") & 0xFF
    steps = select(size < 2.0 ** (1 - bias), small, normal).minimum(_SIGN)
    return select(value < 0, -steps, steps)


def _max_ulp(actual: Any, expected: Any, name: str) -> Any:
    *pair, counted, _, _ = columns.aligned(actual, expected, True)
    for each in pair:
        counted = counted & comparing.isfinite(each)
    one, other = ([_rung(n, name) for n in parts(convert(each, "complex128"))] for each in pair)
    steps = Node.maximum(*(a.maximum(b) - a.minimum(b) for a, b in zip(one, other, strict=True)))
    return fresh(reduce("_max", select(counted, steps, 0).cast("uint64")))


max_ulp = unwatched(_max_ulp, ("actual", "expected", "dtype"))

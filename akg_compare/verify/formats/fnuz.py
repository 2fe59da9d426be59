"""The FNUZ float8 types, which only `diff` and `check` read. float16 holds all of their values."""

import math
import sys

import numpy as np

from akg_compare.api.extension import Array, Node, Rule, convert, readable, select

# The bits of the mantissa, and the exponent's bias. They have no infinity, and -0 is the NaN.
FORMATS = {"float8_e5m2fnuz": (2, 16), "float8_e4m3fnuz": (3, 8)}
SIGN = 0x80


def name_of(value: object) -> str | None:
    """Return the dtype of a tensor, if it is one of these."""
    name = str(getattr(value, "dtype", "")).removeprefix("torch.")
    return name if name in FORMATS else None


def decoded(value: Array, argument: str = "the tensor") -> Array:
    """Return a tensor of such a dtype as float16, on its own device, and any other as it is."""
    if (name := name_of(value)) is None:
        return value
    if isinstance(value, getattr(torch := sys.modules.get("torch"), "Tensor", ())):
        codes = readable(value, argument).detach().view(vars(torch)["uint8"])
    else:
        codes = (value if hasattr(value, "view") else np.asarray(value)).view(np.uint8)
    if isinstance(codes, np.ma.MaskedArray):
        return np.ma.array(_DECODE.call(name, None, codes.data)[0], mask=codes.mask)
    return _DECODE.call(name, None, codes)[0]


def _values(name: str, codes: Node) -> list[Node]:
    mantissa, bias = FORMATS[name]
    size = (codes & (SIGN - 1)).cast("int32")
    normal = (size * (1 << 23 - mantissa) + (127 - bias << 23)).bitcast("float32")
    value = select(size < 1 << mantissa, size.cast("float32") * least(name), normal)
    signed = select(codes.equals(SIGN), math.nan, select(codes > SIGN, -value, value))
    return [convert(signed, "float16")]


_DECODE = Rule("codes", _values)


def least(name: str) -> float:
    """Return the smallest subnormal."""
    return 2.0 ** (1 - sum(FORMATS[name]))

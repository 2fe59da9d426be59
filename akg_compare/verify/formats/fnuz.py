"""The FNUZ float8 types, which only `diff` and `check` read. float16 holds all of their values."""

import math
import sys
from typing import Any

import numpy as np

from akg_compare.frontend.fusion import unwatched
from akg_compare.frontend.values import fresh, lift
from akg_compare.interop import kinds
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import select

# The bits of the mantissa, and the exponent's bias. They have no infinity, and -0 is the NaN.
FORMATS = {"float8_e5m2fnuz": (2, 16), "float8_e4m3fnuz": (3, 8)}
SIGN = 0x80


def name_of(value: Any) -> str | None:
    """Return the dtype of a tensor, if it is one of these."""
    name = str(getattr(value, "dtype", "")).removeprefix("torch.")
    return name if name in FORMATS else None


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
        return np.ma.array(_decode(None, (codes.data, name)), mask=codes.mask)
    return _decode(None, (codes, name))


def _values(given: Any, name: str) -> Any:
    codes = lift(given)
    mantissa, bias = FORMATS[name]
    size = (codes & (SIGN - 1)).cast("int32")
    normal = (size * (1 << 23 - mantissa) + (127 - bias << 23)).bitcast("float32")
    value = select(size < 1 << mantissa, size.cast("float32") * least(name), normal)
    signed = select(codes.equals(SIGN), math.nan, select(codes > SIGN, -value, value))
    return fresh(convert(signed, "float16"))


_decode = unwatched(_values, ("codes", "dtype"))


def least(name: str) -> float:
    """Return the smallest subnormal."""
    return 2.0 ** (1 - sum(FORMATS[name]))

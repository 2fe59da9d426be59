"""Values as text, with no more digits than their dtype holds."""

import math
from typing import Any

import numpy as np

from akg_compare import dtypes

_NARROW = frozenset(dtypes.FLOATS) - {"float64"}


def format_values(values: tuple[Any, Any], types: tuple[str, str]) -> tuple[str, str]:
    """Write two values so that each reads back in its dtype, and unequal ones look unequal."""
    one, other = _shortest(values[0], types[0]), _shortest(values[1], types[1])
    if one == other and values[0] != values[1]:
        # 0.1 as bfloat16 is not 0.1 as float32.
        wider = dtypes.promote(*types) if _NARROW.issuperset(types) else "float64"
        one, other = (_shortest(value, wider) for value in values)
    return "null" if one is None else str(one), "null" if other is None else str(other)


def _shortest(value: Any, dtype: str) -> Any:
    """Return the number with the fewest digits that `dtype` rounds to this value."""
    if isinstance(value, complex) and dtype == "complex64":
        return complex(_shortest(value.real, "float32"), _shortest(value.imag, "float32"))
    if not (isinstance(value, float) and dtype in _NARROW and math.isfinite(value)):
        return value
    cast = dtypes.to_numpy(dtype).type
    with np.errstate(all="ignore"):
        if dtype in ("float16", "float32"):
            texts = [np.format_float_scientific(cast(value))]
        else:
            texts = [f"{value:.{digits}e}" for digits in range(4)]
        short = next((n for n in map(float, texts) if float(cast(n)) == value), value)
    # 448.0 is no longer than 450.0.
    return short if len(str(short)) < len(str(value)) else value

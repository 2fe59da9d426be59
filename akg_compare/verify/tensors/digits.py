"""Values as text, with no more digits than their dtype holds."""

from collections.abc import Sequence

from akg_compare import dtypes

_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344, "float16": 65504}
_LARGEST |= {"bfloat16": 2.0**128 - 2**120, "float32": 2.0**128 - 2**104}


def format_values(values: Sequence[object], types: tuple[str, str]) -> tuple[str, str]:
    """Write two values so that each reads back in its dtype, and unequal ones look unequal."""
    one, other = _shortest(values[0], types[0]), _shortest(values[1], types[1])
    if one == other and values[0] != values[1]:
        # 0.1 as bfloat16 is not 0.1 as float32.
        wider = dtypes.promote(*types) if _LARGEST.keys() >= {*types} else "float64"
        one, other = (_shortest(value, wider) for value in values)
    return one, other


def _shortest(value: object, dtype: str) -> str:
    """Write the number with the fewest digits that `dtype` rounds to this value."""
    if isinstance(value, float) and abs(value) <= _LARGEST.get(dtype, -1):
        cast = dtypes.to_numpy(dtype).type
        if dtype in ("float16", "float32"):
            own = cast(value)
            short = float(str(own)) if float(own) == value else value
        else:
            tried = (float(f"{value:.{digits}e}") for digits in range(4))
            short = next((each for each in tried if float(cast(each)) == value), value)
        # 448.0 is no longer than 450.0.
        return str(value if value.is_integer() and abs(value) < 1e16 else short)
    if isinstance(value, complex) and dtype == "complex64":
        return str(complex(*(float(_shortest(n, "float32")) for n in (value.real, value.imag))))
    return "null" if value is None else str(value)

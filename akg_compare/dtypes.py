"""The supported dtypes, by name, and how they promote."""

import functools
import sys

import numpy as np

from akg_compare.errors import DTypeError
from akg_compare.forks import no_fork

SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
FLOATS = ("float16", "bfloat16", "float32", "float64", *FLOAT8)
COMPLEX = ("complex64", "complex128")
DTYPES = ("bool", *INTEGERS, *FLOATS, *COMPLEX)
# No operator takes these, but `diff` and `check` do.
FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")
MEASURED = (*DTYPES, *FNUZ)

# The types of Python scalars. They are weak (NEP 50): a tensor beside one decides the precision.
SCALAR_TYPES = {"weak_bool": bool, "weak_int": int, "weak_float": float, "weak_complex": complex}
WEAK_TYPES: dict[type, str] = {kind: name for name, kind in SCALAR_TYPES.items()}
WEAK_DEFAULT = {name: np.dtype(kind).name for name, kind in SCALAR_TYPES.items()}

_NOT_IN_NUMPY = {"bfloat16": 2, **dict.fromkeys(FLOAT8 + FNUZ, 1)}


def name_of(dtype: object, argument: str = "dtype") -> str:
    """Return our name for a NumPy, torch or TVM dtype, or for a dtype's name."""
    try:
        name = _spelled(dtype)
    except TypeError:  # It cannot be hashed.
        name = _spelled.__wrapped__(dtype)
    if name not in DTYPES:
        fix = f"convert it to one of {', '.join(DTYPES)}"
        raise DTypeError(f"{argument} has the unsupported dtype {name}; {fix}")
    return name


@functools.lru_cache(maxsize=256, typed=True)
def _spelled(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    try:
        return name if name in DTYPES or dtype is None else np.dtype(dtype).name  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        return str(dtype)


@functools.cache
def to_numpy(name: str) -> np.dtype:
    """Return the NumPy dtype of that name."""
    if name in _NOT_IN_NUMPY:
        with no_fork:
            import ml_dtypes
        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


@functools.cache
def itemsize(name: str) -> int:
    """Return the bytes that one element takes."""
    return _NOT_IN_NUMPY.get(name) or np.dtype(name).itemsize


def part_of(name: str) -> str:
    """Return the dtype of a complex number's parts; a real dtype is its own part."""
    return {"complex64": "float32", "complex128": "float64"}.get(name, name)


def width(name: str) -> int:
    """Return the real numbers in one element."""
    return 2 if name in COMPLEX else 1


def bits_of(value: float, name: str) -> int:
    """Return the bits of a number as this dtype, in a signed integer."""
    return int.from_bytes(np.array(value, to_numpy(name)).tobytes(), sys.byteorder, signed=True)


@functools.cache
def integer_range(name: str) -> tuple[int, int]:
    """Return the lowest and the highest value of an integer dtype."""
    limits = np.iinfo(name)
    return int(limits.min), int(limits.max)


def is_inexact(name: str) -> bool:
    """Say whether the type can hold a NaN."""
    return WEAK_DEFAULT.get(name, name) in FLOATS + COMPLEX + FNUZ


def promote(*names: str) -> str:
    """Return the dtype in which NumPy 2 would combine operands of these types."""
    strong = [name for name in names if name not in WEAK_DEFAULT]
    if not strong:
        return functools.reduce(_promote_pair, (WEAK_DEFAULT[name] for name in names))
    # Floats first, as NumPy does: int8, uint8 and float16 meet in float16, not float32.
    common = functools.reduce(_promote_pair, sorted(strong, key=is_inexact, reverse=True))
    if "weak_complex" in names:
        return _promote_pair(common, "complex64") if is_inexact(common) else "complex128"
    if "weak_float" in names and not is_inexact(common):
        return "float64"
    if "weak_int" in names and common == "bool":
        return "int64"
    return common


def _promote_pair(first: str, second: str) -> str:
    if first == second:
        return first
    for narrow, other in ((first, second), (second, first)):
        if narrow in _NOT_IN_NUMPY:
            if other == "bool" or (narrow == "bfloat16" and other in ("int8", "uint8")):
                return narrow
            return _promote_pair("float32", "float32" if other in _NOT_IN_NUMPY else other)
    return np.promote_types(first, second).name

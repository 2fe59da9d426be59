"""What is shared by the rules that imitate pandas, Polars and other column libraries.

A rule gets its operands with no labels, and what the library itself gave for stand-ins of them.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated import nulls
from akg_compare.frontend.annotated.times import is_time
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    carrying,
    decline,
    meaning_of,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, rank_of, typed
from akg_compare.frontend.values import Operand, Traced, array, is_python
from akg_compare.interop.columns.column import Meaning
from akg_compare.ir.ops import Fault


class How(NamedTuple):
    """The operation, as in "sum"; and the dtype, the unit and the value that stand-ins gave."""

    op: str
    dtype: str
    meaning: Meaning
    model: Any


Rule = Callable[..., Traced]


def kind_of(x: Operand) -> str:
    """Return NumPy's letter for a dtype, with "i" for unsigned integers too."""
    dtype = meaning_of(x).dtype if is_time(x) else dtypes.to_numpy(dtype_of(values_of(x)))
    return dtype.kind.replace("u", "i")


def has_times(*operands: Operand) -> bool:
    return any(map(is_time, operands))


def only(kinds: str, rule: Rule) -> Rule:
    """Return a rule for first operands of these kinds."""

    @functools.wraps(rule)
    def limited(how: How, x: Traced, *rest: Operand, **named: Operand) -> Traced:
        return rule(how, x, *rest, **named) if kind_of(x) in kinds else decline("for this dtype")

    return limited


def narrowed(valid: Traced | None, mask: Traced) -> Traced:
    return mask if valid is None else valid & mask


def raising(result: Traced, has_failed: Traced, valid: Traced | None = None) -> Traced:
    return failing(result, narrowed(valid, has_failed), Fault.SCALAR_OVERFLOW)


def exactly(x: Traced, dtype: str) -> Traced:
    """Convert an operand, and raise if that changes a number."""
    own = values_of(x)
    result = typed(own, dtype)
    if dtype_of(own) == dtype or (is_python(own) and dtype_of(own) == "int64" != dtype):
        return result
    is_same = (cast(result, dtype_of(own)) == own) & (result == own)
    return raising(result, ~is_same & (own == own), valid_of(x))


def has_nanoseconds(x: Traced) -> bool:
    """Say whether a scalar counts nanoseconds, which Arrow and Polars drop."""
    if is_time(x) and x.dtype == "M8":
        decline("beside NaT")
    return is_time(x) and not x.ndim and x.dtype.str.endswith("[ns]")


def without_nan(x: Operand) -> Traced:
    """Return a column in which NaN and NaT are null."""
    if kind_of(x) not in "fmM":
        return x
    valid = narrowed(valid_of(x), ~np.isnan(nulls.known(x)))
    return AnnotatedArray(values_of(x), valid, meaning_of(x))


def as_nullable(value: Operand) -> Traced:
    """Since version 3, pandas makes NA of each NaN that a step gives, unless told not to."""
    is_na = (sys.modules["pandas"].array([0.0], "Float64") / 0).isna()[0]
    is_number = type(value) is float and not math.isnan(value)
    if is_number or isinstance(value, str) or not is_na or kind_of(value) != "f":
        return value
    return without_nan(value if isinstance(value, AnnotatedArray) else array(value))


def nan_as_null(rule: Rule) -> Rule:
    @functools.wraps(rule)
    def changed(how: How, *operands: Operand, **options: Operand) -> Traced:
        return as_nullable(rule(how, *operands, **options))

    return changed


def polars_scalar(x: Traced, column: Traced) -> Traced:
    """A scalar takes the dtype of a column of floats, and the unit of one of times."""
    if rank_of(values_of(x)) or not rank_of(values_of(column)):
        return x
    kinds = kind_of(column) + kind_of(x)
    if kinds in ("MM", "mm"):
        # A scalar is one of Python's, which count microseconds.
        x = x.astype(f"{kinds[0]}8[us]") if has_nanoseconds(x) else x
        return x if column.dtype == "M8[D]" else x.astype(column.dtype)
    if kinds in ("ff", "fi"):
        return carrying(typed(values_of(x), dtype_of(values_of(column))), valid_of(x))
    is_python_float = kinds == "if" and dtype_of(values_of(x)) == "float64"
    return x if kinds in ("ii", "bb") or is_python_float else decline("beside this scalar")

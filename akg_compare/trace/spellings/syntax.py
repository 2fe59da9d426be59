"""Python's operators and built-ins on traced values. Among numbers they keep Python's meaning."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, TraceError
from akg_compare.ir import nodes, scalars
from akg_compare.ir.ops import Fault
from akg_compare.shapes import sizes
from akg_compare.shapes.dims import Dim, Size
from akg_compare.trace.spellings import common, ufuncs
from akg_compare.trace.spellings.common import cast, dtype_of, failing, rank_of
from akg_compare.trace.table import spelled
from akg_compare.trace.tracing import Access
from akg_compare.trace.values import (
    Number,
    Traced,
    array,
    fresh,
    is_python,
    lift,
    number,
    operate,
    plain,
    refusal_of,
    type_of,
)

# Python unpacks, or loops over, an axis of up to this size.
MAX_UNPACKED = 64
_MAX_POWER = 8
PYTHON = scalars.PYTHON_OPERATORS | {"left_shift": operator.lshift, "right_shift": operator.rshift}
_TESTS: dict[str, Callable[[Size, Size], Size]] = {
    "less": lambda a, b: sizes.is_positive(sizes.minus(b, a)),
    "less_equal": lambda a, b: sizes.is_positive(sizes.minus(sizes.plus(b, 1), a)),
    "greater": lambda a, b: _TESTS["less"](b, a),
    "greater_equal": lambda a, b: _TESTS["less_equal"](b, a),
    "not_equal": sizes.differs,
    "equal": lambda a, b: sizes.minus(1, sizes.differs(a, b)),
}
_SUMS: dict[str, Any] = {"add": sizes.plus, "subtract": sizes.minus, "multiply": sizes.times}
_SUMS |= {"negative": functools.partial(sizes.minus, 0)}
_DIVISIONS = {"floor_divide": sizes.over, "remainder": operator.mod}


@spelled("", "._operator")
def _operator(name: str, *operands: Any) -> Any:
    if name == "matmul":
        raise TraceError(refusal_of("@ or np.matmul"))
    if any(each is None or isinstance(each, str) for each in operands):
        if name in ("equal", "not_equal") and all(map(_is_no_array, operands)):
            return name == "not_equal"
        raise DTypeError(f"an operand of {name} is None or a string; test for that with `is`")
    kinds = {getattr(each, "_kind", type(each)) for each in operands}
    if any(isinstance(each, list | tuple) for each in operands):
        if kinds == {tuple} and name in ("add", "equal", "not_equal"):
            return PYTHON[name](*map(tuple, operands))
        if kinds == {list} and name == "add":
            return [*operands[0], *operands[1]]
    if not all(map(is_python, operands)):
        return (
            ufuncs.power(operands[0], operands[1], True)
            if name == "power"
            else operate(name, *operands)
        )
    is_small_power = type(operands[-1]) is int and operands[-1] in range(_MAX_POWER)
    if name not in scalars.PYTHON_OPERATORS or (name == "power" and not is_small_power):
        if name == "power" and type(operands[1]) is float and _is_from_data(operands[0]):
            return Number(lift(ufuncs.power(array(operands[0]), operands[1])))
        return PYTHON[name](*plain(operands))
    if not any(isinstance(each, Number) for each in operands):
        return fresh(scalars.python_node(name, *map(lift, operands)))
    return _of_sizes(name, operands) if _are_sizes(name, operands) else _of_numbers(name, operands)


def _is_no_array(value: Any) -> bool:
    return value is None or isinstance(value, str) or is_python(value)


def _is_from_data(value: Any) -> bool:
    return isinstance(value, Number) and value._size is None and value._work_out is None


def _size_of(value: Any) -> Any:
    if isinstance(value, Number):
        return value._size
    return value if type(value) is int and abs(value) < 2**31 else None


def _are_sizes(name: str, operands: tuple[Any, ...]) -> bool:
    if any(_size_of(each) is None for each in operands):
        return False
    return name in _TESTS or name in _SUMS or (name in _DIVISIONS and bool(operands[1] != 0))


def _of_sizes(name: str, operands: tuple[Any, ...]) -> Any:
    size = (_TESTS | _SUMS | _DIVISIONS)[name](*map(_size_of, operands))
    if name not in _TESTS:
        return number(size)
    return Number(nodes.size(size).differs(0), size) if isinstance(size, Dim) else bool(size)


def _of_numbers(name: str, operands: tuple[Any, ...]) -> Number:
    """Have a kernel work out what Python would, as far as int64 and float64 reach."""
    given = list(operands)
    if name not in _TESTS and not name.startswith("bitwise"):
        given = [cast(n, "int64") if dtype_of(n) == "bool" else n for n in given]
    result = ufuncs.power(array(given[0]), given[1]) if name == "power" else operate(name, *given)
    if name in ("divide", *_DIVISIONS) and (isinstance(given[1], Traced) or not given[1]):
        result = failing(result, array(given[1]) == 0, Fault.DIVISION_BY_ZERO)
    if any(map(_is_from_data, operands)):
        return Number(lift(result))
    return Number(lift(result), work_out=lambda: PYTHON[name](*plain(operands)))


@spelled("", "._augmented")
def _augmented(name: str, target: Traced, other: Any) -> Any:
    """Work in place on an array. Only a scalar is replaced."""
    result = _operator(name, target, other)
    if is_python(target) or type(target) is not Traced or target._storage.is_scalar:
        return result
    if not target.ndim and target._storage.access is Access.SCALAR:
        return result
    if not common.can_cast(dtype_of(result), dtype_of(target)):
        cause = f"an in-place step gives {dtype_of(result)}, which {dtype_of(target)} cannot take"
        raise DTypeError(f"{cause}; write it out, as in x = x / 2")
    return common.update(target, cast(result, dtype_of(target)), other)


spelled("", "._positive")(lambda x: x if is_python(x) else x.copy("K"))


@spelled("", "._length")
def length(x: Traced) -> Any:
    if not x.ndim:
        raise TraceError("a scalar has no len() and no items; give it an axis with np.atleast_1d")
    return x.shape[0]


@spelled("", "._rows")
def _rows(x: Traced) -> list[Traced]:
    if (count := plain(length(x))) > MAX_UNPACKED:
        raise TraceError(
            f"Python cannot loop over {count} rows of a traced value, only over {MAX_UNPACKED}; "
            "apply the step to the whole array, and use .sum(0) or .any(0) for the built-ins"
        )
    return [x[at] for at in range(count)]


@spelled("", "._round")
def _round(x: Traced, digits: Any = None) -> Any:
    if rank_of(x):
        raise TraceError("round() does not take an array; write np.round(x)")
    if digits is None:
        return as_python(int, np.rint(x) if dtypes.is_inexact(dtype_of(x)) else x)
    if is_python(x):
        fix = "Python rounds by decimal digits; return the number, and round it after the call"
        return round(plain(x, fix), plain(digits))
    return np.round(x, digits)


@spelled("", "._as_python")
def as_python(kind: type, x: Traced) -> Any:
    """Return `float(x)`, `int(x)` or `bool(x)`, as a number that the call works out."""
    if rank_of(x):
        return kind(x)
    if is_python(x) and dtype_of(x) == np.dtype(kind).name:
        return x
    if lift(x).is_weak and kind is float:
        return fresh(scalars.python_node("float", lift(x)))
    if is_python(x) and not _is_from_data(x):
        if kind is int:
            return int(plain(x))
        return Number(lift(cast(x, kind)), work_out=lambda: kind(plain(x)))
    result = cast(x, kind)
    if kind is int and dtype_of(x) not in ("bool", *dtypes.SIGNED, *dtypes.UNSIGNED[:-1]):
        result = failing(result, ~(abs(cast(x, "float64")) < 2.0**63), Fault.SCALAR_OVERFLOW)
    return Number(lift(result))


@spelled("", "._extreme")
def extreme(builtin: Callable[..., Any], *values: Any) -> Any:
    """Return Python's `max` or `min` of scalars: the first, unless a later one beats it."""
    if all(_size_of(each) is not None for each in values):
        rule = sizes.larger if builtin is max else sizes.smaller
        return number(functools.reduce(rule, map(_size_of, values)))
    best = values[0]
    for each in values[1:]:
        beats = each > best if builtin is max else each < best
        if isinstance(beats, Traced):
            best = operate("where", beats, each, best)
        elif beats:
            best = each
    if not all(map(is_python, values)):
        return best
    if any(map(_is_from_data, values)):
        return Number(lift(array(best)))
    if len(set(map(type_of, values))) > 1:
        return builtin(plain(values))
    return Number(lift(array(best)), work_out=lambda: builtin(plain(values)))

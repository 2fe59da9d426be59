"""Python scalars: arithmetic among them, and the number by which one reaches a kernel."""

import math
import operator
from collections.abc import Callable
from typing import Any

from akg_compare import dtypes
from akg_compare.errors import DivisionByZeroError, DomainError, DTypeError, ScalarOverflowError
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import Encoding, Op

# Between two Python scalars, a fused function's operators keep Python's meaning.
PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": lambda value: ~int(value),
    "negative": operator.neg,
    "abs": operator.abs,
    "float": float,
    "max": max,
    "min": min,
    # For a tolerance: NaN allows nothing, and infinity more than any distance.
    "ceil": lambda value: math.ceil(min(value, 2**1100)) if value > 0 else 0,
}
_SAMPLES = {name: kind(1) for kind, name in dtypes.WEAK_TYPES.items()}


def python_node(name: str, *operands: Node) -> Node:
    """Return the node of a Python operator on Python scalars."""
    try:
        sample = PYTHON_OPERATORS[name](*(_SAMPLES[each.dtype] for each in operands))
    except TypeError as error:
        raise DTypeError(f"{name} of Python scalars: {error}; convert them first") from None
    return Node(Op.PYTHON, operands, dtypes.WEAK_TYPES[type(sample)], name)


def evaluate(name: str, *values: complex) -> complex:
    """Work out a Python operator at the call."""
    try:
        return PYTHON_OPERATORS[name](*values)
    except ZeroDivisionError:
        raise DivisionByZeroError(f"{name} of the scalars {values} divides by zero") from None
    except OverflowError:
        raise ScalarOverflowError(f"{name} of the scalars is too large for a float") from None


def encoded(scalar: Node, encoding: Encoding) -> Node:
    """Return the kernel's view of a weak node."""
    dtype = "int8" if encoding.kind == "side" else encoding.dtype
    return Node(Op.SCALAR, (scalar,), dtype, encoding)


def encode(scalar: Any, encoding: Encoding, name: str) -> float:
    """Return the number that the kernel sees."""
    kind, dtype = encoding
    if kind == "truth":
        return int(scalar != 0)
    if kind == "share":
        if 0 <= scalar <= 1:
            return float(scalar)
        raise DomainError(
            "q is NaN or out of range; give a quantile from 0 to 1, or a percentile from 0 to 100"
        )
    if kind in ("real", "imag"):
        try:
            return float(getattr(scalar, kind))
        except OverflowError:
            raise ScalarOverflowError(f"{name} is too large for a float; use inf") from None
    low, high = dtypes.integer_range(dtype)
    if kind == "side":
        return (scalar > high) - (scalar < low)
    if low <= scalar <= high or kind in ("clamp", "lower" if scalar < low else "upper"):
        return min(max(int(scalar), low), high)
    shown = scalar if scalar.bit_length() < 200 else f"an integer of {scalar.bit_length()} bits"
    raise ScalarOverflowError(
        f"{name} is {shown}, which does not fit {dtype} ({low} to {high}); convert the other "
        "operand to a wider dtype"
    )

"""Exact, fast tensor comparisons: a tensor-expression DSL on Apache TVM."""

from akg_compare.core.errors import (
    DivisionByZeroError,
    DTypeError,
    Error,
    FormatError,
    OptionError,
    ScalarOverflowError,
    ShapeError,
    TargetError,
    TraceError,
    UndeterminedError,
)

__version__ = "0.1.0"

__all__ = [
    "DTypeError",
    "DivisionByZeroError",
    "Error",
    "FormatError",
    "OptionError",
    "ScalarOverflowError",
    "ShapeError",
    "TargetError",
    "TraceError",
    "UndeterminedError",
]

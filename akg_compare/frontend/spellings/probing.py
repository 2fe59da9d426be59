"""Calls the real library on small samples, to learn a step's result type or its error."""

import contextlib
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.spellings.common import dtype_of, rank_of
from akg_compare.frontend.values import Operand, is_python, type_of
from akg_compare.ir import scalars

# Python's operators as an array gets them, by the name of their ufunc.
OPERATORS: dict[str, Callable[..., Any]] = {
    **scalars.PYTHON_OPERATORS,
    "positive": operator.pos,
    "invert": operator.invert,
    "matmul": operator.matmul,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
}


def in_place(name: str) -> Callable[..., object]:
    """Return an operator's augmented form, such as `operator.iadd` for "add"."""
    return getattr(operator, f"i{OPERATORS[name].__name__.rstrip('_')}")


def sample(value: Operand, size: int = 1) -> Any:
    """Return 1 in an operand's type: a Python number, a NumPy scalar, or `size` on each axis."""
    if is_python(value):
        return dtypes.SCALAR_TYPES[type_of(value)](1)
    return np.ones((size,) * rank_of(value), dtypes.to_numpy(dtype_of(value)))[()]


def function_of(key: str) -> Callable[..., object]:
    """Return the real function behind "np.sum", ".sum", an operator's name or "_item"."""
    if key.startswith("np."):
        return operator.attrgetter(key[3:])(np)
    if not key.startswith("."):
        return operator.getitem if key == "_item" else OPERATORS[key]

    def method(x: object, *arguments: object, **keywords: object) -> object:
        found = getattr(x, key[1:])
        return found(*arguments, **keywords) if callable(found) else found

    return method


def tried(
    function: Callable[..., object],
    arguments: Iterable[object],
    keywords: Mapping[str, object],
    may_warn: bool = False,
) -> Any:
    """Return what a function gives, or the error that it raises."""
    quiet = contextlib.nullcontext() if may_warn else warnings.catch_warnings(action="ignore")
    with quiet, np.errstate(all="ignore"):
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            return error.with_traceback(None)
        except BaseException as error:
            # Polars raises this for a panic in Rust.
            if type(error).__name__ != "PanicException":
                raise
            return RuntimeError(str(error))

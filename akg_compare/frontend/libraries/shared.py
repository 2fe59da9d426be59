"""What torch and JAX do alike, and NumPy does otherwise."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TraceError
from akg_compare.frontend.annotated.value import Step
from akg_compare.frontend.spellings.common import cast, dtype_of, typed
from akg_compare.frontend.spellings.numbers import PYTHON
from akg_compare.frontend.spellings.tensors import on_the_way_to
from akg_compare.frontend.values import Traced, is_python

# Python's operators as an array gets them.
OPERATORS = PYTHON | {"invert": operator.invert}


def refuse(library: str, step: str, way: str = "with NumPy's function") -> NoReturn:
    raise TraceError(
        f"{step} cannot be traced with {library}'s very values; compute it before or after the "
        f"call, or write it {way}, which has NumPy's values"
    )


def converted(value: Any, dtype: str, is_checked: bool = False) -> Any:
    """Return an operand as a dtype. An integer wraps round, unless it is Python's and checked."""
    if is_checked and is_python(value) and dtype in dtypes.INTEGERS:
        # torch lets a negative number wrap round an unsigned dtype even here.
        is_negative = type(value) is int and -dtypes.integer_range(dtype)[1] <= value < 0
        if not is_negative:
            return typed(value, dtype)
    if type(value) is int and dtype in dtypes.INTEGERS:
        return cast(np.uint64(value % 2**64), dtype)
    return cast(on_the_way_to(dtype, value), dtype)


def with_converted(step: Step, keys: Iterable[Any], dtype: str, is_checked: bool = False) -> Step:
    """Return the step with these operands, or the items of those that are lists, as a dtype."""

    def convert(value: Any) -> Any:
        items = getattr(value, "_items", value) if isinstance(value, Traced) else value
        if isinstance(items, list | tuple):
            return [*map(convert, items)]
        if type(value) is int and dtype in dtypes.INTEGERS and step.op == "remainder":
            # A divisor that stays a constant needs no check.
            return int(np.uint64(value % 2**64).astype(dtype))
        return converted(value, dtype, is_checked)

    return step._replace(operands=step.operands | {k: convert(step.operands[k]) for k in keys})


def remainder(step: Step, flushed: Callable[[Any], Any] = lambda value: value) -> Any:
    """Unlike NumPy's, a remainder of zero has the sign of the dividend."""
    left, right = step.given
    if dtype_of(left) not in dtypes.FLOATS:
        return step.run()
    rest = np.fmod(left, right := flushed(right))
    own = flushed(rest)
    return np.where((own != 0) & ((own < 0) != (right < 0)), flushed(own + right), rest)

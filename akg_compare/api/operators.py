"""What stands behind each public operator: its row of the table, as a `Function`."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from akg_compare.api import annotated_operands
from akg_compare.api import assumptions as symbolic
from akg_compare.errors import DTypeError, OptionError
from akg_compare.frontend.dispatch.function import Function, Results
from akg_compare.frontend.values import Traced, plain
from akg_compare.ir import operators
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import COMPARISONS
from akg_compare.ir.shapes.dims import Dim

# These would find the plan of the integer that they equal.
_NO_AXES = (bool, float, np.bool_, np.floating)


class _Operator(Function):
    """Its options are pairs of a keyword and a value."""

    def __init__(self, name: str, parameters: tuple[str, ...]) -> None:
        super().__init__()
        self._name, self._parameters = name, parameters

    def names(self, options: Any, count: int) -> Sequence[str]:
        return self._parameters

    def trace(self, options: Any, operands: list[Node], shapes: Any) -> Results:
        named = dict(zip(self._parameters, operands, strict=True))
        built = operators.build(self._name, named, **dict(options or ()))
        return Results(built, is_tuple=True) if isinstance(built, tuple) else Results([built])

    def route(self, options: Any, out: Any, operands: tuple[Any, ...]) -> Any:
        traced = next((each for each in operands if isinstance(each, Traced)), None)
        if traced is not None:
            if out is not None:
                raise DTypeError("out= cannot be used inside a fused function; pass it to the call")
            named = dict(zip(self._parameters, operands, strict=True))
            return traced._call("._apply", self._name, named, **dict(options or ()))
        if any(map(_may_hold_dims, operands)) and any(map(symbolic.holds_dims, operands)):
            if self._name not in COMPARISONS or options or out is not None or len(operands) > 2:
                fix = "those take the six comparisons, with no options, and Python's + - * // %"
                raise DTypeError(f"{self._name} was given a symbolic dimension; {fix}")
            return symbolic.compare(self._name, *operands)
        if options:
            options = plain(options)
            try:
                hash(options)
            except TypeError:
                raise OptionError(f"the options {dict(options)} must be plain values") from None
        return annotated_operands.call(
            self._name, self._parameters, super().route, options, out, operands
        )


@functools.cache
def caller(name: str, *parameters: str) -> Callable[..., Any]:
    """Return an operator's `call(options, out, *operands)`, for these or its usual operands."""
    return _Operator(name, parameters or operators.OPERATORS[name].parameters).call


def call_with(name: str, options: Any, **operands: Any) -> Any:
    """Call an operator with its usual operands, and those of the others that are not None."""
    usual = operators.OPERATORS[name].parameters
    given = {key: each for key, each in operands.items() if each is not None or key in usual}
    return caller(name, *given)(options, None, *given.values())


def typed_if_empty(operand: Any, dtype: str) -> Any:
    """An empty list has no dtype of its own to be refused for."""
    return np.zeros(0, dtype) if type(operand) in (list, tuple) and not operand else operand


def axis_options(axis: Any, keepdims: bool) -> tuple[tuple[str, Any], ...]:
    """Return the options of a reduction."""
    for each in axis if type(axis) is tuple else (axis,):
        if isinstance(each, _NO_AXES):
            raise DTypeError(f"axis must be an integer, not {type(each).__name__}")
    return ("axis", axis), ("keepdims", keepdims)


def check_tolerance(tolerance: Any) -> None:
    """Refuse a tolerance that nothing could be within."""
    if isinstance(tolerance, numbers.Real) and not tolerance >= 0:  # type: ignore[operator]
        raise OptionError(f"tolerance is {tolerance}; give zero or a positive number")


def _may_hold_dims(operand: Any) -> bool:
    if isinstance(operand, np.ndarray):
        return operand.dtype.hasobject
    if isinstance(operand, list | tuple):
        # Long lists of plain numbers are common, and this test of them runs in C.
        return not set(map(type, operand)) <= {bool, int, float, complex}
    return isinstance(operand, Dim)

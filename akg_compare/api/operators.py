"""What stands behind each public operator: its row of the table, as a `Function`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from akg_compare.api import assumptions
from akg_compare.errors import DTypeError, OptionError
from akg_compare.frontend.annotated import results
from akg_compare.frontend.annotated.times import as_dtype
from akg_compare.frontend.dispatch.function import Function, Options, Results, Shapes
from akg_compare.frontend.tracing import Array
from akg_compare.frontend.values import AxisLike, Operand, Traced, array, plain
from akg_compare.frontend.whole import OUT_INSIDE, unwatched
from akg_compare.interop.columns import frames, labels, reading
from akg_compare.interop.columns.column import Column, Opaque
from akg_compare.interop.te_tensors import Complex
from akg_compare.ir import operators
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import COMPARISONS
from akg_compare.ir.shapes.dims import Dim

# An operand of a public operator. Only the six comparisons take symbolic dimensions.
ArrayLike: TypeAlias = "Operand | Complex | Dim | Sequence[ArrayLike]"

# As keys, these would find the plan of the integer that they equal.
_NOT_AXES = (bool, float, np.bool_, np.floating)
# A set or a list of edges is not aligned with the elements, so its labels do not matter.
_LOOKUPS = ("isin", "searchsorted")
_WHOLE_COMPARISONS = ("allclose", "array_equal")


class OperatorFunction(Function):
    """A row of the operator table, with the options and operands that `operator` was given."""

    def __init__(self, name: str, options: Sequence[str], parameters: Sequence[str]) -> None:
        super().__init__()
        self._name, self._options, self._parameters = name, options, parameters
        self.needs_arrays = "" if operators.OPERATORS[name].is_elementwise else name

    def names(self, options: Options, count: int) -> Sequence[str]:
        return self._parameters

    def _keywords(self, options: Options) -> dict[str, Options]:
        values = options if len(self._options) > 1 else [options]
        pairs = zip(self._options, values, strict=False)
        return {key: value for key, value in pairs if key != "dtype" or value is not None}

    def trace(self, options: Options, operands: list[Node], shapes: Shapes) -> Results:
        named = dict(zip(self._parameters, operands, strict=True))
        built = operators.build(self._name, named, **self._keywords(options))
        return Results(built, is_tuple=True) if isinstance(built, tuple) else Results([built])

    def route(self, options: Options, out: Array, operands: tuple[Array, ...]) -> Array:
        for each in operands:
            if isinstance(each, Traced):
                if out is not None:
                    raise DTypeError(OUT_INSIDE)
                return self._in_trace(each, options, operands)
        if any(map(assumptions.holds_dims, operands)):
            is_bare = options is None and out is None and len(operands) == 2
            if self._name not in COMPARISONS or not is_bare:
                fix = "those take the six comparisons, with no options, and Python's + - * // %"
                raise DTypeError(f"{self._name} was given a symbolic dimension; {fix}")
            return assumptions.compare(self._name, *operands)
        options = plain(options)
        try:
            hash(options)
        except TypeError:
            given = self._keywords(options)
            raise OptionError(f"the options {given} must be plain values") from None
        return self._on_arrays(options, out, operands)

    def _in_trace(self, traced: Traced, options: Options, operands: Sequence[Array]) -> Array:
        named = dict(zip(self._parameters, operands, strict=True))
        return traced._call("._apply", self._name, named, **self._keywords(options))

    def _on_arrays(self, options: Options, out: Array, given: Sequence[Array]) -> Array:
        """Operands with nulls, times or units, and rules that need sizes, go through the tracer."""
        name, parameters = self._name, self._parameters
        if results.is_masked(out):
            return results.write(out, self._on_arrays(options, None, given))
        makes_time = name == "astype" and as_dtype(options) is not None
        is_traced = makes_time or operators.OPERATORS[name].needs_sizes
        if not (is_traced or any(map(reading.may_be_annotated, given))):
            return super().route(options, out, tuple(given))
        if name not in _LOOKUPS:
            labels.check(zip(parameters, given, strict=True), from_left=name == "filter")
        is_mixed = any(frames.names_of(n) is not None and not frames.is_one_array(n) for n in given)
        if is_mixed and (operators.OPERATORS[name].is_elementwise or name in _WHOLE_COMPARISONS):
            result = self._by_column(options, given)
            return result if out is None else results.write(out, result)
        read = tuple(map(reading.read, given, parameters))
        if not (is_traced or is_mixed or any(isinstance(each, Column) for each in read)):
            if any(map(reading.may_be_annotated, read)):
                return super().route(options, out, read)
            return self.call(options, out, *read)
        return _fused(self, options, repr(options))(out, tuple(map(_unlabelled, given, read)))

    def _by_column(self, options: Options, given: Sequence[Array]) -> Array:
        """Apply it to each column of frames whose columns have several dtypes."""
        if self._name == "array_equal" and len({np.shape(each) for each in given}) > 1:
            return np.False_
        columns = frames.by_column(given, frames.unlabelled_columns)
        found = [self._on_arrays(options, None, each) for each in columns]
        if self._name in _WHOLE_COMPARISONS:
            return np.bool_(all(found))
        if len({each.dtype.kind if each.dtype.kind in "mM" else "" for each in found}) > 1:
            cause = f"{self._name} gives times for some columns and numbers for others"
            raise DTypeError(f"{cause}; select one kind")
        return (np.ma.stack if any(map(results.is_masked, found)) else np.stack)(found, -1)


@functools.lru_cache(maxsize=256)
def _fused(operator: OperatorFunction, options: Options, _text: str) -> Callable[..., Array]:
    # The text tells apart options that compare equal, such as 1 and True.
    def step(*operands: Traced) -> Array:
        return operator._in_trace(array(0), options, operands)

    return unwatched(step, operator._parameters)


def _unlabelled(given: Array, read: Array) -> Array:
    """The labels have been checked. Text stays with its library, which will select from it."""
    if isinstance(read, Column):
        return given if isinstance(read.meaning, Opaque) else read
    return np.asarray(read) if labels.axes_of(read) and frames.names_of(read) is None else read


@functools.cache
def operator(name: str, options: str = "", *parameters: str) -> Callable[..., Array]:
    """Return the native `call(options, out, *operands)` of a row of the operator table.

    `options` names what is fixed in the kernel. The call takes None for no option, the value of
    a single one, or a tuple. `parameters` names the operands, if they are not just the row's.
    """
    parameters = parameters or operators.OPERATORS[name].parameters
    return OperatorFunction(name, options.split(), parameters).call


def check_axis(axis: AxisLike) -> None:
    for each in axis if type(axis) is tuple else (axis,):
        if isinstance(each, _NOT_AXES):
            raise DTypeError(f"axis must be an integer, not {type(each).__name__}")


def reduce(name: str, x: ArrayLike, axis: AxisLike, keepdims: bool, **optional: object) -> Array:
    """Call a reduction, with those of its optional operands that are not None."""
    if axis is not None:
        check_axis(axis)
    if not optional:
        return operator(name, "axis keepdims")((axis, keepdims), None, x)
    given = {key: each for key, each in optional.items() if each is not None}
    return operator(name, "axis keepdims", "x", *given)((axis, keepdims), None, x, *given.values())


def typed_if_empty(operand: ArrayLike, dtype: str) -> ArrayLike:
    """Give an empty list the dtype that is needed, since it has none of its own."""
    return np.zeros(0, dtype) if type(operand) in (list, tuple) and not operand else operand

"""An operator on operands with nulls, times, units or labels: a fused function of one step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from akg_compare.errors import DTypeError
from akg_compare.frontend.annotated import results
from akg_compare.frontend.annotated.times import as_dtype
from akg_compare.frontend.fusion import unwatched
from akg_compare.frontend.values import array
from akg_compare.interop.columns import frames, labels, reading
from akg_compare.interop.columns.column import Column, Opaque
from akg_compare.ir.operators import OPERATORS

# A set or a list of edges meets no element by its place.
_LOOKUPS = ("isin", "searchsorted")
_OF_PAIRS = ("allclose", "array_equal")

Route = Callable[[Any, Any, tuple[Any, ...]], Any]


def call(
    name: str,
    parameters: tuple[str, ...],
    plain: Route,
    options: Any,
    out: Any,
    given: Sequence[Any],
) -> Any:
    """Apply an operator, by the `plain` route if its operands turn out to be numbers alone."""
    if results.is_masked(out):
        return results.write(out, call(name, parameters, plain, options, None, given))
    makes_time = name == "astype" and as_dtype(options[0][1]) is not None
    if not (makes_time or any(map(reading.may_be_annotated, given))):
        return plain(options, out, (*given,))
    if name not in _LOOKUPS:
        labels.check(zip(parameters, given, strict=True), from_left=name == "filter")
    is_mixed = any(frames.names_of(n) is not None and not frames.is_one_array(n) for n in given)
    if is_mixed and (OPERATORS[name].is_elementwise or name in _OF_PAIRS):
        result = _by_column(name, functools.partial(call, name, parameters, plain, options), given)
        return result if out is None else results.write(out, result)
    read = [*map(reading.read, given, parameters)]
    if not (makes_time or is_mixed or any(isinstance(each, Column) for each in read)):
        return plain(options, out, (*read,))
    return _fused(name, parameters, options, repr(options))(out, (*map(_unlabelled, given, read),))


def _unlabelled(given: Any, read: Any) -> Any:
    """The labels have been checked. Text stays with its library, which will select from it."""
    if isinstance(read, Column):
        return given if isinstance(read.meaning, Opaque) else read
    return np.asarray(read) if labels.axes_of(read) and frames.names_of(read) is None else read


def _by_column(name: str, apply: Callable[..., Any], given: Sequence[Any]) -> Any:
    if name == "array_equal" and len({np.shape(each) for each in given}) > 1:
        return np.False_
    found = [apply(None, each) for each in frames.by_column(given, frames.unlabelled_columns)]
    if name in _OF_PAIRS:
        return np.bool_(all(found))
    if len({each.dtype.kind if each.dtype.kind in "mM" else "" for each in found}) > 1:
        raise DTypeError(
            f"{name} gives times for some columns and numbers for others; select one kind"
        )
    return (np.ma.stack if any(map(results.is_masked, found)) else np.stack)(found, -1)


@functools.lru_cache(maxsize=256)
def _fused(name: str, parameters: tuple[str, ...], options: Any, _text: str) -> Any:
    # The text tells apart options that compare equal, such as 1 and True.
    def step(*operands: Any) -> Any:
        named = dict(zip(parameters, operands, strict=True))
        return array(0)._call("._apply", name, named, **dict(options or ()))

    return unwatched(step, parameters)

"""Checks a NumPy call by running it on arrays of one element in place of its operands.

NumPy then says which dtypes, casts and options it refuses, and whether it gives a scalar or an
array of no axes. No value comes from this.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, OptionError, TraceError
from akg_compare.frontend.spellings import probing
from akg_compare.frontend.spellings.shape_checks import for_out
from akg_compare.frontend.table import signature_of, spelled, words
from akg_compare.frontend.tracing import Writability
from akg_compare.frontend.values import (
    Number,
    Traced,
    array,
    fresh,
    has_traced,
    is_python,
    plain,
    traced_in,
    type_of,
)

# These parameters are passed as they are.
_OPTIONS = words("axis axes axis1 axis2 source destination ord ndmin")
# In these, a list is no array.
_SEQUENCES = words("shape arrays tup condlist choicelist")
_ITEMS = {"._item": ".__getitem__", "._set_item": ".__setitem__"}
# These need certain sizes, so a ValueError on one element says nothing of the real call.
_SIZED = words("""reshape broadcast_to sliding_window_view split array_split gradient cross choose
    concatenate stack select unravel_index ravel_multi_index histogram2d partition""")
# These raise a TypeError about sizes, or are no functions.
_UNCHECKED = words("average r_ c_ mgrid ogrid")
# An integer may be a size, so it is cut down to this.
_LARGEST = 3
_LONGEST_LIST = 64
_NUMPY = ("", "numpy")


class _Samples:
    """`are_exact` says whether the samples broadcast and join whenever the operands do."""

    def __init__(self, are_exact: bool) -> None:
        self.are_exact = are_exact

    def of(self, value: Any, parameter: str = "") -> Any:
        """Return a value's sample. It raises `NotImplementedError` for an annotated array."""
        kind = type(value)
        if parameter in _OPTIONS:
            return plain(value) if has_traced(value) else value
        if parameter == "key" and kind is tuple:
            return tuple(self.of(each, "key") for each in value)
        if parameter == "key" and (kind is slice or is_python(value)):
            return slice(None) if kind is slice else type_of(value) == "weak_bool" or 0
        if parameter in ("ddof", "correction") and value is not None:
            # One element has no degree of freedom to lose, and NumPy would warn of that.
            return 0
        if kind in (list, tuple) and len(value) <= _LONGEST_LIST:
            self.are_exact &= parameter in _SEQUENCES or len(value) == 1
            return kind(map(self.of, value))
        if kind is int and abs(value) < 2**63:
            return max(-_LARGEST, min(value, _LARGEST))
        if kind in (Traced, Number, float) and not getattr(value, "_label", ""):
            if is_python(value):
                return probing.sample(value)
            sample = _one_element(dtypes.to_numpy(type_of(value)), value._node.rank)
            if value._is_flat:
                return sample.flat
            return sample[()] if value._storage.is_scalar else sample
        if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            self.are_exact = False
            return _one_element(value.dtype, value.ndim)
        if isinstance(value, np.number):
            return kind(1)
        if isinstance(value, _AS_THEY_ARE) or callable(value):
            return value
        raise NotImplementedError


_AS_THEY_ARE = int | complex | str | np.bool_ | np.dtype | None | type(...) | np._CopyMode


def _one_element(dtype: np.dtype, rank: int) -> np.ndarray:
    if dtype.kind not in "biufc" or dtype.isbuiltin != 1:
        raise NotImplementedError
    return np.full((1,) * rank, dtype.kind == "b", dtype)


def is_scalar(value: object, may_ask: bool = True) -> bool:
    """Say whether an operand is a NumPy scalar. To ask that of an argument slows each call."""
    if type(value) is not Traced:
        return isinstance(value, np.generic)
    storage = value._storage
    if value._node.rank or value._path or value._library not in _NUMPY:
        return False
    if storage.position is None:
        return storage.is_scalar
    return not may_ask or storage.access is Writability.SCALAR


def _has_numpys_calls(value: object) -> bool:
    return not isinstance(value, Traced) or value._library in (*_NUMPY, "cupy")


@spelled("", "._dry_run")
def _checked(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], result: Any) -> Any:
    """Return a rule's result, as a scalar or not, unless NumPy refuses the user's call."""
    owner, _, path = _ITEMS.get(name, name).partition(".")
    if name == "._ufunc_method":
        function, path, arguments, keywords = arguments
        name = f"np.{function.__name__}.{path}"
        parameters = ["a", "" if path in ("at", "outer") else "axis", ""]
    elif _is_numpys_call(name, arguments, result):
        function, parameters = np if owner else None, [*signature_of(name).parameters]
        if "out" not in parameters:
            result = for_out(keywords.get("out"), result)
    else:
        return result
    name = _ITEMS.get(name, name)
    last = name.rpartition(".")[2]
    samples = _Samples(last not in _SIZED)
    # The last may take several, as the `axes` of `.transpose` do.
    parameters += parameters[-1:] * len(arguments)
    try:
        given = [*map(samples.of, arguments, parameters)]
        named = {key: samples.of(value, key) for key, value in keywords.items()}
    except NotImplementedError:
        return result
    if not function and type(result) is Traced and is_scalar(arguments[0], not result.ndim):
        given[0] = np.asarray(given[0])[()]
    method = operator.attrgetter(path)
    sample = probing.tried(lambda: method(function or given.pop(0))(*given, **named), (), {}, True)
    if isinstance(sample, Exception):
        is_sure = isinstance(sample, ValueError) and samples.are_exact
        if not (is_sure or isinstance(sample, TypeError | np.exceptions.AxisError)):
            return result
        refusal = DTypeError if isinstance(sample, TypeError) else OptionError
        cause = f"NumPy refuses this call of {name}, tried on one element"
        raise refusal(f"{cause}: {str(sample).rstrip('. ')}; correct the call")
    out = {**dict(zip(parameters, arguments, strict=False)), **keywords}.get("out")
    if any(result is each for each in traced_in([out])):
        return result
    # With no elements, `bincount` gives another dtype.
    return result if last == "bincount" else _like(sample, result, name)


def _is_numpys_call(name: str, arguments: Sequence[object], result: object) -> bool:
    """NumPy delegates some functions to an array of another library, but never a ufunc."""
    owner, _, path = name.partition(".")
    if owner == "np" and path not in _UNCHECKED:
        return _has_numpys_calls(result) or isinstance(getattr(np, path, None), np.ufunc)
    is_method = name in _ITEMS or (not owner and path[0] != "_" and hasattr(np.ndarray, path))
    return is_method and _has_numpys_calls(arguments[0])


def _like(sample: object, result: object, name: str) -> object:
    if type(result) is not Traced or not isinstance(sample, np.ndarray | np.generic):
        return result
    if not is_python(result) and sample.dtype != dtypes.to_numpy(result._node.dtype):
        cause = f"{name} of these operands gives {sample.dtype}, not {result._node.dtype}"
        raise TraceError(f"{cause}, and so cannot be traced; convert before or after the call")
    is_alike = result._storage.is_scalar == np.isscalar(sample)
    if is_alike or result._node.rank or sample.ndim or result._library not in _NUMPY:
        return result
    made = fresh(array(result)._node)
    made._storage.is_scalar = np.isscalar(sample)
    return made

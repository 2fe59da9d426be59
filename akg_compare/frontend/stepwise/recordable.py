"""Which values and calls go onto a tape: those that change nothing, and gain from a kernel."""

import functools
import math
import sys
from collections.abc import Sequence
from types import BuiltinFunctionType, ModuleType
from typing import NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend import table
from akg_compare.frontend.captures import is_constant
from akg_compare.frontend.table import SPELLINGS, words
from akg_compare.frontend.tracing import Array
from akg_compare.interop.adapter import Place
from akg_compare.interop.kinds import place_of
from akg_compare.interop.torch_tensors import has_duals
from akg_compare.ir.operators import OPERATORS

_DTYPES = {np.dtype(name) for name in dtypes.DTYPES if hasattr(np, name)}
NUMBERS = {*dtypes.WEAK_TYPES, *(each.type for each in _DTYPES)}
# Nothing that is done with these runs any of the user's code.
INERT = {*NUMBERS, str, type(None), type(...), slice, range, ModuleType, np.finfo, np.iinfo}


class Step(NamedTuple):
    """A statement over the variables v0, v1 and so on. It binds `result`, or writes to `target`."""

    text: str
    reads: tuple[int, ...]
    result: int
    # What a report calls it. A step with no name takes no pass over memory.
    name: str
    target: int | None = None


class Call(NamedTuple):
    """How a function or a method is recorded."""

    name: str
    # Whose arrays it takes. Our own operators take either's.
    library: str
    # Any further argument might be an `out`.
    most_arguments: int
    # How many of the first arguments are operands, whose numbers may change from call to call.
    operands: int = 1
    # Whether its result never shares memory with an operand.
    is_new: bool = True
    # Whether it is only worth recording on a lazy value, being a view or about sizes.
    is_free: bool = False


# NumPy's functions and methods, beside its ufuncs: the most arguments, and the operands.
_NUMPY = {
    **dict.fromkeys(words("""flatnonzero nonzero argwhere isposinf isneginf nan_to_num zeros_like
        ones_like bincount copy"""), (1, 1)),
    **dict.fromkeys(words("""sum mean min max amin amax any all argmax argmin count_nonzero nansum
        nanmean nanmin nanmax nanstd nanvar std var ptp astype round around"""), (2, 1)),
    **dict.fromkeys(words("""isclose allclose array_equal isin digitize searchsorted
        full_like"""), (2, 2)),
    **dict.fromkeys(words("where clip"), (3, 3)),
    **dict.fromkeys(words("sort partition quantile nanquantile percentile nanpercentile"), (3, 1)),
    **dict.fromkeys(words("median nanmedian"), (2, 1)),
}  # fmt: skip
# A kernel gives a few ranks of these, so it pays to record any index of one.
SORTS = words("sort partition topk kthvalue")
QUANTILES = words("median nanmedian quantile nanquantile percentile nanpercentile")
# Each of these pays for a kernel by itself.
RANKING = SORTS | QUANTILES
_FREE = words("""reshape ravel squeeze expand_dims asarray asanyarray atleast_1d atleast_2d ndim
    size shape result_type iscomplexobj isscalar unsqueeze view dim numel detach""")
# Those of torch's that may give their operand back, that only move elements, that autocast widens
# on the CPU, or whose result is often resized as an `out`.
_NOT_OF_TORCH = words("""as_tensor broadcast_to cat chunk column_stack concat concatenate contiguous
    cumprod cumsum diagonal dstack expand expand_as flatten flip fliplr flipud gather hstack imag
    index_select moveaxis movedim permute real repeat repeat_interleave reshape_as roll scatter
    scatter_add split stack swapaxes t take tile transpose unbind view_as vstack conj conjugate
    values prod trace new_zeros""")
_CONVERSIONS = words("to type type_as float double half bfloat16 int long short byte bool")
_PURE = {id(each) for each in (len, isinstance, min, max, int, float, bool, abs, round, range)}
_PURE |= {id(each) for each in vars(math).values() if isinstance(each, BuiltinFunctionType)}
_PURE |= {id(each) for each in (np.finfo, np.iinfo, np.issubdtype, np.dtype)}
# With one of these, a result may share memory with an operand, or be laid out in another order.
KEYWORDS_NOT_RECORDED = words("""out copy order subok like memory_format device inplace layout
    requires_grad pin_memory""")


def library_of(value: Array) -> str | None:
    """Return the library of a plain array or tensor, if a kernel's result would be like its own."""
    if type(value) is np.ndarray:
        is_plain = value.flags.c_contiguous or _descends(value.shape, value.strides)
        return "numpy" if is_plain and value.dtype in _DTYPES else None
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if (value.requires_grad and torch.is_grad_enabled()) or value.layout is not torch.strided:
        return None
    if has_duals():
        return None
    is_plain = not value.is_nested and place_of(value) <= Place.GPU and not value.is_meta
    is_in_order = is_plain and (value.is_contiguous() or _descends(value.shape, value.stride()))
    return "torch" if is_in_order else None


def _descends(shape: Sequence[int], strides: Sequence[int]) -> bool:
    steps = [abs(each) for size, each in zip(shape, strides, strict=True) if size > 1]
    return steps == sorted(steps, reverse=True)


def size_of(value: Array) -> int:
    size = getattr(value, "size", 0)
    return size if type(size) is int else value.numel()


def is_option(value: Array) -> bool:
    """Say whether a tape can take a value that is no array."""
    if type(value) is slice:
        return all(map(is_option, (value.start, value.stop, value.step)))
    if type(value) is tuple:
        return len(value) <= 64 and all(map(is_option, value))
    if type(value) in (bool, int, float, str, type(None), type(...)):
        return True
    is_dtype = isinstance(value, np.dtype | type) or type(value).__name__ == "dtype"
    return is_dtype and is_constant(value)


def is_pure(function: object) -> bool:
    """Say whether a function changes nothing, given numbers and plain arrays."""
    return id(function) in _PURE


@functools.cache
def of_method(library: str, name: str) -> Call | None:
    if library == "torch":
        return (
            _of_torch(name, f".{name}") if {f"tensor.{name}", f".{name}"} & {*SPELLINGS} else None
        )
    return _of_numpy(name, f".{name}") if f".{name}" in SPELLINGS else None


_FUNCTIONS: dict[int, Call | None] = {}


def of_function(function: Array) -> Call | None:
    if id(function) not in _FUNCTIONS:
        if not (callable(function) and is_constant(function)):
            return None
        # A constant function lives as long as its module.
        _FUNCTIONS[id(function)] = _of_function(function)
    return _FUNCTIONS[id(function)]


def _of_function(function: Array) -> Call | None:
    name, module = function.__name__, getattr(function, "__module__", "")
    if table.name_in_numpy(function):
        if not isinstance(function, np.ufunc):
            return _of_numpy(name, f"np.{name}") if module == "numpy" else None
        return Call(f"np.{name}", "numpy", function.nin, 1 if name == "power" else function.nin)
    if module == "torch":
        return _of_torch(name, f"torch.{name}")
    if function is abs:
        return Call(name, "", 1)
    if module == "akg_compare" and name in OPERATORS:
        count = len(OPERATORS[name].parameters)
        return Call(f"ac.{name}", "", count + (not OPERATORS[name].is_elementwise), count)
    return None


def _of_numpy(name: str, title: str) -> Call | None:
    if name in _FREE:
        return Call(title, "numpy", 1 if name.startswith("as") else 9, 1, False, True)
    # `round` of integers, and `clip` with no bounds, have given their operand back.
    return Call(title, "numpy", *_NUMPY[name], "round" not in name) if name in _NUMPY else None


def _of_torch(name: str, title: str) -> Call | None:
    if name.endswith("_") or name in _NOT_OF_TORCH or name in ("item", "copy", "fill", "put"):
        return None
    is_new = name not in _FREE and name not in _CONVERSIONS
    operands = 3 if name in ("where", "clamp", "clip", "masked_fill") else 1
    return Call(title, "torch", 9, operands, is_new, name in _FREE)

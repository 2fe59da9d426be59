"""torch's spellings, as rules over NumPy's. `libraries` gives them torch's dtypes and values."""

from __future__ import annotations

import collections
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import ShapeError, TraceError
from akg_compare.frontend.spellings import (
    common,
    creation,
    elementwise,
    indexing,
    reductions,
    reshaping,
)
from akg_compare.frontend.spellings.attributes import TensorShape, without_aliases
from akg_compare.frontend.spellings.common import cast, dtype_of, packed, rank_of
from akg_compare.frontend.table import SPELLINGS, Rule, spelled
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    AxisLike,
    DTypeLike,
    Integer,
    Number,
    Operand,
    ShapeLike,
    Traced,
    array,
    call,
    is_python,
    operate,
    plain,
    traced_in,
)
from akg_compare.ir.conversions import NARROW_FLOATS
from akg_compare.ir.shapes.rules import normalise_axis

_KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims"}
_Pair = collections.namedtuple("_Pair", ["values", "indices"])


def _entered(owners: str, names: str) -> Callable[[Rule], Rule]:
    """Enter a rule as functions of `torch`, as methods of a tensor, or as both."""
    return spelled("torch", " ".join(f"{n}.{m}" for n in owners.split() for m in names.split()))


_both, _functions, _methods = (partial(_entered, n) for n in ("torch tensor", "torch", "tensor"))


def _as_numpy(name: str, *arguments: object, **keywords: object) -> Any:
    operands = [keywords.pop(key) for key in ("input", "other") if key in keywords]
    renamed = {_KEYWORDS.get(key, key): value for key, value in keywords.items() if key != "device"}
    return call(trace(), f"np.{name}", (*arguments, *operands), renamed)


_SAME = """multiply floor_divide remainder fmod square sqrt reciprocal negative floor
    ceil trunc round sign signbit copysign heaviside maximum minimum fmax fmin less less_equal
    greater greater_equal not_equal isnan isinf isfinite isposinf isneginf isclose allclose isin
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor deg2rad
    rad2deg clip count_nonzero argwhere bincount diff tril triu moveaxis swapaxes
    take broadcast_to outer diagonal ravel tile cumsum cumprod"""
_RENAMED = """abs:absolute mul:multiply true_divide:divide neg:negative pow:power
    lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal bitwise_not:invert
    clamp:clip bitwise_left_shift:left_shift bitwise_right_shift:right_shift equal:array_equal
    clone:copy movedim:moveaxis"""
_FUNCTIONS = """where stack hstack vstack dstack column_stack cat:concatenate concat:concatenate
    concatenate zeros_like ones_like full_like empty_like full real imag"""
_REDUCTIONS = "sum mean prod any all argmax argmin amax amin nansum nanmean"
NUMPY_NAMES = dict(each.split(":") for each in f"{_RENAMED} {_FUNCTIONS}".split() if ":" in each)
NUMPY_NAMES |= {"sub": "subtract", "div": "divide", "clamp_min": "clip", "clamp_max": "clip"}
for _enter, _names in ((_both, f"{_SAME} {_RENAMED}"), (_functions, _FUNCTIONS)):
    for _name in _names.split():
        _enter(_name.split(":")[0])(partial(_as_numpy, _name.split(":")[-1]))


def _scaled(name: str, input: Traced, other: Operand, *, alpha: Operand = 1) -> Traced:
    # torch may round the product and the sum as one.
    if plain(alpha) != 1 and any(dtypes.is_inexact(dtype_of(n)) for n in (input, other)):
        raise TraceError("alpha= is traced for integers only; write other * alpha")
    return _as_numpy(name, input, other if plain(alpha) == 1 else other * alpha)


_both("add")(partial(_scaled, "add"))
_both("sub subtract")(partial(_scaled, "subtract"))
_both("flip")(lambda input, *axes, dims=None: np.flip(input, packed(axes or (dims,))).copy())
_both("fliplr")(lambda input: np.fliplr(input).copy())
_both("flipud")(lambda input: np.flipud(input).copy())
_functions("as_tensor")(lambda data, dtype=None, device=None: elementwise.asarray(data, dtype))


@_both("split")
def _split(
    tensor: Traced, split_size_or_sections: ShapeLike, dim: Integer = 0
) -> tuple[Traced, ...]:
    each = plain(split_size_or_sections)
    is_listed = isinstance(each, tuple)
    cuts = np.cumsum(each)[:-1].tolist() if is_listed else [*range(each, tensor.shape[dim], each)]
    if is_listed and sum(each) != tensor.shape[dim]:
        cause = f"the sections {each} do not add up to the size of dim {dim}"
        raise ShapeError(f"{cause}; list them all")
    return tuple(reshaping.array_split(tensor, cuts, dim))


@_both("chunk")
def _chunk(input: Traced, chunks: Integer, dim: Integer = 0) -> tuple[Traced, ...]:
    return _split(input, -(-input.shape[dim] // chunks) or [0] * chunks, dim)


def _reduction(
    name: str, input: Traced, dim: AxisLike = None, keepdim: bool = False, **rest: object
) -> Traced:
    # A scalar has a dimension 0, and to most an empty list of dimensions means all.
    is_whole = not rank_of(input) or (plain(dim) == () and name not in ("any", "all"))
    return _as_numpy(name, array(input), axis=None if is_whole else dim, keepdims=keepdim, **rest)


def _extreme(name: str, input: Traced, dim: AxisLike = None, keepdim: bool = False) -> object:
    """The second argument is a dimension, or another tensor."""
    if dim is None:
        return _reduction(name, input)
    is_tensor = isinstance(dim, Traced) and not is_python(dim)
    if is_tensor or not isinstance(dim := plain(dim), int | np.integer):
        return operate(f"{name}imum", input, dim)
    pair = [_reduction(each, input, dim, keepdim) for each in (name, f"arg{name}")]
    torch = sys.modules.get("torch")
    return getattr(torch.return_types, name)(pair) if torch else _Pair(*pair)


def _variance(
    name: str,
    input: Traced,
    dim: AxisLike = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Operand | None = None,
) -> Traced:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    lost = int(plain(unbiased)) if correction is None else correction
    return _reduction(name, input, dim, keepdim, ddof=lost)


for _name in _REDUCTIONS.split():
    _both(_name)(partial(_reduction, _name))
for _name in ("max", "min"):
    _both(_name)(partial(_extreme, _name))
for _name in ("std", "var"):
    _both(_name)(partial(_variance, _name))
_both("clamp_min")(lambda input, min: elementwise.clip(input, min))
_both("clamp_max")(lambda input, max: elementwise.clip(input, None, max))
_both("relu")(lambda input, inplace=False: np.maximum(input, 0, out=input if inplace else None))
_methods("where")(lambda x, condition, other: operate("where", condition, x, other))


@_both("div divide")
def _divide(input: Traced, other: Operand, *, rounding_mode: str | None = None) -> Traced:
    return operate("divide", input, other, rounding_mode=rounding_mode)


@_both("norm")
def _norm(
    input: Traced,
    p: float | str = "fro",
    dim: AxisLike = None,
    keepdim: bool = False,
    dtype: DTypeLike = None,
) -> Traced:
    input = input if dtype is None else cast(input, dtype)
    return reductions.vector_norm(input, axis=dim, keepdims=keepdim, ord=2 if p == "fro" else p)


_functions("linalg.vector_norm")(
    lambda x, ord=None, dim=None, keepdim=False: _norm(x, 2 if ord is None else ord, dim, keepdim)
)


_functions("linalg.norm")(
    lambda input, ord=None, dim=None, keepdim=False: reductions.norm(input, ord, dim, keepdim)
)


_both("nan_to_num")(
    lambda input, nan=0.0, posinf=None, neginf=None: elementwise.nan_to_num(
        input, True, nan, posinf, neginf
    )
)


@_both("masked_fill")
def _masked_fill(input: Traced, mask: Operand, value: Operand) -> Traced:
    result = common.spread(input, mask)
    common.assign(result, value, mask)
    return result


@_both("masked_select")
def _masked_select(input: Traced, mask: Operand) -> Traced:
    return operate("filter", *np.broadcast_arrays(array(input), array(mask)))


@_both("nonzero")
def _nonzero(input: Traced, *, as_tuple: bool = False) -> Traced | tuple[Traced, ...]:
    return (np.nonzero if plain(as_tuple) else np.argwhere)(array(input))


def _not_negative(index: Operand) -> Traced:
    """Return indices in which a negative one is out of bounds, and does not count from the end."""
    return np.where(array(index) < 0, np.iinfo(dtype_of(index)).max, index)


def _key(dim: Integer, index: Operand) -> tuple[Traced, ...]:
    return indexing.key_along(array(index), _not_negative(index), dim)


_both("gather")(lambda input, dim, index: array(input)[_key(dim, index)])


def _scatter(
    name: str | None,
    input: Traced,
    dim: Integer,
    index: Operand,
    src: Operand | None = None,
    value: Operand | None = None,
) -> Traced:
    result, given = array(input).copy(), value if src is None else src
    given = array(given)[tuple(map(slice, array(index).shape))] if rank_of(given) else given
    indexing.update_at(result, _key(dim, index), given, name)
    return result


_both("scatter")(partial(_scatter, None))
_both("scatter_add")(partial(_scatter, "add"))
_both("index_select")(
    lambda input, dim, index: np.take(array(input), _not_negative(index).reshape(-1), dim)
)
_both("roll")(lambda input, shifts, dims=None: np.roll(input, shifts, dims))
_both("repeat_interleave")(lambda input, repeats, dim=None: np.repeat(input, repeats, dim))
_methods("repeat")(lambda x, *sizes: np.tile(x, packed(sizes)))


@_functions("bucketize")
def _bucketize(input: Traced, boundaries: Operand, *, right: bool = False) -> Traced:
    return operate("searchsorted", boundaries, input, side="right" if plain(right) else "left")


@_functions("searchsorted")
def _searchsorted(
    sorted_sequence: Operand, values: Operand, *, right: bool = False, side: str | None = None
) -> Traced:
    return _bucketize(values, sorted_sequence, right=plain(right) or side == "right")


_both("unsqueeze")(lambda input, dim: reshaping.expand_dims(input, dim))
_both("transpose")(lambda input, dim0, dim1: reshaping.swapaxes(input, dim0, dim1))
_both("t")(lambda input: reshaping.transpose(input))
_both("permute")(lambda input, *dims: reshaping.transpose(input, packed(dims)))
_both("reshape")(lambda input, *shape: reshaping.reshape(input, packed(shape)))
_both("unbind")(lambda input, dim=0: tuple(reshaping.moveaxis(input, dim, 0)))
_both("numel")(lambda input: math.prod(input.shape))
_methods("dim")(rank_of)
_methods("size")(lambda x, dim=None: TensorShape(x.shape) if dim is None else x.shape[plain(dim)])
_methods("view_as reshape_as")(lambda x, other: reshaping.reshape(x, other.shape))
_methods("expand_as")(lambda x, other: reshaping.broadcast_to(x, other.shape))
_methods("detach")(lambda x: x)
_methods("contiguous")(lambda x: elementwise.ascontiguousarray(x) if x.ndim else x)
_both("is_floating_point")(lambda input: dtype_of(input) in dtypes.FLOATS)


@_methods("view")
def _view(x: Traced, *shape: ShapeLike) -> Traced:
    if len(shape) == 1 and str(shape[0]).startswith("torch.") and not isinstance(shape[0], tuple):
        return elementwise.view(x, *shape)
    result = reshaping.reshape(x, packed(shape))
    if result._storage is not x._storage and not x._trace.facts.is_compiled:
        raise ShapeError("the tensor's strides allow no view of that shape; use .reshape")
    return result


@_both("squeeze")
def _squeeze(input: Traced, dim: AxisLike = None) -> Traced:
    ones = [n for n in common.axes_in(dim, 0) if input.shape[n] == 1]
    return reshaping.squeeze(input, None if dim is None else ones)


@_both("flatten")
def _flatten(input: Traced, start_dim: Integer = 0, end_dim: Integer = -1) -> Traced:
    shape = input.shape or (1,)
    first, last = (normalise_axis(plain(each), len(shape)) for each in (start_dim, end_dim))
    merged = -1 if (first, last + 1) == (0, len(shape)) else math.prod(shape[first : last + 1])
    return reshaping.reshape(input, (*shape[:first], merged, *shape[last + 1 :]))


@_methods("expand")
def _expand(x: Traced, *sizes: ShapeLike) -> Traced:
    given = common.listed(packed(sizes))
    own: list[Any] = [None] * (len(given) - x.ndim) + list(x.shape)
    pairs = zip(given, own, strict=True)
    return reshaping.broadcast_to(x, [n if str(size) == "-1" else size for size, n in pairs])


@_methods("to type type_as")
def _to(
    x: Traced,
    *targets: object,
    dtype: DTypeLike = None,
    device: object = None,
    copy: bool = False,
    **_: object,
) -> Traced:
    for each in targets:
        if isinstance(each, Traced) or hasattr(each, "is_floating_point"):
            dtype = dtype_of(each) if hasattr(each, "shape") else each
        else:
            device = each
    if device is not None and not trace().facts.device.startswith(str(device)):
        fix = "give a dtype, or move it first"
        raise TraceError(f"a tensor cannot go to {device} in a kernel; {fix}")
    name = dtype_of(x) if dtype is None else dtypes.name_of(dtype)
    return elementwise.astype(via_float32(name, x), name, copy=copy)


def via_float32(dtype: str, value: Operand) -> Operand:
    """torch and JAX round to float32 before they round to a narrower float."""
    is_narrowed = dtype in NARROW_FLOATS and dtypes.itemsize(dtype_of(value)) > 2
    return cast(value, "float32") if is_narrowed else value


_CASTS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"}
_CASTS |= {"long": "int64", "int": "int32", "short": "int16", "byte": "uint8", "bool": "bool"}
for _name, _dtype in _CASTS.items():
    _methods(_name)(partial(_to, dtype=_dtype))


def _or_default(dtype: DTypeLike) -> DTypeLike:
    return dtype or sys.modules["torch"].get_default_dtype()


def _buffer(value: int, *size: ShapeLike, dtype: DTypeLike = None, **_: object) -> Traced:
    return creation.full(packed(size), value, _or_default(dtype))


for _value, _name in ((0, "zeros"), (1, "ones"), (0, "empty")):
    _functions(_name)(partial(_buffer, _value))
_methods("new_zeros")(lambda x, *size, dtype=None: _buffer(0, *size, dtype=dtype or dtype_of(x)))
_methods("new_ones")(lambda x, *size, dtype=None: _buffer(1, *size, dtype=dtype or dtype_of(x)))
_functions("arange")(partial(_as_numpy, "arange"))
_functions("eye")(
    lambda n, m=None, dtype=None, **_: _as_numpy("eye", n, m, dtype=_or_default(dtype))
)


def _in_place(name: str, x: Traced, *arguments: object, **keywords: object) -> Traced:
    result = SPELLINGS["._in_library"].rule(name, (x, *arguments), keywords)
    return common.update(x, cast(via_float32(dtype_of(x), result), dtype_of(x)), result)


_IN_PLACE = """add sub mul div abs neg clamp masked_fill nan_to_num scatter logical_and logical_or
    logical_xor logical_not"""
for _name in _IN_PLACE.split():
    _methods(f"{_name}_")(partial(_in_place, f"tensor.{_name}"))


@_methods("fill_ copy_ zero_")
def _fill(x: Traced, value: Operand = 0) -> Traced:
    common.assign(x, value)
    return x


@spelled("", "._from_torch")
def _from_torch(function: Any, arguments: Sequence[object], keywords: dict[str, object]) -> Any:
    """Apply a function of torch's, or a method of a real tensor, that met a traced value."""
    traced, method = [*traced_in([arguments, keywords])], getattr(function, "__name__", "")
    owner = "tensor" if "Tensor" in getattr(function, "__qualname__", "") else "torch"
    name = f"{owner}.{method.replace('linalg_', 'linalg.')}"
    if owner == "tensor" and method.startswith("__") and hasattr(Traced, method):
        return getattr(array(arguments[0]), method)(*arguments[1:])
    if name not in SPELLINGS and all(isinstance(each, Number) for each in traced):
        return function(*plain(arguments), **keywords)
    if owner == "tensor":
        arguments = array(arguments[0]), *arguments[1:]
    given = {key: each for key, each in keywords.items() if key != "out" or each is not None}
    return call(traced[0]._trace, name, arguments, without_aliases(given))

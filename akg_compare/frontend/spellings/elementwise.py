"""NumPy's elementwise functions that are not ufuncs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError, TraceError
from akg_compare.frontend.spellings import common, reshaping, ufuncs
from akg_compare.frontend.spellings.common import by_element, cast, dtype_of, only, rank_of, typed
from akg_compare.frontend.spellings.shape_checks import differ, element, exactly
from akg_compare.frontend.table import spelled
from akg_compare.frontend.values import (
    DTypeLike,
    Integer,
    Number,
    Operand,
    Traced,
    apply,
    array,
    derived,
    fresh,
    has_traced,
    is_python,
    lift,
    operate,
    plain,
    type_of,
)
from akg_compare.ir import nodes, numerics
from akg_compare.ir.ops import Fault

_choices, _tests = (functools.partial(spelled, group) for group in ("Choices", "Tests"))
_arithmetic, _conversions = (functools.partial(spelled, n) for n in ("Arithmetic", "Conversions"))
_NOT_WRITTEN = "a write through .real, .imag or .view cannot be traced; write to a .copy()"


@_choices("np.where")
def where(condition: Operand, *branches: Operand) -> Traced | tuple[Traced, ...]:
    if len(branches) == 1:
        raise ShapeError("np.where has one branch; give both, or none for the indices")
    return operate("where", condition, *branches) if branches else np.nonzero(array(condition))


@_choices("np.select")
def select(
    condlist: Sequence[Operand], choicelist: Sequence[Operand], default: Operand = 0
) -> Traced:
    masks, choices = list(condlist), list(choicelist)
    if len(masks) != len(choices) or not masks:
        raise ShapeError("np.select needs a choice for each condition, and at least one; give them")
    if any(dtype_of(mask) != "bool" for mask in masks):
        raise DTypeError("a condition of np.select is not bool; compare it, as in x != 0")
    dtype = dtypes.promote(*map(type_of, (*choices, default)))
    result = typed(default, dtype)
    for mask, choice in zip(masks[::-1], choices[::-1], strict=True):
        result = operate("where", mask, typed(choice, dtype), result)
    return result


@_choices("np.clip .clip")
def clip(
    a: Operand,
    a_min: Operand | None = None,
    a_max: Operand | None = None,
    out: Operand | None = None,
    **bounds: Operand,
) -> Traced:
    a_min, a_max = bounds.pop("lower", a_min), bounds.pop("upper", a_max)
    given = {"low": bounds.pop("min", a_min), "high": bounds.pop("max", a_max)}
    for name, value in bounds.items():
        only(name, value)
    given = {name: bound for name, bound in given.items() if bound is not None}
    dtype = dtypes.promote(dtype_of(a), *map(type_of, given.values()))
    if dtype in dtypes.INTEGERS:
        # A size may lie outside the dtype, as a Python integer may.
        given = {key: array(n) if isinstance(n, Number) else n for key, n in given.items()}
    if dtype in dtypes.FLOATS and given:
        result = _clip_floats(cast(a, dtype), given)
    else:
        result = cast(apply("clip", {"input1": array(a), **given}), dtype)
    return result if out is None else common.into(out, result)


def _clip_floats(x: Traced, bounds: dict[str, Operand]) -> Traced:
    """NumPy has a loop for one bound, one for two numbers and one for arrays. Their ties differ."""
    are_numbers = not any(map(rank_of, bounds.values()))

    def probe(key: str, value: np.ndarray, bound: np.ndarray) -> np.ndarray:
        far = {"low": np.full_like(bound, -np.inf), "high": np.full_like(bound, np.inf), key: bound}
        ends = {n: far[n][0] if are_numbers else far[n].repeat(2) for n in bounds}
        return np.clip(value.repeat(2), ends.get("low"), ends.get("high"))

    for key, bound in bounds.items():
        name = "maximum" if key == "low" else "minimum"
        x = ufuncs.extreme(name, x, bound, functools.partial(probe, key))
    return x


@_choices("np.nan_to_num")
def nan_to_num(
    x: Operand,
    copy: bool = True,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Traced:
    result = array(x)
    if (dtype := dtype_of(x)) in dtypes.COMPLEX:
        parts = (nan_to_num(n, True, nan, posinf, neginf) for n in (result.real, result.imag))
        result = by_element(nodes.join, *parts)
    elif dtype in dtypes.FLOATS:
        top = float(np.nextafter(*np.array([np.inf, 0], dtypes.to_numpy(dtype))))
        high, low = (top if posinf is None else posinf), (-top if neginf is None else neginf)
        for mask, value in ((np.isnan(x), nan), (x == np.inf, high), (x == -np.inf, low)):
            result = np.where(mask, typed(value, dtype), result)
    if plain(copy) or is_python(x) or array(x)._storage.is_scalar:
        return result.copy("K")
    return common.into(x, result) if dtypes.is_inexact(dtype) else x


@_choices("np.copyto")
def copyto(dst: Operand, src: Operand, casting: str = "same_kind", where: Operand = True) -> None:
    if is_python(src) and dtypes.promote(dtype_of(dst), type_of(src)) == dtype_of(dst):
        src = typed(src, dtype_of(dst))
    common.into(dst, src, where, casting)


@_choices("np.putmask")
def putmask(a: Operand, mask: Operand, values: Operand) -> None:
    if rank_of(values):
        raise TraceError("only one value can be put; write a[mask] = b[mask], or use np.where")
    a, mask = array(a), cast(mask, bool)
    common.assign(a, values, mask.reshape(a.shape) if differ(mask, a) else exactly(mask, a, "mask"))


_choices("np.place")(lambda arr, mask, vals: putmask(arr, mask, vals))


@_choices(".fill")
def fill(a: Operand, value: Operand) -> None:
    if rank_of(value):
        raise ShapeError(".fill takes one number; write a[...] = value")
    common.assign(a, value)


@_tests("np.isclose")
def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Traced:
    operands = {"input1": a, "input2": b, "rtol": rtol, "atol": atol}
    return apply("isclose", operands, equal_nan=equal_nan)


@_tests("np.allclose")
def allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Traced:
    return Number(lift(isclose(a, b, rtol, atol, equal_nan).all()))


@_tests("np.array_equal")
def array_equal(a1: Operand, a2: Operand, equal_nan: bool = False) -> Traced:
    return Number(lift(operate("array_equal", array(a1), array(a2), equal_nan=equal_nan)))


@_tests("np.isin")
def isin(
    element: Operand,
    test_elements: Operand,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Traced:
    if isinstance(test_elements, set | frozenset):
        raise TraceError("np.isin takes a set for one object; pass list(values)")
    # With repeated elements, NumPy's answer would depend on the method that it picks.
    only("assume_unique", bool(plain(assume_unique)), False, fix="omit it: it saves no time here")
    return operate("isin", element, test_elements, invert=invert)


_tests("np.isposinf")(lambda x: np.isinf(array(x)) & (array(x) > 0))
_tests("np.isneginf")(lambda x: np.isinf(array(x)) & (array(x) < 0))
_tests("np.iscomplex")(lambda x: array(x).imag != 0)
_tests("np.isreal")(lambda x: array(x).imag == 0)


@_arithmetic("np.round np.around .round")
def round_(a: Operand, decimals: Integer = 0) -> Traced:
    a, dtype, decimals = array(a), dtype_of(a), plain(decimals)
    if dtype in dtypes.COMPLEX:
        return by_element(nodes.join, round_(a.real, decimals), round_(a.imag, decimals))
    if dtype in dtypes.INTEGERS and decimals >= 0:
        return a.copy("K")
    if not decimals:
        return np.rint(a)
    scale = 1.0
    for _ in range(min(abs(decimals), 400)):
        scale *= 10
    return cast(np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale, dtype)


_arithmetic("np.fix")(lambda x: np.trunc(array(x)))
_arithmetic(".conj .conjugate")(lambda x: np.conjugate(x) if "complex" in dtype_of(x) else x)


def _part(index: int, val: Operand) -> Operand:
    if is_python(val):
        is_itself = not index and dtype_of(val) in ("int64", "float64")
        return val if is_itself else getattr(plain(val), ("real", "imag")[index])
    whole = array(val)
    read = functools.partial(by_element, functools.partial(numerics.part, index), whole)
    if whole._storage.is_scalar:
        return read()
    return _read_only_view(whole, read) if index or dtype_of(whole) in dtypes.COMPLEX else whole


def _read_only_view(whole: Traced, read: Callable[[], Traced]) -> Traced:
    view = derived(whole, read, None)
    view._storage.lock = _NOT_WRITTEN
    return view


for _index, _name in enumerate(("real", "imag")):
    _arithmetic(f"np.{_name}")(functools.partial(_part, _index))
    _arithmetic(f".{_name}", True)(functools.partial(_part, _index))


@_conversions(".astype np.astype")
def astype(
    x: Operand,
    dtype: DTypeLike,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
    *,
    device: object = None,
) -> Traced:
    name = dtypes.name_of(plain(dtype))
    only("casting", casting, "no", "equiv", "safe", "same_kind", "unsafe")
    if not common.can_cast(dtype_of(x), name, casting):
        raise DTypeError(f"{dtype_of(x)} cannot become {name} under casting={casting!r}; drop that")
    if name == dtype_of(x) and not plain(copy):
        only("order", order, None, "K", "C", "F", fix="use 'C', 'F' or 'K' beside copy=False")
        return array_(x, copy=None, order=order) if rank_of(x) else x
    return fresh(operate("astype", x, to=name)._node, common.is_c(order))


@_conversions(".view")
def view(x: Traced, dtype: DTypeLike = None) -> Traced:
    source, name = dtype_of(x), dtype_of(x) if dtype is None else dtypes.name_of(dtype)
    if name == source:
        return x
    if dtypes.itemsize(name) != dtypes.itemsize(source) or "complex" in name + source:
        fix = "take it before the call, which copies nothing"
        raise TraceError(f"a view of {source} as {name} changes the shape; {fix}")
    if "bool" in (source, name):
        return _read_only_view(x, lambda: cast(x, name))
    return _read_only_view(x, lambda: by_element(lambda node: node.bitcast(name), array(x)))


@_conversions(".copy")
def copy(a: Operand, order: str = "C") -> Traced:
    made = fresh(array(a)._node, common.is_c(order))
    made._storage.is_scalar &= array(a)._storage.is_scalar or array(a)._storage.position is not None
    return made


_conversions("np.copy")(lambda a, order="K", subok=False: copy(a, order))


@_conversions(".item")
def item(a: Operand) -> Traced:
    if is_python(a):
        return a
    kind = type(np.zeros((), dtypes.to_numpy(dtype_of(a))).item())
    only_one = array(a).reshape(()) if rank_of(a) else a
    if dtype_of(a) == "uint64":
        only_one = common.failing(only_one, cast(only_one, int) < 0, Fault.SCALAR_OVERFLOW)
    return Number(lift(cast(only_one, kind)))


@_conversions("np.array")
def array_(
    object: Any,
    dtype: DTypeLike = None,
    *,
    copy: bool | None = True,
    order: str = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Operand | None = None,
) -> Traced:
    result, copy, ndmin = array(object), _COPY_MODES.get(plain(copy), plain(copy)), plain(ndmin)
    if dtype is not None and type(object) in (list, tuple) and has_traced(object):
        # Each item is converted on its own, and not by way of their common dtype.
        name = dtypes.name_of(dtype)
        result = np.stack([array_(n, name) if rank_of(n) else element(n, name) for n in object])
    elif dtype is not None and dtypes.name_of(dtype) != dtype_of(result):
        result = fresh(typed(object, dtypes.name_of(dtype))._node, common.is_c(order))
    elif copy or result._storage.is_scalar:
        result = result.copy(order or "K")
    elif order in ("C", "F"):
        result = _in_order(result, order, may_copy=copy is None)
    result._storage.is_scalar = False
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


def _in_order(x: Traced, order: str, may_copy: bool) -> Traced:
    """Return a view of an array that has this order in memory, and a copy of any other."""
    if order == "F":
        return _in_order(x.T, "C", may_copy).T
    return reshaping.reshape(reshaping.flattened(x, may_copy), x.shape) if x.ndim else x


_COPY_MODES = {np._CopyMode.ALWAYS: True, np._CopyMode.NEVER: False, np._CopyMode.IF_NEEDED: None}


@_conversions("np.asarray np.asanyarray")
def asarray(
    a: Operand,
    dtype: DTypeLike = None,
    order: str | None = None,
    *,
    device: object = None,
    copy: bool | None = None,
    like: object = None,
) -> Traced:
    return array_(a, dtype, copy=copy, order=order)


@_conversions("np.ascontiguousarray")
def ascontiguousarray(a: Operand, dtype: DTypeLike = None) -> Traced:
    return array_(a, dtype, copy=None, order="C", ndmin=1)

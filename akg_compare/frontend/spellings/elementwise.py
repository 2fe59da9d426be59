"""NumPy's elementwise functions that are not ufuncs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError, TraceError
from akg_compare.frontend.spellings import common, ufuncs
from akg_compare.frontend.spellings import reshaping as views
from akg_compare.frontend.spellings.common import by_element, cast, dtype_of, only, rank_of, typed
from akg_compare.frontend.spellings.fitting import differ, element, exactly
from akg_compare.frontend.table import spelled
from akg_compare.frontend.values import (
    Number,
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


@_choices("np.where")
def where(condition: Any, *branches: Any) -> Any:
    if len(branches) == 1:
        raise ShapeError("np.where has one branch; give both, or none for the indices")
    return operate("where", condition, *branches) if branches else np.nonzero(array(condition))


@_choices("np.select")
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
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
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any) -> Any:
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


def _clip_floats(x: Traced, bounds: dict[str, Any]) -> Traced:
    """NumPy has a loop for one bound, one for two numbers and one for arrays. Their ties differ."""
    are_numbers = not any(map(rank_of, bounds.values()))

    def probe(key: str, value: Any, bound: Any) -> Any:
        far = {"low": np.full_like(bound, -np.inf), "high": np.full_like(bound, np.inf), key: bound}
        ends = (
            None if n not in bounds else far[n][0] if are_numbers else far[n].repeat(2) for n in far
        )
        return np.clip(value.repeat(2), *ends)

    for key, bound in bounds.items():
        name = "maximum" if key == "low" else "minimum"
        x = ufuncs.extreme(name, x, bound, functools.partial(probe, key))
    return x


@_choices("np.nan_to_num")
def nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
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
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    if is_python(src) and dtypes.promote(dtype_of(dst), type_of(src)) == dtype_of(dst):
        src = typed(src, dtype_of(dst))
    common.into(dst, src, where, casting)


@_choices("np.putmask")
def putmask(a: Any, mask: Any, values: Any) -> None:
    if rank_of(values):
        raise TraceError("only one value can be put; write a[mask] = b[mask], or use np.where")
    a, mask = array(a), cast(mask, bool)
    common.assign(a, values, mask.reshape(a.shape) if differ(mask, a) else exactly(mask, a, "mask"))


_choices("np.place")(lambda arr, mask, vals: putmask(arr, mask, vals))


@_choices(".fill")
def fill(a: Any, value: Any) -> None:
    if rank_of(value):
        raise ShapeError(".fill takes one number; write a[...] = value")
    common.assign(a, value)


@_tests("np.isclose")
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    operands = {"input1": a, "input2": b, "rtol": rtol, "atol": atol}
    return apply("isclose", operands, equal_nan=equal_nan)


@_tests("np.allclose")
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    return Number(lift(isclose(a, b, rtol, atol, equal_nan).all()))


@_tests("np.array_equal")
def array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    return Number(lift(operate("array_equal", array(a1), array(a2), equal_nan=equal_nan)))


@_tests("np.isin")
def isin(
    element: Any,
    test_elements: Any,
    assume_unique: Any = False,
    invert: Any = False,
    *,
    kind: Any = None,
) -> Any:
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
def round_(a: Any, decimals: Any = 0) -> Any:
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


def _part(index: int, val: Any) -> Any:
    if is_python(val):
        is_itself = not index and dtype_of(val) in ("int64", "float64")
        return val if is_itself else getattr(plain(val), ("real", "imag")[index])
    whole = array(val)
    if whole._storage.is_scalar:
        return by_element(functools.partial(numerics.part, index), whole)
    if not index and dtype_of(whole) not in dtypes.COMPLEX:
        return whole
    return _reading(whole, lambda: by_element(functools.partial(numerics.part, index), whole))


def _reading(whole: Traced, read: Callable[[], Traced]) -> Traced:
    view = derived(whole, read, None)
    view._storage.lock = (
        "a write through .real, .imag or .view cannot be traced; write to a .copy()"
    )
    return view


for _index, _name in enumerate(("real", "imag")):
    _arithmetic(f"np.{_name}")(functools.partial(_part, _index))
    _arithmetic(f".{_name}", True)(functools.partial(_part, _index))


@_conversions(".astype np.astype")
def astype(
    x: Any,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: Any = True,
    copy: Any = True,
    *,
    device: Any = None,
) -> Any:
    name = dtypes.name_of(plain(dtype))
    only("casting", casting, "no", "equiv", "safe", "same_kind", "unsafe")
    if not common.can_cast(dtype_of(x), name, casting):
        raise DTypeError(f"{dtype_of(x)} cannot become {name} under casting={casting!r}; drop that")
    if name == dtype_of(x) and not plain(copy):
        only("order", order, None, "K", "C", "F", fix="use 'C', 'F' or 'K' beside copy=False")
        return array_(x, copy=None, order=order) if rank_of(x) else x
    return fresh(operate("astype", x, to=name)._node, common.is_c(order))


@_conversions(".view")
def view(x: Any, dtype: Any = None) -> Any:
    source, name = dtype_of(x), dtype_of(x) if dtype is None else dtypes.name_of(dtype)
    if name == source:
        return x
    if dtypes.itemsize(name) != dtypes.itemsize(source) or "complex" in name + source:
        fix = "take it before the call, which copies nothing"
        raise TraceError(f"a view of {source} as {name} changes the shape; {fix}")
    if "bool" in (source, name):
        return _reading(x, lambda: cast(x, name))
    return _reading(x, lambda: by_element(lambda node: node.bitcast(name), array(x)))


@_conversions(".copy")
def copy(a: Any, order: str = "C") -> Any:
    made = fresh(array(a)._node, common.is_c(order))
    made._storage.is_scalar &= array(a)._storage.is_scalar or array(a)._storage.position is not None
    return made


_conversions("np.copy")(lambda a, order="K", subok=False: copy(a, order))


@_conversions(".item")
def item(a: Any) -> Any:
    if is_python(a):
        return a
    kind = np.zeros((), dtypes.to_numpy(dtype_of(a))).item()
    only_one = array(a).reshape(()) if rank_of(a) else a
    if dtype_of(a) == "uint64":
        only_one = common.failing(only_one, cast(only_one, int) < 0, Fault.SCALAR_OVERFLOW)
    return Number(lift(cast(only_one, type(kind))))


@_conversions("np.array")
def array_(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: Any = False,
    ndmin: int = 0,
    like: Any = None,
) -> Any:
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
    return views.reshape(views.flattened(x, may_copy), x.shape) if x.ndim else x


_COPY_MODES = {np._CopyMode.ALWAYS: True, np._CopyMode.NEVER: False, np._CopyMode.IF_NEEDED: None}


@_conversions("np.asarray np.asanyarray")
def asarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: Any = None,
    like: Any = None,
) -> Any:
    return array_(a, dtype, copy=copy, order=order)


@_conversions("np.ascontiguousarray")
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return array_(a, dtype, copy=None, order="C", ndmin=1)

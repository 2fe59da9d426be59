"""NumPy's ufuncs, with their keywords and their methods."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DomainError, TraceError
from akg_compare.ir import numerics, operators
from akg_compare.ir.ops import Op
from akg_compare.trace.spellings import common
from akg_compare.trace.spellings.common import cast, dtype_of, rank_of
from akg_compare.trace.table import spelled
from akg_compare.trace.tracing import trace
from akg_compare.trace.values import (
    array,
    call,
    is_python,
    operate,
    plain,
    refusal_of,
    type_of,
)

_POWERS = (
    "** on floats is exact only with the exponents 2, 0.5, -1, 0 and 1, as Python numbers; compute "
    "this power before the call, or write x * x * x if another rounding will do"
)
_FLOAT_POWERS: dict[Any, Callable[[Any], Any]] = {
    2: np.square,
    0.5: np.sqrt,
    -1: np.reciprocal,
    0: np.ones_like,
    1: np.positive,
}


def power(base: Any, exponent: Any, is_operator: bool = False) -> Any:
    dtype = dtypes.promote(type_of(base), type_of(exponent))
    if is_python(exponent) or (dtypes.is_inexact(dtype) and not rank_of(exponent)):
        exponent = plain(exponent, _POWERS)
        if is_operator and dtype_of(base) == "bool":
            dtype = dtypes.name_of((np.zeros(1, bool) ** abs(exponent)).dtype)
    if not dtypes.is_inexact(dtype):
        if isinstance(exponent, int) and exponent < 0:
            raise DomainError(f"an integer has the negative power {exponent}; write 1 / x**n")
        return operate("power", base if is_python(base) else cast(base, dtype), exponent)
    is_scalar = isinstance(exponent, int | float | np.generic)
    if not is_scalar or exponent not in _FLOAT_POWERS or ("complex" in dtype and exponent != 2):
        raise TraceError(_POWERS)
    return _FLOAT_POWERS[exponent](cast(base, dtype))


def _scaled(numerator: float, denominator: float, x: Any) -> Any:
    """Multiply by a quotient that C works out in the dtype of the loop."""
    x = np.copysign(x, x)
    wide = np.float64 if dtype_of(x) == "float64" else np.float32
    return cast(cast(x, wide) * (wide(numerator) / wide(denominator)), dtype_of(x))


def extreme(name: str, left: Any, right: Any, probe: Any = None) -> Any:
    """Return `maximum` or `minimum`. Of 0.0 and -0.0 it takes the one that this NumPy takes.

    That rests on the processor, the dtype and the function, which a `probe` may stand for.
    """
    dtype = dtypes.promote(type_of(left), type_of(right))
    if dtype in dtypes.FLOATS and dtype not in dtypes.FLOAT8:
        zeros = np.array([0.0, -0.0], dtypes.to_numpy(dtype))
        signs = [
            bool(np.signbit((probe or getattr(np, name))(n[:1], n[1:])[0]))
            for n in (zeros, zeros[::-1])
        ]
        if signs[0] != signs[1]:
            is_number = isinstance(right, int | float) and not math.isnan(right)
            rule = functools.partial(numerics.extreme, Op(name), signs[0], is_number)
            return common.by_element(rule, common.typed(left, dtype), common.typed(right, dtype))
    return operate(name, left, right)


_OTHERS: dict[str, Callable[..., Any]] = {
    "absolute": functools.partial(operate, "abs"),
    "positive": lambda x: array(x).copy(),
    "power": power,
    **{name: functools.partial(extreme, name) for name in ("maximum", "minimum")},
    "divmod": lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)),
    **dict.fromkeys(("deg2rad", "radians"), functools.partial(_scaled, math.pi, 180)),
    **dict.fromkeys(("rad2deg", "degrees"), functools.partial(_scaled, 180, math.pi)),
}


def _gives_mask(function: Any) -> bool:
    return not {"d->?", "dd->?"}.isdisjoint(function.types)


def _ufunc(function: Any, rule: Callable[..., Any]) -> Callable[..., Any]:
    def spelling(
        *inputs: Any,
        out: Any = None,
        where: Any = True,
        dtype: Any = None,
        casting: str = "same_kind",
        order: Any = None,
    ) -> Any:
        inputs, out = inputs[: function.nin], inputs[function.nin :] or out
        if dtype is not None and not _gives_mask(function):
            name = dtypes.name_of(dtype)
            inputs = tuple(common.typed(each, name) for each in inputs)
        result = rule(*inputs)
        if out is not None:
            return common.into(out, result, where, casting)
        return result if where is True else np.where(where, result, np.zeros_like(result))

    return spelling


for _name in (*operators.OPERATORS, *operators.SYNTAX_ONLY, *_OTHERS):
    if isinstance(_function := getattr(np, _name, None), np.ufunc) and _function.__name__ == _name:
        _rule = _OTHERS.get(_name) or functools.partial(operate, _name)
        spelled("Tests" if _gives_mask(_function) else "Arithmetic", f"np.{_name}")(
            _ufunc(_function, _rule)
        )

_REDUCERS = {"add": "sum", "maximum": "max", "minimum": "min", "fmax": "nanmax", "fmin": "nanmin"}
_REDUCERS |= {"logical_and": "all", "logical_or": "any", "multiply": "prod"}


@spelled("", "._ufunc_method")
def _method(function: Any, method: str, inputs: Any, keywords: Any) -> Any:
    name = function.__name__
    if method == "outer":
        first, second = map(array, inputs)
        return function(first[(..., *[None] * second.ndim)], second, **keywords)
    if method == "at" and len(inputs) == 3:
        return array(inputs[0])._call("._at", *inputs, name)
    if method == "accumulate":
        return array(inputs[0])._call("._accumulate", function, *inputs, **keywords)
    if method != "reduce":
        raise TraceError(refusal_of(f"np.{name}.{method}"))
    (x, *rest), keywords = inputs, dict(keywords)
    keywords = (
        {"axis": 0} | dict(zip(("axis", "dtype", "out", "keepdims"), rest, strict=False)) | keywords
    )
    if keywords.get("dtype") is None:
        keywords.pop("dtype", None)
    is_list = isinstance(x, list | tuple) or getattr(x, "_items", None) is not None
    if is_list and keywords == {"axis": 0} and name not in ("add", "multiply") and len(x) > 1:
        # A list of masks is never stacked.
        dtype = dtypes.promote(*map(dtype_of, x))
        return functools.reduce(function, (cast(each, dtype) for each in x))
    reducer = f"np.{_REDUCERS[name]}" if name in _REDUCERS else "._reduce"
    return call(trace(), reducer, (*([] if name in _REDUCERS else [function]), x), keywords)

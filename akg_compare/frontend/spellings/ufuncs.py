"""NumPy's ufuncs, with their keywords and their methods."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DomainError, DTypeError, TraceError
from akg_compare.frontend.spellings import common
from akg_compare.frontend.spellings.common import cast, dtype_of, rank_of
from akg_compare.frontend.spellings.dry_run import is_scalar
from akg_compare.frontend.spellings.shape_checks import exactly
from akg_compare.frontend.table import spelled
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    DTypeLike,
    Operand,
    Traced,
    array,
    call,
    fresh,
    is_python,
    lift,
    operate,
    plain,
    refusal_of,
    type_of,
)
from akg_compare.ir import numerics, operators
from akg_compare.ir.ops import Op

_POWERS = (
    "** on floats is exact only with the exponents 2, 0.5, -1, 0 and 1, as Python numbers; compute "
    "this power before the call, or write x * x * x if another rounding will do"
)
_FLOAT_POWERS: dict[float, Callable[[Traced], Traced]] = {
    2: np.square,
    0.5: np.sqrt,
    -1: np.reciprocal,
    0: lambda x: fresh(lift(np.ones_like(x))),
    1: np.positive,
}


def of_operator(name: str, *operands: Operand) -> Traced:
    """Apply one of Python's operators. NumPy's scalars have code of their own for a few."""
    if name == "power":
        return power(operands[0], operands[1], True)
    is_complex = any("complex" in type_of(each) for each in operands)
    if is_complex and name in _OF_COMPLEX_SCALARS and (dtype := _scalar_dtype(*operands)):
        return _OF_COMPLEX_SCALARS[name](*(common.typed(each, dtype) for each in operands))
    return operate(name, *operands)


def _scalar_dtype(*operands: Operand) -> str | None:
    """Return the dtype in which the user's operands meet, if NumPy takes them all as scalars."""
    own, dtype = trace(), dtypes.promote(*map(type_of, operands))
    typed = [each for each in operands if not is_python(each)]
    if own.depth > 1 or not own.facts.is_on_host or own.facts.is_compiled:
        return None
    if dtype not in map(type_of, typed) or dtypes.to_numpy(dtype).isbuiltin != 1:
        return None
    return dtype if not any(map(rank_of, typed)) and all(map(is_scalar, typed)) else None


def _in_order(name: str, left: Traced, right: Traced) -> Traced:
    by_parts = (getattr(np, name)(part(left), part(right)) for part in (np.imag, np.real))
    return operate("where", left.real == right.real, *by_parts)


def _of_floats(op: Op, *operands: Operand) -> Traced:
    return common.by_element(functools.partial(numerics.of_floats, op), *operands)


_plain_product = functools.partial(common.by_element, numerics.plain_product)
_OF_COMPLEX_SCALARS: dict[str, Callable[..., Traced]] = {
    "multiply": _plain_product,
    "abs": lambda z: _of_floats(Op.HYPOT, z.real, z.imag),
    **{
        name: functools.partial(_in_order, name)
        for name in ("less", "less_equal", "greater", "greater_equal")
    },
}


def power(base: Operand, exponent: Operand, is_operator: bool = False) -> Traced:
    dtype = dtypes.promote(type_of(base), type_of(exponent))
    are_scalars = is_operator and dtypes.is_inexact(dtype) and _scalar_dtype(base, exponent)
    if is_python(exponent) or (dtypes.is_inexact(dtype) and not rank_of(exponent)):
        exponent = plain(exponent, _POWERS)
        if is_operator and dtype_of(base) == "bool" and not is_scalar(base):
            dtype = dtypes.name_of((np.zeros(1, bool) ** max(exponent, -exponent)).dtype)
    if not dtypes.is_inexact(dtype):
        if isinstance(exponent, int) and exponent < 0:
            raise DomainError(f"an integer has the negative power {exponent}; write 1 / x**n")
        return operate("power", base if is_python(base) else cast(base, dtype), exponent)
    is_number = isinstance(exponent, int | float | np.generic)
    if not is_number or exponent not in _FLOAT_POWERS or ("complex" in dtype and exponent != 2):
        raise TraceError(_POWERS)
    # With these operands, `**` calls the ufunc of the same meaning.
    is_fast_path = is_operator and dtype_of(base) == dtype and is_python(exponent)
    x = cast(base, dtype)
    if "complex" in dtype and (are_scalars or not is_fast_path or type(exponent) is not int):
        return operate("where", x == 0, 0, _plain_product(x, x))
    if are_scalars:
        return _of_floats(Op.POW, x, float(exponent))
    if is_fast_path or exponent not in (0.5, -1) or _has_fast_paths(dtype):
        return _FLOAT_POWERS[exponent](x)
    if dtypes.itemsize(dtype) > 2:
        raise TraceError("this NumPy rounds such a power in its own way; write np.sqrt(x) or 1 / x")
    # In 16 bits `pow` rounds as `sqrt` does, but gives +0 for -0 and inf for -inf.
    return 1 / x if exponent == -1 else np.sqrt(np.where(x == -math.inf, math.inf, x + 0.0))


def _has_fast_paths(dtype: str) -> bool:
    """Say whether `np.power` turns the exponents 0.5 and -1 into a root and a reciprocal."""
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(np.power(np.array([-math.inf], dtypes.to_numpy(dtype)), 0.5)[0]))


def _square(x: Operand) -> Traced:
    is_plain = "complex" in dtype_of(x) and _scalar_dtype(x)
    return _plain_product(x, x) if is_plain else operate("square", x)


def _scaled(numerator: float, denominator: float, x: Operand) -> Traced:
    """Multiply by a quotient that C works out in the dtype of the loop."""
    x = np.copysign(x, x)
    wide = np.float64 if dtype_of(x) == "float64" else np.float32
    return cast(cast(x, wide) * (wide(numerator) / wide(denominator)), dtype_of(x))


def extreme(name: str, left: Operand, right: Operand, probe: object = None) -> Traced:
    """Return `maximum` or `minimum`. Of 0.0 and -0.0 it takes the one that this NumPy takes.

    That depends on the processor, the dtype and the function. A `probe` replaces the ufunc.
    """
    dtype = dtypes.promote(type_of(left), type_of(right))
    # No GPU library follows the host's NumPy, and our own rule is one instruction there.
    is_on_host = not trace().facts.device.startswith("cuda")
    if is_on_host and dtype in dtypes.FLOATS and dtype not in dtypes.FLOAT8:
        zeros = np.array([0.0, -0.0], dtypes.to_numpy(dtype))
        function = probe or getattr(np, name)
        signs = [bool(np.signbit(function(n[:1], n[1:])[0])) for n in (zeros, zeros[::-1])]
        if signs[0] != signs[1]:
            is_number = isinstance(right, int | float) and not math.isnan(right)
            rule = functools.partial(numerics.extreme, Op(name), signs[0], is_number)
            return common.by_element(rule, common.typed(left, dtype), common.typed(right, dtype))
    return operate(name, left, right)


_OTHERS: dict[str, Callable[..., object]] = {
    "absolute": functools.partial(operate, "abs"),
    "positive": lambda x: array(x).copy(),
    "power": power,
    "square": _square,
    **{name: functools.partial(extreme, name) for name in ("maximum", "minimum")},
    "divmod": lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)),
    **dict.fromkeys(("deg2rad", "radians"), functools.partial(_scaled, math.pi, 180)),
    **dict.fromkeys(("rad2deg", "degrees"), functools.partial(_scaled, 180, math.pi)),
}


def _gives_mask(function: np.ufunc) -> bool:
    return not {"d->?", "dd->?"}.isdisjoint(function.types)


def _loop(function: np.ufunc, inputs: tuple[Operand, ...], dtype: DTypeLike) -> list[str]:
    """Return the dtypes of the inputs of a ufunc's loop that gives this dtype."""
    given = (dtypes.SCALAR_TYPES.get(n) or dtypes.to_numpy(n) for n in map(type_of, inputs))
    wanted = dtypes.to_numpy(dtypes.name_of(dtype))
    try:
        found = function.resolve_dtypes(
            (*(np.dtype(n) if n is bool else n for n in given), *[None] * function.nout),
            signature=(*[None] * function.nin, *[wanted] * function.nout),
            casting="unsafe",
        )
    except TypeError:
        raise DTypeError(f"np.{function.__name__} cannot give {wanted}; omit dtype=") from None
    return [*map(dtypes.name_of, found)]


def _ufunc(function: np.ufunc, rule: Callable[..., Traced]) -> Callable[..., Traced]:
    def spelling(
        *inputs: Operand,
        out: object = None,
        where: Operand = True,
        dtype: DTypeLike = None,
        casting: str = "same_kind",
        order: str | None = None,
    ) -> Traced:
        inputs, out = inputs[: function.nin], inputs[function.nin :] or out
        if dtype is not None and not _gives_mask(function):
            inputs = tuple(map(common.typed, inputs, _loop(function, inputs, dtype)))
        result = rule(*inputs)
        if out is not None and out is not ...:
            return common.into(out, result, where, casting)
        result = result if where is True else np.where(where, result, np.zeros_like(result))
        return result.copy() if common.is_c(order) else result

    return spelling


for _name in (*operators.OPERATORS, *operators.SYNTAX_ONLY, *_OTHERS):
    if isinstance(_function := getattr(np, _name, None), np.ufunc) and _function.__name__ == _name:
        _rule = _OTHERS.get(_name) or functools.partial(operate, _name)
        _group = "Tests" if _gives_mask(_function) else "Arithmetic"
        spelled(_group, f"np.{_name}")(_ufunc(_function, _rule))

_REDUCERS = {"add": "sum", "maximum": "max", "minimum": "min", "fmax": "nanmax", "fmin": "nanmin"}
_REDUCERS |= {"logical_and": "all", "logical_or": "any", "multiply": "prod"}


@spelled("", "._ufunc_method")
def _method(function: np.ufunc, method: str, inputs: Any, keywords: dict[str, object]) -> Any:
    name = function.__name__
    if method == "outer":
        first, second = map(array, inputs)
        return function(common.padded(first, second.ndim), second, **keywords)
    if method == "at" and len(inputs) == 3:
        return array(inputs[0])._call("._at", *inputs, name)
    if method not in ("reduce", "accumulate"):
        raise TraceError(refusal_of(f"np.{name}.{method}"))
    x, *rest = inputs
    named = zip(("axis", "dtype", "out", "keepdims"), rest, strict=False)
    keywords = {"axis": 0, **dict(named), **keywords}
    if method == "accumulate":
        return call(trace(), "._accumulate", (function, x), keywords)
    if keywords.get("dtype") is None:
        keywords.pop("dtype", None)
    is_list = isinstance(x, list | tuple) or getattr(x, "_items", None) is not None
    if is_list and keywords == {"axis": 0} and name not in ("add", "multiply") and len(x) > 1:
        # A list of masks is never stacked.
        dtype = dtypes.promote(*map(dtype_of, x))
        rows = (exactly(cast(each, dtype), x[0], "an item of the list") for each in x)
        return functools.reduce(function, rows)
    reducer = f"np.{_REDUCERS[name]}" if name in _REDUCERS else "._reduce"
    return call(trace(), reducer, (*([] if name in _REDUCERS else [function]), x), keywords)

"""CuPy has NumPy's functions and dtypes. The rows here say where its values differ."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.frontend import table
from akg_compare.frontend.annotated.value import COMPARING, JOINING, TracedStep
from akg_compare.frontend.libraries.rules import (
    Key,
    LibraryRules,
    argument,
    has_decimals,
    is_array,
    replaced,
)
from akg_compare.frontend.spellings.common import assign, by_element, cast, dtype_of, into, typed
from akg_compare.frontend.storage import Storage
from akg_compare.frontend.table import words
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    Number,
    Operand,
    Traced,
    call_numpy,
    contents,
    fresh,
    is_python,
    lift,
    plain,
    refusal_of,
    type_of,
)
from akg_compare.ir import nodes, selections
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import Op

_RULES = LibraryRules("CuPy", way="on np.asarray(x)")
_RULES.limit("round", "with decimals", has_decimals)
_RULES.limit("histogram", "with a number of bins", lambda n: not np.ndim(argument(n, "bins", 1)))
_PLACES = "argmax argmin nanargmax nanargmin"
_RULES.limit(_PLACES, "with a third positional argument", lambda n: n.operands.get(2) is not None)
_ORDER = "median nanmedian quantile nanquantile percentile nanpercentile"
_RULES.limit(_ORDER, "of a CuPy array", lambda _: True)
_refuse = _RULES.refuse
_OF_TWO = words("add subtract multiply divide maximum minimum fmax fmin fmod") | COMPARING
_OF_REALS = words("multiply divide power square sqrt reciprocal abs sign outer cross norm")
_COMPUTED = """negative fabs rint floor ceil trunc fix round heaviside logical_and logical_or
    logical_xor logical_not any all sum mean std var max min ptp average trace cumsum nansum nanmean
    nanstd nanvar nanmax nanmin nancumsum nonzero flatnonzero argwhere isin searchsorted digitize
    histogram diff ediff1d gradient"""
# CuPy compiles with -ftz=true, so wherever it computes in float32 a subnormal is a zero.
_FLUSHED = ("float32", "bfloat16", "complex64")
_TINY = 2.0**-126
_UFUNC_KEYWORDS = words("out dtype casting")


def call(own: object, method: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Apply one of CuPy's functions, as NumPy's of that name with the rules of this file."""
    like, current = table.in_numpy(own), trace()
    try:
        if inspect.isfunction(own):
            inspect.signature(own).bind(*arguments, **keywords)
        elif isinstance(like, np.ufunc) and method == "__call__":
            for key in keywords.keys() - _UFUNC_KEYWORDS:
                raise TypeError(f"it takes no keyword {key!r}")
    except TypeError as error:
        raise DTypeError(
            f"CuPy refuses this call of {like.__name__}: {error}; correct it"
        ) from None
    before, current.library = current.library, "cupy"
    try:
        return call_numpy(current, like, method, arguments, keywords)
    finally:
        current.library = before


@table.spelled("", "._from_cupy")
def _from_cupy(kernel: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Apply a ufunc or a user's kernel that the function has reached with no stand-in."""
    if table.in_numpy(kernel) is None:
        name = f"cupy.{kernel.name.removeprefix('cupy_')}"
        trace().refuse(refusal_of(name), contents([arguments, keywords]))
    return call(kernel, "__call__", arguments, keywords)


def apply(step: TracedStep) -> object:
    _RULES.check(step)
    result = _RULES.get(step.op, TracedStep.run)(step)
    # A reduction's result or an element is an array of no axes, which `+=` changes in place.
    if type(result) is Traced and not is_python(result) and not result._path:
        result._storage.is_scalar = False
    return result


def _without_subnormals(node: Node) -> Node:
    if node.dtype in dtypes.COMPLEX:
        return nodes.join(*map(_without_subnormals, nodes.parts(node)))
    # The previous step's result is flushed already.
    if node.op is Op.SELECT and node.operands[0].op is Op.LESS:
        size, bound = node.operands[0].operands
        if (bound.op, bound.detail, size.operands) == (Op.LITERAL, _TINY, node.operands[2:]):
            return node
    wide = widen(node)
    zero = nodes.literal(0, "float32").apply(Op.COPYSIGN, wide)
    return convert(nodes.select(abs(wide) < _TINY, zero, wide), node.dtype)


def _flushed(value: object) -> Any:
    if not (is_array(value) and dtype_of(value) in _FLUSHED):
        return value
    node = selections.elementwise(lambda given: _without_subnormals(given["x"]), {"x": lift(value)})
    # Not `fresh`, which would count it among the function's own operations.
    return Traced(Storage(trace(), node))


def _out_key(step: TracedStep) -> Key:
    """Return where among a step's operands an `out=` would be."""
    if step.name.startswith("._") or "out" in step.operands:
        return "out"
    if isinstance(function := getattr(np, step.name[3:], None), np.ufunc):
        return function.nin
    names = [*table.signature_of(step.name).parameters]
    return names.index("out") if "out" in names else "out"


def _inputs(step: TracedStep) -> tuple[TracedStep, object]:
    """Return the step without its `out=`, and that."""
    key = _out_key(step)
    rest = {n: each for n, each in step.operands.items() if n != key}
    return step._replace(operands=rest), step.operands.get(key)


@_RULES.of(f"{_COMPUTED} {_PLACES}", *_OF_TWO, *_OF_REALS)
def _computed(step: TracedStep) -> Traced:
    """Return a step of arithmetic or a test, with no subnormal going in or coming out."""
    inputs, out = _inputs(step)
    types = {dtype_of(each) for each in inputs.given if is_array(each)}
    if step.op in _OF_REALS and not types.isdisjoint(dtypes.COMPLEX):
        _refuse(f"{step.op} of complex numbers")
    if step.op in _OF_TWO and types == {"float32"}:
        inputs = inputs.each(lambda n: typed(n, "float32") if _may_be_subnormal(n) else n)
    result = replaced(step, inputs.each(_flushed).operands).run()
    if out is None or not is_array(result):
        return _flushed(result)
    if dtype_of(result) in _FLUSHED:
        assign(result, _flushed(result))
    return result


def _may_be_subnormal(value: Operand) -> bool:
    if isinstance(value, Traced):
        return is_python(value) and type_of(value) == "weak_float"
    return type(value) is float and 0 < abs(value) < _TINY


@_RULES.of("prod cumprod nancumprod divmod arange linspace mgrid ogrid histogram2d")
@_RULES.of("deg2rad radians rad2deg degrees")
def _of_integers(step: TracedStep) -> Traced:
    """Integers only: on floats CuPy uses another order of operations, or an FMA."""
    result = _computed(step)
    first = result[0] if isinstance(result, tuple | list) else result
    return _refuse(f"{step.op} of floats") if dtypes.is_inexact(dtype_of(first)) else result


def _widened(value: Operand, dtype: str) -> Traced:
    """Return an operand of this dtype as a kernel loads it: as float32, if it is narrower."""
    return _flushed(cast(typed(_flushed(value), dtype), dtypes.promote(dtype, "float32")))


@_RULES.of("floor_divide remainder")
def _floored(step: TracedStep) -> Traced:
    """The quotient is rounded before its floor is taken, and the remainder is one FMA."""
    inputs, out = _inputs(step)
    dtype = step.option("dtype") or dtypes.promote(*map(type_of, inputs.given[:2]))
    if (dtype := dtypes.name_of(dtype)) not in dtypes.FLOATS:
        return step.run()
    if dtype == "bfloat16":
        _refuse(f"{step.op} of bfloat16")
    rule = _remainder if step.op == "remainder" else _floor_of_quotient
    pair = (_widened(each, dtype) for each in inputs.given[:2])
    result = cast(_flushed(by_element(rule, *pair)), dtype)
    return result if out is None else into(out, result)


def _floor_of_quotient(left: Node, right: Node) -> Node:
    quotient = left / right
    return (_without_subnormals(quotient) if left.dtype in _FLUSHED else quotient).apply(Op.FLOOR)


def _remainder(left: Node, right: Node) -> Node:
    return (-_floor_of_quotient(left, right)).apply(Op.FMA, right, left)


@_RULES.of("power")
def _power(step: TracedStep) -> Traced:
    """Only `**` has fast paths, for a square, a root and a reciprocal. The rest is CUDA's `pow`."""
    base, exponent = step.given[:2]
    if dtypes.is_inexact(dtypes.promote(type_of(base), type_of(exponent))):
        known = plain(exponent) if is_python(exponent) and step.name == "._operator" else None
        if known not in ((2, 0.5, -1) if type(known) is float else (2,)):
            _refuse("a power of floats, but for x ** 2, x ** 0.5 and x ** -1.0,")
    return _computed(step)


@_RULES.of("fmod")
def _fmod(step: TracedStep) -> Traced:
    result = _computed(step)
    is_rounded = dtype_of(result) in ("int64", "uint64")
    return _refuse("fmod of 64-bit integers") if is_rounded else result


@_RULES.of("clip")
def _clip(step: TracedStep) -> Traced:
    """A NaN bound is ignored."""

    def or_else(limit: float, bound: Operand) -> Operand:
        if type(bound) is float:
            return limit if math.isnan(bound) else bound
        is_unknown = (isinstance(bound, Traced) or is_array(bound)) and type(bound) is not Number
        if not is_unknown or dtype_of(bound) not in dtypes.FLOATS:
            return bound
        if is_python(bound):
            bound = typed(bound, dtypes.promote(dtype_of(step.given[0]), "weak_float"))
        return np.where(np.isnan(bound), limit, bound)

    limits = dict.fromkeys((1, "a_min", "min"), -math.inf)
    limits |= dict.fromkeys((2, "a_max", "max"), math.inf)
    own = {key: or_else(limits[key], n) for key, n in step.operands.items() if key in limits}
    return _computed(replaced(step, own))


@_RULES.of("isclose allclose")
def _isclose(step: TracedStep) -> Traced:
    """The tolerance is one fused multiply-add, of numbers that have the operands' dtype."""
    defaults = {"a": None, "b": None, "rtol": 1e-5, "atol": 1e-8, "equal_nan": False}
    *given, equal_nan = (argument(step, key, at, defaults[key]) for at, key in enumerate(defaults))
    types = *map(dtype_of, given[:2]), *map(type_of, given[2:])
    dtype = dtypes.promote(*types, "weak_float")
    if dtype not in ("float16", "float32", "float64"):
        _refuse(f"{step.op} of {dtype}")
    a, b, rtol, atol = (_widened(each, dtype) for each in given)
    allowed = _flushed(by_element(lambda r, *rest: r.apply(Op.FMA, *rest), rtol, abs(b), atol))
    is_same = (a == b) | (np.isnan(a) & np.isnan(b)) if plain(equal_nan) else a == b
    close = np.where(np.isfinite(a) & np.isfinite(b), _flushed(abs(a - b)) <= allowed, is_same)
    return close.all() if step.op == "allclose" else close


@_RULES.of("array_equal count")
def _as_array(step: TracedStep) -> Traced:
    """NumPy gives a Python number here."""
    result = _computed(step)
    return fresh(result._node) if isinstance(result, Number) else result


@_RULES.of("where astype array asarray asanyarray append", *JOINING)
def _converted(step: TracedStep) -> Traced:
    """Moving a subnormal keeps it, but converting it to or from float32 does not."""
    if step.op == "where" and len(step.given) == 1:
        return _computed(step)
    step = step.on(_flushed(step.given[0])) if step.op == "where" else step
    inputs, out = _inputs(step)
    if out is not None:
        return step.run()
    dtype, types = dtype_of(result := step.run()), set[str]()

    def source(value: object) -> object:
        if not is_array(value) or dtype_of(value) not in (*_FLUSHED, "float64"):
            return value
        types.add(dtype_of(value))
        return value if dtype_of(value) == dtype else _flushed(value)

    own = inputs.each(source)
    if types <= {dtype}:
        return result
    return _flushed(own.run()) if "float64" in types else own.run()


@_RULES.of("_set_item copyto")
def _assigned(step: TracedStep) -> Traced | None:
    at = 2 if step.op == "_set_item" else 1
    target, value = step.given[0], step.operands.get(at)
    if is_array(value) and {dtype_of(target), dtype_of(value)} == {"float32", "float64"}:
        step = replaced(step, {at: _flushed(cast(_flushed(value), dtype_of(target)))})
    return step.run()


@_RULES.of("select")
def _select(step: TracedStep) -> Traced:
    """The default has no part in the dtype."""
    result, choices = step.run(), argument(step, "choicelist", 1)
    if dtype_of(result) != dtypes.promote(*map(dtype_of, choices)):
        _refuse("select with a default of another kind than the choices")
    return result


@_RULES.of("_item")
def _item(step: TracedStep) -> Traced:
    """An element is a view."""
    x, key = step.given
    items = key if type(key) is tuple else (key,)
    is_element = not x._is_flat and all(is_python(n) or isinstance(n, np.integer) for n in items)
    return (step.on(x, (*items, ...)) if is_element and len(items) == x.ndim else step).run()


@_RULES.of("_rows")
def _rows(step: TracedStep) -> list[Traced]:
    (x,), rows = step.given, step.run()
    return [x[at, ...] for at in range(len(rows))] if x.ndim == 1 and not x._is_flat else rows


@_RULES.of("_augmented")
def _augmented(step: TracedStep) -> Traced:
    return step.on(by=lambda *given: apply(TracedStep.of("._operator", given, {}))).run()


@_RULES.of("_ufunc_method")
def _ufunc_method(step: TracedStep) -> Traced | None:
    function, method, arguments, keywords = step.given
    name = TracedStep.of(f"np.{function.__name__}", (), {}).op
    is_float = any(is_array(n) and dtypes.is_inexact(dtype_of(n)) for n in arguments)
    is_product = name == "multiply" and method != "outer"
    if is_float and (is_product or _RULES.get(name, _computed) is not _computed):
        _refuse(f"{name}.{method} of floats")
    if method == "at" or keywords.get("out") is not None:
        return step.run()
    return _flushed(step.on(function, method, [*map(_flushed, arguments)]).run())

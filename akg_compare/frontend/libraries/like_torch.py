"""torch's dtypes and values. torch itself names each dtype, and the rows here say what differs."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated.value import COMPARING, JOINING, TracedStep
from akg_compare.frontend.libraries import result_types, rules
from akg_compare.frontend.libraries.rules import (
    Key,
    LibraryRules,
    argument,
    converted,
    with_converted,
)
from akg_compare.frontend.spellings import common, ordered, probing
from akg_compare.frontend.spellings.common import cast, dtype_of, rank_of
from akg_compare.frontend.spellings.tensors import NUMPY_NAMES
from akg_compare.frontend.table import words
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    Operand,
    Traced,
    array,
    is_python,
    library_of,
    operate,
    plain,
)
from akg_compare.ir.conversions import NARROW_FLOATS

_RULES = LibraryRules("torch")
_RULES.limit("arange", "of floats", rules.has_floats)
_refuse = _RULES.refuse
_ELEMENTWISE = """abs absolute remainder fmod power square sqrt reciprocal negative floor ceil trunc
    round sign copysign heaviside maximum minimum fmax fmin bitwise_and bitwise_or bitwise_xor
    invert left_shift right_shift deg2rad rad2deg clip relu where masked_fill outer"""
# Of complex numbers, torch rounds these in its own way.
_OF_REALS = words("abs absolute square outer power multiply divide floor_divide")
# On CUDA, autocast runs these in float32.
_AUTOCAST = words("reciprocal power prod cumprod cumsum sum norm vector_norm")
# These raise for a number that the dtype cannot hold. The others wrap it round.
_CHECKING = words("clip where masked_fill power")
_LERPING = ("linear", "midpoint")


def apply(step: TracedStep) -> Any:
    if step.name == "._operator" and not all(map(_is_torchs, step.given)):
        # torch hands an array to NumPy, and finds a list equal to nothing.
        is_list = any(isinstance(n, list | tuple) or hasattr(n, "_kind") for n in step.given)
        return _refuse("== with a list") if is_list and "equal" in step.op else step.run()
    if step.name.startswith(".") and not step.name.startswith("._"):
        return step.run()
    op = step.op if step.name == "._operator" else NUMPY_NAMES.get(step.op, step.op)
    if op in _AUTOCAST and _is_on_gpu() and sys.modules["torch"].is_autocast_enabled("cuda"):
        _refuse(f"{op} under autocast")
    if step.op.endswith("_"):
        _dtype(step, 2 if op == "scatter_" else None)
    _RULES.check(step := step._replace(op=op))
    return _RULES.get(op, TracedStep.run)(step)


def _by(name: str, *operands: Operand) -> Traced:
    """Apply a function of torch's that another is made of."""
    result = apply(TracedStep.of(f"torch.{name}", operands, {}))
    result._library = "torch"
    return result


def _is_number(value: Operand) -> bool:
    """To torch a NumPy scalar is a Python one."""
    is_scalar = isinstance(value, Traced | np.generic) or is_python(value)
    return is_scalar and not (library_of(value).name or hasattr(value, "_kind") or rank_of(value))


def _is_torchs(value: Operand) -> bool:
    return _is_number(value) or library_of(value).name == "torch"


def _is_on_gpu() -> bool:
    return trace().facts.device.startswith("cuda")


def _made(model: result_types.ArrayType) -> object:
    if not (model.library or model.rank):
        return dtypes.to_numpy(model.dtype).type(1)
    torch = sys.modules["torch"]
    return torch.ones((1,) * model.rank, dtype=getattr(torch, model.dtype))


def _ask(asked: result_types.Query) -> str | None:
    # It imports logging, which would slow the start of every command.
    from concurrent.futures import ThreadPoolExecutor

    # torch's modes and transforms are the thread's own, so none of them sees another thread.
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(asked.call, _made).result()
    found = getattr(found, "dtype", found)
    return dtypes.name_of(found) if isinstance(found, sys.modules["torch"].dtype) else None


def _dtype(step: TracedStep, operands: int | None = None, function: object = None) -> Any:
    """Return the dtype of the tensor that torch gives, or None. It raises where torch does."""
    torch, (owner, _, own) = sys.modules["torch"], step.name.partition(".")
    if function is None and not owner:
        function = probing.OPERATORS[step.op]
    function = function or operator.attrgetter(own)(torch if owner == "torch" else torch.Tensor)
    given = {key: n for key, n in step.operands.items() if key not in ("device", "inplace")}
    asked = result_types.query(function, step._replace(operands=given), operands)
    return result_types.answer("torch", _ask, asked, torch.get_default_dtype())


def _operands(step: TracedStep) -> list[Key]:
    """Return the keys of the operands that are promoted: all but a mask."""
    keys = rules.operand_keys(step)
    if step.op in JOINING:
        return keys[:1]
    if step.op in ("where", "masked_fill"):
        named = next((key for key in keys if key in ("condition", "mask")), None)
        keys.remove(named or int(step.name != "torch.where"))
    return keys


@_RULES.of(_ELEMENTWISE, *JOINING)
def _promoted(step: TracedStep) -> Traced:
    """Convert each operand to the result's dtype, in which the step is then NumPy's."""
    if step.name == "torch.where" and len(step.given) == 1:
        return step.run()
    dtype, keys = _dtype(step, 1 if step.op in JOINING else None), _operands(step)
    if step.op in _OF_REALS and "complex" in dtype + dtype_of(step.operands[keys[0]]):
        _refuse(f"{step.op} of complex numbers")
    if step.op == "power" and is_python(step.operands[keys[-1]]):
        keys.pop()
    if step.op == "clip" and dtype in dtypes.UNSIGNED:
        bounds = (step.operands[key] for key in keys)
        if any(type(each) is int and each < 0 for each in bounds):
            # Some releases wrap it round, and others pass it over.
            _refuse(f"a negative bound of {dtype}")
    own = with_converted(step, keys, dtype, step.op in _CHECKING)
    return cast(_VALUES.get(step.op, TracedStep.run)(own), dtype)


@_RULES.of("array_equal isin bucketize searchsorted", *COMPARING)
def _compared(step: TracedStep) -> Traced:
    """Return a test or a search, whose two operands meet in their common dtype."""
    given, keys = _dtype(step), _operands(step)[:2]
    dtype = _dtype(TracedStep.of("torch.result_type", [step.operands[key] for key in keys], {}))
    result = with_converted(step, keys, dtype).run()
    return result if given is None else cast(result, given)


@_RULES.of("add subtract multiply divide floor_divide")
def _arithmetic(step: TracedStep) -> Traced:
    """Some kernels take a scalar in float32 beside narrower floats, or take its reciprocal."""
    dtype, (left, right) = _dtype(step), (step.operands[key] for key in _operands(step))
    mode = "floor" if step.op == "floor_divide" else plain(step.option("rounding_mode"))
    if dtype not in dtypes.FLOATS or "alpha" in step.operands:
        return _promoted(step)
    if step.name == "._operator" and _is_number(left) and step.op in ("multiply", "divide"):
        return _by("mul", right if step.op == "multiply" else _by("reciprocal", right), left)
    if _is_on_gpu():
        is_wide = [_is_number(left), _is_number(right)]
    else:
        is_wide = [False, not rank_of(right) and step.op not in ("add", "subtract")]
    if mode == "floor" and dtype in NARROW_FLOATS and not is_wide[1]:
        _refuse(f"// of two {dtype} tensors")
    wide = "float32" if dtype in NARROW_FLOATS else dtype
    pairs = zip((left, right), is_wide, strict=True)
    left, right = (cast(converted(n, wide if is_kept else dtype), wide) for n, is_kept in pairs)
    if "divide" not in step.op:
        return cast(operate(step.op, left, right), dtype)
    if mode == "floor":
        return cast(left // right, dtype)
    quotient = left * (1 / right) if _is_on_gpu() and is_wide[1] else left / right
    quotient = quotient if is_wide[1] else cast(quotient, dtype)
    return cast(np.trunc(quotient) if mode else quotient, dtype)


def _is_close(
    input: Traced, other: Traced, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Traced:
    same = operate("equal", input, other, equal_nan=equal_nan)
    if not dtypes.is_inexact(dtype_of(input)):
        input, other = (_by("true_divide", each, 1) for each in (input, other))
    allowed = _by("add", _by("abs", _by("mul", other, rtol)), atol)
    error = _by("abs", _by("sub", input, other))
    is_exact = (array(rtol) == 0) & (array(atol) == 0)
    return same | (np.isfinite(error) & (error <= allowed) & ~is_exact)


@_RULES.of("isclose allclose")
def _close(step: TracedStep) -> Traced:
    _dtype(step, 2)
    close = step.run(lambda _, arguments, named: _is_close(*arguments, **named))
    return close if step.op == "isclose" else close.all().item()


@_RULES.of("sum mean prod nansum nanmean any all max min argmax argmin std var norm vector_norm")
@_RULES.of("count signbit isposinf isneginf")
def _reduced(step: TracedStep) -> Traced:
    """Return a reduction or a test of one tensor, in the dtype that torch gives."""
    other = argument(step, "other", 1)
    if step.op in ("max", "min") and library_of(other).name == "torch":
        return _by(f"{step.op}imum", step.given[0], other)
    dtype = _dtype(step, 1)
    is_product = step.op == "prod" and dtypes.is_inexact(dtype)
    if is_product and np.size(step.given[0], plain(argument(step, "dim", 1))) > 2:
        _refuse("a product of more than two floats")
    return step.run() if dtype is None else cast(step.run(), dtype)


@_RULES.of("median nanmedian quantile nanquantile")
def _ranked(step: TracedStep) -> object:
    """torch is asked outside autocast, which widens only the dtypes that it then refuses."""
    _dtype(step, 2 if "quantile" in step.op else 1)
    between = "quantile" in step.op and step.option("interpolation", "linear") in _LERPING
    # Only there is `lerp` known to be one fused multiply-add.
    is_fused = "AVX" in sys.modules["torch"].backends.cpu.get_cpu_capability()
    if between and (_is_on_gpu() or not is_fused):
        _refuse(f"{step.op} between two elements, on this device,")
    return step.run()


@_RULES.of("cumsum cumprod")
def _running(step: TracedStep) -> Traced:
    """torch keeps a running total in a wider float."""
    dtype, x = _dtype(step, 1), step.given[0]
    if step.op == "cumprod" and dtype in (*dtypes.COMPLEX, *dtypes.FLOATS * _is_on_gpu()):
        _refuse(f"cumprod of {dtype}")
    wide = {"float32": "float64", "complex64": "complex128"}.get(dtype, dtype)
    wide = "float32" if dtype in NARROW_FLOATS else wide
    axis, function = argument(step, "dim", 1), getattr(np, step.op)
    x = converted(x, dtype)
    return cast(function(cast(x, wide), axis) if rank_of(x) else x.copy(), dtype)


@_RULES.of("bincount")
def _bincount(step: TracedStep) -> Traced:
    dtype, weights = _dtype(step, 2), argument(step, "weights", 1)
    if dtype != "float32":
        return step.run()
    x = step.given[0]
    counts = np.bincount(x, None, argument(step, "minlength", 2, 0))
    totals = np.zeros_like(counts, dtype)
    ordered.scatter(totals, cast(x, "int64"), weights, "add")
    return totals


@_RULES.of("full arange as_tensor")
def _made_like(step: TracedStep) -> Traced:
    """Return a new tensor, whose dtype torch takes from its Python numbers."""
    shortened = {"full": step.on((1,)), "arange": step.each(lambda n: 1 if _is_number(n) else n)}
    dtype, result = _dtype(shortened.get(step.op, step)), step.on(dtype=None).run()
    return result if dtype_of(result) == dtype else converted(result, dtype)


@_RULES.of("_augmented")
def _augmented(step: TracedStep) -> Traced:
    name, target, other = step.given
    pair = TracedStep.of("._operator", step.given, {})
    if not _is_torchs(other):
        _refuse("an in-place step with a NumPy array or a list")
    dtype = _dtype(pair, function=probing.in_place(name))
    return common.update(target, converted(apply(pair), dtype), other)


@_RULES.of("_item _set_item")
def _indexed(step: TracedStep) -> Traced | None:
    """torch applies the integers and slices of a key first, and never gives a scalar."""
    x, key, *value = step.given
    if isinstance(key, list) and not all(map(_is_number, key)):
        _refuse("a key that is a list of lists or tensors")
    key = tuple(key) if getattr(key, "_kind", type(key)) is tuple else (key,)
    first, second = [], []
    for item in key if any(each is ... for each in key) else (*key, ...):
        if item is None or item is ... or isinstance(item, slice):
            first.append(item)
            second.append(item if item is ... else slice(None))
        elif not rank_of(item) and dtype_of(item) != "bool":
            first.append(item)
        else:
            is_mask = dtype_of(item) in ("bool", "uint8")
            first += [slice(None)] * (rank_of(item) if is_mask else 1)
            second.append(cast(item, bool) if dtype_of(item) == "uint8" else item)
    if any(each is not ... and not isinstance(each, slice) for each in second):
        x, first = x[(*first,)], second
    if value and dtype_of(value[0]) != dtype_of(x):
        value = [converted(value[0], dtype_of(x), is_checked=True)]
    return step.on(x, (*first,), *value).run()


def _sign(step: TracedStep) -> Traced:
    x = step.given[0]
    if dtype_of(x) == "bool":
        return x.copy()
    return np.where(np.isnan(x), 0, np.sign(x)) if dtype_of(x) in dtypes.FLOATS else np.sign(x)


def _widened(step: TracedStep) -> Traced:
    """torch computes a narrower float in float32."""
    x = step.given[0]
    return cast(x, "float32") if dtype_of(x) in NARROW_FLOATS else x


def _power(step: TracedStep) -> Traced:
    """For float16 alone, torch does not treat a power of 0.5 as a square root."""
    x, exponent = step.given
    if dtype_of(x) == "float16" and is_python(exponent) and plain(exponent) == 0.5:
        return np.where(x == -np.inf, np.inf, np.sqrt(x) + 0)
    return step.run()


# Where torch's values are not NumPy's, on operands of one dtype.
_VALUES: dict[str, Callable[[TracedStep], Traced]] = {
    "remainder": rules.remainder,
    "sign": _sign,
    "heaviside": lambda step: np.where(step.given[0] == 0, step.given[1], step.given[0] > 0),
    "round": lambda step: step.on(_widened(step)).run(),
    "deg2rad": lambda step: _widened(step) * (np.pi / 180),
    "rad2deg": lambda step: _widened(step) * (180 / np.pi),
    "power": _power,
}

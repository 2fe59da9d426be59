"""torch's dtypes and values. torch itself names each dtype, and the rows here say what differs."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated.value import COMPARING, JOINING, Step
from akg_compare.frontend.libraries import rehearsal
from akg_compare.frontend.libraries.rehearsal import Model, Question
from akg_compare.frontend.libraries.shared import (
    OPERATORS,
    converted,
    refuse,
    remainder,
    with_converted,
)
from akg_compare.frontend.spellings import common, ordered
from akg_compare.frontend.spellings.common import cast, dtype_of, rank_of
from akg_compare.frontend.spellings.syntax import IN_PLACE
from akg_compare.frontend.spellings.tensors import NUMPY_NAMES
from akg_compare.frontend.table import words
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import Traced, array, is_python, library_of, operate, plain
from akg_compare.ir.conversions import NARROW_FLOATS

_refuse = functools.partial(refuse, "torch")
# On CUDA, autocast runs these in float32.
_AUTOCAST = words("reciprocal power prod cumprod cumsum sum norm vector_norm")
# These raise for a number that the dtype cannot hold. The others wrap it round.
_CHECKING = words("clip where masked_fill power")


def apply(step: Step) -> Any:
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
    return _RULES.get(op, Step.run)(step._replace(op=op))


def _by(name: str, *operands: Any) -> Any:
    """Apply a function of torch's that another is made of."""
    result = apply(Step.of(f"torch.{name}", operands, {}))
    result._library = "torch"
    return result


def _is_number(value: Any) -> bool:
    """To torch a NumPy scalar is a Python one."""
    is_scalar = isinstance(value, Traced | np.generic) or is_python(value)
    return is_scalar and not (library_of(value).name or hasattr(value, "_kind") or rank_of(value))


def _is_torchs(value: Any) -> bool:
    return _is_number(value) or library_of(value).name == "torch"


def _is_on_gpu() -> bool:
    return trace().facts.device.startswith("cuda")


def _made(model: Model) -> Any:
    if not (model.library or model.rank):
        return dtypes.to_numpy(model.dtype).type(1)
    torch = sys.modules["torch"]
    return torch.ones((1,) * model.rank, dtype=getattr(torch, model.dtype))


def _ask(asked: Question) -> str | None:
    # It imports logging, which would slow the start of every command.
    from concurrent.futures import ThreadPoolExecutor

    # torch's modes and transforms are the thread's own, so none of them sees another thread.
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(asked.asked, _made).result()
    found = getattr(found, "dtype", found)
    return dtypes.name_of(found) if isinstance(found, sys.modules["torch"].dtype) else None


def _dtype(step: Step, operands: int | None = None, function: Any = None) -> Any:
    """Return the dtype of the tensor that torch gives, or None. It raises where torch does."""
    torch, (owner, _, own) = sys.modules["torch"], step.name.partition(".")
    if function is None and not owner:
        function = OPERATORS[step.op]
    function = function or operator.attrgetter(own)(torch if owner == "torch" else torch.Tensor)
    given = {key: n for key, n in step.operands.items() if key not in ("device", "inplace")}
    asked = rehearsal.question(function, step._replace(operands=given), operands)
    return rehearsal.answer("torch", _ask, asked, torch.get_default_dtype())


def _common_dtype(*pair: Any) -> str:
    return _dtype(Step.of("torch.result_type", pair, {}))


def _operands(step: Step) -> list[Any]:
    """Return the keys of the operands that are promoted: all but a mask."""
    keys = [k for k, n in step.operands.items() if rehearsal.is_operand(k) and n is not None]
    if step.op in JOINING:
        return keys[:1]
    if step.op in ("where", "masked_fill"):
        named = next((key for key in keys if key in ("condition", "mask")), None)
        keys.remove(named or int(step.name != "torch.where"))
    return keys


def _promoted(step: Step) -> Any:
    """Convert each operand to the result's dtype, in which the step is then NumPy's."""
    if step.name == "torch.where" and len(step.given) == 1:
        return step.run()
    dtype, keys = _dtype(step, 1 if step.op in JOINING else None), _operands(step)
    if step.op == "power" and is_python(step.operands[keys[-1]]):
        keys.pop()
    if step.op == "clip" and dtype in dtypes.UNSIGNED:
        bounds = (step.operands[key] for key in keys)
        if any(type(each) is int and each < 0 for each in bounds):
            # Some releases wrap it round, and others pass it over.
            _refuse(f"a negative bound of {dtype}")
    own = with_converted(step, keys, dtype, step.op in _CHECKING)
    return cast(_VALUES.get(step.op, Step.run)(own), dtype)


def _compared(step: Step) -> Any:
    """Return a test or a search, whose two operands meet in their common dtype."""
    given, keys = _dtype(step), _operands(step)[:2]
    dtype = _common_dtype(*(step.operands[key] for key in keys))
    result = with_converted(step, keys, dtype).run()
    return result if given is None else cast(result, given)


def _arithmetic(step: Step) -> Any:
    """Some kernels take a scalar in float32 beside narrower floats, or take its reciprocal."""
    dtype, (left, right) = _dtype(step), (step.operands[key] for key in _operands(step))
    mode = "floor" if step.op == "floor_divide" else plain(step.option("rounding_mode"))
    if dtype in dtypes.COMPLEX and step.op not in ("add", "subtract"):
        _refuse(f"{step.op} of complex numbers")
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


def _close(step: Step) -> Any:
    _dtype(step, 2)

    def test(
        input: Any, other: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False
    ) -> Any:
        same = operate("equal", input, other, equal_nan=equal_nan)
        if not dtypes.is_inexact(dtype_of(input)):
            input, other = (_by("true_divide", each, 1) for each in (input, other))
        allowed = _by("add", _by("abs", _by("mul", other, rtol)), atol)
        error = _by("abs", _by("sub", input, other))
        is_exact = (array(rtol) == 0) & (array(atol) == 0)
        return same | (np.isfinite(error) & (error <= allowed) & ~is_exact)

    named = {key: each for key, each in step.operands.items() if isinstance(key, str)}
    close = test(*step.given[: len(step.given) - len(named)], **named)
    return close if step.op == "isclose" else close.all().item()


def _reduced(step: Step) -> Any:
    other = step.option("other", step.operands.get(1))
    if step.op in ("max", "min") and library_of(other).name == "torch":
        return _by(f"{step.op}imum", step.given[0], other)
    dtype = _dtype(step, 1)
    if step.op == "prod" and dtypes.is_inexact(dtype):
        axis = plain(step.option("dim", step.operands.get(1)))
        if np.size(step.given[0], axis) > 2:
            _refuse("a product of more than two floats")
    return step.run() if dtype is None else cast(step.run(), dtype)


def _running(step: Step) -> Any:
    """torch keeps a running total in a wider float."""
    dtype, x = _dtype(step, 1), step.given[0]
    if step.op == "cumprod" and dtype in (*dtypes.COMPLEX, *dtypes.FLOATS * _is_on_gpu()):
        _refuse(f"cumprod of {dtype}")
    wide = {"float32": "float64", "complex64": "complex128"}.get(dtype, dtype)
    wide = "float32" if dtype in NARROW_FLOATS else wide
    axis, function = step.option("dim", step.operands.get(1)), getattr(np, step.op)
    x = converted(x, dtype)
    return cast(function(cast(x, wide), axis) if rank_of(x) else x.copy(), dtype)


def _bincount(step: Step) -> Any:
    dtype, weights = _dtype(step, 2), step.option("weights", step.operands.get(1))
    if dtype != "float32":
        return step.run()
    x = step.given[0]
    counts = np.bincount(x, None, step.option("minlength", step.operands.get(2, 0)))
    totals = np.zeros_like(counts, dtype)
    ordered.scatter(totals, cast(x, "int64"), weights, "add")
    return totals


def _made_like(step: Step) -> Any:
    """Return a new tensor, whose dtype torch takes from its Python numbers."""
    given = (each for key, each in step.operands.items() if rehearsal.is_operand(key))
    if step.op == "arange" and any(dtypes.is_inexact(dtype_of(each)) for each in given):
        _refuse("arange of floats")
    shortened = {"full": step.on((1,)), "arange": step.each(lambda n: 1 if _is_number(n) else n)}
    dtype, result = _dtype(shortened.get(step.op, step)), step.on(dtype=None).run()
    return result if dtype_of(result) == dtype else converted(result, dtype)


def _augmented(step: Step) -> Any:
    name, target, other = step.given
    pair = Step.of("._operator", step.given, {})
    if not _is_torchs(other):
        _refuse("an in-place step with a NumPy array or a list")
    dtype = _dtype(pair, function=IN_PLACE[name])
    return common.update(target, converted(apply(pair), dtype), other)


def _indexed(step: Step) -> Any:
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


def _sign(step: Step) -> Any:
    x = step.given[0]
    if dtype_of(x) == "bool":
        return x.copy()
    return np.where(np.isnan(x), 0, np.sign(x)) if dtype_of(x) in dtypes.FLOATS else np.sign(x)


def _round(step: Step) -> Any:
    x = step.given[0]
    return step.on(cast(x, "float32") if dtype_of(x) in NARROW_FLOATS else x).run()


def _angle(factor: float, step: Step) -> Any:
    x = step.given[0]
    return (cast(x, "float32") if dtype_of(x) in NARROW_FLOATS else x) * factor


def _real_only(step: Step) -> Any:
    is_complex = dtype_of(step.given[0]) in dtypes.COMPLEX
    return _refuse(f"{step.op} of complex numbers") if is_complex else step.run()


def _power(step: Step) -> Any:
    """For float16 alone, torch takes a power of 0.5 for no root."""
    x, exponent = step.given
    if dtype_of(x) == "float16" and is_python(exponent) and plain(exponent) == 0.5:
        return np.where(x == -np.inf, np.inf, np.sqrt(x) + 0)
    return _real_only(step)


def _magnitude(step: Step) -> Any:
    return _promoted(step) if dtype_of(step.given[0]) not in dtypes.COMPLEX else _real_only(step)


# Where torch's values are not NumPy's, on operands of one dtype.
_VALUES: dict[str, Callable[[Step], Any]] = {
    "remainder": remainder,
    "sign": _sign,
    "heaviside": lambda step: np.where(step.given[0] == 0, step.given[1], step.given[0] > 0),
    "round": _round,
    "deg2rad": functools.partial(_angle, np.pi / 180),
    "rad2deg": functools.partial(_angle, 180 / np.pi),
    "power": _power,
    **dict.fromkeys(("square", "outer"), _real_only),
}


def _checked(step: Step) -> Any:
    _dtype(step, 1)
    return step.run()


_RULES: dict[str, Callable[[Step], Any]] = {
    **dict.fromkeys(
        words("""remainder fmod power square sqrt reciprocal negative floor ceil trunc round sign
        copysign heaviside maximum minimum fmax fmin bitwise_and bitwise_or bitwise_xor invert
        left_shift right_shift deg2rad rad2deg clip relu where masked_fill outer""")
        | JOINING,
        _promoted,
    ),
    **dict.fromkeys(("abs", "absolute"), _magnitude),
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "floor_divide"), _arithmetic),
    **dict.fromkeys((*COMPARING, "array_equal", "isin", "bucketize", "searchsorted"), _compared),
    **dict.fromkeys(("isclose", "allclose"), _close),
    **dict.fromkeys(
        words("""sum mean prod nansum nanmean any all max min argmax argmin std var norm
        vector_norm count"""),
        _reduced,
    ),
    **dict.fromkeys(("signbit", "isposinf", "isneginf"), _checked),
    **dict.fromkeys(("cumsum", "cumprod"), _running),
    **dict.fromkeys(("full", "arange", "as_tensor"), _made_like),
    **dict.fromkeys(("_item", "_set_item"), _indexed),
    "bincount": _bincount,
    "_augmented": _augmented,
}

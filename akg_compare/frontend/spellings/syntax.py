"""Python's operators and built-ins on traced values. Numbers and lists keep Python's meaning."""

from collections.abc import Callable

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, TraceError
from akg_compare.frontend.spellings import common, numbers, probing, ufuncs
from akg_compare.frontend.spellings.common import cast, dtype_of, rank_of
from akg_compare.frontend.spellings.numbers import PYTHON
from akg_compare.frontend.table import spelled
from akg_compare.frontend.tracing import Writability
from akg_compare.frontend.values import Integer, Operand, Traced, is_python, plain, refusal_of

# Python unpacks, or loops over, an axis of up to this size.
MAX_UNPACKED = 64


@spelled("", "._operator")
def _operator(name: str, *operands: Operand) -> Operand:
    if name == "matmul":
        raise TraceError(refusal_of("@ or np.matmul"))
    if any(each is None or isinstance(each, str) for each in operands):
        if name in ("equal", "not_equal") and all(map(_is_no_array, operands)):
            return name == "not_equal"
        raise DTypeError(f"an operand of {name} is None or a string; test for that with `is`")
    if _is_on_lists(name, operands):
        return PYTHON[name](*map(_opened, operands))
    if all(map(is_python, operands)):
        return numbers.apply(name, operands)
    return ufuncs.of_operator(name, *operands)


def _is_no_array(value: Operand) -> bool:
    return value is None or isinstance(value, str) or is_python(value) or bool(_kind_of(value))


def _kind_of(value: object) -> type | None:
    kind = getattr(value, "_kind", type(value))
    return next((each for each in (list, tuple) if issubclass(kind, each)), None)


def _is_on_lists(name: str, operands: tuple[Operand, ...]) -> bool:
    """Say whether the operator is a list's or a tuple's own. Otherwise those are arrays."""
    if not any(map(_kind_of, operands)) or any(not _kind_of(n) and rank_of(n) for n in operands):
        return False
    samples = [kind() if (kind := _kind_of(each)) else probing.sample(each) for each in operands]
    return not isinstance(probing.tried(PYTHON[name], samples, {}), np.ndarray | TypeError)


def _opened(value: Operand) -> object:
    if not (isinstance(value, Traced) and _kind_of(value)):
        return plain(value) if isinstance(value, Traced) else value
    return value._items if hasattr(value, "_items") else value._open()


@spelled("", "._augmented")
def _augmented(
    name: str, target: Traced, other: Operand, by: Callable[..., Traced] = _operator
) -> Operand:
    """Work in place on an array or a list. Only a scalar or a tuple is replaced."""
    if _kind_of(target) is list and name == ("add" if _kind_of(other) else "multiply"):
        probing.in_place(name)(_opened(target), _opened(other))
        return target
    result = by(name, target, other)
    if is_python(target) or _kind_of(target) is tuple:
        return result
    if type(target) is not Traced:
        raise TraceError("a list or a table cannot be changed whole; write x = x + y for x += y")
    if target._storage.is_scalar or (
        not target.ndim and target._storage.access is Writability.SCALAR
    ):
        return result
    if not common.can_cast(dtype_of(result), dtype_of(target)):
        cause = f"an in-place step gives {dtype_of(result)}, which {dtype_of(target)} cannot take"
        raise DTypeError(f"{cause}; write it out, as in x = x / 2")
    return common.update(target, cast(result, dtype_of(target)), other)


spelled("", "._positive")(lambda x: x if is_python(x) else x.copy("K"))


@spelled("", "._length")
def length(x: Traced) -> Operand:
    if not x.ndim:
        raise TraceError("a scalar has no len() and no items; give it an axis with np.atleast_1d")
    return x.shape[0]


@spelled("", "._rows")
def _rows(x: Traced) -> list[Traced]:
    if (count := plain(length(x))) > MAX_UNPACKED:
        raise TraceError(
            f"Python cannot loop over {count} rows of a traced value, only over {MAX_UNPACKED}; "
            "apply the step to the whole array, and use .sum(0) or .any(0) for the built-ins"
        )
    return [x[at] for at in range(count)]


@spelled("", "._round")
def _round(x: Traced, digits: Integer | None = None) -> Operand:
    if rank_of(x):
        raise TraceError("round() does not take an array; write np.round(x)")
    if digits is None:
        return numbers.as_python(int, np.rint(x) if dtypes.is_inexact(dtype_of(x)) else x)
    if is_python(x):
        fix = "Python rounds by decimal digits; return the number, and round it after the call"
        return round(plain(x, fix), plain(digits))
    return np.round(x, digits)

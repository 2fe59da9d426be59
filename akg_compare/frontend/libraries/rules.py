"""A table of where a library differs from NumPy, and what such tables share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TraceError
from akg_compare.frontend.annotated.value import TracedStep
from akg_compare.frontend.spellings.common import cast, dtype_of, typed
from akg_compare.frontend.spellings.tensors import via_float32
from akg_compare.frontend.table import words
from akg_compare.frontend.values import Operand, Traced, is_python, plain

Rule = TypeVar("Rule", bound=Callable[..., object])
# Where a step has an argument: its position or its keyword.
Key = int | str
# The keywords that are no operands.
_OPTIONS = words("""axis correction ddof decimals device dim dtype equal_nan invert keepdim keepdims
    right rounding_mode side unbiased assume_unique alpha rtol atol inplace minlength""")


class LibraryRules(dict[str, Callable[..., Any]]):
    """A library's rule for each operation in which it differs from NumPy."""

    def __init__(self, library: str, way: str = "with NumPy's function") -> None:
        self._library, self._way = library, way
        self._limits: dict[str, tuple[str, Callable[[TracedStep], object]]] = {}

    def of(self, names: str, *more: str) -> Callable[[Rule], Rule]:
        """Enter a rule for these operations."""

        def enter(rule: Rule) -> Rule:
            self.update(dict.fromkeys([*names.split(), *more], rule))
            return rule

        return enter

    def limit(self, names: str, case: str, test: Callable[[TracedStep], object]) -> None:
        """Have `check` refuse these operations in the case that a test finds."""
        self._limits |= dict.fromkeys(names.split(), (case, test))

    def check(self, step: TracedStep) -> None:
        if (limit := self._limits.get(step.op)) and limit[1](step):
            self.refuse(f"{step.op} {limit[0]}")

    def refuse(self, step: str) -> NoReturn:
        raise TraceError(
            f"{step} cannot be traced with {self._library}'s very values; compute it before or "
            f"after the call, or write it {self._way}, which has NumPy's values"
        )


def is_operand(key: Key, operands: int | None = None) -> bool:
    return key not in _OPTIONS if isinstance(key, str) else operands is None or key < operands


def operand_keys(step: TracedStep) -> list[Key]:
    return [key for key, each in step.operands.items() if is_operand(key) and each is not None]


def argument(step: TracedStep, name: str, position: int, default: object = None) -> Any:
    return step.option(name, step.operands.get(position, default))


def replaced(step: TracedStep, operands: Mapping[Key, object]) -> TracedStep:
    return step._replace(operands={**step.operands, **operands})


def has_decimals(step: TracedStep) -> bool:
    return bool(plain(argument(step, "decimals", 1)))


def has_floats(step: TracedStep) -> bool:
    return any(dtypes.is_inexact(dtype_of(step.operands[key])) for key in operand_keys(step))


def items_of(value: object) -> object:
    """Return the items of a traced list, or any other value as it is."""
    return getattr(value, "_items", value) if isinstance(value, Traced) else value


def is_array(value: object) -> bool:
    if isinstance(value, Traced):
        return type(value) is Traced and not is_python(value)
    return hasattr(value, "ndim") and not isinstance(value, type | np.dtype)


def converted(value: Operand, dtype: str, is_checked: bool = False) -> Traced:
    """Return an operand as a dtype. An integer wraps round, unless it is Python's and checked."""
    if is_checked and is_python(value) and dtype in dtypes.INTEGERS:
        # torch lets a negative number wrap round an unsigned dtype even here.
        is_negative = type(value) is int and -dtypes.integer_range(dtype)[1] <= value < 0
        if not is_negative:
            return typed(value, dtype)
    if type(value) is int and dtype in dtypes.INTEGERS:
        return cast(np.uint64(value % 2**64), dtype)
    return cast(via_float32(dtype, value), dtype)


def with_converted(
    step: TracedStep, keys: Iterable[Key], dtype: str, is_checked: bool = False
) -> TracedStep:
    """Return the step with these operands, or the items of those that are lists, as a dtype."""

    def convert(value: Operand) -> Operand:
        if isinstance(items := items_of(value), list | tuple):
            return [*map(convert, items)]
        if type(value) is int and dtype in dtypes.INTEGERS and step.op == "remainder":
            # A divisor that stays a constant needs no check.
            return int(np.uint64(value % 2**64).astype(dtype))
        return converted(value, dtype, is_checked)

    return replaced(step, {key: convert(step.operands[key]) for key in keys})


def remainder(
    step: TracedStep, flushed: Callable[[Traced], Traced] = lambda value: value
) -> Traced:
    """Unlike NumPy's, a remainder of zero has the sign of the dividend."""
    left, right = step.given
    if dtype_of(left) not in dtypes.FLOATS:
        return step.run()
    rest = np.fmod(left, right := flushed(right))
    own = flushed(rest)
    return np.where((own != 0) & ((own < 0) != (right < 0)), flushed(own + right), rest)

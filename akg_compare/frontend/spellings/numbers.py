"""Python's own numbers in a trace: sizes, `int(x.max())`, and the built-in `max` and `min`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.spellings import ufuncs
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, rank_of, typed
from akg_compare.frontend.table import spelled
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    Composite,
    Number,
    Operand,
    Traced,
    array,
    fresh,
    is_python,
    library_of,
    lift,
    number,
    operate,
    plain,
    type_of,
)
from akg_compare.ir import nodes, scalars
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import Fault
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import Dim, Size

PYTHON = scalars.PYTHON_OPERATORS | {"left_shift": operator.lshift, "right_shift": operator.rshift}
_MAX_POWER = 8
_TESTS: dict[str, Callable[[Size, Size], Size]] = {
    "less": lambda a, b: sizes.is_positive(sizes.minus(b, a)),
    "less_equal": lambda a, b: sizes.is_positive(sizes.minus(sizes.plus(b, 1), a)),
    "greater": lambda a, b: _TESTS["less"](b, a),
    "greater_equal": lambda a, b: _TESTS["less_equal"](b, a),
    "not_equal": sizes.differs,
    "equal": lambda a, b: sizes.minus(1, sizes.differs(a, b)),
}
_SUMS: dict[str, Callable[..., Size]] = {
    "add": sizes.plus,
    "subtract": sizes.minus,
    "multiply": sizes.times,
}
_SUMS |= {"negative": functools.partial(sizes.minus, 0)}
_DIVISIONS = {"floor_divide": sizes.over, "remainder": operator.mod}
# Rounding in float64 cannot take a result that is past int64 below this.
_INT64_SAFE = 2.0**63 - 2.0**20
_TYPE_DEPENDS_ON_DATA = (
    "the winner of a built-in max or min decides whether this is {} or {}; write "
    "np.maximum or np.minimum, or give both one type"
)


def apply(name: str, operands: Sequence[Operand]) -> Any:
    """Apply an operator to Python numbers."""
    is_small_power = type(operands[-1]) is int and operands[-1] in range(_MAX_POWER)
    if name not in scalars.PYTHON_OPERATORS or (name == "power" and not is_small_power):
        if not (name == "power" and type(operands[1]) is float and _is_from_data(operands[0])):
            return PYTHON[name](*plain(tuple(operands)))
    elif not any(isinstance(each, Number) for each in operands):
        return fresh(scalars.python_node(name, *map(lift, operands)))
    elif _are_sizes(name, operands):
        return _of_sizes(name, operands)
    is_known = not any(map(_is_from_data, operands))
    work_out = (lambda: PYTHON[name](*plain(tuple(operands)))) if is_known else None
    result = Number(lift(_in_kernel(name, operands)), work_out=work_out)
    result._recipe = PYTHON[name], tuple(operands)
    return result


def _is_from_data(value: Operand) -> bool:
    return isinstance(value, Number) and value._size is None and value._work_out is None


def _size_of(value: Operand) -> Size | None:
    if isinstance(value, Number):
        return value._size
    return value if type(value) is int and abs(value) < 2**31 else None


def _are_sizes(name: str, operands: Sequence[Operand]) -> bool:
    if any(_size_of(each) is None for each in operands):
        return False
    return name in _TESTS or name in _SUMS or (name in _DIVISIONS and bool(operands[1] != 0))


def _of_sizes(name: str, operands: Sequence[Operand]) -> Operand:
    size = (_TESTS | _SUMS | _DIVISIONS)[name](*map(_size_of, operands))
    if name not in _TESTS:
        return number(size)
    return Number(nodes.size(size).differs(0), size) if isinstance(size, Dim) else bool(size)


def _in_kernel(name: str, operands: Sequence[Operand]) -> Traced:
    """Work out what Python would. The call raises where int64 and float64 cannot hold that."""
    given = list(operands)
    if name not in _TESTS and not name.startswith("bitwise"):
        given = [cast(n, "int64") if dtype_of(n) == "bool" else n for n in given]

    def run(*own: Operand) -> Traced:
        if name != "power":
            return operate(name, *own)
        # A float's power is C's, as that of a NumPy scalar is.
        return ufuncs.power(array(own[0]), own[1], dtype_of(own[0]) == "float64")

    result, kinds = run(*given), {*map(dtype_of, given)}
    if name in ("divide", *_DIVISIONS) and (isinstance(given[1], Traced) or not given[1]):
        result = failing(result, array(given[1]) == 0, Fault.DIVISION_BY_ZERO)
    if kinds == {"int64"} and name == "power":
        is_wrong = abs(cast(given[0], float)) >= _INT64_SAFE ** (1 / max(given[1], 1))
    elif kinds == {"int64"} and name in (*_SUMS, "abs"):
        is_wrong = abs(run(*(cast(each, float) for each in given))) >= _INT64_SAFE
    elif name == "power":
        # Python raises on an overflow, and gives a complex root of a negative number.
        is_wrong = np.isfinite(array(given[0])) & ~np.isfinite(result)
    elif (name == "divide" and kinds == {"int64"}) or (
        name in _TESTS and kinds >= {"int64", "float64"}
    ):
        # Python does not round an integer first.
        whole = (n for n in given if dtype_of(n) == "int64" and _size_of(n) is None)
        are_rounded = (array(n) != cast(cast(n, float), int) for n in whole)
        is_wrong = functools.reduce(operator.or_, are_rounded, False)
    else:
        is_wrong = False
    return result if is_wrong is False else failing(result, is_wrong, Fault.SCALAR_OVERFLOW)


@spelled("", "._as_python")
def as_python(kind: type, x: Traced) -> Operand:
    """Return `float(x)`, `int(x)` or `bool(x)`, as a number that the call works out."""
    if rank_of(x):
        return kind(x)
    if is_python(x) and dtype_of(x) == np.dtype(kind).name:
        return x
    if lift(x).is_weak and kind is float:
        return fresh(scalars.python_node("float", lift(x)))
    if is_python(x) and not _is_from_data(x):
        if kind is int:
            return int(plain(x))
        return Number(lift(cast(x, kind)), work_out=lambda: kind(plain(x)))
    result = cast(x, kind)
    if kind is int and dtype_of(x) not in ("bool", *dtypes.SIGNED, *dtypes.UNSIGNED[:-1]):
        result = failing(result, ~(abs(cast(x, "float64")) < 2.0**63), Fault.SCALAR_OVERFLOW)
    made = Number(lift(result))
    made._recipe = (kind, (x.copy() if type(x) is Traced else x,)) if kind is int else None
    return made


class Either(Composite):
    """One of two values whose types differ. A step on it is a step on each."""

    __slots__ = ("_choices", "_mask_of_first")

    def __init__(self, mask: Traced, first: Operand, second: Operand) -> None:
        super().__init__(trace())
        self._mask_of_first, self._choices = mask, (first, second)

    @property
    def _node(self) -> Node:
        """A compiled kernel gives only arrays, so there a Python number takes the other's dtype."""
        dtype = self._dtype if self._trace.is_staged else None
        return lift(self._as(dtype or self._refuse()))

    def _refuse(self) -> NoReturn:
        self._trace.refuse(_TYPE_DEPENDS_ON_DATA.format(*map(_type_name, self._choices)))

    @property
    def _is_scalar(self) -> bool:
        return all(n._is_scalar if isinstance(n, Either) else not rank_of(n) for n in self._choices)

    @property
    def _dtype(self) -> str | None:
        """That of its NumPy scalars, if its Python numbers would take that beside them."""
        types = {n._dtype if isinstance(n, Either) else type_of(n) for n in self._choices}
        strong = types - dtypes.WEAK_DEFAULT.keys()
        if len(strong) != 1 or None in strong:
            return None
        return dtype if (dtype := dtypes.promote(*types)) in strong else None

    def _as(self, dtype: str) -> Traced:
        own = (n._as(dtype) if isinstance(n, Either) else typed(n, dtype) for n in self._choices)
        return operate("where", self._mask_of_first, *own)

    def _known(self, refusal: str) -> NoReturn:
        self._trace.refuse(refusal, [lift(self._mask_of_first)])

    _has_value = False

    def _as_text(self, write: Callable[[object], str]) -> str:
        return "<traced value>"


def _type_name(value: Operand) -> str:
    if isinstance(value, Either):
        return " or ".join(map(_type_name, value._choices))
    return type_of(value).replace("weak_", "a Python ")


def either(mask: Operand, first: Operand, second: Operand) -> Operand:
    """Return `first if mask else second`, for a mask of no axes."""
    if not isinstance(mask, Traced):
        return first if mask else second
    if type(first) is type(second) is tuple and len(first) == len(second):
        return tuple(map(functools.partial(either, mask), first, second))
    if not any(isinstance(n, Traced) or is_python(n) or np.isscalar(n) for n in (first, second)):
        is_same = type(first) is type(second) and first == second
        return first if is_same else trace().refuse(_TYPE_DEPENDS_ON_DATA.format(first, second))
    pair = first, second
    if str(_size_of(first)) == str(_size_of(second)) != "None":
        return first
    if Either not in map(type, pair) and len({(type_of(n), library_of(n).name) for n in pair}) == 1:
        result = operate("where", mask, *map(array, pair))
        result._library = library_of(first).name
        return Number(lift(result)) if is_python(first) else result
    return Either(mask, first, second)


def extreme(builtin: Callable[..., Operand], values: Sequence[Operand]) -> Operand:
    """Return Python's `max` or `min` of scalars: the first, unless a later one beats it."""
    if all(_size_of(each) is not None for each in values):
        rule = sizes.larger if builtin is max else sizes.smaller
        return number(functools.reduce(rule, map(_size_of, values)))
    are_known = all(not isinstance(n, Traced) or (n._has_value and is_python(n)) for n in values)
    if are_known and len(set(map(type_of, values))) > 1:
        return builtin(plain(tuple(values)))
    best = values[0]
    for each in values[1:]:
        best = either(_truth(each > best if builtin is max else each < best), each, best)
    if are_known and isinstance(best, Number):
        return Number(best._node, work_out=lambda: builtin(plain(tuple(values))))
    return best


def _truth(value: Operand) -> Operand:
    return value._as("bool") if isinstance(value, Either) else value

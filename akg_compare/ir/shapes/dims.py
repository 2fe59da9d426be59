"""Symbolic sizes: named whole numbers, expressions over them, and relations between those."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from operator import add, eq, floordiv, ge, gt, index, le, lt, mod, mul, ne, sub
from typing import Any, ClassVar, NoReturn, TypeAlias

import numpy as np

from akg_compare.errors import (
    DivisionByZeroError,
    DTypeError,
    FormatError,
    OptionError,
    ScalarOverflowError,
    ShapeError,
)

MAX_NAME_LENGTH = 64
MAX_DEPTH = 100
MAX_NODES = 1000
MAX_SIZE = 2**63 - 1

# A size, stride or index as any layer holds it: an int, a `Dim`, a command or a TIR expression.
# All have the same arithmetic.
SizeExpr: TypeAlias = Any
Shape: TypeAlias = tuple[SizeExpr, ...]
# A size in a manifest: a number, a name, or `[operator, left, right]`.
JsonSize: TypeAlias = "int | str | list[JsonSize]"


def _broadcast_sizes(first: int, second: int) -> int:
    if first != second and 1 not in (first, second):
        raise ShapeError(f"sizes {first} and {second} do not broadcast; make them equal, or one 1")
    return second if first == 1 else first


ARITHMETIC: dict[str, Callable[[int, int], int]]
ARITHMETIC = {"+": add, "-": sub, "*": mul, "//": floordiv, "%": mod, "broadcast": _broadcast_sizes}
ARITHMETIC |= {"max": max, "min": min}
RELATIONS: dict[str, Callable[[int, int], bool]]
RELATIONS = {"<": lt, "<=": le, ">": gt, ">=": ge, "==": eq, "!=": ne}
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2}
_TIGHTEST = 3
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}


def dim(name: str) -> Dim:
    """Return the symbol of that name: a whole number, zero or more, that is not yet known.

    >>> n = ac.dim("n")
    >>> (n + 7) // 8
    (n + 7) // 8
    >>> ((n + 7) // 8).evaluate({"n": 20})
    3
    """
    if not isinstance(name, str):
        raise DTypeError(f"name must be a string such as 'n', not {type(name).__name__}")
    if not (name.isascii() and name.isidentifier() and len(name) <= MAX_NAME_LENGTH):
        raise OptionError(
            f"{reprlib.repr(name)} cannot name a dimension; use up to {MAX_NAME_LENGTH} ASCII "
            "letters, digits and underscores, not starting with a digit, and build "
            "expressions with operators, as in ac.dim('n') + 1"
        )
    return Dim("symbol", (), str(name))


def _arithmetic(operator: str, *, reflected: bool = False) -> Callable[[Dim, SizeLike], Dim]:
    def method(self: Dim, other: SizeLike) -> Dim:
        return _combine(operator, other, self) if reflected else _combine(operator, self, other)

    return method


def _ordering(operator: str) -> Callable[[Dim, SizeLike], Relation]:
    return lambda self, other: Relation(operator, self, as_size(other))


class Dim:
    """A symbolic size. Make one with `dim`, and others from it with `+ - * // %`.

    It is a tree. A leaf has the `operator` "symbol", a `name` and no `operands`. Any other node
    has two operands, each an `int` or a `Dim`, and one of the operators "+", "-", "*", "//", "%"
    (which round down, as in Python), "broadcast" (the size that two sizes broadcast to), and "max"
    and "min" (which slices give).

    >>> size = 2 * ac.dim("n") + 1
    >>> size.operator, size.operands, size.symbols
    ('+', (2 * n, 1), frozenset({'n'}))
    """

    __slots__ = ("_depth", "_nodes", "_text", "name", "operands", "operator", "symbols")

    operator: str
    operands: tuple[Size, ...]
    name: str | None
    symbols: frozenset[str]
    _depth: int
    _nodes: int
    _text: str

    # Makes `np.int64(3) < n` a Relation too, where NumPy would force it to a bool.
    __array_ufunc__: ClassVar[None] = None

    def __init__(self, operator: str, operands: tuple[Size, ...], name: str | None = None) -> None:
        branches = [operand for operand in operands if isinstance(operand, Dim)]
        depth = 1 + max((branch._depth for branch in branches), default=0)
        nodes = 1 + sum(branch._nodes for branch in branches) + len(operands) - len(branches)
        if depth > MAX_DEPTH or nodes > MAX_NODES:
            raise ShapeError(
                f"a dimension may nest {MAX_DEPTH} deep and hold {MAX_NODES} symbols, numbers and "
                "operators; give a part of this one its own name with ac.dim"
            )
        symbols = frozenset([name] if name else []).union(*(branch.symbols for branch in branches))
        public = {"operator": operator, "operands": operands, "name": name, "symbols": symbols}
        private = {"_depth": depth, "_nodes": nodes, "_text": name or _spell(operator, *operands)}
        for field, value in (public | private).items():
            object.__setattr__(self, field, value)

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        """Return the value when each symbol has the size that `sizes` gives it.

        >>> (ac.dim("h") * ac.dim("w")).evaluate({"h": 4, "w": 5})
        20
        """
        if self.name is not None:
            return _look_up(self.name, sizes)
        left, right = (evaluate(operand, sizes) for operand in self.operands)
        try:
            return ARITHMETIC[self.operator](left, right)
        except ZeroDivisionError:
            raise DivisionByZeroError(f"{self} divides by zero {self._at(sizes)}") from None
        except ShapeError as clash:
            raise ShapeError(f"{self} has no value {self._at(sizes)}: {clash}") from None

    def _at(self, sizes: Mapping[str, int]) -> str:
        return "at " + ", ".join(f"{name} = {sizes[name]}" for name in sorted(self.symbols))

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", reflected=True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", reflected=True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", reflected=True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", reflected=True)
    __lt__, __le__ = _ordering("<"), _ordering("<=")
    __gt__, __ge__ = _ordering(">"), _ordering(">=")

    def __neg__(self) -> Dim:
        return _combine("*", -1, self)

    def __truediv__(self, other: object) -> NoReturn:
        raise DTypeError(f"{self} is a whole number; divide with // instead of /")

    __rtruediv__ = __truediv__

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return self.name == other
        return Relation("==", self, as_size(other)) if _is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        if isinstance(other, str):
            return self.name != other
        return Relation("!=", self, as_size(other)) if _is_numeric(other) else NotImplemented

    def __hash__(self) -> int:
        # A symbol hashes as its name, which it equals. A tuple's hash would not do for the rest:
        # hash(-1) == hash(-2), and a collision sends a dict to the prover.
        return hash(self._text)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[object, ...]:
        return Dim, (self.operator, self.operands, self.name)

    def __setattr__(self, field: str, value: object = None) -> NoReturn:
        raise AttributeError("a Dim cannot be changed; build a new one")

    __delattr__ = __setattr__


Size: TypeAlias = int | Dim
SizeLike: TypeAlias = int | np.integer[Any] | Dim


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Relation:
    """A comparison of sizes, to give to `assume`. Its `bool()` is proved, or it raises.

    >>> n = ac.dim("n")
    >>> n < n + 1
    n < n + 1
    >>> bool(n < n + 1)
    True
    """

    operator: str
    left: Size
    right: Size

    @property
    def symbols(self) -> frozenset[str]:
        """The names on both sides."""
        return frozenset(symbols_in((self.left, self.right)))

    def evaluate(self, sizes: Mapping[str, int]) -> bool:
        """Say whether the relation holds at these sizes.

        >>> (ac.dim("n") < 4).evaluate({"n": 3})
        True
        """
        return RELATIONS[self.operator](evaluate(self.left, sizes), evaluate(self.right, sizes))

    def __invert__(self) -> Relation:
        return Relation(_OPPOSITE[self.operator], self.left, self.right)

    def __bool__(self) -> bool:
        # Dicts, sets and tuples come this way, and must not need the prover.
        if self.operator in ("==", "!=") and same_size(self.left, self.right):
            return self.operator == "=="
        return _decider(self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, bool | np.bool_):
            return bool(self) == bool(other)
        return repr(self) == repr(other) if isinstance(other, Relation) else NotImplemented

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"{self.left} {self.operator} {self.right}"


_decider: Callable[[Relation], bool]


def register_decider(decider: Callable[[Relation], bool]) -> None:
    """Set what answers `bool(relation)`. The prover lives in a higher layer, which calls this."""
    global _decider
    _decider = decider


def as_size(value: object, argument: str = "the other operand of a dimension") -> Size:
    """Return a `Dim` as it is and an integer as a Python `int`; refuse anything else."""
    if isinstance(value, Dim):
        return value
    if not is_integer(value):
        cause = f"{argument} must be an integer or a dimension, not {type(value).__name__}"
        fix = "convert a number with int(), and compare arrays with ac.less and its kin"
        raise DTypeError(f"{cause}; {fix}")
    number = index(value)  # type: ignore[arg-type]
    if abs(number) > MAX_SIZE:
        raise ScalarOverflowError(f"{argument} is too large; keep it within ±(2**63 - 1)")
    return number


def is_integer(value: object) -> bool:
    """Say whether this is a Python or NumPy integer, and not a bool or a time span."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64)


def same_size(first: Size, second: Size) -> bool:
    """Say whether two sizes are written the same way. This proves nothing and never raises."""
    if isinstance(first, Dim):
        return isinstance(second, Dim) and first._text == second._text
    return not isinstance(second, Dim) and first == second


def symbols_in(sizes: Iterable[object]) -> set[str]:
    """Return the names in these sizes, and in nested tuples of them."""
    found: set[str] = set()
    for each in sizes:
        if isinstance(each, (Dim, tuple)):
            found |= each.symbols if isinstance(each, Dim) else symbols_in(each)
    return found


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    return size.evaluate(sizes) if isinstance(size, Dim) else size


def broadcast_dims(first: Dim, second: Dim) -> Dim:
    """Return the size that two symbolic sizes broadcast to, the same in any order or grouping."""
    merged, *rest = sorted({*_broadcast_parts(first), *_broadcast_parts(second)}, key=str)
    for part in rest:
        merged = Dim("broadcast", (merged, part))
    return merged


def to_json(size: Size) -> JsonSize:
    if not isinstance(size, Dim):
        return size
    return size.name or [size.operator, *(to_json(operand) for operand in size.operands)]


def from_json(data: object) -> Size:
    """Return the size that `to_json` wrote, or raise `FormatError`."""
    try:
        return _parse(data, MAX_DEPTH)
    except (ValueError, TypeError, ArithmeticError) as cause:
        raise FormatError(f"{reprlib.repr(data)} is not a valid size: {cause}") from None


def _parse(data: object, depth_left: int) -> Size:
    if isinstance(data, str):
        return dim(data)
    if is_integer(data):
        return as_size(data, "a number")
    if not (isinstance(data, list) and len(data) == 3 and data[0] in ARITHMETIC):
        raise ValueError("expected an integer, a name or [operator, left, right]")
    if depth_left == 0:
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    left, right = (_parse(operand, depth_left - 1) for operand in data[1:])
    if not (isinstance(left, Dim) or isinstance(right, Dim)):
        raise ValueError("an operator needs a symbolic operand")
    return _combine(data[0], left, right)


def _combine(operator: str, first: object, second: object) -> Dim:
    left, right = as_size(first), as_size(second)
    if operator in ("//", "%") and same_size(right, 0):
        raise DivisionByZeroError(f"{_spell(operator, left, right)} divides by zero")
    # Dropping "+ 0" and "* 1" lets sum() and math.prod() of a shape read as written by hand.
    if isinstance(left, Dim) and isinstance(right, int) and right == _NEUTRAL.get(operator):
        return left
    if isinstance(right, Dim) and operator in ("+", "*") and same_size(left, _NEUTRAL[operator]):
        return right
    return Dim(operator, (left, right))


def _spell(operator: str, left: Size, right: Size) -> str:
    """Write a node as Python would parse it, so that two trees never share a text."""
    if operator not in _PRECEDENCE:
        return f"{operator}({left}, {right})"
    own = _PRECEDENCE[operator]
    left_text = f"({left})" if _precedence(left) < own else str(left)
    right_text = f"({right})" if _precedence(right) <= own else str(right)
    if operator == "*" and same_size(left, -1):
        return f"-{right_text}"
    return f"{left_text} {operator} {right_text}"


def _precedence(size: Size) -> int:
    return _PRECEDENCE.get(size.operator, _TIGHTEST) if isinstance(size, Dim) else _TIGHTEST


def _broadcast_parts(size: Dim) -> list[Dim]:
    branches = [operand for operand in size.operands if isinstance(operand, Dim)]
    if size.operator == "broadcast" and len(branches) == 2:
        return [part for branch in branches for part in _broadcast_parts(branch)]
    return [size]


def _is_numeric(value: object) -> bool:
    """Say whether Python's fallback for `==`, a plain False, would be a guess."""
    return isinstance(value, Dim | numbers.Number | np.bool_ | np.ndarray)


def _look_up(name: str, sizes: Mapping[str, int]) -> int:
    if name not in sizes:
        raise ShapeError(f"sizes has no value for {name}; add one, as in {{{name!r}: 8}}")
    size = sizes[name]
    if not is_integer(size) or size < 0:
        raise ShapeError(f"the size of {name} must be a whole number, zero or more, not {size!r}")
    return int(size)

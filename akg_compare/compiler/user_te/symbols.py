"""Restates TIR's arithmetic on sizes in our own symbols, which the launcher works out."""

import functools
import re
from collections.abc import Callable

from tvm import ir, tirx

from akg_compare.compiler.user_te.parts import Requirement
from akg_compare.errors import ShapeError
from akg_compare.ir.shapes.dims import ARITHMETIC, Dim, Size, SizeExpr, dim, symbols_in
from akg_compare.ir.shapes.sizes import substituted
from akg_compare.te.tir.expressions import Expr


def _apply(operator: str, one: Size, other: Size) -> SizeExpr:
    """Nothing is simplified, since a scalar may be negative."""
    if isinstance(one, Dim) or isinstance(other, Dim):
        return Dim(operator, (one, other))
    return ARITHMETIC[operator](one, other)


_max, _min = (functools.partial(_apply, name) for name in ("max", "min"))


def _less(one: SizeExpr, other: SizeExpr) -> SizeExpr:
    return _min(_max(other - one, 0), 1)


def _differ(one: SizeExpr, other: SizeExpr) -> SizeExpr:
    return _less(one, other) + _less(other, one)


def _truncated(one: SizeExpr, other: SizeExpr) -> SizeExpr:
    return _max(one, 0) // other - _max(0 - one, 0) // other


_NAMES = {"Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "FloorMod": "%"}
# A condition is 1 or 0.
_RULES: dict[type, Callable[[SizeExpr, SizeExpr], SizeExpr]] = {
    **{getattr(tirx, node): functools.partial(_apply, name) for node, name in _NAMES.items()},
    tirx.Max: _max,
    tirx.Or: _max,
    tirx.Min: _min,
    tirx.And: _min,
    tirx.Div: _truncated,
    tirx.Mod: lambda a, b: a - _truncated(a, b) * b,
    tirx.LT: _less,
    tirx.GT: lambda a, b: _less(b, a),
    tirx.LE: lambda a, b: 1 - _less(b, a),
    tirx.GE: lambda a, b: 1 - _less(a, b),
    tirx.NE: _differ,
    tirx.EQ: lambda a, b: 1 - _differ(a, b),
}


class Symbols:
    """The size that each variable stands for, and what a call must check of them."""

    def __init__(self) -> None:
        self.known: dict[tirx.Var, Size] = {}
        self.requirements: dict[str, Requirement] = {}
        self.broadcasts: dict[str, tuple[Size, Size]] = {}
        self.scalars: set[str] = set()
        self.taken: set[str] = set()

    def fresh(self, hint: str) -> Dim:
        """Return a new symbol. A user's name reaches C only as an identifier."""
        name = re.sub("^(?![A-Za-z])", "n", re.sub("[^A-Za-z0-9]+", "_", hint)[:48])
        names = (f"{name}_{n}" if n else name for n in range(len(self.taken) + 1))
        self.taken.add(name := next(each for each in names if each not in self.taken))
        return dim(name)

    def require(self, requirement: Requirement) -> None:
        self.requirements[repr(requirement)] = requirement

    def require_equal(self, one: Size, other: Size) -> None:
        if str(one) != str(other):
            self.require(Requirement(0 - _differ(one, other)))

    def size(self, extent: Expr) -> Size:
        """Return an extent, written as all equal ones are. It must not be negative."""
        self.require(Requirement(found := self.number(extent)))
        if re.search(r"\b(max|min)\(", str(found)):
            # Simplifying takes every symbol to be a size.
            for name in sorted(symbols_in([found]) & self.scalars):
                self.require(Requirement(dim(name)))
        return max(found, 0) if isinstance(found, int) else substituted(found, {})

    def number(self, value: Expr) -> SizeExpr:
        """Return a whole number or a condition."""
        if isinstance(value, int | tirx.IntImm):
            return int(value)
        is_whole = not str(value.ty.dtype).lstrip("b").startswith("float")
        if isinstance(value, ir.Var) and is_whole:
            return self.of(value)
        if isinstance(value, tirx.Cast) and is_whole:
            inner = self.number(value.value)
            return _differ(inner, 0) if str(value.ty.dtype) == "bool" else inner
        if isinstance(value, tirx.Not):
            return 1 - self.number(value.a)
        if isinstance(value, tirx.Select):
            return self._selected(value)
        if type(value) not in _RULES:
            cause = f"the function has the size {value}, which a call cannot work out"
            raise ShapeError(f"{cause}; write it with + - * // %, max, min and Select of integers")
        return _RULES[type(value)](self.number(value.a), self.number(value.b))

    def of(self, var: tirx.Var) -> Size:
        if var not in self.known:
            raise ShapeError(
                f"no input gives the value of {var.name}; make it a size of one, or list it among "
                "the arguments of te.create_prim_func"
            )
        return self.known[var]

    def _selected(self, select: tirx.Select) -> SizeExpr:
        holds, chosen = self.number(select.condition), self.number(select.true_value)
        # As `te.broadcasting` writes the size that two broadcast to: -1 if they clash.
        if _is_fitting(select):
            self.require(Requirement(holds - 1))
            return chosen
        if _is_fitting(inner := select.false_value) and isinstance(select.condition, tirx.EQ):
            self.require(Requirement(holds + self.number(inner.condition) - 1))
            pair = substituted((self.number(inner.true_value), chosen), {})
            full = substituted(Dim("broadcast", pair), {})
            self.broadcasts |= {f"{own} {full}": (own, full) for own in pair}
            return full
        other = self.number(select.false_value)
        return other + holds * (chosen - other)


def _is_fitting(size: Expr) -> bool:
    other = size.false_value if isinstance(size, tirx.Select) else None
    return isinstance(other, tirx.IntImm) and int(other) == -1

"""Arithmetic among Python scalars, as commands. It gives Python's answers, or else a status."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.errors import ScalarOverflowError, TargetError
from akg_compare.ir.ops import Encoding, Op
from akg_compare.ir.plan import commands
from akg_compare.ir.plan.commands import Code, Command, Number, Status, at_most, compute, negation
from akg_compare.ir.program import Program, reachable

_SIGN = -(2**63)
_negative = partial(Command, Code.SUBTRACT, 0)


class Scalar(NamedTuple):
    """An integer, or the bits of a float or of the parts of a complex number."""

    is_whole: bool
    value: Number
    imag: Number | None = None

    @property
    def real(self) -> Number:
        if self.is_whole and isinstance(self.value, int):
            return dtypes.bits_of(float(self.value), "float64")
        return Command(Code.TO_REAL, self.value) if self.is_whole else self.value


def _remainder(a: Number, b: Number) -> Number:
    return Command(Code.SUBTRACT, a, Command(Code.MULTIPLY, Command(Code.FLOOR_DIVIDE, a, b), b))


# What each step is among integers, and among floats or each part of complex numbers.
Rule = Code | Callable[..., Number] | None
_RULES: dict[str, tuple[Rule, Rule]] = {
    "add": (Code.ADD, Code.ADD_REAL),
    "subtract": (Code.SUBTRACT, Code.SUBTRACT_REAL),
    "multiply": (Code.MULTIPLY, Code.MULTIPLY_REAL),
    "divide": (Code.TRUE_DIVIDE, Code.DIVIDE_REAL),
    "floor_divide": (partial(Command, Code.FLOOR_DIVIDE), Code.FLOOR_DIVIDE_REAL),
    "remainder": (_remainder, Code.REMAINDER_REAL),
    # The exponent is a constant, and not negative.
    "power": (lambda a, b: math.prod([a] * b), Code.POWER_REAL),
    "less": (Code.LESS, Code.LESS_REAL),
    "equal": (Code.EQUAL, Code.EQUAL_REAL),
    "bitwise_and": (Code.AND, None),
    "bitwise_or": (Code.OR, None),
    "bitwise_xor": (Code.XOR, None),
    "max": (Code.MAXIMUM, None),
    "min": (Code.MINIMUM, None),
    "invert": (partial(compute, Code.XOR, -1), None),
    "negative": (_negative, partial(compute, Code.XOR, _SIGN)),
    "abs": (lambda a: compute(Code.MAXIMUM, a, _negative(a)), partial(compute, Code.AND, ~_SIGN)),
    "float": (Code.TO_REAL, lambda a: a),
    "ceil": (partial(compute, Code.MAXIMUM, 0), Code.CEIL),
}


def whole(name: str, *operands: Number) -> Number:
    """Return a step among integers."""
    return _apply(_RULES[name][0], *operands)


def translate(
    program: Program, positions: Sequence[int], given: Sequence[Scalar] | Mapping[int, Scalar]
) -> list[Number]:
    """Return what kernels see for these SCALAR terms, given the call's arguments."""
    values: dict[int, Scalar] = {}
    for position in reachable(program.terms, positions):
        op, sources, dtype, detail = term = program.terms[position]
        operands = [values[each] for each in sources]
        if isinstance(detail, Encoding):
            values[position] = Scalar(True, _encoded(detail, *operands))
        elif isinstance(detail, str):
            # A compiled kernel takes an integer for a float, and Python keeps it whole.
            stays_whole = all(n.is_whole for n in operands) and detail not in ("divide", "float")
            is_real = all(each.imag is None for each in operands)
            parts = [_real(detail, *operands)] if is_real else _complex(detail, *operands)
            values[position] = Scalar(stays_whole or not dtypes.is_inexact(dtype), *parts)
        else:
            values[position] = given[term.place] if op is Op.ARGUMENT else constant(detail)
    return [values[position].value for position in positions]


def _apply(rule: Rule, *operands: Number) -> Number:
    assert rule is not None
    return compute(rule, *operands) if isinstance(rule, Code) else rule(*operands)


def constant(value: object) -> Scalar:
    """Return a Python scalar as commands take it."""
    assert isinstance(value, int | float | complex)
    if not isinstance(value, int):
        parts = (value.real, value.imag)[: 1 + isinstance(value, complex)]
        return Scalar(False, *(dtypes.bits_of(part, "float64") for part in parts))
    if abs(value) >= 2**126:
        raise ScalarOverflowError("a compiled kernel's constants must be below 2**126; use a float")
    return Scalar(True, int(value))


def _real(name: str, *operands: Scalar) -> Number:
    if name.startswith("greater"):
        name, operands = name.replace("greater", "less"), operands[::-1]
    if name == "less_equal":
        return compute(Code.OR, _real("less", *operands), _real("equal", *operands))
    if name == "not_equal":
        return negation(_real("equal", *operands))
    if all(each.is_whole for each in operands):
        return whole(name, *(each.value for each in operands))
    reals = [each.real for each in operands]
    if name in ("less", "equal") and any(each.is_whole for each in operands):
        # Python compares an integer with a float without rounding it.
        one, other = operands if operands[0].is_whole else operands[::-1]
        order = Command(Code.ORDER, one.value, other.value)
        reals = [order, 0] if one is operands[0] else [0, order]
    return _apply(_RULES[name][1], *reals)


def _complex(name: str, *operands: Scalar) -> list[Number]:
    if name in ("multiply", "divide"):
        cause = "a compiled kernel cannot round products of complex scalars"
        raise TargetError(f"{cause}; pass them in")
    if name == "abs":
        return [Command(Code.HYPOT, operands[0].value, operands[0].imag or 0)]
    imags = [Scalar(False, each.imag or 0) for each in operands]
    parts = [_real(name, *operands), _real(name, *imags)]
    join = {"equal": Code.AND, "not_equal": Code.OR}.get(name)
    return [compute(join, *parts)] if join else parts


def _encoded(encoding: Encoding, scalar: Scalar) -> Number:
    kind, dtype = encoding
    if kind == "truth":
        return _complex("not_equal", scalar, Scalar(scalar.is_whole, 0))[0]
    if kind == "share":
        ends = (Scalar(True, 0), scalar), (scalar, Scalar(True, 1))
        fits = compute(Code.AND, *(_real("less_equal", *each) for each in ends))
        return commands.require(fits, Status.BAD_QUANTILE, scalar.real)
    if kind in ("real", "imag"):
        return scalar.real if kind == "real" else scalar.imag or 0
    value, (low, high) = scalar.value, dtypes.integer_range(dtype)
    if kind == "side":
        return compute(Code.SELECT, whole("less", value, low), -1, whole("less", high, value))
    value = whole("max", value, low) if kind in ("clamp", "lower") else value
    value = whole("min", value, high) if kind in ("clamp", "upper") else value
    if kind == "clamp":
        return value
    fits = compute(Code.AND, at_most(low, value), at_most(value, high))
    return commands.require(fits, Status.SCALAR_OVERFLOW, value)

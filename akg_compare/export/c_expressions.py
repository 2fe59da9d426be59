"""Sizes and Python scalars as C expressions. A failure in one sets the C variable `status`."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

from akg_compare import dtypes
from akg_compare.errors import ScalarOverflowError, TargetError
from akg_compare.ir.nodes import COMPARISON_SYMBOLS
from akg_compare.ir.program import Program, Term
from akg_compare.shapes.dims import Dim, Size

C_TYPES = {
    "weak_bool": "akg_own_int",
    "weak_int": "akg_own_int",
    "weak_float": "double",
    "weak_complex": "double _Complex",
}

_SIZE_FUNCTIONS = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "//": "floor_divide",
    "%": "remainder",
    "broadcast": "broadcast",
}
_CHECKED = ("add", "subtract", "multiply", "floor_divide", "remainder")
_WHOLE = {"weak_bool", "weak_int"}
_TEMPLATES = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "({1} == 0 ? status = AKG_DIVISION_BY_ZERO : 0, {0} / {1})",
    "floor_divide": "akg_own_real_floor_divide(&status, {0}, {1})",
    "remainder": "akg_own_real_remainder(&status, {0}, {1})",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "invert": "~{0}",
    "negative": "-{0}",
    "float": "{0}",
    "max": "{0} < {1} ? {1} : {0}",
    "min": "{1} < {0} ? {1} : {0}",
}
_BY_OPERAND = {
    "abs": {
        "weak_float": "fabs({0})",
        "weak_complex": "hypot(__real__ {0}, __imag__ {0})",
        "": "{0} < 0 ? -{0} : {0}",
    },
    "ceil": {"weak_float": "!({0} > 0) ? 0 : ceil(fmin({0}, 0x1p100))", "": "{0}"},
}


def of_size(size: Size, names: Mapping[str, str]) -> str:
    """Return a size, with each symbol replaced by its entry in `names`."""
    if not isinstance(size, Dim):
        return _integer(size)
    if size.name:
        return names[size.name]
    left, right = (of_size(each, names) for each in size.operands)
    return f"akg_own_{_SIZE_FUNCTIONS[size.operator]}(&status, {left}, {right})"


def scalar_words(program: Program, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return statements that work out a call's scalars, and the word of each `scalar` term."""
    statements, words = [], []
    for position, term in enumerate(program.terms):
        if term.op != "scalar":
            value = _value(term, program.terms, arguments)
            statements.append(f"const {C_TYPES[term.dtype]} value{position} = {value};")
        else:
            words.append(_word(term, f"value{term.operands[0]}"))
    return statements, words


def _value(term: Term, terms: Sequence[Term], arguments: Sequence[str]) -> str:
    if term.op == "argument":
        return arguments[term.detail]
    if term.op == "constant":
        if term.dtype == "weak_complex":
            return f"__builtin_complex({_real(term.detail.real)}, {_real(term.detail.imag)})"
        return _real(term.detail) if term.dtype == "weak_float" else _integer(term.detail)
    operands = [f"value{each}" for each in term.operands]
    types = [terms[each].dtype for each in term.operands]
    if term.detail in COMPARISON_SYMBOLS:
        return _relation(COMPARISON_SYMBOLS[term.detail], operands, types)
    if term.detail == "divide" and set(types) <= _WHOLE:
        return f"akg_own_true_divide(&status, {', '.join(operands)})"
    if term.dtype == "weak_complex" and term.detail in ("multiply", "divide"):
        raise TargetError(
            "C rounds products of complex scalars otherwise than Python; pass the product in"
        )
    if term.dtype == "weak_int" and term.detail in _CHECKED:
        return f"akg_own_{term.detail}(&status, {', '.join(operands)})"
    choices = _BY_OPERAND.get(term.detail) or {"": _TEMPLATES[term.detail]}
    return choices.get(types[0], choices[""]).format(*operands)


def _relation(sign: str, operands: Sequence[str], types: Sequence[str]) -> str:
    left, right = operands
    if (types[0] in _WHOLE) == (types[1] in _WHOLE):
        return f"{left} {sign} {right}"
    whole, other, flip = (left, right, "") if types[0] in _WHOLE else (right, left, "-")
    order = f"{flip}akg_own_order({whole}, __real__ {other})"
    return (
        f"__builtin_complex({order}, __imag__ {other}) {sign} 0"
        if "weak_complex" in types
        else f"{order} {sign} 0"
    )


def _word(term: Term, value: str) -> str:
    kind, dtype = term.detail
    if kind == "truth":
        return f"{value} != 0"
    if kind in ("real", "imag"):
        return f"akg_own_bits(__{kind}__ {value})"
    low, high = map(_integer, dtypes.integer_range(dtype))
    if kind == "side":
        return f"({value} > {high}) - ({value} < {low})"
    refuse = "(status = AKG_SCALAR_OVERFLOW)"
    below = low if kind in ("clamp", "lower") else refuse
    above = high if kind in ("clamp", "upper") else refuse
    return f"(int64_t)({value} < {low} ? {below} : {value} > {high} ? {above} : {value})"


def _real(value: float) -> str:
    (bits,) = struct.unpack("Q", struct.pack("d", value))
    return f"akg_own_real((int64_t){bits:#x}ull)"


def _integer(value: int) -> str:
    if abs(value) < 2**63:
        return f"({int(value)}ll)" if value < 0 else f"{int(value)}ll"
    if abs(value) >= 2**126:
        raise ScalarOverflowError(
            "a constant in a compiled kernel must be below 2**126; use a float"
        )
    high, low = divmod(value, 2**64)
    return f"((akg_own_int){_integer(high)} * ((akg_own_int)1 << 64) + {low}ull)"

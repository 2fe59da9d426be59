"""The operator table. Each row names an operator's operands and the rule that builds its node."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.ir import (
    aggregates,
    arithmetic,
    comparing,
    lookups,
    numerics,
    quantiles,
    selections,
    topk,
)
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import REDUCTIONS

# What a rule gives: a node, or for `nonzero` a tuple of them. Callers know which.
Built = Any


class Operator(NamedTuple):
    """One operator. `rule` takes a node for each operand, and the options as keywords."""

    parameters: tuple[str, ...]
    rule: Callable[..., Built]
    takes_float8: bool = True
    is_elementwise: bool = True
    # Whether the rule also takes the trace, as `sizes`, because it chooses its steps by those.
    needs_sizes: bool = False


def _allclose(left: Node, right: Node, rtol: Node, atol: Node, equal_nan: bool = False) -> Node:
    operands = {"input1": left, "input2": right, "rtol": rtol, "atol": atol}
    return aggregates.plain("all", build("isclose", operands, equal_nan=equal_nan))


def _astype(node: Node, to: str) -> Node:
    # A Python scalar becomes an array first, so that it wraps as any other value does.
    return convert(convert(node, dtypes.promote(node.dtype)), to)


_ONE, _TWO, _MASK, _X = ("input1",), ("input1", "input2"), ("mask",), ("x",)
_arithmetic = partial(Operator, takes_float8=False)
_reduction = partial(Operator, is_elementwise=False)


def _aggregate(apply: Callable[..., Node], rule: Callable[..., Node], *bound: Op) -> Operator:
    return _reduction(
        _MASK if rule is aggregates.first else _X, partial(apply, partial(rule, *bound))
    )


OPERATORS: dict[str, Operator] = {
    "less": Operator(_TWO, partial(comparing.compare, Op.LESS)),
    "less_equal": Operator(_TWO, partial(comparing.compare, Op.LESS_EQUAL)),
    "greater": Operator(_TWO, partial(comparing.compare, Op.GREATER)),
    "greater_equal": Operator(_TWO, partial(comparing.compare, Op.GREATER_EQUAL)),
    "equal": Operator(_TWO, comparing.equal),
    "not_equal": Operator(_TWO, comparing.not_equal),
    "isclose": Operator(_TWO, comparing.isclose),
    "isnan": Operator(_ONE, comparing.isnan),
    "isinf": Operator(_ONE, comparing.isinf),
    "isfinite": Operator(_ONE, comparing.isfinite),
    "logical_and": Operator(_TWO, partial(arithmetic.logical, Op.AND)),
    "logical_or": Operator(_TWO, partial(arithmetic.logical, Op.OR)),
    "logical_xor": Operator(_TWO, partial(arithmetic.logical, Op.XOR)),
    "logical_not": Operator(_ONE, partial(arithmetic.logical, Op.NOT)),
    "astype": Operator(_ONE, _astype),
    "add": _arithmetic(_TWO, partial(arithmetic.combine, Op.ADD)),
    "subtract": _arithmetic(_TWO, partial(arithmetic.combine, Op.SUBTRACT)),
    "multiply": _arithmetic(_TWO, partial(arithmetic.combine, Op.MULTIPLY)),
    "divide": _arithmetic(_TWO, arithmetic.divide),
    "maximum": _arithmetic(_TWO, partial(arithmetic.combine, Op.MAXIMUM)),
    "minimum": _arithmetic(_TWO, partial(arithmetic.combine, Op.MINIMUM)),
    "negative": _arithmetic(_ONE, arithmetic.negative),
    "abs": _arithmetic(_ONE, arithmetic.absolute),
    "clip": _arithmetic(("input1", "low", "high"), arithmetic.clip),
    "where": _arithmetic(("mask", "input1", "input2"), arithmetic.where),
    **{
        name: _reduction(_MASK if row.takes_mask else _ONE, partial(aggregates.plain, name))
        for name, row in REDUCTIONS.items()
        if not name.startswith("_")
    },
    "allclose": _reduction(_TWO, _allclose),
    "array_equal": _reduction(_TWO, comparing.array_equal),
    "sum": _aggregate(aggregates.aggregate, aggregates.total),
    "mean": _aggregate(aggregates.aggregate, aggregates.mean),
    "max": _aggregate(aggregates.aggregate, aggregates.extreme, Op.MAXIMUM),
    "min": _aggregate(aggregates.aggregate, aggregates.extreme, Op.MINIMUM),
    "argmax": _aggregate(aggregates.one_axis, aggregates.place, Op.MAXIMUM),
    "argmin": _aggregate(aggregates.one_axis, aggregates.place, Op.MINIMUM),
    "first": _aggregate(aggregates.one_axis, aggregates.first),
    "median": _reduction(_X, quantiles.median, takes_float8=False),
    "quantile": _reduction(("x", "q"), quantiles.quantile, takes_float8=False),
    "cumsum": Operator(_X, partial(lookups.running, "add", widens=True), False, False),
    "topk": _reduction(_X, topk.topk, needs_sizes=True),
    "filter": _reduction(("values", "mask"), selections.filter),
    "flatnonzero": _reduction(_MASK, selections.flatnonzero),
    "nonzero": _reduction(_MASK, selections.nonzero),
    "argwhere": _reduction(_MASK, selections.argwhere),
    "isin": _reduction(("x", "values"), lookups.isin),
    "searchsorted": _reduction(("edges", "x"), lookups.searchsorted),
    "bincount": _reduction(("x", "minlength"), lookups.bincount),
}

# What only Python's operators and NumPy's ufuncs reach, on traced values, under NumPy's names.
SYNTAX_ONLY: dict[str, Operator] = {
    "floor_divide": _arithmetic(_TWO, partial(arithmetic.divide, rounding_mode="floor")),
    "bitwise_and": _arithmetic(_TWO, partial(arithmetic.bitwise, Op.AND)),
    "bitwise_or": _arithmetic(_TWO, partial(arithmetic.bitwise, Op.OR)),
    "bitwise_xor": _arithmetic(_TWO, partial(arithmetic.bitwise, Op.XOR)),
    "invert": _arithmetic(_ONE, partial(arithmetic.bitwise, Op.NOT)),
    "remainder": _arithmetic(_TWO, numerics.remainder),
    "fmod": _arithmetic(_TWO, partial(numerics.remainder, has_sign_of_left=True)),
    "left_shift": _arithmetic(_TWO, partial(numerics.shift, Op.SHIFT_LEFT)),
    "right_shift": _arithmetic(_TWO, partial(numerics.shift, Op.SHIFT_RIGHT)),
    "bitwise_count": _arithmetic(_ONE, numerics.bitwise_count),
    "power": _arithmetic(_TWO, numerics.power),
    "square": _arithmetic(_ONE, numerics.square),
    "reciprocal": _arithmetic(_ONE, numerics.reciprocal),
    "sqrt": _arithmetic(_ONE, partial(numerics.of_floats, Op.SQRT)),
    "rint": _arithmetic(_ONE, partial(numerics.of_floats, Op.RINT)),
    "fabs": _arithmetic(_ONE, partial(numerics.of_floats, Op.ABS)),
    "copysign": _arithmetic(_TWO, partial(numerics.of_floats, Op.COPYSIGN)),
    "floor": _arithmetic(_ONE, partial(numerics.rounded, Op.FLOOR)),
    "ceil": _arithmetic(_ONE, partial(numerics.rounded, Op.CEIL)),
    "trunc": _arithmetic(_ONE, partial(numerics.rounded, Op.TRUNC)),
    "sign": _arithmetic(_ONE, numerics.sign),
    "signbit": _arithmetic(_ONE, numerics.signbit),
    "heaviside": _arithmetic(_TWO, numerics.heaviside),
    "fmax": _arithmetic(_TWO, partial(numerics.ignoring_nan, Op.MAXIMUM)),
    "fmin": _arithmetic(_TWO, partial(numerics.ignoring_nan, Op.MINIMUM)),
    "conjugate": _arithmetic(_ONE, numerics.conjugate),
}


def build(name: str, operands: dict[str, Node], dtype: object = None, **options: object) -> Built:
    """Check an operator's operands and return its node, or a tuple of them, as any `dtype`."""
    row = OPERATORS.get(name) or SYNTAX_ONLY[name]
    for parameter, operand in operands.items():
        if operand.dtype in dtypes.FLOAT8 and not row.takes_float8:
            raise DTypeError(
                f"{parameter} is {operand.dtype}, which {name} does not take; convert it with "
                "ac.astype(x, 'float32')"
            )
        if parameter not in (*row.parameters, "initial", "where") and "complex" in operand.dtype:
            raise DTypeError(f"{parameter} is complex; pass a real number")
    if "to" in options:
        options["to"] = _result_dtype(options["to"])

    def apply(given: Mapping[str, Node]) -> Built:
        rest = {key: node for key, node in given.items() if key not in row.parameters}
        node = row.rule(*(given.get(key) for key in row.parameters), **rest, **options)
        return node if dtype is None else convert(node, _result_dtype(dtype))

    return selections.elementwise(apply, operands) if row.is_elementwise else apply(operands)


def _result_dtype(dtype: object) -> str:
    name = dtypes.name_of(dtype, "dtype")
    if name in dtypes.FLOAT8:
        raise DTypeError(f"dtype is {name}, which is for inputs only; use float16 or wider")
    return name

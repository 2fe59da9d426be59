"""The TE stage of each term. Users' TE tensors and our own kernels are both built from these."""

import functools
from collections.abc import Sequence

import tvm_ffi
from tvm import ir, te, tirx

from akg_compare.ir.ops import COMPARISONS, Op
from akg_compare.ir.program import Term
from akg_compare.te import comparisons, elements, externs
from akg_compare.te.broadcasting import Value, compute, elementwise
from akg_compare.te.tir.expressions import Expr, all_of, substitute


def of_term(terms: Sequence[Term], position: int, values: dict[int, Value]) -> Value:
    """Return the value of an elementwise term, given those of its operands."""
    op, positions, dtype, detail = terms[position]
    operands = [values[each] for each in positions]
    if isinstance(detail, int | float):
        return elements.literal(detail, dtype) if op is Op.LITERAL else operands[0][detail]
    if op in (Op.COMPLEX, Op.TUPLE):
        return tuple(operands)
    if op is Op.LOOKUP:
        (keys, *rest), of = map(as_tensor, operands[1:]), terms[positions[0]].dtype
        return externs.lookup(detail, operands[0], of, keys, elements.carrier(dtype), *rest)
    if op is Op.TIR:
        value, *own = ir.load_json(detail)
        return of_expression("own", value, dict(zip(own, operands, strict=True)))
    if op is Op.SPREAD:
        return elementwise(op.value, lambda value, _: value, *operands)
    source = terms[positions[0]].dtype
    if op in COMPARISONS:
        return comparisons.compare(op, source, *operands)
    rule = functools.partial(elements.evaluate, op, source, dtype)
    if op is Op.CAST and not isinstance(operands[0], te.Tensor):
        return rule(*operands)
    return elementwise(op.value, rule, *operands)


def of_expression(name: str, value: Expr, given: dict[tirx.Var, Value]) -> te.Tensor:
    """Return the stage of an expression of these variables, with another for each `Let` in it."""
    steps: dict[tirx.Var, Expr] = {}
    made = dict(given)

    def lift(let: tirx.Let) -> Expr:
        # One variable may be bound in several places, each time to another value.
        new = {let.var: tirx.Var(let.var.name, let.var.ty)}
        steps.update({var: substitute(each, new) for var, each in steps.items()})
        steps[new[let.var]] = let.value
        return substitute(let.body, new)

    def stage(name: str, value: Expr) -> te.Tensor:
        read = [n for n in dict.fromkeys(all_of(value, ir.Var)) if n in made or n in steps]
        for var in read:
            made[var] = made[var] if var in made else stage(var.name, steps[var])

        def rule(*operands: Expr) -> Expr:
            return substitute(value, dict(zip(read, operands, strict=True)))

        return elementwise(name, rule, *(made[var] for var in read))

    return stage(name, tvm_ffi.structural_map(value, (tirx.Let, lift)))


def as_tensor(value: Value) -> te.Tensor:
    return value if isinstance(value, te.Tensor) else compute((), lambda _: value, "scalar")

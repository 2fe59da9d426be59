"""Operators and fused functions on scalar expressions, such as `a[i]` in a user's `te.compute`."""

import collections
import functools
from collections.abc import Container, Sequence

import tvm
import tvm_ffi
from tvm import ir, te, tirx

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.interop.te_tensors import Complex
from akg_compare.ir import faults, nodes
from akg_compare.ir.conversions import NARROW_FLOATS, widen
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import Operand, argument, scalar
from akg_compare.ir.ops import SHAPING, Fault, Op
from akg_compare.ir.program import Program, finish, reachable
from akg_compare.ir.shapes.dims import Shape
from akg_compare.te import checks, elements
from akg_compare.te.broadcasting import Value
from akg_compare.te.tir.expressions import Expr, all_of, is_call, nesting, substitute

NOT_ELEMENTWISE = (
    "{} is not elementwise, so it cannot take a scalar expression such as a[i]; give it the whole "
    "tensor outside te.compute and index its result, or use te.sum over an elementwise operator"
)
# An operand of more nodes than the first stays out of conditions, and its copies have the second.
_SMALL_NODES, _COPIED_NODES = 50, 1000
_NESTED_ORDERINGS = 8
_ORDERINGS = tirx.LT, tirx.LE, tirx.GT, tirx.GE
# With no axes, these give their first operand.
_UNCHANGED = (Op.SPREAD, Op.MASKED, Op.VIEW)
_OF_ARRAYS = (Op.REDUCE, Op.IF_SAME_SHAPE, Op.TABLE, Op.LOOKUP, Op.POSITION, *SHAPING)


def as_expression(operand: Operand, name: str) -> Expr:
    """Return the TIR of a tensor's slice, an axis or an expression, and None of anything else."""
    if isinstance(operand, te.TensorSlice) and len(operand.indices) != operand.tensor.ndim:
        cause = f"{name} has {len(operand.indices)} of its tensor's {operand.tensor.ndim} indices"
        raise DTypeError(f"{cause}; give one for each axis, or pass the whole tensor")
    if isinstance(operand, tvm_ffi.ObjectConvertible):
        operand = operand.asobject()
    operand = operand.var if isinstance(operand, tirx.IterVar) else operand
    return operand if not isinstance(operand, te.Tensor) and tvm.ir.is_prim_expr(operand) else None


def is_element(value: Expr) -> bool:
    """Say whether an expression reads an element that a loop's variable picks."""
    loads = [n for n in all_of(value, ir.Expr) if _is_load(n)]
    return any(all_of(n.args[1:] if isinstance(n, ir.Call) else n.indices, ir.Var) for n in loads)


class Scalars:
    """The expressions that a call starts from, numbered as its arguments."""

    def __init__(self) -> None:
        self.values: list[Expr] = []
        self.names: list[str] = []
        self.shapes: list[Shape] = []

    def node(self, operand: Operand, name: str) -> Node:
        if constant := scalar(operand, name):
            return constant
        if isinstance(operand, Complex):
            parts = [as_expression(each, name) for each in (operand.real, operand.imag)]
            if {n is None or str(n.ty.dtype) for n in parts} not in ({"float32"}, {"float64"}):
                fix = "give two expressions that are both float32 or both float64"
                raise DTypeError(f"the parts of {name} do not make a complex number; {fix}")
            return nodes.join(*(self.node(each, name) for each in parts))
        if (value := as_expression(operand, name)) is None:
            raise DTypeError(
                f"{name} is a {type(operand).__name__}, which cannot go with a scalar expression "
                "such as a[i]; pass a number, or an element of a te.placeholder"
            )
        if fault := checks.fault_of(value):
            # Take the check apart, so that `where` can still hide the fault.
            mask, _, value = value.args
            return nodes.checked(self.node(value, name), self.node(mask, name), fault)
        dtype = dtypes.name_of(str(value.ty.dtype), name)
        self.values.append(_carried(value, dtype))
        self.names.append(name)
        self.shapes.append(())
        return argument(len(self.values) - 1, (dtype, 0))

    def results(self, results: Sequence[Node]) -> list[Value]:
        """Return the expressions of nodes that were built from these."""
        if any(node.rank for node in nodes.in_order(results)):
            raise DTypeError(NOT_ELEMENTWISE.format("a step of the function"))
        return [self._result(widen(each) if each.is_weak else each) for each in results]

    def _result(self, node: Node) -> Value:
        masks = {fault: faults.spoiled([node], fault).masks.get(node) for fault in Fault}
        raised = [(fault, self._expression(mask)) for fault, mask in masks.items() if mask]
        parts = (elements.reinterpret(n.dtype, self._expression(n)) for n in nodes.parts(node))
        whole = (functools.reduce(checks.raising, raised, part) for part in parts)
        made = [tvm_ffi.structural_map(each, (tirx.Let, _renamed)) for each in whole]
        return Complex(*made) if len(made) > 1 else made[0]

    def _expression(self, node: Node) -> Expr:
        program = finish([node], self.names)
        used = reachable(program.terms, program.results)
        readers = collections.Counter(n for at in used for n in program.terms[at].operands)
        values: dict[int, Value] = {}
        shared: dict[tirx.Var, Expr] = {}
        for position in used:
            made = values[position] = self._term(program, position, values, shared)
            if readers[position] > 1 and _is_large(made):
                shared[var := tirx.Var("shared", made.ty)] = made
                values[position] = var
        return _bound(shared, values[program.results[0]])

    def _term(
        self, program: Program, position: int, values: dict[int, Value], shared: Container[Expr]
    ) -> Value:
        op, sources, dtype, detail = term = program.terms[position]
        operands = [values[each] for each in sources]
        if dtype in dtypes.WEAK_DEFAULT:
            return None
        if op is Op.ARGUMENT:
            return self.values[term.place]
        if op is Op.SCALAR:
            return elements.literal(program.scalar_values((), [position])[0], dtype)
        if op in _UNCHANGED:
            return operands[0]
        if op is Op.BLANK:
            return elements.literal(0, elements.carrier(dtype))
        if op in _OF_ARRAYS:
            raise DTypeError(NOT_ELEMENTWISE.format("a step of the function"))
        if isinstance(detail, int | float):
            return elements.literal(detail, dtype) if op is Op.LITERAL else operands[0][detail]
        if op is Op.COMPLEX:
            return tuple(operands)
        # A rule may repeat an operand, and TVM would copy all that is under it each time.
        named = {tirx.Var("operand", n.ty): n for n in operands if n in shared or _is_large(n)}
        names = iter(named)
        taken = [next(names) if n in shared or _is_large(n) else n for n in operands]
        if op in (Op.MAXIMUM, Op.MINIMUM) and taken[0] in named and len(named) == 1:
            # These repeat the right operand half as often as the left.
            taken.reverse()
        made = elements.evaluate(op, program.terms[sources[0]].dtype, dtype, *taken)
        made = tvm_ffi.structural_map(made, (tirx.Select, functools.partial(_blended, named)))
        return _bound(named, made)


def _blended(large: Container[Expr], select: tirx.Select) -> Expr:
    """Choose by a mask of bits, since TVM goes over a Select's condition many times."""

    def weight(value: Expr) -> int:
        return sum(each in large for each in all_of(value, ir.Var))

    if not weight(select.condition):
        return select
    dtype = str(select.ty.dtype)
    bits = f"uint{8 * dtypes.itemsize(dtype)}"
    convert = tirx.Cast if dtype == "bool" else elements.reinterpret
    chosen, other = (convert(bits, each) for each in (select.true_value, select.false_value))
    ones = elements.all_ones(bits)
    mask = tirx.Cast(bits, select.condition) * ones
    if weight(other) > weight(chosen):
        chosen, other, mask = other, chosen, mask ^ ones
    return convert(dtype, other ^ ((chosen ^ other) & mask))


def _bound(values: dict[tirx.Var, Expr], body: Expr) -> Expr:
    """Give variables their values, by a `Let` where copies would be many and large."""
    for var, value in reversed(values.items()):
        copies = sum(map(var.same_as, all_of(body, ir.Var))) - 1
        # TVM simplifies the sides of a `<` twice, so comparisons in comparisons double its time.
        depth = nesting(value, _ORDERINGS, "a", "b") if all_of(body, _ORDERINGS) else 0
        if copies * len(all_of(value, ir.Expr)) <= _COPIED_NODES and depth <= _NESTED_ORDERINGS:
            body = substitute(body, {var: value})
        else:
            body = tvm_ffi.structural_map(body, (tirx.BitwiseNot, _out_of_reach))
            body = tirx.Let(var, value, body)
    return body


def _renamed(let: tirx.Let) -> Expr:
    """A `Schedule` refuses two copies of a `Let` that have one variable."""
    var = tirx.Var(let.var.name, let.var.ty)
    return tirx.Let(var, let.value, substitute(let.body, {let.var: var}))


def _out_of_reach(inverse: tirx.BitwiseNot) -> Expr:
    """Put a call into a hidden constant, so that TVM takes it for no common subexpression.

    Inside a `Let`, it would use the variable of one that only a later statement defines.
    """
    if not isinstance(inverse.a, tirx.IntImm) or (dtype := str(inverse.ty.dtype)) == "bool":
        return inverse
    other = dtype[1:] if dtype.startswith("u") else "u" + dtype
    return (
        tirx.reinterpret(dtype, tirx.const(1, other))
        ^ tirx.const(1, dtype)
        ^ inverse.a
        ^ elements.all_ones(dtype)
    )


def _is_load(value: Expr) -> bool:
    return isinstance(value, ir.TensorLoad) or is_call(value, "te.tensor_load")


def _is_large(value: Value) -> bool:
    return isinstance(value, ir.Expr) and len(all_of(value, ir.Expr)) > _SMALL_NODES


def _carried(value: Expr, dtype: str) -> Expr:
    """Return a user's expression as the rules take it, so that none of them changes its value."""
    if dtype in NARROW_FLOATS:
        if _is_load(value) or is_call(value, "tirx.reinterpret"):
            bits = value if _is_load(value) else value.args[0]
            return elements.reinterpret(elements.carrier(dtype), bits)
        # TVM may compute it in float32, and then has no bits to give.
        return elements.evaluate(Op.CAST, "float32", dtype, value.astype("float32"))
    if isinstance(value, tirx.FloatImm):
        return elements.literal(value.value, dtype)
    if isinstance(value, tirx.Mul) and dtype in dtypes.FLOATS:
        return elements.evaluate(Op.MULTIPLY, dtype, dtype, value.a, value.b)
    if _is_relation(value):
        # Or TVM would negate it, or join it with another, as if no float were NaN.
        return tirx.Cast("bool", tirx.Select(value, tirx.const(1, "int8"), tirx.const(0, "int8")))
    return value


def _is_relation(value: Expr) -> bool:
    if isinstance(value, tirx.And | tirx.Or | tirx.Not):
        return _is_relation(value.a) or _is_relation(getattr(value, "b", None))
    return isinstance(value, (*_ORDERINGS, tirx.EQ, tirx.NE))

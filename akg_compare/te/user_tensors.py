"""Operators and fused functions on a user's own TE tensors."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.errors import DivisionByZeroError, DTypeError, ShapeError
from akg_compare.interop.te_tensors import Complex
from akg_compare.ir import nodes
from akg_compare.ir.conversions import NARROW_FLOATS, widen
from akg_compare.ir.inference import resolve
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import argument, kind_of, scalar
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.program import fault_masks, finish, reachable
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.shapes.dims import dim
from akg_compare.te import elements, reductions, stages
from akg_compare.te.broadcasting import compute, elementwise, size_of
from akg_compare.te.comparisons import as_bool

# The tag of the stage that raises where a division failed. Its inputs are a mask and the values.
_CHECKED = "akg.checked"
# The prefix of the packed functions that a stage calls to raise an error.
RAISE = "akg_compare.raise_"
_RAISE_DIVISION, _RAISE_CLASH = f"{RAISE}division_by_zero", f"{RAISE}clash"


def _register(name: str, kind: type[Exception], message: str) -> None:
    def fail() -> int:
        raise kind(message)

    # The FFI rebuilds an exception from its class's name.
    tvm_ffi.register_error(kind.__name__, kind)
    tvm.register_global_func(name, fail, override=True)


_ZERO_DIVISOR = "an integer divisor is zero; guard the division with ac.where"
_register(_RAISE_DIVISION, DivisionByZeroError, _ZERO_DIVISOR)
_register(_RAISE_CLASH, ShapeError, "two sizes do not broadcast; make them equal, or one of them 1")


class Leaves:
    """The tensors that an expression starts from, numbered as its arguments."""

    def __init__(self) -> None:
        self.tensors: list[te.Tensor] = []
        self.names: list[str] = []
        self.shapes: list[tuple[Any, ...]] = []
        self._symbols: list[tuple[Any, Any]] = []

    def node(self, operand: Any, name: str) -> Node:
        if constant := scalar(operand, name):
            return constant
        if isinstance(operand, Complex):
            return self._complex(operand, name)
        if tvm.ir.is_prim_expr(operand):
            operand = _tensor(operand)
        if not isinstance(operand, te.Tensor):
            others = " and ".join(dict.fromkeys(self.names)) or "another operand"
            raise DTypeError(
                f"{name} is a {type(operand).__name__}, but {others} is a TE tensor, which has no "
                f"data; make {name} a te.placeholder or a scalar, or pass arrays throughout"
            )
        if operand.op.tag == _CHECKED:
            # Take the check apart, so that `where` can still hide the fault.
            mask, value = (self.node(each, name) for each in operand.op.input_tensors)
            return Node(Op.CHECKED, (value, mask), value.dtype)
        self.tensors.append(operand)
        self.names.append(name)
        self.shapes.append(tuple(map(self._size, operand.shape)))
        return argument(len(self.tensors) - 1, kind_of(operand, name))

    def tensors_of(self, results: Sequence[Node]) -> list[Any]:
        """Return the tensors of nodes that were built from these leaves."""
        results = [widen(each) if each.is_weak else each for each in results]
        masks = fault_masks(results)
        failing = [each for each in results if each in masks]
        program = finish([*results, *(masks[each] for each in failing)], self.names)
        terms, _ = resolve(program, self.shapes)
        values: dict[int, stages.Value] = {}
        for position in reachable(terms, program.results):
            op, sources, dtype, detail = term = terms[position]
            if op is Op.ARGUMENT:
                values[position] = _recast(self.tensors[term.place], elements.carrier(dtype))
            elif op is Op.SCALAR:
                values[position] = elements.literal(program.scalar_values((), [position])[0], dtype)
            elif isinstance(detail, Reduce):
                values[position] = _reduced(detail, dtype, _tensor(values[sources[0]]))
            elif dtype not in dtypes.WEAK_DEFAULT:
                values[position] = stages.of_term(terms, position, values)
        finished = [values[position] for position in program.results]
        faults = dict(zip(failing, finished[len(results) :], strict=True))
        pairs = zip(results, finished, strict=False)
        return [_hand_over(value, node.dtype, faults.get(node)) for node, value in pairs]

    def _complex(self, operand: Complex, name: str) -> Node:
        pair = (operand.real, operand.imag)
        types = [str(n.dtype) if isinstance(n, te.Tensor) else type(n).__name__ for n in pair]
        if types not in (["float32"] * 2, ["float64"] * 2):
            raise DTypeError(
                f"the parts of {name} are {' and '.join(types)}; give two TE tensors that are "
                "both float32 or both float64"
            )
        real, imag = (tuple(map(self._size, each.shape)) for each in pair)
        if str(real) != str(imag):
            raise ShapeError(f"the parts of {name} have shapes {real} and {imag}; make them equal")
        return nodes.join(*(self.node(each, name) for each in pair))

    def _size(self, extent: Any) -> Any:
        """Stand in for a TIR size, so that the usual shape rules can check the fixed ones."""
        if isinstance(size_of(extent), int):
            return size_of(extent)
        for known, symbol in self._symbols:
            if tvm.sym.Analyzer().can_prove_equal(known, extent):
                return symbol
        self._symbols.append((extent, dim(f"size{len(self._symbols)}")))
        return self._symbols[-1][1]


def _tensor(value: stages.Value) -> te.Tensor:
    return value if isinstance(value, te.Tensor) else compute((), lambda _: value, "scalar")


def _recast(tensor: te.Tensor, dtype: str) -> te.Tensor:
    """Move between a narrow float and the integer that carries its bits."""
    if dtype not in NARROW_FLOATS and str(tensor.dtype) not in NARROW_FLOATS:
        return tensor
    return elementwise("bits", lambda value: elements.reinterpret(dtype, value), tensor)


def _reduced(reduce: Reduce, dtype: str, operand: te.Tensor) -> te.Tensor:
    row = REDUCTIONS[reduce.name]
    if row.form is Form.BITS:
        return reductions.bits(reduce.name, dtype, operand)
    padding = row.identity(str(operand.dtype))
    totals = reductions.totals(reduce, dtype, _never_empty(operand, reduce.axes, padding))
    return as_bool(totals) if dtype == "bool" else totals


def _never_empty(operand: te.Tensor, axes: Sequence[int], padding: float) -> te.Tensor:
    """Pad each axis to be reduced to at least one element: TVM starts a sum in its first step."""
    sizes = [size_of(size) for size in operand.shape]
    risky = [axis for axis in axes if not (isinstance(sizes[axis], int) and sizes[axis])]
    if not risky:
        return operand
    # A size that broadcasting worked out is -1 where it failed, and no output would show it here.
    clashes = [sizes[axis] < 0 for axis in risky if isinstance(sizes[axis], tirx.Select)]

    def element(index: Sequence[Any]) -> Any:
        other = elements.literal(padding, str(operand.dtype))
        if clashes:
            failure = tirx.call_packed(_RAISE_CLASH).astype(operand.dtype)
            other = tirx.if_then_else(tirx.any(*clashes), failure, other)
        is_inside = tirx.all(*(index[axis] < operand.shape[axis] for axis in risky))
        return tirx.if_then_else(is_inside, operand(*index), other)

    padded = [tirx.max(n, 1) if axis in risky else n for axis, n in enumerate(operand.shape)]
    return compute(padded, element, "padded", attrs={reductions.PADS: 1})


def _hand_over(value: stages.Value, dtype: str, fault: stages.Value | None) -> Any:
    if dtype in dtypes.COMPLEX:
        real, imag = value
        whole = elementwise("real", lambda part, _: part, real, imag)
        imag = elementwise("imag", lambda part, _: part, imag, whole)
        return Complex(*(_hand_over(part, dtypes.part_of(dtype), fault) for part in (whole, imag)))
    # A copy, if the result is an operand itself: a function cannot write to its own input.
    tensor = _tensor(value)
    if not isinstance(tensor.op, te.ComputeOp):
        tensor = elementwise("copy", lambda element: element, tensor)
    tensor = _recast(tensor, dtype)
    if fault is None:
        return tensor
    mask = elementwise("is_zero", lambda failed, _: failed, fault, tensor)

    def element(index: Sequence[Any]) -> Any:
        failure = tirx.call_packed(_RAISE_DIVISION).astype(dtype)
        return tirx.if_then_else(mask(*index), failure, tensor(*index))

    return compute(tensor.shape, element, "checked", tag=_CHECKED)

"""Operators and fused functions on a user's own TE tensors."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError
from akg_compare.interop.te_tensors import Complex
from akg_compare.ir import faults, nodes, selections
from akg_compare.ir.conversions import NARROW_FLOATS, widen
from akg_compare.ir.inference import Shapes, relations, resolve
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import argument, kind_of, scalar
from akg_compare.ir.ops import SHAPING, Fault, Op, Reduce
from akg_compare.ir.program import Program, Term, finish, reachable
from akg_compare.ir.reductions import REDUCTIONS, Form, row_of
from akg_compare.plan.layout import dense_strides
from akg_compare.shapes.dims import Dim, dim, same_size, symbols_in
from akg_compare.shapes.views import Condition
from akg_compare.te import elements, externs, reductions, stages, views
from akg_compare.te.broadcasting import common_shape, compute, elementwise, size_of
from akg_compare.te.comparisons import as_bool
from akg_compare.te.kernel import spread
from akg_compare.te.stages import as_tensor
from akg_compare.tir.expressions import ZERO, Expr, int64

# The start of the tag of a stage that raises at a fault. Its inputs are a mask and the values.
_CHECKED = "akg.checked."
# The prefix of the packed functions that a stage calls to raise an error.
RAISE = "akg_compare.raise_"


def _register(name: str, kind: type[Exception], message: str) -> None:
    def fail() -> int:
        raise kind(message)

    # The FFI rebuilds an exception from its class's name.
    tvm_ffi.register_error(kind.__name__, kind)
    tvm.register_global_func(RAISE + name, fail, override=True)


for _fault, (_kind, _text) in faults.FAILURES.items():
    _register(_fault, _kind, _text.format("TE tensors"))
_register("clash", ShapeError, "two sizes do not broadcast; make them equal, or one of them 1")
_register(
    "unfit",
    ShapeError,
    "a size does not fit a reshape, a join, a window or a mask; check the sizes",
)
_register(
    "length",
    ShapeError,
    "an output does not have the length that the data gives it; allocate ac.count(mask) rows for a "
    "selection, and at least ac.max(x) + 1 bins",
)


def _raise(name: str) -> Any:
    return tirx.call_packed(RAISE + name)


def _unmet(condition: Condition) -> Any:
    return _raise(Fault.BAD_INDEX if condition.is_index else "unfit")


def _refuse_length() -> Any:
    return tirx.Evaluate(_raise("length"))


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
            operand = as_tensor(operand)
        if not isinstance(operand, te.Tensor):
            others = " and ".join(dict.fromkeys(self.names)) or "another operand"
            raise DTypeError(
                f"{name} is a {type(operand).__name__}, but {others} is a TE tensor, which has no "
                f"data; make {name} a te.placeholder or a scalar, or pass arrays throughout"
            )
        if operand.op.tag.startswith(_CHECKED):
            # Take the check apart, so that `where` can still hide the fault.
            mask, value = (self.node(each, name) for each in operand.op.input_tensors)
            return nodes.checked(value, mask, Fault(operand.op.tag.removeprefix(_CHECKED)))
        if selected := _selected_by(operand):
            # And a selection, so that a reduction of it needs no length.
            return selections.filter(*(self.node(each, name) for each in selected))
        known = (at for at, each in enumerate(self.tensors) if each.same_as(operand))
        if (position := next(known, len(self.tensors))) == len(self.tensors):
            self.tensors.append(operand)
            self.names.append(name)
            self.shapes.append(tuple(map(self._size, operand.shape)))
        return argument(position, kind_of(operand, name))

    def tensors_of(self, results: Sequence[Node]) -> list[Any]:
        """Return the tensors of nodes that were built from these leaves."""
        results, masks = [widen(each) if each.is_weak else each for each in results], {}
        for fault in Fault:
            own, flags = faults.spoiled(results, fault)
            for node in results:
                if found := [*flags, *([own[node]] if node in own else [])]:
                    masks[node, fault] = functools.reduce(operator.or_, found)
        finished = self._values(finish([*results, *masks.values()], self.names))
        raised: dict[Node, dict[Fault, stages.Value]] = {node: {} for node in results}
        for (node, fault), mask in zip(masks, finished[len(results) :], strict=True):
            raised[node][fault] = mask
        pairs = zip(results, finished, strict=False)
        return [_hand_over(value, node.dtype, raised[node]) for node, value in pairs]

    def _values(self, program: Program) -> list[stages.Value]:
        terms, shapes = resolve(program, self.shapes)
        for position, term in enumerate(terms):
            if (row := row_of(term)) and row.form is Form.SELECTION:
                # One loop needs neither the mask's bits nor their counts.
                masked = terms[term.operands[0]].operands[0]
                # A fault's flag takes its shape from the tuple, and would bring them back.
                terms[term.operands[0]] = terms[masked]
                terms[position] = term._replace(operands=(masked, terms[masked].operands[1]))
        values: dict[int, stages.Value] = {}
        extents = {str(symbol): extent for extent, symbol in self._symbols}
        shaping = views.Shaping(shapes, extents, _unmet)
        for position in (used := reachable(terms, program.results)):
            op, sources, dtype, detail = term = terms[position]
            if op is Op.ARGUMENT:
                values[position] = _recast(self.tensors[term.place], elements.carrier(dtype))
            elif op is Op.SCALAR:
                values[position] = elements.literal(program.scalar_values((), [position])[0], dtype)
            elif isinstance(detail, Reduce):
                made = values[position] = _reduced(detail, dtype, *(values[n] for n in sources))
                if len(sources) > 1:
                    first = made[0] if isinstance(made, tuple) else made
                    extents.setdefault(str(shapes[position][0]), first.shape[0])
            elif op in SHAPING:
                values[position] = shaping.value(position, term, [values[n] for n in sources])
            elif op in _OF_SHAPES:
                if detail == "mask" and not all(same_size(*n) for n in relations(term, shapes)):
                    raise ShapeError("mask and values have other leading sizes; use the same ones")
                values[position] = _OF_SHAPES[op](detail, *(values[each] for each in sources))
            elif dtype not in dtypes.WEAK_DEFAULT:
                values[position] = stages.of_term(terms, position, values)
        found = symbols_in(n for at in values for n in shapes[at]) - symbols_in(
            sum(self.shapes, ())
        )
        if found - {str(size) for at in program.results for size in shapes[at]}:
            raise ShapeError(
                "TE cannot store a selection or bins that no output gives the length of; return "
                "them too, or take all the operands of a step with one mask"
            )
        misfits = _misfits([terms[at] for at in used], shapes, shaping).items()
        return [functools.reduce(_if_fitting, misfits, values[at]) for at in program.results]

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


def _misfits(terms: Sequence[Term], shapes: Shapes, shaping: views.Shaping) -> dict[str, Expr]:
    """Return, by its error, one test for the wrong sizes that no output's shape would show."""
    pairs = {str(n): n for term in terms if term.op is Op.MASKED for n in relations(term, shapes)}
    unproved = (n for n in pairs.values() if not (same_size(*n) or same_size(n[0], 1)))
    sized = (map(shaping.size, pair) for pair in unproved)
    # A size that broadcasting worked out is -1 where it failed, and a slice or a join hides that.
    taken = (shapes[each] for term in terms if term.op in SHAPING for each in term.operands)
    shared = {str(n): n for n in sum(taken, ()) if isinstance(n, Dim) and n.operator == "broadcast"}
    tests = {
        "clash": [shaping.size(size) < 0 for size in shared.values()],
        "unfit": [tirx.all(own != 1, own != full) for own, full in sized],
    }
    return {name: tirx.any(*own) for name, own in tests.items() if own}


def _if_fitting(value: stages.Value, misfit: tuple[str, Expr]) -> stages.Value:
    if isinstance(value, tuple):
        return tuple(_if_fitting(part, misfit) for part in value)
    (name, fails), tensor = misfit, as_tensor(value)
    failure = _raise(name).astype(tensor.dtype)
    return elementwise("fitting", lambda own: tirx.if_then_else(fails, failure, own), tensor)


def _selected_by(tensor: te.Tensor) -> Sequence[te.Tensor]:
    """Return the values and the mask that a tensor is selected from, if it is."""
    is_selection = (tensor.op.attrs or {}).get(externs.SCATTERS) == Form.SELECTION.name
    return list(tensor.op.input_tensors) if is_selection else ()


def _position(axes: Sequence[int], like: stages.Value) -> te.Tensor:
    shape = [int64(size_of(size)).astype("int64") for size in as_tensor(like).shape]
    strides = dense_strides([shape[axis] for axis in axes], range(len(axes)))

    def index(at: Sequence[Any]) -> Any:
        return sum((at[n].astype("int64") * s for n, s in zip(axes, strides, strict=True)), ZERO)

    return compute(as_tensor(like).shape, index, "position")


def _expanded(count: int, value: stages.Value) -> te.Tensor:
    if isinstance(value, tuple):
        return tuple(_expanded(count, part) for part in value)
    tensor = as_tensor(value)
    return compute([*tensor.shape, *[1] * count], lambda at: tensor(*at[:-count]), "expanded")


# The terms that a kernel's plan settles, each given its detail and its operands.
_OF_SHAPES: dict[Op, Callable[..., stages.Value]] = {
    Op.POSITION: _position,
    Op.RANGE: lambda length: compute([length], lambda at: at[0], "range"),
    Op.EXPAND: _expanded,
    Op.MASKED: lambda _, values, mask: values,
    # A copy, since a stage cannot take one tensor twice.
    Op.TABLE: lambda _, table: elementwise("table", lambda element: element, table),
}


def _recast(tensor: te.Tensor, dtype: str) -> te.Tensor:
    """Move between a narrow float and the integer that carries its bits."""
    if dtype not in NARROW_FLOATS and str(tensor.dtype) not in NARROW_FLOATS:
        return tensor
    return elementwise("bits", lambda value: elements.reinterpret(dtype, value), tensor)


def _reduced(
    reduce: Reduce, dtype: str, operand: stages.Value, *rest: stages.Value
) -> stages.Value:
    row, given = REDUCTIONS[reduce.name], operand if isinstance(operand, tuple) else (operand,)
    shape = common_shape([as_tensor(each).shape for each in given])
    words = [spread(each, shape) for each in given]
    if row.form is Form.SELECTION:
        parts = tuple(_selection(part, as_tensor(*rest)) for part in words)
        return parts if len(parts) > 1 else parts[0]
    if row.form is Form.BITS:
        return reductions.bits(reduce.name, dtype, *words)
    if row.form is Form.BINS:
        if not isinstance(rest[0], te.Tensor):
            return externs.bins(words[0], *rest)
        length = te.var("bins", "int64")
        return externs.bins(words[0], length, as_tensor(*rest), refuse=_refuse_length)
    if row.form is Form.ORDERED:
        model = as_tensor(*rest) if rest else words[0]
        flat = views.flattened(model)
        made = externs.ordered(reduce.name, words, flat.shape[0], dtype, *[flat] * len(rest))
        index = _position(range(len(model.shape)), model)
        return compute(model.shape, lambda at: made(index(*at)), "updated")
    if row.form is Form.SET:
        (length,) = row.shape((int64(1), *shape), (), False)
        copies = [elementwise("member", lambda element: element, each) for each in words]
        return externs.set_of(copies, length, dtype, is_shared=False)
    first = str(words[0].dtype)
    starts = row.fold.start(first) if row.fold else (row.identity(first),)
    pairs = zip(words, starts, strict=False)
    padded = (_never_empty(word, reduce.axes, start, row.needs_elements) for word, start in pairs)
    totals = reductions.totals(reduce, dtype, *padded)
    return as_bool(totals) if dtype == "bool" else totals


def _selection(values: te.Tensor, mask: te.Tensor) -> te.Tensor:
    # A copy, since a stage cannot take one tensor twice.
    inputs = [elementwise("values", lambda element: element, values), mask]

    def is_kept(buffers: list[Any], at: Sequence[Any]) -> Any:
        return tirx.BufferLoad(buffers[1], at)

    return externs.selection(inputs, len(mask.shape), is_kept, _refuse_length)


def _never_empty(
    operand: te.Tensor, axes: Sequence[int], padding: float, is_needed: bool
) -> te.Tensor:
    """Pad each axis to be reduced to at least one element: TVM starts a sum in its first step."""
    sizes = [size_of(size) for size in operand.shape]
    risky = [axis for axis in axes if not (isinstance(sizes[axis], int) and sizes[axis])]
    if not risky:
        return operand
    # A size that broadcasting worked out is -1 where it failed, and no output would show it here.
    clashes = [sizes[axis] < 0 for axis in risky if isinstance(sizes[axis], tirx.Select)]
    empties = [sizes[axis] == 0 for axis in risky if is_needed]

    def element(index: Sequence[Any]) -> Any:
        other = elements.literal(padding, str(operand.dtype))
        for name, tests in ((Fault.EMPTY, empties), ("clash", clashes)):
            if tests:
                failure = _raise(name).astype(operand.dtype)
                other = tirx.if_then_else(tirx.any(*tests), failure, other)
        is_inside = tirx.all(*(index[axis] < operand.shape[axis] for axis in risky))
        return tirx.if_then_else(is_inside, operand(*index), other)

    padded = [tirx.max(n, 1) if axis in risky else n for axis, n in enumerate(operand.shape)]
    return compute(padded, element, "padded", attrs={reductions.PADS: 1})


def _hand_over(value: stages.Value, dtype: str, raised: dict[Fault, stages.Value]) -> Any:
    if dtype in dtypes.COMPLEX:
        real, imag = value
        whole = elementwise("real", lambda part, _: part, real, imag)
        imag = elementwise("imag", lambda part, _: part, imag, whole)
        return Complex(*(_hand_over(part, dtypes.part_of(dtype), raised) for part in (whole, imag)))
    # A copy, if the result is an operand itself: a function cannot write to its own input.
    tensor = as_tensor(value)
    if isinstance(tensor.op, te.PlaceholderOp):
        tensor = elementwise("copy", lambda element: element, tensor)
    return functools.reduce(_checked, raised.items(), _recast(tensor, dtype))


def _checked(tensor: te.Tensor, raised: tuple[Fault, stages.Value]) -> te.Tensor:
    fault, mask = raised[0], elementwise("has_failed", lambda failed, _: failed, raised[1], tensor)

    def element(index: Sequence[Any]) -> Any:
        return tirx.if_then_else(mask(*index), _raise(fault).astype(tensor.dtype), tensor(*index))

    return compute(tensor.shape, element, "checked", tag=_CHECKED + fault)

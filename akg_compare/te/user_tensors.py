"""Operators and fused functions on a user's own TE tensors."""

import functools
from collections.abc import Callable, Sequence

import tvm
from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError
from akg_compare.interop.te_tensors import Complex
from akg_compare.ir import faults, nodes, scans, selections
from akg_compare.ir.conversions import NARROW_FLOATS, widen
from akg_compare.ir.inference import Shapes, conditions, relations, resolve
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import argument, kind_of, scalar
from akg_compare.ir.ops import SHAPING, Fault, Op, Reduce
from akg_compare.ir.plan.layout import dense_strides
from akg_compare.ir.program import Program, Term, finish, reachable
from akg_compare.ir.reductions import REDUCTIONS, Form, row_of
from akg_compare.ir.shapes.dims import Shape, Size, SizeExpr, dim, same_size, symbols_in
from akg_compare.te import (
    broadcasting,
    checks,
    elements,
    externs,
    indexing,
    ranking,
    reductions,
    runs,
    stages,
)
from akg_compare.te.broadcasting import Indices, Value, compute, elementwise, parts_of, size_of
from akg_compare.te.comparisons import as_bool
from akg_compare.te.stages import as_tensor
from akg_compare.te.tir.buffers import Buffer
from akg_compare.te.tir.expressions import Expr, int64, product
from akg_compare.te.user_scalars import as_expression, is_element

# Each fault that a result can raise, and the elements where it does.
Masks = list[tuple[Fault, Value]]


class Leaves:
    """The tensors that an expression starts from, numbered as its arguments."""

    def __init__(self) -> None:
        self.tensors: list[te.Tensor] = []
        self.names: list[str] = []
        self.shapes: list[Shape] = []
        self._symbols: list[tuple[Expr, Size]] = []
        self._gates: list[te.Tensor] = []

    def node(self, operand: Value, name: str) -> Node:
        if constant := scalar(operand, name):
            return constant
        if isinstance(operand, Complex):
            return self._complex(operand, name)
        if (value := as_expression(operand, name)) is not None:
            if is_element(value):
                raise DTypeError(
                    f"{name} is one element of a tensor, but another operand is a whole tensor; "
                    "inside te.compute index both, as in a[i], or as in t() if it has no axes"
                )
            operand = as_tensor(value)
        if not isinstance(operand, te.Tensor):
            others = " and ".join(dict.fromkeys(self.names)) or "another operand"
            raise DTypeError(
                f"{name} is a {type(operand).__name__}, but {others} is a TE tensor, which has no "
                f"data; make {name} a te.placeholder or a scalar, or pass arrays throughout"
            )
        if operand.op.tag == checks.GATED:
            *gates, value = operand.op.input_tensors
            self._gates += (n for n in gates if not any(map(n.same_as, self._gates)))
            return self.node(value, name)
        if operand.op.tag.startswith(checks.CHECKED):
            # Take the check apart, so that `where` can still hide the fault.
            mask, value = (self.node(each, name) for each in operand.op.input_tensors)
            return nodes.checked(value, mask, Fault(operand.op.tag.removeprefix(checks.CHECKED)))
        if (operand.op.attrs or {}).get(externs.SCATTERS) == Form.SELECTION.name:
            # And a selection, so that a reduction of it needs no length.
            return selections.filter(*(self.node(each, name) for each in operand.op.input_tensors))
        known = (at for at, each in enumerate(self.tensors) if each.same_as(operand))
        if (position := next(known, len(self.tensors))) == len(self.tensors):
            self.tensors.append(operand)
            self.names.append(name)
            self.shapes.append(tuple(map(self._size, operand.shape)))
        return argument(position, kind_of(operand, name))

    def results(self, results: Sequence[Node]) -> list[te.Tensor | Complex]:
        """Return the tensors of nodes that were built from these leaves."""
        results = [widen(each) if each.is_weak else each for each in results]
        spoiled = {fault: faults.spoiled(results, fault) for fault in Fault}
        masks = [(n, fault) for fault in Fault for n in results if n in spoiled[fault].masks]
        flags = [(flag, fault) for fault in Fault for flag in spoiled[fault].flags]
        # A fault in a mask must raise before the length of what it selects is found wrong.
        flags.sort(key=lambda flag: sum(map(_has_own_length, nodes.in_order(flag[:1]))))
        roots = [*results, *(spoiled[fault].masks[n] for n, fault in masks), *(n for n, _ in flags)]
        program = finish(roots, self.names)
        value_of = dict(zip(roots, self._values(program), strict=True))
        self._gates += (checks.gate(fault, as_tensor(value_of[n])()) for n, fault in flags)

        def raised(node: Node) -> Masks:
            return [(fault, value_of[spoiled[fault].masks[n]]) for n, fault in masks if n is node]

        return [_hand_over(value_of[n], n.dtype, raised(n), self._gates) for n in results]

    def _values(self, program: Program) -> list[Value]:
        terms, shapes = resolve(program, self.shapes)
        for position, term in enumerate(terms):
            if (row := row_of(term)) and row.form is Form.SELECTION:
                # One loop needs neither the mask's bits nor their counts.
                masked = terms[term.operands[0]].operands[0]
                # A fault's flag takes its shape from the tuple, and would bring them back.
                terms[term.operands[0]] = terms[masked]
                terms[position] = term._replace(operands=(masked, terms[masked].operands[1]))
            elif row and row.form is Form.ORDERED and len(term.operands) == 1:
                assert isinstance(term.detail, Reduce)
                along = term.detail._replace(axes=(scans.axis_of(program.terms, term),))
                terms[position] = term._replace(detail=along)
        values: dict[int, Value] = {}
        extents = {str(symbol): extent for extent, symbol in self._symbols}
        shaping = indexing.Shaping(shapes, extents)
        for position in (used := reachable(terms, program.results)):
            op, sources, dtype, detail = term = terms[position]
            if op is Op.ARGUMENT:
                values[position] = _recast(self.tensors[term.place], elements.carrier(dtype))
            elif op is Op.SCALAR:
                values[position] = elements.literal(program.scalar_values((), [position])[0], dtype)
            elif isinstance(detail, Reduce):
                made = values[position] = _reduced(detail, dtype, *(values[n] for n in sources))
                if len(sources) > 1:
                    extents.setdefault(str(shapes[position][0]), parts_of(made)[0].shape[0])
            elif op in SHAPING:
                values[position] = shaping.value(position, term, [values[n] for n in sources])
            elif op in _OF_SHAPES:
                values[position] = _OF_SHAPES[op](detail, *(values[each] for each in sources))
            elif dtype not in dtypes.WEAK_DEFAULT:
                values[position] = stages.of_term(terms, position, values)
        found = symbols_in(shapes[at] for at in values) - symbols_in(self.shapes)
        if found - {str(size) for at in program.results for size in shapes[at]}:
            raise ShapeError(
                "TE cannot store a selection or bins that no output gives the length of; return "
                "them too, or take all the operands of a step with one mask"
            )
        for name, tests in _misfits([terms[at] for at in used], values, shapes, shaping).items():
            self._gates.append(checks.gate(name, *tests))
        return [values[at] for at in program.results]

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

    def _size(self, extent: SizeExpr) -> Size:
        """Stand in for a TIR size, so that the usual shape rules can check the fixed ones."""
        if isinstance(size_of(extent), int):
            return size_of(extent)
        for known, symbol in self._symbols:
            if tvm.sym.Analyzer().can_prove_equal(known, extent):
                return symbol
        self._symbols.append((extent, dim(f"size{len(self._symbols)}")))
        return self._symbols[-1][1]


def _has_own_length(node: Node) -> bool:
    return isinstance(node.detail, Reduce) and len(node.operands) > 1


def _sizes(value: Value) -> list[SizeExpr]:
    return broadcasting.common_shape(
        [each.shape for each in parts_of(value) if isinstance(each, te.Tensor)]
    )


def _misfits(
    terms: Sequence[Term], values: dict[int, Value], shapes: Shapes, shaping: indexing.Shaping
) -> dict[str, list[Expr]]:
    """Return, by their error, the tests for the wrong sizes that no output's shape would show."""
    errors = ("clash", Fault.BAD_INDEX, "unfit", Fault.EMPTY)
    found: dict[str, list[Expr]] = {name: [] for name in errors}
    for term in terms:
        hides = term.op in (*SHAPING, Op.TABLE, Op.MASKED)
        taken = [n for each in term.operands for n in _sizes(values[each])] if hides else []
        if isinstance(term.detail, Reduce) and (row := row_of(term)):
            own, axes = _sizes(values[term.operands[0]]), term.detail.axes
            taken = [own[axis] for axis in axes] if row.form.keeps_axes else own
            needed = (n for n in taken if row.needs_elements and not isinstance(n, int))
            found[Fault.EMPTY] += (size == 0 for size in needed)
        # A size that broadcasting worked out is -1 where it failed, and these steps hide that.
        found["clash"] += (size < 0 for size in taken if isinstance(size, tirx.Select))
        for each in conditions(term, shapes):
            name = Fault.BAD_INDEX if each.is_index else "unfit"
            found[name].append(shaping.size(each.size) != 0)
        for pair in relations(term, shapes) if term.op is Op.MASKED else ():
            if not (same_size(*pair) or same_size(pair[0], 1)):
                own, full = map(shaping.size, pair)
                found["unfit"].append(tirx.all(own != 1, own != full))
    return {name: tests for name, tests in found.items() if tests}


def _position(axes: Sequence[int], like: Value) -> te.Tensor:
    shape = [int64(size_of(size)).astype("int64") for size in as_tensor(like).shape]
    strides = dense_strides([shape[axis] for axis in axes], range(len(axes)))
    return indexing.flat_index(as_tensor(like).shape, dict(zip(axes, strides, strict=True)))


def _expanded(count: int, value: Value) -> te.Tensor:
    if isinstance(value, tuple):
        return tuple(_expanded(count, part) for part in value)
    tensor = as_tensor(value)
    return compute([*tensor.shape, *[1] * count], lambda at: tensor(*at[:-count]), "expanded")


# The terms that a kernel's plan resolves, each given its detail and its operands.
_OF_SHAPES: dict[Op, Callable[..., Value]] = {
    Op.POSITION: _position,
    Op.RANGE: lambda length: compute([length], lambda at: at[0], "range"),
    Op.EXPAND: _expanded,
    Op.MASKED: lambda _, values, mask: values,
    Op.TABLE: lambda _, table: broadcasting.copy(table, "table"),
}


def _recast(tensor: te.Tensor, dtype: str) -> te.Tensor:
    """Move between a narrow float and the integer that carries its bits."""
    if dtype not in NARROW_FLOATS and str(tensor.dtype) not in NARROW_FLOATS:
        return tensor
    return elementwise("bits", lambda value: elements.reinterpret(dtype, value), tensor)


def _reduced(reduce: Reduce, dtype: str, operand: Value, *rest: Value) -> Value:
    row, shape = REDUCTIONS[reduce.name], _sizes(operand)
    if row.form is Form.RANKED:
        # Neither is repeated along the other's axes, since TE stores them.
        keys = broadcasting.broadcast_to(operand[0], [1, *shape[1:]])
        kept = [1 if axis in reduce.axes else size for axis, size in enumerate(shape)]
        return ranking.ranked(keys, broadcasting.broadcast_to(operand[1], kept), reduce.axes)
    if row.form is Form.RUNS:
        count, given = runs.ROUTINES[reduce.name][1], operand[1:]
        numbers = [broadcasting.broadcast_to(n, [*shape[:-1], 1]) for n in given[:count]]
        line = [broadcasting.broadcast_to(n, [*shape[:-2], 1, shape[-1]]) for n in given[count:]]
        return runs.written(reduce.name, numbers + line, len(shape) - 1, *rest)
    words = [broadcasting.broadcast_to(each, shape) for each in parts_of(operand)]
    if row.form is Form.SELECTION:
        parts = tuple(_selection(part, as_tensor(*rest)) for part in words)
        return parts if len(parts) > 1 else parts[0]
    if row.form is Form.BITS:
        return reductions.bits(reduce.name, dtype, *words)
    if row.form is Form.BINS:
        if not isinstance(rest[0], te.Tensor):
            return externs.bins(words[0], *rest)
        length = te.var("bins", "int64")
        return externs.bins(words[0], length, as_tensor(*rest), refuse=checks.refuse_length)
    if row.form is Form.ORDERED:
        model = as_tensor(*rest) if rest else words[0]
        flat = indexing.flattened(model)
        base, axis = ([flat], None) if rest else ([], reduce.axes[0])
        index = _position(range(len(model.shape)), model)
        if axis is not None:
            gap = product(int64(size).astype("int64") for size in shape[axis + 1 :])
            words[2] = compute(
                shape, lambda at: tirx.Select(at[axis] > 0, index(*at) - gap, int64(-1)), "before"
            )
        made = externs.ordered(reduce.name, words, flat.shape[0], dtype, *base, axis=axis)
        return compute(model.shape, lambda at: made(index(*at)), "updated")
    if row.form is Form.SET:
        (length,) = row.shape((int64(1), *shape), (), False)
        return externs.set_of(
            [broadcasting.copy(n, "member") for n in words], length, dtype, is_shared=False
        )
    first = str(words[0].dtype)
    starts = row.fold.init(first) if row.fold else (row.identity(first),)
    pairs = zip(words, starts, strict=False)
    padded = (_never_empty(word, reduce.axes, start) for word, start in pairs)
    totals = reductions.totals(reduce, dtype, *padded)
    return as_bool(totals) if dtype == "bool" else totals


def _selection(values: te.Tensor, mask: te.Tensor) -> te.Tensor:
    def is_kept(buffers: list[Buffer], at: Indices) -> Expr:
        return tirx.BufferLoad(buffers[1], at)

    inputs = [broadcasting.copy(values, "values"), mask]
    return externs.selection(inputs, len(mask.shape), is_kept, checks.refuse_length)


def _never_empty(operand: te.Tensor, axes: Sequence[int], padding: float) -> te.Tensor:
    """Pad each axis to be reduced to at least one element: TVM starts a sum in its first step."""
    sizes = [size_of(size) for size in operand.shape]
    risky = [axis for axis in axes if not (isinstance(sizes[axis], int) and sizes[axis])]
    if not risky:
        return operand

    def element(index: Indices) -> Expr:
        other = elements.literal(padding, str(operand.dtype))
        is_inside = tirx.all(*(index[axis] < operand.shape[axis] for axis in risky))
        return tirx.if_then_else(is_inside, operand(*index), other)

    padded = [tirx.max(n, 1) if axis in risky else n for axis, n in enumerate(operand.shape)]
    return compute(padded, element, "padded", attrs={reductions.PADS: 1})


def _hand_over(value: Value, dtype: str, raised: Masks, gates: Sequence[te.Tensor]) -> Value:
    if dtype in dtypes.COMPLEX:
        real, imag = value
        whole = elementwise("real", lambda part, _: part, real, imag)
        imag = elementwise("imag", lambda part, _: part, imag, whole)
        part = dtypes.part_of(dtype)
        return Complex(*(_hand_over(each, part, raised, gates) for each in (whole, imag)))
    # A copy, if the result is an operand itself: a function cannot write to its own input.
    tensor = as_tensor(value)
    if isinstance(tensor.op, te.PlaceholderOp):
        tensor = broadcasting.copy(tensor, "copy")
    return checks.gated(functools.reduce(checks.checked, raised, _recast(tensor, dtype)), gates)

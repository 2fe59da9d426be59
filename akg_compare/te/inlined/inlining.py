"""Inlines a kernel's TE stages into one block, and reads its indices and reducers from them.

`compute_inline` copies a stage into each of its readers, which is exponential where stages are
shared, and gives each result its own loops. Here a stage becomes one local scalar instead.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, te, tirx

from akg_compare.errors import TargetError
from akg_compare.ir.nodes import in_order
from akg_compare.ir.reductions import Form
from akg_compare.te.broadcasting import size_of
from akg_compare.te.externs import KEEPS_ORDER, ROUTINE, SCATTERS
from akg_compare.te.inlined import outlines
from akg_compare.te.inlined.definition import ELEMENT, Definition, Scatter
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.kernel import Placed, Stages
from akg_compare.te.reductions import BOUND, CEILING, FINISHES, PACKS, STOPS_EARLY
from akg_compare.te.tir.buffers import Buffer, local
from akg_compare.te.tir.expressions import ZERO, Expr, all_of, int64, substitute
from akg_compare.te.tir.statements import Statement, sequence

_Bindings = dict[tirx.Var, Expr]
# These take their other inputs, such as a target or a rank, as further parts of their value.
_PAIRED = (Form.ATOMIC.name, Form.RANKED.name, Form.RUNS.name)


@dataclasses.dataclass(eq=False)
class _Assignment:
    """One statement of the element. `operands` are the statements whose locals it reads."""

    buffer: Buffer
    index: Sequence[Expr]
    value: Expr = None
    operands: list[_Assignment] = dataclasses.field(default_factory=list)
    # For an extern stage: the statements that take the place of `value`, and their own locals.
    routine: Statement = None
    locals: Sequence[Buffer] = ()

    @property
    def statement(self) -> Statement:
        if self.routine is not None:
            return self.routine
        return tirx.BufferStore(self.buffer, self.value, self.index)


def inline_stages(stages: Stages, vector_bytes: int) -> Definition:
    """Return the kernel as loops around one element block."""
    inliner = _Inliner(stages)
    outputs = [inliner.output(each) for each in stages.outputs]
    updates = (n for n in stages.outputs if n.tensor.op.attrs.get(SCATTERS) in _PAIRED)
    parts = ((each, n) for each in updates for n in range(1, len(each.tensor.op.input_tensors)))
    outputs += [inliner.output(each._replace(part=n)) for each, n in parts]
    assignments: list[Any] = in_order(outputs)  # type: ignore[arg-type]
    statements = [each.statement for each in assignments]
    own = [each.buffer for each in assignments if each not in outputs]
    own += dict.fromkeys(buffer for each in assignments for buffer in each.locals)
    reads = [_region(load.source, load.indices) for load in inliner.loads.values()]
    reads += (tirx.BufferRegion(n, [ir.Range(ZERO, n.shape[0])]) for n in inliner.whole.values())
    writes = [_region(each.buffer, each.index) for each in outputs]
    element = s_tir.SBlock(inliner.axes, reads, writes, ELEMENT, sequence(*statements), None, own)
    counters = [tirx.Var(f"i{axis}", "int64") for axis in range(len(stages.extents))]
    nest = s_tir.SBlockRealize(counters, True, element)
    for counter, extent in zip(counters[::-1], stages.extents[::-1], strict=True):
        nest = tirx.For(counter, ZERO, int64(extent), tirx.ForKind.SERIAL, nest)
    root = s_tir.SBlock([], [], [], "root", nest, None, [each.source for each in reads + writes])
    func = tirx.PrimFunc(list(stages.parameters), s_tir.SBlockRealize([], True, root))
    varying = [each for each in assignments if each not in inliner.scalars]
    sizes = tuple(each.buffer.dtype.bits // 8 for each in varying)
    steps = (each for each in varying if not isinstance(each.value, ir.TensorLoad))
    counts = sizes, vector_bytes, sum(each.buffer.dtype.bits >= 32 for each in steps)
    slots = {n.slot: str(n.tensor.dtype) for n in (*stages.inputs, *stages.tables, *stages.outputs)}
    places = inliner.memory, stages.parameters, inliner.sinks, slots, inliner.tables
    shared = stages.shifts, stages.channels
    return Definition(func, stages.extents, *places, stages.may_be_in_place, *counts, *shared)


class _Inliner:
    def __init__(self, stages: Stages) -> None:
        self.axes = [
            tirx.IterVar(ir.Range(ZERO, int64(extent)), tirx.Var(f"v{axis}", "int64"), 0)
            for axis, extent in enumerate(stages.extents)
        ]
        self.at, self.stages = [axis.var for axis in self.axes], stages
        self.memory: dict[str, Memory] = {}
        self.sinks: dict[str, Reducer | Scatter | None] = {}
        self.tables: dict[str, Memory] = {}
        self.whole: dict[str, Buffer] = {}
        self._tables = {each.tensor.op: each for each in stages.tables}
        self.loads: dict[str, Expr] = {}
        self.scalars: set[_Assignment] = set()
        self._inputs = {each.tensor.op: each for each in stages.inputs}
        self._known: dict[tuple[object, ...], _Assignment] = {}

    def output(self, placed: Placed) -> _Assignment:
        """Return the statement that hands an element to an output."""
        op, name = placed.tensor.op, f"out{placed.slot}_{placed.part}"
        sink: Reducer | Scatter | None = None
        address, bindings = _address(placed, self.at), {}
        if SCATTERS in op.attrs:
            outlines.check(op)
            sink = self._scatter(placed)
            value = op.input_tensors[placed.part if sink.form.name in _PAIRED else 0](*self.at)
        else:
            stage = op.input_tensors[0].op if FINISHES in op.attrs else op
            bindings = dict(zip((axis.var for axis in stage.axis), self.at, strict=False))
            if isinstance(value := stage.body[0], te.Reduce):
                sink, value, index = self._reducer(placed, stage, bindings)
                address = address if index is None else index
        self.sinks[name], self.memory[name] = sink, self._memory(placed, address)
        result = _Assignment(_buffer(name, self.stages.extents, value.ty.dtype), self.at)
        is_routine = isinstance(sink, Scatter) and sink.form in (Form.SET, Form.ORDERED)
        pending = [(result, placed, self.at) if is_routine else (result, value, bindings)]
        while pending:
            pending += self._evaluate(*pending.pop())
        return result

    def _reducer(
        self, placed: Placed, op: te.ComputeOp, bindings: _Bindings
    ) -> tuple[Reducer, Expr, Expr]:
        """Return a stage's reducer, its value, and any flat index that is its place's address."""
        reduce, last = op.body[0], placed.tensor.op
        value, *rest = reduce.source
        if PACKS in op.attrs:
            value, bits = self._packing(op)
            found = Reducer(reduce.combiner, "bool", False, bits)
            _require(found.bare is tirx.Add, "does not add up its bits")
            return found, value, None
        is_fold = FINISHES in last.attrs
        bindings |= self._swept(reduce.axis, placed, is_whole=bool(rest) and not is_fold)
        rest = [substitute(each, bindings) for each in rest]
        value = value.value if isinstance(value, tirx.Cast) else value
        found = Reducer(reduce.combiner, str(value.ty.dtype), STOPS_EARLY in op.attrs)
        found = found._replace(is_ceiling=CEILING in op.attrs)
        if BOUND in op.attrs:
            position = next(n for n in self.stages.inputs if n.slot == int(op.attrs[BOUND]))
            found = found._replace(stops_early=True, bound=self._place(position, self.at))
        if not is_fold:
            return found, value, rest[0] if rest else None

        def word(call: Expr) -> Expr:
            return reduce.combiner.lhs[call.args[0].value_index] if _is_load(call) else call

        found = found._replace(finish=tvm_ffi.structural_map(last.body[0], (ir.Call, word)))
        for tensor, *index in (each.args for each in rest):
            if tensor.op in self._inputs:
                found = found._replace(position=self._place(self._inputs[tensor.op], index))
            else:
                found = found._replace(rest=[tensor.op.body[0]])
        return found, value, None

    def _scatter(self, placed: Placed) -> Scatter:
        form, (_, *rest) = Form[placed.tensor.op.attrs[SCATTERS]], placed.tensor.op.input_tensors
        if form is Form.RUNS:
            return Scatter(form, placed.tensor.shape[0], stage=placed.tensor.op)
        if form is not Form.SELECTION:
            counted = (self._tables[n.op].slot for n in rest if n.op in self._tables)
            steps = {
                n.buffer.name: n.value for n in all_of(placed.tensor.op.body, tirx.BufferStore)
            }
            return Scatter(
                form,
                placed.tensor.shape[0],
                tuple(counted),
                steps=steps,
                listed=self.stages.listed,
                is_associative=KEEPS_ORDER not in placed.tensor.op.attrs,
            )
        row, slots = self._inputs[rest[0].op], tuple(self._tables[n.op].slot for n in rest[1:])
        return Scatter(form, None, slots, self._place(row, self.at))

    def _evaluate(self, assignment: _Assignment, body: Expr, bindings: Any) -> list[Any]:
        """Give a statement its value. Returns the stages that it is the first to read there.

        For an extern stage, `body` is its tensor or its output, and `bindings` its index.
        """
        found = []

        def read(call: Expr) -> Expr:
            if not _is_load(call):
                return call
            tensor, *index = call.args
            if tensor.op in self._inputs:
                return self._load(self._inputs[tensor.op], index)
            key = (tensor.op, *map(size_of, index))
            if key not in self._known:
                stage = _Assignment(local(tensor.op.name, str(tensor.dtype)), [ZERO])
                self._known[key] = stage
                self.scalars.update([] if index else [stage])
                if isinstance(tensor.op, te.ExternOp):
                    outlines.check(tensor.op)
                    found.append((stage, tensor, index))
                else:
                    own = dict(zip((axis.var for axis in tensor.op.axis), index, strict=True))
                    found.append((stage, tensor.op.body[0], own))
            assignment.operands.append(self._known[key])
            return tirx.BufferLoad(assignment.operands[-1].buffer, [ZERO])

        if isinstance(body, te.Tensor | Placed):
            self._take_routine(assignment, body, lambda tensor: read(_element(tensor, bindings)))
        else:
            callbacks = [(ir.Var, lambda var: bindings.get(var, var)), (ir.Call, read)]
            assignment.value = tvm_ffi.structural_map(body, callbacks)
        return found

    def _take_routine(
        self, assignment: _Assignment, stage: te.Tensor | Placed, read: Callable[[te.Tensor], Expr]
    ) -> None:
        """Take one element's statements from an extern stage. An output is written as a table."""
        op = stage.tensor.op if isinstance(stage, Placed) else stage.op
        given = dict(zip(op.input_placeholders, op.inputs, strict=True))
        (out,), tables = op.output_placeholders, self._tables
        whole = {n: self._table(tables[t.op]) for n, t in given.items() if t.op in tables}
        if isinstance(stage, Placed):
            whole[out] = self._table(stage._replace(strides=(1,)))
        elements = {buffer: read(tensor) for buffer, tensor in given.items() if buffer not in whole}

        def loaded(load: ir.TensorLoad) -> Expr:
            if load.source in whole:
                return tirx.BufferLoad(whole[load.source], load.indices)
            return elements.get(load.source, load)

        def stored(store: tirx.BufferStore) -> Statement:
            if store.buffer in whole:
                return tirx.BufferStore(whole[store.buffer], store.value, store.indices)
            is_result = store.buffer.same_as(out)
            return tirx.BufferStore(assignment.buffer, store.value, [ZERO]) if is_result else store

        (routine,) = (each for each in all_of(op.body, tirx.AttrStmt) if each.attr_key == ROUTINE)
        callbacks = [(ir.TensorLoad, loaded), (tirx.BufferStore, stored)]
        assignment.routine = tvm_ffi.structural_map(routine, callbacks)
        assignment.locals = [each.buffer for each in all_of(op.body, tirx.AllocBuffer)]

    def _table(self, placed: Placed) -> Buffer:
        name, dtype = f"table{placed.slot}", str(placed.tensor.dtype)
        self.tables[name] = Memory(placed.slot, dtype, 0, 1, 0, placed.strides, False)
        return self.whole.setdefault(name, _buffer(name, placed.tensor.shape, dtype))

    def _load(self, placed: Placed, index: Sequence[Expr]) -> Expr:
        tensor, name = placed.tensor, f"in{placed.slot}_{placed.part}"
        if name not in self.loads:
            self.loads[name] = tirx.BufferLoad(_buffer(name, tensor.shape, tensor.dtype), index)
            self.memory[name] = self._place(placed, index)
        _require(tvm_ffi.structural_equal(self.loads[name].indices, index), "reads an input twice")
        return self.loads[name]

    def _place(self, placed: Placed, index: Sequence[Expr]) -> Memory:
        """Return where an input's element is; or for a position, what it is."""
        op = placed.tensor.op
        if isinstance(op, te.PlaceholderOp):
            return self._memory(placed, _address(placed, index))
        own = dict(zip((axis.var for axis in op.axis), index, strict=True))
        return dataclasses.replace(
            self._memory(placed, substitute(op.body[0], own)), is_position=True
        )

    def _memory(self, placed: Placed, address: Expr) -> Memory:
        """Return how an address moves with each loop."""
        terms = [size_of(each) for each in tvm.sym.detect_linear_equation(address, self.at)]
        _require(bool(terms), "has an index that is not linear")
        strides, start = tuple(terms[:-1]), terms[-1]
        is_declared = tvm_ffi.structural_equal(terms, [*placed.strides, placed.part])
        dtype, is_dense = str(placed.tensor.dtype), placed.is_dense and is_declared
        return Memory(placed.slot, dtype, placed.part, placed.width, start, strides, is_dense)

    def _swept(self, axes: Sequence[tirx.IterVar], placed: Placed, is_whole: bool) -> _Bindings:
        """Match a stage's reduce axes to the loops that its result does not move with."""
        is_still = (is_whole or (isinstance(s, int) and s == 0) for s in placed.strides)
        loops = [loop for loop, is_swept in zip(self.axes, is_still, strict=True) if is_swept]
        domains = ([each.dom for each in side] for side in (axes, loops))
        # A fold over no loops has one axis of size 1.
        _require(not loops or tvm_ffi.structural_equal(*domains), "reduces a part of an axis")
        return {axis.var: loop.var for axis, loop in zip(axes, loops, strict=False)}

    def _packing(self, op: te.ComputeOp) -> tuple[Expr, tuple[int, ...]]:
        """Return the element that a stage packs, and the bit that it gives each of eight."""
        (mask,), (source,), (bit,) = op.input_tensors, op.body[0].source, op.body[0].axis
        true = tirx.const(True, "bool")
        all_true = ir.Call, lambda call: true if _is_load(call) else call
        source = tvm_ffi.structural_map(source, all_true)
        first = {op.axis[0].var: ZERO} | dict.fromkeys(self.stages.parameters, int64(8))
        simplify = tvm.sym.Analyzer().simplify
        weights = [int(simplify(substitute(source, first | {bit.var: int64(n)}))) for n in range(8)]
        _require(sorted(weights) == [1 << n for n in range(8)], "does not give each element a bit")
        return mask(*self.at), tuple(weight.bit_length() - 1 for weight in weights)


def _is_load(call: Expr) -> bool:
    return call.op.name == "te.tensor_load"


def _address(placed: Placed, index: Sequence[Expr]) -> Expr:
    return sum((n * s for n, s in zip(index, placed.strides, strict=True)), int64(placed.part))


def _buffer(name: str, shape: Sequence[Expr], dtype: object) -> Buffer:
    return tirx.decl_buffer([int64(size) for size in shape], str(dtype), name)


def _region(buffer: Buffer, index: Sequence[Expr]) -> tirx.BufferRegion:
    return tirx.BufferRegion(buffer, [ir.Range.from_min_extent(each, int64(1)) for each in index])


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise TargetError(f"a stage of the kernel {fault}, which no schedule here can lower")


def _element(tensor: te.Tensor, at: Sequence[Expr]) -> Expr:
    """Return what a routine reads of a tensor, which may be one number for all its elements."""
    pairs = zip(map(size_of, tensor.shape), at or itertools.repeat(ZERO), strict=False)
    return tensor(*(ZERO if str(size) == "1" else index for size, index in pairs))

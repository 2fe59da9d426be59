"""Inlines a kernel's TE stages into one block, and reads its indices and reducers from them.

`compute_inline` copies a stage into each of its readers, which is exponential where stages are
shared, and gives each result its own loops. Here a stage becomes one local scalar instead.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, te, tirx

from akg_compare.errors import TargetError
from akg_compare.ir.nodes import in_order
from akg_compare.schedules.buffers import Buffer, local
from akg_compare.schedules.definition import ELEMENT, Definition, Memory
from akg_compare.schedules.expressions import ZERO, Expr, int64, substitute
from akg_compare.schedules.reducers import Reducer
from akg_compare.schedules.statements import sequence
from akg_compare.te.broadcasting import size_of
from akg_compare.te.kernel import Placed, Stages
from akg_compare.te.reductions import PACKS, STOPS_EARLY

_Bindings = dict[Any, Expr]


@dataclasses.dataclass(eq=False)
class _Assignment:
    """One statement of the element. `operands` are the statements whose locals it reads."""

    buffer: Buffer
    index: Sequence[Expr]
    value: Expr = None
    operands: list[_Assignment] = dataclasses.field(default_factory=list)


def inline_stages(stages: Stages, vector_bytes: int) -> Definition:
    """Return the kernel as loops around one element block."""
    inliner = _Inliner(stages)
    outputs = [inliner.output(each) for each in stages.outputs]
    assignments: list[Any] = in_order(outputs)  # type: ignore[arg-type]
    statements = [tirx.BufferStore(each.buffer, each.value, each.index) for each in assignments]
    own = [each.buffer for each in assignments if each not in outputs]
    reads = [_region(load.source, load.indices) for load in inliner.loads.values()]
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
    places = inliner.memory, stages.parameters, inliner.sinks
    return Definition(func, stages.extents, *places, stages.may_be_in_place, *counts)


class _Inliner:
    def __init__(self, stages: Stages) -> None:
        self.axes = [
            tirx.IterVar(ir.Range(ZERO, int64(extent)), tirx.Var(f"v{axis}", "int64"), 0)
            for axis, extent in enumerate(stages.extents)
        ]
        self.at, self.stages = [axis.var for axis in self.axes], stages
        self.memory: dict[str, Memory] = {}
        self.sinks: dict[str, Reducer | None] = {}
        self.loads: dict[Any, Expr] = {}
        self.scalars: set[_Assignment] = set()
        self._inputs = {each.tensor.op: each for each in stages.inputs}
        self._known: dict[Any, _Assignment] = {}

    def output(self, placed: Placed) -> _Assignment:
        """Return the statement that hands an element to an output."""
        op, name = placed.tensor.op, f"out{placed.slot}_{placed.part}"
        value, reducer = op.body[0], None
        bindings = dict(zip((axis.var for axis in op.axis), self.at, strict=False))
        address = _address(placed, self.at)
        if isinstance(value, te.Reduce):
            (value, *index), combiner, bits = value.source, value.combiner, tuple[int, ...]()
            if PACKS in op.attrs:
                value, bits = self._packing(op)
            else:
                bindings |= self._swept(op.body[0].axis, placed, is_whole=bool(index))
                address = substitute(index[0], bindings) if index else address
                value = value.value if isinstance(value, tirx.Cast) else value
            reducer = Reducer(combiner, str(value.ty.dtype), STOPS_EARLY in op.attrs, bits)
        self.sinks[name], self.memory[name] = reducer, self._memory(placed, address)
        result = _Assignment(_buffer(name, self.stages.extents, value.ty.dtype), self.at)
        pending = [(result, value, bindings)]
        while pending:
            pending += self._evaluate(*pending.pop())
        return result

    def _evaluate(self, assignment: _Assignment, body: Expr, bindings: _Bindings) -> list[Any]:
        """Give a statement its value. Returns the stages that it is the first to read there."""
        found = []

        def read(call: Expr) -> Expr:
            if call.op.name != "te.tensor_load":
                return call
            tensor, *index = call.args
            if tensor.op in self._inputs:
                return self._load(self._inputs[tensor.op], index)
            key = (tensor.op, *map(size_of, index))
            if key not in self._known:
                stage = _Assignment(local(tensor.op.name, str(tensor.dtype)), [ZERO])
                self._known[key] = stage
                self.scalars.update([] if index else [stage])
                own = dict(zip((axis.var for axis in tensor.op.axis), index, strict=True))
                found.append((stage, tensor.op.body[0], own))
            assignment.operands.append(self._known[key])
            return tirx.BufferLoad(assignment.operands[-1].buffer, [ZERO])

        callbacks = [(ir.Var, lambda var: bindings.get(var, var)), (ir.Call, read)]
        assignment.value = tvm_ffi.structural_map(body, callbacks)
        return found

    def _load(self, placed: Placed, index: Sequence[Expr]) -> Expr:
        tensor, name = placed.tensor, f"in{placed.slot}_{placed.part}"
        if name not in self.loads:
            self.loads[name] = tirx.BufferLoad(_buffer(name, tensor.shape, tensor.dtype), index)
            self.memory[name] = self._memory(placed, _address(placed, index))
        _require(tvm_ffi.structural_equal(self.loads[name].indices, index), "reads an input twice")
        return self.loads[name]

    def _memory(self, placed: Placed, address: Expr) -> Memory:
        """Return how an address moves with each loop."""
        terms = [size_of(each) for each in tvm.sym.detect_linear_equation(address, self.at)]
        _require(bool(terms), "has an index that is not linear")
        strides, start = tuple(terms[:-1]), terms[-1]
        is_declared = tvm_ffi.structural_equal(terms, [*placed.strides, placed.part])
        dtype, is_dense = str(placed.tensor.dtype), placed.is_dense and is_declared
        return Memory(placed.slot, dtype, placed.part, placed.width, start, strides, is_dense)

    def _swept(self, axes: Sequence[Any], placed: Placed, is_whole: bool) -> _Bindings:
        """Match a stage's reduce axes to the loops that its result does not move with."""
        is_still = (is_whole or (isinstance(s, int) and s == 0) for s in placed.strides)
        loops = [loop for loop, is_swept in zip(self.axes, is_still, strict=True) if is_swept]
        domains = ([each.dom for each in side] for side in (axes, loops))
        _require(tvm_ffi.structural_equal(*domains), "reduces a part of an axis")
        return {axis.var: loop.var for axis, loop in zip(axes, loops, strict=True)}

    def _packing(self, op: Any) -> tuple[Expr, tuple[int, ...]]:
        """Return the element that a stage packs, and the bit that it gives each of eight."""
        (mask,), (source,), (bit,) = op.input_tensors, op.body[0].source, op.body[0].axis
        true = tirx.const(True, "bool")
        all_true = ir.Call, lambda call: true if call.op.name == "te.tensor_load" else call
        source = tvm_ffi.structural_map(source, all_true)
        first = {op.axis[0].var: ZERO} | dict.fromkeys(self.stages.parameters, int64(8))
        simplify = tvm.sym.Analyzer().simplify
        weights = [int(simplify(substitute(source, first | {bit.var: int64(n)}))) for n in range(8)]
        _require(sorted(weights) == [1 << n for n in range(8)], "does not give each element a bit")
        return mask(*self.at), tuple(weight.bit_length() - 1 for weight in weights)


def _address(placed: Placed, index: Sequence[Expr]) -> Expr:
    return sum((n * s for n, s in zip(index, placed.strides, strict=True)), int64(placed.part))


def _buffer(name: str, shape: Sequence[Any], dtype: Any) -> Buffer:
    return tirx.decl_buffer([int64(size) for size in shape], str(dtype), name)


def _region(buffer: Buffer, index: Sequence[Expr]) -> Any:
    return tirx.BufferRegion(buffer, [ir.Range.from_min_extent(each, int64(1)) for each in index])


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise TargetError(f"a stage of the kernel {fault}, which no schedule here can lower")

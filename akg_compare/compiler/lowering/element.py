"""The statements of one element, or of a vector of them, with each stage in a local."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from akg_compare.te.routines import ATOMIC, RUN_START, UNIFORM
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, all_of, int64, substitute
from akg_compare.te.tir.statements import Statement, sequence, when

Read = Callable[[str, Expr], Expr]
Write = Callable[[str, Expr, Expr], Statement | None]


class Element:
    """Lowers each statement for all the lanes before the next. `nest` lends the locals."""

    def __init__(self, nest: Any, read: Read, lanes: int) -> None:
        self._nest, self._read, self._lanes = nest, read, lanes
        self._lane = tirx.Var("lane", "int64") if lanes > 1 else ZERO
        self._held: dict[Buffer, Buffer] = {}
        self._sources: list[Buffer] = []
        self._is_dense = False

    def lowered(self, write: Write) -> Statement:
        # The loads of each stage are counted, so that its local is free after the last.
        statements, unread = [], self._nest.readings.copy()
        for each in self._nest.statements:
            self._sources.clear()
            is_stage = isinstance(each, tirx.BufferStore)
            statements.append(self._stage(each, write) if is_stage else self._routine(each.body))
            for source in self._sources:
                unread[source] -= 1
                if source in self._held and not unread[source]:
                    self._nest.give_back(self._held[source])
        return sequence(*statements)

    def _stage(self, statement: Statement, write: Write) -> Statement:
        stage, value = statement.buffer, self._mapped(statement.value)
        if stage.name in self._nest.definition.sinks:
            return self._in_lanes(sequence(write(stage.name, self._lane, value)))
        # What comes from scalars alone stays a scalar.
        size = self._lanes if any(map(self._varies, self._sources)) else 1
        self._held[stage] = self._nest.borrow(str(stage.dtype), size)
        written = store(self._held[stage], value, self._index(stage))
        return self._in_lanes(written) if size > 1 else written

    def _routine(self, body: Statement) -> Statement:
        stores = all_of(body, tirx.BufferStore)
        starts = [each.value for each in stores if each.buffer.name == RUN_START]
        has_uniforms = self._lanes == 1 or all(map(self._is_run, starts))
        for buffer in dict.fromkeys(each.buffer for each in stores):
            if buffer.name not in self._nest.definition.tables:
                size = 1 if has_uniforms and buffer.name.startswith(UNIFORM) else self._lanes
                self._held[buffer] = self._nest.borrow(str(buffer.dtype), size)
        if starts:
            # Only the word depends on the table's stride, so the lanes stay out of that branch.
            *steps, result = body.seq
            return sequence(self._on_tables(sequence(*steps)), self._together(result))
        return self._on_tables(body)

    def _on_tables(self, body: Statement) -> Statement:
        tables = self._nest.definition.tables
        read = (tables.get(each.source.name) for each in all_of(body, ir.TensorLoad))
        steps = {table.slot: table.strides[0] for table in read if table}
        strided = self._together(body)
        if self._lanes == 1 or not steps:
            return strided
        # Multiplying a vector of indices by a stride would take longer than the lookup.
        counted, self._is_dense = len(self._sources), True
        dense = self._together(body)
        self._sources, self._is_dense = self._sources[:counted], False
        return when(tirx.all(*(step == 1 for step in steps.values())), dense, strided)

    def _together(self, step: Statement) -> Statement:
        """Take all lanes through the branches and loops that are the same for all."""
        if isinstance(step, tirx.SeqStmt):
            return sequence(*map(self._together, step.seq))
        if isinstance(step, tirx.BufferStore):
            if self._varies(step.buffer):
                return self._in_lanes(self._mapped(step))
            # What it reads of the elements, it reads of the first.
            return substitute(self._mapped(step), {self._lane: ZERO} if self._lanes > 1 else {})
        control = getattr(step, "condition", getattr(step, "extent", step))
        if control is step or any(self._varies(n.source) for n in all_of(control, ir.TensorLoad)):
            return self._in_lanes(self._mapped(step), tirx.ForKind.SERIAL)
        control = self._mapped(control)
        if isinstance(step, tirx.IfThenElse):
            other = None if step.else_case is None else self._together(step.else_case)
            return tirx.IfThenElse(control, self._together(step.then_case), other)
        if isinstance(step, tirx.While):
            return tirx.While(control, self._together(step.body))
        return tirx.For(step.loop_var, step.min, control, step.kind, self._together(step.body))

    def _is_run(self, index: Expr) -> bool:
        """Say whether an index goes up by one with each lane."""
        counted = len(self._sources)
        step = next(iter(tvm.sym.detect_linear_equation(self._mapped(index), [self._lane])), None)
        del self._sources[counted:]
        return self._lanes <= 32 and isinstance(step, tirx.IntImm) and int(step) == 1

    def _varies(self, source: Buffer) -> bool:
        if source in self._held:
            return int(self._held[source].shape[0]) > 1
        return self._lanes > 1 and source.name not in self._nest.definition.tables

    def _in_lanes(self, statement: Statement, kind: Any = tirx.ForKind.VECTORIZED) -> Statement:
        if self._lanes == 1:
            return statement
        return tirx.For(self._lane, ZERO, int64(self._lanes), kind, statement)

    def _index(self, stage: Buffer) -> Expr:
        return self._lane if self._varies(stage) else ZERO

    def _mapped(self, node: Any) -> Any:
        steps = (ir.TensorLoad, self._load), (tirx.BufferStore, self._store), (ir.Call, self._call)
        return tvm_ffi.structural_map(node, list(steps))

    def _place(self, buffer: Buffer, indices: Sequence[Expr]) -> tuple[Buffer, Expr]:
        if buffer in self._held:
            return self._held[buffer], self._index(buffer)
        table = self._nest.definition.tables[buffer.name]
        return self._nest.arrays[table.slot], indices[0] if self._is_dense else table.index(indices)

    def _load(self, given: Any) -> Expr:
        self._sources.append(source := given.source)
        if source in self._held or source.name in self._nest.definition.tables:
            return load(*self._place(source, given.indices))
        return self._read(source.name, self._lane)

    def _store(self, given: Any) -> Statement:
        buffer, index = self._place(given.buffer, given.indices)
        return store(buffer, given.value, index)

    def _call(self, call: Any) -> Expr:
        name = call.args[0].value if call.op.name == "tirx.call_extern" else ""
        if not name.startswith(ATOMIC):
            return call
        return self._nest.atomic(name.removeprefix(ATOMIC), *list(call.args)[1:])

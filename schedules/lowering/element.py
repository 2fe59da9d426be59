"""The statements of one element, or of a vector of them, with each stage in a local."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from akg_compare.te.routines import ATOMIC, RUN_START, UNIFORM
from akg_compare.tir.buffers import Buffer, load, store
from akg_compare.tir.expressions import ZERO, Expr, all_of, int64, substitute
from akg_compare.tir.statements import Statement, sequence, when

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

    def lowered(
        self, given: Sequence[Statement], write: Write, unread: Counter[Buffer]
    ) -> Statement:
        """`unread` counts the loads of each stage, so that its local is free after the last."""
        statements = []
        for each in given:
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
        written = dict.fromkeys(each.buffer for each in all_of(body, tirx.BufferStore))
        for buffer in (each for each in written if each.name not in self._nest.definition.tables):
            size = 1 if buffer.name.startswith(UNIFORM) else self._lanes
            self._held[buffer] = self._nest.borrow(str(buffer.dtype), size)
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
            if step.buffer.name == RUN_START and self._lanes > 1:
                return store(self._held[step.buffer], self._run_start(self._mapped(step.value)))
            is_uniform = not self._varies(step.buffer)
            return self._mapped(step) if is_uniform else self._in_lanes(self._mapped(step))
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

    def _run_start(self, index: Expr) -> Expr:
        """Where the index's step is known, LLVM settles this test."""
        own = [substitute(index, {self._lane: int64(n)}) for n in range(self._lanes)]
        is_run = tirx.all(self._lanes <= 32, *(each == own[0] + n for n, each in enumerate(own)))
        return tirx.Select(is_run, own[0], int64(-1))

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

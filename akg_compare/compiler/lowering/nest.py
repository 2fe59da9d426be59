"""Reads a scheduled function back as loops around one element, for a target to lower.

TVM's own lowering guards each element of a ragged tile, reduces through memory and needs its
runtime for threads. Ours shortens the tile's loops, reduces in registers and needs no runtime.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from akg_compare import dtypes
from akg_compare.te.broadcasting import size_of, unravel
from akg_compare.te.inlined.definition import ELEMENT, Definition
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.routines import ATOMIC, RUN_START, UNIFORM
from akg_compare.te.tir.buffers import Buffer, flat, load, local, pointer_type, store
from akg_compare.te.tir.expressions import ZERO, Expr, all_of, ceil_div, int64, smaller, substitute
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

Coordinates = tuple[Expr, ...]
# Given a buffer's name and a lane, these load an element and dispose of a result.
Read = Callable[[str, Expr], Expr]
Write = Callable[[str, Expr, Expr], Statement | None]


class Loop(NamedTuple):
    """A scheduled loop. A step of it moves `scale` along `axis`; a fused loop has no axis."""

    var: tirx.Var
    extent: Expr
    axis: int | None
    scale: Expr
    kind: tirx.ForKind
    thread: str | None
    annotations: dict[str, Expr]
    # What it stops at, if that is known only at the call. It is at most `extent`.
    limit: Expr = None


class Nest:
    """The loops of a kernel, its element's statements, and the buffers that lowering adds."""

    def __init__(self, sch: s_tir.Schedule, definition: Definition) -> None:
        element = sch.get_sblock(ELEMENT)
        block = sch.get(element)
        self.definition = definition
        self.origin: Coordinates = (ZERO,) * len(definition.extents)
        self.loops = _read_loops([sch.get(each) for each in sch.get_loops(element)])
        self.statements = tirx.stmt_list(block.body)
        self.locals: list[Buffer] = []
        # Stages take turns in locals, as LLVM needs time quadratic in the number of those.
        self.readings = Counter(each.source for each in all_of(block.body, ir.TensorLoad))
        self._spare: dict[tuple[str, int], list[Buffer]] = defaultdict(list)
        self._spilled = 0
        self.workspace_bytes = 0
        self.arrays = [flat(f"array{n}", dtype) for n, dtype in sorted(definition.slots.items())]
        # A target's atomic operation, given its name, an address and its values.
        self.atomic: Callable[..., Expr]

    @property
    def local_bytes(self) -> int:
        """The stack that it takes, if every stage were spilled."""
        sizes = (int(each.shape[0]) * each.dtype.bits // 8 + 64 for each in self.locals)
        return self._spilled + sum(sizes)

    def allocate(self, name: str, dtype: str, size: int = 1, scope: str = "local") -> Buffer:
        """Return a new buffer that lives as long as the kernel's call."""
        self.locals.append(local(f"{name}_{len(self.locals)}", dtype, size, scope))
        return self.locals[-1]

    def fetch(self, place: Memory, index: Expr) -> Expr:
        """Return an input's element, by its index."""
        return index if place.is_position else load(self.arrays[place.slot], index)

    def read(self, name: str, at: Coordinates) -> Expr:
        return self.fetch(self.definition.memory[name], self.definition.memory[name].index(at))

    def element(self, read: Read, write: Write, lanes: int = 1) -> Statement:
        """Return the element's statements."""
        return Element(self, read, lanes).lowered(write)

    def borrow(self, dtype: str, size: int) -> Buffer:
        """Return a local for a stage, until it is given back."""
        self._spilled += size * dtypes.itemsize(dtype)
        spare = self._spare[dtype, size]
        return spare.pop() if spare else self.allocate("stage", dtype, size)

    def give_back(self, buffer: Buffer) -> None:
        self._spare[str(buffer.dtype), int(buffer.shape[0])].append(buffer)

    def pointers(self) -> tuple[list[tirx.Var], list[Statement]]:
        """Return a parameter for each array, and what declares the arrays at those."""
        found = [tirx.Var(f"{each.name}_at", pointer_type(str(each.dtype))) for each in self.arrays]
        return found, [tirx.DeclBuffer(a, data=p) for a, p in zip(self.arrays, found, strict=True)]

    def array(self, name: str) -> Buffer:
        return self.arrays[self.definition.memory[name].slot]

    def over(
        self, loops: Sequence[Loop], at: Coordinates, act: Callable[[Coordinates], Statement]
    ) -> Statement:
        """Return these loops of a tile that starts at `at`, around a statement for each element."""
        if not loops:
            return act(at)
        loop, *inner = loops
        trips, unroll = self.trips(loop, at), loop.kind == tirx.ForKind.UNROLLED
        return repeat("k", trips, lambda n: self.over(inner, moved(at, loop, n), act), 0, unroll)

    def trips(self, loop: Loop, at: Coordinates) -> Expr:
        """Return how often a loop inside a tile runs from `at` before it leaves the tensor."""
        assert loop.axis is not None
        size = self.definition.extents[loop.axis]
        if isinstance(size, int) and size == loop.extent:
            return size
        most = loop.extent if loop.limit is None else loop.limit
        return smaller(most, ceil_div(int64(size) - at[loop.axis], loop.scale))


def _read_loops(scheduled: list[tirx.For]) -> list[Loop]:
    counters = [each.loop_var for each in scheduled]
    moves: dict[int, tuple[int | None, int]] = {}
    for axis, binding in enumerate(scheduled[-1].body.iter_values):
        scales = map(int, list(tvm.sym.detect_linear_equation(binding, counters))[:-1])
        moves |= {position: (axis, scale) for position, scale in enumerate(scales) if scale}
    loops = []
    for position, each in enumerate(scheduled):
        thread = None if each.thread_binding is None else str(each.thread_binding.thread_tag)
        move, annotations = moves.get(position, (None, 1)), dict(each.annotations)
        loops.append(
            Loop(each.loop_var, size_of(each.extent), *move, each.kind, thread, annotations)
        )
    return loops


def moved(at: Coordinates, loop: Loop, steps: Expr) -> Coordinates:
    """Return the coordinates after some steps of a loop."""
    return tuple(c + steps * loop.scale if axis == loop.axis else c for axis, c in enumerate(at))


def advanced(at: Coordinates, loops: Sequence[Loop], index: Expr) -> Coordinates:
    """Return the coordinates at the `index`-th pass of these nested loops."""
    for loop, counter in zip(loops, unravel(index, [loop.extent for loop in loops]), strict=True):
        at = moved(at, loop, counter)
    return at


class Element:
    """One element or a vector of them, with each stage in a local and all lanes in step."""

    def __init__(self, nest: Nest, read: Read, lanes: int) -> None:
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

    def _in_lanes(
        self, statement: Statement, kind: tirx.ForKind = tirx.ForKind.VECTORIZED
    ) -> Statement:
        if self._lanes == 1:
            return statement
        return tirx.For(self._lane, ZERO, int64(self._lanes), kind, statement)

    def _index(self, stage: Buffer) -> Expr:
        return self._lane if self._varies(stage) else ZERO

    def _mapped(self, node: ir.Node) -> ir.Node:
        steps = (ir.TensorLoad, self._load), (tirx.BufferStore, self._store), (ir.Call, self._call)
        return tvm_ffi.structural_map(node, list(steps))

    def _place(self, buffer: Buffer, indices: Sequence[Expr]) -> tuple[Buffer, Expr]:
        if buffer in self._held:
            return self._held[buffer], self._index(buffer)
        table = self._nest.definition.tables[buffer.name]
        return self._nest.arrays[table.slot], indices[0] if self._is_dense else table.index(indices)

    def _load(self, given: ir.TensorLoad) -> Expr:
        self._sources.append(source := given.source)
        if source in self._held or source.name in self._nest.definition.tables:
            return load(*self._place(source, given.indices))
        return self._read(source.name, self._lane)

    def _store(self, given: tirx.BufferStore) -> Statement:
        buffer, index = self._place(given.buffer, given.indices)
        return store(buffer, given.value, index)

    def _call(self, call: ir.Call) -> Expr:
        name = call.args[0].value if call.op.name == "tirx.call_extern" else ""
        if not name.startswith(ATOMIC):
            return call
        return self._nest.atomic(name.removeprefix(ATOMIC), *list(call.args)[1:])

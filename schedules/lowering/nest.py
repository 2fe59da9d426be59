"""Reads a scheduled function back as loops around one element, for a target to lower.

TVM's own lowering guards each element of a ragged tile, reduces through memory and needs its
runtime for threads. Ours shortens the tile's loops, reduces in registers and needs no runtime.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import ir, tirx

from akg_compare.schedules.buffers import Buffer, flat, local, pointer_type
from akg_compare.schedules.definition import ELEMENT, Definition
from akg_compare.schedules.expressions import ZERO, Expr, all_of, ceil_div, int64, smaller
from akg_compare.schedules.statements import Statement, sequence

Coordinates = tuple[Expr, ...]
_Read = Callable[[str, Expr], Expr]
_Write = Callable[[str, Expr, Expr], Statement | None]


class Loop(NamedTuple):
    """A scheduled loop. A step of it moves `scale` along `axis`; a fused loop has no axis."""

    var: Any
    extent: Any
    axis: int | None
    scale: Any
    kind: Any
    thread: str | None
    annotations: dict[str, Any]
    # What it stops at, if that is known only at the call. It is at most `extent`.
    limit: Any = None


class Nest:
    """The loops of a kernel, its element's statements, and the buffers that lowering adds."""

    def __init__(self, definition: Definition, loops: list[Loop], block: Any) -> None:
        self.definition = definition
        self.loops = loops
        self._statements = tirx.stmt_list(block.body)
        self.locals: list[Buffer] = []
        # Stages take turns in locals, as LLVM needs time quadratic in the number of those.
        self._readings = Counter(each.source for each in all_of(block.body, ir.TensorLoad))
        self._spare: dict[tuple[str, int], list[Buffer]] = defaultdict(list)
        self._spilled = 0
        dtypes = {place.slot: place.dtype for place in definition.memory.values()}
        self.arrays = [flat(f"array{slot}", dtypes[slot]) for slot in sorted(dtypes)]

    @classmethod
    def of(cls, sch: Any, definition: Definition) -> Nest:
        """Read the element block's nest from a schedule."""
        scheduled = [sch.get(each) for each in sch.get_loops(sch.get_sblock(ELEMENT))]
        realize = scheduled[-1].body
        counters = [each.loop_var for each in scheduled]
        moves: dict[int, tuple[int | None, int]] = {}
        for axis, binding in enumerate(realize.iter_values):
            terms = list(tvm.sym.detect_linear_equation(binding, counters))
            for position, scale in enumerate(terms[:-1]):
                if int(scale):
                    moves[position] = (axis, int(scale))
        loops = []
        for position, each in enumerate(scheduled):
            extent = int(each.extent) if isinstance(each.extent, tirx.IntImm) else each.extent
            thread = None if each.thread_binding is None else str(each.thread_binding.thread_tag)
            move, annotations = moves.get(position, (None, 1)), dict(each.annotations)
            loops.append(Loop(each.loop_var, extent, *move, each.kind, thread, annotations))
        return cls(definition, loops, realize.block)

    @property
    def local_bytes(self) -> int:
        """The stack that it takes, if every stage were spilled."""
        sizes = (int(each.shape[0]) * each.dtype.bits // 8 + 64 for each in self.locals)
        return self._spilled + sum(sizes)

    def allocate(self, name: str, dtype: str, size: int = 1, scope: str = "local") -> Buffer:
        """Return a new buffer that lives as long as the kernel's call."""
        self.locals.append(local(f"{name}_{len(self.locals)}", dtype, size, scope))
        return self.locals[-1]

    def element(self, read: _Read, write: _Write, lanes: int = 1) -> Statement:
        """Return the element's statements. The callbacks take a buffer's name and the lane."""
        held: dict[Buffer, Buffer] = {}
        unread = self._readings.copy()
        sources: list[Buffer] = []
        lane, statements = tirx.Var("lane", "int64") if lanes > 1 else ZERO, []

        def index(buffer: Buffer) -> list[Expr]:
            return [lane if int(buffer.shape[0]) > 1 else ZERO]

        def reread(load: Any) -> Expr:
            sources.append(source := load.source)
            if source not in held:
                return read(source.name, lane)
            return tirx.BufferLoad(held[source], index(held[source]))

        for each in self._statements:
            sources.clear()
            stage, value = each.buffer, tvm_ffi.structural_map(each.value, (ir.TensorLoad, reread))
            # What comes from scalars alone stays a scalar.
            size = max((int(held[n].shape[0]) if n in held else lanes for n in sources), default=1)
            if stage.name in self.definition.sinks:
                size, written = lanes, sequence(write(stage.name, lane, value))
            else:
                dtype = str(stage.dtype)
                spare = self._spare[dtype, size]
                held[stage] = spare.pop() if spare else self.allocate("stage", dtype, size)
                written = tirx.BufferStore(held[stage], value, index(held[stage]))
                self._spilled += size * stage.dtype.bits // 8
            if size > 1:
                written = tirx.For(lane, ZERO, int64(size), tirx.ForKind.VECTORIZED, written)
            statements.append(written)
            for source in sources:
                unread[source] -= 1
                if source in held and not unread[source]:
                    self._spare[str(source.dtype), int(held[source].shape[0])].append(held[source])
        return sequence(*statements)

    def pointers(self) -> tuple[list[Any], list[Statement]]:
        """Return a parameter for each array, and what declares the arrays at those."""
        found = [tirx.Var(f"{each.name}_at", pointer_type(str(each.dtype))) for each in self.arrays]
        return found, [tirx.DeclBuffer(a, data=p) for a, p in zip(self.arrays, found, strict=True)]

    def reached_by(self, loops: Sequence[Loop]) -> Coordinates:
        """Return the coordinates that these loops' counters lead to."""
        at: Coordinates = (ZERO,) * len(self.definition.extents)
        for loop in loops:
            at = moved(at, loop, loop.var)
        return at

    def trips(self, loop: Loop, at: Coordinates) -> Any:
        """Return how often a loop inside a tile runs from `at` before it leaves the tensor."""
        assert loop.axis is not None
        size = self.definition.extents[loop.axis]
        if isinstance(size, int) and size == loop.extent:
            return size
        most = loop.extent if loop.limit is None else loop.limit
        return smaller(most, ceil_div(int64(size) - at[loop.axis], loop.scale))


def moved(at: Coordinates, loop: Loop, steps: Expr) -> Coordinates:
    """Return the coordinates after some steps of a loop."""
    return tuple(c + steps * loop.scale if axis == loop.axis else c for axis, c in enumerate(at))


def counters_at(index: Expr, loops: Sequence[Loop]) -> list[tuple[Loop, Expr]]:
    """Return each of these nested loops with its counter at their `index`-th pass."""
    return list(zip(loops, unravel(index, [loop.extent for loop in loops]), strict=True))


def bind(loops: Sequence[Loop], index: Expr) -> Statement:
    """Give nested loops' variables the values of their `index`-th pass."""
    return sequence(*(tirx.Bind(loop.var, counter) for loop, counter in counters_at(index, loops)))


def unravel(index: Expr, extents: Sequence[Any]) -> list[Expr]:
    """Return the counters of nested loops at their `index`-th pass."""
    counters = []
    for extent in extents[:0:-1]:
        counters.append(tirx.truncmod(index, int64(extent)))
        index = tirx.truncdiv(index, int64(extent))
    return [index, *counters[::-1]][: len(extents)]

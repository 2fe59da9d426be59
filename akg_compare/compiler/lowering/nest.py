"""Reads a scheduled function back as loops around one element, for a target to lower.

TVM's own lowering guards each element of a ragged tile, reduces through memory and needs its
runtime for threads. Ours shortens the tile's loops, reduces in registers and needs no runtime.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import ir, s_tir, tirx

from akg_compare import dtypes
from akg_compare.compiler.lowering.element import Element, Read, Write
from akg_compare.te.broadcasting import size_of
from akg_compare.te.inlined.definition import ELEMENT, Definition
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.tir.buffers import Buffer, flat, load, local, pointer_type
from akg_compare.te.tir.expressions import ZERO, Expr, all_of, ceil_div, int64, smaller
from akg_compare.te.tir.statements import Statement, sequence

Coordinates = tuple[Expr, ...]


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

    def __init__(self, sch: s_tir.Schedule, definition: Definition) -> None:
        element = sch.get_sblock(ELEMENT)
        block = sch.get(element)
        self.definition = definition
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
        """Return the element's statements. The callbacks take a buffer's name and the lane."""
        return Element(self, read, lanes).lowered(write)

    def borrow(self, dtype: str, size: int) -> Buffer:
        """Return a local for a stage, until it is given back."""
        self._spilled += size * dtypes.itemsize(dtype)
        spare = self._spare[dtype, size]
        return spare.pop() if spare else self.allocate("stage", dtype, size)

    def give_back(self, buffer: Buffer) -> None:
        self._spare[str(buffer.dtype), int(buffer.shape[0])].append(buffer)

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

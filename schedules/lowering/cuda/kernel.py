"""Lowers a scheduled nest to a kernel whose parameters are its frame, then the number of blocks."""

import math
from collections.abc import Callable
from typing import Any

from tvm import ir, tirx

from akg_compare.ir.reductions import Form
from akg_compare.schedules.lowering.cuda import atomics
from akg_compare.schedules.lowering.cuda.folding import Folded
from akg_compare.schedules.lowering.cuda.groups import FlatGroup, Group
from akg_compare.schedules.lowering.cuda.scattering import Bins, Kept, Ranks, Rows
from akg_compare.schedules.lowering.cuda.sinks import Block, Sink, Store, reducing
from akg_compare.schedules.lowering.nest import Coordinates, Nest, bind, moved
from akg_compare.schedules.lowering.parts import Parts
from akg_compare.schedules.reducers import Reducer
from akg_compare.tir.buffers import Buffer, address, load
from akg_compare.tir.expressions import ZERO, Expr, int64, product
from akg_compare.tir.statements import Statement, repeat, sequence, unrolled, when

_DEVICE_KERNEL = 2


def lower(nest: Nest, _is_inlined: bool) -> Any:
    """Return the kernel's PrimFunc, in TIR that TVM's CUDA code generator takes as it is."""
    blocks = tirx.Var("blocks", "int64")
    nest.atomic, lowering = atomics.apply, _Lowering(nest, blocks)
    work = lowering.kernel()
    pointers, views = nest.pointers()
    body = sequence(*views, *map(tirx.AllocBuffer, nest.locals), work)
    launch = (
        ("threadIdx.x", lowering.block.thread, int64(lowering.block.threads)),
        ("blockIdx.x", lowering.number, blocks),
    )
    for tag, var, extent in launch:
        axis = tirx.IterVar(ir.Range(ZERO, extent), var, 1, tag)
        body = tirx.AttrStmt(axis, "thread_extent", extent, body)
    kernel = tirx.PrimFunc([*pointers, *nest.definition.parameters, blocks], body, ir.TupleType([]))
    tags = [tag for tag, _, _ in launch]
    return kernel.with_attr({"calling_conv": _DEVICE_KERNEL, "tirx.kernel_launch_params": tags})


class _Lowering:
    def __init__(self, nest: Nest, blocks: Expr) -> None:
        self.nest = nest
        border = 1 + [loop.thread for loop in nest.loops].index("blockIdx.x")
        self.tiles, inside = nest.loops[:border], nest.loops[border:]
        self.threads = [loop for loop in inside if loop.thread]
        self.serial = [loop for loop in inside if loop.kind == tirx.ForKind.SERIAL]
        group = [loop for loop in inside if loop.kind == tirx.ForKind.UNROLLED]
        self.number = tirx.Var("block", "int64")
        threads = math.prod(loop.extent for loop in self.threads)
        self.block = Block(nest, tirx.Var("thread", "int64"), threads, group, blocks)
        self.sinks = _sinks(self.block)
        self.is_flat = len(nest.loops) == 3
        self.registers = {
            place.slot: nest.allocate("operand", place.dtype, self.block.lanes * place.width)
            for place in nest.definition.inputs.values()
            if not place.part
        }

    def kernel(self) -> Statement:
        """Return a block's work: every `blocks`-th tile, so that any grid covers the tensor."""
        starts = [sink.start_kernel() for sink in self.sinks.values()]
        work = self._parts() if self.nest.definition.folds else self._tiles()
        ends = [sink.end_kernel() for sink in self.sinks.values()]
        return sequence(bind(self.threads, self.block.thread), *starts, work, *ends)

    def _turns(self, count: Expr, take: Callable[[Expr, Expr], Statement]) -> Statement:
        def one(turn: Expr) -> Statement:
            # Working out the number of turns would cost every thread a division.
            number = self.number + turn * self.block.blocks
            return sequence(_stop_if(number >= count), take(turn, number))

        return repeat("turn", count, one)

    def _tiles(self) -> Statement:
        def take(turn: Expr, tile: Expr) -> Statement:
            return sequence(self._stop_early(turn, tile), bind(self.tiles, tile), self._tile(tile))

        return self._turns(product(loop.extent for loop in self.tiles), take)

    def _parts(self) -> Statement:
        parts, kept = Parts(self.nest, self.tiles), self.nest.definition.kept_axes
        folded = [sink for sink in self.sinks.values() if isinstance(sink, Folded)]
        at = self.nest.reached_by([n for n in self.tiles + self.threads if n.axis in kept])

        def take(_: Expr, number: Expr) -> Statement:
            unit = parts.unit(number)

            def tile(step: Expr) -> Statement:
                return sequence(bind(parts.swept, step), self._tile(unit.kept * parts.steps + step))

            starts = [sink.start_unit() for sink in folded]
            ends = [sink.end_unit(parts, unit, at, self.threads) for sink in folded]
            tiles = repeat("step", unit.end, tile, unit.first)
            return sequence(bind(parts.kept, unit.kept), *starts, tiles, *ends)

        def merge(index: Expr) -> Statement:
            return parts.merged(index, lambda board, n: atomics.read(address(board, n), "int64"))

        merged = self.block.if_last(parts.board, ZERO, self.block.shared_out(parts.results, merge))
        return sequence(
            parts.setup(), self._turns(parts.units, take), when(parts.count > 1, merged)
        )

    def _stop_early(self, turn: Expr, tile: Expr) -> Statement | None:
        """Look at the flags on turns 0, 1, 2, 4, 8 and so on: all threads read the same bytes."""
        first = tile * self.block.threads * self.block.lanes if self.is_flat else None
        settled = [sink.is_settled(first) for sink in self.sinks.values()]
        if any(each is None for each in settled):
            return None
        return when(turn & (turn - 1) == 0, _stop_if(tirx.all(*settled)))

    def _tile(self, tile: Expr) -> Statement:
        at = self.nest.reached_by(self.tiles + self.threads)
        if self.serial:
            (loop,) = self.serial
            work = repeat("step", loop.extent, lambda n: self._group(tile, moved(at, loop, n)))
        else:
            work = self._group(tile, at)
        starts = [sink.start_tile() for sink in self.sinks.values()]
        return sequence(*starts, work, *(sink.end_tile(at) for sink in self.sinks.values()))

    def _group(self, tile: Expr, at: Coordinates) -> Statement:
        block, definition, sinks = self.block, self.nest.definition, self.sinks
        group = Group(self.nest, block.group, at)
        if self.is_flat:
            first = (tile * block.threads + block.thread) * block.lanes
            group = FlatGroup(self.nest, block.group, first)

        def element(lane: Expr) -> Statement:
            def read(name: str, _: Expr) -> Expr:
                place = definition.memory[name]
                return load(self.registers[place.slot], lane * place.width + place.part)

            return self.nest.element(read, lambda name, _, x: sinks[name].take(group, lane, x))

        slots = {name: place.slot for name, place in definition.inputs.items() if not place.part}
        statements = [
            *(group.move(name, self.registers[n], is_store=False) for name, n in slots.items()),
            *(sink.start_group(group) for sink in sinks.values()),
            unrolled("lane", group.size, element),
            *(sink.end_group(group) for sink in sinks.values()),
        ]
        return group.enter(sequence(*statements))


def _sinks(block: Block) -> dict[str, Sink]:
    """Return the sink of each buffer that the element writes."""
    definition, scatter = block.nest.definition, block.nest.definition.scatter
    rows = Rows(block, scatter) if scatter and scatter.row else None
    sinks: dict[str, Sink] = {}
    registers: dict[int, Buffer] = {}
    for name, sink in definition.sinks.items():
        place = definition.memory[name]
        if sink is None:
            if place.slot not in registers:
                size = block.lanes * place.width
                registers[place.slot] = block.nest.allocate("result", place.dtype, size)
            sinks[name] = Store(block, name, registers[place.slot])
        elif isinstance(sink, Reducer):
            sinks[name] = (reducing if sink.finish is None else Folded)(block, name, sink)
        elif rows:
            sinks[name] = Kept(block, name, rows, is_first=not sinks)
        elif sink.form is Form.BINS:
            sinks[name] = Bins(block, name, sink)
        else:
            # A set's routine writes it, and its sink takes nothing.
            sinks[name] = (Ranks if sink.form is Form.RANKS else Sink)(block, name)
    return sinks


def _stop_if(condition: Expr) -> Statement:
    return when(condition, tirx.Evaluate(tirx.break_loop()))

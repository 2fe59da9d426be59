"""Lowers a scheduled nest to a kernel whose parameters are its frame, then the number of blocks."""

import math
from typing import Any

from tvm import ir, tirx

from akg_compare.schedules.buffers import load
from akg_compare.schedules.expressions import ZERO, Expr, int64, product
from akg_compare.schedules.lowering.cuda.groups import FlatGroup, Group
from akg_compare.schedules.lowering.cuda.sinks import Block, Sink, sinks_of
from akg_compare.schedules.lowering.nest import Coordinates, Nest, bind, moved
from akg_compare.schedules.statements import Statement, repeat, sequence, unrolled, when

_DEVICE_KERNEL = 2


def lower(nest: Nest, _is_inlined: bool) -> Any:
    """Return the kernel's PrimFunc, in TIR that TVM's CUDA code generator takes as it is."""
    blocks = tirx.Var("blocks", "int64")
    lowering = _Lowering(nest)
    work = lowering.kernel(blocks)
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
    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        border = 1 + [loop.thread for loop in nest.loops].index("blockIdx.x")
        self.tiles, inside = nest.loops[:border], nest.loops[border:]
        self.threads = [loop for loop in inside if loop.thread]
        self.serial = [loop for loop in inside if loop.kind == tirx.ForKind.SERIAL]
        group = [loop for loop in inside if loop.kind == tirx.ForKind.UNROLLED]
        self.number = tirx.Var("block", "int64")
        threads = math.prod(loop.extent for loop in self.threads)
        self.block = Block(nest, tirx.Var("thread", "int64"), threads, group)
        self.sinks: dict[str, Sink] = sinks_of(self.block)
        self.registers = {
            place.slot: nest.allocate("operand", place.dtype, self.block.lanes * place.width)
            for place in nest.definition.inputs.values()
            if not place.part
        }

    def kernel(self, blocks: Expr) -> Statement:
        """Return a block's work: every `blocks`-th tile, so that any grid covers the tensor."""
        tiles = product(loop.extent for loop in self.tiles)

        def take(turn: Expr) -> Statement:
            # Working out the number of turns would cost every thread a division.
            tile = self.number + turn * blocks
            return sequence(_stop_if(tile >= tiles), self._stop_early(turn), self._tile(tile))

        starts = [sink.start_kernel() for sink in self.sinks.values()]
        turns = repeat("turn", tiles, take)
        ends = [sink.end_kernel() for sink in self.sinks.values()]
        return sequence(bind(self.threads, self.block.thread), *starts, turns, *ends)

    def _stop_early(self, turn: Expr) -> Statement | None:
        """Look at the flags on turns 0, 1, 2, 4, 8 and so on: all threads read the same bytes."""
        settled = [sink.is_settled() for sink in self.sinks.values()]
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
        ends = [sink.end_tile(at) for sink in self.sinks.values()]
        return sequence(bind(self.tiles, tile), *starts, work, *ends)

    def _group(self, tile: Expr, at: Coordinates) -> Statement:
        block, definition, sinks = self.block, self.nest.definition, self.sinks
        group = Group(self.nest, block.group, at)
        if len(self.nest.loops) == 3:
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


def _stop_if(condition: Expr) -> Statement:
    return when(condition, tirx.Evaluate(tirx.break_loop()))

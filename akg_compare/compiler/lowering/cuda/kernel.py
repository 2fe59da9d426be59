"""Lowers a scheduled nest to a kernel. Its parameters are its frame, any workspace, and the number
of blocks."""

import math
from collections.abc import Callable

from tvm import ir, tirx

from akg_compare.compiler.lowering import runs
from akg_compare.compiler.lowering.cuda import ranking, scanning, selecting, updating
from akg_compare.compiler.lowering.cuda.block import BARRIER, ThreadBlock, atomic
from akg_compare.compiler.lowering.cuda.counting import SharedBins, unless_counted
from akg_compare.compiler.lowering.cuda.groups import Odometer
from akg_compare.compiler.lowering.cuda.merging import Merger
from akg_compare.compiler.lowering.cuda.registers import Lanes, Registers
from akg_compare.compiler.lowering.cuda.sinks import GroupSink, PackedBits
from akg_compare.compiler.lowering.cuda.staging import staged_operands
from akg_compare.compiler.lowering.cuda.strips import Strip
from akg_compare.compiler.lowering.cuda.tables import Lookups
from akg_compare.compiler.lowering.cuda.tiles import Counters, Lets, Tiles, Tiling
from akg_compare.compiler.lowering.cuda.totals import PrunedTotal, totals_of
from akg_compare.compiler.lowering.nest import Nest
from akg_compare.errors import TraceError
from akg_compare.ir.reductions import Form
from akg_compare.te.broadcasting import unravel
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.tir.expressions import ZERO, Expr, int64
from akg_compare.te.tir.statements import Statement, sequence, when

_DEVICE_KERNEL = 2
_ATOMICS = {"or": "Or", "compare_and_swap": "CAS"}
# A kernel's parameters may take 4 KiB.
_MOST_PARAMETERS = 512


def lower(nest: Nest, _is_inlined: bool) -> tirx.PrimFunc:
    """Return the kernel as explicit loops."""
    threads = [loop.extent for loop in nest.loops if (loop.thread or "").startswith("threadIdx")]
    # Short rows may leave the last few threads idle.
    block = ThreadBlock(nest, 1 << (math.prod(threads) - 1).bit_length())
    nest.atomic = lambda name, *arguments: atomic(_ATOMICS[name], *arguments)
    scatter = nest.definition.scatter
    skeleton = SKELETONS.get(nest.definition.form)
    work = skeleton(block, scatter) if scatter and skeleton else tiled(block)
    pointers, views = nest.pointers()
    body = sequence(*views, *block.declarations, *map(tirx.AllocBuffer, nest.locals), work)
    launch = (
        ("threadIdx.x", block.thread, int64(block.threads)),
        ("blockIdx.x", block.number, block.blocks),
    )
    for tag, var, extent in launch:
        axis = tirx.IterVar(ir.Range(ZERO, extent), var, 1, tag)
        body = tirx.AttrStmt(axis, "thread_extent", extent, body)
    last = [block.workspace, block.blocks] if nest.workspace_bytes else [block.blocks]
    numbers = *nest.definition.parameters, *block.parameters
    kernel = tirx.PrimFunc([*pointers, *numbers, *last], body, ir.TupleType([]))
    if len(kernel.params) > _MOST_PARAMETERS:
        raise TraceError(
            f"a CUDA kernel takes {_MOST_PARAMETERS} pointers, scalars, sizes and strides, "
            f"and this one needs {len(kernel.params)}; split the function"
        )
    tags = [tag for tag, _, _ in launch]
    return kernel.with_attr({"calling_conv": _DEVICE_KERNEL, "tirx.kernel_launch_params": tags})


def tiled(block: ThreadBlock) -> Statement:
    """Return the work of a block whose loops are tiles of rows and columns."""
    tiling = Tiling.of(block.nest)
    work = _over_tiles(Tiles(block, tiling))
    if thin := tiling.for_thin_planes():
        is_thin, tiling = thin
        return when(is_thin, _over_tiles(Tiles(block, tiling)), work)
    return work


def _over_tiles(tiles: Tiles) -> Statement:
    block = tiles.block
    staged, totals = staged_operands(tiles), totals_of(tiles)
    sinks, registers = {**_sinks(tiles), **totals}, Registers(tiles, staged)
    results = [total.place for total in totals.values() if total.size > 1]
    lanes = Lanes(tiles, registers.in_memory, results)
    parts = Merger(tiles, lanes, list(totals.values())) if totals else None
    lookups = Lookups.of(tiles)

    def tile(counters: Counters, let: Lets) -> Statement:
        corner = tiles.corner(counters, let)
        fills = [BARRIER, *(each.fill(corner) for each in staged.values()), BARRIER]
        return sequence(
            *let.statements,
            parts and parts.stop_if_settled(corner, is_together=bool(staged)),
            *(fills if staged else ()),
            Strip(tiles, lanes, counters, lookups).walk(registers, sinks),
            parts and parts.raise_flags(),
            *(total.share() for total in totals.values() if isinstance(total, PrunedTotal)),
        )

    def alone(number: Expr) -> Statement:
        return tile(tiles.counters(tiles.kept, number, let := Lets(block.nest)), let)

    def counted_up() -> Statement:
        """Step the tile's coordinates with carries: a division costs too much for one square."""
        sizes, let = [side.tiles for side in tiles.kept], Lets(block.nest)
        odometer, step = Odometer(block.nest, sizes), unravel(block.blocks, sizes)
        counters = dict(zip((side.axes for side in tiles.kept), odometer.digits, strict=True))
        advance = odometer.add([let("digit", each) for each in step])
        work = block.turns(count, lambda _: sequence(tile(counters, Lets(block.nest)), advance))
        return sequence(*let.statements, odometer.set(unravel(block.number, sizes)), work)

    def unit(number: Expr) -> Statement:
        assert parts
        let = Lets(block.nest)
        result, part = let("result", number >> parts.bits), let("part", number & (parts.count - 1))
        kept = tiles.counters(tiles.kept, result, let)

        def swept(number: Expr) -> Statement:
            return tile(kept | tiles.counters(tiles.swept, number, own := Lets(block.nest)), own)

        count = tiles.count(tiles.swept)
        work = (
            block.strided("tile", part, count, parts.count, swept)
            if parts.may_split
            else swept(ZERO)
        )
        cleared = (total.clear() for total in totals.values())
        return sequence(*let.statements, *cleared, work, parts.finish(result, part, kept))

    count = tiles.count(tiles.kept)
    if parts:
        work = block.turns(count * parts.count, unit)
    else:
        work = counted_up() if staged else block.turns(count, alone)
    starts = [each.start_kernel() for each in (lookups, *sinks.values()) if each]
    ends = [sink.end_kernel() for sink in sinks.values()]
    return sequence(*tiles.let.statements, *starts, work, *ends)


def _sinks(tiles: Tiles) -> dict[str, GroupSink]:
    """Return the sink of each result that is neither stored nor a total."""
    sinks: dict[str, GroupSink] = {}
    for name, sink in tiles.block.nest.definition.sinks.items():
        if isinstance(sink, Reducer) and sink.bits:
            sinks[name] = PackedBits(tiles.block, name, sink)
        elif isinstance(sink, Scatter) and sink.form is Form.BINS:
            sinks[name] = SharedBins(tiles, name, sink)
    return sinks


# The work of a block for each form of result that `tiled` does not serve.
SKELETONS: dict[Form | None, Callable[[ThreadBlock, Scatter], Statement]] = {
    Form.BINS: lambda block, scatter: unless_counted(block, scatter, tiled(block)),
    Form.MARKS: selecting.marks,
    Form.SELECTION: selecting.selection,
    Form.RUNNING_COUNT: selecting.running_count,
    Form.SCAN: scanning.scan,
    Form.RUNS: lambda block, _: runs.tasks(block.nest, block.among_threads),
    Form.RANKED: ranking.ranked,
    Form.ATOMIC: updating.scatter_atomically,
}

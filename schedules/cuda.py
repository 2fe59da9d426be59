"""The CUDA schedule: which elements each block and thread takes.

A block takes a tile of rows and columns. Its threads walk down the rows or along the columns in
steps, and at each step a thread takes a group of elements, enough for 128-bit loads and stores.
The loops are: tiles, threads, a serial loop of batches, and an unrolled batch of groups.
`rule_for` picks a rule for each kind of loop. `choose` gives a number that can be tuned.
"""

import itertools
import math
from typing import NamedTuple

from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from akg_compare.ir.lookups import GUESSED_BINS
from akg_compare.ir.plan.digits import Shares
from akg_compare.ir.plan.launching import Launch
from akg_compare.ir.plan.scanning import RUN
from akg_compare.ir.plan.steps import MAX_ELEMENTS
from akg_compare.ir.reductions import TILE, Form
from akg_compare.schedules.choices import Choices, ScheduleRule
from akg_compare.te.inlined.definition import ELEMENT, Definition, Scatter
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.routines import UNIFORM, gathered
from akg_compare.te.tir.expressions import all_of

# Annotations of the loop over tiles. The first three hold the choices of those names.
VECTOR_BYTES, INTERLEAVE, BLOCKS = "akg.vector_bytes", "akg.interleave", "akg.blocks"
# The tile's shape is only the largest: a call shrinks it to fit its sizes. The value is how many
# threads a row keeps all the same.
FITTED = "akg.fitted"
# How many of the transposed operands go through shared memory.
STAGED = "akg.staged"
# The choices of those names: what a block keeps in shared memory of a histogram, and of tables.
SHARED_BINS, TABLE_BYTES = "akg.shared_bins", "akg.table_bytes"
# A thread takes neighbouring rows, and loads once those that the operands of a stencil share.
SHARES_ROWS = "akg.shares_rows"

# A fitted tile has at least this many steps, and a batch at most as many.
LEAST_STEPS = 4
# A thread's operands stay in registers, and its unrolled code must compile in reasonable time.
_REGISTERS, _UNROLLED_STATEMENTS, _MOST_IN_A_GROUP = 32, 1024, 64
# Of 48 KiB, a merge may take 16, and a tile's padding an eighth more than the tile.
_SHARED_BYTES = 28 << 10

# The choices that decide which thread takes which elements, beside `threads` and `interleave`.
_SHAPING = "lanes", "steps", "blocks", "team", "tile", "share_rows", "table_bytes"

# For each form that `flat` serves: the elements that a thread takes from a tile, the most that it
# loads at once by default, and the blocks.
_FLAT_THREADS = 256
_FLAT: dict[Form | None, tuple[int, int, int]] = {
    Form.MARKS: (TILE // _FLAT_THREADS, 32, 2048),
    Form.RUNNING_COUNT: (TILE // _FLAT_THREADS, 32, 2048),
    Form.SELECTION: (TILE // _FLAT_THREADS, 8, 2048),
    Form.SCAN: (RUN, RUN, 2048),
    # Each block ends by emptying its cache into the result.
    Form.ATOMIC: (4, 4, 1024),
}

# For a radix select: the keys that a thread holds, and the blocks that take turns at many lines.
_KEYS_AT_ONCE, _MOST_UNITS = 16, 1 << 16


class _Loops(NamedTuple):
    tiles: list[LoopRV]
    threads: list[LoopRV]
    batch: LoopRV
    # The step within a batch, the lane within a group, and any short axis under each lane.
    unrolled: list[LoopRV]
    annotations: dict[str, int]


def schedule(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Schedule the element block. Returns how to launch it; any number of blocks is correct."""
    if definition.form is Form.SET:
        # Each element has a loop of its own.
        choose.fix({"lanes": 1, "unroll": 1, "steps": LEAST_STEPS})
    if definition.adds_floats:
        # Fixed, so that float sums are reproducible.
        choose.fix(dict.fromkeys(_SHAPING))
        choose.fix({"threads": 256, "interleave": 0})
    if _is_in_order(definition):
        choose.fix({"interleave": 0})
    return rule_for(definition)(sch, definition, choose)


def rule_for(definition: Definition) -> ScheduleRule:
    """Return the first rule that suits the kernel's loops."""
    rank, short, kept = len(definition.extents), definition.short_axis, definition.kept_axes
    if definition.form in _FLAT:
        return flat
    if definition.form is Form.RUNS:
        return sorted_runs
    if definition.form is Form.RANKED:
        return radix_select
    if rank == 1 or _is_in_order(definition) or (rank == 2 and short and not kept):
        return one_row
    if _is_staged(definition) and not short:
        return transposed
    return reduction if kept else rows


def one_row(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Fuse all the axes into one."""
    return _Tiler(sch, definition, choose).along_one_row(_fused(sch))


def rows(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Walk down the rows, so that what they all read is loaded once."""
    loops = list(sch.get_loops(ELEMENT))
    if definition.short_axis:
        loops[-2:] = [sch.fuse(*loops[-2:])]
    return _Tiler(sch, definition, choose).down_rows(loops)


def reduction(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Walk along an axis that is reduced. A row gets from a few threads to several blocks."""
    tiler, loops = _Tiler(sch, definition, choose), list(sch.get_loops(ELEMENT))
    short = (loops.pop(),) if definition.short_axis else ()
    if len(loops) == 1:
        return tiler.along_one_row(*loops, *short)
    if len(loops) - 1 in definition.kept_axes:
        return tiler.down_rows(loops, *short, team=choose("team", 32, (8, 16, 32, 64, 128, 256)))
    lanes, unroll = tiler.batch(len(loops) - 1, short)
    shape = tiler.threads, lanes, unroll, tiler.steps(16)
    notes = {FITTED: choose("team", 4, (1, 2, 4, 8, 16, 32))}
    return tiler.tile(loops, short, False, shape, notes)


def transposed(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Take square tiles. Transposed operands go through shared memory, in their own order."""
    tiler, loops = _Tiler(sch, definition, choose), list(sch.get_loops(ELEMENT))
    room = _SHARED_BYTES - 4 * tiler.shared.get(SHARED_BINS, 0) - tiler.shared.get(TABLE_BYTES, 0)
    sizes = [place.itemsize * place.width for place in definition.transposed]
    side = choose("tile", 64 if max(sizes) > 1 else 128, (32, 64, 128))
    while side > 32 and side * side * sum(sizes) > room:
        side //= 2
    staged = sum(side * side * n <= room for n in itertools.accumulate(sizes))
    walks_rows = len(loops) - 2 not in definition.kept_axes
    lanes, unroll = tiler.batch(len(loops) - 1 - walks_rows, ())
    # The block's groups must span a side, and fit in the square.
    lanes = min(max(lanes, side // tiler.threads), side * side // tiler.threads)
    steps = side * side // (tiler.threads * lanes)
    if walks_rows:
        across = side // lanes
    else:
        across, steps = max(tiler.threads // side, 1), min(steps, side // lanes)
    # A batch may be twice as long here, since staged operands are loaded just before their use.
    shape = across, lanes, min(2 * unroll, steps), steps
    return tiler.tile(loops, (), walks_rows, shape, {STAGED: staged})


def flat(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Cut a selection, a scan or a scatter into tiles in C order. No choice reorders a scan.

    A thread's elements are a block apart, so that a warp's loads are coalesced.
    """
    (elements, unroll, blocks), threads = _FLAT[definition.form], _FLAT_THREADS
    # An operand with gaps has an address of its own for each element.
    registers = sum(_registers(n) + 2 * (not n.is_dense) for n in definition.inputs.values())
    unroll = _loaded_at_once(registers, len(sch.get(sch.get_sblock(ELEMENT)).alloc_buffers), unroll)
    choose.fix({"unroll": elements} if definition.form is Form.RUNNING_COUNT else {})
    unroll = choose("unroll", unroll, [n for n in (1, 2, 4, 8, 16, 32) if n <= elements])
    tile, batch, step, thread = sch.split(_fused(sch), [None, elements // unroll, unroll, threads])
    _bind(sch, _Loops([tile], [thread], batch, [step], {}))
    blocks = choose("blocks", blocks, (512, 1024, 2048, 4096, 16384))
    return Launch(elements * threads, blocks, threads, fills=[0] * len(definition.outputs))


def sorted_runs(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Give each run, or each stretch of a merge, to one thread. Small blocks spread them widely."""
    threads = choose("threads", 64, (32, 128, 256))
    block, thread = sch.split(_fused(sch), [None, threads])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    return Launch(threads, choose("blocks", 4096, (1024, 16384)), threads, fills=[0])


def radix_select(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Count the digits of each line's keys in shared memory.

    A call fits the shape to its sizes: a line gets from four threads to several blocks.
    """
    (reduced, listed, kept), loops = definition.ranked_axes, list(sch.get_loops(ELEMENT))
    streams = [n for n in definition.operands if not all(n.has_stride(a, 0) for a in reduced)]
    widest = max((place.itemsize * place.width for place in streams), default=4)
    registers, key = sum(_registers(n) * n.width for n in streams), next(iter(definition.sinks))
    # Few threads fit beside the histograms, so each may have twice the usual code.
    batch = _loaded_at_once(registers, _stages_of(sch, key) // 2, _KEYS_AT_ONCE)
    if reduced != (len(loops) - 1,):
        choose.fix({"lanes": min(batch, 4), "vector_bytes": None})
    lanes = choose("lanes", min(max(16 // widest, 4), batch), (1, 2, 4, 8))
    unroll = min(choose("unroll", max(batch // lanes, 1), (1, 2, 4)), _KEYS_AT_ONCE // lanes)
    choose.fix({} if listed else {"ranks": 1})
    choose.fix({} if kept and max(kept) > max(reduced, default=-1) else {"team": 1})
    shares = Shares(
        choose("threads", 512, (128, 256)),
        choose("elements", 32, (16, 64, 128)),
        choose("blocks", 512, (256, 1024, 2048)),
        choose("shared_bins", 8192, (4096,)),
        choose("ranks", 8, (1, 2, 4, 16)),
        # A row of neighbouring lines fills a burst of memory, and leaves each the most bins.
        choose("team", 16 if widest >= 4 else 32, (8, 16, 32)),
    )
    along = [loops[axis] for axis in reduced] or [sch.add_unit_loop(sch.get_sblock(ELEMENT))]
    outer = [loops[axis] for axis in (*kept, *listed)]
    if len(loops) > 1:
        sch.reorder(*outer, *along)
    walk = [None, shares.elements // (unroll * lanes), unroll, shares.threads, lanes]
    part, turn, step, x, lane = sch.split(sch.fuse(*along) if along[1:] else along[0], walk)
    _bind(sch, _Loops([*outer, part], [x], turn, [step, lane], {}))
    sch.annotate(part, SHARED_BINS, shares.bins)
    widths = choose.machine["vector_bytes"], (4, 8, 16)
    sch.annotate(part, VECTOR_BYTES, choose("vector_bytes", *widths))
    return Launch(0, _MOST_UNITS, shares.threads, fills=[0], shares=tuple(shares))


def _stages_of(sch: Schedule, sink: str) -> int:
    """Return how many of the element's stages one sink needs, which come before it."""
    stores = all_of(sch.get(sch.get_sblock(ELEMENT)).body, tirx.BufferStore)
    return [each.buffer.name for each in stores].index(sink)


def _loaded_at_once(registers: int, statements: int, most: int) -> int:
    """Return how many elements a thread loads before it uses any, if each takes so much."""
    while most > 1 and (
        most * registers > _REGISTERS or most * statements > _UNROLLED_STATEMENTS // 4
    ):
        most //= 2
    return most


def _fused(sch: Schedule) -> LoopRV:
    loops = sch.get_loops(ELEMENT)
    return sch.fuse(*loops) if len(loops) > 1 else loops[0]


def _bind(sch: Schedule, nest: _Loops) -> None:
    sch.reorder(*nest.tiles, *nest.threads, nest.batch, *nest.unrolled)
    # Lowering collapses the loops around the block's one into it, and so with the threads' loops.
    sch.bind(nest.tiles[-1], "blockIdx.x")
    for loop, axis in zip(nest.threads[::-1], "xy", strict=False):
        sch.bind(loop, f"threadIdx.{axis}")
    for loop in nest.unrolled:
        sch.unroll(loop)


class _Tiler:
    """What the rules share: choosing a tile's shape, splitting the loops and binding them."""

    def __init__(self, sch: Schedule, definition: Definition, choose: Choices) -> None:
        self.sch, self.definition, self.choose = sch, definition, choose
        # With fewer threads to a square tile, each has more loads in flight.
        usual = choose.machine["threads"] // (2 if _is_staged(definition) else 1)
        self.threads = choose("threads", usual, (64, 128, 256, 512))
        # The shared memory for bins and tables. A call whose own need more uses global memory.
        self.shared = {}
        if definition.form is Form.BINS:
            # A speculative count needs no more, and transposed operands need the rest.
            most = GUESSED_BINS * (1 if definition.reducers or definition.transposed else 2)
            self.shared[SHARED_BINS] = choose("shared_bins", most, (GUESSED_BINS,))
        if gathered(sch.get(sch.get_sblock(ELEMENT)).body):
            self.shared[TABLE_BYTES] = choose("table_bytes", 8192, (0, 2048))

    def along_one_row(self, row: LoopRV, *short: LoopRV) -> Launch:
        """Take groups that are a block apart, so that a warp's loads are coalesced."""
        definition, across = self.definition, self.threads
        is_fused = len(definition.extents) > 1 and not short
        has_short_rows = is_fused and len(definition.extents) == 2 and definition.short_axis
        if has_short_rows:
            # Each step then brings a lane to the same column.
            across -= across % math.lcm(definition.extents[-1], 2)
        is_kept = 0 in definition.kept_axes
        if is_kept or (is_fused and not has_short_rows):
            self.choose.fix({"unroll": 1})
        lanes, unroll = self.batch(0, short)
        # Steps share the cost of a merge, or of finding coordinates.
        is_fitted = (is_fused or definition.has_totals) and not is_kept
        steps = self.steps(16) if is_fitted else unroll
        tile, batch, step, x, lane = self.sch.split(
            row, [None, steps // unroll, unroll, across, lanes]
        )
        notes = {FITTED: across} if is_fitted else {}
        return self._launch(_Loops([tile], [x], batch, [step, lane, *short], notes))

    def down_rows(self, loops: list[LoopRV], *short: LoopRV, team: int = 0) -> Launch:
        """Let each thread keep its columns, and so what it has loaded or added up of them."""
        walked = len(loops) - 2
        is_stencil = self.definition.shifts and not self.definition.short_axis
        shares = self.choose("share_rows", 1, (0, 1)) if is_stencil else 0
        if walked in self.definition.kept_axes:
            # A thread's totals are for one row.
            self.choose.fix({"unroll": 1, "steps": 1})
        lanes, unroll = self.batch(walked, short, shares)
        steps = self.steps(64 if _held(self.definition, walked) else 16)
        across = min(team or self.threads, self.threads)
        notes = {FITTED: across, SHARES_ROWS: shares}
        return self.tile(loops, short, True, (across, lanes, unroll, steps), notes)

    def tile(
        self,
        loops: list[LoopRV],
        short: tuple[LoopRV, ...],
        walks_rows: bool,
        shape: tuple[int, int, int, int],
        notes: dict[str, int],
    ) -> Launch:
        (*outer, row, column), (across, lanes, unroll, steps) = loops, shape
        walk = [steps // unroll, unroll]
        down, along = (walk, []) if walks_rows else ([], walk)
        if notes.get(SHARES_ROWS):
            row_tile, y, *rows = self.sch.split(row, [None, self.threads // across, *down])
        else:
            row_tile, *rows, y = self.sch.split(row, [None, *down, self.threads // across])
        column_tile, *columns, x, lane = self.sch.split(column, [None, *along, across, lanes])
        batch, step = rows or columns
        tiles = [*outer, row_tile, column_tile]
        return self._launch(_Loops(tiles, [y, x], batch, [step, lane, *short], notes))

    def steps(self, default: int) -> int:
        # Between tiles, a warp shares its maximum so far, and skips keys whose bound is lower.
        default = 8 if _has_ceiling(self.definition) else default
        return self.choose("steps", default, (LEAST_STEPS, 8, 16, 32, 64))

    def batch(self, walked: int, short: tuple[LoopRV, ...], shares: int = 0) -> tuple[int, int]:
        """Return the lanes of a group, and how many groups are loaded before any is used."""
        definition, depth = self.definition, self.definition.extents[-1] if short else 1
        axis = -2 if short else -1
        varying = [place for place in definition.moved.values() if not place.has_stride(axis, 0)]
        held = [place for place in varying if place in _held(definition, walked)]
        streams = [place for place in varying if place not in held]
        loads = sum(_registers(place) for place in streams if place in definition.inputs.values())
        # Of the rows that are shared, a batch loads only the few beyond its own.
        shifted = [n for n in streams if shares and n.slot in (s.slot for s in definition.shifts)]
        beyond = sum(map(_registers, shifted))
        stages = self.sch.get(self.sch.get_sblock(ELEMENT)).alloc_buffers
        statements = sum(not each.name.startswith(UNIFORM) for each in stages) * depth
        # One load or store of the widest stream is 128 bits.
        widest = max((place.itemsize * place.width for place in streams), default=1)
        lanes = max(16 // math.gcd(16, widest * depth), 4 if depth < 4 else 1)
        lanes = max(lanes, 8) if short and depth == 2 else lanes
        registers = loads * depth + sum(map(_registers, held))
        while lanes > 1 and (
            2 * lanes * statements > _UNROLLED_STATEMENTS or lanes * registers > 2 * _REGISTERS
        ):
            lanes //= 2
        lanes = self.choose("lanes", lanes, (1, 2, 4, 8, 16))
        while lanes * depth > _MOST_IN_A_GROUP:
            lanes //= 2
        # A thread packs whole bytes.
        lanes = max(lanes, 8) if definition.packs_bits else lanes
        # Long code is worth its registers only where it keeps loads in flight.
        unroll, most = LEAST_STEPS, _UNROLLED_STATEMENTS // (1 if loads else 2)
        while unroll > 1 and (
            lanes * depth * (unroll * max(loads - beyond, 1) + beyond) > _REGISTERS
            or unroll * lanes * statements > most
        ):
            unroll //= 2
        return lanes, self.choose("unroll", unroll, (1, 2, LEAST_STEPS))

    def _launch(self, nest: _Loops) -> Launch:
        sch, definition, choose = self.sch, self.definition, self.choose
        _bind(sch, nest)
        notes = nest.annotations | self.shared
        blocks = _blocks(definition, has_setup=bool(notes))
        notes[VECTOR_BYTES] = choose("vector_bytes", choose.machine["vector_bytes"], (4, 8, 16))
        notes[INTERLEAVE] = choose("interleave", 1, (0, 1))
        notes[BLOCKS] = choose("blocks", blocks, (256, 512, 1024, 2048, 4096, 8192))
        is_whole = definition.form is Form.BINS or (
            definition.has_totals and not definition.kept_axes
        )
        most_blocks = notes[BLOCKS] * (1 if is_whole else 2)
        for name, value in notes.items():
            sch.annotate(nest.tiles[-1], name, value)

        def size(*loops: LoopRV) -> int:
            return math.prod(int(sch.get(loop).extent) for loop in loops)

        threads, steps = size(*nest.threads), size(nest.batch, nest.unrolled[0])
        least = min(steps, LEAST_STEPS) if FITTED in notes else steps
        forms = [sink.form if isinstance(sink, Scatter) else None for sink in definition.outputs]
        fills = [MAX_ELEMENTS * (form in (Form.BINS, Form.SET)) for form in forms]
        grain = threads * least * size(*nest.unrolled[1:])
        threads = 1 << (threads - 1).bit_length()
        return Launch(grain, most_blocks, threads, fills=fills, own_bins=GUESSED_BINS)


def _blocks(definition: Definition, has_setup: bool) -> int:
    if definition.form is Form.BINS or _has_ceiling(definition):
        # Each block of a histogram adds all its bins to the grid's. A maximum takes time to rise.
        return 1024
    if stops_early(definition):
        # They should all be running when one of them finds the answer.
        return 512
    # With nothing to set up or merge, small blocks leave the least of the card idle at the end.
    return 2048 if has_setup or definition.reducers else 4096


def _held(definition: Definition, walked: int) -> list[Memory]:
    """Return the operands that are the same at each step, and differ between lanes."""
    inputs = (place for place in definition.inputs.values() if not place.is_position)
    return [n for n in inputs if n.has_stride(walked, 0) and not n.has_stride(-1, 0)]


def stops_early(definition: Definition) -> bool:
    """Say whether each result is one number, which an element can settle before the end."""
    stopping = [each for each in definition.reducers.values() if each.stops_early]
    is_in_order = all(each.bound.is_dense for each in stopping if each.bound)
    return len(stopping) == len(definition.sinks) and is_in_order and not definition.kept_axes


def _has_ceiling(definition: Definition) -> bool:
    return any(reducer.is_ceiling for reducer in definition.reducers.values())


def _registers(place: Memory) -> int:
    return max(place.itemsize // 4, 1)


def _is_in_order(definition: Definition) -> bool:
    return definition.packs_bits or definition.form not in (None, Form.BINS)


def _is_staged(definition: Definition) -> bool:
    rank = len(definition.extents)
    return bool(definition.transposed) and not {rank - 2, rank - 1} <= {*definition.kept_axes}

"""The CPU schedule: tiles that threads share out, around a vectorised run of elements.

`rule_for` picks a rule for each kind of loop. A rule tiles with TVM's primitives, and annotates
what those cannot say. `choose(name, default, offered)` gives a number that can be tuned.
The axes arrive in memory order. Of the last two, the outer is the row and the inner the column.
"""

from collections.abc import Collection

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV

from akg_compare.ir.plan.launching import Launch
from akg_compare.ir.plan.scanning import TILE_COLUMNS, TILE_LENGTH, TILE_ROWS
from akg_compare.ir.plan.steps import MAX_ELEMENTS
from akg_compare.ir.reductions import Form
from akg_compare.schedules.choices import Choices, ScheduleRule
from akg_compare.te.inlined.definition import ELEMENT, Definition, Scatter
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.inlined.reducers import Reducer

# On a loop and its child: copy these inputs into a contiguous tile first.
STAGE = "akg.stage"
# Beside that, for transposed inputs: how many columns ahead of the copy to read.
COLUMNS_AHEAD = "akg.columns_ahead"
# On a loop and its child: run the two as one.
FLATTEN = "akg.flatten"
# On the vectorised loop: the lanes of a vector, the vectors in a pass, and the bytes to read ahead.
LANES, UNROLL, PREFETCH = "akg.lanes", "akg.unroll", "akg.prefetch"
# On the innermost loop: the lanes of totals that take 64-bit arithmetic, and a loop of their own.
WIDE_LANES, FISSION = "akg.wide_lanes", "akg.fission"
# On the innermost loop: the bytes of a result from which it is stored past the caches.
STREAM_FROM = "akg.stream_from"
# On the loop over a tile's rows: take one row of more than a run, unless it has more than this.
ONE_ROW_UP_TO = "akg.one_row_up_to"
# On a selection's run: move whole vectors once one row in this many is kept.
DENSE_FROM = "akg.dense_from"
# On the run of a search for ranks: the longest line that is copied whole; the size of a sample, in
# sixteenths of the line's length to the power 2/3; half a bracket's width, in halves of a standard
# deviation; and the depth to which quickselect takes pivots from the keys.
COPIED_UP_TO, SAMPLE, MARGIN, PIVOTS = "akg.copied_up_to", "akg.sample", "akg.margin", "akg.pivots"

# Threads fold into a reduction's result of up to this many elements, so it is filled beforehand.
# A larger one has enough elements for each thread to own some.
SHARED_RESULT_ELEMENTS = 1 << 16

# Enough for a thread that starts late to leave most of its share to the others.
_MOST_TASKS = 512
# Fewer for a selection, since the last tile of each task has no room for whole vectors.
_MOST_SELECTING_TASKS = 128
_GRAINS = [size << 10 for size in (24, 48, 96, 192, 768, 4096, 1 << 20)]
_KIB, _MIB = 1 << 10, 1 << 20
_FEW_STAGES, _SEVERAL_STAGES, _MANY_STAGES = 6, 16, 48
_STAGES_PER_LOAD = 5
_SCAN_LANES = 8
# Staged tiles live on the stack, and should stay in the second-level cache.
_STAGING_BYTES = 512 * _KIB
# A broadcast row of up to this many elements stays in that cache with no tiles.
_CACHED_ROW = 1 << 16


def schedule(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Schedule the element block, and say how to launch it."""
    if definition.folds:
        # Fixed, so that float sums are reproducible on every processor.
        choose.fix({"run": None, "rows": None, "runs": None, "columns_first": 0, "in_order": 0})
        choose.machine |= {"square_rows": 64, "square_run": 256}
    if definition.adds_floats:
        is_narrow = _is_short_of_registers(definition) and definition.vector_bytes < 64
        choose.fix({"lanes": 8 if is_narrow else 16, "unroll": 1})
    return rule_for(definition)(sch, definition, choose)


def rule_for(definition: Definition) -> ScheduleRule:
    """Return the first rule that suits the kernel's loops."""
    if definition.form is Form.SELECTION:
        return selection
    if definition.form is Form.SCAN:
        return scan
    if definition.form is Form.RUNS:
        return sorted_runs
    if definition.form is Form.ORDERED:
        return serial
    if definition.form is Form.RANKED:
        return ranks
    if _can_flatten(definition):
        return short_rows
    reduces_rows = definition.kept_axes and not definition.keeps_column
    if reduces_rows and definition.short_axis and not definition.is_long:
        return short_reduction
    return transposed if definition.has_transposed else long_rows


def long_rows(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Cut rows into runs. A strided input that every row reads is copied once a tile."""
    *outer, column = sch.get_loops(ELEMENT)
    sums_columns, repeated = definition.keeps_column, definition.repeated_rows
    staged = {name: place for name, place in repeated.items() if not place.is_contiguous}
    if not (_suits_vectors(definition, staged) and _fit(staged, 8192)):
        staged = {}
    usual = 1024 if staged else 2048 if sums_columns else 4096
    run = choose("run", usual, (512, 1024, 2048, 4096, 8192))
    column_tile, column = sch.split(column, [None, run])
    if not outer:
        return _parallel(sch, definition, choose, [column_tile], [column])
    usual = 512 if sums_columns else 64 if staged else 8
    if sums_columns and definition.folds:
        # A part is whole tiles, and a unit's totals are on the stack.
        usual = 2 if len(outer) - 1 in definition.kept_axes else 64
    rows = choose("rows", usual, (1, 4, 8, 32, 128, 512, 2048))
    row_tile, row = sch.split(outer.pop(), [None, max(rows, 2)])
    if staged:
        sch.annotate(row, STAGE, " ".join(staged))
    elif not sums_columns and choose("in_order", choose.machine["in_order"], (0, 1)):
        sch.annotate(row, ONE_ROW_UP_TO, _CACHED_ROW if repeated else MAX_ELEMENTS)
    tiles = [*outer, row_tile, column_tile]
    return _parallel(sch, definition, choose, tiles, [row, column], staged)


def transposed(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Work in tiles that fit the cache, and transpose those of such inputs first."""
    *outer, row, column = sch.get_loops(ELEMENT)
    staged = {name: place for name, place in definition.inputs.items() if place.is_transposed}
    rows = choose("rows", choose.machine["square_rows"], (16, 32, 64, 128, 256, 512))
    run = choose("run", choose.machine["square_run"], (64, 128, 256, 512, 1024))
    while not _fit(staged, rows * run) and rows > 2:
        rows, run = (rows // 2, run) if rows >= run or run <= 64 else (rows, run // 2)
    row_tile, row = sch.split(row, [None, rows])
    column_tile, column = sch.split(column, [None, run])
    sch.annotate(row, STAGE, " ".join(staged))
    ahead = choose("columns_ahead", choose.machine["columns_ahead"], (8, 16, 32))
    sch.annotate(row, COLUMNS_AHEAD, ahead)
    tiles = [*outer, row_tile, column_tile]
    return _parallel(sch, definition, choose, tiles, [row, column], staged)


def short_rows(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Let vectors span short rows, such as pixels, with each broadcast input repeated to match."""
    *outer, row, column = sch.get_loops(ELEMENT)
    assert definition.short_axis
    staged = {n: place for n, place in definition.inputs.items() if not definition.spans_rows(n)}
    rows = choose("rows", 256 if definition.short_axis <= 4 else 64, (64, 128, 256, 512))
    row_bytes = definition.short_axis * sum(place.itemsize for place in staged.values())
    rows = max(2, min(rows, _STAGING_BYTES // max(row_bytes, 1)))
    runs = choose("runs", 128 if definition.kept_axes else 16, (2, 4, 16, 64, 128))
    row_tile, run, row = sch.split(row, [None, runs, rows])
    sch.annotate(row, FLATTEN, 1)
    sch.annotate(row, STAGE, " ".join(staged))
    return _parallel(sch, definition, choose, [*outer, row_tile], [run, row, column], staged)


def short_reduction(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Unroll a short axis that is reduced, so that each vector lane takes one row."""
    *outer, row, column = sch.get_loops(ELEMENT)
    row_tile, row = sch.split(row, [None, choose("rows", 4096, (512, 1024, 4096, 16384))])
    sch.unroll(column)
    return _parallel(sch, definition, choose, [*outer, row_tile], [row, column])


def selection(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Cut the mask's last axis into runs. The loops after it copy one row."""
    loops, row = list(sch.get_loops(ELEMENT)), definition.selected_row
    last = max(axis for axis in range(len(loops)) if not row.has_stride(axis, 0))
    within = loops[last + 1 :]
    is_short = len(within) == 1 and definition.short_axis and not definition.is_long
    usual = 8192 if not within else 2048 if is_short else 8
    length = choose("run", usual, (8, 64, 512, 2048, 8192, 32768))
    tile, run = sch.split(loops[last], [None, length])
    sch.parallel(tile)
    is_whole = all(n.has_stride(-1, 0) or n.has_stride(-1, 1) for n in definition.memory.values())
    if is_short and is_whole and not definition.tables:
        # Left to LLVM, a vector would span several rows, and gather each of their elements.
        sch.vectorize(within[0])
        sch.annotate(within[0], LANES, definition.short_axis)
    elif is_short:
        sch.unroll(within[0])
    if is_short or not within:
        sch.annotate(run, PREFETCH, choose("prefetch", 2048, (0, 512, 1024, 2048, 4096, 8192)))
    if not within and all(definition.memory[name].width == 1 for name in definition.sinks):
        sch.annotate(run, DENSE_FROM, choose("dense_from", 12, (0, 4, 8, 12, 24, 64)))
    grain = choose("grain", choose.machine["grain"], _GRAINS)
    return Launch(grain, _MOST_SELECTING_TASKS, fills=[0] * len(definition.outputs))


def scan(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Cut lines into tiles. A vector lies along a line on the last axis, and else across lines."""
    *tiles, column = sch.get_loops(ELEMENT)
    axis, machine = definition.scanned_axis, choose.machine
    usual = TILE_LENGTH if axis == len(tiles) else TILE_COLUMNS
    column_tile, *inside = sch.split(column, [None, definition.short_axis or usual])
    tiles.append(column_tile)
    if axis < len(tiles) - 1:
        row_tile, row = sch.split(tiles.pop(axis), [None, TILE_ROWS])
        tiles, inside = [*tiles, row_tile], [row, *inside]
    sch.reorder(*tiles, *inside)
    sch.parallel(tiles[-1])
    if not definition.short_axis or definition.short_axis >= _SCAN_LANES:
        sch.vectorize(inside[-1])
        hints = {LANES: _SCAN_LANES, UNROLL: 1, PREFETCH: max(machine["prefetch"], 2048)}
        for name, value in {**hints, STREAM_FROM: machine["stream_from"] * _MIB}.items():
            sch.annotate(inside[-1], name, value)
    return Launch(machine["grain"], _MOST_TASKS, fills=[0])


def serial(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Give every element of a scatter to one task, in C order."""
    tile, _ = sch.split(sch.get_loops(ELEMENT)[-1], [None, 1 << 16])
    sch.parallel(tile)
    return Launch(_GRAINS[-1], 1, fills=[0])


def ranks(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Cut each line into runs, whose keys are computed and then sifted while in the cache."""
    axes, loops = definition.ranked_axes, list(sch.get_loops(ELEMENT))
    along = loops.pop(axes.reduced[-1] if axes.reduced else -1)
    tile, run = sch.split(along, [None, choose("run", 256, (128, 256, 512, 1024))])
    sch.reorder(*loops, tile, run)
    sch.parallel(tile)
    sch.annotate(run, PREFETCH, choose("prefetch", 2048, (1024, 2048, 4096, 8192)))
    sch.annotate(run, COPIED_UP_TO, choose("copied_up_to", 8192, (0, 2048, 8192, 32768)))
    sch.annotate(run, SAMPLE, choose("sample", 4, (1, 2, 4, 8)))
    sch.annotate(run, MARGIN, choose("margin", 7, (0, 5, 6, 7, 8)))
    sch.annotate(run, PIVOTS, choose("pivots", 40, (0, 24, 40)))
    grain = choose("grain", choose.machine["grain"] // 2, _GRAINS)
    return Launch(grain, _MOST_TASKS, fills=[0] * len(definition.outputs))


def sorted_runs(sch: Schedule, definition: Definition, choose: Choices) -> Launch:
    """Share the runs among threads. Their steps are serial, so fewer bytes are worth one."""
    tile, _ = sch.split(sch.get_loops(ELEMENT)[0], [None, 1 << 16])
    sch.parallel(tile)
    return Launch(choose("grain", choose.machine["grain"] // 4, _GRAINS), _MOST_TASKS, fills=[0])


def _parallel(
    sch: Schedule,
    definition: Definition,
    choose: Choices,
    tiles: list[LoopRV],
    inside: list[LoopRV],
    staged: Collection[str] = (),
) -> Launch:
    """Share the tiles among threads, and vectorise the innermost loop."""
    axes, rank = list(range(len(tiles))), len(definition.extents)
    if len(tiles) == rank > 1 and choose("columns_first", 0, (0, 1)):
        axes[-2:] = reversed(axes[-2:])
    # With kept axes outermost, a thread can own a stretch of the result.
    axes.sort(key=lambda axis: axis not in definition.kept_axes)
    sch.reorder(*(tiles[axis] for axis in axes), *inside)
    # Lowering collapses the loops around this one into it.
    sch.parallel(tiles[axes[-1]])
    # A long expression takes longer over each byte, so fewer of them are worth a thread.
    effort = min(max(len(definition.stage_sizes) // _STAGES_PER_LOAD, 1), 8)
    grain = choose("grain", choose.machine["grain"] // effort, _GRAINS)
    has_own_loop = definition.form in (Form.RANKS, Form.SET)
    if not has_own_loop and (definition.is_long or _suits_vectors(definition, staged)):
        _vectorize(sch, inside[-1], definition, choose)
    return Launch(grain, _MOST_TASKS, fills=[_fill(each, rank) for each in definition.outputs])


def _vectorize(sch: Schedule, loop: LoopRV, definition: Definition, choose: Choices) -> None:
    lanes, unroll = _vector_shape(definition, choose)
    if (lanes := choose("lanes", lanes, (1, 8, 16, 32, 64))) > 1:
        sch.vectorize(loop)
        sch.annotate(loop, LANES, lanes)
    if _is_short_of_registers(definition):
        sch.annotate(loop, WIDE_LANES, definition.vector_bytes // 8)
        if definition.vector_bytes < 64:
            sch.annotate(loop, FISSION, 1)
    sch.annotate(loop, UNROLL, choose("unroll", unroll, (1, 2, 4)))
    ahead = _prefetch_distance(definition, choose)
    sch.annotate(loop, PREFETCH, choose("prefetch", ahead, (0, 512, 1024, 2048, 4096, 8192)))
    if definition.stores_one_run:
        # With no input to compete with, plain stores are the faster.
        usual = choose.machine["stream_from"] if len(definition.streams) > 1 else 0
        mebibytes = choose("stream_from", usual, (0, 1, 4, 16, 64))
        sch.annotate(loop, STREAM_FROM, mebibytes * _MIB)


def _vector_shape(definition: Definition, choose: Choices) -> tuple[int, int]:
    """Return the default lanes of a vector, and how many vectors a pass of the loop takes."""
    # Enough lanes to fill a register with the narrowest operand, unless that would spill the rest.
    narrowest = min((place.itemsize for place in definition.moved.values()), default=1)
    filling, stages = definition.vector_bytes // narrowest, len(definition.stage_sizes)
    in_one = definition.vector_bytes // max(definition.stage_sizes)
    lanes, unroll = min(filling, (4 if stages < _MANY_STAGES else 2) * in_one), 1
    if definition.vector_bytes == 64 and choose.machine["joined_stages"] <= stages < _MANY_STAGES:
        # Joining AVX-512's masks takes the port that compares, and puts the loads out of order.
        apart = min(lanes, in_one if stages >= _SEVERAL_STAGES else max(in_one, 16))
        lanes, unroll = apart, lanes // apart
    elif definition.vector_bytes < 64 and definition.wide_steps > _FEW_STAGES:
        # Sixteen registers do not hold several vectors for each step of such arithmetic.
        lanes = min(lanes, max(in_one, 8))
        if definition.stores_one_run and (definition.reducers or (narrowest == 1 and in_one >= 8)):
            # But a mask is packed and counted in bytes, and a line is streamed whole.
            lanes = max(lanes, 16)
    if definition.tables:
        # Each step of a lookup waits for the last, so several vectors go through it together.
        return 32, 1
    if definition.has_slow_reducer:
        # Likewise for each vector's running total.
        return min(max(lanes, (2 if definition.folds else 4) * definition.vector_bytes // 4), 32), 1
    return max(lanes, 16) if definition.packs_bits else lanes, max(unroll, 1)


def _prefetch_distance(definition: Definition, choose: Choices) -> int:
    # A long loop body leaves the processor fewer loads in flight, and gains more from hints.
    is_busy = definition.tables or definition.has_slow_reducer or definition.packs_bits
    # So does one that shuffles, widens or repeats its inputs.
    is_plain = all(place.has_stride(-1, 1) for place in definition.streams)
    is_plain &= max(definition.stage_sizes) <= definition.widest and not definition.short_axis
    is_short = len(definition.stage_sizes) <= _FEW_STAGES and is_plain and not is_busy
    ahead = choose.machine["prefetch_short" if is_short else "prefetch"]
    ahead *= 1 if len(definition.streams) > 1 else 2
    # The processor cannot foresee the jump from one short run of a square tile to the next.
    return max(ahead, 2048) if definition.has_transposed else ahead


def _is_short_of_registers(definition: Definition) -> bool:
    """Beside a maximum with its index, 16 lanes of each sum would spill, so each gets one register.

    So the last bits of such sums may differ between processors.
    """
    has_index = any(each.finds_place for each in definition.reducers.values())
    return has_index and definition.adds_floats


def _suits_vectors(definition: Definition, staged: Collection[str]) -> bool:
    """Say whether our own vectors would beat those of LLVM's vectoriser."""
    if definition.short_axis and not _can_flatten(definition):
        return False
    for name, place in definition.moved.items():
        if name in definition.sinks:
            suits = place.has_stride(-1, 1)
        else:
            # LLVM does better with odd strides, but cannot vectorise a float maximum or sum.
            suits = name in staged or place.is_contiguous or definition.has_slow_reducer
        if not suits:
            return False
    return True


def _can_flatten(definition: Definition) -> bool:
    if not definition.short_axis:
        return False
    row = len(definition.extents) - 2
    if not definition.keeps_column and any(fold.position for fold in definition.folds.values()):
        # An index need not rise from one row to the next.
        return False
    packed = [name for name, reducer in definition.reducers.items() if reducer.bits]
    written = (name for name, sink in definition.sinks.items() if not sink or name in packed)
    return row not in definition.kept_axes and all(definition.spans_rows(name) for name in written)


def _fit(staged: dict[str, Memory], elements: int) -> bool:
    return elements * sum(place.itemsize for place in staged.values()) <= _STAGING_BYTES


def _fill(sink: Reducer | Scatter | None, rank: int) -> int:
    """Return up to how many elements an output must start as its reduction's identity."""
    if isinstance(sink, Scatter):
        return MAX_ELEMENTS * (sink.form is not Form.RANKS)
    if sink is None or sink.finish is not None:
        return 0
    # Rows can share a byte of packed bits; a single row cannot.
    return MAX_ELEMENTS * (rank > 1) if sink.bits else SHARED_RESULT_ELEMENTS

"""The CPU schedule: tiles that threads share out, around a run that LLVM vectorises.

The axes arrive in memory order. Of the last two, the outer is the row and the inner the column.
"""

from typing import Any

from akg_compare.ir.plan.launching import Launch
from akg_compare.ir.plan.steps import MAX_ELEMENTS
from akg_compare.ir.reductions import Form
from akg_compare.schedules.choices import Choices
from akg_compare.te.inlined.definition import ELEMENT, Definition, Scatter
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.inlined.reducers import Reducer

# On a loop and its child: copy these inputs into a contiguous tile first.
STAGE = "akg.stage"
# Beside that, for transposed inputs: how many columns ahead of the copy to read.
COLUMNS_AHEAD = "akg.columns_ahead"
# On a loop and its child: run the two as one.
FLATTEN = "akg.flatten"
# On the innermost loop: the lanes of a vector, the vectors in a pass, and the bytes to read ahead.
LANES, UNROLL, PREFETCH = "akg.lanes", "akg.unroll", "akg.prefetch"
# On the innermost loop: the running totals of a float sum, if they are fewer than its lanes.
SUM_LANES = "akg.sum_lanes"
# On the innermost loop: the bytes of a result from which it is stored past the caches.
STREAM_FROM = "akg.stream_from"
# On the loop over a tile's rows: take one row of more than a run, unless it has more than this.
ONE_ROW_UP_TO = "akg.one_row_up_to"
# On a selection's run: move whole vectors once one row in this many is kept.
DENSE_FROM = "akg.dense_from"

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
# Staged tiles live on the stack, and should stay in the second-level cache.
_STAGING_BYTES = 512 * _KIB
# A broadcast row of up to this many elements stays in that cache with no tiles.
_CACHED_ROW = 1 << 16


def schedule(sch: Any, definition: Definition, choose: Choices) -> Launch:
    """Schedule the element block, and say how to launch it."""
    loops = list(sch.get_loops(sch.get_sblock(ELEMENT)))
    if (scatter := definition.scatter) and scatter.row:
        return _selecting(sch, loops, definition, scatter.row, choose)
    if scatter and scatter.form is Form.ORDERED:
        # One task takes every element, in C order.
        sch.parallel(sch.split(loops[-1], [None, 1 << 16])[0])
        return Launch(_GRAINS[-1], 1, fills=[0])
    _fix_order(definition, choose)
    reduces_rows = definition.kept_axes and not definition.keeps_column
    if _can_flatten(definition):
        tiles, inside, staged = _across_rows(sch, loops, definition, choose)
    elif reduces_rows and definition.short_axis and not definition.is_long:
        tiles, inside, staged = _along_rows(sch, loops, choose)
    elif any(place.is_transposed for place in definition.memory.values()):
        tiles, inside, staged = _in_squares(sch, loops, definition, choose)
    else:
        tiles, inside, staged = _in_strips(sch, loops, definition, choose)
    # With kept axes outermost, a thread can own a stretch of the result.
    axes = list(range(len(tiles)))
    if len(tiles) == len(loops) > 1 and choose("columns_first", 0, (0, 1)):
        axes[-2:] = axes[:-3:-1]
    axes.sort(key=lambda axis: axis not in definition.kept_axes)
    sch.reorder(*(tiles[axis] for axis in axes), *inside)
    # Lowering collapses the loops around this one into it.
    sch.parallel(tiles[axes[-1]])
    # A long expression takes longer over each byte, so fewer of them are worth a thread.
    effort = min(max(len(definition.stage_sizes) // _STAGES_PER_LOAD, 1), 8)
    grain = choose("grain", choose.machine["grain"] // effort, _GRAINS)
    # These run a loop of their own for each element.
    is_serial = scatter and scatter.form in (Form.RANKS, Form.SET)
    if not is_serial and (definition.is_long or _suits_vectors(definition, staged)):
        _vectorise(sch, inside[-1], definition, choose)
    return Launch(grain, _MOST_TASKS, fills=[_fill(n, len(loops)) for n in definition.outputs])


def _fill(sink: Reducer | Scatter | None, rank: int) -> int:
    if isinstance(sink, Scatter):
        return MAX_ELEMENTS * (sink.form is not Form.RANKS)
    if sink is None or sink.finish is not None:
        return 0
    # Rows can share a byte of packed bits; a single row cannot.
    return MAX_ELEMENTS * (rank > 1) if sink.bits else SHARED_RESULT_ELEMENTS


def _fix_order(definition: Definition, choose: Choices) -> None:
    """Give a fold the same tiles on every processor. A sum's bits rest on those and its lanes."""
    if not definition.folds:
        return
    choose.fix({"run": None, "rows": None, "runs": None, "columns_first": 0, "in_order": 0})
    choose.machine |= {"square_rows": 64, "square_run": 256}
    if not all(fold.position for fold in definition.folds.values()):
        choose.fix({"lanes": 8 if _is_short_of_registers(definition) else 16, "unroll": 1})


def _is_short_of_registers(definition: Definition) -> bool:
    """The totals of `diff` would spill from AVX2's registers. Their last bits may vary."""
    is_diff = any(each.finds_place for each in definition.reducers.values())
    return is_diff and definition.vector_bytes < 64


def _selecting(
    sch: Any, loops: list[Any], definition: Definition, row: Memory, choose: Choices
) -> Launch:
    """Cut the mask's last axis into runs. The loops after it copy one row."""
    last = max(axis for axis in range(len(loops)) if not row.has_stride(axis, 0))
    within = loops[last + 1 :]
    is_short = len(within) == 1 and definition.short_axis and not definition.is_long
    usual = 8192 if not within else 2048 if is_short else 8
    tile, run = sch.split(
        loops[last], [None, choose("run", usual, (8, 64, 512, 2048, 8192, 32768))]
    )
    sch.parallel(tile)
    if is_short:
        sch.unroll(within[0])
    if not within and all(definition.memory[name].width == 1 for name in definition.sinks):
        sch.annotate(run, DENSE_FROM, choose("dense_from", 12, (0, 4, 8, 12, 24, 64)))
    grain = choose("grain", choose.machine["grain"], _GRAINS)
    return Launch(grain, _MOST_SELECTING_TASKS, fills=[0] * len(definition.outputs))


def _vectorise(sch: Any, loop: Any, definition: Definition, choose: Choices) -> None:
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
        if definition.stores_one_run and definition.reducers:
            # But a mask is counted in bytes, and a line is streamed whole.
            lanes = max(lanes, 16)
    if definition.tables:
        # Each step of a lookup waits for the last, so several vectors go through it together.
        lanes, unroll = 32, 1
    elif definition.has_slow_reducer:
        # Likewise for each vector's running total.
        lanes = max(lanes, (2 if definition.folds else 4) * definition.vector_bytes // 4)
        lanes, unroll = min(lanes, 32), 1
    elif definition.packs_bits:
        lanes = max(lanes, 16)
    sch.annotate(loop, LANES, choose("lanes", lanes, (1, 8, 16, 32, 64)))
    if _is_short_of_registers(definition):
        sch.annotate(loop, SUM_LANES, definition.vector_bytes // 8)
    sch.annotate(loop, UNROLL, choose("unroll", max(unroll, 1), (1, 2, 4)))
    # A long loop body leaves the processor fewer loads in flight, and gains more from hints.
    is_busy = definition.tables or definition.has_slow_reducer or definition.packs_bits
    is_short = stages <= _FEW_STAGES and not is_busy
    ahead = choose.machine["prefetch_short" if is_short else "prefetch"]
    ahead *= 1 if len(definition.streams) > 1 else 2
    if any(place.is_transposed for place in definition.memory.values()):
        # The processor cannot foresee the jump from one short run to the next.
        ahead = max(ahead, 2048)
    sch.annotate(loop, PREFETCH, choose("prefetch", ahead, (0, 512, 1024, 2048, 4096, 8192)))
    if definition.stores_one_run:
        # With no input to compete with, plain stores are the faster.
        usual = choose.machine["stream_from"] if len(definition.streams) > 1 else 0
        mebibytes = choose("stream_from", usual, (0, 1, 4, 16, 64))
        sch.annotate(loop, STREAM_FROM, mebibytes * _MIB)


def _suits_vectors(definition: Definition, staged: Any) -> bool:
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


def _in_strips(sch: Any, loops: list[Any], definition: Definition, choose: Choices) -> Any:
    """Cut long rows into runs. A strided input that every row reads is copied once a tile."""
    *outer, column = loops
    sums_columns, repeated = definition.keeps_column, definition.repeated_rows
    staged = {name: place for name, place in repeated.items() if not place.is_contiguous}
    if not (_suits_vectors(definition, staged) and _fit(staged, 8192)):
        staged = {}
    usual = 1024 if staged else 2048 if sums_columns else 4096
    run = choose("run", usual, (512, 1024, 2048, 4096, 8192))
    column_tile, column = sch.split(column, [None, run])
    if not outer:
        return [column_tile], [column], ()
    usual = 512 if sums_columns else 32 if staged else 8
    if sums_columns and definition.folds:
        # A part is whole tiles, and a unit's totals are on the stack.
        usual = 2 if len(outer) - 1 in definition.kept_axes else 64
    rows = choose("rows", usual, (1, 4, 8, 32, 128, 512, 2048))
    row_tile, row = sch.split(outer.pop(), [None, max(rows, 2)])
    if staged:
        sch.annotate(row, STAGE, " ".join(staged))
    elif not sums_columns and choose("in_order", choose.machine["in_order"], (0, 1)):
        sch.annotate(row, ONE_ROW_UP_TO, _CACHED_ROW if repeated else MAX_ELEMENTS)
    return [*outer, row_tile, column_tile], [row, column], staged


def _fit(staged: dict[str, Memory], elements: int) -> bool:
    return elements * sum(place.itemsize for place in staged.values()) <= _STAGING_BYTES


def _in_squares(sch: Any, loops: list[Any], definition: Definition, choose: Choices) -> Any:
    """Work in tiles that fit the cache, and turn transposed inputs round first."""
    *outer, row, column = loops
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
    return [*outer, row_tile, column_tile], [row, column], staged


def _across_rows(sch: Any, loops: list[Any], definition: Definition, choose: Choices) -> Any:
    """Let vectors span short rows, with each broadcast input repeated to match."""
    *outer, row, column = loops
    assert definition.short_axis
    staged = {n: place for n, place in definition.inputs.items() if not definition.spans_rows(n)}
    rows = choose("rows", 256 if definition.short_axis <= 4 else 64, (64, 128, 256, 512))
    row_bytes = definition.short_axis * sum(place.itemsize for place in staged.values())
    rows = max(2, min(rows, _STAGING_BYTES // max(row_bytes, 1)))
    runs = choose("runs", 128 if definition.kept_axes else 16, (2, 4, 16, 64, 128))
    row_tile, run, row = sch.split(row, [None, runs, rows])
    sch.annotate(row, FLATTEN, 1)
    sch.annotate(row, STAGE, " ".join(staged))
    return [*outer, row_tile], [run, row, column], staged


def _along_rows(sch: Any, loops: list[Any], choose: Choices) -> Any:
    """Unroll a short axis that is reduced, so that each vector lane takes one row."""
    *outer, row, column = loops
    row_tile, row = sch.split(row, [None, choose("rows", 4096, (512, 1024, 4096, 16384))])
    sch.unroll(column)
    return [*outer, row_tile], [row, column], ()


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

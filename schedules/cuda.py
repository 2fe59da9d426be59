"""The CUDA schedule: which elements each block and thread takes.

A thread takes a group of neighbouring elements, enough for 128-bit loads and stores. Its loops
are: blocks, threads, any serial loop, and the unrolled group.
"""

import math
from typing import Any, NamedTuple

from akg_compare.ir.reductions import Form
from akg_compare.plan.launching import Launch
from akg_compare.plan.steps import MAX_ELEMENTS
from akg_compare.schedules.choices import Choices
from akg_compare.schedules.definition import ELEMENT, Definition, Scatter
from akg_compare.schedules.reducers import Reducer

WARP = 32
# On the group's loop: the most bytes that one load or store may move.
VECTOR_BYTES = "akg.vector_bytes"

# A thread's operands stay in registers, and its unrolled code must compile in reasonable time.
_REGISTER_BYTES = 256
_UNROLLED_STATEMENTS = 512
# Each block of a whole reduction ends in an atomic, so fewer blocks take more tiles each.
_MOST_REDUCING_BLOCKS, _MOST_BLOCKS = 2048, 1 << 24


class _Loops(NamedTuple):
    blocks: list[Any]
    threads: list[Any]
    serial: list[Any]
    group: list[Any]


def schedule(sch: Any, definition: Definition, choose: Choices) -> Launch:
    """Schedule the element block. Returns how to launch it; any number of blocks is correct."""
    loops, sinks = list(sch.get_loops(sch.get_sblock(ELEMENT))), definition.outputs
    packs_bits, scatter = definition.packs_bits, definition.scatter
    if not all(fold.position for fold in definition.folds.values()):
        # A sum's bits rest on these.
        choose.fix({"threads": 256, "lanes": None})
    if scatter and scatter.form in (Form.RANKS, Form.SET):
        # Each element has a loop of its own, which a lane past the end must not run.
        choose.fix({"lanes": 1})
    # One thread of one block takes every element of an ordered result.
    is_ordered = bool(scatter and scatter.form is Form.ORDERED)
    choose.fix({"lanes": 1} if is_ordered else {})
    threads = 1 if is_ordered else choose("threads", choose.machine["threads"], (64, 128, 256, 512))
    lanes = choose("lanes", _lanes(sch, definition), (1, 2, 4, 8, 16))
    is_transposed = any(place.is_transposed for place in definition.memory.values())
    if definition.kept_axes and len(loops) > 1:
        if definition.keeps_column:
            nest = _down_columns(sch, loops, definition, threads, lanes)
        elif definition.short_axis:
            nest = _thread_a_row(sch, loops, definition, threads)
        else:
            nest = _warp_a_row(sch, loops, threads, lanes)
    elif is_transposed and not packs_bits and not scatter:
        nest = _in_squares(sch, loops, threads, lanes)
    else:
        # A thread packs whole bytes.
        nest = _flat(sch, loops, threads, max(lanes, 8) if packs_bits else lanes)

    sch.reorder(*nest.blocks, *nest.threads, *nest.serial, *nest.group)
    # Lowering collapses the loops around the block's one into it, and so with the threads' loops.
    sch.bind(nest.blocks[-1], "blockIdx.x")
    for loop, axis in zip(nest.threads[::-1], "xy", strict=False):
        sch.bind(loop, f"threadIdx.{axis}")
    for loop in nest.group:
        sch.unroll(loop)
    widest = choose.machine["vector_bytes"]
    sch.annotate(nest.group[-1], VECTOR_BYTES, choose("vector_bytes", widest, (4, 8, 16)))

    def size(part: list[Any]) -> int:
        return math.prod(int(sch.get(loop).extent) for loop in part)

    shares = [_is_shared(sink, definition) for sink in sinks]
    fills = [MAX_ELEMENTS * is_shared for is_shared in shares]
    blocks = _MOST_REDUCING_BLOCKS if any(shares) and not definition.kept_axes else _MOST_BLOCKS
    # Every block of a fold signs off with an atomic, whether or not a part was left for it.
    blocks = _MOST_REDUCING_BLOCKS if definition.folds else blocks
    tile = size(nest.threads + nest.serial + nest.group)
    return Launch(tile, 1 if is_ordered else blocks, size(nest.threads), fills=fills)


def _is_shared(sink: Reducer | Scatter | None, definition: Definition) -> bool:
    """Say whether blocks add to an output, which must then be filled first."""
    if isinstance(sink, Reducer):
        return not (sink.bits or sink.finish is not None or owns_results(definition))
    return sink is not None and sink.form in (Form.BINS, Form.SET)


def owns_results(definition: Definition) -> bool:
    """Say whether each element of an axis reduction is made by one thread, which stores it."""
    rank = len(definition.extents)
    last = rank - 1 if definition.short_axis else rank
    return bool(definition.kept_axes) and definition.kept_axes == tuple(range(last))


def _lanes(sch: Any, definition: Definition, row: int = 1) -> int:
    """Return enough elements for the narrowest operand to fill 128 bits, if they fit."""
    moved = definition.moved.values()
    sizes = [place.itemsize * place.width for place in moved if not place.has_stride(-1, 0)]
    lanes = 16 // min(sizes, default=1)
    held = sum(place.itemsize for place in moved) * row
    statements = len(sch.get(sch.get_sblock(ELEMENT)).alloc_buffers) * row
    share_per_lane = max(held / _REGISTER_BYTES, statements / _UNROLLED_STATEMENTS)
    while lanes > 1 and lanes * share_per_lane > 1:
        lanes //= 2
    return max(lanes, 1)


def _flat(sch: Any, loops: list[Any], threads: int, lanes: int) -> _Loops:
    """Take elements in order, across the ends of rows, so that no row length wastes threads."""
    whole = sch.fuse(*loops) if len(loops) > 1 else loops[0]
    block, thread, lane = sch.split(whole, [None, threads, lanes])
    return _Loops([block], [thread], [], [lane])


def _in_squares(sch: Any, loops: list[Any], threads: int, lanes: int) -> _Loops:
    """Give neighbouring threads neighbouring rows: both orders then read whole sectors."""
    *outer, row, column = loops
    rows = WARP // 2
    row_tile, row = sch.split(row, [None, rows])
    column_tile, group, lane = sch.split(column, [None, threads // rows, lanes])
    return _Loops([*outer, row_tile, column_tile], [group, row], [], [lane])


def _down_columns(
    sch: Any, loops: list[Any], definition: Definition, threads: int, lanes: int
) -> _Loops:
    """Let each thread add up its own columns over many rows."""
    *outer, row, column = loops
    across, lanes = (definition.short_axis, 1) if definition.short_axis else (threads, lanes)
    # If rows are kept too, a thread's sum may not span them.
    steps = 1 if len(loops) - 2 in definition.kept_axes else 128
    row_tile, step, down = sch.split(row, [None, steps, threads // across])
    column_tile, group, lane = sch.split(column, [None, across, lanes])
    return _Loops([*outer, row_tile, column_tile], [down, group], [step], [lane])


def _warp_a_row(sch: Any, loops: list[Any], threads: int, lanes: int) -> _Loops:
    """Let a warp add up a stretch of one row."""
    *outer, row, column = loops
    row_tile, row = sch.split(row, [None, threads // WARP])
    column_tile, step, group, lane = sch.split(column, [None, 8, WARP, lanes])
    return _Loops([*outer, row_tile, column_tile], [row, group], [step], [lane])


def _thread_a_row(sch: Any, loops: list[Any], definition: Definition, threads: int) -> _Loops:
    """Let each thread add up several short rows."""
    *outer, row, column = loops
    keeps_rows = len(loops) - 2 in definition.kept_axes
    rows = _lanes(sch, definition, definition.extents[-1]) if keeps_rows else 1
    row_tile, group, row = sch.split(row, [None, threads, rows])
    return _Loops([*outer, row_tile], [group], [], [row, column])

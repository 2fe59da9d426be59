"""Quickselect in vectors, on the keys that a line has kept."""

from tvm import tirx

from akg_compare.compiler.lowering.cpu.ranking.state import Line, Listed, Work, across
from akg_compare.schedules.cpu import PIVOTS
from akg_compare.te.tir.buffers import load
from akg_compare.te.tir.expressions import ZERO, Expr, int64

# Up to this many bytes of keys are each compared with all the others.
_FEW_BYTES = 128


def select(
    work: Work,
    line: Line,
    size: Expr,
    place: Listed,
    found: Listed,
    wanted: Expr,
    keeps_all: bool = False,
) -> None:
    """Find the key at each place that is not -1. Places rise, so the parts to come are a stack."""
    few = _FEW_BYTES * 8 // max(work.bits, 32)
    deepest = work.choices[PIVOTS] + work.bits + 1
    stack = [work.nest.allocate(name, "int64", deepest) for name in ("ends", "highs", "depths")]
    start, end = work.var("start"), work.var("end", tirx.max(size, 1))
    low, high = work.var("low", work.lowest), work.var("high", work.highest)
    depth, waiting, turn = (work.var(name) for name in ("depth", "waiting", "turn"))
    last = work.var("last", size if keeps_all else 0)
    # Places are out of range only if the data changed between two sweeps.
    with work.each(wanted) as each:
        work.set(place(each), tirx.min(place(each), end - 1))
        work.set(last, tirx.max(last, place(each)))
    with work.during(turn < wanted):
        with work.during(place(turn) >= end):
            work.set(start, end)
            work.set(low, high + 1)
            work.bump(waiting, -1)
            for variable, saved in zip((end, high, depth), stack, strict=True):
                work.set(variable, load(saved, waiting))
        with work.when(tirx.any(place(turn) < 0, low == high)):
            work.set(found(turn), tirx.Select(place(turn) < 0, found(turn), low))
            work.bump(turn)
        with work.otherwise():
            with work.when(end - start <= few):
                keys, below = _counted(work, line.keys + start, end - start, few)
                with work.during(turn < wanted, place(turn) < end):
                    is_reached = below <= work.spread(place(turn) - start, work.wide, few)
                    reached = tirx.Select(
                        is_reached, keys, work.spread(work.lowest, work.wide, few)
                    )
                    work.set(
                        found(turn),
                        tirx.Select(place(turn) < 0, found(turn), across("smax", reached)),
                    )
                    work.bump(turn)
            with work.otherwise():
                # Halving the range of the keys ends in so many steps, whatever their order.
                pivot = work.var("pivot", (low >> 1) + (high >> 1))
                with work.when(depth < work.choices[PIVOTS]):
                    work.set(pivot, _middle_of_three(work, line.keys + start, end - start, depth))
                work.set(pivot, tirx.max(tirx.min(pivot, high - 1), low))
                work.bump(depth)
                for variable, saved in zip((end, high, depth), stack, strict=True):
                    work.set(load(saved, waiting), variable)
                work.set(end, _split(work, line, start, end, pivot, last))
                work.set(high, pivot)
                work.bump(waiting)


def _counted(work: Work, first: Expr, size: Expr, few: int) -> tuple[Expr, Expr]:
    """Return a few keys, padded with the highest, and how many are below each."""
    lanes = tirx.Ramp(*(tirx.const(each, work.wide) for each in (0, 1)), few)
    loaded = load(work.keys, first, few).astype(f"{work.wide}x{few}")
    is_inside = lanes < work.spread(size, work.wide, few)
    keys = work.var(
        "few", tirx.Select(is_inside, loaded, work.spread(work.highest, work.wide, few))
    )
    below = work.var("below", work.spread(0, work.wide, few))
    with work.each(size) as each:
        work.bump(
            below,
            work.ones(work.spread(load(work.keys, first + each), work.wide, few) < keys, work.wide),
        )
    return keys, below


def _middle_of_three(work: Work, first: Expr, size: Expr, depth: Expr) -> Expr:
    """The three are steps of the golden ratio apart, which no period in the keys matches."""
    shares = ((depth * 3 + n) * 0x9E3779 & 0xFFFFFF for n in (1, 2, 3))
    one, two, three = (load(work.keys, first + (size * share >> 24)) for share in shares)
    return tirx.max(tirx.min(one, two), tirx.min(tirx.max(one, two), three))


def _split(work: Work, line: Line, start: Expr, end: Expr, pivot: Expr, last: Expr) -> Expr:
    """Put the keys up to the pivot first, and return where they end.

    The others follow them only if the `last` place that is wanted lies there.
    """
    lanes, limit = work.lanes, work.var("limit", work.spread(pivot))
    lows, highs = work.var("lows", line.keys + start), work.var("highs", line.spare)
    stop = work.var("stop", line.keys + end)
    after = work.var("after", load(work.keys, stop, lanes))

    def one(at: Expr, inside: Expr) -> None:
        keys = work.var("keys", load(work.keys, at, lanes))
        is_high = work.bitmask(keys > limit)
        work.append(work.keys, lows, keys, ~is_high & inside)
        work.append(work.keys, highs, keys, is_high & inside)

    with work.each(stop - (lanes - 1), lows, lanes) as at:
        one(at, int64((1 << lanes) - 1))
    one(at, (int64(1) << (stop - at)) - 1)
    middle = work.var("middle", lows - line.keys)
    with work.when(last >= middle), work.each(stop - lows, ZERO, lanes) as at:
        work.set(load(work.keys, lows + at, lanes), load(work.keys, line.spare + at, lanes))
    work.set(load(work.keys, stop, lanes), after)
    return middle

"""A task's share of a search. `ir/plan/ranking.py` says which stages each launch takes."""

from tvm import tirx

from akg_compare.compiler.lowering.cpu.ranking.deciding import Decision
from akg_compare.compiler.lowering.cpu.ranking.reading import Reader
from akg_compare.compiler.lowering.cpu.ranking.state import Line, Way, Work
from akg_compare.compiler.lowering.cpu.ranking.sweeping import Sweep
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.ir.plan.ranking import Search, Stage
from akg_compare.te.broadcasting import unravel
from akg_compare.te.tir.buffers import load
from akg_compare.te.tir.expressions import Expr, ceil_div, int64, smaller
from akg_compare.te.tir.statements import Statement


def task(tile: Tile) -> tuple[Statement, Search]:
    """Return the steps of one task, and the parameters that they add."""
    work = Work(tile, Search(*(tirx.Var(name, "int64") for name in Search._fields)))
    width, stages = work.search.width, work.search.stages
    is_alone = stages == int(Stage.ALONE)
    # Tasks take the first slots that are free, so only those of the running threads are touched.
    claimed = work.var("claimed")
    flag = load(work.words, claimed + 1)
    with work.when(is_alone, tile.tasks > 1):
        is_taken = work.atomically("swap", flag, 1)
        with work.during(is_taken != 0):
            work.bump(claimed)
            work.set(is_taken, work.atomically("swap", flag, 1))
    start, end = (work.var("unit", each) for each in tile.share(work.search.units))
    with work.each(end, start) as unit:
        group, part = work.var("group", unit), work.var("part")
        with work.when(work.search.parts > 1):
            for variable, value in zip(
                (group, part), unravel(unit, [1, work.search.parts]), strict=True
            ):
                work.set(variable, value)
        first, columns = group, int64(1)
        if work.axes.has_columns:
            across = work.nest.definition.extents[-1]
            row, strip = unravel(group, [1, ceil_div(across, width)])
            first = work.var("first", row * across + strip * width)
            columns = work.var("columns", smaller(width, across - strip * width))
        slot = work.var("slot", tirx.Select(is_alone, claimed * width, first))
        _group(work, Reader(work, first), slot, columns, part)
    with work.when(is_alone, tile.tasks > 1):
        work.atomically("swap", flag, 0)
    return work.statement, work.search


def _group(work: Work, reader: Reader, slot: Expr, columns: Expr, part: Expr) -> None:
    """Decide and sweep in turn until the lines are answered, or do just one of the two."""
    stages = work.var("stages", work.search.stages)

    def has(stage: Stage) -> Expr:
        return (stages & int(stage)) != 0

    with work.during(stages != 0):
        with work.when(has(Stage.DECIDE)):
            is_open = work.var("is_open")
            with work.each(columns) as column:
                line = Line(work, slot + column)
                decision = Decision(work, reader, line, column)
                with work.when(has(Stage.START)):
                    decision.start()
                with (
                    work.otherwise(),
                    work.when(decision.go_on(), work.search.stages != int(Stage.ALONE)),
                ):
                    work.atomically("add", load(work.words), 1)
                work.set(is_open, is_open | (line.way != Way.NONE).astype("int64"))
            work.set(stages, is_open * (stages & ~int(Stage.START)))
        with work.when(has(Stage.SWEEP)):
            Sweep(work, reader, slot).over(columns, part)
        work.set(stages, stages * (stages == int(Stage.DECIDE | Stage.SWEEP)).astype("int64"))

"""The parts of a CPU nest: loops over tiles, loops inside one, and the innermost run."""

import math
from collections.abc import Callable

from tvm import tirx

from akg_compare.compiler.lowering.nest import Coordinates, Nest
from akg_compare.schedules.cpu import FLATTEN, LANES, ONE_ROW_UP_TO
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.tir.expressions import Expr, ceil_div, int64
from akg_compare.te.tir.statements import Statement, repeat


class Tile:
    """`outside` picks a tile. `inside` is `middle`, then `run`: one loop, or two made one."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.task, self.tasks = tirx.Var("task", "int64"), tirx.Var("tasks", "int64")
        border = 1 + [loop.kind for loop in nest.loops].index(tirx.ForKind.PARALLEL)
        self.outside, self.inside = nest.loops[:border], nest.loops[border:]
        if ONE_ROW_UP_TO in self.inside[0].annotations and not nest.definition.short_axis:
            self._walk_long_rows_in_order()
        self.is_flattened = any(FLATTEN in loop.annotations for loop in self.inside)
        self.middle = self.inside[: -2 if self.is_flattened else -1]
        self.run = self.inside[len(self.middle) :]
        self.capacity: int = math.prod(loop.extent for loop in self.run)
        last = self.inside[-1]
        self.lanes = int(last.annotations[LANES]) if last.kind == tirx.ForKind.VECTORIZED else 1
        # Whether this task is the only one to write its part of a reduction's result.
        self.is_owned = tirx.Var("is_owned", "bool")

    def _walk_long_rows_in_order(self) -> None:
        """Give a tile one row if rows are longer than a run: the schedule's splits are fixed."""
        row, column = self.inside
        *_, height, width = self.nest.definition.extents
        is_long = tirx.all(width > column.extent, width <= int(row.annotations[ONE_ROW_UP_TO]))
        rows = tirx.Select(is_long, int64(1), int64(row.extent))
        self.inside[0] = row._replace(limit=rows)
        tiles = {"extent": ceil_div(height, rows), "scale": rows}
        self.outside = [
            each._replace(**tiles) if each.axis == row.axis else each for each in self.outside
        ]

    def share(self, count: Expr) -> list[Expr]:
        """Return where this task's share of so many things starts and ends."""
        return [tirx.truncdiv(count * each, self.tasks) for each in (self.task, self.task + 1)]

    def among_tasks(self, count: Expr, take: Callable[[Expr], Statement]) -> Statement:
        """Return the loop over this task's share of so many things."""
        first, end = self.share(count)
        return repeat("each", end, take, first)

    def length(self, at: Coordinates) -> Expr:
        """Return how many elements the run that starts at `at` has."""
        return math.prod(self.nest.trips(loop, at) for loop in self.run)

    def index(self, place: Memory, at: Coordinates, step: Expr) -> Expr:
        """Return where a run's element is, in a tensor that has one stride along the run."""
        if place.has_stride(-1, -1):
            # TVM makes a ramp of a difference, but not of a product with -1.
            return place.index(at) - step
        return place.index(at) + step * place.strides[-1]

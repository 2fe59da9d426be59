"""What running a program means on any device: its result, its `out=`, and its failures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from akg_compare.errors import DivisionByZeroError
from akg_compare.interop import arrays
from akg_compare.ir.program import Program
from akg_compare.plan import passes
from akg_compare.plan import steps as planning
from akg_compare.plan.steps import View

PLANS_REMEMBERED = 256
DIVIDED_BY_ZERO, OUT_OF_MEMORY = 1, 2


def remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    """Add to a table that C reads and threads share, and start it afresh when it is full."""
    if len(table) >= PLANS_REMEMBERED:
        table.clear()
    table[key] = value


class Runner:
    """Runs one program, and remembers a plan for each shape and layout that it meets."""

    def __init__(self, program: Program, is_tuple: bool) -> None:
        self.program, self.is_tuple = program, is_tuple
        self.plans: dict[Any, Any] = {}

    def results(self, views: Sequence[View]) -> list[View]:
        """Return the results' shapes and dtypes, in C order."""
        made = passes.split(self.program, [view.shape for view in views]).arrays
        return [View.dense(dtype, shape) for shape, dtype in made[: len(self.program.results)]]

    def can_write_to(self, out: View) -> bool:
        """Say whether kernels may write straight to `out`."""
        return self.program.writes_in_place

    def check_out(self, out: View, views: Sequence[View]) -> None:
        """Refuse an `out=` that cannot take the result."""
        operands = planning.describe(self.program, views)
        arrays.check_out(out, self.results(views)[0], self.is_tuple, operands)

    def too_large(self, views: Sequence[View], reason: str) -> MemoryError:
        return MemoryError(
            f"the result of {planning.describe(self.program, views)} does not fit in memory "
            f"({reason}); check the shapes, or reduce it in a fused function with ac.count, ac.any "
            "or ac.packbits"
        )

    def failure(self, views: Sequence[View], status: int) -> Exception:
        """Return the error that a status stands for."""
        if status == OUT_OF_MEMORY:
            return self.too_large(views, "an intermediate value could not be allocated")
        operands = planning.describe(self.program, views) or "scalars"
        return DivisionByZeroError(
            f"an integer divisor is zero in the call on {operands}; guard it in a fused function, "
            "as in ac.where(b != 0, a // b, 0), or divide as floats"
        )

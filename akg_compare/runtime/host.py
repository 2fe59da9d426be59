"""Runs a program on arrays in this machine's memory."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from akg_compare.core import passes
from akg_compare.core.errors import DivisionByZeroError, DTypeError
from akg_compare.core.nodes import REDUCTIONS
from akg_compare.core.program import Program
from akg_compare.runtime import _native, arrays, cpu, planning, settings, targets
from akg_compare.runtime.kernels import Build, Source
from akg_compare.runtime.libraries import Library
from akg_compare.runtime.planning import View

PLANS_REMEMBERED = 256
DIVIDED_BY_ZERO = 1


def remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    """Add to a table that C reads and threads share, and start it afresh when it is full."""
    if len(table) >= PLANS_REMEMBERED:
        table.clear()
    table[key] = value


class HostRunner:
    """Plans a program for each shape and layout that it meets, and carries the plans out."""

    def __init__(self, program: Program, is_tuple: bool, build: Build) -> None:
        self.program, self.is_tuple = program, is_tuple
        self._build = build
        self._plans: dict[Any, cpu.NativePlan] = {}

    def run(
        self,
        out: Any,
        operands: Sequence[Any],
        table: dict[Any, Any] | None = None,
        options: Any = None,
    ) -> Any:
        """Return the results. If C can repeat this call alone, its plan is added to `table`."""
        views = tuple(map(arrays.view_of, operands))
        if out is not None and self._needs_spare(out, operands):
            self._check_out(arrays.view_of(out), views)
            np.copyto(out, self.run(None, operands))
            return out
        key = (views, None if out is None else arrays.view_of(out))
        plan = self._plans.get(key)
        if plan is None:
            if key[1] is not None:
                self._check_out(key[1], views)
            plan = self.plan(views, key[1], _native.is_flat(out, *operands))
            remember(self._plans, key, plan)
        words = self.program.scalar_words(operands, plan.scalars)
        if table is not None and (native_key := _native.key(plan.is_flat, options, out, *operands)):
            remember(table, native_key, plan)
        try:
            result = _native.run(plan, words, out, *operands)
        except MemoryError as error:
            raise too_large(self.program, views, str(error)) from None
        if type(result) is int:
            raise failure(self.program, views, result)
        return result

    def plan(self, views: Sequence[View], out: View | None, is_flat: bool) -> cpu.NativePlan:
        """Return a plan for these operands, with its kernels loaded."""
        settings.check_thread_setting()
        plan = planning.plan(self.program, views, out)
        check_memory(self.program, views, plan.arrays[out is not None :])
        source = Source(targets.host(), self._build, Library)
        kernels = [source.kernel(step) for step in plan.steps]
        return cpu.translate(self.program, plan, kernels, self.is_tuple, is_flat)

    def result(self, views: Sequence[View]) -> View:
        """Return the shape and dtype of the one result."""
        shape, dtype = passes.split(self.program, [view.shape for view in views]).arrays[0]
        return View.dense(dtype, shape)

    def _check_out(self, out: View, views: Sequence[View]) -> None:
        check_one_result(self.is_tuple)
        arrays.check_out(out, self.result(views), planning.describe(self.program, views))

    def _needs_spare(self, out: Any, operands: Sequence[Any]) -> bool:
        is_plain = out.flags.aligned and out.dtype.isnative
        return not is_plain or not writes_in_place(self.program) or _native.overlaps(out, *operands)


def writes_in_place(program: Program) -> bool:
    """Say whether a kernel may write straight to `out`: it cannot fail, and only stores."""
    result = program.terms[program.results[0]]
    return not program.faults and result.op not in (*REDUCTIONS, "if_same_shape")


def check_one_result(is_tuple: bool) -> None:
    """Refuse `out=` for a function that has several results."""
    if is_tuple:
        raise DTypeError("out= takes one array, but the function returns a tuple; leave it away")


def check_memory(program: Program, views: Sequence[View], results: Sequence[View]) -> None:
    """Refuse results that the system might promise to hold, only to kill the process later."""
    needed = sum(view.nbytes for view in results)
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        sizes = f"it needs {needed / 2**30:,.0f} GiB and the machine has {installed / 2**30:,.0f}"
        raise too_large(program, views, sizes)


def too_large(program: Program, views: Sequence[View], reason: str) -> MemoryError:
    return MemoryError(
        f"the result of {planning.describe(program, views)} does not fit in memory ({reason}); "
        "check the shapes, or reduce it in a fused function with ac.count, ac.any or ac.packbits"
    )


def failure(program: Program, views: Sequence[View], status: int) -> Exception:
    """Return the error that a kernel's status stands for."""
    if status != DIVIDED_BY_ZERO:
        return too_large(program, views, "an intermediate value could not be allocated")
    return DivisionByZeroError(
        f"an integer divisor is zero in the call on {planning.describe(program, views) or 'scalars'}; "
        "guard it in a fused function, as in ac.where(b != 0, a // b, 0), or divide as floats"
    )

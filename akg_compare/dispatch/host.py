"""Runs a program on arrays in this machine's memory."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from akg_compare.dispatch.running import Runner, remember
from akg_compare.interop import arrays
from akg_compare.ir.program import Program
from akg_compare.plan import steps as planning
from akg_compare.plan.steps import View
from akg_compare.runtime import _native, cpu, settings, targets
from akg_compare.runtime.kernels import Build, Source
from akg_compare.runtime.loading import Library


class HostRunner(Runner):
    """Carries out native plans. Subclasses say where those come from."""

    def plan(self, views: Sequence[View], out: View | None, is_flat: bool) -> cpu.NativePlan:
        """Return a plan for these operands, with its code loaded."""
        raise NotImplementedError

    def run(
        self,
        out: Any,
        operands: Sequence[Any],
        table: dict[Any, Any] | None = None,
        options: Any = None,
    ) -> Any:
        """Return the results. The plan is added to `table`, so that C can repeat the call alone."""
        views = tuple(map(arrays.view_of, operands))
        target = None if out is None else arrays.view_of(out)
        plan = self.plans.get((views, target))
        if target is not None:
            if plan is None:
                self.check_out(target, views)
            is_plain = out.flags.aligned and out.dtype.isnative
            if not (
                is_plain and (self.can_write_to(target) or self.can_reduce_into(target, views))
            ) or _native.overlaps(out, *operands):
                np.copyto(out, self.run(None, operands))
                return out
        if plan is None:
            settings.check_thread_setting()
            plan = self.plan(views, target, _native.is_flat(out, *operands))
            remember(self.plans, (views, target), plan)
        words = self.program.scalar_words(operands, plan.scalars)
        if table is not None and (key := _native.key(plan.is_flat, options, out, *operands)):
            remember(table, key, plan)
        try:
            result = _native.run(plan, words, out, *operands)
        except MemoryError as error:
            raise self.too_large(views, str(error)) from None
        if type(result) is int:
            raise self.failure(views, result)
        return result

    def can_reduce_into(self, out: View, views: Sequence[View]) -> bool:
        """Say whether a reduction may build its result in `out`."""
        return False

    def check_memory(self, views: Sequence[View], results: Sequence[View]) -> None:
        """Refuse results that the system might promise to hold, only to kill the process later."""
        needed = sum(view.nbytes for view in results)
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > installed:
            sizes = (
                f"it needs {needed / 2**30:,.0f} GiB and the machine has {installed / 2**30:,.0f}"
            )
            raise self.too_large(views, sizes)


class CompilingHostRunner(HostRunner):
    """Has a kernel made for each layout."""

    def __init__(self, program: Program, is_tuple: bool, build: Build) -> None:
        super().__init__(program, is_tuple)
        self._build = build

    def can_reduce_into(self, out: View, views: Sequence[View]) -> bool:
        # It is cleared first, so it must have no gaps, and cannot be an operand as well.
        is_apart = all(view[:2] != out[:2] for view in views)
        return not self.program.faults and is_apart and out == View.dense(out.dtype, out.shape)

    def plan(self, views: Sequence[View], out: View | None, is_flat: bool) -> cpu.NativePlan:
        plan = planning.plan(self.program, views, out)
        self.check_memory(views, plan.arrays[out is not None :])
        source = Source(targets.host(), self._build, Library)
        kernels = [source.kernel(step) for step in plan.steps]
        return cpu.translate(self.program, plan, kernels, self.is_tuple, is_flat)

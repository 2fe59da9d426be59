"""Runs a program on tensors in a GPU's memory."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from akg_compare import dtypes
from akg_compare.dispatch.running import DIVIDED_BY_ZERO, Runner, remember
from akg_compare.errors import TraceError
from akg_compare.interop.dlpack import Borrowed
from akg_compare.interop.gpu_tensors import Session
from akg_compare.ir.program import Program
from akg_compare.plan import steps as planning
from akg_compare.plan.steps import Plan, View
from akg_compare.runtime import driver
from akg_compare.runtime.kernels import Build, Kernel, Source


def view_of(operand: Any) -> View:
    """Describe GPU memory or a Python scalar."""
    return (
        operand.view
        if isinstance(operand, Borrowed)
        else View(dtypes.WEAK_TYPES[type(operand)], (), ())
    )


def blocks_for(elements: int, notes: dict[str, Any]) -> int:
    """Return how many blocks to launch, by the schedule's notes."""
    return min(-(-elements // notes["block_elements"]), notes["most_blocks"])


def overlaps(out: Borrowed, operands: Sequence[Any]) -> bool:
    """Say whether writing `out` might change an element before it is read."""
    first, last = _span(out)
    spans = (_span(each) for each in operands if isinstance(each, Borrowed) and each[:2] != out[:2])
    return any(start < last and first < end for start, end in spans)


class GpuRunner(Runner):
    """Plans a program for each shape and layout that it meets, and queues the plans."""

    def __init__(self, program: Program, is_tuple: bool, build: Build) -> None:
        super().__init__(program, is_tuple)
        self._build = build

    def run(self, session: Session, out: Borrowed | None, operands: Sequence[Any]) -> list[Any]:
        """Return the results that had to be allocated. It waits only to read a fault flag."""
        views = tuple(map(view_of, operands))
        key = (views, out and out.view, session.queue.device, session.has_allocator)
        if (found := self.plans.get(key)) is None:
            plan = planning.plan(self.program, views, out and out.view, not session.has_allocator)
            source = Source(driver.target_of(session.queue.device), self._build, driver.Module)
            found = plan, [source.kernel(step) for step in plan.steps]
            remember(self.plans, key, found)
        plan, kernels = found
        try:
            return self.carry_out(session, plan, kernels, out, operands)
        except MemoryError as error:
            raise self.too_large(views, str(error)) from None

    def carry_out(
        self,
        session: Session,
        plan: Plan,
        kernels: Sequence[Kernel],
        out: Borrowed | None,
        operands: Sequence[Any],
    ) -> list[Any]:
        """Queue a plan's launches."""
        queue, first = session.queue, len(operands)
        words = [self.program.scalar_words(operands, step.work.scalars) for step in plan.steps]
        addresses = [each.address if isinstance(each, Borrowed) else 0 for each in operands]
        results = [
            session.empty(view) for view in plan.arrays[: len(self.program.results)] if not out
        ]
        addresses += [out.address] if out else [address for address, _ in results]
        stored = {
            array
            for step, kernel in zip(plan.steps, kernels, strict=True)
            for array in step.work.outputs
            if not kernel.notes["needs_fill"]
        }
        with contextlib.ExitStack() as temporaries:
            for view in plan.arrays[len(self.program.results) :]:
                address, release = session.scratch(view.nbytes)
                addresses.append(address)
                temporaries.callback(release)
            for array, (view, op) in enumerate(zip(plan.arrays, plan.makers, strict=True), first):
                if op not in ("store", "packbits") and array not in stored:
                    queue.fill(addresses[array], planning.identity(op), view.nbytes)
            for step, kernel, scalars in zip(plan.steps, kernels, words, strict=True):
                pointers = [addresses[each] for each in step.work.inputs + step.work.outputs]
                frame = [*pointers, *scalars, *step.words, blocks_for(step.elements, kernel.notes)]
                queue.launch(kernel.code, kernel.notes["threads"], frame)
            if any(queue.read(addresses[flag], 1) != b"\0" for flag in plan.faults):
                raise self.failure([view_of(each) for each in operands], DIVIDED_BY_ZERO)
        return [hand_over() for _, hand_over in results]


def check_frame(words: int) -> None:
    """Refuse a kernel with more parameters than CUDA takes."""
    if words > driver.MAX_FRAME:
        raise TraceError(
            f"a CUDA kernel takes {driver.MAX_FRAME} pointers, scalars, sizes and strides, and "
            f"this one needs {words}; split the function"
        )


def _span(memory: Borrowed) -> tuple[int, int]:
    view = memory.view
    reaches = [
        (size - 1) * stride for size, stride in zip(view.shape, view.byte_strides, strict=True)
    ]
    below, above = (sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    return memory.address + below, memory.address + above + dtypes.itemsize(view.dtype)

"""Calls the entry of a compiled library, on the CPU or on a GPU."""

from __future__ import annotations

import array
import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

from akg_compare.dispatch.host import HostRunner
from akg_compare.dispatch.running import Runner
from akg_compare.errors import TargetError
from akg_compare.export.interface import Interface
from akg_compare.plan.steps import Plan, View
from akg_compare.runtime import _native, cpu, targets
from akg_compare.runtime.loading import Library

WRONG_GPU, CUDA_FAILED = 7, 1000

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class _Entry(Runner):
    def __init__(self, interface: Interface, image: bytes, target: targets.Target) -> None:
        super().__init__(interface.program, interface.is_tuple)
        self.interface, self.target = interface, target
        self._image = image

    @functools.cached_property
    def library(self) -> Library:
        targets.check_runnable(self.target, "the kernel")
        return Library(self._image)

    def results(self, views: Sequence[View]) -> list[View]:
        return self.interface.results(self.interface.bind(views))

    def can_write_to(self, out: View) -> bool:
        dense = View.dense(out.dtype, out.shape).strides
        is_dense = all(
            n == 1 or s == d for n, s, d in zip(out.shape, out.strides, dense, strict=True)
        )
        return is_dense and self.interface.writes_in_place


class HostEntry(_Entry, HostRunner):
    """A library for the CPU."""

    def plan(self, views: Sequence[View], out: View | None, is_flat: bool) -> cpu.NativePlan:
        interface, sizes = self.interface, self.interface.bind(views)
        results = interface.results(sizes)
        self.check_memory(views, results[out is not None :])
        # It shares this process's threads, instead of starting its own.
        ctypes.c_void_p.from_address(
            self.library.address("akg_runner")
        ).value = _native.runner_address()
        outputs = range(len(views), len(views) + len(results))
        frame = [cpu.pointer(each) for each in (*interface.arrays, *outputs)]
        frame += [cpu.scalar(self.program, each) for each in interface.scalar_terms]
        frame += map(cpu.fixed, interface.geometry(views, sizes))
        launch = cpu.Launch(self.library.address("akg_entry"), 1, frame)
        plan = Plan(results, [], [None] * len(results), [], ())
        # No pass sweeps more than this, whichever way the operands broadcast.
        elements = math.prod({math.prod(view.shape) for view in views})
        follows = [False] * len(results)
        return cpu.assemble(
            self.program,
            plan,
            [launch],
            interface.scalar_terms,
            self.is_tuple,
            elements,
            self.library,
            follows,
        )


class GpuEntry(_Entry):
    """A library for CUDA."""

    def run(self, session: Any, out: Any, operands: Sequence[Any]) -> list[Any]:
        """Return the results that had to be allocated."""
        from akg_compare.dispatch import gpu
        from akg_compare.runtime import driver

        interface, views = self.interface, [gpu.view_of(each) for each in operands]
        sizes = interface.bind(views)
        words = self.program.scalar_words(operands, interface.scalar_terms)
        results = [] if out else [session.empty(view) for view in interface.results(sizes)]
        pointers = [operands[at].address for at in interface.arrays]
        pointers += [out.address] if out else [address for address, _ in results]
        where = [session.queue.device, session.queue.stream]
        frame = array.array("q", [*pointers, *words, *interface.geometry(views, sizes), *where])
        status = _ENTRY(self.library.address("akg_entry"))(frame.buffer_info()[0], 0, 1)
        if status == WRONG_GPU:
            raise TargetError(
                f"the kernel is for {self.target.name} and later, but this GPU is "
                f"{driver.target_of(session.queue.device).name}; compile it for that"
            )
        if status >= CUDA_FAILED - 1:
            driver.check(status - CUDA_FAILED)
        if status:
            raise self.failure(views, status)
        return [hand_over() for _, hand_over in results]

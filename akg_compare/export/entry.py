"""Calls the entry of a compiled library, on the CPU or on a GPU."""

import contextlib
import ctypes
import math
from collections.abc import Sequence

from akg_compare.dispatch.runner import Request, Runner, Work
from akg_compare.errors import TargetError
from akg_compare.export.interface import Interface
from akg_compare.plan import commands
from akg_compare.plan.commands import Status
from akg_compare.plan.views import View
from akg_compare.runtime import _native, driver, targets
from akg_compare.runtime.loading import Library

# A library of the first release runs its kernels on the stack that it is called with.
_STACK_BYTES = 4 << 20
_SHARED = {"akg_runner": _native.runner_address(), "akg_gpu_launcher": _native.launcher_address()}


class LibraryRunner(Runner):
    """Every plan is one call of `akg_entry`."""

    def __init__(self, interface: Interface, image: bytes, target: targets.Target) -> None:
        super().__init__(interface.program, interface.is_tuple)
        self._interface, self._image, self._target = interface, image, target
        self._library: Library | None = None

    def results(self, views: Sequence[View]) -> list[View]:
        return self._interface.results(self._interface.bind(views))

    def can_write_to(self, out: View, is_operand: bool) -> bool:
        own = self._interface
        return out.is_dense and (own.writes_in_place or not (own.can_fail or is_operand))

    def work(self, request: Request) -> Work:
        interface, views = self._interface, request.views
        sizes = interface.bind(views)
        self.check_memory(request, results := interface.results(sizes))
        if (library := self._library) is None:
            if request.is_capturing:
                # A library of the first release would load its kernels without asking.
                raise driver.not_loaded()
            targets.check_runnable(self._target, "the kernel")
            library = self._library = Library(self._image)
        # It shares this process's threads and workspaces. Older ones lack the second symbol.
        for symbol, own in _SHARED.items():
            with contextlib.suppress(ValueError):
                ctypes.c_void_p.from_address(library.address(symbol)).value = own
        outs = (request.addresses.get(len(views) + number) for number in range(len(results)))
        made = [
            commands.caller() if n in interface.found else out or commands.allocate(n, results[n])
            for n, out in enumerate(outs)
        ]
        frame = [*(request.addresses[at] for at in interface.arrays), *made]
        frame += [*request.scalars.values(), *interface.geometry(views, sizes), *request.queue]
        call = commands.call(library.address("akg_entry"), _STACK_BYTES, frame)
        # No pass sweeps more than this, whichever way the operands broadcast.
        return Work([call], results, math.prod({view.size for view in views}), library)

    def failure(self, views: Sequence[View], status: int) -> Exception:
        if status != Status.WRONG_GPU:
            return super().failure(views, status)
        return TargetError(
            f"the kernel is for {self._target.name} and later, but this GPU is older; compile it "
            'with target="cuda"'
        )

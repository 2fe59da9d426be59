"""Calls the entry of a compiled library, on the CPU or on a GPU."""

import contextlib
import ctypes
import math
from collections.abc import Sequence

from akg_compare.compiler.export.interface import Interface
from akg_compare.errors import TargetError
from akg_compare.frontend.dispatch.runner import Request, Runner, Work
from akg_compare.ir.plan import commands, families, variants
from akg_compare.ir.plan.commands import Code, Number, Status, compute
from akg_compare.ir.plan.strided import View
from akg_compare.ir.shapes.dims import Dim
from akg_compare.runtime import _native, driver, targets
from akg_compare.runtime.loading import Library

# A library of the first release runs its kernels on the stack that it is called with.
_STACK_BYTES = 4 << 20
_SHARED = {
    "akg_runner": _native.runner_address(),
    "akg_gpu_launcher": _native.launcher_address(),
    "akg_host_memory": _native.pool_address(),
}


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
        # It shares this process's threads, workspaces and pool. Older ones lack some symbols.
        for symbol, own in _SHARED.items():
            with contextlib.suppress(ValueError):
                ctypes.c_void_p.from_address(library.address(symbol)).value = own
        # No pass sweeps more than this, whichever way the operands broadcast.
        elements = math.prod({view.size for view in views})
        dense, checks = dict(enumerate(results)), list[Number]()
        geometry = interface.geometry(views, sizes)
        if is_family := bool(request.queue and request.geometry):
            dense, geometry, checks = self._generalised(request)
        outs = (request.addresses.get(len(views) + number) for number in range(len(results)))
        made = [
            commands.caller() if n in interface.found else out or commands.allocate(n, dense[n])
            for n, out in enumerate(outs)
        ]
        frame = [*(request.addresses[at] for at in interface.arrays), *made]
        frame += [*request.scalars.values(), *geometry, *request.queue]
        call = commands.call(library.address("akg_entry"), _STACK_BYTES, frame)
        return Work([*checks, call], results, elements, library, is_family)

    def _generalised(self, request: Request) -> tuple[dict[int, View], list[Number], list[Number]]:
        """Return the results and the frame's geometry for a family, and the checks of `bind`."""
        own, numbers, strides = self._interface, *(iter(request.geometry[n::2]) for n in (0, 1))

        def at_call(view: View) -> View:
            axes = zip(view.shape, numbers, strict=False)
            return families.operand(view, tuple(1 if n == 1 else free for n, free in axes), strides)

        outs, views = [at_call(request.out)] if request.out else [], [*map(at_call, request.views)]
        ports = [*zip(own.outputs, outs, strict=False)]
        ports += [(spec, views[at]) for at, spec in own.arrays.items()]
        axes = [axis for spec, view in ports for axis in zip(spec.shape, view.shape, strict=True)]
        named = {size.name: n for size, n in axes if isinstance(size, Dim) and size.name}
        sizes = variants.Sizes(named)
        holds = [compute(Code.EQUAL, sizes(size), n) for size, n in axes]
        holds += [variants.broadcasts_to(*map(sizes, pair)) for pair in own.broadcasts]
        dense = {n: sizes.dense(spec) for n, spec in enumerate(own.outputs) if n not in own.found}
        checks = [commands.require(each, Status.BAD_SIZE) for each in holds]
        return dense, own.geometry(views, named), checks

    def failure(self, views: Sequence[View], status: int) -> Exception:
        if status != Status.WRONG_GPU:
            return super().failure(views, status)
        return TargetError(
            f"the kernel is for {self._target.name} and later, but this GPU is older; compile it "
            'with target="cuda"'
        )

"""Runs one program on arrays in memory, with a plan for each family of layouts that it meets."""

import array
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, Error, ShapeError
from akg_compare.interop.dlpack import Borrowed, as_array
from akg_compare.interop.kinds import view_of
from akg_compare.interop.session import Session
from akg_compare.ir.faults import FAILURES
from akg_compare.ir.operands import Operand
from akg_compare.ir.ops import Op
from akg_compare.ir.plan import calls, commands, encoding, families, launching, passes, scalars
from akg_compare.ir.plan.commands import Command, Listed, Number, Status
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import Program
from akg_compare.ir.shapes.dims import symbols_in
from akg_compare.ir.shapes.sizes import Guard
from akg_compare.runtime import _native, driver, kernels, settings, targets
from akg_compare.runtime.targets import Target

Views = Sequence[View]
K = TypeVar("K")
V = TypeVar("V")

PLANS_REMEMBERED = 1024
# Below this many elements a kernel ends sooner than another thread could take the GIL.
_RELEASE_GIL_FROM = 2048
_INSTALLED_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_FAILURES: dict[Status, tuple[type[Exception], str]] = {
    **{Status[fault.name]: failure for fault, failure in FAILURES.items()},
    Status.BAD_SIZE: (
        ShapeError,
        "in the call on {}, a selection or a bincount has another length than what it meets, or a "
        "size does not fit a reshape, a join, a window, the k of topk or your own TE; take all "
        "the operands with one mask, give one minlength, or check the sizes",
    ),
}


class Request(NamedTuple):
    """What a plan is made from: the operands, and the numbers that stand for them in commands."""

    views: Views
    out: View | None
    target: Target
    c_order: bool
    # The address of each array that is given, by its number, and each SCALAR term, by its position.
    addresses: dict[int, Number]
    scalars: dict[int, Number]
    # The sizes and strides, if the plan may serve the call's family; a GPU's device and stream.
    geometry: Sequence[Command]
    queue: Sequence[Command]
    is_capturing: bool = False


class Work(NamedTuple):
    """A request's commands, the arrays that those write, and what keeps their kernels loaded."""

    commands: Iterable[Listed]
    arrays: Views
    elements: int
    keep: object
    is_family: bool = False


class NativePlan(NamedTuple):
    """`native/dispatch.c` reads the first nine fields."""

    commands: bytes
    dtypes: tuple[np.dtype, ...]
    results: int
    is_tuple: bool
    is_long: bool
    # Whether small intermediate arrays share one block of a GPU's memory.
    carves: bool
    # Whether `out` may be one of the operands.
    in_place: bool
    # The last operands, if the plan holds them itself, and the family of all with those.
    captured: tuple[np.ndarray, ...] | None
    family: object
    is_family: bool
    scalar_terms: list[int]
    keep: object


# A call on a GPU by its exact views, target and order; then its plan, its family and its geometry.
_GpuKey = tuple[Views, View | None, Target, bool]
_GpuPlan = tuple[NativePlan, object, tuple[int, ...]]


class CacheSlot(NamedTuple):
    """Where a call's plan goes, so that C can repeat the call alone."""

    table: dict[object, object]
    options: object
    # `out` and the operands, as the caller gave them. Operand further operands are constants.
    given: tuple[Operand, ...]

    def add(self, plan: NativePlan, family: object, operands: Sequence[Operand]) -> None:
        if key := _native.key(plan.is_family, self.options, *self.given):
            if captured := operands[len(self.given) - 1 :]:
                plan = plan._replace(captured=(*map(_as_array, captured),), family=family)
            remember(self.table, key, plan)


def _as_array(operand: Operand) -> Operand:
    """Return a GPU's memory as an array that C can describe, and nothing may read."""
    return as_array(operand) if isinstance(operand, Borrowed) else operand


@functools.lru_cache(maxsize=PLANS_REMEMBERED)
def _requested(request: bytes, types: tuple[object, ...]) -> tuple[int, View]:
    """Return the number and the view of an array that the launcher asks for."""
    number, *axes = array.array("q", request)
    rank = len(axes) // 2
    return number, View.of_bytes(dtypes.name_of(types[number]), axes[:rank], axes[rank:])


def remember(table: dict[K, V], key: K, value: V) -> None:
    """Add to a table that C reads and threads share. When it is full, one entry makes room."""
    # Operand one: evicting the oldest would miss every time on a cycle of just too many shapes.
    with contextlib.suppress(RuntimeError, StopIteration, KeyError):
        while len(table) >= PLANS_REMEMBERED and key not in table:
            del table[next(itertools.islice(table, hash(key) % PLANS_REMEMBERED, None))]
    table[key] = value


class Runner:
    """Has a kernel made for each layout. A compiled library overrides the first three methods."""

    def __init__(
        self, program: Program, is_tuple: bool = False, guards: Sequence[Guard] = ()
    ) -> None:
        self.program, self.is_tuple, self._guards = program, is_tuple, guards
        self._plans: dict[object, NativePlan] = {}
        self._on_gpus: dict[_GpuKey, _GpuPlan] = {}
        # The views of the calls whose `out` has been checked.
        self._checked: dict[tuple[View, ...], bool] = {}

    def results(self, views: Views) -> list[View]:
        """Return the results' shapes and dtypes, in C order."""
        split = passes.split(self.program, [view.shape for view in views])
        return [View.dense(split.arrays[n].dtype, split.arrays[n].shape) for n in split.results]

    def can_write_to(self, out: View, is_operand: bool) -> bool:
        """Say whether kernels may write straight to `out`, which is an operand or overlaps none."""
        # A reduction's result may be filled first, so it has no gaps.
        return self.program.writes_in_place or (
            out.is_dense and not (self.program.faults or is_operand)
        )

    def work(self, request: Request) -> Work:
        """Return what serves a request, with its code loaded."""
        is_cuda = bool(request.queue)
        plan = calls.plan(self.program, request.views, request.out, request.c_order, is_cuda)
        self.check_memory(request, arrays := list(plan.arrays.values()))
        found = [kernels.find(step, request.target, request.is_capturing) for step in plan.steps]
        elements = sum(step.elements for step in plan.steps if isinstance(step.elements, int))
        given = {len(request.views): request.out} if request.out else {}
        given |= dict(enumerate(request.views))
        family = request.geometry and families.generalised(
            self.program, plan, given, request.geometry, self._guards
        )
        plan, checks = family or (plan, [])
        memory = launching.Buffers(request.addresses)
        memory = memory if is_cuda else memory._replace(most_bytes=_INSTALLED_BYTES)
        loaded = [kernel for kernel, _ in found]
        listed = launching.commands_for(plan, loaded, memory, request.scalars, is_cuda)
        return Work([*checks, *listed], arrays, elements, found, bool(family))

    def check_memory(self, request: Request, arrays: Views) -> None:
        """Refuse results that the system might promise to hold, only to kill the process later."""
        sizes = (view.nbytes for view in arrays[request.out is not None :])
        needed = sum(size for size in sizes if isinstance(size, int))
        if needed > _INSTALLED_BYTES and not request.queue:
            needs, has = (f"{size / 2**30:,.0f}" for size in (needed, _INSTALLED_BYTES))
            raise self._too_large(request.views, f"it needs {needs} GiB and there are {has}")

    def on_host(
        self, out: Operand, operands: Sequence[Operand], entry: CacheSlot | None = None
    ) -> Operand:
        """Return the results."""
        views, target = tuple(map(view_of, operands)), None if out is None else view_of(out)
        family = _native.key(True, None, out, *operands)
        plan = self._plans.get((views, target)) or self._plans.get(family)
        if target is not None:
            if plan is None:
                self.check_out(target, views)
            fits = out.flags.aligned and out.dtype.isnative
            in_place = self.can_write_to(target, is_operand=True)
            fits = fits and (in_place or self.can_write_to(target, is_operand=False))
            if not fits or _native.overlaps(in_place, out, *operands):
                np.copyto(out, self.on_host(None, operands))
                return out
        if plan is None:
            settings.whole_number("AKG_COMPARE_NUM_THREADS")
            settings.whole_number("AKG_COMPARE_POOL_MB", least=0)
            plan = self._plan(views, target, targets.host(), False, is_family=family is not None)
            remember(self._plans, family if plan.is_family else (views, target), plan)
        values = self.program.scalar_values(operands, plan.scalar_terms)
        if entry:
            entry.add(plan, family, operands)
        try:
            result = _native.run(plan, plan.is_family, values, out, *operands)
        except MemoryError as error:
            raise self._too_large(views, str(error)) from None
        if type(result) is int and plan.is_family and result == Status.BAD_SIZE:
            # The family's plan assumed a relation among the sizes that does not hold here.
            remember(self._plans, (views, target), self._plan(views, target, targets.host(), False))
            return self.on_host(out, operands, entry)
        if type(result) is int:
            raise self.failure(views, result)
        return result

    def on_gpu(
        self,
        session: Session,
        out: Borrowed | None,
        operands: Sequence[Operand],
        entry: CacheSlot | None = None,
    ) -> list[Operand]:
        """Queue the call, and return the results that it made. It waits only to read a flag."""
        views, queue = tuple(map(view_of, operands)), session.queue
        c_order = not session.adapter.has_allocator
        key = views, out and out.view, driver.target_of(queue.device), c_order
        plan, family, geometry = self._on_gpus.get(key) or self._for_gpu(
            key, session, out, operands
        )
        values = self.program.scalar_values(operands, terms) if (terms := plan.scalar_terms) else []
        results: dict[int, tuple[int, Callable[[], Operand]]] = {}

        def allocate(request: bytes) -> int:
            number, view = _requested(request, plan.dtypes)
            if number >= plan.results:
                return session.scratch(view.nbytes, temporaries)
            results[number] = session.empty(view)
            return results[number][0]

        inputs = [*[getattr(each, "address", 0) for each in (out, *operands)], *geometry]
        try:
            with session, contextlib.ExitStack() as temporaries:
                status = _native.queue(plan, allocate, values, queue.device, queue.stream, *inputs)
        except MemoryError as error:
            raise self._too_large(views, str(error)) from None
        if status == Status.BAD_SIZE and plan.is_family:
            plan = self._plan(*key, False, session.is_capturing)
            remember(self._on_gpus, key, (plan, None, ()))
            return self.on_gpu(session, out, operands, entry)
        if status:
            raise self.failure(views, status)
        if entry:
            entry.add(plan, family, operands)
        return [hand_over() for _, (_, hand_over) in sorted(results.items())]

    def _for_gpu(
        self, key: _GpuKey, session: Session, out: Borrowed | None, operands: Sequence[Operand]
    ) -> _GpuPlan:
        arrays = [*map(_as_array, (out, *operands))]
        family = _native.key(True, None, *arrays)
        if (plan := self._plans.get((family, *key[2:]))) is None:
            plan = self._plan(*key, family is not None, session.is_capturing)
        if plan.is_family:
            remember(self._plans, (family, *key[2:]), plan)
        shaped = (n for n in arrays if plan.is_family and isinstance(n, np.ndarray))
        axes = [axis for n in shaped for axis in zip(n.shape, n.strides, strict=True)]
        remember(self._on_gpus, key, found := (plan, family, sum(axes, ())))
        return found

    def check_out(self, out: View, views: Views) -> None:
        """Refuse an `out=` that cannot take the result."""
        if (key := (*views, out)) in self._checked:
            return
        result, given = self.results(views)[0], calls.describe(self.program, views) or "the scalars"
        if self.is_tuple:
            cause = "out= takes one array, but the function returns a tuple"
            raise DTypeError(f"{cause}; omit it")
        if symbols_in(result.shape):
            raise ShapeError("out= cannot take a result whose length the data decides; omit it")
        # A result that is only copied has that name itself.
        subject = "the result" + f" of {given}" * (self.program.names != ("the result",))
        if out.shape != result.shape:
            raise ShapeError(
                f"out has shape {out.shape}, but {subject} has {result.shape}; "
                "pass an array of that shape"
            )
        if out.dtype != result.dtype:
            raise DTypeError(
                f"out has dtype {out.dtype}, but {subject} has {result.dtype}; "
                "pass an array of that dtype, or convert the result with dtype= or ac.astype"
            )
        if out.may_overlap_itself:
            raise ShapeError("out has elements that may share memory; pass a copy of it")
        remember(self._checked, key, True)

    def failure(self, views: Views, status: int) -> Exception:
        """Return the error that a status stands for."""
        if status >= Status.CUDA_FAILED - 1:
            return driver.failure(status - Status.CUDA_FAILED)
        if status == Status.NOT_LOADED:
            return driver.not_loaded()
        if status == Status.NOT_CAPTURABLE:
            return driver.not_captured(
                f"on {calls.describe(self.program, views)} it must read back a length that the "
                "data decides, or a flag such as that of a zero divisor or a bad index"
            )
        if status not in _FAILURES:
            return self._too_large(views, "it, or an intermediate value, could not be allocated")
        kind, text = _FAILURES[Status(status)]
        return kind(text.format(calls.describe(self.program, views) or "scalars"))

    def _too_large(self, views: Views, reason: str) -> MemoryError:
        return MemoryError(
            f"the result of {calls.describe(self.program, views)} does not fit in memory "
            f"({reason}); check the shapes, or reduce it in a fused function with ac.count, ac.any "
            "or ac.packbits"
        )

    def _plan(
        self,
        views: Views,
        out: View | None,
        target: Target,
        c_order: bool,
        is_family: bool = False,
        is_capturing: bool = False,
    ) -> NativePlan:
        axes = sum(len(view.shape) for view in (out, *views) if view) if is_family else 0
        counts = 2 * (target.kind == "cuda"), 1 + len(views), 2 * axes
        queue, (result, *operands), geometry = ([Command() for _ in range(n)] for n in counts)
        addresses: dict[int, Number] = dict(enumerate([*operands, *([result] if out else [])]))
        terms = [at for at, term in enumerate(self.program.terms) if term.op is Op.SCALAR]
        values = dict(zip(terms, self._scalars(terms, views, operands), strict=True))
        request = Request(views, out, target, c_order, addresses, values, geometry, queue)
        work = self.work(request._replace(is_capturing=is_capturing))
        varying = [at for at in terms if isinstance(values[at], Command)]
        inputs = [*queue, result, *operands, *(geometry if work.is_family else ())]
        code = encoding.encode(inputs, work.commands, [values[at] for at in varying])
        types = tuple(dtypes.to_numpy(view.dtype) for view in work.arrays)
        count, is_family = len(self.program.results), work.is_family
        is_long = bool(queue) or work.elements >= _RELEASE_GIL_FROM
        in_place = out is not None and self.can_write_to(out, is_operand=True)
        native = code, types, count, self.is_tuple, is_long, not c_order, in_place, None, None
        return NativePlan(*native, is_family, varying, work.keep)

    def _scalars(self, terms: list[int], views: Views, inputs: list[Command]) -> list[Number]:
        pairs = zip(views, inputs, strict=True)
        given = [scalars.Scalar(not dtypes.is_inexact(view.dtype), n) for view, n in pairs]
        if all(view.dtype != "weak_complex" for view in views):
            with contextlib.suppress(Error):
                return scalars.translate(self.program, terms, given)
        # The launcher then gives up at once, unless Python has worked them out.
        return [commands.require(0, Status.SCALAR_OVERFLOW) for _ in terms]

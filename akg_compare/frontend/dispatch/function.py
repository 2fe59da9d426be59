"""The one path of a call: see where its operands are, then trace, plan and run."""

from __future__ import annotations

import functools
import pkgutil
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from akg_compare.errors import DTypeError, Error, ShapeError
from akg_compare.forks import no_fork
from akg_compare.frontend.dispatch.runner import CacheSlot, Runner, remember
from akg_compare.interop import kinds, torch_tensors
from akg_compare.interop.adapter import Adapter, Place
from akg_compare.interop.dlpack import Borrowed, overlaps
from akg_compare.interop.session import CONSTANT, Session
from akg_compare.interop.te_tensors import TE
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import Kind, Operand, argument, kind_of
from akg_compare.ir.program import finish
from akg_compare.ir.shapes.dims import Shape, Size, evaluate
from akg_compare.ir.shapes.sizes import Guard, of_arguments
from akg_compare.runtime import _native

# Whatever a function fixes at trace time: hashable, and None when there is nothing.
Options = Any
# What a call returns: arrays of the operands' library, alone or in containers.
Returned = Any
Names = Sequence[str]
Shapes = Sequence[Shape]
CAPTURED = "a captured array"
# How many lists of guarded sizes are remembered for one signature, beside the latest.
_KINDS_OF_TRACE = 15

_functions: weakref.WeakSet[Function] = weakref.WeakSet()


class Results(NamedTuple):
    """What a trace gives: nodes, whether they came as a tuple, and the arrays that it captured."""

    nodes: Sequence[Node]
    is_tuple: bool = False
    captured: Sequence[Operand] = ()
    # What the tracer makes of the values, unless they are all that the function returns.
    outcome: Any = None
    # The operands that the last nodes are written to.
    written: tuple[int, ...] = ()
    # What the sizes must be for this trace to serve a call.
    guards: tuple[Guard, ...] = ()

    @property
    def is_plain(self) -> bool:
        """Whether C can repeat the call: it just returns values, and captures only constants."""
        return not self.outcome and all(isinstance(n, kinds.Listed) for n in self.captured)

    def pack(self, values: Sequence[Operand]) -> Returned:
        """Return a value for each node, in the form that the function returned."""
        if self.outcome:
            return Unfinished(self, values)
        return tuple(values) if self.is_tuple else values[0]


class Unfinished(NamedTuple):
    """The values of a trace that has an outcome. There are none if they were written in place."""

    results: Results
    values: Sequence[Operand]


class Specialised(NamedTuple):
    """A function for one signature."""

    results: Results
    runner: Runner


def forget_plans() -> None:
    """Make every function plan again, and so see new tuning records."""
    for function in list(_functions):
        function.table.clear()
        function.traces.clear()


class Function:
    """An operator or a fused function. `call(options, out, *operands)` runs it."""

    # Whether it stands for the user's own function, which a framework could differentiate.
    is_users = False
    # Its name, if it is an operator that is not elementwise.
    needs_arrays = ""

    def __init__(self) -> None:
        self.table: dict[object, object] = {}
        self.traces: dict[object, Specialised] = {}
        # For each signature, the sizes that its traces have guards on.
        self._guarded: dict[object, tuple[tuple[Size, ...], ...]] = {}
        self.call = _native.dispatcher((self.table, self.route, True, False), False)
        _functions.add(self)

    def names(self, options: Options, count: int) -> Names:
        """Return what error messages call the operands."""
        raise NotImplementedError

    def trace(self, options: Options, operands: list[Node], shapes: Shapes) -> Results:
        """Build the results from a node for each operand."""
        raise NotImplementedError

    def traced(self, options: Options, kinds: tuple[Kind, ...], shapes: Shapes = ()) -> Specialised:
        """Return the program for operands of these kinds and shapes, tracing it the first time."""
        known = self._guarded.get((options, kinds), ())
        for sizes in known:
            if found := self.traces.get((options, kinds, _guard_values(sizes, shapes))):
                return found
        results = self.trace(options, [argument(*each) for each in enumerate(kinds)], shapes)
        names = [*self.names(options, len(kinds)), *[CAPTURED] * len(results.captured)]
        runner = Runner(finish(results.nodes, names), results.is_tuple, results.guards)
        asked = tuple(size for size, _ in results.guards)
        if str(asked) not in map(str, known):
            remember(self._guarded, (options, kinds), (asked, *known[:_KINDS_OF_TRACE]))
        found = Specialised(results, runner)
        remember(
            self.traces, (options, kinds, tuple((str(n), v) for n, v in results.guards)), found
        )
        return found

    def route(self, options: Options, out: Operand, operands: tuple[Operand, ...]) -> Returned:
        """Handle a call that has no native plan yet, or whose operands are not plain arrays."""
        names, place = self.names(options, len(operands)), kinds.place_of(*operands)
        if place is Place.TE:
            return self._on_te(options, out, operands, names)
        if place is Place.DASK:
            with no_fork:
                from akg_compare.frontend.dispatch import on_dask
            if out is not None:
                raise DTypeError("out= cannot take a lazy result; use dask.array.store on it")
            return on_dask.apply(functools.partial(self.trace, options), operands, names, CAPTURED)
        place = place if out is None else max(place, kinds.place_of(out))
        if place is Place.TRACED:
            traced = kinds.adapter_of(kinds.model_of([*operands, out])).traced_call
            return _handler(traced)(self, options, out, operands)
        if kinds.gives_jax(operands):
            return _handler(kinds.JAX.eager_call)(self, options, out, operands)
        if out is not None:
            kinds.adapter_of(out).check_out(out)
        run = self._on_gpu if place is Place.GPU else self._on_host
        result = run(options, out, operands, names)
        torch_tensors.warn_if_detached(operands, _values_of(result))
        if out is None:
            return result
        kinds.adapter_of(out).mark_written(out)
        return out

    def _on_host(
        self, options: Options, out: Operand, operands: Sequence[Operand], names: Names
    ) -> Returned:
        taken = [kinds.take(each, name) for each, name in zip(operands, names, strict=True)]
        target = None if out is None else kinds.adapter_of(out).to_numpy(out, "out")
        _require_writable(target is None or target.flags.writeable)
        if any(new is not old for new, old in zip((target, *taken), (out, *operands), strict=True)):
            result = self.call(options, target, *taken)
            model = next((n for n in operands if kinds.adapter_of(n) is not kinds.DEFAULT), None)
            return _converted(kinds.adapter_of(model), model, result) if out is None else out
        shapes = [getattr(each, "shape", ()) for each in taken]
        results, runner = self.traced(options, tuple(map(kind_of, taken)), shapes)
        if results.is_plain:
            constants = (kinds.take(each, CAPTURED) for each in results.captured)
            entry = CacheSlot(self.table, options, (out, *taken))
            return runner.on_host(out, [*taken, *constants], entry)
        if kinds.place_of(*results.captured) is Place.TRACED:
            traced = kinds.adapter_of(kinds.model_of(results.captured)).traced_call
            return _handler(traced)(self, options, out, operands)
        torch_tensors.warn_if_detached(results.captured, results.nodes)
        taken += (kinds.take(each, CAPTURED) for each in results.captured)
        only = taken[results.written[0]] if results.written and not results.is_tuple else None
        if only is not None and only.flags.writeable:
            runner.on_host(only, taken)
            return results.pack([])
        result = runner.on_host(out, taken)
        return results.pack(result if results.is_tuple else [result])

    def _on_gpu(
        self, options: Options, out: Operand, operands: Sequence[Operand], names: Names
    ) -> Returned:
        session = Session([*operands, out], [*names, "out"])
        taken = [session.take(each, name) for each, name in zip(operands, names, strict=True)]
        described = (
            (kind_of(n)[0], None) if isinstance(n, np.generic) else kind_of(getattr(n, "view", n))
            for n in taken
        )
        shapes = [each.view.shape if isinstance(each, Borrowed) else () for each in taken]
        results, runner = self.traced(options, tuple(described), shapes)
        taken = [each.item() if isinstance(each, np.generic) else each for each in taken]
        torch_tensors.warn_if_detached(results.captured, results.nodes)
        taken += (session.borrow(each, CAPTURED) for each in results.captured)
        is_native = session.adapter is kinds.TORCH and results.is_plain
        is_native = is_native and all(each.owner is CONSTANT for each in taken[len(operands) :])
        entry = CacheSlot(self.table, options, (out, *operands)) if is_native else None
        if out is None:
            return results.pack(runner.on_gpu(session, None, taken, entry))
        target, views = session.borrow(out, "out"), [kinds.view_of(each) for each in taken]
        _require_writable(target.is_writable)
        runner.check_out(target.view, views)
        is_operand = any(getattr(each, "address", None) == target.address for each in taken)
        if not runner.can_write_to(target.view, is_operand) or overlaps(target, taken):
            taken = [session.borrow(runner.on_gpu(session, None, taken)[0], "the result")]
            runner, entry = _copier(kind_of(target.view)), None
        return runner.on_gpu(session, target, taken, entry)

    def _on_te(
        self, options: Options, out: Operand, operands: Sequence[Operand], names: Names
    ) -> Returned:
        with no_fork:
            from akg_compare.te.user_scalars import NOT_ELEMENTWISE, Scalars
            from akg_compare.te.user_tensors import Leaves
        if out is not None:
            raise DTypeError("out= takes an array, but TE tensors give a new tensor; omit it")
        leaves = Leaves() if any(map(TE().is_whole, operands)) else Scalars()
        if isinstance(leaves, Scalars) and self.needs_arrays:
            raise DTypeError(NOT_ELEMENTWISE.format(self.needs_arrays))
        nodes = list(map(leaves.node, operands, names))
        results = self.trace(options, nodes, leaves.shapes)
        if results.captured:
            raise DTypeError(
                "the function uses a captured array or tensor beside TE tensors; pass it as an "
                "argument, as a te.placeholder"
            )
        return results.pack(leaves.results(results.nodes))


@functools.cache
def _handler(name: str) -> Callable[..., Returned]:
    with no_fork:
        return pkgutil.resolve_name(name)


def _values_of(result: Returned) -> Sequence[Operand]:
    if isinstance(result, Unfinished):
        return result.results.nodes
    return result if isinstance(result, tuple) else [result]


@functools.cache
def _copier(kind: Kind) -> Runner:
    return Runner(finish([argument(0, kind)], ["the result"]))


def _require_writable(is_writable: bool) -> None:
    if not is_writable:
        cause = "out is read-only, or its library shares only a copy of it"
        raise ShapeError(f"{cause}; pass a writable array, or omit out=")


def _converted(adapter: Adapter, model: Operand, result: Returned) -> Returned:
    if isinstance(result, Unfinished):
        return result._replace(values=_converted(adapter, model, tuple(result.values)))
    if not isinstance(result, tuple):
        # A captured array may have had the call traced, and then its framework gave the result.
        is_ours = isinstance(result, np.ndarray | np.generic)
        return adapter.give(model, result) if is_ours else result
    return tuple(_converted(adapter, model, each) for each in result)


def _guard_values(sizes: Sequence[Size], shapes: Shapes) -> object:
    try:
        given = of_arguments(shapes) if sizes else {}
        return tuple((str(size), evaluate(size, given)) for size in sizes)
    except Error:
        return None

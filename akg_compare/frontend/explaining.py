"""`Fused.explain`: which way a call goes, its passes over memory, and its breaks."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import html
import inspect
import itertools
import os
import re
import sys
import traceback
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet, Sequence
from typing import NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.forks import no_fork
from akg_compare.frontend import bytecode, origins, pytrees, running
from akg_compare.frontend.annotated import results as annotated
from akg_compare.frontend.captures import Captures, is_fused
from akg_compare.frontend.containers import Flattened
from akg_compare.frontend.dispatch import pieces
from akg_compare.frontend.dispatch.function import CAPTURED, Results, Shapes
from akg_compare.frontend.origins import Origin
from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.running import CallForm
from akg_compare.frontend.stepwise import recording, routing, tapes
from akg_compare.frontend.stepwise.routing import Route, Router, Survey, Way
from akg_compare.frontend.stepwise.tapes import Break
from akg_compare.frontend.tracing import Array, UserFunction
from akg_compare.frontend.values import step_listener
from akg_compare.frontend.whole import Version, _SingleCall
from akg_compare.interop import kinds
from akg_compare.interop.adapter import Place
from akg_compare.interop.session import Session
from akg_compare.ir.nodes import Node, post_order
from akg_compare.ir.plan import passes
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import numbered, reachable
from akg_compare.ir.reductions import REDUCTIONS, Form, ufunc_of
from akg_compare.ir.shapes.dims import Shape

# What to call the rows of the reduction table that have no public name.
_REDUCTIONS = {
    **dict.fromkeys(("_sum_in_float64", "_sum_compensated"), "sum"),
    **dict.fromkeys(("_bits", "_marks"), "packbits"),
    **dict.fromkeys(("_ranks", "_running_count"), "running count"),
    **dict.fromkeys(("_filter", "_compact"), "selection"),
    "_highest": "max",
    "_lowest": "min",
    "_first_of_some": "first",
    "_bins": "bincount",
}
_PLACE = re.compile(r'\n  File "(.*)", line (\d+)')
_HEADINGS = {"whole": "is traced whole", "stepwise": "runs step by step", "plain": "runs unfused"}


class Value(NamedTuple):
    """An array that a pass reads or writes, and the reduction that gives it, if one does."""

    name: str
    dtype: str
    shape: Shape
    reduction: str = ""

    def __str__(self) -> str:
        described = f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"
        return f"{described}, by {self.reduction}" if self.reduction else described


class Pass(NamedTuple):
    """One kernel's loops, its arrays, and the line of the last step that it runs."""

    shape: Shape
    reads: tuple[Value, ...]
    stores: tuple[Value, ...]
    reduces: tuple[Value, ...]
    file: str
    line: int

    def __str__(self) -> str:
        own = (f"\n  {way:8}{n}" for way in self._fields[1:4] for n in getattr(self, way))
        return f"pass over {self.shape} {_at(self.file, self.line)}{''.join(own)}"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """What `Fused.explain` returns. It prints as the call's passes and breaks, in order.

    `route` is "whole" for kernels alone, "stepwise" for Python with its array steps fused, or
    "plain" for the function as it is. `reason` says why it is not "whole", or else is "".
    `retraces` says why the function's Python runs on every call, with its line, or is None.
    """

    route: str
    reason: str
    retraces: str | None
    _name: str
    _events: list[Pass | Break]
    # What the events are, if not simply those of this call.
    _note: str = ""

    @property
    def kernels(self) -> list[Pass]:
        """Each pass over memory, with `shape`, `reads`, `stores`, `reduces`, `file` and `line`.

        Each array in those three has a `name`, a `dtype`, a `shape` and a `reduction`.
        """
        return [each for each in self._events if isinstance(each, Pass)]

    @property
    def breaks(self) -> list[Break]:
        """Each step that its own library runs, with `step`, `file` and `line`."""
        return [each for each in self._events if isinstance(each, Break)]

    def __repr__(self) -> str:
        lines = [f"{self._name} {_HEADINGS[self.route]}."]
        lines += [f"Python runs on every call: {self.retraces}."] * bool(self.retraces)
        lines += [f"It is not fused, as {self.reason}."] * (self.reason not in ("", self.retraces))
        lines += [self._note] * bool(self._note and self._events)
        # A loop repeats its steps.
        for text, count in collections.Counter(map(_text, self._events)).items():
            first, *rest = text.splitlines()
            lines += first + f", {count} times" * (count > 1), *rest
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def _text(event: Pass | Break) -> str:
    return f"break for {event.step} {_at(*event[1:])}" if isinstance(event, Break) else str(event)


def _at(file: str, line: object) -> str:
    return f"at {os.path.basename(file)}:{line}"


def _short(reason: str, function: UserFunction) -> str:
    """Return a reason with its line, but not its advice, which is for a strict function."""
    cause = re.split(r"[;\n]|\. [A-Z]", reason)[0]
    place = _PLACE.search(reason and reason + bytecode.place_of(function))
    cause = "it branches on the data" if "has no truth value" in cause else cause
    return f"{cause}, {_at(*place.groups())}" if place else cause


def explain(
    version: Version, route: Route, given: Sequence[PyTree], named: dict[str, PyTree], out: Array
) -> Explanation:
    """Describe a call for which the router has chosen this route."""
    function, everything = version.function, (*given, *named.values())
    name, call = getattr(function, "__name__", "The function"), CallForm(tuple(named))
    if kinds.place_of(*everything) in (Place.TRACED, Place.TE):
        raise DTypeError("explain takes arrays, and not a tracer's or TE's; call it on real ones")
    survey, events = Survey(call, everything), list[Pass | Break]()
    large = f"{routing.LEAST_ELEMENTS:,} elements"
    if route.has_trace:
        copies, keywords = _copied((given, named), {})
        try:
            function(*copies, **keywords)
        except Exception:
            route = Route(Way.WHOLE)
    if route.way is Way.WHOLE or route.is_small:
        is_final = not isinstance(version, Router) or survey.is_staged
        planned = _Planned(function, _is_strict(version, everything))
        # A trace reads no data, but a strict one may hand a container over as it is.
        memo = {id(each): each for each in everything if hasattr(each, "dtype")}
        copies = _copied(everything, memo) if planned.is_strict else everything
        declined = () if is_final else (routing._DeclinedError, *routing._REFUSALS)
        try:
            events += planned.passes(call, copies, out)
        except declined as error:
            # Only a call finds out whether columns and a GPU's arrays trace whole.
            route = planned._declined(error)
        else:
            if route.is_small:
                reason = _short(route.reason, function)
                note = f"With a step of {large}, it is traced whole:"
                return Explanation("plain", reason, reason, name, events, note)
            note = "Dask runs these steps block by block:" * planned.is_lazy
            cause = _short(planned.why or getattr(version, "cause", ""), function) or None
            return Explanation("whole", "", cause, name, events, note)

    def hear(event: tapes.Pass | Break) -> None:
        if isinstance(event, Break):
            events.append(event)
        else:
            events.extend(_Planned(event.function, True, event).passes(None, event.operands))

    retraces, code = _short(route.reason, function), recording.code_of(function)
    if isinstance(code, str) or not survey.largest:
        reason = "no argument is a plain NumPy array or a tensor that holds numbers"
        return Explanation("plain", code if isinstance(code, str) else reason, retraces, name, [])
    copies, keywords = _copied((given, named), {})
    own = routing.observed(function, copies, keywords, hear, functools.partial(_followed, events))
    if not own.recorded and survey.largest > 1:
        return Explanation("plain", "none of its own steps gains by it", retraces, name, events)
    if survey.largest >= routing.LEAST_ELEMENTS:
        if route.has_paid is False or (
            own.has_paid(survey.largest) is False and not route.has_paid
        ):
            reason, note = "its passes save less than recording them costs", "Step by step, it has:"
            return Explanation("plain", reason, retraces, name, events, note)
        return Explanation("stepwise", retraces, retraces, name, events)
    note = "With such an argument, it runs step by step:"
    return Explanation("plain", f"no argument has {large}", retraces, name, events, note)


def _is_strict(version: Version, arguments: Sequence[PyTree]) -> bool:
    """Say whether a trace would run the function itself, and so have its effects."""
    if not isinstance(version, Router):
        return True
    return (survey := Survey(None, arguments)).is_staged or version._tries_strictly(
        survey, arguments
    )


def _followed(events: list[Pass | Break], callee: PyTree) -> UserFunction | None:
    """Return what calls a fused function or method, and adds its passes and breaks to `events`."""
    owner = (callee.__self__,) if inspect.ismethod(callee) else ()
    held = vars(callee.__func__).get("explain") if owner and hasattr(callee, "explain") else None
    fused: PyTree = getattr(held, "__self__", callee)
    if not is_fused(fused):
        return None

    def call(*given: PyTree, **named: PyTree) -> PyTree:
        out = None if fused._current.takes_out else named.pop("out", None)
        route, version = fused._route((*owner, *given), named), fused._current
        is_traced = route.way is Way.WHOLE or route.has_trace
        if not (is_traced or isinstance(recording.code_of(version.function), str)):
            result = recording.stepwise(version.function)(*owner, *given, **named)
            return result if out is None else annotated.write(out, result)
        if is_traced and not _is_strict(version, (*owner, *given, *named.values())):
            report = fused.explain(*owner, *given, **named)
            events.extend(report._events * (report.route == "whole"))
        else:
            # It has no source, or may have effects that a second trace would repeat.
            name = getattr(version.function, "__name__", type(version.function).__name__)
            events.append(Break(name, *origins.of_step(sys._getframe(1))[1:]))
        return callee(*given, **named, **({} if out is None else {"out": out}))

    return call


class _Planned(Router):
    """A call that ends with its passes, before anything is compiled or run."""

    def __init__(
        self, function: UserFunction, is_strict: bool, tape: tapes.Pass | None = None
    ) -> None:
        super().__init__(function, None, Captures(function))
        self.is_strict, self._tape, self._origins = is_strict, tape, dict[Node, Origin]()
        # Why the function is traced at every call, if it is.
        self.why, self.is_lazy = "", False

    def trace(self, options: CallForm | None, operands: list[Node], shapes: Shapes) -> Results:
        return (Version if self.is_strict else Router).trace(self, options, operands, shapes)

    def check(self, flat: Flattened) -> None:
        if not self.is_strict:
            super().check(flat)

    def passes(
        self, call: CallForm | None, given: Sequence[PyTree], out: Array = None
    ) -> list[Pass]:
        token = step_listener.set(self._note)
        try:
            return self.retried(call, given, functools.partial(self._planned, out))
        finally:
            step_listener.reset(token)
            self.close()

    def _note(self, made: list[Node]) -> None:
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        inside = itertools.takewhile(lambda each: each.f_code is not running.run.__code__, stack)
        own = [n for n in inside if not str(n.f_globals.get("__name__")).startswith("akg_compare")]
        if not own:
            return
        frame = next(filter(bytecode.is_users_frame, own), own[-1])
        origin = self._tape.steps[frame.f_lineno - 2] if self._tape else origins.of_step(frame)
        for root in made:
            for node, _ in post_order(root, lambda each: each.operands, self._origins):
                is_inner = node not in made
                self._origins[node] = origin._replace(name="part of " * is_inner + origin.name)

    def _planned(self, out: Array, call: CallForm, flat: Flattened) -> list[Pass]:
        views = [*map(_view_of, flat.operands, flat.names)]
        shapes, place = [each.shape for each in views], kinds.place_of(*flat.operands)
        described = tuple((each.dtype, len(each.shape)) for each in views)
        results, runner = self.traced(_SingleCall(*call), described, shapes)
        views += (_view_of(each, CAPTURED) for each in results.captured)
        if results.outcome:
            results.outcome.check_labels(flat)
        elif out is not None:
            runner.check_out(_view_of(out, "out"), views)
        self.is_lazy, first = place is Place.DASK, bytecode.place_of(self.function)
        if not self.captures.are_unchanged():
            self.why = self.captures.cause
        elif not flat.is_constant:
            self.why = f"it is passed {flat.varying}, which cannot be watched{first}"
        elif self.is_lazy:
            self.why = f"it builds a graph of Dask's{first}"
        own = dict(zip(self.parameters, self._tape.names, strict=True)) if self._tape else {}
        names = [own.get(each, each) for each in flat.names]
        return [*self._described(results, names, views, place is Place.GPU)]

    def _described(
        self, results: Results, given: Sequence[str], views: list[View], on_gpu: bool
    ) -> Iterator[Pass]:
        names = [*given, *[CAPTURED] * len(results.captured)]
        program, positions = numbered(results.nodes, names)
        known = {at: self._origins[n] for n, at in positions.items() if n in self._origins}
        split = passes.split(program, [each.shape for each in views], views, on_gpu=on_gpu)
        code = getattr(self.function, "__code__", None)
        first = Origin(
            "the result", *((code.co_filename, code.co_firstlineno) if code else ("", 0))
        )
        written = zip(split.results[::-1], results.written[::-1], strict=False)
        special = {array: names[at] for array, at in written}
        special |= {
            at: f"a test for {fault.replace('_', ' ')}" for at, fault in split.faults.items()
        }

        def origin(array: int) -> Origin:
            under = reversed(reachable(program.terms, [own := split.terms[array]]))
            last = next((known[at] for at in under if at in known), first)
            return known.get(own) or last._replace(
                name=f"part of {last.name.removeprefix('part of ')}"
            )

        def value(array: int, reduction: str | None = None) -> Value:
            if array >= len(views):
                shape, dtype = split.arrays[array]
                return Value(
                    special.get(array) or origin(array).name, dtype, shape, _called(reduction)
                )
            # A column's nulls come before its values, under its name.
            is_part = not self._tape and names[array] in given[array + 1 :]
            return Value("part of " * is_part + names[array], *views[array][:2])

        for work in split.passes:
            if not isinstance(work.elements, int) or work.elements > work.skipped:
                sinks = dict(zip(work.outputs, work.expression.sinks, strict=True))
                reads = tuple(value(each) for each in sorted(set(work.inputs)) if each >= 0)
                reduces = tuple(value(at, n.reduction) for at, n in sinks.items() if n.reduction)
                _, file, line = origin(max(work.outputs, key=split.terms.__getitem__))
                yield Pass(work.shape, reads, tuple(map(value, work.stored)), reduces, file, line)


def _called(reduction: str | None) -> str:
    if not reduction:
        return ""
    if (form := REDUCTIONS[reduction].form).updates or form is Form.SCAN:
        return f"{ufunc_of(reduction)}.accumulate or .at"
    return _REDUCTIONS.get(reduction, reduction).lstrip("_")


def _view_of(operand: Array, name: str) -> View:
    """Describe an operand without reading it, or raise what a call would about it."""
    place = kinds.place_of(operand)
    if place is Place.GPU:
        return Session([operand], [name]).borrow(operand, name).view
    if place is Place.DASK:
        with no_fork:
            from akg_compare.frontend.dispatch import on_dask
        on_dask.taken(operand, name)
    elif place is Place.HOST and type(operand) is not pieces.Part:
        return kinds.view_of(kinds.take(operand, name))
    return View.dense(dtypes.name_of(operand.dtype, name), operand.shape)


def _copied(value: PyTree, memo: dict[int, PyTree]) -> PyTree:
    """Copy arrays and containers. Any other object is the function's own to change."""
    if id(value) in memo:
        return memo[id(value)]
    if (items := pytrees.entries(value)) is not None:
        # One that holds itself keeps the original there.
        memo[id(value)] = value
        made = pytrees.rebuilt(type(value), items, [_copied(n, memo) for n in items.values()])
    elif kinds.TORCH.recognises(value):
        made = value.clone()
        made = made.detach().requires_grad_(value.requires_grad) if value.is_leaf else made
    elif isinstance(value, MutableMapping | MutableSequence | MutableSet) or (
        hasattr(type(value), "__array__") and hasattr(type(value), "__setitem__")
    ):
        made = copy.deepcopy(value, memo)
        if isinstance(value, np.ndarray):
            made.flags.writeable = value.flags.writeable
    else:
        return value
    memo[id(value)] = made
    return made
